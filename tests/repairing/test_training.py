"""A repair's training, against the same losses written plainly."""

import copy

import pytest
import torch

from replay_trainer.repairing import training
from replay_trainer.repairing.batches import RowBatch, RowBatcher
from replay_trainer.repairing.scores import measure
from tests import tiny
from tests.repairing.test_repair import pair


@pytest.mark.parametrize("width", [None, 60])
def test_a_step_is_the_plain_loss_and_kl(width):
    base, model = pair()
    new, old = (
        [
            {"input_ids": [5, 8, 9, 10, 11, 3, *row["input_ids"]], "labels": [*[-100] * 5, 3, *row["labels"]]}
            for row in rows
        ]
        for rows in (tiny.rows("tokens", 6, 1), tiny.rows("tokens", 4, 2))
    )
    packer = RowBatcher(model, width)
    assert all(bool(one.tree) == bool(width) for one in packer.passes(new) + packer.passes(old))
    naive = copy.deepcopy(model)
    sides = [
        training.LossTerm(training.distillation_steps(new, 1, 6, packer, base), 1, 0),
        training.LossTerm(training.distillation_steps(old, 1, 4, packer, base), 0.5, 2, 3),
    ]
    seen, drift = {}, measure(model, packer.passes(new), sides[1].steps[0])[1]
    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda one, name=name: seen.update({name: one.grad.clone()}))
    list(training.train(model, sides, 1, 0.01))
    divergences, firsts = [], []
    for row in old:
        ours, theirs = (one(torch.tensor([row["input_ids"]])).logits[0, :-1].log_softmax(1) for one in (naive, base))
        each, is_labelled = (theirs.exp() * (theirs - ours)).sum(1), torch.tensor(row["labels"]) >= 0
        divergences.append(each[is_labelled[1:]])
        firsts.append(each[is_labelled[1:] & ~is_labelled[:-1]])
    assert drift == pytest.approx(torch.cat(divergences).mean().item(), rel=1e-4)
    first, second = (torch.cat([tiny.token_losses(naive, row) for row in rows]).mean() for rows in (new, old))
    (first + 0.5 * second + 2 * torch.cat(divergences + firsts * 2).sum() / sum(map(len, divergences))).backward()
    torch.testing.assert_close(seen, {name: one.grad for name, one in naive.named_parameters()}, atol=1e-5, rtol=1e-4)


def test_only_a_label_that_follows_a_prompt_begins_an_answer():
    labels = [[-100, -100, 7, 8, -100, 9], [-100, 7, 8], [6, 7]]
    rows = RowBatch([0, 1, 2], [{"labels": own} for own in labels], is_causal=True)
    assert rows.begins_answer.tolist() == [True, False, True, False, False, False]
