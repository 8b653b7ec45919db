"""Replay on Demand's choice of rows (Thede et al., arXiv:2609.40089), and the fixed-share ablations."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Selection:
    """A score is a row's loss now minus its reference loss. One nearer 0 than `noise` is rounding, and counts as 0.

    Ties go by lot. `ratio` fixes replay's share, for the ablations; a side whose scores are all 0 is then uniform.
    """

    ratio: float | None
    preference: float
    noise: float
    seed: int

    def choose(self, scores: np.ndarray, is_replay: np.ndarray, keep: int, step: int) -> np.ndarray:
        """The positions of the rows to train, in order. A row whose score is not finite is never among them."""
        merit = np.where(np.abs(scores) < self.noise, 0, np.nan_to_num(scores))
        merit = merit * np.where(is_replay, self.preference, 1)
        lots = np.random.default_rng([self.seed, step]).permutation(len(scores))
        ranked = np.lexsort((lots, -merit))
        ranked = ranked[np.isfinite(scores[ranked])]
        if self.ratio is None:
            return np.sort(ranked[:keep])
        # Rounding the running total, not each step's, makes the share right over the run.
        quota = math.floor(self.ratio * keep * (step + 1) + 0.5) - math.floor(self.ratio * keep * step + 0.5)
        return np.sort(np.concatenate([ranked[~is_replay[ranked]][: keep - quota], ranked[is_replay[ranked]][:quota]]))
