"""The drop between two models on the same items, its 95% interval, and the verdict."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

UNITS = {"loss": "nats/token", "accuracy": "points"}
_MOST_ITEMS = 1e9


def number(value: float, unit: str, signed: bool = False) -> str:
    return f"{value:{'+z' if signed else ''}.{3 if unit == 'loss' else 1}f}"


@dataclass(frozen=True)
class PairedDrop:
    """Summed differences and weights for each cluster of items that share a document."""

    differences: np.ndarray
    weights: np.ndarray
    unit: str
    items: int

    @classmethod
    def of(
        cls,
        base: Sequence[float],
        tuned: Sequence[float],
        weights: Sequence[float],
        unit: str,
        documents: Sequence[Hashable] | None = None,
    ) -> "PairedDrop":
        """A loss item's value is its summed loss, and its weight its tokens. Any other lies from 0 to 1."""
        change = np.asarray(tuned, dtype=float) - np.asarray(base, dtype=float)
        cluster_of: dict[Hashable, int] = {}
        keys = (index if name is None else str(name) for index, name in enumerate(documents or [None] * len(change)))
        clusters = [cluster_of.setdefault(key, len(cluster_of)) for key in keys]
        worse = change if unit == "loss" else -100 * change
        return cls(np.bincount(clusters, worse), np.bincount(clusters, weights), unit, len(change))

    @property
    def drop(self) -> float:
        return float(self.differences.sum() / self.weights.sum()) + 0.0  # Never -0.0.

    def interval(self, copies: float = 1) -> tuple[float, float]:
        """A t interval on the ratio of sums, with a jackknife variance over clusters.

        Right-or-wrong outcomes get two more clusters, one wholly lost and one wholly gained. That is Bonett and
        Price's adjustment for paired proportions, and it keeps a slice where nothing changed from looking certain.
        `copies` asks what a slice with so many times these items would give.
        """
        differences, weights, counts = self.differences, self.weights, np.full(len(self.weights), float(copies))
        if self.unit == "accuracy":
            typical = weights.mean()
            differences = np.append(differences, [100 * typical, -100 * typical])
            weights, counts = np.append(weights, [typical, typical]), np.append(counts, [1, 1])
        clusters, total = counts.sum(), counts @ weights
        if len(weights) < 2 or not math.isfinite(self.drop):
            return -math.inf, math.inf
        centre = counts @ differences / total
        leave_one_out = (differences - centre * weights) / (total - weights)
        margin = stdtrit(clusters - 1, 0.975) * math.sqrt((clusters - 1) / clusters * counts @ leave_one_out**2)
        bound = 100.0 if self.unit == "accuracy" else math.inf
        low, high = min(centre - margin, self.drop), max(centre + margin, self.drop)
        return float(max(low, -bound)), float(min(high, bound))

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


def slice_score(values: Sequence[float], weights: Sequence[float], unit: str) -> float:
    return (1 if unit == "loss" else 100) * float(np.sum(values)) / sum(weights)


def paired_summary(
    base: Sequence[float],
    tuned: Sequence[float],
    unit: str = "accuracy",
    tokens: Sequence[int] | None = None,
    documents: Sequence[Hashable] | None = None,
    max_drop: float | None = None,
) -> dict[str, float | str | None]:
    """What the `evaluate` metric module returns. Losses are each item's mean."""
    if unit not in UNITS:
        raise ValueError(f"unit must be one of {list(UNITS)}, not {unit!r}.")
    if not len(base) or any(len(column) != len(base) for column in (tuned, tokens, documents) if column is not None):
        raise ValueError("predictions, references, tokens and documents need one entry for each item, and an item.")
    if unit == "accuracy" and (tokens is not None or not all(0 <= value <= 1 for value in (*base, *tuned))):
        raise ValueError("Accuracy takes values from 0 to 1, and no tokens. For losses, pass unit='loss'.")
    weights = [1] * len(base) if tokens is None else list(tokens)
    before, after = (np.multiply(values, weights).tolist() for values in (base, tuned))
    paired = PairedDrop.of(before, after, weights, unit, None if documents is None else list(documents))
    low, high = paired.interval()
    scores = {"base": slice_score(before, weights, unit), "score": slice_score(after, weights, unit)}
    verdict = None if max_drop is None else paired.verdict(max_drop)
    return {**scores, "drop": paired.drop, "low": low, "high": high, "n": paired.items, "verdict": verdict}
