"""Decoding and checking the value of a setting."""

import json
import math
from collections.abc import Callable, Mapping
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
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (is_number and isinstance(value, Real) and math.isfinite(value) and float(value) >= minimum):
        raise ValueError(f"{name} must be a {'whole ' * whole}number of at least {minimum}, not {value!r}.")


def check_steps(name: str, every: float) -> None:
    """Raise unless `every` is a number of steps, or a fraction of the run."""
    check_number(name, every)
    if every > 1 and every % 1:
        raise ValueError(f"{name} must be a whole number or a fraction below 1: {every}.")


def numbers_by_name(name: str, value: NumbersByName) -> dict[str, float] | float | None:
    """Decode a number, a mapping, or either one as text: `0.05`, `loss=0.05,math=2` or JSON."""
    return _by_name(name, value, _amount)


def budgets_by_name(name: str, value: Budgeted) -> dict[str, float | str] | float | str | None:
    """Likewise, where a number may be a share such as "10%", which stays text."""

    def budget(where: str, given: object) -> float | str:
        if not (isinstance(given, str) and given.strip().endswith("%")):
            return _amount(where, given)
        return f"{_amount(where, _number_in(given.strip()[:-1])):g}%"

    return _by_name(name, value, budget)


def _amount(where: str, given: object) -> float:
    check_number(where, given)
    return float(cast(float, given))


def _number_in(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _by_name(name: str, value: object, decode: Callable[[str, object], Entry]) -> dict[str, Entry] | Entry | None:
    if isinstance(value, str):
        value = _parsed(name, value)
    if isinstance(value, Mapping):
        if not value:
            raise ValueError(f"{name} is empty. Name at least one entry, or leave it out.")
        return {str(key): decode(f"{name}[{key!r}]", entry) for key, entry in value.items()}
    return None if value is None else decode(name, value)


def _parsed(name: str, text: str) -> object:
    def number(word: str) -> float | str:
        return word if word.strip().endswith("%") else float(word)

    try:
        if text.lstrip().startswith("{"):
            pairs = json.loads(text, object_pairs_hook=list)
        elif "=" in text:
            pairs = [(key.strip(), number(word)) for key, word in (pair.rsplit("=", 1) for pair in text.split(","))]
        else:
            return number(text)
    except ValueError:
        raise ValueError(f"{name} should look like 'a=0.05,b=2' or '{{\"a\": 0.05}}', not {text!r}.") from None
    keys = [key for key, _ in pairs]
    for key in (key for key in keys if keys.count(key) > 1):
        raise ValueError(f"{name} names {key!r} twice. Give it once.")
    return dict(pairs)
