"""The rule that steers the KL weight towards the least that keeps every slice within its budget."""

import math
from collections.abc import Mapping, Sequence

from replay_trainer.evaluate.validation import Prediction

# A drop goes roughly as 1 / √weight, so a power of 2 would correct it in one move. Less allows for lag and noise.
_POWER = 1.5
_LEAST_MOVE, _MOST_MOVE = 0.6, 2.0
_LEAST_LEVEL, _MOST_LEVEL = 1 / 16, 16.0
# Every source protects every slice somewhat. A large weight on one source's few rows only adds noise.
_LEAST_TILT = 0.5
# On scores, which jump where a loss creeps. On a loss it would chase a drop that no KL weight removes.
CAUTION = 1.5
CAUTIOUS_START = 3.0  # A short run does its damage before the first check, and has too few steps left to mend it.


def pressure(predicted: Prediction, budget: float) -> float:
    """Return the drop over the largest one that should still pass. Above 1, replay must weigh more."""
    drop = predicted.drop.drop
    if not math.isfinite(drop):
        return math.inf
    room = budget - (predicted.upper_bound - drop)
    return max(drop, 0) / max(room, budget / 4, 1e-6)


def steered(boosts: Sequence[float], pressures: Mapping[str, float], sources: Sequence[str]) -> list[float]:
    """The most pressed slice moves all sources. One whose own slice has more room stays lower than the others."""
    worst = min(max(pressures.values()), 1e6)
    level = max(boosts) * min(max(worst**_POWER, _LEAST_MOVE), _MOST_MOVE)
    level = min(max(level, _LEAST_LEVEL), _MOST_LEVEL)
    by_name = {name.casefold(): found for name, found in pressures.items()}
    own = [min(by_name.pop(source.casefold(), worst), worst) for source in sources]
    floor = min(max(by_name.values(), default=0), worst)  # A slice without a source of its own relies on them all.
    return [level * (max(max(found, floor) / worst, _LEAST_TILT) if worst else 1) for found in own]
