"""The rule that moves the KL weight. `max_drift` and `keep_budget` differ only in what they measure."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

_LOWEST_FACTOR = 1 / 16
_HIGHEST_PRESSURE = 1e6  # Stands in for a drop that is not finite.
# Every source protects every slice somewhat, and a large weight on one source's few rows only adds noise.
_LOWEST_SHARE_OF_TOP_FACTOR = 0.5


@dataclass(frozen=True)
class KLController:
    """Raises the KL weight while the model forgets more than is allowed, and lowers it while there is room.

    A *pressure* is a measured drop over the allowed one. A *factor* multiplies `replay_kl_weight` for one source.

    Attributes:
        power: An update multiplies the factors by the highest pressure to this power.
        lowest_multiplier, highest_multiplier: The limits on that multiplier.
        floor, ceiling: The limits on a factor.
    """

    power: float
    lowest_multiplier: float
    highest_multiplier: float
    floor: float
    ceiling: float

    def update(self, factors: Mapping[str, float], pressures: Mapping[str, float]) -> dict[str, float]:
        """Return the next factor for each source, given the pressure on each slice.

        The slice under most pressure moves all the sources. A source that shares its name with a slice under less
        pressure gets a lower factor than the others.
        """
        unmatched = {
            name.casefold(): min(pressure, _HIGHEST_PRESSURE) if math.isfinite(pressure) else _HIGHEST_PRESSURE
            for name, pressure in pressures.items()
        }
        highest = max(unmatched.values())
        multiplier = min(max(highest**self.power, self.lowest_multiplier), self.highest_multiplier)
        top_factor = min(max(max(factors.values()) * multiplier, _LOWEST_FACTOR), self.ceiling)

        source_pressures = {source: unmatched.pop(source.casefold(), highest) for source in factors}
        shared_pressure = max(unmatched.values(), default=0)  # A slice with no source of its own relies on them all.
        updated = {}
        for source, pressure in source_pressures.items():
            share = max(pressure, shared_pressure) / highest if highest else 1
            updated[source] = max(top_factor * max(share, _LOWEST_SHARE_OF_TOP_FACTOR), self.floor)
        return updated
