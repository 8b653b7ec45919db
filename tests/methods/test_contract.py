"""A method of the user's own, and the contract that all methods pass."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from transformers import Trainer, TrainerCallback

from recipes.freeze_important import FreezeImportant
from replay_trainer import Method, ReplayBuffer, ReplayConfig, ReplayTrainer, RoDConfig, RoDTrainer, SequenceConfig
from replay_trainer.report import plots
from replay_trainer.testing import check_method
from tests import tiny
from tests.sequence.test_training import run as run_sequence
from tests.tiny import arguments, data, distance, trained
from tests.trainers.test_drop_in import causal, sft

OLD = data("tokens", 9, 3)
ENGINES = None if os.environ.get("ALL_ENGINES") else ()
SAVING = {"save_strategy": "steps", "save_steps": 2, "data_seed": 0}


@pytest.fixture(autouse=True)
def without_plots(monkeypatch):
    monkeypatch.setattr("replay_trainer.report.card._PLOTS", {})
    monkeypatch.setattr(plots, "heat_map", lambda result: b"")


class Recorder(Method):
    def __init__(self, label, calls):
        self.label, self.calls = label, calls

    def around_loss(self, compute, batch):
        self.calls.append(f"{self.label} around_loss")
        return compute()


HOOKS = "on_start setup on_step_begin after_backward before_update after_update on_step_end on_train_end"
for _hook in HOOKS.split():
    setattr(Recorder, _hook, lambda self, *_, hook=_hook: self.calls.append(f"{self.label} {hook}"))


def test_the_hooks_run_in_their_order_and_once_a_step():
    calls = []
    args = arguments(max_steps=1, per_device_train_batch_size=4, gradient_accumulation_steps=2)
    causal(args=args, methods=[Recorder("a", calls), Recorder("b", calls)]).train()
    hooks = "on_start setup on_step_begin around_loss around_loss after_backward before_update after_update on_step_end"
    orders = [(hook, "ba" if hook == "after_update" else "ab") for hook in [*hooks.split(), "on_train_end"]]
    assert calls == [f"{label} {hook}" for hook, labels in orders for label in labels]


@pytest.mark.parametrize("make", [causal, sft])
def test_a_method_that_does_nothing_leaves_the_parents_loader_and_weights(make):
    trainer = make(methods=[Method()])
    assert type(trainer.get_train_dataloader()) is type(make().get_train_dataloader())
    assert tiny.distance(trained(trainer), trained(make())) < 1e-6


def test_a_penalty_alone_trains_the_parents_batches():
    trainer = causal(replay_config=ReplayConfig(ewc_lambda=1e-12, ewc_importance="uniform"))
    assert distance(trained(trainer), trained(causal(Trainer))) < 1e-6


class Halving(Method):
    def after_backward(self):
        for parameter in self.model.parameters():
            parameter.grad /= 2

    def setup(self, context):
        self.model = context.model


class HalvingShards(Method):
    def before_update(self, shards):
        for shard in shards:
            shard.gradient.div_(2)


class HalvingLoss(Method):
    def around_loss(self, compute, batch):
        return compute() / 2


@pytest.mark.parametrize("cls", [Halving, HalvingShards, HalvingLoss])
@pytest.mark.parametrize("old", [None, OLD])
def test_half_the_gradient_is_half_the_learning_rate(cls, old):
    split = arguments(per_device_train_batch_size=2, gradient_accumulation_steps=4)
    trainer = causal(args=split, methods=[cls()], replay_dataset=old)
    assert distance(trained(trainer), trained(causal(args=arguments(learning_rate=0.025), replay_dataset=old))) < 1e-5


class Imitating(Method):
    needs = ("teacher",)

    def setup(self, context):
        self.context, self.gaps = context, []

    def around_loss(self, compute, batch):
        ids = batch.inputs["input_ids"]
        with self.context.teacher() as teacher:
            self.gaps.append(distance(teacher(input_ids=ids).logits, tiny.llama()(input_ids=ids).logits.detach()))
        return compute()


@pytest.mark.parametrize("config", [{}, {"lora_rank": 2}, {"lwf_weight": 1, "teacher_top_k": 3}])
def test_the_teacher_is_the_starting_model_even_on_a_resume(config):
    for checkpoint in (None, "out/checkpoint-2"):
        options = {"methods": [method := Imitating()], "replay_config": ReplayConfig(**config)}
        causal(args=arguments(**SAVING), **options).train(checkpoint)
        assert len(method.gaps) > 2
        assert max(method.gaps) < 1e-6


class Keeping(Method):
    STATE = {"half": torch.ones(2, 3, dtype=torch.bfloat16), 3: (1.5, None), "mask": [torch.tensor(True)], "a": "é"}  # noqa: RUF012

    def state_dict(self):
        return self.STATE

    def load_state_dict(self, state):
        self.loaded = state

    def summary(self):
        return {"note": "<b>a | b</b>", "mean": torch.tensor(0.5)}


def test_state_comes_back_as_it_was_and_a_summary_stays_text():
    causal(args=arguments(**SAVING), methods=[Keeping()]).train()
    kept = {"kept": tiny.rows("text", 4, 5)}
    trainer = causal(args=arguments(**SAVING), methods=[method := Keeping()], retention_dataset=kept)
    trainer.train("out/checkpoint-2")
    assert repr(method.loaded) == repr(Keeping.STATE)
    trainer.save_model()
    card = Path("out/README.md").read_text()
    assert "Keeping" in card
    assert "0.5" in card
    assert "<b>" not in card.replace("\\<", "")
    stored = json.loads(Path("out/retention/report.json").read_text())
    assert stored["training"]["methods"] == {"Keeping": {"note": "<b>a | b</b>", "mean": 0.5}}


@pytest.mark.parametrize("now", [[], [Halving()], [Keeping(), Halving()]])
def test_resuming_with_other_methods_is_refused(now):
    causal(args=arguments(**SAVING), methods=[Keeping()], replay_dataset=OLD).train()
    with pytest.raises(ValueError, match=r"the methods, from \['Keeping'\] to"):
        causal(args=arguments(ignore_data_skip=True), methods=now, replay_dataset=OLD).train("out/checkpoint-2")


def test_resuming_with_no_options_at_all_does_not_drop_a_method_in_silence():
    causal(args=arguments(**SAVING), methods=[Keeping()]).train()
    with pytest.raises(ValueError, match=r"the methods, from \['Keeping'\] to \[\]"):
        causal().train("out/checkpoint-2")


def named(**attributes):
    return type("Mine", (Method,), attributes)()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": [Keeping]}, "make an instance"),
        ({"methods": Keeping()}, "must be a list"),
        ({"methods": [TrainerCallback()]}, "must hold Method objects"),
        ({"methods": [named(needs=["teachers"])]}, "Mine needs 'teachers'"),
        ({"methods": [named(engines=["fsdp2"])]}, "Mine does not work under one process. Use FSDP2"),
        ({"methods": [named(around_loss=lambda *_: None)]}, "Mine.around_loss must return the loss"),
        ({"methods": [FreezeImportant()]}, "FreezeImportant needs replay rows"),
        ({"methods": [FreezeImportant()], "replay_dataset": ReplayBuffer(4)}, "FreezeImportant needs its rows"),
        ({"methods": [named(state_dict=lambda self: {"a": {1}})]}, r"Mine.state_dict\(\)\['a'\] is a set"),
        ({"methods": [named(summary=lambda self: {"a": object()})]}, r"Mine.summary\(\)\['a'\] is a object"),
    ],
)
def test_what_cannot_work_is_refused_by_name_before_a_step(options, message):
    model = tiny.llama()
    with pytest.raises((TypeError, ValueError), match=message):
        causal(model=model, **options).train()
    assert torch.equal(tiny.weights(model), tiny.weights(tiny.llama()))


def wreck(model):
    for parameter in model.parameters():
        parameter.data.normal_(0, 3)


def test_a_method_cannot_hide_its_damage_in_the_base_scores():
    gate = {"retention_dataset": {"kept": tiny.rows("text", 20, 5)}, "processing_class": tiny.tokenizer()}
    config = ReplayConfig(max_drop=0.05)
    still = arguments(learning_rate=0.0, max_steps=1)
    with pytest.raises(RuntimeError, match="Mine changed the starting model's weights in on_start"):
        causal(methods=[named(on_start=lambda self, context: wreck(context.model))]).train()
    for hook in ("setup", "on_train_end"):
        model = tiny.llama()
        trainer = causal(
            model=model,
            args=still,
            methods=[named(**{hook: lambda *_, m=model: wreck(m)})],
            replay_config=config,
            **gate,
        )
        trainer.train()
        assert trainer.retention_report().verdict == "fail"
    method = named(on_task_start=lambda self, task: wreck(task.model))
    assert (
        run_sequence("a", {"max_drop": 0.05}, model=tiny.llama(), args=still, methods=[method], **gate).verdict
        == "fail"
    )


def test_an_error_at_the_end_of_training_does_not_lose_the_weights():
    trainer = causal(methods=[named(on_train_end=lambda self: 1 / 0)])
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert torch.equal(
        tiny.weights(trainer.model), tiny.weights(type(trainer.model).from_pretrained("out/_replay/trained"))
    )


def test_a_custom_loss_does_not_grow_with_accumulation():
    class Custom(ReplayTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return model(**inputs).loss

    split = arguments(per_device_train_batch_size=2, gradient_accumulation_steps=4)
    assert distance(*(trained(causal(Custom, args=args, methods=[Method()])) for args in (split, None))) < 1e-5


def test_a_method_reads_the_present_new_rows_and_never_uses_up_a_stream():
    seen = []
    method = named(on_start=lambda self, context: seen.append(len(list(context.batches("new")))))
    trainer = causal(methods=[method])
    trainer.train()
    trainer.train_dataset = data("tokens", 5, 2)
    trainer.train()
    assert seen == [21, 5]

    class Once(torch.utils.data.IterableDataset):
        rows = iter(tiny.rows("tokens", 200, 1))

        def __iter__(self):
            return self.rows

    with pytest.raises(ValueError, match="would use up its stream"):
        causal(args=arguments(max_steps=2), train_dataset=Once(), methods=[method]).train()


def test_a_sequence_gives_a_method_its_earlier_state_and_refuses_others():
    seen = []
    start = tiny.llama()

    def counting():
        def start(self, task):
            seen.append((task.name, task.earlier_state))
            self.tasks = len(task.earlier) + 1

        return named(on_task_start=start, state_dict=lambda self: {"tasks": self.tasks})

    run_sequence("a", model=start, methods=[counting()])
    run_sequence("ab", model=start, methods=[counting()])
    assert seen == [("a", None), ("b", {"tasks": 1})]
    with pytest.raises(ValueError, match="has methods=Mine"):
        run_sequence("abc", model=start)


@pytest.mark.parametrize("options", [{}, {"cls": RoDTrainer, "reference_model": tiny.llama(1)}])
def test_the_recipe_holds_a_tenth_of_the_weights_under_adamw(options):
    args = arguments(optim="adamw_torch", weight_decay=0.1, learning_rate=0.01)
    method = FreezeImportant()
    moved = trained(causal(args=args, methods=[method], replay_dataset=OLD, **options)) != tiny.weights(tiny.llama())
    frozen = torch.cat([mask.flatten() for mask in method.masks.values()])
    assert frozen.float().mean() == pytest.approx(0.1, abs=1e-3)
    assert not moved[frozen].any()
    assert moved[~frozen].float().mean() > 0.99


@pytest.mark.slow
def test_the_recipe_is_short_and_public_and_passes_on_two_ranks():
    source = (Path(__file__).parents[2] / "recipes/freeze_important.py").read_text()
    assert len(source.splitlines()) < 60
    assert not re.findall(r"replay_trainer\.(?!testing)|\._[a-z]", source)
    check_method(FreezeImportant, engines=None if ENGINES is None else ["zero3"])


BUILT_IN = {
    "distillation": lambda: ReplayConfig(replay_kl_weight=1, lwf_weight=0.5),
    "ewc": lambda: ReplayConfig(ewc_lambda=5, ewc_labels="data"),
    "si": lambda: ReplayConfig(ewc_lambda=1, ewc_importance="si"),
    "gem": lambda: ReplayConfig(gradient_projection="gem", replay_ratio=0),
    "gem_update": lambda: ReplayConfig(gradient_projection="gem_update", replay_ratio=0),
    "budget": lambda: ReplayConfig(keep_budget=True, max_drop=0.5, steering_steps=2),
    "step_scale": lambda: ReplayConfig(replay_ratio=0.25, step_scale=2),
    "rod": lambda: RoDConfig(selection="within_replay", replay_ratio=0.25),
    "columns": lambda: SequenceConfig(column_rank=2),
    "hat": lambda: SequenceConfig(hat=True, hat_rank=4),
}


@pytest.mark.parametrize("name", BUILT_IN)
def test_our_own_methods_pass(name):
    check_method(BUILT_IN[name], engines=ENGINES)


class Shrinking(Method):
    """Correct, for the faults below to be planted in."""

    steps = 0

    def on_step_end(self):
        self.steps += 1

    def on_task_start(self, task):
        self.steps = task.earlier_state["steps"] if task.earlier_state else 0

    def before_update(self, shards):
        for shard in shards:
            shard.gradient.div_(1 + self.steps)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def normalized(self, shards):
    for shard in shards:
        shard.gradient.div_(shard.gradient.norm() + 1)


@pytest.mark.parametrize(
    ("fault", "engines", "message"),
    [
        ({"around_loss": lambda self, compute, batch: compute() ** 2}, (), "differ with gradient accumulation"),
        ({"load_state_dict": lambda self, state: None}, (), "differ when resumed"),
        ({"on_task_start": lambda self, task: None}, (), "differ in a sequence that is taken up again"),
        ({"summary": lambda self: {"where": id(self)}}, (), "The summary differs"),
        pytest.param(
            {"before_update": normalized}, ["fsdp2"], "differ on two ranks under FSDP2", marks=pytest.mark.slow
        ),
    ],
)
def test_the_contract_names_what_a_faulty_method_breaks(fault, engines, message):
    with pytest.raises(AssertionError, match=message):
        check_method(type("Faulty", (Shrinking,), fault), engines=engines)
