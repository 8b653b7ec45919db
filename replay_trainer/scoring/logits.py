"""Logits that are computed a few tokens at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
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

    def add_gradients(
        self, gradients: Sequence[torch.Tensor | None], slope: torch.Tensor, tokens: slice, part: slice = slice(None)
    ) -> None:
        """To those of `hidden`, `weight` and `bias`, given the one on a tile of their product."""
        (to_hidden, to_weight, to_bias), hidden, weight = gradients, self.hidden[tokens], self.weight
        if to_hidden is not None:
            to_hidden[tokens] += slope if weight is None else slope.to(weight.dtype) @ weight[part]
        if to_weight is not None and hidden.dtype == torch.float32 and not torch.is_autocast_enabled(slope.device.type):
            to_weight[part].addmm_(slope.T, hidden)
        elif to_weight is not None:
            to_weight[part] += slope.T.to(hidden.dtype) @ hidden
        if to_bias is not None:
            to_bias[part] += slope.sum(0)


class TopTokens(NamedTuple):
    """A teacher cut to its likeliest tokens. All the others count as one outcome, whose log-probability is `rest`."""

    ids: torch.Tensor
    log_probs: torch.Tensor
    rest: torch.Tensor

    @classmethod
    def of(cls, teacher: Logits, count: int) -> "TopTokens":
        parts = []
        for tokens in list(teacher.tiles()) or [slice(0)]:
            log_probs = teacher[tokens].log_softmax(1)
            top, ids = log_probs.topk(min(count, log_probs.shape[1]))
            parts.append((ids, top, log_probs.scatter_(1, ids, -torch.inf).logsumexp(1)))
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For storing."""
        return self.ids.int().cpu().numpy(), self.log_probs.cpu().numpy(), self.rest.cpu().numpy()

    def completed(self, tokens: slice, student: torch.Tensor) -> torch.Tensor:
        """All log-probabilities, sharing out the rest as the student does. That adds nothing to the KL."""
        ids = self.ids[tokens].long()
        others = student.scatter(1, ids, -torch.inf)
        shift = (self.rest[tokens] - others.logsumexp(1)).nan_to_num(0, 0, -torch.inf)
        return others.add_(shift[:, None]).scatter_(1, ids, self.log_probs[tokens])


def check_labels(ids: torch.Tensor, weight: torch.Tensor) -> None:
    """Fails on a label outside the vocabulary, as whole logits would, without waiting for the device."""
    ids.new_empty(len(weight)).gather(0, ids)
