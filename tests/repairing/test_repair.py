"""`repair`, on tiny models that have learned one rule and then been tuned on another."""

import copy
import functools
import itertools
import json
import pkgutil
import random
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from replay_trainer import repair
from replay_trainer.cli import main
from replay_trainer.evaluate import Report, Slice, compare, write_model_card
from replay_trainer.repairing import filtering, job, rounds
from replay_trainer.repairing.progress import Progress
from replay_trainer.repairing.scores import GainScale
from replay_trainer.replay.self_replay.writer import SelfReplayWriter
from tests import tiny


def counting(count, seed, first, stride):
    """Return rows that count through 28 words, a rule that a tiny model learns at once."""
    rng = random.Random(seed)
    runs = [(rng.randrange(28), rng.randint(4, 20)) for _ in range(count)]
    return [{"text": " ".join(f"w{first + (start + stride * at) % 28}" for at in range(size))} for start, size in runs]


OLD = counting(300, 1, 0, 1)
NEW = counting(300, 2, 28, 3)
HELD_OUT = counting(60, 3, 0, 1)
SLOWLY = {"distill_steps": 96, "learning_rate": 1e-3}  # So that each round improves on the last.


def fit(model, rows, steps, rate, tokenizer=None):
    tokenizer, optimizer = tokenizer or tiny.tokenizer(), torch.optim.Adam(model.parameters(), rate)
    for step in range(steps):
        texts = [f"{row['text']} <eos>" for row in rows[step * 16 % 280 :][:16]]
        batch = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
        model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


MAKERS = {"llama": functools.partial(tiny.llama, initializer_range=0.1), "gpt2": tiny.gpt2, "mixtral": tiny.mixtral}


@functools.cache
def _pair(kind):
    base = fit(MAKERS[kind](), OLD, 60, 0.02)
    return base, fit(copy.deepcopy(base), NEW, 60, 0.01)


def pair(kind="llama"):
    return copy.deepcopy(_pair(kind))


def saved(model, folder, tokenizer=None, **options):
    model.save_pretrained(folder, **options)
    (tokenizer or tiny.tokenizer(chat=False)).save_pretrained(folder)
    return folder


def folders(kind="llama", **options):
    return [saved(model, name, **options) for model, name in zip(pair(kind), ("base", "tuned"), strict=True)]


def run_repair(base, tuned, new=NEW, old=OLD, **options):
    options = {
        "retention_dataset": {"old": HELD_OUT},
        "distill_steps": 8,
        "keep_gain": 0.8,
        "progress": False,
    } | options
    is_in_memory = isinstance(tuned, torch.nn.Module)
    return repair(
        base, tuned, new, old, **{"processing_class": tiny.tokenizer(chat=False) if is_in_memory else None} | options
    )


def removed(report, name="old"):
    return 1 - report.slices[name].drop / report.repair.tuned[name].drop


def files(*names):
    return {path: path.read_bytes() for name in names for path in Path(name).rglob("*") if path.is_file()}


def loaded(folder="repaired"):
    return tiny.weights(transformers.AutoModelForCausalLM.from_pretrained(folder))


def stored_names(folder):
    return {name for path in Path(folder).glob("*.safetensors") for name in load_file(path)}


@pytest.mark.parametrize("kind", MAKERS)
def test_repair_brings_back_the_old_rule_and_keeps_the_new(kind):
    base, tuned = folders(kind, max_shard_size="8KB")
    ended = {"old": [{"text": f"{row['text']} <eos>"} for row in HELD_OUT]}  # Mixtral forgets little but where to stop.
    before = files(base, tuned)
    report = run_repair(base, tuned, distill_steps=None, retention_dataset=ended)
    assert report.repair.tuned["old"].drop > 0.3
    assert removed(report) > 0.7
    assert report.slices["new_data"].drop < 0.75 * report.repair.tuned["new_data"].drop < 0
    assert files(base, tuned) == before
    assert stored_names("repaired") == stored_names(tuned)
    again = [compare(base, folder, ended, progress=False).slices["old"] for folder in ("repaired", tuned)]
    assert [result.score for result in again] == pytest.approx(
        [report.slices["old"].score, report.repair.tuned["old"].score]
    )
    assert not Path("repaired/_replay").exists()


def test_the_card_has_three_models_and_the_curve_and_comes_again_from_its_report():
    report = run_repair(*folders(), output_dir="my model")
    card = Path("my model/README.md").read_text()
    old = report.slices["old"]
    assert f"| {old.base:.3f} | {report.repair.tuned['old'].score:.3f} | {old.score:.3f} |" in card
    assert "| Base | Tuned | Repaired |" in card
    assert "its base, base," in card
    assert "compare base 'my model' --" in card
    assert "Repair took mean forgetting from" in str(report)
    assert Path("my model/retention/repair.png").exists()
    assert Report.load("my model/retention/report.json") == report
    shutil.copytree("my model", "copy/my model")
    assert write_model_card(Report.load("my model/retention/report.json"), "copy/my model").read_text() == card


def test_models_in_memory_give_what_their_folders_do_and_are_left_unchanged():
    base, tuned = pair()
    tuned.train()
    run_repair(*folders(), output_dir="stored")
    run_repair(base, tuned)
    assert tiny.distance(loaded(), loaded("stored")) < 1e-6
    assert tuned.training
    assert tuned.lm_head.weight.requires_grad
    for model, original in zip((base, tuned), pair(), strict=True):
        assert tiny.weights(model).equal(tiny.weights(original))


def test_with_no_old_data_the_base_writes_it():
    report = repair(*folders(), NEW, distill_steps=8, keep_gain=0.5, progress=False)
    assert list(report.slices) == ["self", "new_data"]
    assert removed(report, "self") > 0.3
    assert report.repair.settings["old rows are"] == "the base model's own"
    assert "held-out replay rows" in str(report)


def chat_tune():
    words = [f"w{number}" for number in range(8)]
    turns = [(f"{first} {second}", first) for first in words for second in tiny.WORDS[:36]]
    random.Random(0).shuffle(turns)
    base = tiny.llama(max_position_embeddings=1024, initializer_range=0.1)
    tuned = fit(copy.deepcopy(base), [{"text": f"<user> {q} <assistant> {a}"} for q, a in turns], 80, 0.02)
    rows = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in turns]
    return base, tuned, rows


def test_a_chat_model_is_scored_on_the_standard_suite_and_on_whole_answers(monkeypatch):
    monkeypatch.setattr("replay_trainer.repairing.job.DEFAULT_SUITE", Slice("standard:quick", limit=2))
    report = repair(*chat_tune(), OLD, processing_class=tiny.tokenizer(), distill_steps=2, progress=False)
    assert {"json", "new_data"} < report.slices.keys()
    assert report.slices["new_data_exact"].score > 20


def test_a_chat_model_also_writes_rows_that_begin_as_the_new_ones(monkeypatch):
    written = []
    write = SelfReplayWriter.write
    monkeypatch.setattr(SelfReplayWriter, "write", lambda *given: written.append(write(*given)) or written[-1])
    run_repair(*chat_tune(), "self", processing_class=tiny.tokenizer(), distill_steps=2)
    general, near = (
        {row["segments"][0]["text"].removeprefix("<user> ").split()[0] for row in rows} for rows in written
    )
    assert near - {"<unk>", "yes", "no"} == {f"w{number}" for number in range(8)}
    assert len(general - near) > 1
    is_led = [row["segments"][1]["text"].split()[0] in near for row in written[0]]
    assert sum(is_led) > len(is_led) / 6  # An eighth would begin as a new answer by chance.


def test_a_style_that_is_meant_for_every_answer_gets_no_kl_on_answers(monkeypatch):
    written = []
    write = SelfReplayWriter.write
    monkeypatch.setattr(SelfReplayWriter, "write", lambda *given: written.append(write(*given)) or written[-1])
    report = run_repair(*chat_tune(), "self", processing_class=tiny.tokenizer(), distill_steps=2, scope="everywhere")
    assert report.repair.settings["scope"] == report.local.scope == "everywhere"
    (rows,) = written
    assert not [row for row in rows if "<assistant>" in row["segments"][0]["text"] and row["topic"] != "refusals"]


def test_without_steps_it_only_filters_and_takes_the_least_forgetting_that_keeps_the_gain(monkeypatch):
    monkeypatch.setattr(job, "train", None)
    record = run_repair(*folders(), distill_steps=0).repair
    keeping = [candidate for candidate in record.candidates if candidate["kept"] >= 0.8]
    assert record.chosen
    assert record.candidates[record.chosen] == min(keeping, key=lambda candidate: candidate["forgetting"])
    assert 1 < len(keeping) < len(record.candidates)
    assert not any(candidate["steps"] for candidate in record.candidates)


def test_by_default_it_trains_without_a_filter_and_stops_by_itself(monkeypatch):
    monkeypatch.setattr(filtering, "filtered_blocks", None)
    monkeypatch.setattr(rounds, "MOST_ROUNDS", 30)
    tuned, *trained = run_repair(*folders(), distill_steps=None).repair.candidates
    assert [candidate["steps"] for candidate in trained] == [rounds.ROUND_STEPS * (n + 1) for n in range(len(trained))]
    assert len(trained) < 30 and trained[-1]["forgetting"] < tuned["forgetting"] / 2


@pytest.mark.parametrize(("kept", "factors"), [(1.2, [1, 2, 4]), (0.5, [1, 1, 0.5])])
def test_gain_to_spare_raises_the_kl_weight_and_a_loss_of_gain_lowers_it(kept, factors, monkeypatch):
    weights, begin = {}, rounds.Rounds.on_step_begin

    def note(method):
        weights[method.context.state.global_step] = method.context.mixer.kl_weights()["replay"]
        begin(method)

    monkeypatch.setattr(rounds.Rounds, "on_step_begin", note)
    monkeypatch.setattr(GainScale, "kept", lambda scale, scores, **_: 1 if scores is scale.tuned else kept)
    run_repair(*folders(), distill_steps=48)
    assert [weights[step] / weights[0] for step in (15, 16, 32)] == factors


@pytest.mark.parametrize("options", [{"distill_steps": 48}, {"distill_steps": 0}, {"filter_strength": 0.1}], ids=str)
def test_it_never_has_more_than_two_copies_on_disk(options, monkeypatch):
    base, tuned = folders()
    sizes, replace = [], Path.replace

    def size_of(folder):
        return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.suffix in (".safetensors", ".pt"))

    monkeypatch.setattr(Path, "replace", lambda *paths: sizes.append(size_of("repaired")) or replace(*paths))
    run_repair(base, tuned, **options)
    assert size_of(tuned) < max(sizes) < 2.1 * size_of(tuned)


def test_the_reported_items_do_not_affect_the_choice():
    base, tuned = folders()
    for name, items in {"first": HELD_OUT, "second": counting(40, 9, 28, 5)}.items():
        run_repair(base, tuned, output_dir=name, retention_dataset={"old": items, "aim": Slice(items, target=True)})
    assert loaded("first").equal(loaded("second"))


def test_it_stops_once_the_budget_holds_and_is_reported_on_other_items():
    base, tuned = folders()
    loose, tight, vast = (
        run_repair(base, tuned, max_drop=most, output_dir=str(most), **SLOWLY) for most in (1, 0.3, 50)
    )
    assert loose.passed
    assert tight.passed
    assert tight.slices["old"].n == 40
    assert loose.repair.candidates[-1]["steps"] < tight.repair.candidates[-1]["steps"] < 96
    assert vast.passed
    assert "within the budget already" in str(vast)
    assert loaded("50").equal(loaded(tuned))


def test_a_budget_is_not_kept_by_undoing_the_tune():
    assert run_repair(*folders(), max_drop=0.3, distill_steps=0, filter_strength=1e4).verdict == "fail"


def test_the_tokenizer_and_processor_are_saved_as_they_were():
    base, tuned = folders()
    Path(tuned, "chat_template.jinja").write_text('{{ strftime_now("%d %b") }} ' + tiny.TEMPLATE)
    Path(tuned, "preprocessor_config.json").write_text("{}")
    run_repair(base, tuned, distill_steps=0, filter_strength=0.1)
    for name in ("chat_template.jinja", "preprocessor_config.json"):
        assert Path("repaired", name).read_text() == Path(tuned, name).read_text()


def test_an_adapter_with_a_name_and_a_head_in_half_precision_on_another_model():
    base = pair()[0].bfloat16()
    config = peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"])
    adapter = fit(peft.get_peft_model(pair()[1].bfloat16(), config, adapter_name="mine"), NEW, 3, 0.001)
    report = run_repair(base, adapter, distill_steps=2, filter_strength=0.1)
    assert Path("repaired/adapter_config.json").exists()
    assert "beneath the adapter is not the base" in str(report)


def test_an_adapter_that_names_a_quantized_model_goes_on_the_base():
    base = transformers.AutoModelForCausalLM.from_pretrained(shutil.copytree(folders()[0], "4-bit"))
    saved(fit(peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear")), NEW, 20, 0.01), "adapter")
    config = json.loads(Path("4-bit/config.json").read_text()) | {
        "quantization_config": {"quant_method": "gptq", "bits": 4}
    }
    Path("4-bit/config.json").write_text(json.dumps(config))
    assert "scored on the base instead" in str(run_repair("base", "adapter", distill_steps=0, filter_strength=0.1))
    assert peft.PeftConfig.from_pretrained("repaired").base_model_name_or_path == "base"


def test_the_report_says_when_repair_did_not_help():
    report = run_repair(*folders(), distill_steps=0, filter_strength=1000)
    assert "Repair did not help, and these are the tuned weights" in Path("repaired/README.md").read_text()
    assert loaded().equal(loaded("tuned"))
    assert "lower keep_gain" in str(report) and report.exit_code == 1
    report = run_repair("base", "tuned", retention_dataset={"learned": counting(40, 9, 28, 3)}, output_dir="other")
    assert report.repair.chosen
    assert "Repair did not help on these items" in str(report)


@pytest.mark.parametrize("form", ["folder", "memory", "dora", "ia3"])
def test_an_adapter_stays_an_adapter(form):
    base = transformers.AutoModelForCausalLM.from_pretrained(folders()[0])
    config = peft.LoraConfig(r=8, target_modules="all-linear", modules_to_save=["lm_head"], use_dora=form == "dora")
    config = peft.IA3Config(modules_to_save=["lm_head"]) if form == "ia3" else config
    adapter = fit(peft.get_peft_model(base, config), NEW, 60, 0.01)
    before = tiny.weights(adapter)
    report = run_repair(*((base, adapter) if form == "memory" else ("base", saved(adapter, "adapter"))), keep_gain=0.6)
    adapter.save_pretrained("again")
    shapes = [
        {k: v.shape for k, v in load_file(f"{folder}/adapter_model.safetensors").items()}
        for folder in ("again", "repaired")
    ]
    assert shapes[0] == shapes[1]
    assert not Path("repaired/config.json").exists()
    assert tiny.weights(adapter).equal(before)
    again = compare("base", "repaired", {"old": HELD_OUT}, progress=False).slices["old"]
    assert (again.base, again.score) == pytest.approx((report.slices["old"].base, report.slices["old"].score), abs=1e-5)
    assert removed(report) > 0.2


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_added_tokens_are_kept(kind):
    tuned = pair(kind)[0]
    tokenizer = tiny.tokenizer(chat=False)
    tokenizer.add_tokens(["<a>", "<b>"])
    tuned.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    rows = [{"text": f"{row['text']} <a> <b>"} for row in NEW]
    report = run_repair(folders(kind)[0], saved(fit(tuned, rows, 60, 0.01, tokenizer), "grown", tokenizer), rows)
    model = transformers.AutoModelForCausalLM.from_pretrained("repaired")
    logits = model(torch.tensor([tokenizer("w28 w31 w34 w37 <a>")["input_ids"]])).logits
    assert tokenizer.decode(logits[0, -1].argmax()) == "<b>"
    assert removed(report) > 0.3


def test_a_sequence_to_sequence_model_in_half_precision():
    rows = tiny.rows("pairs", 40, 1)
    old, model, base, tuned = tiny.rows("pairs", 40, 2), tiny.t5(), "base", "tuned"
    for folder, learned, dtype in ((base, old, torch.float32), (tuned, rows, torch.bfloat16)):
        args = tiny.arguments(optim="adamw_torch", learning_rate=0.01, max_steps=30)
        transformers.Trainer(model, args, tiny.collator(), learned).train()
        saved(copy.deepcopy(model).to(dtype), folder)
    with pytest.raises(ValueError, match="cannot write its own inputs"):
        repair(base, tuned, rows)
    assert run_repair(base, tuned, rows, old, retention_dataset=None, keep_gain=0.1).repair.chosen
    assert {value.dtype for path in Path("repaired").glob("*.safetensors") for value in load_file(path).values()} == {
        torch.bfloat16
    }


@pytest.mark.parametrize(
    ("stage", "call", "options"),
    [
        ("rounds.Rounds.on_step_begin", 40, SLOWLY | {"distill_steps": 48}),
        ("rounds.Rounds.on_step_begin", 4, {"filter_strength": 0.1}),
        ("saving.ShardWriter.finish", 2, SLOWLY | {"distill_steps": 48}),
        ("scores.Validator.score", 4, {"distill_steps": 0}),
        ("job.compare_all", 1, {}),
        ("saving.write_model_card", 1, {}),
    ],
)
def test_an_interrupted_repair_resumes_to_the_same_weights(stage, call, options, monkeypatch):
    path = f"replay_trainer.repairing.{stage}"
    original, calls = pkgutil.resolve_name(path), itertools.count(1)

    def interrupt(*args, **kwargs):
        if next(calls) == call:
            raise KeyboardInterrupt
        return original(*args, **kwargs)

    base, tuned = (saved(model.bfloat16(), name) for model, name in zip(pair(), ("base", "tuned"), strict=True))
    before = files(base, tuned)
    whole = run_repair(base, tuned, output_dir="whole", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(path, interrupt)
        run_repair(base, tuned, **options)
    assert files(base, tuned) == before
    assert not Path("repaired/config.json").exists()
    added, add = [], Progress.add
    monkeypatch.setattr(Progress, "add", lambda *given: added.append(given[1].steps) or add(*given))
    assert run_repair(base, tuned, **options).slices == whole.slices
    assert loaded().equal(loaded("whole"))
    assert added == {40: [48], 2: [32, 48]}.get(call, added) and not (added and stage == "job.compare_all")


@pytest.mark.parametrize("how", ["flag", "folder", "memory"])
def test_an_adapter_on_a_4_bit_base(how):
    model = fit(MAKERS["llama"](hidden_size=64, intermediate_size=64), OLD, 60, 0.01)
    base = saved(model, "base")
    adapter = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(r=8, target_modules="all-linear")
    )
    tuned = saved(fit(adapter, NEW, 60, 0.01), "adapter")
    if how != "flag":
        bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        small = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=bits, device_map="cpu")
        base = saved(small, "4-bit") if how == "folder" else small
        tuned = tuned if how == "folder" else peft.PeftModel.from_pretrained(small, tuned)
    report = run_repair(base, tuned, keep_gain=0.5, distill_steps=16, load_in_4bit=how == "flag")
    assert {side["quantization"] for side in report.settings.values()} == {"bitsandbytes, 4 bits"}
    assert removed(report) > 0.3 and Path("repaired/adapter_model.safetensors").exists()


def renumbered():
    tokenizer = json.loads(Path("tuned/tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"w0": 9, "w1": 8}
    Path("tuned/tokenizer.json").write_text(json.dumps(tokenizer))
    return {}


BAD = {
    "another architecture: its model_type": lambda: {"tuned": saved(tiny.gpt2(), "other")},
    "its num_hidden_layers is 2, not 3; it has no weight model.layers.2.*and 6 more differ": lambda: {
        "tuned": saved(MAKERS["llama"](num_hidden_layers=3), "other")
    },
    "another architecture: its .* has the shape": lambda: {"tuned": saved(MAKERS["llama"](vocab_size=40), "other")},
    "another vocabulary": renumbered,
    "the same weights": lambda: {"tuned": "base"},
    "not swapped": lambda: {"base": "tuned", "tuned": "base"},
    "new_data has 3 distinct rows": lambda: {"new": NEW[:3] * 20},
    "replay_dataset has 0 distinct rows": lambda: {"new": NEW[:99], "old": NEW[:50]},
    "new_data, row 20: ": lambda: {"new": [*NEW[:20], {"words": "w1"}]},
    "the tuned model's folder": lambda: {"output_dir": "./tuned/"},
    "is not empty": lambda: {"output_dir": "."},
    "models that write text": lambda: {"base": tiny.bert(), "tuned": tiny.bert(1)},
    "Quantized weights cannot be repaired": lambda: {"load_in_4bit": True},
    "scope must be": lambda: {"scope": "all"},
    "nothing to do": lambda: {"distill_steps": 0, "filter_strength": 0},
    "distill_steps must be a whole number": lambda: {"distill_steps": -1},
    "max_drop names 'maths'": lambda: {"max_drop": {"maths": 1}},
    "A repair with max_drop chooses": lambda: {"max_drop": 1, "retention_dataset": HELD_OUT[:10]},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    base, tuned = folders()
    given = {"base": base, "tuned": tuned} | BAD[message]()
    before = files(base, tuned)
    with pytest.raises(ValueError, match=message):
        run_repair(**given)
    assert files(base, tuned) == before
    assert not list(Path().glob("repaired/*.*"))


def test_the_command_exits_as_compare_does(capsys):
    for name, rows in {"new": NEW, "old": OLD, "held": HELD_OUT}.items():
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = ["repair", *folders(), "--new-data", "new.jsonl", "--replay", "old.jsonl", "--retention", "held.jsonl"]
    assert main([*command, "--out", "a", "--max-drop", "1", "--distill-steps", "4"]) == 0
    assert "Repaired" in capsys.readouterr().out
    assert Path("a/README.md").exists()
    assert main([*command, "--out", "b", "--max-drop", "0.1", "--distill-steps", "0", "--filter-strength", "0.01"]) == 1
    assert main([*command, "--out", "a"]) == 2
    assert "is not empty" in capsys.readouterr().err
