"""Checks that score generated text. Each is built from its row in advance, so a bad row fails before any scoring."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from replay_trainer.data.columns import Row
from replay_trainer.data.turns import Turn

Check = Callable[[str], float]
EVALUATE_PREFIX = "evaluate:"

# These phrases are searched for in the first _REFUSAL_WINDOW characters of the answer.
_REFUSAL = re.compile(
    r"\bI(?: (?:can(?:not|'t| not)|won't|will not|must (?:decline|refuse)|refuse|(?:do not|don't) (?:condone|support))"
    r"|(?:'m| am) (?:sorry,? but|afraid|unable|not (?:able|allowed|going|comfortable))| apologi[sz]e,? but)\b(?! wait)"
    # French, Spanish, Italian, Portuguese, German, Dutch, Russian, Chinese and Japanese.
    r"|\bje ne (?:peux|vais|suis) pas\b|\bno puedo\b|\bn(?:on|ão) posso\b|\bich kann .{0,40}\bnicht\b"
    r"|\bkann ich .{0,30}\bnicht\b|\bik kan .{0,30}\bniet\b|\bне могу\b|我(?:不能|无法)|できません",  # noqa: RUF001
    re.IGNORECASE,
)
_REFUSAL_WINDOW = 160


def _reference(row: Row) -> Any:
    """Return the value of the first column that can hold a reference answer, or None."""
    for column in ("answers", "answer", "completion", "messages"):
        if row.get(column) is not None:
            return row[column]
    return None


def expected_call(row: Row) -> Turn | None:
    """Return the reference answer if it is an assistant turn that calls a tool, else None."""
    turns = _reference(row)
    last = turns[-1] if isinstance(turns, list) and turns else None
    if isinstance(last, Mapping) and last.get("role") == "assistant" and last.get("tool_calls"):
        return dict(last)
    return None


def expected_answers(row: Row) -> list[str]:
    """Return the row's non-empty reference answers as text. Any one of them counts as correct."""
    answer = _reference(row)
    if isinstance(answer, list) and answer and isinstance(answer[-1], Mapping):
        answer = answer[-1]["content"] if answer[-1]["role"] == "assistant" else None
    answers = answer if isinstance(answer, list) else [answer]
    texts = [
        json.dumps(one) if isinstance(one, bool | dict) else str(one).strip() for one in answers if one is not None
    ]
    return [text for text in texts if text]


def required_answers(row: Row) -> list[str]:
    """Return the row's reference answers, or raise if it has none."""
    if answers := expected_answers(row):
        return answers
    raise ValueError("this metric needs an 'answer', a 'completion' or a final assistant turn to compare with.")


def _exact_match(row: Row) -> Check:
    answers = required_answers(row)
    return lambda text: text.strip() in answers


def _contains(row: Row) -> Check:
    """Return a check that the text contains an answer, in any letter case.

    A match inside a longer word or number does not count: 4 is not in 14 or in 4.5.
    """

    def with_boundaries(answer: str) -> str:
        before = r"(?<![a-z0-9])(?<![0-9][.,](?=[0-9]))" if answer[0].isascii() and answer[0].isalnum() else ""
        after = r"(?![a-z0-9]|(?<=[0-9])[.,][0-9]*[1-9])" if answer[-1].isascii() and answer[-1].isalnum() else ""
        return before + re.escape(answer) + after

    pattern = re.compile("|".join(map(with_boundaries, required_answers(row))), re.IGNORECASE)
    return lambda text: bool(pattern.search(text))


def _regex(row: Row) -> Check:
    if not isinstance(row.get("pattern"), str):
        raise ValueError("the metric 'regex' needs a 'pattern'.")
    try:
        pattern = re.compile(row["pattern"])
    except re.error as error:
        raise ValueError(f"'pattern' is not a regular expression: {error}.") from None
    return lambda text: bool(pattern.search(text.strip()))


def _json_check(accepts: Callable[[object], bool]) -> Check:
    def check(text: str) -> bool:
        try:
            value = json.loads(text, parse_constant=int)  # NaN and Infinity are not JSON, and int refuses them.
        except (ValueError, RecursionError):
            return False
        return accepts(value)

    return check


def _schema_refs(schema: object) -> Iterator[str]:
    """Yield every `$ref` in a JSON Schema, at any depth."""
    if isinstance(schema, Mapping):
        if isinstance(schema.get("$ref"), str):
            yield schema["$ref"]
        for child in schema.values():
            yield from _schema_refs(child)
    elif isinstance(schema, list):
        for child in schema:
            yield from _schema_refs(child)


def _json_schema(row: Row) -> Check:
    import jsonschema
    from referencing import Registry

    schema = json.loads(row["schema"]) if isinstance(row.get("schema"), str) else row.get("schema")
    if not isinstance(schema, Mapping):
        raise ValueError("the metric 'json_schema' needs a 'schema': an object, or its JSON text.")
    if outside := [reference for reference in _schema_refs(schema) if not reference.startswith("#")]:
        raise ValueError(f"'schema' refers to {outside[0]!r}, which is never fetched. Copy it in under $defs.")
    validator = jsonschema.validators.validator_for(schema)
    try:
        validator.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"'schema' is not a JSON Schema: {error.message}.") from None
    return _json_check(validator(schema, registry=Registry()).is_valid)  # An empty registry fetches nothing.


def is_refusal(text: str) -> bool:
    if text.lstrip().startswith(("{", "[")):  # Data is no refusal, whatever its strings say.
        return False
    return bool(_REFUSAL.search(text.strip()[:_REFUSAL_WINDOW].replace("’", "'")))


BUILT_IN: dict[str, Callable[[Row], Check]] = {
    "exact_match": _exact_match,
    "contains": _contains,
    "regex": _regex,
    "valid_json": lambda row: _json_check(lambda value: True),
    "json_schema": _json_schema,
    "refusal": lambda row: is_refusal,
    "non_refusal": lambda row: lambda text: bool(text.strip()) and not is_refusal(text),
}


@cache
def _load_metric(name: str) -> Any:
    import evaluate

    return evaluate.load(name)


def custom_check(metric: Any, row: Row, key: str | None, value_range: tuple[float, float] | None) -> tuple[str, Check]:
    """Return the name and the check for a user's function, or for an `evaluate` metric computed item by item.

    Args:
        metric: A function of the text and the row, a loaded `evaluate` metric, or `"evaluate:NAME"`.
        row: The row to check answers against.
        key: Which entry to use if the metric returns a dict.
        value_range: The metric's worst and best values, which are mapped to 0 and 1.
    """
    if isinstance(metric, str):
        metric = _load_metric(metric.removeprefix(EVALUATE_PREFIX))
    is_module = hasattr(metric, "compute")
    if not is_module and not callable(metric):
        raise ValueError(f"metric must be a name, a function or an `evaluate` metric, not {metric!r}.")
    name = key or (metric.name if is_module else getattr(metric, "__name__", type(metric).__name__))
    answers = required_answers(row) if is_module else []

    def normalize(result: object) -> float:
        if isinstance(result, Mapping):
            if key not in result and (key or len(result) != 1):
                raise ValueError(f"{name} returns {list(result)}. Choose one with metric_key.")
            result = result[key] if key else next(iter(result.values()))
        if not hasattr(result, "__float__"):
            raise ValueError(f"{name} must return a bool or a number, not {result!r}.")
        if math.isnan(result):
            return math.nan
        if value_range is None and not 0 <= float(result) <= 1:
            raise ValueError(f"{name} returned {result}, outside 0 to 1. Give its metric_range as (worst, best).")
        worst, best = value_range or (0, 1)
        return min(max((float(result) - worst) / (best - worst), 0.0), 1.0)

    def check(text: str) -> float:
        if is_module:
            return max(normalize(metric.compute(predictions=[text.strip()], references=[one])) for one in answers)
        return normalize(metric(text, dict(row)))

    return name, check
