"""The rule that steers each replay source's KL weight towards the least that keeps every slice within its budget."""

import math
from collections.abc import Mapping, Sequence

from replay_trainer.evaluate.statistics import PairedDrop

# A drop goes roughly as 1 / √weight, so a power of 2 would correct it in one move. Less allows for lag and noise.
_POWER = 1.5
_LEAST_MOVE, _MOST_MOVE = 0.5, 2.5
_LEAST_BOOST, _MOST_BOOST = 1 / 32, 32.0


def expected_top(found: PairedDrop, reported: int) -> float:
    """The top of the report's interval, were its `reported` documents like the steering items."""
    return found.interval(reported / len(found.weights))[1]


def pressure(found: PairedDrop, reported: int, budget: float) -> float:
    """The drop over the largest that should still pass: above 1, replay must weigh more."""
    if not math.isfinite(found.drop):
        return math.inf
    doubt = (found.interval()[1] - found.drop) / 2  # About one standard error of the steering items' own drop.
    room = budget - (expected_top(found, reported) - found.drop) - doubt
    return max(found.drop, 0) / max(room, budget / 4, 1e-6)


def steered(boosts: Sequence[float], pressures: Mapping[str, float], sources: Sequence[str]) -> list[float]:
    """A source answers to the slice of its name, and to every slice that no source is named for."""
    names = {source.casefold() for source in sources}
    unmatched = [found for name, found in pressures.items() if name.casefold() not in names]
    moved = []
    for source, boost in zip(sources, boosts, strict=True):
        own = unmatched + [found for name, found in pressures.items() if name.casefold() == source.casefold()]
        move = min(max(max(own, default=1) ** _POWER, _LEAST_MOVE), _MOST_MOVE)
        moved.append(min(max(boost * move, _LEAST_BOOST), _MOST_BOOST))
    return moved
