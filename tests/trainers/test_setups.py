"""Ordinary ways to load a model, write a template or sweep a setting."""

import shutil
from datetime import datetime
from pathlib import Path

import accelerate
import pytest
import torch
from transformers import EarlyStoppingCallback
from transformers.utils import chat_template_utils
from trl import SFTConfig

from replay_trainer import ReplayConfig, RoDConfig, RoDSFTTrainer, RoDTrainer, Task, train_sequence
from replay_trainer.evaluate import Slice, compare
from replay_trainer.models.checksums import weights_digest
from tests import tiny
from tests.methods.test_budget import KEPT, TOO_LATE, budgeted, steering
from tests.tiny import arguments, data, distance, trained
from tests.trainers.test_drop_in import causal, sft

OLD = tiny.rows("messages", 9, 2)
PLACES = {"model.embed_tokens": "cpu", "model.layers.0": "cpu", "model.layers.1": "cpu", "model.norm": "cpu"}
PLACES |= {"model.rotary_emb": "cpu", "lm_head": "cpu"}


def hooked(**places):
    return accelerate.dispatch_model(tiny.llama(), PLACES | places, offload_dir="offloaded", force_hooks=True)


@pytest.mark.parametrize(
    "config",
    [
        {"lwf_weight": 1},
        {"replay_kl_weight": 2, "teacher_top_k": 4},
        {"replay_kl_weight": 2, "lora_rank": 2},
        {"ewc_lambda": 1, "ewc_gamma": 1},
        {"specialist_max_steps": 3, "replay_kl_weight": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("make", [causal, sft])
def test_a_device_maps_hooks_change_nothing(make, config):
    def run(model):
        shutil.rmtree("out", ignore_errors=True)
        cls = [{causal: RoDTrainer, sft: RoDSFTTrainer}[make]] if "specialist_max_steps" in config else []
        settings = (RoDConfig if cls else ReplayConfig)(**config)
        # Before TRL 1.15 its default loss fails on a hooked model, with or without us.
        own = {"settings": {"loss_type": "nll"}} if make is sft else {}
        trainer = make(*cls, model=model, replay_dataset=OLD, retention_dataset=KEPT[:4], replay_config=settings, **own)
        return trained(trainer), trainer.retention_report().slices["retention"].drop

    (expected, drop), found = run(tiny.llama()), run(hooked())
    assert distance(found[0], expected) < 1e-5 and found[1] == pytest.approx(drop, abs=1e-5)


def test_a_model_offloaded_to_disk_is_scored_and_told_from_another():
    rows = {"loss": OLD, "asked": [{"prompt": "w1", "pattern": "w[0-2]", "max_new_tokens": 3}]}
    offloaded = hooked(**{"model.embed_tokens": "disk", "model.layers.1": "disk", "lm_head": "disk"})
    assert next(offloaded.parameters()).is_meta
    report = compare(tiny.llama(), offloaded, rows, tiny.tokenizer(), progress=False)
    assert [found.drop for found in report.slices.values()] == pytest.approx([0, 0], abs=1e-5)

    assert weights_digest(offloaded) == weights_digest(offloaded) != weights_digest(tiny.llama(1))


def test_a_teacher_that_would_run_the_student_is_refused():
    model = tiny.llama()
    norm = model.model.norm
    model.model.layers[1].register_forward_hook(lambda module, inputs, output: norm(output))
    with pytest.raises(ValueError, match="still runs the original's LlamaRMSNorm"):
        causal(model=model, replay_config=ReplayConfig(lwf_weight=1)).train()


@pytest.fixture
def on_day(monkeypatch):
    """Gives a tokenizer whose template writes the day, as one of the vocabulary's words."""

    def move_to(day):
        now = classmethod(lambda cls, tz=None: cls(2031, 5, day, tzinfo=tz))
        monkeypatch.setattr(chat_template_utils, "datetime", type("Clock", (datetime,), {"now": now}))
        encode = tiny.tokenizer()
        encode.chat_template = "{% if strftime_now is defined %}{{ strftime_now('w%d') }} {% endif %}" + tiny.TEMPLATE
        return encode

    return move_to


@pytest.mark.parametrize("old", [OLD, "self"], ids=["given", "self"])
def test_a_run_keeps_the_date_that_it_began_on(on_day, old):
    def make(day, **settings):
        own = {"self_replay_rows": 4, "self_replay_length": 4} if old == "self" else {}
        options = {"replay_dataset": old, "retention_dataset": OLD[:3], "replay_config": ReplayConfig(**own)}
        settings |= {"save_strategy": "steps", "save_steps": 4, "assistant_only_loss": True}
        return sft(form="messages", settings=settings, processing_class=on_day(day), **options)

    expected = trained(whole := make(14))
    assert "strftime_now('w%d')" in Path("out/checkpoint-4/chat_template.jinja").read_text()
    assert tiny.tokenizer().decode(whole.train_dataset[0]["input_ids"]).startswith("w14 ")
    shutil.rmtree("out/_replay")
    assert torch.equal(trained(resumed := make(15), resume_from_checkpoint="out/checkpoint-4"), expected)
    assert resumed.retention_report().slices == whole.retention_report().slices

    with pytest.raises(ValueError, match="resume_from_checkpoint in the training arguments"):
        (fresh := make(16, output_dir="other")).train("out/checkpoint-4")
    assert tiny.tokenizer().decode(fresh.train_dataset[0]["input_ids"]).startswith("w16 ")
    told = make(17, output_dir="other", resume_from_checkpoint="out/checkpoint-4")
    assert torch.equal(trained(told, resume_from_checkpoint="out/checkpoint-4"), expected)


def test_rods_cache_and_trace_serve_on_a_later_day(on_day):
    def run(day, **config):
        options = {"processing_class": on_day(day), "replay_dataset": OLD, "replay_config": RoDConfig(**config)}
        return trained(sft(RoDSFTTrainer, "start", form="messages", settings={"output_dir": str(day)}, **options))

    tiny.llama().save_pretrained("start")
    expected, cached = run(14, reference_cache_dir="cache", specialist_max_steps=2), set(Path("cache").rglob("*"))
    assert torch.equal(run(15, reference_cache_dir="cache", specialist_max_steps=2), expected)
    assert set(Path("cache").rglob("*")) == cached
    assert distance(run(16, selection_trace="14/_replay/selection_trace.safetensors"), expected) < 1e-6


@pytest.mark.parametrize("cls", [SFTConfig, tiny.transformers.TrainingArguments])
def test_a_sequence_takes_a_task_on_a_later_day(on_day, cls):
    tasks = [
        Task(name, tiny.rows("messages", 4, seed), tiny.rows("messages", 3, seed + 9)) for seed, name in enumerate("ab")
    ]
    expected = train_sequence(tiny.llama(), tasks, arguments(cls, output_dir="whole"), processing_class=on_day(14))
    train_sequence(tiny.llama(), tasks[:1], arguments(cls), processing_class=on_day(14))
    on_day(28)
    assert train_sequence(None, tasks[1:], arguments(cls)).sequence.matrix == expected.sequence.matrix


@pytest.mark.parametrize("change", [{"rms_norm_eps": 0.5}, {"hidden_act": "relu"}])
@pytest.mark.parametrize(
    ("old", "config"),
    [("self", {"self_replay_rows": 6, "self_replay_length": 6}), (OLD, {"replay_kl_weight": 3, "teacher_top_k": 4})],
    ids=["samples", "teacher"],
)
def test_a_cache_is_not_used_once_the_config_changes(old, config, change):
    def run(folder, **changes):
        options = {"replay_dataset": old, "replay_config": ReplayConfig(replay_ratio=0.5, **config)}
        return trained(causal(model=tiny.llama(**changes), args=arguments(output_dir=folder), **options))

    run("out")
    files = set(Path("out").rglob("*"))
    run("out", use_cache=False)
    assert set(Path("out").rglob("*")) == files
    assert torch.equal(run("out", **change), run("fresh", **change))


@pytest.mark.parametrize("optim_args", [None, "momentum=0.9"])
def test_ewc_pull_under_sgd_holds_the_weights_and_says_how(optim_args):
    def moved(**config):
        args = arguments(num_train_epochs=12, learning_rate=0.02, optim_args=optim_args)
        trainer = causal(args=args, retention_dataset=OLD, replay_config=ReplayConfig(retention_steps=0, **config))
        return float((trained(trainer) - tiny.weights(tiny.llama())).norm()), trainer.retention_report()

    with pytest.warns(UserWarning, match="Under SGD.* limited"):
        held, report = moved(ewc_pull=3, ewc_dataset=OLD)
    assert held < moved()[0] and "Under SGD" in str(report)
    with pytest.warns(UserWarning, match="From 2 it diverges"):
        assert not moved(ewc_lambda=report.training["settings"]["ewc_lambda"], ewc_dataset=OLD)[0] < 100


@pytest.mark.parametrize(
    "others",
    [
        {"ewc_dataset": "self", "self_replay_length": 4},
        {"ewc_importance": "mas", "ewc_rows": 3},
        {"ewc_importance_file": "a"},
    ],
)
def test_a_sweep_may_set_lambda_to_0(others):
    with pytest.warns(UserWarning, match="With ewc_lambda=0 there is no penalty"):
        config = ReplayConfig(ewc_lambda=0.0, **others)
    assert torch.equal(trained(causal(replay_config=config)), trained(causal()))
    with pytest.raises(ValueError, match="no effect without ewc_lambda"):
        ReplayConfig(**others)


def choosing(metric, greater=False, make=causal, **options):
    settings = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": metric, "greater_is_better": greater}
    options = {"eval_dataset": data("tokens", 4, 7), "retention_dataset": {"old": KEPT[:9]}} | options
    return make(**{"settings": settings} if make is sft else {"args": arguments(**settings)}, **options)


@pytest.mark.parametrize("metric", ["retention/old/drop", "eval_retention/overall_loss", "retention/old/score"])
@pytest.mark.parametrize("make", [causal, sft])
def test_a_retention_figure_chooses_the_model_and_stops_the_run(metric, make):
    several = {"a": data("tokens", 4, 7), "b": data("tokens", 4, 8)}
    trainer = choosing(metric, make=make, callbacks=[EarlyStoppingCallback(2)], eval_dataset=several)
    trainer.train()
    report = trainer.retention_report()
    assert (trainer.state.best_global_step, trainer.state.global_step) == (1, 3)
    assert report.slices["old"].drop == pytest.approx(min(entry["drops"]["old"] for entry in report.history[1:]))
    assert "stopped early at step 3 of 6" in str(report) and "on these same items" in str(report)


@pytest.mark.parametrize(
    ("metric", "options", "message"),
    [
        ("retention/old/drop", {"greater": None}, "worst model. Set greater_is_better=False"),
        ("retention/forgetting_accuracy", {}, "Choose from"),
        ("retention/old/drop", {"retention_dataset": None}, "needs a retention_dataset"),
    ],
)
def test_a_figure_that_cannot_choose_is_refused_before_training(metric, options, message):
    with pytest.raises(ValueError, match=message):
        choosing(metric, **options)


@pytest.mark.parametrize("budget", ["5%", {"overall_loss": 0.15}])
def test_keep_budget_keeps_a_relative_or_an_overall_one(budget):
    trainer = budgeted(budget, {"old": KEPT[:30], "other": KEPT[30:]}, **TOO_LATE | {"steering_steps": 15})
    trainer.train()
    assert trainer.retention_report().passed and steering(trainer)["fallback"]["weights"]
    assert steering(trainer)["history"][0]["boosts"]["old"] != 1


def test_keep_budget_leaves_the_weights_if_nothing_can_be_judged():
    rows = [{"prompt": text, "answer": "never", "max_new_tokens": 1} for text in tiny.sentences(40, 1)]
    trainer = budgeted(30, {"none": Slice(rows)}, max_steps=4)
    trainer.train()
    assert trainer.retention_report().verdict == "inconclusive" and steering(trainer) == {
        "history": [],
        "fallback": None,
    }
