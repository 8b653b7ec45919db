"""Rows with images, sounds and language tags, against the processor and the model called by hand."""

import json
from pathlib import Path

import datasets
import jiwer
import numpy as np
import pytest
import soundfile
import torch
import transformers as hf

from replay_trainer.cli import main
from replay_trainer.data.media import load_audio
from replay_trainer.data.processing import MediaCollator
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.evaluate import Slice, compare
from tests import tiny
from tests.kinds import models
from tests.kinds.trainers import make, pixels


def scored(build, processor, rows, **settings):
    return compare(build(0), build(1), {"kept": Slice(rows, **settings)}, processor, progress=False).slices["kept"]


def answer_losses(model, row):
    processor = models.llava_processor()
    text, asked = (
        processor.apply_chat_template(row["messages"][:count], add_generation_prompt=count == 1) for count in (2, 1)
    )
    inputs, prompt = (processor(text=one, images=row["images"], return_tensors="pt") for one in (text, asked))
    start, ids = prompt["input_ids"].shape[1], inputs["input_ids"][0]
    return torch.nn.functional.cross_entropy(model(**inputs).logits[0, start - 1 : -1], ids[start:], reduction="none")


@pytest.mark.parametrize("spelling", ["parts", "within", "images", "image", "token"])
def test_each_spelling_of_an_image_gives_the_models_own_loss(spelling):
    wanted = torch.cat([answer_losses(models.llava(), row) for row in models.pictured(3, 1)]).mean().item()
    found = scored(models.llava, models.llava_processor(), models.pictured(3, 1, spelling))
    assert found.base == pytest.approx(wanted, abs=1e-4)


def test_compare_loads_the_processor_and_reads_images_from_files():
    rows = models.pictured(3, 1, "image")
    for seed, name in enumerate(("base", "tuned")):
        models.llava(seed).save_pretrained(name), models.llava_processor().save_pretrained(name)
    for index, row in enumerate(rows):
        row["image"].save(f"{index}.png")
    Path("kept.jsonl").write_text(
        "\n".join(json.dumps({"messages": row["messages"], "Image": f"{at}.png"}) for at, row in enumerate(rows))
    )
    datasets.Dataset.from_list(rows).to_parquet("packed.parquet")
    found = compare("base", "tuned", ["kept.jsonl", "packed.parquet"], progress=False).slices
    wanted = scored(models.llava, models.llava_processor(), rows).drop
    assert [one.drop for one in found.values()] == pytest.approx([wanted] * 2, abs=1e-5)


def test_a_generated_answer_is_the_one_that_the_model_gives_for_the_image():
    model, processor, rows = models.llava(), models.llava_processor(), []
    for row in models.pictured(4, 1):
        asked = processor.apply_chat_template(row["messages"][:1], add_generation_prompt=True)
        inputs = processor(text=asked, images=row["images"], return_tensors="pt")
        said = model.generate(**inputs, max_new_tokens=3, do_sample=False)[0, -3:]
        rows.append({"prompt": row["messages"][:1], "images": row["images"], "answer": processor.decode(said, True)})
    found = scored(models.llava, processor, rows, max_new_tokens=3)
    assert (found.base, found.score) == (100, 0) and "[image]" in found.examples[0].prompt


def test_images_are_replayed_beside_a_tune_on_text_alone_with_the_pooled_gradient():
    old, new, model = models.pictured(2, 2), tiny.rows("tokens", 2, 1), models.llava()
    trainer = make(
        "Vision-language",
        {"replay_ratio": 0.5},
        old,
        settings={"max_steps": 1},
        train_dataset=datasets.Dataset.from_list(new),
    )
    torch.cat(
        [answer_losses(model, row) for row in old] + [tiny.token_losses(model, row) for row in new]
    ).mean().backward()
    torch.optim.SGD(model.parameters(), 0.02).step()
    assert tiny.distance(tiny.trained(trainer), tiny.weights(model)) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": [models.picture(0)] * 2}, "more images than"),
        ({"images": None}, "more image parts than"),
        ({"images": ["absent.png"]}, "no file 'absent.png'"),
        ({"images": ["https://example.invalid/a.png"]}, "not a URL"),
        ({"video": "a.mp4"}, "video, which is not supported"),
        ({"audio": models.sound(0)}, "audio"),
    ],
)
def test_a_bad_row_is_named_before_training(change, message):
    rows = models.pictured(6, 2)
    rows[5] |= change
    with pytest.raises(ValueError, match=f"row [56].*{message}"):
        make("Vision-language", {"replay_ratio": 0.5}, rows)


@pytest.mark.parametrize("argument", ["replay", "kept"])
@pytest.mark.parametrize(
    "rows", [models.pictured(4, 2), [row | {"pixel_values": [0.5]} for row in tiny.rows("tokens", 4, 2)]]
)
def test_an_image_that_the_model_would_never_receive_is_an_error(argument, rows):
    with pytest.raises(ValueError, match=r"image|pixel_values"):
        make("Text", **{argument: rows})


def test_a_sound_in_a_file_is_mixed_down_and_resampled():
    def tone(rate):
        return np.sin(np.arange(rate // 2) * 2 * np.pi * 100 / rate) / 2

    soundfile.write("stereo.wav", np.stack([tone(2400) * 1.5, tone(2400) / 2], 1), 2400)
    assert load_audio("stereo.wav", 800)[20:-20] == pytest.approx(tone(800)[20:-20], abs=1e-3)


def test_a_sound_longer_than_the_model_hears_is_an_error():
    with pytest.raises(ValueError, match=r"lasts 2.0 s, and the model hears 1 s"):
        scored(models.whisper, models.whisper_processor(), [{"audio": models.sound(0, 2), "text": "a"}])


@pytest.mark.parametrize("metric", ["wer", "cer"])
def test_error_rates_are_jiwers_of_a_naive_greedy_transcript_in_the_rows_language(metric):
    model, processor, rows, said = models.whisper().eval(), models.whisper_processor(), models.spoken(4, 1), []
    for row, language in zip(rows, ["en", "de"] * 2, strict=True):
        row["language"] = language
        heard = processor(row["audio"]["array"], sampling_rate=models.RATE, return_tensors="pt")
        ids = processor.tokenizer.convert_tokens_to_ids(
            [f"<|{tag}|>" for tag in ("startoftranscript", language, "transcribe", "notimestamps")]
        )
        while len(ids) < 10 and ids[-1] != processor.tokenizer.eos_token_id:
            ids.append(int(model(**heard, decoder_input_ids=torch.tensor([ids])).logits[0, -1].argmax()))
        said.append(
            " ".join(jiwer.RemovePunctuation()(processor.decode(ids, True).casefold().replace("-", " ")).split())
        )
    found = scored(models.whisper, processor, rows, metric=metric, max_new_tokens=6)
    assert found.base == pytest.approx(100 * getattr(jiwer, metric)([row["text"] for row in rows], said))
    assert found.unit == "error_rate" and found.drop == pytest.approx(found.score - found.base)
    assert processor.tokenizer.language == "en"


def test_a_ctc_model_has_an_error_rate():
    model, processor, rows = models.ctc().eval(), models.ctc_processor(), models.spoken(3, 1)
    heard = (processor(audio=row["audio"]["array"], sampling_rate=models.RATE, return_tensors="pt") for row in rows)
    said = [jiwer.RemovePunctuation()(processor.decode(model(**one).logits[0].argmax(1))) for one in heard]
    wanted = jiwer.cer([row["text"] for row in rows], [" ".join(text.split()) for text in said])
    assert scored(models.ctc, processor, rows, metric="cer").base == pytest.approx(100 * wanted)


def test_a_rows_languages_set_its_own_tags():
    words = {word: at for at, word in enumerate(["<s>", "<pad>", "</s>", "<unk>", "▁", "a"])}
    tokenizer = hf.NllbTokenizer(vocab=words, merges=[], src_lang="eng_Latn", tgt_lang="deu_Latn")
    encoder, row = Encoder(tokenizer, "seq2seq"), {"prompt": "a", "completion": "a"}

    def tags(**languages):
        found = encoder.encode(row | languages)
        return tokenizer.convert_ids_to_tokens([found["input_ids"][0], found["labels"][0]])

    assert tags(src_lang="fra_Latn", tgt_lang="ita_Latn") == ["fra_Latn", "ita_Latn"]
    assert tags(tgt_lang="ita_Latn") == ["eng_Latn", "ita_Latn"] and tags() == ["eng_Latn", "deu_Latn"]
    with pytest.raises(ValueError, match=r"no tag for one of \['it'\]"):
        tags(tgt_lang="it")


def test_image_classes_are_matched_by_name_however_a_table_numbers_them():
    rows = models.classed(12, 1)
    guesses = models.vit()(pixels(rows)).logits.argmax(1).tolist()
    rows = [row | {"label": models.CLASSES[guess]} for row, guess in zip(rows, guesses, strict=True)]
    table = datasets.Dataset.from_list(rows).cast_column("label", datasets.ClassLabel(names=["green", "blue", "red"]))
    assert [
        scored(models.vit, models.image_processor(), one).base for one in (rows, table, table.to_iterable_dataset())
    ] == [100] * 3
    processing = MediaCollator(Encoder.for_model(models.vit(), models.image_processor()))
    assert processing(rows)["labels"].tolist() == guesses


@pytest.mark.parametrize("flags", [[], ["--retention"]])
def test_preview_shows_an_images_place_and_the_answer(flags, capsys):
    models.llava().save_pretrained("model"), models.llava_processor().save_pretrained("model")
    models.picture(0).save("tile.png")
    Path("rows.csv").write_text("image,question,answer\ntile.png,w1,w2\n")
    assert main(["preview", "rows.csv", "--model", "model", *flags]) == 0
    shown = capsys.readouterr().out
    assert "[tile.png]" in shown and "<image> <image> w1 <assistant>« w2 <eos>»" in shown


def test_an_earlier_turn_with_the_same_answer_is_not_labelled():
    first, second = (row["messages"] for row in models.pictured(2, 1, "images"))
    row = {"prompt": [*first, second[0]], "completion": first[1:], "images": [models.picture(0)] * 9}
    batch = MediaCollator(Encoder.for_model(models.llava(), models.llava_processor()))([row])
    length = len(first[1]["content"].split()) + 1
    assert (batch["labels"][0] != -100).tolist() == [False] * (batch["labels"].shape[1] - length) + [True] * length


@pytest.mark.parametrize("new_has_images", [False, True])
def test_a_collator_of_text_alone_never_hides_a_rows_image(new_has_images):
    def collate(rows):
        ids = torch.tensor([[8, 9, 10]] * len(rows))
        return {"input_ids": ids, "labels": ids}

    def trainer():
        given = {"model": models.llava(), "processing_class": models.llava_processor(), "data_collator": collate}
        new = models.pictured(8, 1) if new_has_images else tiny.rows("messages", 8, 1)
        kept, settings = {"kept": models.pictured(3, 1)}, {"remove_unused_columns": False}
        return make("Text", kept=kept, settings=settings, train_dataset=new, **given)

    if new_has_images:
        with pytest.raises(ValueError, match="made no 'pixel_values'"):
            trainer()
    else:
        (found := trainer()).train()
        wanted = scored(models.llava, models.llava_processor(), models.pictured(3, 1)).base
        assert found.retention_report().slices["kept"].base == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(("text", "message"), [("W WW", "letter case"), (["w1", "w2"], "one text")])
def test_a_transcript_that_would_be_misread_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        make("CTC", replay=[{"audio": models.sound(0), "text": text}] * 4)


def test_a_summed_ctc_loss_is_scored_per_token():
    (summed := models.ctc()).config.ctc_loss_reduction = "sum"
    found = compare(models.ctc(), summed, {"kept": models.spoken(3, 1)}, models.ctc_processor(), progress=False)
    assert found.slices["kept"].drop == pytest.approx(0, abs=1e-4)


def test_a_translation_is_generated_after_the_tokenizers_own_tag():
    words = {word: at for at, word in enumerate(["<s>", "<pad>", "</s>", "<unk>", "▁", "a"])}
    tokenizer = hf.NllbTokenizer(vocab=words, merges=[], src_lang="eng_Latn", tgt_lang="deu_Latn")
    shape = {
        f"{side}_{name}": 1 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    model, seen = hf.M2M100ForConditionalGeneration(hf.M2M100Config(vocab_size=len(tokenizer), d_model=4, **shape)), []
    model.model.decoder.embed_tokens.register_forward_pre_hook(lambda _, ids: seen.append(ids[0].flatten().tolist()))
    rows = [{"prompt": "a", "answer": "a"}, {"prompt": "a a", "answer": "a", "tgt_lang": "ita_Latn"}]
    scored(lambda _: model, tokenizer, rows, max_new_tokens=1)
    assert all([2, tokenizer.convert_tokens_to_ids(tag)] in seen for tag in ("deu_Latn", "ita_Latn"))
