"""The record of what each step chose. It holds rows' positions and hashes, never their text."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from replay_trainer.data.mixing import NEW, Draw
from replay_trainer.files import PathLike, read_arrays, write_arrays
from replay_trainer.report.findings import SelectionWindow

FORMAT_VERSION = 1
_MAX_SUMMARY_WINDOWS = 20


class Step(NamedTuple):
    """What one step chose.

    Attributes:
        draws: The chosen rows.
        row_keys: Their hashes.
        offered: The number of new rows among the candidates.
        mean_scores: The mean score of the new and of the replay candidates. NaN for a side that was not scored.
        not_finite: The number of candidates whose score was not finite.
    """

    draws: list[Draw]
    row_keys: list[int]
    offered: int
    mean_scores: tuple[float, float]
    not_finite: int


def _mean_score(steps: list[Step], side: int) -> float | None:
    scores = [step.mean_scores[side] for step in steps if math.isfinite(step.mean_scores[side])]
    return sum(scores) / len(scores) if scores else None


@dataclass
class Trace:
    sources: list[str]
    rows_per_step: int
    seed: int
    steps: list[Step] = field(default_factory=list)
    template_time: str | None = None

    def regrouped(self, rows_per_step: int) -> list[list[Draw]]:
        """Return the chosen rows in order, split into steps of `rows_per_step` rows."""
        if rows_per_step == self.rows_per_step:
            return [step.draws for step in self.steps]
        draws = [draw for step in self.steps for draw in step.draws]
        return [draws[start : start + rows_per_step] for start in range(0, len(draws), rows_per_step)]

    def window(self, start: int, end: int) -> SelectionWindow:
        """Return each replay source's share of the rows, and each side's mean score, over `steps[start:end]`."""
        steps = self.steps[start:end]
        rows = np.bincount([draw.source for step in steps for draw in step.draws], minlength=len(self.sources))
        shares = dict(zip(self.sources[NEW + 1 :], (rows[NEW + 1 :] / max(rows.sum(), 1)).tolist(), strict=True))
        return {"step": end, "shares": shares, "rho_new": _mean_score(steps, 0), "rho_replay": _mean_score(steps, 1)}

    def summary(self) -> list[SelectionWindow]:
        """Return the run as a few consecutive windows, for the report."""
        width = max(1, math.ceil(len(self.steps) / _MAX_SUMMARY_WINDOWS))
        return [self.window(start, min(start + width, len(self.steps))) for start in range(0, len(self.steps), width)]

    def save(self, path: PathLike) -> None:
        chosen = [(*draw, key) for step in self.steps for draw, key in zip(step.draws, step.row_keys, strict=True)]
        arrays = {
            "chosen": np.array(chosen, np.int64).reshape(-1, 3),
            "counts": np.array([(len(s.draws), s.offered, s.not_finite) for s in self.steps], np.int64).reshape(-1, 3),
            "mean_scores": np.array([step.mean_scores for step in self.steps], np.float64).reshape(-1, 2),
        }
        metadata = {name: getattr(self, name) for name in ("sources", "rows_per_step", "seed", "template_time")}
        write_arrays(path, "trace", FORMAT_VERSION, arrays, metadata)

    @classmethod
    def load(cls, path: PathLike) -> "Trace":
        arrays, metadata = read_arrays(path, "trace", FORMAT_VERSION)
        trace = cls(
            metadata["sources"],
            metadata["rows_per_step"],
            metadata["seed"],
            template_time=metadata.get("template_time"),
        )
        start = 0
        counts = arrays["counts"].tolist()
        for (size, offered, not_finite), means in zip(counts, arrays["mean_scores"].tolist(), strict=True):
            rows = arrays["chosen"][start : start + size].tolist()
            start += size
            draws = [Draw(source, row) for source, row, _ in rows]
            trace.steps.append(Step(draws, [key for _, _, key in rows], offered, tuple(means), not_finite))
        return trace
