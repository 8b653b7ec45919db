"""Decoding and checking the value of a setting."""

import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import TYPE_CHECKING, TypeVar, cast

if TYPE_CHECKING:
    NumbersByName = Mapping[str, float] | str | float | None
    Budgeted = Mapping[str, float | str] | str | float | None
    Data = object
else:
    NumbersByName = Budgeted = dict | str | None  # The only such union that TrlParser can parse.
    Data = str | None  # From Python, also a dataset or a list.
Entry = TypeVar("Entry")


def check_number(name: str, value: object, *, minimum: float = 0, whole: bool = False) -> None:
    """Raise unless the setting `name` is a finite number of at least `minimum`, and with `whole` an integer."""
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (is_number and isinstance(value, Real) and math.isfinite(value) and float(value) >= minimum):
        kind = "whole number" if whole else "number"
        raise ValueError(f"{name} must be a {kind} of at least {minimum}, not {value!r}.")


def check_steps(name: str, every: float) -> None:
    """Raise unless `every` is a number of steps, or a fraction of the run."""
    check_number(name, every)
    if every > 1 and every % 1:
        raise ValueError(f"{name} must be a whole number or a fraction below 1: {every}.")


def numbers_by_name(name: str, value: NumbersByName) -> dict[str, float] | float | None:
    """Decode a number, a mapping, or either one as text: `0.05`, `loss=0.05,math=2` or JSON."""
    return _by_name(name, value, _checked_float)


def budgets_by_name(name: str, value: Budgeted) -> dict[str, float | str] | float | str | None:
    """Decode a budget as `numbers_by_name` does. A number may also be a percentage such as "10%", which stays text."""
    return _by_name(name, value, _budget)


def _budget(where: str, given: object) -> float | str:
    if not (isinstance(given, str) and given.strip().endswith("%")):
        return _checked_float(where, given)
    percentage: float | str = given.strip().removesuffix("%")
    with suppress(ValueError):  # `_checked_float` refuses text that is not a number.
        percentage = float(percentage)
    return f"{_checked_float(where, percentage):g}%"


def _checked_float(where: str, given: object) -> float:
    check_number(where, given)
    return float(cast(float, given))


def _by_name(name: str, value: object, decode: Callable[[str, object], Entry]) -> dict[str, Entry] | Entry | None:
    """Apply `decode` to the value, or to each entry of a mapping. Text is parsed first."""
    if isinstance(value, str):
        value = _parse_text(name, value)
    if isinstance(value, Mapping):
        if not value:
            raise ValueError(f"{name} is empty. Name at least one entry, or leave it out.")
        return {str(key): decode(f"{name}[{key!r}]", entry) for key, entry in value.items()}
    return None if value is None else decode(name, value)


def _parse_text(name: str, text: str) -> object:
    """Return the number, percentage or mapping that a setting's text holds."""

    def number(word: str) -> float | str:
        return word if word.strip().endswith("%") else float(word)

    try:
        if text.lstrip().startswith("{"):
            pairs = json.loads(text, object_pairs_hook=list)
        elif "=" in text:
            assignments = (assignment.rsplit("=", 1) for assignment in text.split(","))
            pairs = [(key.strip(), number(word)) for key, word in assignments]
        else:
            return number(text)
    except ValueError:
        raise ValueError(f"{name} should look like 'a=0.05,b=2' or '{{\"a\": 0.05}}', not {text!r}.") from None
    keys = [key for key, _ in pairs]
    for key in keys:
        if keys.count(key) > 1:
            raise ValueError(f"{name} names {key!r} twice. Give it once.")
    return dict(pairs)


def check_scope(scope: object) -> None:
    if scope not in (None, "task", "everywhere"):
        raise ValueError(f"scope must be 'task' or 'everywhere', not {scope!r}.")
