"""A sequence that starts from last month's adapter trains it further, and measures from it."""

import shutil

import pytest
from trl import SFTConfig

from replay_trainer import ReplayConfig, ReplaySFTTrainer, SequenceConfig, Task, train_sequence
from replay_trainer.evaluate import compare
from tests import tiny
from tests.evaluate.test_compare import save
from tests.models.test_saved_models import adapter_on

KEPT = {"kept": tiny.rows("text", 12, 9)}
TASKS = [Task(name, tiny.rows("text", 8, n), tiny.rows("text", 8, n + 5)) for n, name in enumerate(["april", "may"])]


def run(model, tasks, **options):
    return train_sequence(
        model, tasks, tiny.arguments(SFTConfig, max_steps=1), retention_dataset=KEPT, **tiny.by_hand(options)
    )


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_it_goes_on_from_the_adapter_as_a_trainer_would(is_in_memory):
    model = adapter_on(save(tiny.llama(), "base"))
    before, weights = compare("base", "adapter", KEPT, progress=False).slices["kept"].score, tiny.weights(model)
    first = run(model if is_in_memory else "adapter", TASKS[:1])
    assert tiny.weights(model).equal(weights) and first.settings["base"]["model"] == "base with an adapter"

    rows, args = (
        tiny.datasets.Dataset.from_list(TASKS[0].train),
        tiny.arguments(SFTConfig, max_steps=1, output_dir="one"),
    )
    (alone := ReplaySFTTrainer(model, args, train_dataset=rows, retention_dataset=KEPT, **tiny.by_hand({}))).train()
    assert first.slices["kept"].score == pytest.approx(alone.retention_report().slices["kept"].score, abs=1e-5)

    shutil.rmtree("adapter")
    found = run(None, TASKS[1:]).slices["kept"]
    after = compare("base", "out/may", KEPT, progress=False).slices["kept"].score
    assert (found.base, found.score) == pytest.approx((before, after), abs=1e-5)


def test_a_second_adapter_and_another_start_are_refused():
    adapter_on(save(tiny.llama(), "base"))
    for options in ({"replay_config": ReplayConfig(lora_rank=2)}, {"sequence_config": SequenceConfig(column_rank=2)}):
        with pytest.raises(ValueError, match="has an adapter, which the tasks train further"):
            run("adapter", TASKS, **options)
    run("adapter", TASKS[:1])
    with pytest.raises(ValueError, match="from another model"):
        run("base", TASKS)


def test_the_next_command_of_a_second_tune_compares_it_with_the_first():
    adapter_on(save(tiny.llama(), "base"))
    args, rows = tiny.arguments(SFTConfig, max_steps=1), tiny.datasets.Dataset.from_list(TASKS[0].train)
    trainer = ReplaySFTTrainer("adapter", args, train_dataset=rows, retention_dataset=KEPT, **tiny.by_hand({}))
    trainer.train()
    assert "replay-trainer compare adapter out" in str(trainer.retention_report())
