"""The drop between two models on the same items, its 95% interval, and the verdict."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

PER_TOKEN = ("loss", "drift")
_MOST_ITEMS = 1e9
# A model that only grew wordier also ends fewer turns where a reference or a token limit does.
_MOST_ENDINGS_LOST = 1 / 3


class Estimate(NamedTuple):
    """An estimate, each cluster's part of its standard error, and their degrees of freedom."""

    centre: float
    errors: dict[Hashable, float]
    freedom: float


class Drop(ABC):
    """Positive when the model got worse. `items` counts the distinct ones."""

    unit: str
    items: int
    drop: float

    @property
    @abstractmethod
    def clusters(self) -> int: ...

    @abstractmethod
    def spread(self, copies: float) -> Estimate | None:
        """None if there are too few clusters to tell."""

    def interval(self, copies: float = 1) -> tuple[float, float]:
        """A 95% t interval. `copies` asks what so many times these items would give."""
        if not math.isfinite(self.drop) or (spread := self.spread(copies)) is None:
            return -math.inf, math.inf
        margin = stdtrit(spread.freedom, 0.975) * math.hypot(*spread.errors.values())
        bound = 100.0 if self.unit == "accuracy" else math.inf
        low, high = min(spread.centre - margin, self.drop), max(spread.centre + margin, self.drop)
        return float(max(low, 0.0 if self.unit == "drift" else -bound)), float(min(high, bound))

    def verdict(self, budget: float) -> str:
        # 100 * 3 / 300 should meet a budget of 1, whatever the rounding.
        if not self.drop <= budget + 1e-9:
            return "fail"
        return "pass" if self.interval()[1] <= budget else "inconclusive"

    def items_to_decide(self, budget: float) -> int | None:
        """About how many items would pass, were the drop and its spread to stay as they are."""
        low, high = 1.0, _MOST_ITEMS / self.items
        if self.interval(high)[1] > budget:
            return None
        while high / low > 1.005:
            middle = math.sqrt(low * high)
            low, high = (low, middle) if self.interval(middle)[1] <= budget else (middle, high)
        items = math.ceil(high * self.items)
        step = 10 ** max(len(str(items)) - 2, 0)
        return math.ceil(items / step) * step


def clustered(
    keys: Sequence[Hashable], documents: Sequence[Hashable], outcomes: Sequence[Hashable]
) -> tuple[list[int], list[int], list[Hashable]]:
    """The items that count, the cluster of each, and the clusters' names."""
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
    """Summed differences and weights for each cluster of items that share a document. `names` are the clusters'."""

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
        """A loss item's value is its summed loss, and its weight its tokens. Any other lies from 0 to 1.

        Items with one key ask the same of the model. They share a cluster, and count once if they score alike.
        """
        change = np.asarray(tuned, dtype=float) - np.asarray(base, dtype=float)
        worse = change if unit in PER_TOKEN else -100 * change
        documents, keys = documents or [None] * len(change), keys or range(len(change))
        # Two batches may round one loss differently.
        outcomes = [None] * len(change) if unit in PER_TOKEN else list(zip(base, tuned, strict=True))
        counted, clusters, names = clustered(keys, documents, outcomes)
        sums = (np.bincount(clusters, np.asarray(values)[counted]) for values in (worse, weights))
        drop = float(worse.sum() / np.sum(weights)) + 0.0  # Never -0.0.
        return cls(next(sums), next(sums), names, unit, len(counted), drop)

    @property
    def clusters(self) -> int:
        return len(self.names)

    def spread(self, copies: float) -> Estimate | None:
        """The ratio of sums, with a jackknife variance over clusters.

        Right-or-wrong outcomes get two more clusters, one wholly lost and one wholly gained. That is Bonett and
        Price's adjustment for paired proportions, and it keeps a slice where nothing changed from looking certain.
        """
        differences, weights, names = self.differences, self.weights, self.names
        counts = np.full(len(weights), float(copies))
        if self.unit == "accuracy":
            typical, items = weights.mean(), frozenset(names)
            differences = np.append(differences, [100 * typical, -100 * typical])
            weights, counts = np.append(weights, [typical, typical]), np.append(counts, [1, 1])
            names = [*names, ("lost", items), ("gained", items)]
        if len(weights) < 2:
            return None
        clusters, total = counts.sum(), counts @ weights
        centre = counts @ differences / total
        errors = (differences - centre * weights) / (total - weights) * np.sqrt((clusters - 1) / clusters * counts)
        return Estimate(centre, dict(zip(names, errors.tolist(), strict=True)), clusters - 1)


class MeanDrop(Drop):
    """The signed mean of several slices' drops. An item or a document that two of them share is one cluster."""

    def __init__(self, slices: Sequence[Drop]) -> None:
        self.slices, self.unit = slices, slices[0].unit
        self.items, self.drop = sum(found.items for found in slices), fmean(found.drop for found in slices)

    @property
    def clusters(self) -> int:
        return sum(found.clusters for found in self.slices)

    def spread(self, copies: float) -> Estimate | None:
        spreads = [spread for found in self.slices if (spread := found.spread(copies))]
        if len(spreads) < len(self.slices):
            return None
        errors: dict[Hashable, float] = defaultdict(float)
        for name, error in (pair for spread in spreads for pair in spread.errors.items()):
            errors[name] += error / len(spreads)
        # Welch and Satterthwaite's degrees of freedom, less the share of the clusters that are repeats.
        variances, freedoms = np.array([(math.hypot(*one.errors.values()) ** 2, one.freedom) for one in spreads]).T
        freedom = variances.sum() ** 2 / (variances**2 / freedoms).sum() if (variances**2).any() else freedoms.sum()
        freedom *= len(errors) / sum(len(spread.errors) for spread in spreads)
        return Estimate(fmean(spread.centre for spread in spreads), errors, max(freedom, freedoms.min()))


def can_fail(unit: str, base: float, budget: float) -> bool:
    """A score in points cannot drop by more than it is. A loss or an error rate has no such limit."""
    return unit != "accuracy" or base > budget + 1e-9


def runs_on(turns: int, base_ended: float, tuned_ended: float, points: float | None) -> bool:
    """Whether the tuned model has stopped ending its turns: beyond chance, and on a large share or over `points`."""
    lost = base_ended - tuned_ended
    if not lost > 0:
        return False
    share = (base_ended + tuned_ended) / (2 * turns)
    is_clear = lost > 1.96 * math.sqrt(2 * turns * share * (1 - share))
    return is_clear and (lost > _MOST_ENDINGS_LOST * base_ended or (points is not None and 100 * lost / turns > points))


def slice_score(values: Sequence[float], weights: Sequence[float], unit: str) -> float:
    return (1 if unit in PER_TOKEN else 100) * float(np.sum(values)) / sum(weights)


def paired_summary(
    base: Sequence[float],
    tuned: Sequence[float],
    unit: str = "accuracy",
    tokens: Sequence[int] | None = None,
    documents: Sequence[Hashable] | None = None,
    max_drop: float | None = None,
) -> dict[str, float | str | None]:
    """What the `evaluate` metric module returns. Losses are each item's mean."""
    if unit not in (units := ["loss", "accuracy"]):
        raise ValueError(f"unit must be one of {units}, not {unit!r}.")
    if not len(base) or any(len(column) != len(base) for column in (tuned, tokens, documents) if column is not None):
        raise ValueError("predictions, references, tokens and documents need one entry for each item, and an item.")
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
