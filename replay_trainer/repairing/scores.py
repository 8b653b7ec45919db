"""Measures, on validation rows, how much of the tune's gain a candidate keeps and how much it has forgotten."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch

from replay_trainer.data.columns import Row
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.distributed import Ranks
from replay_trainer.inference.drift import DriftMeter
from replay_trainer.inference.requests import Likelihood
from replay_trainer.inference.runner import Runner
from replay_trainer.report.findings import RepairCandidate

# A tune that gets this much larger a share of whole answers right is judged by those too, and not only by its loss.
# A small rise in loss can lose them all.
_EXACT_GAIN = 0.2


@dataclass(frozen=True)
class CandidateScores:
    """A candidate's figures on the validation rows.

    Attributes:
        strength, steps: The filter's λ and the steps of training that made it.
        new_loss, old_loss: The loss per token. On old rows that the base wrote, it is the KL from the base.
        shares: Each new row's part of `new_loss`.
        exact: For each new row, whether greedy decoding gives its whole answer.
    """

    strength: float
    steps: int
    new_loss: float
    old_loss: float
    shares: list[float]
    exact: list[bool]


class Validator:
    """Scores candidates on tokenized new and old rows.

    Args:
        measures_drift: Use the KL from `base` on the old rows, which is far less noisy than their loss.
    """

    def __init__(
        self, base: torch.nn.Module, new: Sequence[Row], old: Sequence[Row], measures_drift: bool, batch_size: int
    ) -> None:
        self._new = [Likelihood(**row) for row in new]
        self._old = [Likelihood(**row) for row in old]
        self._batch_size = batch_size
        self._drift = DriftMeter(self._runner(base), self._old) if measures_drift else None

    def _runner(self, model: torch.nn.Module) -> Runner:
        return Runner(model, Encoder.for_model(model, None), self._batch_size, Ranks())

    def score(self, model: torch.nn.Module, strength: float, steps: int) -> CandidateScores:
        runner = self._runner(model)
        new = runner.answer(self._new)
        new_tokens = sum(answer["tokens"] for answer in new)
        shares = [answer["loss"] / new_tokens for answer in new]
        if self._drift:
            old_loss = self._drift.measure(runner)
        else:
            old = runner.answer(self._old)
            old_loss = sum(answer["loss"] for answer in old) / sum(answer["tokens"] for answer in old)
        return CandidateScores(strength, steps, sum(shares), old_loss, shares, [answer["greedy"] for answer in new])


@dataclass(frozen=True)
class GainScale:
    """Measures a candidate's gain on new rows on a scale from the base model, 0, to the tuned model, 1."""

    base: CandidateScores
    tuned: CandidateScores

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

    def kept(self, candidate: CandidateScores, is_lenient: bool = False) -> float:
        """Return the share of the tune's gain that is kept. The rows are few, so leniency adds a standard error."""

        def share(base: Sequence[float], tuned: Sequence[float], repaired: Sequence[float]) -> float:
            gain = sum(tuned) - sum(base)
            changes = np.subtract(repaired, tuned, dtype=float)
            standard_error = changes.std(ddof=1) * len(changes) ** 0.5 / abs(gain)
            return float(1 + changes.sum() / gain + (standard_error if is_lenient else 0))

        by_loss = share(self.base.shares, self.tuned.shares, candidate.shares)
        if not self.has_exact_answers:
            return by_loss
        return min(by_loss, share(self.base.exact, self.tuned.exact, candidate.exact))

    def keeps(self, candidate: CandidateScores, share: float) -> bool:
        """Return whether the candidate keeps this share of the gain, to within a standard error, and is finite."""
        return self.kept(candidate, is_lenient=True) >= share and math.isfinite(candidate.old_loss)

    def for_report(self, candidate: CandidateScores) -> RepairCandidate:
        return {
            "strength": candidate.strength,
            "steps": candidate.steps,
            "kept": self.kept(candidate),
            "forgetting": candidate.old_loss - self.base.old_loss,
        }
