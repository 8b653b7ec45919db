import copy
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer

from replay_trainer import ReplayConfig, ReplayTrainer
from replay_trainer.distributed import Ranks
from replay_trainer.distributed.shards import OptimizerShards
from replay_trainer.methods.ewc.penalty import ShardedPenalty
from replay_trainer.run.update_hooks import UpdateHooks
from tests import tiny
from tests.methods.test_ewc_importance import assert_same, penalized, saved
from tests.tiny import arguments, data, distance, trained
from tests.trainers.test_drop_in import ADAM, causal, sft

OLD = tiny.rows("text", 6, 2)
WHOLE_BATCH = {"per_device_train_batch_size": 21, "num_train_epochs": 5}


def by_hand(model, optimizer, importance, strength, clip=None):
    """Five steps on all 21 rows. Returns each step's penalty, and SI's sum."""
    batch = tiny.collator()(tiny.rows("tokens", 21, 1))
    start = copy.deepcopy(model.state_dict())
    penalties = []
    path = {name: torch.zeros_like(weight) for name, weight in model.named_parameters()}
    for _ in range(5):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        before = {name: (weight.detach().clone(), weight.grad.clone()) for name, weight in model.named_parameters()}
        terms = ((importance[name] * (weight - start[name]) ** 2).sum() for name, weight in model.named_parameters())
        (penalty := strength / 2 * sum(terms)).backward()
        optimizer.step()
        penalties.append(penalty.item())
        for name, (weights, gradient) in before.items():
            path[name] -= gradient * (model.get_parameter(name).detach() - weights)
    return penalties, path


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(("kind", "strength"), [("fisher", 5), ("mas", 0.02), ("uniform", 2)])
def test_training_is_the_clipped_task_gradient_plus_the_penalty(kind, strength):
    args = arguments(**WHOLE_BATCH, max_grad_norm=1.0, logging_steps=1)
    trainer = penalized(
        None, args, ewc_lambda=strength, ewc_importance=kind, **{"ewc_dataset": OLD} if kind != "uniform" else {}
    )
    model = tiny.llama()
    importance = dict.fromkeys(model.state_dict(), 1) if kind == "uniform" else saved(trainer)
    penalties, _ = by_hand(model, torch.optim.SGD(model.parameters(), 0.05), importance, strength, clip=1.0)
    stock = causal(Trainer, args=args)
    assert distance(trained(trainer), tiny.weights(model)) < 1e-6 < 1e-3 < distance(trained(stock), tiny.weights(model))
    assert logged(trainer, "ewc/penalty") == pytest.approx(penalties, rel=1e-3)
    assert logged(trainer, "loss")[:2] == pytest.approx(logged(stock, "loss")[:2], rel=1e-5)  # The task's alone.


def test_si_only_records_on_a_first_task_and_then_protects_it():
    args = arguments(**WHOLE_BATCH)
    model = tiny.llama()
    with pytest.warns(UserWarning, match="only records"):
        first = causal(args=args, retention_dataset=OLD, replay_config=ReplayConfig(ewc_lambda=9, ewc_importance="si"))

    def next_task(importance):
        start = copy.deepcopy(model.state_dict())
        _, path = by_hand(model, torch.optim.SGD(model.parameters(), 0.05), importance, 9)
        squared = {name: (weight - start[name]) ** 2 for name, weight in model.state_dict().items()}
        return {name: importance[name] + path[name].clamp(min=0) / (squared[name] + 1e-3) for name in path}

    expected = next_task(dict.fromkeys(model.state_dict(), 0))
    assert distance(trained(first), tiny.weights(model)) < 1e-6
    assert "only records" in str(first.retention_report())
    assert_same(saved(first, "first"), expected)
    second = penalized(first.model, args, ewc_lambda=9, ewc_importance="si", ewc_importance_file="first")
    expected = next_task(expected)
    assert distance(trained(second), tiny.weights(model)) < 1e-5
    assert_same(saved(second, "second"), expected, rtol=1e-2)


@pytest.mark.parametrize("kind", ["fisher", "mas"])
def test_ewc_pull_sets_the_share_whatever_the_scale_of_importance(kind):
    args = arguments(**WHOLE_BATCH | {"num_train_epochs": 30}, learning_rate=1e-3, logging_steps=1)
    trainer = penalized(None, args, ewc_lambda=0, ewc_pull=0.05, ewc_importance=kind, ewc_dataset=OLD)
    trainer.train()
    strengths = logged(trainer, "ewc/lambda")
    pulls = logged(trainer, "ewc/pull")
    assert strengths[:3] == [0, 0, 0]
    assert len(set(strengths[3:])) == 1
    assert pulls[3] == pytest.approx(0.05 * 3 / 2, rel=0.05)  # It was set after two updates, and acts after three.
    assert trainer._replay.reporter.report().training["settings"]["ewc_lambda"] == strengths[-1]


def test_the_penalty_holds_back_a_fresh_adapters_whole_change():
    def change(**config):
        args = arguments(**ADAM | {"learning_rate": 3e-3}, num_train_epochs=12)
        trainer = causal(args=args, replay_config=ReplayConfig(lora_rank=2, **config))
        start = copy.deepcopy(trainer.model.state_dict())
        trainer.train()
        moved = sum((v - start[n]).norm() for n, v in trainer.model.state_dict().items() if "lora_A" in n)
        layers = (module for module in trainer.model.modules() if hasattr(module, "get_delta_weight"))
        return moved, sum(layer.get_delta_weight("default").norm() for layer in layers)

    free = change()
    held = change(ewc_lambda=1e4, ewc_dataset=OLD)
    assert held[0] < 0.1 * free[0]
    assert held[1] < 0.1 * free[1]


def test_a_weight_without_a_gradient_is_still_pulled_back():
    model = tiny.llama()
    model.spare = torch.nn.Parameter(torch.zeros(()))
    trainer = penalized(model, arguments(**WHOLE_BATCH), ewc_lambda=2, ewc_importance="uniform")
    trainer.train()
    model.spare.data += 1
    trainer.train()  # The anchor is still the first run's.
    assert model.spare.item() == pytest.approx((1 - 0.05 * 2) ** 5)


@pytest.mark.parametrize("fused", [False, True])
def test_loss_scaling_changes_nothing_and_an_overflow_skips_the_step(fused):
    def run(scale, factors):
        trainer = penalized(tiny.gpt2(), ewc_lambda=3, ewc_importance="uniform")
        model = trainer.model
        batch = tiny.collator()(tiny.rows("tokens", 4, 1))
        ewc = trainer._replay.methods["EWC penalty"]
        optimizer = torch.optim.SGD(model.parameters(), 0.05, fused=fused)
        scaler = torch.amp.GradScaler("cpu", scale)
        shards = OptimizerShards(model, optimizer, Ranks(), ewc.name)
        ewc._penalty = ShardedPenalty(shards, is_uniform=True, records_path=True)
        ewc.penalty.strength = 3
        with ExitStack() as stack:
            hooks = UpdateHooks([ewc], shards, stack)
            for factor in factors:
                model.zero_grad()
                scaler.scale(model(**batch).loss * factor).backward()
                scaler.step(optimizer)
                scaler.update()
                hooks.end_step(was_skipped=factor != 1)
        return torch.cat([tiny.weights(model), *(path.total.flatten() for path in ewc.penalty.paths.values())])

    assert distance(run(1024.0, [1, 1, torch.inf, 1]), run(1.0, [1, 1, 1])) < 1e-5


def resumable(kind="fisher", **changes):
    config = {"ewc_pull": 0.3, "ewc_gamma": 0.9, "ewc_importance": kind, "lora_rank": 2} | changes
    config = {"ewc_dataset": OLD} | config if kind != "si" else config
    settings = {**ADAM, "per_device_train_batch_size": 4, "save_strategy": "steps", "save_steps": 1}
    return sft(model=tiny.gpt2(dropout=0.1), settings=settings, replay_config=ReplayConfig(**config))


@pytest.mark.parametrize("kind", ["fisher", "si"])
def test_a_resume_before_or_after_lambda_is_set_ends_the_same(kind):
    whole = resumable(kind)
    expected = trained(whole)
    recorded = saved(whole)
    for step in (1, 4):
        resumed = resumable(kind)
        assert torch.equal(trained(resumed, resume_from_checkpoint=f"out/checkpoint-{step}"), expected)
        assert_same(load_file("out/_replay/importance.safetensors"), recorded, rtol=0)


def test_a_resume_names_the_penalty_setting_that_changed():
    resumable().train()
    for changes, named in [
        ({"ewc_pull": 0.4}, "ewc_pull"),
        ({"ewc_importance": "mas"}, "ewc_importance"),
        ({"ewc_dataset": OLD[:5]}, "the rows for importance"),
        (
            {"ewc_pull": None, "ewc_gamma": None, "ewc_dataset": None, "lwf_weight": 1},
            r"the methods, from \['EWC penalty'\] to \[\]",
        ),
    ]:
        with pytest.raises(ValueError, match=f"these changed: {named}\\."):
            resumable(**changes).train(True)


def test_after_a_stock_checkpoint_the_anchor_is_the_model_passed():
    args = arguments(**WHOLE_BATCH | {"num_train_epochs": 2}, save_strategy="steps", save_steps=1)
    stock = trained(causal(Trainer, args=args))
    loaded = type(tiny.llama()).from_pretrained("out/checkpoint-1")
    start = tiny.weights(tiny.llama())
    with pytest.raises(ValueError, match="anchor must be the starting model"):
        penalized(loaded, args, ewc_importance="uniform").train("out/checkpoint-1")
    resumed_weights = trained(
        penalized(None, args, ewc_lambda=4, ewc_importance="uniform"), resume_from_checkpoint="out/checkpoint-1"
    )
    assert (
        distance(resumed_weights, stock - 0.05 * 4 * (tiny.weights(loaded) - start))
        < 1e-6
        < 1e-3
        < distance(resumed_weights, stock)
    )


def test_model_init_gives_each_run_its_own_anchor():
    config = ReplayConfig(ewc_lambda=5, ewc_dataset=OLD)
    options = {"processing_class": tiny.tokenizer(), "replay_config": config}
    trainer = ReplayTrainer(
        None, arguments(data_seed=0), tiny.collator(), data("tokens", 21, 1), model_init=lambda: tiny.llama(), **options
    )
    assert torch.equal(trained(trainer), trained(trainer))
    assert torch.equal(tiny.weights(trainer.model), trained(causal(args=arguments(data_seed=0), replay_config=config)))


def test_an_optimizer_that_leaves_weights_out_is_refused():
    model = tiny.llama()
    config = ReplayConfig(ewc_lambda=1, ewc_importance="uniform")
    optimizer = torch.optim.SGD(model.model.parameters())
    with pytest.raises(ValueError, match=r"does not cover lm_head\.weight"):
        causal(model=model, optimizers=(optimizer, None), replay_config=config).train()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"ewc_lambda": 1}, "nothing to estimate 'fisher' importance from"),
        ({"ewc_pull": 1, "ewc_gamma": 1}, "first task of online EWC"),
        ({"ewc_lambda": -1}, "ewc_lambda must be a number of at least 0"),
        ({"ewc_pull": 0}, "ewc_pull must be a number above 0"),
        ({"ewc_gamma": 2}, "ewc_gamma must be from 0 to 1"),
        ({"ewc_lambda": 1, "ewc_pull": 1}, "Give one of them"),
        ({"ewc_lambda": 1, "ewc_importance": "Fischer"}, "ewc_importance must be one of"),
        ({"ewc_importance": "mas"}, "ewc_importance has no effect without ewc_lambda"),
        ({"ewc_lambda": 1, "ewc_importance": "uniform", "ewc_dataset": OLD}, "ewc_dataset has no effect with"),
        ({"ewc_lambda": 1, "ewc_importance_file": "a", "ewc_rows": 3}, "ewc_rows has no effect with ewc_importance_f"),
        ({"ewc_lambda": 1, "ewc_dataset": "absent.jsonl"}, "ewc_dataset"),
    ],
)
def test_bad_input(config, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        causal(replay_config=ReplayConfig(**config))


def test_logging_by_epoch_gives_the_penalty_of_each_epochs_last_step():
    def penalties(**logging):
        args = arguments(per_device_train_batch_size=4, gradient_accumulation_steps=2, **logging)
        trainer = penalized(None, args, ewc_importance="uniform")
        trainer.train()
        return logged(trainer, "ewc/penalty")

    each = penalties(logging_steps=1)
    assert penalties(logging_strategy="epoch")[:2] == [each[len(each) // 2 - 1], each[-1]]
