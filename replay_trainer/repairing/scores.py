"""What each candidate keeps and forgets on validation rows, and which is best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch

from replay_trainer.distributed import input_device
from replay_trainer.inference.likelihood import Targets, TokenScorer, summaries
from replay_trainer.inference.requests import Answer
from replay_trainer.inference.tiled_loss import kl_per_token
from replay_trainer.repairing.batches import RowBatch
from replay_trainer.repairing.training import DistillationBatch
from replay_trainer.report.findings import RepairCandidate
from replay_trainer.scoped import evaluating

# A tune that gets so many more whole answers right is judged by those too. A small rise in loss can lose them all.
_EXACT_GAIN = 0.2


@dataclass(frozen=True)
class CandidateScores:
    """The losses are per token. `shares` are each new row's part of its loss, and `exact` whether its whole answer is
    the model's first choice.
    """

    strength: float
    steps: int
    new_loss: float
    old_loss: float
    shares: list[float]
    exact: list[bool]


def measure(
    model: torch.nn.Module, new: Sequence[RowBatch], old: Sequence[RowBatch | DistillationBatch]
) -> tuple[float, float, list[float], list[bool]]:
    """On old rows that come with the base's outputs, the loss is the KL from those, which is far less noisy."""
    with evaluating(model):
        scorer = TokenScorer(model, input_device(model))
        answers = [answer for one in new for answer in _answers(one, scorer)]
        losses, counts = zip(*(_old_loss(one, scorer) for one in old), strict=True)
    tokens = sum(one["tokens"] for one in answers)
    shares = [one["loss"] / tokens for one in answers]
    return sum(shares), sum(losses) / sum(counts), shares, [one["greedy"] for one in answers]


def _old_loss(rows: RowBatch | DistillationBatch, scorer: TokenScorer) -> tuple[float, int]:
    if isinstance(rows, RowBatch):
        return sum(one["loss"] for one in _answers(rows, scorer)), sum(map(len, rows.labels))
    ours, ids = rows.rows.read(scorer)
    return float(kl_per_token(ours, rows.teacher).sum()), len(ids)


def _answers(rows: RowBatch, scorer: TokenScorer) -> list[Answer]:
    ids, inputs = torch.tensor([label for own in rows.labels for label in own]), rows.inputs(scorer.model)
    owners, positions = rows.places()
    return summaries(scorer(inputs, Targets(owners, positions, ids)), ids, list(map(len, rows.labels)), None)


@dataclass(frozen=True)
class GainScale:
    """Places a candidate between the base and the tuned model."""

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

    def kept(self, found: CandidateScores, is_lenient: bool = False) -> float:
        """The share of the tune's gain. The rows are few, so leniency adds a standard error."""

        def share(base: Sequence[float], tuned: Sequence[float], own: Sequence[float]) -> float:
            gain, changes = sum(tuned) - sum(base), np.subtract(own, tuned, dtype=float)
            return float(1 + changes.sum() / gain + is_lenient * changes.std(ddof=1) * len(changes) ** 0.5 / abs(gain))

        by_loss = share(self.base.shares, self.tuned.shares, found.shares)
        return (
            min(by_loss, share(self.base.exact, self.tuned.exact, found.exact)) if self.has_exact_answers else by_loss
        )

    def keeps(self, found: CandidateScores, share: float) -> bool:
        return self.kept(found, is_lenient=True) >= share and math.isfinite(found.old_loss)

    def placed(self, found: CandidateScores) -> RepairCandidate:
        forgetting = found.old_loss - self.base.old_loss
        return {"strength": found.strength, "steps": found.steps, "kept": self.kept(found), "forgetting": forgetting}
