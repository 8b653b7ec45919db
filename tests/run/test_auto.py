"""What is chosen automatically, that the card repeats the run, and the settings that the choices use."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from hypothesis import given
from hypothesis import strategies as st
from trl import SFTConfig

from replay_trainer import (
    ReplayBuffer,
    ReplayConfig,
    ReplayMixin,
    ReplaySFTTrainer,
    ReplayTrainer,
    RoDConfig,
    RoDTrainer,
    Task,
    train_sequence,
)
from replay_trainer.evaluate import Slice
from replay_trainer.methods.steering import budget as steering
from replay_trainer.methods.steering.drift import CONTROLLER
from replay_trainer.run import facts
from replay_trainer.run.auto.rule import NEAR_SHARE
from tests import tiny
from tests.repairing import test_repair as repair_tests

KEPT, OLD = {"kept": tiny.rows("text", 24, 3)}, tiny.rows("messages", 12, 2)
BRIEF = {"self_replay_rows": 8, "self_replay_length": 6}


def make(config=None, rows=None, model=None, arguments=(), **given):
    arguments = {"max_steps": 10, "learning_rate": 0.1, **dict(arguments)}
    return ReplaySFTTrainer(
        model or tiny.llama(),
        tiny.arguments(SFTConfig, **arguments),
        train_dataset=tiny.data("messages", 40, 1) if rows is None else rows,
        processing_class=tiny.tokenizer(),
        replay_config=config or auto(),
        **{"retention_dataset": KEPT} | given,
    )


def auto(**changes):
    return ReplayConfig(auto=True, **BRIEF | changes)


def chosen(trainer):
    return trainer._replay.reporter.report().training["auto"]["config"]


def written():
    return list(map(json.loads, Path("out/_replay/self_replay.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("old", [None, {"x`</td>```": OLD}])
def test_the_cards_config_repeats_the_run_without_the_switch(old, capsys):
    rows = tiny.data("messages", 160, 1)
    first = tiny.trained(trainer := make(auto(max_drift=1e-5, holdout_rows=16), rows, replay_dataset=old))
    trainer.save_model()
    (block,) = re.findall(r"```yaml\n(.*?)```", Path("out/README.md").read_text(), re.DOTALL)
    config = ReplayConfig(**yaml.safe_load(block))
    assert not config.auto and config.holdout_rows == 16 and "</td>" not in block
    again = make(config, rows, replay_dataset=(old or {}) | {"self": "self"}, arguments={"output_dir": "again"})
    assert tiny.trained(again).equal(first)
    assert again.retention_report().slices == trainer.retention_report().slices
    printed = capsys.readouterr().out
    assert all(reason in printed for reason in trainer.retention_report().training["auto"]["reasons"])
    assert "Protection added" in printed and "MB on each device" in printed


def test_it_keeps_an_old_rule_that_plain_training_loses():
    def report(config):
        rows = tiny.datasets.Dataset.from_list(repair_tests.NEW)
        args = tiny.arguments(SFTConfig, optim="adamw_torch", learning_rate=1e-2, num_train_epochs=2)
        given = {"processing_class": tiny.tokenizer(chat=False), "retention_dataset": {"old": repair_tests.HELD_OUT}}
        trainer = ReplaySFTTrainer(repair_tests.pair()[0], args, train_dataset=rows, replay_config=config, **given)
        trainer.train()
        return trainer.retention_report().slices

    plain, ours = (
        report(ReplayConfig(replay_ratio=0, holdout_rows=16)),
        report(ReplayConfig(auto=True, self_replay_length=28, holdout_rows=16)),
    )
    assert plain["old"].drop > 1
    assert ours["old"].drop < 0.5 * plain["old"].drop and ours["eval"].drop < 0.8 * plain["eval"].drop < 0


def test_held_out_rows_are_the_target_and_are_never_trained():
    rows = tiny.data("messages", 160, 1)
    trainer = make(auto(holdout_rows=16), rows, arguments={"max_steps": -1, "num_train_epochs": 1})
    sides = [{tuple(row["input_ids"]) for row in own} for own in (trainer.train_dataset, trainer.eval_dataset)]
    assert list(map(len, sides)) == [144, 16] and not sides[0] & sides[1]
    trainer.train()
    report = trainer.retention_report()
    assert report.slices["eval"].is_target and report.training["trained"]["new_rows"] == 144
    assert "task was not measured" not in str(report)


def test_a_subclass_may_pass_its_rows_by_position():
    class Parent(transformers.Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    mine, rows = type("Mine", (ReplayMixin, Parent), {}), tiny.data("tokens", 20, 1)
    trainer = mine(tiny.llama(), tiny.arguments(), tiny.collator(), rows, replay_config=ReplayConfig(holdout_rows=3))
    assert (len(trainer.train_dataset), len(trainer.eval_dataset)) == (17, 3)


def test_a_field_that_is_set_wins():
    found = chosen(make(auto(replay_ratio=0.3, replay_kl_weight=2)))
    assert (found["replay_ratio"], found["replay_kl_weight"]) == (0.3, 2) and "max_drift" not in found
    plain = tiny.trained(make(ReplayConfig(auto=False)))
    assert tiny.trained(make(ReplayConfig(auto=True, replay_ratio=0))).equal(plain)
    weights = chosen(make(auto(replay_source_weights="a=3,b=1"), replay_dataset={"a": OLD, "b": OLD}))
    assert weights["replay_source_weights"] == {"a": 0.5625, "b": 0.1875, "self": 0.25}


@pytest.mark.parametrize(
    ("epochs", "settings", "replayed"),
    [(1, {}, 40), (30, {}, 768), (12, {"self_replay_near": 0}, 128), (30, {"max_drop": 1}, 896), (140, {}, 800)],
)
def test_a_short_run_replays_more_but_never_over_half(epochs, settings, replayed):
    ratio = chosen(make(auto(**settings), arguments={"max_steps": -1, "num_train_epochs": epochs}))["replay_ratio"]
    assert 40 * epochs * ratio / (1 - ratio) == pytest.approx(replayed, abs=2)


def test_the_suite_is_scored_where_there_is_no_retention_set_and_it_fits():
    trainer = make(model=tiny.llama(max_position_embeddings=512), retention_dataset=None)
    assert "math" in trainer._replay.context.monitor.suite.slices and chosen(trainer)["retention_steps"] == 0
    reasons = make(retention_dataset=None)._replay.reporter.report().training["auto"]["reasons"]
    assert "Forgetting is not measured" in " ".join(reasons)


def test_some_of_its_rows_are_like_the_new_prompts():
    rows = [{"messages": [{"role": "user", "content": f"yes no {n}"}, row["messages"][1]]} for n, row in enumerate(OLD)]
    make(rows=tiny.datasets.Dataset.from_list(rows))
    starts = [row["segments"][0]["text"].startswith("<user> yes") for row in written()]
    assert any(starts) and starts == [row["topic"] == "near" for row in written()]
    assert sum(row["topic"] in ("near", "everyday", "statements") for row in written()) == int(NEAR_SHARE * len(starts))


@pytest.mark.parametrize("own_weight", [0, 1])
def test_some_answers_begin_as_the_new_ones_unless_the_ordinary_loss_would_teach_that(own_weight):
    rows = [{"messages": [row["messages"][0], {"role": "assistant", "content": "yes w3"}]} for row in OLD]
    make(auto(self_replay_rows=300, replay_weight=own_weight), tiny.datasets.Dataset.from_list(rows))
    answers = [
        row["segments"][1]["text"] for row in written() if row["topic"] not in ("near", "everyday", "statements")
    ]
    assert (sum(answer.startswith("yes") for answer in answers) > len(answers) / 12) == (own_weight == 0)


def test_its_own_rows_get_no_ordinary_loss_beside_real_ones():
    config = ReplayConfig(**BRIEF, replay_ratio=0.5, replay_loss_mean="separate", replay_kl_weight=0, replay_weight=2)

    def change(**weights):
        trainer = make(replace(config, **weights), replay_dataset={"a": OLD, "b": "self"}, arguments={"max_steps": 1})
        return tiny.trained(trainer) - tiny.weights(tiny.llama())

    new, both = change(replay_weight=0), change()
    real, own = change(self_replay_weight=0) - new, change(replay_weight=0, self_replay_weight=2) - new
    assert min(real.norm(), own.norm()) > 0.01 and torch.allclose(new + real + own, both, atol=1e-6)


def test_the_drift_is_the_kl_on_rows_that_are_never_trained_and_raises_the_weight():
    trainer = make(auto(max_drift=1e-3), arguments={"max_steps": 17, "save_strategy": "steps", "save_steps": 8})
    whole, rows = tiny.trained(trainer), trainer._replay.plan.rows
    held_out, trained = ([source.row(at) for at in range(source.size)] for source in (rows.held_out, rows.sources[0]))
    assert not {tuple(row["input_ids"]) for row in held_out} & {tuple(row["input_ids"]) for row in trained}
    then, divergences = transformers.AutoModelForCausalLM.from_pretrained("out/checkpoint-8"), []
    for row in held_out:
        ids, at = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"][1:]) >= 0
        ours, theirs = (model(ids).logits[0, :-1][at].log_softmax(1) for model in (then, tiny.llama()))
        divergences += (theirs.exp() * (theirs - ours)).sum(1).tolist()
    history = trainer.retention_report().training["drift"]
    assert history[1]["drift"] == pytest.approx(sum(divergences) / len(divergences), rel=1e-3)
    assert [(look["step"], look["level"]) for look in history] == [(1, 1), (8, 2), (16, 4)]

    resumed = make(auto(max_drift=1e-3), arguments={"max_steps": 17})
    assert tiny.trained(resumed, resume_from_checkpoint="out/checkpoint-8").equal(whole)
    assert resumed.retention_report().training["drift"] == history
    assert not tiny.trained(make(auto(max_drift=100), arguments={"max_steps": 17})).allclose(whole, atol=1e-4)


@given(st.floats(1, 8), st.floats(min_value=0) | st.just(float("nan")), st.floats(1e-3, 10))
def test_the_level_follows_the_drift_within_its_limits(level, drift, most):
    found = CONTROLLER.update({"self": level}, {"drift": drift / most})["self"]
    assert max(level / 2, 1) <= found <= min(2 * level, 8) and (found <= level if drift <= most else found >= level)


def test_a_budget_begins_at_three_times_the_weight_and_eases_off_no_further_than_that_weight():
    never_moved = make(auto(max_drop=50, steering_steps=100, max_drift=9))
    tripled = make(auto(replay_kl_weight=1.5, max_drift=9))
    torch.testing.assert_close(tiny.trained(never_moved), tiny.trained(tripled))
    (trainer := make(auto(max_drop=50, steering_steps=3))).train()
    moves = trainer.retention_report().training["steering"]["history"]
    assert [move["boosts"]["self"] for move in moves] == pytest.approx([1.8, 1.08, 1])
    assert trainer.retention_report().verdict == "pass"
    (drifting := make(auto(max_drop=50, steering_steps=100, max_drift=1e-9))).train()
    assert "ended at 3," in str(drifting.retention_report())  # 0.5, three times for the budget and twice for the drift.
    assert [log["replay/kl_weight"] for log in drifting.state.log_history if "replay/kl_weight" in log] == [1.5, 3]


@pytest.mark.parametrize(("metric", "budget", "rises"), [("loss", 0.1, False), ("accuracy", 30, True)])
def test_just_within_its_budget_a_loss_eases_off_and_a_score_presses_on(metric, budget, rises, monkeypatch):
    monkeypatch.setattr(steering, "pressure", lambda *_: 0.9)
    rows = tiny.rows("prompt", 80, 3)
    if metric == "accuracy":
        rows = [{"prompt": row["prompt"], "choices": [" a", " b"], "answer": at % 2} for at, row in enumerate(rows)]
    config = auto(max_drop=budget, steering_steps=6, max_drift=9)
    (trainer := make(config, retention_dataset={"kept": Slice(rows, metric=metric)})).train()
    (move,) = trainer.retention_report().training["steering"]["history"]
    assert (move["boosts"]["self"] > 3) == rises


def test_a_teacher_that_will_not_fit_is_stored_and_an_adapter_needs_none(monkeypatch):
    weights = 4 * tiny.llama().num_parameters()
    for room, is_stored in [(5.1, False), (4.9, True)]:  # Weights, gradients, two moments and the copy.
        monkeypatch.setattr(facts, "device_memory", lambda *_, room=room: room * weights / 0.75)
        trainer = make()
        assert ("teacher_top_k" in chosen(trainer)) == is_stored
    trainer.train()
    assert "stored" in trainer.retention_report().training["settings"]["teacher"]
    monkeypatch.setattr(facts, "device_memory", lambda *_: 1)
    assert "teacher_top_k" not in chosen(make(auto(lora_rank=2)))


def classifier(**given):
    collator = transformers.DataCollatorWithPadding(tiny.tokenizer())
    return ReplayTrainer(tiny.bert(), tiny.arguments(), collator, tiny.data("classes", 160, 1), **given)


def test_a_model_that_cannot_write_is_distilled_on_the_rows_that_it_is_given():
    trainer = classifier(replay_config=ReplayConfig(auto=True), replay_dataset=tiny.rows("classes", 9, 2))
    assert "distillation" in trainer._replay.methods and len(trainer.train_dataset) == 160
    assert "replay_ratio" not in chosen(classifier(replay_config=ReplayConfig(auto=True, lwf_weight=1)))


@pytest.mark.parametrize("how", ["demand", "buffer", "model_init"])
def test_other_ways_to_choose_rows_and_to_make_the_model(how):
    cls, config = (
        (RoDTrainer, RoDConfig(auto=True, specialist_max_steps=2, **BRIEF))
        if how == "demand"
        else (ReplayTrainer, auto())
    )
    given = {"model_init": lambda: tiny.llama()} if how == "model_init" else {"model": tiny.llama()}
    if how == "buffer":
        given, config = given | {"replay_dataset": ReplayBuffer(8)}, ReplayConfig(auto=True)
    given |= {"train_dataset": tiny.data("tokens", 40, 1), "retention_dataset": KEPT, "replay_config": config}
    trainer = cls(args=tiny.arguments(), data_collator=tiny.collator(), processing_class=tiny.tokenizer(), **given)
    trainer.train()
    assert trainer.retention_report().training["trained"]["row_share"] > 0
    assert any(log.get("replay/kl_replay", 0) > 0 for log in trainer.state.log_history)


@pytest.mark.parametrize("form", ["messages", "classes"])
def test_a_sequence_replays_its_tasks_and_any_rows_of_the_models_own(form):
    tasks = [Task(f"t{seed}", tiny.rows(form, 16, seed), tiny.rows(form, 4, seed + 5)) for seed in (1, 2)]
    model, config = (tiny.llama(), auto()) if form == "messages" else (tiny.bert(), ReplayConfig(auto=True))
    given = {"data_collator": transformers.DataCollatorWithPadding(tiny.tokenizer())} if form == "classes" else {}
    report = train_sequence(
        model, tasks, tiny.arguments(), replay_config=config, processing_class=tiny.tokenizer(), **given
    )
    settings = report.training["settings"]
    assert settings["replay_source_weights"] == ({"t1": 0.75, "self": 0.25} if form == "messages" else {"t1": 1})
    assert settings["teacher"] == "a frozen copy"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"auto": "false"}, "auto must be True or False"),
        ({"max_drift": 0}, "max_drift must be above 0"),
        ({"max_drift": 0.1}, 'no effect without replay_dataset="self"'),
        ({"holdout_rows": 40}, "it has only 40"),
        ({"auto": True, "self_replay_near": 1}, "a share of the rows"),
        ({"auto": True, "self_replay_near": 0.5}, "needs prompts as text"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make(ReplayConfig(**settings), tiny.data("text", 40, 1))


def test_it_holds_out_a_target_where_another_library_has_wrapped_the_trainer(monkeypatch):
    start = transformers.Trainer.__init__
    monkeypatch.setattr(transformers.Trainer, "__init__", lambda *args, **kwargs: start(*args, **kwargs))
    swapped = type("Swapped", (ReplayMixin, transformers.Trainer), {})
    given = tiny.llama(), tiny.arguments(), tiny.collator(), tiny.data("tokens", 12, 1)
    trainer = swapped(*given, processing_class=tiny.tokenizer(), replay_config=ReplayConfig(holdout_rows=4))
    assert (len(trainer.train_dataset), len(trainer.eval_dataset)) == (8, 4)
