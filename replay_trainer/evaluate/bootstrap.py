"""The drop in a score that is a ratio over a corpus, such as an error rate or F1, with a paired bootstrap interval."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, stdtrit

from replay_trainer.evaluate.statistics import Drop, Estimate, cluster_items

_RESAMPLES = 2000


@dataclass(frozen=True)
class CorpusDrop(Drop):
    """The drop in a corpus-level ratio.

    Attributes:
        sums: One row per cluster: the base model's numerator and denominator, then the tuned model's.
        names: The name of each cluster.
    """

    sums: np.ndarray
    names: list[Hashable]
    unit: str
    items: int
    drop: float

    @classmethod
    def of(
        cls, columns: Sequence[Sequence[float]], unit: str, documents: Sequence[Hashable], keys: Sequence[Hashable]
    ) -> "CorpusDrop":
        """Return the drop from four per-item `columns`, in the order of `sums`. See `cluster_items` for the rest."""
        counts = np.array(columns, dtype=float).T
        outcomes = list(map(tuple, counts.tolist()))
        counted, clusters, names = cluster_items(keys, documents, outcomes)
        sums = np.stack([np.bincount(clusters, column) for column in counts[counted].T], 1)
        drop = float(_drops(counts.sum(0), unit)) + 0.0  # Adding 0.0 turns -0.0 into 0.0.
        return cls(sums, names, unit, len(counted), drop)

    @property
    def clusters(self) -> int:
        return len(self.names)

    @cached_property
    def _adjusted_sums(self) -> np.ndarray:
        """Return `sums` plus two pseudo-clusters: one entirely lost and one entirely gained.

        Without them, a slice where nothing changed would get an interval of zero width.
        """
        typical = self.sums[:, 1].mean()
        return np.vstack([self.sums, typical * np.array([[0, 1, 1, 1], [1, 1, 0, 1]])])

    def estimate(self, copies: float) -> Estimate | None:
        """Return a jackknife estimate. It is used for means over slices, and to project to more items."""
        counts = np.append(np.full(self.clusters, float(copies)), [1, 1])
        total = counts @ self._adjusted_sums
        clusters = counts.sum()
        centre = float(_drops(total, self.unit))
        leave_one_out = _drops(total - self._adjusted_sums, self.unit)
        errors = (centre - leave_one_out) * np.sqrt((clusters - 1) / clusters * counts)
        slice_id = frozenset(self.names)
        names = [*self.names, ("lost", slice_id), ("gained", slice_id)]
        return Estimate(centre, dict(zip(names, errors.tolist(), strict=True)), clusters - 1)

    def interval(self, copies: float = 1) -> tuple[float, float]:
        return self._bootstrap_interval if copies == 1 and math.isfinite(self.drop) else super().interval(copies)

    @cached_property
    def _bootstrap_interval(self) -> tuple[float, float]:
        """Return the paired bootstrap interval, in which both models get the same resampled clusters.

        It uses Hesterberg's expanded percentiles, which widen the interval when there are few clusters.
        """
        rng = np.random.default_rng(0)
        count = len(self._adjusted_sums)
        draws = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES))
        drops = _drops(np.array([draw @ self._adjusted_sums for draw in draws]), self.unit)
        tail = ndtr(-stdtrit(count - 1, 0.975) * math.sqrt(count / (count - 1)))
        low, high = np.quantile(drops, [tail, 1 - tail]).tolist()
        return min(low, self.drop), max(high, self.drop)


def _drops(sums: np.ndarray, unit: str) -> np.ndarray:
    """Return the drop for each row of four sums."""
    base = 100 * sums[..., 0] / np.maximum(sums[..., 1], 1e-9)
    tuned = 100 * sums[..., 2] / np.maximum(sums[..., 3], 1e-9)
    return base - tuned if unit == "accuracy" else tuned - base
