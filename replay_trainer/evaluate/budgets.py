"""`max_drop`, as a budget for each slice and for each unit's mean."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from replay_trainer.config import Budgeted, budgets_by_name
from replay_trainer.report.text import UNITS

OVERALL = {f"overall_{unit}": unit for unit in UNITS}


@dataclass(frozen=True)
class Budget:
    """`amount` is in the slice's unit or, if `is_relative`, in percent of its base score."""

    amount: float
    is_relative: bool = False

    @classmethod
    def of(cls, given: float | str) -> "Budget":
        return cls(float(given.removesuffix("%")), True) if isinstance(given, str) else cls(given)

    def on(self, base: float) -> float:
        return self.amount * abs(base) / 100 if self.is_relative else self.amount


@dataclass(frozen=True)
class Budgets:
    """`overall` is by unit."""

    slices: dict[str, Budget] = field(default_factory=dict)
    overall: dict[str, Budget] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.slices or self.overall)


def assign_budgets(max_drop: Budgeted, units: Mapping[str, str], targets: Mapping[str, str]) -> Budgets:
    """`units` are those of the slices that may have a budget, by name. `targets` may not."""
    given = budgets_by_name("max_drop", max_drop)
    if given is None:
        return Budgets()
    if not isinstance(given, dict):
        if len(set(units.values())) > 1 and not isinstance(given, str):
            raise ValueError(
                "max_drop is one number, but the slices have two units. Give 'loss=0.05,accuracy=2', or a share of "
                "each base score, such as '10%'."
            )
        given = {unit: given for unit in UNITS if not (unit == "drift" and isinstance(given, str))}
    for key in (key for key, value in given.items() if isinstance(value, str)):
        if units.get(key, OVERALL.get(key, key)) == "drift":
            raise ValueError(
                f"max_drop gives {key!r} a share, but the base model's drift is 0. Give a KL, such as 0.1."
            )
    for key in given.keys() - units.keys() - UNITS.keys():
        if key in targets or OVERALL.get(key) not in units.values():
            cause = "is a target, which never counts as forgetting" if key in targets else "is not a slice or a unit"
            cause = f"needs a slice of the unit {OVERALL[key]!r}" if key in OVERALL else cause
            choices = [*units, *UNITS, *(name for name, unit in OVERALL.items() if unit in units.values())]
            raise ValueError(f"max_drop names {key!r}, which {cause}. Choose from {choices}.")
    own = {name: given.get(name, given.get(unit)) for name, unit in units.items()}
    budgets = Budgets(
        {name: Budget.of(value) for name, value in own.items() if value is not None},
        {unit: Budget.of(given[name]) for name, unit in OVERALL.items() if name in given and name not in units},
    )
    if not budgets:
        raise ValueError(f"max_drop applies to no slice. The slices that can have a budget, and their units: {units}.")
    return budgets
