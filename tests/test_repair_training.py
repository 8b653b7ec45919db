"""A repair's training, against the same losses written plainly."""

import copy

import pytest
import torch

from replay_trainer.mend import training
from replay_trainer.mend.choosing import measure
from replay_trainer.mend.passes import Packer
from tests import tiny
from tests.test_repair import pair


@pytest.mark.parametrize("width", [None, 60])
def test_a_step_is_the_plain_loss_and_kl(width):
    base, model = pair()
    new, old = (
        [
            {"input_ids": [5, 8, 9, 10, 11, 3, *row["input_ids"]], "labels": [-100, 8, *[-100] * 4, *row["labels"]]}
            for row in rows
        ]
        for rows in (tiny.rows("tokens", 6, 1), tiny.rows("tokens", 4, 2))
    )
    packer = Packer(model, width)
    assert all(bool(one.tree) == bool(width) for one in packer.passes(new) + packer.passes(old))
    naive = copy.deepcopy(model)
    sides = [
        training.Side(training.lessons(new, 1, 6, packer, base), 1, 0),
        training.Side(training.lessons(old, 1, 4, packer, base), 0.5, 2),
    ]
    seen, drift = {}, measure(model, packer.passes(new), sides[1].steps[0])[1]
    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda one, name=name: seen.update({name: one.grad.clone()}))
    list(training.train(model, sides, 1, 0.01))
    divergences = []
    for row in old:
        ours, theirs = (one(torch.tensor([row["input_ids"]])).logits[0, :-1].log_softmax(1) for one in (naive, base))
        divergences.append((theirs.exp() * (theirs - ours)).sum(1)[torch.tensor(row["labels"][1:]) >= 0])
    assert drift == pytest.approx(torch.cat(divergences).mean().item(), rel=1e-4)
    first, second = (torch.cat([tiny.token_losses(naive, row) for row in rows]).mean() for rows in (new, old))
    (first + 0.5 * second + 2 * torch.cat(divergences).mean()).backward()
    torch.testing.assert_close(seen, {name: one.grad for name, one in naive.named_parameters()}, atol=1e-5, rtol=1e-4)
