"""Measures, on validation rows, how much of the tune's gain a model keeps and how much it has forgotten."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from replay_trainer.data.columns import Row
from replay_trainer.inference.drift import DriftMeter
from replay_trainer.inference.requests import Likelihood
from replay_trainer.inference.runner import Runner

# A tune that gets this much larger a share of whole answers right is judged by its chance of writing them too.
# A small rise in loss can lose them all.
_EXACT_GAIN = 0.2


@dataclass(frozen=True)
class ValidationScores:
    """A model's figures on the validation rows.

    Attributes:
        old_loss: The loss per token on old rows. On those that the base wrote, it is the KL from the base.
        new_losses: Each new row's summed loss.
        new_tokens: The number of labelled tokens in all the new rows.
        exact: The share of new rows for which greedy decoding gives the whole answer.
    """

    old_loss: float
    new_losses: list[float]
    new_tokens: int
    exact: float

    @property
    def new_loss(self) -> float:
        return sum(self.new_losses) / self.new_tokens


class Validator:
    """Scores models on tokenized new and old rows. All ranks call it together.

    Args:
        measures_drift: Use the KL from `base` on the old rows, which is far less noisy than their loss.
    """

    def __init__(self, base: Runner, new: Sequence[Row], old: Sequence[Row], measures_drift: bool) -> None:
        self._new = [Likelihood(**row) for row in new]
        self._old = [Likelihood(**row) for row in old]
        self._drift = DriftMeter(base, self._old) if measures_drift else None

    def score(self, model: Runner, is_base: bool = False) -> ValidationScores:
        new = model.answer(self._new)
        if self._drift:
            old_loss = 0.0 if is_base else self._drift.measure(model)
        else:
            old = model.answer(self._old)
            old_loss = sum(answer["loss"] for answer in old) / sum(answer["tokens"] for answer in old)
        return ValidationScores(
            old_loss=old_loss,
            new_losses=[answer["loss"] for answer in new],
            new_tokens=sum(answer["tokens"] for answer in new),
            exact=fmean(answer["greedy"] for answer in new),
        )


@dataclass(frozen=True)
class GainScale:
    """Measures a model's gain on new rows on a scale from the base model, 0, to the tuned model, 1."""

    base: ValidationScores
    tuned: ValidationScores

    def __post_init__(self) -> None:
        if not self.tuned.new_loss < self.base.new_loss:
            raise ValueError(
                f"On new_data the tuned model's loss is {self.tuned.new_loss:.3f} and the base's "
                f"{self.base.new_loss:.3f}, so those rows do not show what it learned. Give rows like those that it "
                "was tuned on, and check that base and tuned are not swapped."
            )

    @property
    def has_exact_answers(self) -> bool:
        return self.tuned.exact - self.base.exact >= _EXACT_GAIN

    def kept(self, scores: ValidationScores, is_lenient: bool = False) -> float:
        """Return the share of the tune's gain that is kept. The rows are few, so leniency adds a standard error."""

        def share(base: np.ndarray, tuned: np.ndarray, repaired: np.ndarray) -> float:
            gain, changes = (tuned - base).sum(), repaired - tuned
            standard_error = changes.std(ddof=1) * len(changes) ** 0.5 / abs(gain)
            return float(1 + changes.sum() / gain + (standard_error if is_lenient else 0))

        losses = np.array([model.new_losses for model in (self.base, self.tuned, scores)])
        by_loss = share(*losses)
        return min(by_loss, share(*np.exp(-losses))) if self.has_exact_answers else by_loss

    def forgetting(self, scores: ValidationScores) -> float:
        """Return the rise in loss on old rows from the base model's, which is infinite if it is not a number."""
        return math.inf if math.isnan(scores.old_loss) else scores.old_loss - self.base.old_loss
