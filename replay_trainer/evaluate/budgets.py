"""Resolves `max_drop` into a budget for each slice and for each unit's mean."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from replay_trainer.config import Budgeted, budgets_by_name
from replay_trainer.report.text import UNITS

OVERALL = {f"overall_{unit}": unit for unit in UNITS}


@dataclass(frozen=True)
class Budget:
    """The largest accepted drop: in the slice's unit or, if `is_relative`, in percent of its base score."""

    amount: float
    is_relative: bool = False

    @classmethod
    def of(cls, given: float | str) -> "Budget":
        """Parse a number, or a percentage such as "10%"."""
        if isinstance(given, str):
            return cls(float(given.removesuffix("%")), is_relative=True)
        return cls(given)

    def on(self, base: float) -> float:
        """Return the budget in the slice's unit, given the base model's score."""
        return self.amount * abs(base) / 100 if self.is_relative else self.amount


@dataclass(frozen=True)
class Budgets:
    """The budgets of a suite: `slices` by slice name, and `overall` by unit for the mean over slices.

    `is_default` says that the user set none. The mean is then that of the standard suite's slices alone.
    """

    slices: dict[str, Budget] = field(default_factory=dict)
    overall: dict[str, Budget] = field(default_factory=dict)
    is_default: bool = False

    def __bool__(self) -> bool:
        return bool(self.slices or self.overall)


def assign_budgets(max_drop: Budgeted, units: Mapping[str, str], targets: Mapping[str, str]) -> Budgets:
    """Return the budgets that `max_drop` sets. A slice's own entry takes precedence over its unit's.

    Args:
        max_drop: The user's setting.
        units: The unit of each slice that may have a budget, by slice name.
        targets: The same for target slices, which may not have a budget.
    """
    given = budgets_by_name("max_drop", max_drop)
    if given is None:
        return Budgets()
    if not isinstance(given, dict):
        is_relative = isinstance(given, str)
        if len(set(units.values())) > 1 and not is_relative:
            raise ValueError(
                "max_drop is one number, but the slices have two units. Give 'loss=0.05,accuracy=2', or a share of "
                "each base score, such as '10%'."
            )
        given = {unit: given for unit in UNITS if not (unit == "drift" and is_relative)}
    _check_keys(given, units, targets)

    budgets = Budgets()
    for name, unit in units.items():
        value = given.get(name, given.get(unit))
        if value is not None:
            budgets.slices[name] = Budget.of(value)
    for name, unit in OVERALL.items():
        if name in given and name not in units:
            budgets.overall[unit] = Budget.of(given[name])
    if not budgets:
        raise ValueError(f"max_drop applies to no slice. The slices that can have a budget, and their units: {units}.")
    return budgets


def _check_keys(given: Mapping[str, float | str], units: Mapping[str, str], targets: Mapping[str, str]) -> None:
    """Raise if `max_drop` gives drift a percentage, or names something that cannot have a budget."""
    for key, value in given.items():
        unit = units.get(key, OVERALL.get(key, key))
        if isinstance(value, str) and unit == "drift":
            raise ValueError(
                f"max_drop gives {key!r} a share, but the base model's drift is 0. Give a KL, such as 0.1."
            )
    overall_names = [name for name, unit in OVERALL.items() if unit in units.values()]
    for key in given.keys() - units.keys() - UNITS.keys():
        if key in overall_names and key not in targets:
            continue
        if key in OVERALL:
            cause = f"needs a slice of the unit {OVERALL[key]!r}"
        elif key in targets:
            cause = "is a target, which never counts as forgetting"
        else:
            cause = "is not a slice or a unit"
        raise ValueError(f"max_drop names {key!r}, which {cause}. Choose from {[*units, *UNITS, *overall_names]}.")
