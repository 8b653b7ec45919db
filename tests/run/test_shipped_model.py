"""The folder that a trainer saves holds the model that it scored, and no earlier model is lost."""

from pathlib import Path

import peft
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from trl import SFTConfig

from replay_trainer import ReplayConfig, ReplaySFTTrainer, interpolate
from replay_trainer.evaluate import compare, write_model_card
from tests import tiny
from tests.evaluate.test_compare import nudged, save
from tests.methods.test_budget import KEPT
from tests.test_privacy import leaks, licensed, private

CHATS = tiny.rows("messages", 12, 4)


def sft(model, config=None, retention=KEPT, base_model=None, **settings):
    return ReplaySFTTrainer(
        model,
        tiny.arguments(SFTConfig, **{"max_steps": 2} | settings),
        train_dataset=tiny.data("text", 16, 1),
        retention_dataset={"kept": retention},
        replay_config=config,
        base_model=base_model,
    )


def shipped(trainer):
    trainer.train()
    trainer.save_model()
    return trainer.retention_report()


def adapter_on(base, folder="march"):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("is_merged", [True, False])
def test_an_adapter_on_weights_that_were_merged_in_memory_ships_with_them(is_merged):
    save(tiny.llama(), "base")
    start = peft.AutoPeftModelForCausalLM.from_pretrained(adapter_on("base"))
    report = shipped(sft(start.merge_and_unload() if is_merged else start.unload(), ReplayConfig(lora_rank=2)))
    assert compare("base", "out", KEPT).slices["retention"].score == pytest.approx(report.slices["kept"].score, 1e-5)
    assert bool(list(Path("out/_replay").glob("start-*"))) == is_merged == ("as by a merge" in str(report))


def test_a_trainer_starts_from_an_adapters_folder():
    report = shipped(sft(adapter_on(save(tiny.llama(), "base"))))
    saved = compare("march", "out", KEPT).slices["retention"]
    assert [saved.base, saved.score] == pytest.approx([report.slices["kept"].base, report.slices["kept"].score], 1e-5)
    assert saved.drop != 0


def test_loading_settings_reach_an_adapters_base_and_are_not_called_ignored(caplog):
    settings = {"attn_implementation": "eager"}
    trainer = sft(adapter_on(save(tiny.llama(), "base")), model_init_kwargs=settings)
    assert trainer.model.config._attn_implementation == "eager" and trainer.args.model_init_kwargs == settings
    assert "will be ignored" not in caplog.text
    sft(transformers.AutoModelForCausalLM.from_pretrained("base"), model_init_kwargs=settings)
    assert "will be ignored" in caplog.text


@pytest.mark.parametrize(("budget", "verdict"), [(1e-3, "fail"), (50, "pass")])
def test_a_failed_model_does_not_destroy_the_one_that_it_started_from(budget, verdict):
    save(tiny.llama(), "out")
    assert shipped(sft("out", ReplayConfig(max_drop=budget), learning_rate=1.0)).verdict == verdict
    assert Path("out/_replay/earlier_weights").exists() == (verdict == "fail")
    if verdict == "fail":
        shipped(sft("out", ReplayConfig(max_drop=1e-3), learning_rate=5.0))
        earlier = transformers.AutoModelForCausalLM.from_pretrained("out/_replay/earlier_weights")
        assert tiny.weights(earlier).equal(tiny.weights(tiny.llama()))


def test_a_resume_at_another_learning_rate_is_refused():
    save(tiny.llama(), "base")
    sft("base", learning_rate=0.05, save_strategy="steps", save_steps=2).train()
    with pytest.raises(ValueError, match=r"at another learning_rate: .* 0\.05"):
        sft("base", learning_rate=0.001, max_steps=4).train(resume_from_checkpoint=True)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"suppress_tokens": [1]}, "may no longer write"),
        ({"bad_words_ids": [[token] for token in range(8, 40)]}, "may no longer write"),
        ({"min_new_tokens": 50}, "may not stop before 50"),
        ({"eos_token_id": list(range(1, 40))}, "cuts its answers short"),
        ({"suppress_tokens": [0], "repetition_penalty": 1.1}, None),
    ],
)
def test_a_generation_config_that_breaks_answers_fails_in_compare_and_in_a_trainer(change, fault):
    save(tiny.llama(), "base")
    (model := tiny.llama()).generation_config.update(**change)
    save(model, "tuned")
    for report in (compare("base", "tuned", CHATS), shipped(sft("tuned", retention=CHATS, base_model="base"))):
        assert report.verdict == ("fail" if fault else None) and (fault or "") in "".join(report.faults)


def test_a_start_that_has_lost_the_chat_template_of_base_model_is_refused():
    save(tiny.llama(), "base")
    Path(save(nudged(), "tuned"), "chat_template.jinja").unlink()
    with pytest.raises(ValueError, match="base_model has a chat template"):
        sft("tuned", base_model="base")
    with pytest.raises(ValueError, match="tuned has no chat template"):
        interpolate("base", "tuned", 0.5, "between")


def test_one_file_of_weights_beside_shards_is_refused():
    save(tiny.llama(), "base"), save(tiny.llama(), "tuned")
    nudged().save_pretrained("shards", max_shard_size="10KB")
    for path in Path("shards").glob("model*"):
        path.replace(Path("tuned", path.name))
    with pytest.raises(ValueError, match="an index of shards"):
        compare("base", "tuned", KEPT)


def test_weights_that_are_not_finite_are_not_interpolated():
    with pytest.raises(ValueError, match="not finite"):
        interpolate(tiny.llama(), nudged(torch.nan), 0.5)


def test_a_reused_folder_takes_the_new_models_licence_and_a_checkpoint_passes_it_on():
    licensed(save(tiny.llama(), "first"))
    Path(save(tiny.llama(), "second"), "README.md").write_text("---\nlicense: mit\n---\n")
    shipped(sft("first"))
    shipped(sft("second", save_strategy="steps", save_steps=2))
    shipped(sft("out/checkpoint-2", output_dir="next"))
    for folder in ("out", "next"):
        data = ModelCard.load(Path(folder, "README.md"), ignore_metadata_errors=True).data
        assert (data.license, data.license_name) == ("mit", None) and not Path(folder, "LICENSE").exists()


def test_no_card_of_an_adapter_names_its_models_folder():
    base = save(tiny.llama(), private("base"))
    shipped(sft(base, ReplayConfig(lora_rank=2), save_strategy="steps", save_steps=1))
    write_model_card(compare(base, adapter_on(base), KEPT), "march")
    assert Path("out/checkpoint-1/README.md").exists() and not leaks("out") + leaks("march")
