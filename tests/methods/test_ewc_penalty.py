import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from replay_trainer.methods.ewc import penalty
from replay_trainer.methods.ewc.penalty import PathIntegral, Penalty
from replay_trainer.scoped import patched


def test_known_values():
    anchor, importance, weights = torch.tensor([[1, -0.5, 2], [0.01, 5.2, 0.3], [1.2, 2.1, 1.8]])
    gradient = torch.zeros(3)
    terms = [10 * Penalty(anchor[i], importance[i]).measure(weights[i], gradient[i])[0].item() for i in range(3)]
    assert terms == pytest.approx([0.002, 175.76, 0.06], rel=1e-5)
    assert 10 * Penalty(anchor, importance).measure(weights, gradient)[0].item() == pytest.approx(175.822)
    Penalty(anchor, importance).add_gradient(weights, gradient, 10)
    assert gradient.tolist() == pytest.approx([0.02, 135.2, -0.6], rel=1e-5)


@given(st.lists(st.integers(0, 6), max_size=3), st.integers(1, 9), st.integers(0, 99))
def test_any_shape_in_any_chunks_matches_autograd(shape, chunk, seed):
    anchor, importance, weights, task = torch.rand(4, *shape, generator=torch.Generator().manual_seed(seed))
    free = weights.clone().requires_grad_()
    value = (importance * (free - anchor) ** 2).sum() / 2
    (pull,) = torch.autograd.grad(value, free)
    gradient = task.clone()
    with patched(penalty, _CPU_CHUNK=chunk):
        measures = Penalty(anchor, importance).measure(weights, task)
        Penalty(anchor, importance).add_gradient(weights, gradient, 3)
    torch.testing.assert_close(gradient, task + 3 * pull)
    torch.testing.assert_close(measures, torch.stack([value.detach(), pull.abs().sum(), task.sum()]))


def test_the_path_integral_by_hand():
    """The first weight goes down its gradient twice, the second goes up, and the last step overflows."""
    path = PathIntegral(torch.ones(2))
    weights_by_step = torch.tensor([[1, 1], [0.5, 2], [0, 2], [0, 2]])
    for step, gradient in enumerate(torch.tensor([[4, 4], [2, 8], [torch.inf, torch.nan]])):
        path.before_step(weights_by_step[step], gradient, scale=2)
        path.after_step(weights_by_step[step + 1])
    assert path.total.tolist() == [1.5, -2]
    assert path.importance(weights_by_step[-1], damping=0.5).tolist() == [1, 0]
