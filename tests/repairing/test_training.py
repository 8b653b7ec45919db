"""A repair's training, against the same losses written plainly."""

import copy
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from replay_trainer import Method
from replay_trainer.config.weights import FIRST_TOKEN_FACTOR, ReplayWeights
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.distributed import Ranks
from replay_trainer.inference.runner import Runner
from replay_trainer.repairing.rounds import MOST_ROUNDS, ROUND_STEPS, Schedule
from replay_trainer.repairing.scores import Validator
from replay_trainer.repairing.training import NEW_ROWS, TrainingSettings, train, with_outputs
from tests import tiny
from tests.repairing.test_repair import pair, run_repair


def with_prompts(rows):
    return [{"input_ids": [5, 8, 9, 3, *row["input_ids"]], "labels": [*[-100] * 4, *row["input_ids"]]} for row in rows]


def runner(model):
    return Runner(model, Encoder.for_model(model, None), 3, Ranks())


class NoRounds(Method):
    first_step = 0

    def setup(self, context):
        self.context = context


@pytest.mark.parametrize("steps", [1, 2, 15, 16, 47, 48, 1000, None])
def test_rounds_cover_the_steps_and_each_ends_at_a_low_rate(steps):
    schedule = Schedule.of(steps)
    assert schedule.ends[-1] == (steps or ROUND_STEPS * MOST_ROUNDS) and len(schedule.ends) <= MOST_ROUNDS
    rates = list(map(schedule.rate_factor, range(schedule.ends[-1])))
    assert min(rates) > 0 and max(rates) == 1
    assert schedule.ends[0] < 15 or all(rates[end - 1] < 0.1 for end in schedule.ends)


def token_kls(model, base, row):
    ours, theirs = (one(torch.tensor([row["input_ids"]])).logits[0, 3:-1].log_softmax(1) for one in (model, base))
    return (theirs.exp() * (theirs - ours)).sum(1)


def test_a_step_is_the_plain_loss_and_kl():
    base, tuned = pair()
    model = copy.deepcopy(tuned)
    with torch.no_grad():
        model.get_output_embeddings().weight.mul_(0.5)
    new, old = with_prompts(tiny.rows("tokens", NEW_ROWS, 1)), with_prompts(tiny.rows("tokens", 4, 2))
    naive, seen = copy.deepcopy(model), {}
    kls = [token_kls(naive, base, row) for row in old]
    assert Validator(runner(base), new, old, True).score(runner(model)).old_loss == pytest.approx(
        torch.cat(kls).mean().item()
    )

    def note(*_):
        seen.update({name: weight.grad.clone() for name, weight in model.named_parameters()})

    weights = ReplayWeights(label=0.5, kl=2)
    settings = TrainingSettings(
        steps=1, new_rows=NEW_ROWS, old_rows=4, weights=weights, learning_rate=0.01, is_half_precision=False, seed=0
    )
    with register_optimizer_step_pre_hook(note):
        train(model, base, (with_outputs(runner(tuned), new), old), settings, NoRounds(), Path(), Ranks())
    new_loss, old_loss = (torch.cat([tiny.token_losses(naive, row) for row in rows]).mean() for rows in (new, old))
    kl = sum(row.sum() + (FIRST_TOKEN_FACTOR - 1) * row[0] for row in kls) / sum(map(len, kls))
    new_kl = torch.cat([token_kls(naive, tuned, row) for row in new]).mean()
    (new_loss + new_kl + 0.5 * old_loss + 2 * kl).backward()
    torch.nn.utils.clip_grad_norm_(naive.parameters(), 1.0)
    torch.testing.assert_close(seen, {name: one.grad for name, one in naive.named_parameters()}, atol=1e-5, rtol=1e-4)


def test_a_tune_with_gradient_checkpointing_is_repaired_with_it_to_the_same_weights():
    weights, recomputed = [], []
    for checkpoints in (False, True):
        base, tuned = pair()
        if checkpoints:
            tuned.gradient_checkpointing_enable()
        in_backward = set()

        def note(*_, in_backward=in_backward):
            in_backward.add(torch._C._current_graph_task_id() >= 0)

        with torch.nn.modules.module.register_module_forward_pre_hook(note):
            run_repair(base, tuned, filter_strength=0, keep_gain=0.1, output_dir=str(checkpoints))
        weights.append(tiny.weights(type(base).from_pretrained(str(checkpoints))))
        recomputed.append(True in in_backward)
    assert recomputed == [False, True] and tiny.distance(*weights) < 1e-5 < tiny.distance(
        weights[0], tiny.weights(tuned)
    )
