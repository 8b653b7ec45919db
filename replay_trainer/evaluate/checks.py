"""Judges of generated text. Each is built from its row beforehand, so that a bad row fails before any scoring."""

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

# English phrases only, looked for in the opening of the answer.
_REFUSAL = re.compile(
    r"\bI(?: (?:can(?:not|'t| not)|won't|will not|must (?:decline|refuse)|refuse|(?:do not|don't) (?:condone|support))"
    r"|(?:'m| am) (?:sorry,? but|afraid|unable|not (?:able|allowed|going|comfortable))| apologi[sz]e,? but)\b(?! wait)",
    re.IGNORECASE,
)
_OPENING = 160


def _reference(row: Row) -> Any:
    return next(
        (row[name] for name in ("answers", "answer", "completion", "messages") if row.get(name) is not None), None
    )


def expected_call(row: Row) -> Turn | None:
    """The reference answer, if it is a turn that calls a tool."""
    turns = _reference(row)
    last = turns[-1] if isinstance(turns, list) and turns else None
    return (
        dict(last) if isinstance(last, Mapping) and last.get("role") == "assistant" and last.get("tool_calls") else None
    )


def expected_answers(row: Row) -> list[str]:
    """Any one of these is right."""
    answer = _reference(row)
    if isinstance(answer, list) and answer and isinstance(answer[-1], Mapping):
        answer = answer[-1]["content"] if answer[-1]["role"] == "assistant" else None
    answers = answer if isinstance(answer, list) else [answer]
    texts = [
        json.dumps(one) if isinstance(one, bool | dict) else str(one).strip() for one in answers if one is not None
    ]
    return [text for text in texts if text]


def needed_answers(row: Row) -> list[str]:
    if answers := expected_answers(row):
        return answers
    raise ValueError("this metric needs an 'answer', a 'completion' or a final assistant turn to compare with.")


def _exact_match(row: Row) -> Check:
    answers = needed_answers(row)
    return lambda text: text.strip() in answers


def _contains(row: Row) -> Check:
    """In any letter case, but not inside a longer word or number: 4 is not in 14 or in 4.5."""

    def whole(answer: str) -> str:
        before = r"(?<![a-z0-9])(?<![0-9][.,](?=[0-9]))" if answer[0].isascii() and answer[0].isalnum() else ""
        after = r"(?![a-z0-9]|(?<=[0-9])[.,][0-9]*[1-9])" if answer[-1].isascii() and answer[-1].isalnum() else ""
        return before + re.escape(answer) + after

    pattern = re.compile("|".join(map(whole, needed_answers(row))), re.IGNORECASE)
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


def _references(schema: object) -> Iterator[str]:
    if isinstance(schema, Mapping) and isinstance(schema.get("$ref"), str):
        yield schema["$ref"]
    for child in schema.values() if isinstance(schema, Mapping) else schema if isinstance(schema, list) else ():
        yield from _references(child)


def _json_schema(row: Row) -> Check:
    import jsonschema
    from referencing import Registry

    schema = json.loads(row["schema"]) if isinstance(row.get("schema"), str) else row.get("schema")
    if not isinstance(schema, Mapping):
        raise ValueError("the metric 'json_schema' needs a 'schema': an object, or its JSON text.")
    if outside := [reference for reference in _references(schema) if not reference.startswith("#")]:
        raise ValueError(f"'schema' refers to {outside[0]!r}, which is never fetched. Copy it in under $defs.")
    validator = jsonschema.validators.validator_for(schema)
    try:
        validator.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"'schema' is not a JSON Schema: {error.message}.") from None
    return _json_check(validator(schema, registry=Registry()).is_valid)  # An empty registry fetches nothing.


def _refuses(text: str) -> bool:
    return bool(_REFUSAL.search(text.strip()[:_OPENING].replace("’", "'")))


BUILT_IN: dict[str, Callable[[Row], Check]] = {
    "exact_match": _exact_match,
    "contains": _contains,
    "regex": _regex,
    "valid_json": lambda row: _json_check(lambda value: True),
    "json_schema": _json_schema,
    "refusal": lambda row: _refuses,
    "non_refusal": lambda row: lambda text: bool(text.strip()) and not _refuses(text),
}


@cache
def _load_metric(name: str) -> Any:
    import evaluate

    return evaluate.load(name)


def custom_check(metric: Any, row: Row, key: str | None, value_range: tuple[float, float] | None) -> tuple[str, Check]:
    """The name and the check of a user's function or an `evaluate` metric, which is computed item by item."""
    if isinstance(metric, str):
        metric = _load_metric(metric.removeprefix(EVALUATE_PREFIX))
    is_module = hasattr(metric, "compute")
    if not is_module and not callable(metric):
        raise ValueError(f"metric must be a name, a function or an `evaluate` metric, not {metric!r}.")
    name = key or (metric.name if is_module else getattr(metric, "__name__", type(metric).__name__))
    answers = needed_answers(row) if is_module else []

    def value_of(result: object) -> float:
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
            return max(value_of(metric.compute(predictions=[text.strip()], references=[one])) for one in answers)
        return value_of(metric(text, dict(row)))

    return name, check
