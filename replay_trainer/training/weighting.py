"""The weight of each pass in a step's loss, and the count of what was trained."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from replay_trainer.data.batching import ForwardPass
from replay_trainer.data.mixing import NEW
from replay_trainer.training.state import TrainedCountsState


@dataclass
class ReplayLoss:
    """The weights of the terms in a step's loss. Sources are numbered, with the new data first.

    Attributes:
        weight: The weight of the ordinary loss on replay rows.
        source_weights: Overrides `weight` for some sources, by source number.
        separate: Whether new and replay rows are averaged separately, instead of over all tokens together.
        replay_kl, new_kl: The weights of the KL from the teacher.
        kl_scales: For each method that steers the KL weight, its factor on each source.
    """

    weight: float = 1.0
    separate: bool = False
    replay_kl: float = 0.0
    new_kl: float = 0.0
    source_weights: dict[int, float] = field(default_factory=dict)
    kl_scales: dict[str, dict[int, float]] = field(default_factory=dict)

    def weight_of(self, source: int) -> float:
        return 1.0 if source == NEW else self.source_weights.get(source, self.weight)

    @property
    def treats_rows_alike(self) -> bool:
        """Whether new and replay rows can share a pass."""
        return self.weight == 1 and not self.separate and self.replay_kl == self.new_kl

    def share(self, batch: ForwardPass, step_tokens: Sequence[int]) -> float:
        """Return the factor on a pass's mean loss, given the whole step's labelled tokens by source."""
        source = batch.draws[0].source
        total = self._divisor(source, step_tokens)
        if batch.filler or not total:
            return 0.0
        return self.weight_of(source) * sum(batch.tokens) / total

    def kl_weight(self, source: int) -> float:
        """Return a source's KL weight, after any steering."""
        if source == NEW:
            return self.new_kl
        return self.replay_kl * math.prod(scales.get(source, 1.0) for scales in self.kl_scales.values())

    def kl_factor(self, source: int, step_tokens: Sequence[int]) -> float:
        """Return the factor on one token's KL."""
        return self.kl_weight(source) / max(self._divisor(source, step_tokens), 1)

    def _divisor(self, source: int, step_tokens: Sequence[int]) -> float:
        if not self.separate:
            return sum(step_tokens)
        return step_tokens[NEW] if source == NEW else sum(step_tokens) - step_tokens[NEW]


def count_by_source(passes: Sequence[ForwardPass], sources: int) -> torch.Tensor:
    """Return a tensor of shape (2, sources): each source's rows, and its labelled tokens."""
    rows, tokens = [0] * sources, [0] * sources
    for batch in passes:
        if batch.filler:
            continue
        for draw, count in zip(batch.draws, batch.tokens, strict=True):
            rows[draw.source] += 1
            tokens[draw.source] += count
    return torch.tensor([rows, tokens])


class TrainedCounts:
    """Rows and labelled tokens trained so far by source, over all ranks. The new data comes first."""

    def __init__(self, sources: int, state: TrainedCountsState | None = None) -> None:
        self.sources = sources
        self.counts = torch.tensor([state["rows"], state["tokens"]] if state else [[0] * sources] * 2)

    def summary(self, replay_sizes: Sequence[int | None]) -> dict[str, float]:
        """Return the new rows, replay's shares, and `repeats`: the epochs of the most reused replay source."""
        rows, tokens = self.counts.tolist()
        epochs = [trained / size for trained, size in zip(rows[1:], replay_sizes, strict=True) if size]
        return {
            "new_rows": rows[NEW],
            "row_share": sum(rows[1:]) / max(sum(rows), 1),
            "token_share": sum(tokens[1:]) / max(sum(tokens), 1),
            **({"repeats": max(epochs)} if epochs else {}),
        }

    def state_dict(self) -> TrainedCountsState:
        return {"rows": self.counts[0].tolist(), "tokens": self.counts[1].tolist()}


def token_share_warning(ratio: float, new_tokens: float, replay_tokens: float) -> str | None:
    """Return a warning if replay rows have over 3 times, or under a third of, new rows' labelled tokens."""
    if new_tokens / 3 <= replay_tokens <= new_tokens * 3:
        return None
    share = ratio * replay_tokens / (ratio * replay_tokens + (1 - ratio) * new_tokens)
    return (
        f"Replay is {ratio:.0%} of the rows but about {share:.0%} of the loss tokens: a replay row has "
        f"{replay_tokens:.0f} on average and a new row {new_tokens:.0f}. To set the balance yourself, use "
        "replay_loss_mean='separate' with replay_weight."
    )
