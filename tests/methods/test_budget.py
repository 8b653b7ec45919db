"""`keep_budget`. The new rows are one short phrase, so that a tiny model both learns and forgets quickly."""

import json
import math
import re
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from replay_trainer import ReplayConfig, RoDConfig, RoDTrainer, interpolate
from replay_trainer.evaluate import Slice, compare
from replay_trainer.evaluate.statistics import PairedDrop
from replay_trainer.evaluate.validation import Prediction
from replay_trainer.methods.steering.budget import CONTROLLER, pressure
from tests import tiny
from tests.tiny import arguments, distance, trained
from tests.trainers.test_drop_in import causal

NEW = [{"input_ids": [9, 10, 11, 12 + n % 3], "labels": [9, 10, 11, 12 + n % 3]} for n in range(24)]


def teacher_rows(count, seed):
    """The starting model's own samples, on which any change to it is a loss."""
    model = tiny.llama()
    torch.manual_seed(seed)
    ids = model.generate(torch.randint(8, 64, (count, 1)), do_sample=True, top_k=0, max_new_tokens=24, eos_token_id=99)
    return [{"input_ids": row, "labels": row} for row in ids.tolist()]


OLD = teacher_rows(200, 1)
KEPT = teacher_rows(60, 2)


def budgeted(budget, retention=None, **changes):
    config = {name: changes.pop(name) for name in list(changes) if hasattr(ReplayConfig, name)}
    config = {"replay_ratio": 0.25, "keep_budget": True, "max_drop": budget, "retention_steps": 0} | config
    config = {"on_budget_miss": "repair" if config["keep_budget"] else "report"} | config
    return causal(
        args=arguments(**{"max_steps": 30, "learning_rate": 0.1} | changes),
        train_dataset=NEW,
        replay_dataset={"old": OLD},
        retention_dataset=retention or {"old": KEPT, "new": Slice(NEW[:3], target=True)},
        replay_config=ReplayConfig(**config),
    )


def steering(trainer):
    return trainer.retention_report().training["steering"]


def test_steering_forgets_less_under_a_tight_budget_and_learns_more_under_a_loose_one():
    shared = {"replay_weight": 0, "replay_kl_weight": 0.25, "optim": "adamw_torch", "learning_rate": 2e-3}
    shared["max_steps"] = 60
    fixed = budgeted(0.1, keep_budget=False, **shared)
    tight, loose = (budgeted(budget, on_budget_miss="report", **shared) for budget in (0.1, 3))
    for trainer in (tight, fixed, loose):
        trainer.train()
    reports = [trainer.retention_report() for trainer in (tight, fixed, loose)]
    assert np.all(np.diff([report.slices["old"].drop for report in reports]) > 0.02)
    assert steering(tight)["history"][-1]["boosts"]["old"] > 1 > steering(loose)["history"][-1]["boosts"]["old"]
    assert reports[2].slices["new"].score < reports[0].slices["new"].score
    assert any("budget/kl_weight/old" in entry for entry in tight.state.log_history)


def ids_of(rows):
    return {tuple(row["input_ids"]) for row in rows}


def test_steering_items_are_neither_trained_nor_reported():
    documents = [{**row, "document": index // 2} for index, row in enumerate(teacher_rows(60, 3))]
    run = budgeted(1, {"old": KEPT, "other": documents})._replay
    steered_on = run.context.validation_items.suite.slices
    reported = run.context.monitor.suite.slices
    assert ids_of(reported["old"].rows) == ids_of(KEPT)
    assert ids_of(steered_on["old"].rows) == ids_of(OLD) - ids_of(run.policy.sources[1].rows) != set()
    sides = [set(side["other"].documents) for side in (steered_on, reported)]
    assert list(map(len, sides)) == [10, 20]
    assert sides[0] | sides[1] == set(range(30))


TOO_LATE = {"steering_steps": 1000, "replay_weight": 0, "replay_kl_weight": 0.01}


@pytest.mark.parametrize("rank", [None, 2])
def test_a_miss_falls_back_to_an_interpolation_and_keeps_the_trained_weights(rank):
    settings = {"lora_rank": rank, **TOO_LATE}
    unrepaired = budgeted(0.15, on_budget_miss="report", **settings)
    unrepaired.train()
    assert not unrepaired.retention_report().passed
    assert not Path("out/_replay/trained").exists()

    trainer = budgeted(0.15, **settings)
    with pytest.warns(UserWarning, match="without passing: old .* of the way from the start .* new .* to "):
        trainer.train()
    trainer.save_model()
    report = trainer.retention_report()
    weight = int(re.match(r"\d+", steering(trainer)["fallback"]["weights"])[0]) / 100
    expected = interpolate(tiny.llama(), unrepaired.model, weight)
    assert report.passed
    assert distance(tiny.weights(trainer.model), tiny.weights(expected)) < 1e-6
    again = compare(tiny.llama(), expected, {"old": KEPT}, max_drop=0.15, cache=False)
    assert again.passed
    assert again.slices["old"].drop == pytest.approx(report.slices["old"].drop, abs=1e-5)

    folder = "out/_replay/trained"
    saved = peft.PeftModel.from_pretrained(tiny.llama(), folder) if rank else type(expected).from_pretrained(folder)
    assert torch.equal(tiny.weights(saved), tiny.weights(unrepaired.model))
    assert "The trained weights are in" in (card := Path("out/README.md").read_text())
    assert f"That gave up {1 - steering(trainer)['fallback']['kept']:.0%} of the task's gain" in card


@pytest.mark.parametrize("rank", [None, 2])
def test_the_filter_keeps_more_of_the_target_than_interpolation_within_the_same_budget(rank):
    reports = []
    for way in ("repair", "filter"):
        trainer = budgeted(0.15, on_budget_miss=way, lora_rank=rank, **TOO_LATE)
        trainer.train()
        reports.append(trainer.retention_report())
    assert reports[1].passed
    assert reports[1].slices["new"].score < reports[0].slices["new"].score - 0.1
    again = compare(tiny.llama(), trainer.model, {"old": KEPT}, cache=False).slices["old"]
    assert "filtered at" in str(reports[1])
    assert again.drop == pytest.approx(reports[1].slices["old"].drop, abs=1e-5)


def diverging():
    trainer = budgeted(0.5, save_strategy="steps", save_steps=10)
    trainer.compute_loss_func = lambda outputs, labels, num_items_in_batch: (
        trainer.model.loss_function(outputs.logits, labels, 64) * (torch.nan if trainer.state.global_step >= 25 else 1)
    )
    return trainer


def test_a_checkpoint_wins_if_training_later_went_wrong():
    trainer = diverging()
    trainer.train()
    assert steering(trainer)["fallback"]["weights"] == "those of checkpoint-20"
    assert trainer.retention_report().passed
    saved = type(trainer.model).from_pretrained("out/checkpoint-20")
    assert torch.equal(tiny.weights(trainer.model), tiny.weights(saved))

    resumed = diverging()
    assert torch.equal(trained(resumed, resume_from_checkpoint="out/checkpoint-30"), tiny.weights(saved))

    budgeted(0.5, save_strategy="steps", save_steps=20, max_steps=20).train()  # Another run's now has that name.
    resumed = diverging()
    resumed.train("out/checkpoint-30")
    assert steering(resumed)["fallback"]["weights"] == "those of checkpoint-10"


def test_when_nothing_useful_holds_it_says_so_and_leaves_the_trained_weights():
    expected = trained(budgeted(1e-4, on_budget_miss="report", **TOO_LATE))
    trainer = budgeted(1e-4, **TOO_LATE)
    with pytest.warns(UserWarning, match="No checkpoint or interpolation both passes"):
        assert torch.equal(trained(trainer), expected)
    assert trainer.retention_report().verdict == "fail"


def test_accumulation_and_resuming_do_not_change_the_run():
    settings = {"save_strategy": "steps", "save_steps": 4, "max_steps": 10, "steering_steps": 2, "learning_rate": 0.05}
    whole = budgeted(0.1, **settings)
    resumed = budgeted(0.1, **settings)
    weights = trained(whole)
    assert distance(trained(resumed, resume_from_checkpoint="out/checkpoint-4"), weights) < 1e-6
    assert steering(resumed) == steering(whole)
    split = budgeted(0.1, per_device_train_batch_size=2, gradient_accumulation_steps=4, **settings)
    assert distance(trained(split), weights) < 1e-5

    state = Path("out/checkpoint-4/replay_state.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"methods": {}}))
    with pytest.raises(ValueError, match="was not steered on these items"):
        budgeted(0.1, **settings).train("out/checkpoint-4")


def test_it_steers_rod_and_self_replay():
    config = RoDConfig(keep_budget=True, max_drop=0.5, self_replay_rows=12, self_replay_length=8)
    options = {"replay_dataset": "self", "retention_dataset": {"old": KEPT}, "reference_model": tiny.llama(1)}
    trainer = causal(RoDTrainer, replay_config=config, **options)
    trainer.train()
    assert trainer.retention_report().slices["old"].n == 40
    assert "self" in steering(trainer)["history"][0]["boosts"]


@pytest.mark.parametrize(("budget", "unit"), [(0.1, "loss"), (30, "accuracy"), (5, "accuracy")])
def test_a_slice_too_small_to_split_is_told_what_it_needs(budget, unit):
    def build(count):
        rows = (
            tiny.rows("text", count, 1)
            if unit == "loss"
            else [{"prompt": "w1", "choices": ["w2", "w3"], "answer": 0}] * count
        )
        return budgeted(budget, {"small": rows})

    with pytest.raises(ValueError, match=r"'small' .* needs \d+ items, and it has 10") as refusal:
        build(10)
    needed = int(re.search(r"needs (\d+)", str(refusal.value))[1])
    reported = len(build(needed)._replay.context.monitor.suite.slices["small"].items)
    assert PairedDrop.of([1] * reported, [1] * reported, [1] * reported, unit).verdict(budget) == "pass"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"max_drop": None}, "needs a budget"),
        ({"replay_kl_weight": 0}, "replay_kl_weight cannot be 0"),
        ({"replay_ratio": 0}, "replay_ratio cannot be 0"),
        ({"on_budget_miss": "ignore"}, "'filter' or 'report'"),
        ({"keep_budget": False, "on_budget_miss": "repair"}, "no effect without keep_budget"),
        ({}, '"self" for rows that the model generates'),
    ],
)
def test_bad_settings(config, message):
    with pytest.raises(ValueError, match=message):
        causal(retention_dataset=KEPT, replay_config=ReplayConfig(**{"keep_budget": True, "max_drop": 1} | config))


def test_the_most_pressed_slice_moves_all_sources():
    def steered(factors, pressures, sources):
        return list(CONTROLLER.update(dict(zip(sources, factors, strict=True)), pressures).values())

    assert steered([1, 1, 1], {"A": 100, "b": 0}, ["a", "b", "c"]) == [2, 1, 2]
    assert steered([2, 1], {"a": 0, "b": 0.75, "other": 1}, ["a", "b"]) == [2, 2]
    assert steered([1, 1], {"a": 0, "b": 0}, ["a", "b"]) == [0.6, 0.6]
    assert steered([16, 8], {"a": math.inf, "b": 0}, ["a", "b"]) == [16, 8]


@given(st.integers(0, 99), st.floats(0.01, 1), st.floats(0, 1))
def test_pressure_is_at_least_1_over_the_budget_and_rises_with_the_drop(seed, budget, shift):
    noise = np.random.default_rng(seed).normal(0, 0.05, 20)
    lower, higher = (PairedDrop.of([0] * 20, noise + extra, [1] * 20, "loss") for extra in (shift, shift + 0.1))
    assert pressure(Prediction(higher, 40), budget) >= pressure(Prediction(lower, 40), budget)
    assert lower.drop <= budget or pressure(Prediction(lower, 40), budget) > 1
