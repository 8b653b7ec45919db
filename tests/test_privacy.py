"""What may be uploaded holds none of the user's cells or paths, and keeps the model's licence."""

import json
from pathlib import Path

import peft
import pytest
import transformers
from huggingface_hub import ModelCard
from trl import SFTConfig

from replay_trainer import (
    ReplayConfig,
    ReplaySFTTrainer,
    RoDConfig,
    RoDSFTTrainer,
    SequenceConfig,
    Task,
    interpolate,
    load_rows,
    repair,
    train_sequence,
)
from replay_trainer.evaluate import Report, compare
from replay_trainer.privacy import without_locations
from tests import tiny
from tests.evaluate.test_compare import PROMPTS, nudged, said, save
from tests.repairing import test_repair as repair_tests

SECRET = "Quill"
SOURCED = [row | {"source": f"{SECRET} ward {n % 3}"} for n, row in enumerate(tiny.rows("text", 60, 2))]
TERMS = "---\n# Ours\nlicense: other\nlicense_name: paints\nlicense_link: LICENSE\n---\n"


def private(name):
    Path(SECRET).mkdir(exist_ok=True)
    return str(Path(SECRET, name).resolve())


def written(name, rows):
    Path(private(name)).write_text("\n".join(map(json.dumps, rows)))
    return private(name)


def licensed(folder, card=TERMS):
    Path(folder, "README.md").write_text(card)
    Path(folder, "LICENSE").write_text("No resale.")
    return folder


def leaks(folder, spared=("_replay", "adapter_config.json")):
    """An adapter's config must say what to load it on."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and not {*path.parts} & {*spared})
    return [str(path) for path in paths if SECRET.encode() in path.read_bytes()]


def assert_licensed(folder):
    data = ModelCard.load(Path(folder, "README.md"), ignore_metadata_errors=True).data
    assert (data.license, data.license_name) == ("other", "paints") and Path(
        folder, "LICENSE"
    ).read_text() == "No resale."


RUNS = {
    "auto": ReplayConfig(auto=True, max_drop=9, self_replay_rows=8, self_replay_length=4, steering_steps=1),
    "penalty": ReplayConfig(ewc_pull=0.1, ewc_rows=8, replay_max_length=3),
    "rod": RoDConfig(specialist_max_steps=2),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_trainers_folder_holds_no_cell_or_path_and_has_the_licence(name):
    start = licensed(save(tiny.llama(), private("start")))
    args = tiny.arguments(SFTConfig, max_steps=3, save_strategy="steps", save_steps=2, logging_steps=1)
    trainer = (RoDSFTTrainer if name == "rod" else ReplaySFTTrainer)(
        start,
        args,
        train_dataset=load_rows(written("new.jsonl", tiny.rows("messages", 16, 1))),
        replay_dataset=written("old.jsonl", SOURCED),
        retention_dataset=written("kept.jsonl", tiny.rows("text", 30, 3)),
        replay_config=RUNS[name],
    )
    trainer.train()
    trainer.create_model_card()
    trainer.save_model()
    assert not leaks("out") and "source 3" in Path("out/README.md").read_text()
    assert_licensed("out")


def test_a_source_keeps_the_name_that_the_user_repeats():
    old = [row | {"source": name} for name in ("Math", "web") for row in tiny.rows("text", 4, 2)]

    def names(**settings):
        given = {"replay_dataset": old, "retention_dataset": {"math": tiny.rows("text", 4, 3)}}
        given |= {"train_dataset": tiny.data("text", 8, 1), "replay_config": ReplayConfig(**settings)}
        (trainer := ReplaySFTTrainer(save(tiny.llama(), "start"), tiny.arguments(SFTConfig), **given)).train()
        assert trainer.retention_report().slices["math"].has_replay
        return list(trainer.retention_report().training["settings"]["replay_source_weights"])

    assert names() == ["Math", "source 2", "self"]
    assert names(replay_source_weights="Math=1,web=3") == ["Math", "web", "self"]


@pytest.mark.parametrize("cell", ["ada{}@clinic.example", "/home/ada/{}.txt", "https://ward.example/{}", "Bed {}"])
def test_a_slice_column_that_holds_the_rows_own_data_is_refused(cell):
    values = [cell.format(n if "Bed" in cell else n % 2) for n in range(12)]
    rows = [row | {"slice": value} for row, value in zip(tiny.rows("text", 12, 1), values, strict=True)]
    with pytest.raises(ValueError, match="Slice names are published in the card"):
        compare(tiny.llama(), tiny.llama(), rows, tiny.tokenizer())


def adapter_on(base):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    config = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
    args = tiny.arguments(SFTConfig, output_dir=private("march"), optim="adamw_torch", learning_rate=1e-2)
    rows = tiny.datasets.Dataset.from_list(repair_tests.NEW)
    (trainer := ReplaySFTTrainer(model, args, train_dataset=rows, peft_config=config)).train()
    trainer.save_model()
    return private("march")


def test_a_sequence_from_an_adapter_holds_no_cell_or_path_and_has_the_adapters_licence():
    start = licensed(adapter_on(save(tiny.llama(), private("base"))))
    tasks = [Task(name, tiny.rows("text", 8, n), tiny.rows("text", 8, n + 5)) for n, name in enumerate("ab")]
    given = {"replay_dataset": written("old.jsonl", SOURCED), "sequence_config": SequenceConfig(buffer_size=4)}
    train_sequence(start, tasks, tiny.arguments(SFTConfig, max_steps=2), **given)
    assert not leaks("out")
    assert_licensed("out/b")


@pytest.mark.parametrize("is_adapter", [False, True])
def test_a_repaired_or_interpolated_folder_can_be_uploaded_whole(is_adapter):
    base = repair_tests.saved(repair_tests.pair()[0], private("base"))
    tuned = (
        adapter_on(licensed(base))
        if is_adapter
        else licensed(repair_tests.saved(repair_tests.pair()[1], private("tuned")))
    )
    new, old = written("new.jsonl", repair_tests.NEW), written("old.jsonl", SOURCED)
    report = repair(base, tuned, new, old, distill_steps=0, max_length=4, progress=False)
    interpolate(base, tuned, 0.5, "between")
    assert any("were cut" in notice for notice in report.notices)
    for folder in ("repaired", "between"):
        assert not leaks(folder, spared=["adapter_config.json"])
        assert_licensed(folder)


def test_a_card_keeps_a_licence_of_its_own():
    Path("out").mkdir()
    Path("out/README.md").write_text("---\nlicense: mit\n---\n")
    given = {"train_dataset": tiny.data("text", 8, 1), "retention_dataset": tiny.rows("text", 4, 3)}
    (trainer := ReplaySFTTrainer(licensed(save(tiny.llama(), "start")), tiny.arguments(SFTConfig), **given)).train()
    trainer.save_model()
    assert ModelCard.load("out/README.md").data.license == "mit" and not Path("out/LICENSE").exists()


def test_a_report_quotes_no_item_in_a_models_folder_unless_asked_to():
    asked = [{"prompt": prompt, "answer": said(tiny.llama(), prompt), "max_new_tokens": 3} for prompt in PROMPTS]
    report = compare(tiny.llama(), save(nudged(0.3), "tuned"), asked, progress=False)
    places = {"report.json": True, "tuned/report.json": False, "tuned/a/b.json": False, "tuned/_replay/a.json": True}
    for path, quotes in places.items():
        report.save(path)
        assert bool(Report.load(path).slices["retention"].examples) == quotes, path
    report.save("tuned/report.json", include_examples=True)
    assert Report.load("tuned/report.json") == report


def test_an_error_in_a_ranking_has_no_path_or_url():
    message = "The endpoint http://10.1.2.3:8080/v1 answered 500, with cannot open /home/ann/run/model.gguf."
    assert without_locations(message) == "The endpoint [URL] answered 500, with cannot open model.gguf."
