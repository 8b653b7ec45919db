"""Logits that are computed a few tokens at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

# Logits in one tile. A tile spans the vocabulary, so that its gradient can be taken at once and need not be kept.
CPU_TILE, ACCELERATOR_TILE = 2**22, 2**26


@dataclass(frozen=True)
class Logits:
    """cap · tanh(scale · (hidden @ weight.T + bias) / cap), not yet computed. Without a weight, `hidden` itself."""

    hidden: torch.Tensor
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    def tiles(self) -> Iterator[slice]:
        width = self.hidden.shape[1] if self.weight is None else len(self.weight)
        height = max((CPU_TILE if self.hidden.device.type == "cpu" else ACCELERATOR_TILE) // width, 1)
        return (slice(start, start + height) for start in range(0, len(self.hidden), height))

    def __getitem__(self, tokens: slice) -> torch.Tensor:
        if self.weight is None:
            return self.hidden[tokens].float()
        logits = torch.nn.functional.linear(self.hidden[tokens], self.weight, self.bias).float()
        logits = logits if self.scale == 1 else logits.mul_(self.scale)
        return logits if self.cap is None else logits.div_(self.cap).tanh_().mul_(self.cap)
