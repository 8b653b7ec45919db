"""What each candidate keeps and forgets on validation rows, and which is best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import torch

from replay_trainer.data.columns import Row
from replay_trainer.data.formats import Encoder
from replay_trainer.distributed import Ranks
from replay_trainer.evaluate.findings import Candidate
from replay_trainer.scoring.requests import Likelihood
from replay_trainer.scoring.runner import Runner

# A tune that gets so many more whole answers right is judged by those too. A small rise in loss can lose them all.
_EXACT_GAIN = 0.2


@dataclass(frozen=True)
class Measured:
    """`exact` says which new rows' whole answers are the model's first choice. The losses are per token."""

    strength: float
    steps: int
    new_loss: float
    old_loss: float
    exact: list[bool]


def measure(
    model: torch.nn.Module, encoder: Encoder, new: Sequence[Row], old: Sequence[Row], batch_size: int
) -> tuple[float, float, list[bool]]:
    requests = [Likelihood(**row) for row in (*new, *old)]
    answers = Runner(model, encoder, batch_size, Ranks()).answer(requests)
    sides = answers[: len(new)], answers[len(new) :]
    first, second = (sum(one["loss"] for one in own) / sum(one["tokens"] for one in own) for own in sides)
    return first, second, [one["greedy"] for one in sides[0]]


@dataclass(frozen=True)
class Scale:
    """Places a candidate between the base and the tuned model."""

    base: Measured
    tuned: Measured

    def __post_init__(self) -> None:
        if not self.tuned.new_loss < self.base.new_loss:
            raise ValueError(
                f"On new_data the tuned model's loss is {self.tuned.new_loss:.3f} and the base's "
                f"{self.base.new_loss:.3f}, so those rows do not show what it learned. Give rows like those that it "
                "was tuned on, and check that base and tuned are not swapped."
            )

    @property
    def has_exact_answers(self) -> bool:
        return fmean(self.tuned.exact) - fmean(self.base.exact) >= _EXACT_GAIN

    def kept(self, found: Measured, is_lenient: bool = False) -> float:
        """The share of the tune's gain. A few rows say little of exact answers, so leniency adds a standard error."""
        by_loss = (self.base.new_loss - found.new_loss) / (self.base.new_loss - self.tuned.new_loss)
        if not self.has_exact_answers or math.isnan(by_loss):
            return by_loss
        changes = [ours - theirs for ours, theirs in zip(found.exact, self.tuned.exact, strict=True)]
        change = fmean(changes) + is_lenient * stdev(changes) / math.sqrt(len(changes))
        return min(by_loss, 1 + change / (fmean(self.tuned.exact) - fmean(self.base.exact)))

    def keeps(self, found: Measured, share: float) -> bool:
        return self.kept(found, is_lenient=True) >= share and math.isfinite(found.old_loss)

    def placed(self, found: Measured) -> Candidate:
        forgetting = found.old_loss - self.base.old_loss
        return {"strength": found.strength, "steps": found.steps, "kept": self.kept(found), "forgetting": forgetting}
