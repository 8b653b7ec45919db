import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from replay_trainer.inference.logits import Logits, TopTokens
from replay_trainer.inference.tiled_loss import Distill, kl_per_token, tiled_loss


def random_logits(tokens, width=11, **shape):
    hidden, weight, bias = (torch.randn(size, requires_grad=True) for size in ((tokens, 5), (width, 5), (width,)))
    return Logits(hidden, weight, bias, **shape)


def whole(side):
    logits = (side.hidden @ side.weight.T + side.bias).double() * side.scale
    return logits if side.cap is None else side.cap * torch.tanh(logits / side.cap)


@given(
    seed=st.integers(0, 999),
    tokens=st.integers(1, 20),
    tile=st.integers(1, 80),
    top=st.none() | st.integers(1, 12),
    shape=st.fixed_dictionaries({"scale": st.sampled_from([1.0, 0.3]), "cap": st.sampled_from([None, 2.0])}),
)
def test_the_kl_and_its_gradient_match_full_logits(seed, tokens, tile, top, shape):
    torch.manual_seed(seed)
    student, teacher, factors = random_logits(tokens, **shape), random_logits(tokens, **shape), torch.rand(tokens)
    p, q = whole(teacher).detach().softmax(1), whole(student).softmax(1)
    if top and top < 11:
        kept = torch.zeros_like(p).scatter(1, p.topk(top).indices, 1).bool()
        p, q = (torch.cat([side[kept].view(tokens, -1), (side * ~kept).sum(1, True)], 1) for side in (p, q))
    expected = (p * (p / q).log()).sum(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("replay_trainer.inference.logits.CPU_TILE", tile)
        with torch.no_grad():
            cut = TopTokens.of(teacher, top) if top else teacher
        losses = tiled_loss(student, distill=Distill(cut, factors))
    torch.testing.assert_close(losses.kl, expected.float(), atol=1e-5, rtol=1e-4)
    inputs = student.hidden, student.weight, student.bias
    gradients = (torch.autograd.grad(3 * loss, inputs) for loss in (losses.total, (expected * factors).sum()))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_token_that_both_rule_out_adds_nothing():
    logits = torch.tensor([[0.0, 1.0, -torch.inf]], requires_grad=True)
    teacher = Logits(torch.tensor([[1.0, 0.0, -torch.inf]]))
    total = tiled_loss(Logits(logits), distill=Distill(teacher, torch.ones(1))).total
    assert total.item() == pytest.approx(torch.tensor(0.5).tanh().item())
    assert torch.autograd.grad(total, logits)[0].isfinite().all()


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize(("top", "most"), [(None, 256 * 1024), (4, 30_000)])
def test_no_tensor_grows_with_tokens_times_vocabulary(monkeypatch, top, most):
    monkeypatch.setattr("replay_trainer.inference.logits.CPU_TILE", 30_000)
    student, teacher = random_logits(600, 3000), random_logits(600, 3000)
    with Largest() as largest:
        with torch.no_grad():
            teacher = TopTokens.of(teacher, top) if top else teacher
        tiled_loss(student, distill=Distill(teacher, torch.ones(600))).total.backward()
    assert largest.size == most


@pytest.mark.parametrize("top", [None, 4])
def test_nan_logits_give_a_nan_kl(top):
    student, teacher = random_logits(2), random_logits(2)
    student.hidden.data[0] = torch.nan
    with torch.no_grad():
        teacher = TopTokens.of(teacher, top) if top else teacher
    assert kl_per_token(student, teacher).isnan().tolist() == [True, False]


def test_a_whole_tile_of_the_vocabulary_may_be_ruled_out():
    logits, labels = random_logits(3, 3000), torch.tensor([0, 5, 2999])
    logits.bias.data[1024:2048] = -torch.inf
    expected = torch.nn.functional.cross_entropy(whole(logits), labels, reduction="none")
    torch.testing.assert_close(tiled_loss(logits, labels).cross_entropy, expected.float())
