"""The drop between two models on the same items, its 95% interval, and the verdict."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, stdtrit

PER_TOKEN = ("loss", "drift")
_MAX_ITEMS = 1e9
# Generous, because a model that only became wordier also ends fewer turns by the reference's end or the token limit.
_MAX_SHARE_OF_ENDINGS_LOST = 1 / 3


class Estimate(NamedTuple):
    """A point estimate, each cluster's contribution to its standard error, and the degrees of freedom."""

    centre: float
    errors: dict[Hashable, float]
    freedom: float


class Drop(ABC):
    """How much worse the tuned model is than the base model.

    Attributes:
        unit: The unit of the scores.
        items: The number of distinct items.
        drop: The difference in score, positive when the model got worse.
    """

    unit: str
    items: int
    drop: float

    @property
    @abstractmethod
    def clusters(self) -> int: ...

    @abstractmethod
    def estimate(self, copies: float) -> Estimate | None:
        """Return the estimate for `copies` times as many items, or None if there are too few clusters."""

    def interval(self, copies: float = 1) -> tuple[float, float]:
        """Return the 95% t interval, projected to `copies` times as many items."""
        estimate = self.estimate(copies) if math.isfinite(self.drop) else None
        if estimate is None:
            return -math.inf, math.inf
        margin = stdtrit(estimate.freedom, 0.975) * math.hypot(*estimate.errors.values())
        low = min(estimate.centre - margin, self.drop)
        high = max(estimate.centre + margin, self.drop)
        ceiling = 100.0 if self.unit == "accuracy" else math.inf
        floor = 0.0 if self.unit == "drift" else -ceiling
        return float(max(low, floor)), float(min(high, ceiling))

    def verdict(self, budget: float) -> str:
        """Return "fail" if the drop is over the budget, "pass" if its interval is within it, else "inconclusive"."""
        # 100 * 3 / 300 should meet a budget of 1, whatever the rounding.
        if not self.drop <= budget + 1e-9:
            return "fail"
        return "pass" if self.interval()[1] <= budget else "inconclusive"

    def items_to_decide(self, budget: float) -> int | None:
        """Return about how many items would give a pass if the drop and its variance stayed the same, or None."""
        low, high = 1.0, _MAX_ITEMS / self.items
        if self.interval(high)[1] > budget:
            return None
        while high / low > 1.005:
            middle = math.sqrt(low * high)
            if self.interval(middle)[1] <= budget:
                high = middle
            else:
                low = middle
        items = math.ceil(high * self.items)
        step = 10 ** max(len(str(items)) - 2, 0)  # Round up to two significant digits.
        return math.ceil(items / step) * step


def cluster_items(
    keys: Sequence[Hashable], documents: Sequence[Hashable], outcomes: Sequence[Hashable]
) -> tuple[list[int], list[int], list[Hashable]]:
    """Group items that are not independent into clusters.

    Args:
        keys: Equal for items that send the same requests. Such items share a cluster.
        documents: Each item's document, or None. Items of one document share a cluster.
        outcomes: Each item's scores. Items with the same key and outcome count once.

    Returns:
        The indices of the items that count, the cluster index of each of those, and the name of each cluster.
    """
    name_of: dict[Hashable, Hashable] = {}
    distinct: dict[Hashable, int] = {}
    for index, (key, document, outcome) in enumerate(zip(keys, documents, outcomes, strict=True)):
        name_of.setdefault(key, key if document is None else ("document", str(document)))
        distinct.setdefault((key, outcome), index)
    cluster_of: dict[Hashable, int] = {}
    clusters = [cluster_of.setdefault(name_of[keys[index]], len(cluster_of)) for index in distinct.values()]
    return list(distinct.values()), clusters, list(cluster_of)


@dataclass(frozen=True)
class PairedDrop(Drop):
    """The drop in a score that is a weighted mean over items.

    Attributes:
        differences, weights: The sums over each cluster's items.
        names: The name of each cluster.
    """

    differences: np.ndarray
    weights: np.ndarray
    names: list[Hashable]
    unit: str
    items: int
    drop: float

    @classmethod
    def of(
        cls,
        base: Sequence[float],
        tuned: Sequence[float],
        weights: Sequence[float],
        unit: str,
        documents: Sequence[Hashable] | None = None,
        keys: Sequence[Hashable] | None = None,
    ) -> "PairedDrop":
        """Return the drop between two models' per-item values.

        For a loss, an item's value is its summed loss and its weight is its token count. For accuracy, values are from
        0 to 1. See `cluster_items` for `documents` and `keys`.
        """
        change = np.asarray(tuned, dtype=float) - np.asarray(base, dtype=float)
        worse = change if unit in PER_TOKEN else -100 * change
        documents = documents or [None] * len(change)
        keys = keys or range(len(change))
        # Two batches may round the same loss differently, so repeats count once whatever their losses.
        outcomes = [None] * len(change) if unit in PER_TOKEN else list(zip(base, tuned, strict=True))
        counted, clusters, names = cluster_items(keys, documents, outcomes)
        cluster_differences = np.bincount(clusters, worse[counted])
        cluster_weights = np.bincount(clusters, np.asarray(weights)[counted])
        drop = float(worse.sum() / np.sum(weights)) + 0.0  # Adding 0.0 turns -0.0 into 0.0.
        return cls(cluster_differences, cluster_weights, names, unit, len(counted), drop)

    @property
    def clusters(self) -> int:
        return len(self.names)

    def estimate(self, copies: float) -> Estimate | None:
        """Return the ratio of sums, with a jackknife variance over clusters.

        Accuracy gets two pseudo-clusters, one entirely lost and one entirely gained. That is Bonett and Price's
        adjustment for paired proportions, and it keeps a slice where nothing changed from looking certain.
        """
        differences, weights, names = self.differences, self.weights, self.names
        counts = np.full(len(weights), float(copies))
        if self.unit == "accuracy":
            mean_weight = weights.mean()
            slice_id = frozenset(names)
            differences = np.append(differences, [100 * mean_weight, -100 * mean_weight])
            weights = np.append(weights, [mean_weight, mean_weight])
            counts = np.append(counts, [1, 1])
            names = [*names, ("lost", slice_id), ("gained", slice_id)]
        if len(weights) < 2:
            return None
        clusters = counts.sum()
        total = counts @ weights
        centre = counts @ differences / total
        errors = (differences - centre * weights) / (total - weights) * np.sqrt((clusters - 1) / clusters * counts)
        return Estimate(centre, dict(zip(names, errors.tolist(), strict=True)), clusters - 1)


class MeanDrop(Drop):
    """The signed mean of several slices' drops. An item or a document that two slices share is one cluster."""

    def __init__(self, slices: Sequence[Drop]) -> None:
        self.slices = slices
        self.unit = slices[0].unit
        self.items = sum(part.items for part in slices)
        self.drop = fmean(part.drop for part in slices)

    @property
    def clusters(self) -> int:
        return sum(part.clusters for part in self.slices)

    def estimate(self, copies: float) -> Estimate | None:
        estimates = []
        for part in self.slices:
            estimate = part.estimate(copies)
            if estimate is None:
                return None
            estimates.append(estimate)
        errors: dict[Hashable, float] = defaultdict(float)
        for estimate in estimates:
            for name, error in estimate.errors.items():
                errors[name] += error / len(estimates)
        # Welch–Satterthwaite degrees of freedom, scaled down by the share of clusters that the slices repeat.
        variances = np.array([math.hypot(*estimate.errors.values()) ** 2 for estimate in estimates])
        freedoms = np.array([estimate.freedom for estimate in estimates])
        freedom = variances.sum() ** 2 / (variances**2 / freedoms).sum() if (variances**2).any() else freedoms.sum()
        freedom *= len(errors) / sum(len(estimate.errors) for estimate in estimates)
        return Estimate(fmean(estimate.centre for estimate in estimates), errors, max(freedom, freedoms.min()))


def can_fail(unit: str, base: float, budget: float) -> bool:
    """Return whether a drop could exceed the budget. Accuracy cannot fall by more than the base score."""
    return unit != "accuracy" or base > budget + 1e-9


def stopped_ending_turns(turns: int, base_ended: float, tuned_ended: float, points: float | None) -> bool:
    """Return whether the tuned model ends significantly fewer turns than the base model, and by a large margin.

    Args:
        turns: The number of turns that should end.
        base_ended, tuned_ended: How many each model ended, or the sum of its probabilities of ending them.
        points: A budget, in percent of the turns. Losing more than that also counts as a large margin.
    """
    lost = base_ended - tuned_ended
    if not lost > 0:
        return False
    pooled_rate = (base_ended + tuned_ended) / (2 * turns)
    is_significant = lost > 1.96 * math.sqrt(2 * turns * pooled_rate * (1 - pooled_rate))
    is_over_budget = points is not None and 100 * lost / turns > points
    return is_significant and (lost > _MAX_SHARE_OF_ENDINGS_LOST * base_ended or is_over_budget)


def slice_score(values: Sequence[float], weights: Sequence[float], unit: str) -> float:
    """Return sum(values) / sum(weights): per token for a loss or drift, and otherwise out of 100."""
    return (1 if unit in PER_TOKEN else 100) * float(np.sum(values)) / sum(weights)


def paired_summary(
    base: Sequence[float],
    tuned: Sequence[float],
    unit: str = "accuracy",
    tokens: Sequence[int] | None = None,
    documents: Sequence[Hashable] | None = None,
    max_drop: float | None = None,
) -> dict[str, float | str | None]:
    """Return the result of the `evaluate` metric module. For a loss, each value is an item's mean loss per token."""
    units = ["loss", "accuracy"]
    if unit not in units:
        raise ValueError(f"unit must be one of {units}, not {unit!r}.")
    if not len(base) or any(len(column) != len(base) for column in (tuned, tokens, documents) if column is not None):
        raise ValueError("predictions, references, tokens and documents need one entry per item, and cannot be empty.")
    if unit == "accuracy" and (tokens is not None or not all(0 <= value <= 1 for value in (*base, *tuned))):
        raise ValueError("Accuracy takes values from 0 to 1, and no tokens. For losses, pass unit='loss'.")
    weights = [1] * len(base) if tokens is None else list(tokens)
    before, after = (np.multiply(values, weights).tolist() for values in (base, tuned))
    paired = PairedDrop.of(before, after, weights, unit, None if documents is None else list(documents))
    low, high = paired.interval()
    scores = {"base": slice_score(before, weights, unit), "score": slice_score(after, weights, unit)}
    is_judged = max_drop is not None and can_fail(unit, scores["base"], max_drop)
    verdict = paired.verdict(max_drop or 0) if is_judged else None
    return {**scores, "drop": paired.drop, "low": low, "high": high, "n": paired.items, "verdict": verdict}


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
