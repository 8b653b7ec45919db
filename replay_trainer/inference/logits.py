"""Logits that are computed a few tokens at a time, and a teacher's logits cut to its likeliest tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

# The most logits in a tile that spans the vocabulary.
CPU_TILE, ACCELERATOR_TILE = 2**22, 2**26


@dataclass(frozen=True)
class Logits:
    """cap · tanh(scale · (hidden @ weight.T + bias) / cap), not yet computed. Without a weight, `hidden` itself."""

    hidden: torch.Tensor
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    @property
    def vocab_size(self) -> int:
        return self.hidden.shape[1] if self.weight is None else len(self.weight)

    @property
    def tile_height(self) -> int:
        """The number of tokens in a tile that spans the vocabulary."""
        size = CPU_TILE if self.hidden.device.type == "cpu" else ACCELERATOR_TILE
        return max(size // self.vocab_size, 1)

    def tiles(self) -> Iterator[torch.Tensor]:
        """Yield all the logits, in tiles that span the vocabulary. With no tokens there is one empty tile."""
        for start in range(0, max(len(self.hidden), 1), self.tile_height):
            yield self.tile(slice(start, start + self.tile_height))

    def tile(self, tokens: slice, vocabulary: slice = slice(None)) -> torch.Tensor:
        """Compute those logits, as a new float32 tensor."""
        if self.weight is None:
            return self.hidden[tokens, vocabulary].to(torch.float32, copy=True)
        bias = None if self.bias is None else self.bias[vocabulary]
        logits = torch.nn.functional.linear(self.hidden[tokens], self.weight[vocabulary], bias).float()
        if self.scale != 1:
            logits.mul_(self.scale)
        if self.cap is not None:
            logits.div_(self.cap).tanh_().mul_(self.cap)
        return logits

    def add_gradients(
        self, gradients: Sequence[torch.Tensor | None], on_tile: torch.Tensor, tokens: slice, vocabulary: slice
    ) -> None:
        """Add to the gradients of `hidden`, `weight` and `bias`, given that of a tile of the layer's output."""
        on_hidden, on_weight, on_bias = gradients
        hidden = self.hidden[tokens]
        if on_hidden is not None and self.weight is None:
            on_hidden[tokens, vocabulary] += on_tile
        elif on_hidden is not None and self.weight is not None:
            on_hidden[tokens] += on_tile.to(self.weight.dtype) @ self.weight[vocabulary]
        is_float32 = hidden.dtype == torch.float32 and not torch.is_autocast_enabled(on_tile.device.type)
        if on_weight is not None and is_float32:
            on_weight[vocabulary].addmm_(on_tile.T, hidden)
        elif on_weight is not None:
            on_weight[vocabulary] += on_tile.T.to(hidden.dtype) @ hidden
        if on_bias is not None:
            on_bias[vocabulary] += on_tile.sum(0)


class TopTokens(NamedTuple):
    """A teacher cut to its likeliest tokens. All the others count as one outcome, whose log-probability is `rest`."""

    ids: torch.Tensor
    log_probs: torch.Tensor
    rest: torch.Tensor

    @classmethod
    def of(cls, teacher: Logits, count: int) -> "TopTokens":
        parts = []
        for logits in teacher.tiles():
            log_probs = logits.log_softmax(1)
            top, ids = log_probs.topk(min(count, teacher.vocab_size))
            rest = log_probs.scatter_(1, ids, -torch.inf).logsumexp(1)
            parts.append((ids, top, rest))
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the three fields as they are stored."""
        return self.ids.int().cpu().numpy(), self.log_probs.cpu().numpy(), self.rest.cpu().numpy()

    def completed(self, tokens: slice, student_logits: torch.Tensor) -> torch.Tensor:
        """Return log-probabilities for the whole vocabulary.

        `rest` is shared among the other tokens in the student's proportions, which adds nothing to the KL.
        """
        ids, log_probs, rest = (field[tokens].to(student_logits.device) for field in self)
        others = student_logits.scatter(1, ids.long(), -torch.inf)
        shift = (rest - others.logsumexp(1)).nan_to_num(0, 0, -torch.inf)
        return others.add_(shift[:, None]).scatter_(1, ids.long(), log_probs)
