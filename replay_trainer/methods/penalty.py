"""The penalty (λ/2)·Σ Ω·(θ − θ*)² on one tensor of weights, and the path integral of Synaptic Intelligence."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

# Values worked on at once. A sharded engine steps a billion in one tensor, and temporaries should not double that.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**18, 2**26


def _chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    views = [torch.atleast_1d(tensor) for tensor in tensors]
    most = _CPU_CHUNK if views[0].device.type == "cpu" else _ACCELERATOR_CHUNK
    rows = max(most // max(views[0].shape[1:].numel(), 1), 1)
    return zip(*(view.split(rows) for view in views), strict=True)


@dataclass
class Penalty:
    """An importance above `ceiling` counts as that."""

    anchor: torch.Tensor
    importance: torch.Tensor
    ceiling: float | None = None

    def _capped(self, importance: torch.Tensor) -> torch.Tensor:
        return importance if self.ceiling is None else importance.clamp(max=self.ceiling)

    def add_gradient(self, weights: torch.Tensor, gradient: torch.Tensor, strength: float) -> None:
        for now, total, anchor, importance in _chunks(weights, gradient, self.anchor, self.importance):
            total.addcmul_(self._capped(importance), now - anchor, value=strength)

    def measure(self, weights: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        """At λ = 1, the penalty and its gradient's L1 norm; and the L1 norm of the task's `gradient`."""
        sums = torch.zeros(3, device=weights.device)
        for now, task, anchor, importance in _chunks(weights, gradient, self.anchor, self.importance):
            change = now.float() - anchor
            pull = self._capped(importance) * change
            sums += torch.stack([change.mul_(pull).sum() / 2, pull.abs_().sum(), task.abs().sum(dtype=torch.float32)])
        return sums


class PathIntegral:
    """Σ −gradient·update (Zenke et al., arXiv:1703.04200).

    An update is the difference of two distances from the anchor, which saves a copy of the weights.
    """

    def __init__(self, anchor: torch.Tensor) -> None:
        self.anchor, self.total = anchor, torch.zeros_like(anchor, dtype=torch.float32)
        self._gradient: torch.Tensor | None = None

    def before_step(self, weights: torch.Tensor, gradient: torch.Tensor, scale: float = 1.0) -> None:
        """`gradient` is `scale` times the task's. It overflows in half precision, and the step is then skipped."""
        self._gradient = gradient.to(torch.float32, copy=True).div_(scale).nan_to_num_(0, 0, 0)
        self._add(weights, self._gradient, 1)

    def after_step(self, weights: torch.Tensor) -> None:
        if self._gradient is not None:
            self._add(weights, self._gradient, -1)
        self._gradient = None

    def _add(self, weights: torch.Tensor, gradient: torch.Tensor, sign: int) -> None:
        for now, task, anchor, total in _chunks(weights, gradient, self.anchor, self.total):
            total.addcmul_(task, now.float() - anchor, value=sign)

    def importance(self, weights: torch.Tensor, damping: float) -> torch.Tensor:
        """A weight that raised the loss gets 0, since a negative importance would push it away without limit."""
        return self.total.clamp(min=0) / ((weights.float() - self.anchor).square() + damping)
