"""The drop in a score that is a ratio over a corpus, such as an error rate or F1, with a paired bootstrap interval."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, stdtrit

from replay_trainer.evaluate.statistics import Drop, Estimate, clustered

_RESAMPLES = 2000


@dataclass(frozen=True)
class CorpusDrop(Drop):
    """`sums` has a row for each cluster: the base model's numerator and denominator, and then the tuned one's."""

    sums: np.ndarray
    names: list[Hashable]
    unit: str
    items: int
    drop: float

    @classmethod
    def of(
        cls, columns: Sequence[Sequence[float]], unit: str, documents: Sequence[Hashable], keys: Sequence[Hashable]
    ) -> "CorpusDrop":
        counts = np.array(columns, dtype=float).T
        counted, clusters, names = clustered(keys, documents, list(map(tuple, counts.tolist())))
        sums = np.stack([np.bincount(clusters, column) for column in counts[counted].T], 1)
        return cls(sums, names, unit, len(counted), float(_drops(counts.sum(0), unit)) + 0.0)

    @property
    def clusters(self) -> int:
        return len(self.names)

    @cached_property
    def _adjusted(self) -> np.ndarray:
        """With one cluster wholly lost and one wholly gained, or a slice where nothing changed would look certain."""
        typical = self.sums[:, 1].mean()
        return np.vstack([self.sums, typical * np.array([[0, 1, 1, 1], [1, 1, 0, 1]])])

    def spread(self, copies: float) -> Estimate | None:
        """By the jackknife, for a mean over slices and for what more items would give."""
        counts = np.append(np.full(self.clusters, float(copies)), [1, 1])
        total, clusters, own = counts @ self._adjusted, counts.sum(), frozenset(self.names)
        centre = float(_drops(total, self.unit))
        errors = (centre - _drops(total - self._adjusted, self.unit)) * np.sqrt((clusters - 1) / clusters * counts)
        names = [*self.names, ("lost", own), ("gained", own)]
        return Estimate(centre, dict(zip(names, errors.tolist(), strict=True)), clusters - 1)

    def interval(self, copies: float = 1) -> tuple[float, float]:
        return self._bootstrapped if copies == 1 and math.isfinite(self.drop) else super().interval(copies)

    @cached_property
    def _bootstrapped(self) -> tuple[float, float]:
        """Both models get the same resampled clusters. The percentiles are Hesterberg's, which are wider for a few."""
        rng, count = np.random.default_rng(0), len(self._adjusted)
        draws = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES))
        drops = _drops(np.array([draw @ self._adjusted for draw in draws]), self.unit)
        tail = ndtr(-stdtrit(count - 1, 0.975) * math.sqrt(count / (count - 1)))
        low, high = np.quantile(drops, [tail, 1 - tail]).tolist()
        return min(low, self.drop), max(high, self.drop)


def _drops(sums: np.ndarray, unit: str) -> np.ndarray:
    base, tuned = (100 * sums[..., at] / np.maximum(sums[..., at + 1], 1e-9) for at in (0, 2))
    return base - tuned if unit == "accuracy" else tuned - base
