import torch

from benchmarks.tiled_loss import TiledLoss


def test_the_benchmarks_loss_and_gradients_match_whole_logits():
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 8, dtype=torch.float64, requires_grad=True) for rows in (700, 2500))
    ids = torch.randint(2500, (700,))
    losses = TiledLoss.apply(hidden, weight, ids, {}) / 700, torch.nn.functional.cross_entropy(hidden @ weight.T, ids)
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, (hidden, weight))) for loss in losses))
