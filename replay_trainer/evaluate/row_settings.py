"""Reads how a retention row is scored: from its own columns, or else from its slice's settings."""

import string

from replay_trainer.data.columns import Row, is_blank
from replay_trainer.evaluate import checks
from replay_trainer.evaluate.item import ERROR_RATES
from replay_trainer.evaluate.slices import Slice

METRICS = ("loss", "accuracy", "greedy_match", *checks.BUILT_IN, "tool_call", *ERROR_RATES, "entity_f1", "drift")


def generation_limit(row: Row, settings: Slice, default: int) -> int:
    """Return `max_new_tokens` from the row, else from the slice, else `default`."""
    from_row = None if is_blank(row.get("max_new_tokens")) else row["max_new_tokens"]
    given = (settings.max_new_tokens or default) if from_row is None else from_row
    limit = str(given).strip().removesuffix(".0")
    if not limit.isdecimal() or not int(limit):
        raise ValueError(f"'max_new_tokens' must be a whole number of at least 1, not {limit!r}.")
    return int(limit)


def chosen_metric(row: Row, settings: Slice, is_prompted: bool) -> object:
    """Return the row's metric, else the slice's, else the one that the row's columns imply.

    Columns imply a metric only if `is_prompted`, that is, for a prompt to a model that generates. Otherwise this
    returns None, and the caller chooses from the model's inputs.
    """
    metric = row.get("metric") or settings.metric
    # Only the slice's settings may name an `evaluate` metric, because loading one runs its code.
    if metric is settings.metric:
        if metric is None:
            return _implied_metric(row) if is_prompted else None
        if not isinstance(metric, str) or metric.startswith(checks.EVALUATE_PREFIX):
            return metric
    name = str(metric).strip().lower().replace(" ", "_").replace("-", "_")
    if name not in METRICS:
        raise ValueError(f"there is no metric {metric!r}. Choose from {', '.join(METRICS)}.")
    return name


def _implied_metric(row: Row) -> str:
    by_column = {"choices": "accuracy", "schema": "json_schema", "pattern": "regex", "answer": "exact_match"}
    return next((metric for column, metric in by_column.items() if not is_blank(row.get(column))), "loss")


def choice_index(answer: object, choices: list[str]) -> int:
    """Return the index of the choice that `answer` names: by an index from 0, by its text, or by a letter."""
    if isinstance(answer, int | float) and not isinstance(answer, bool):
        matches = {index for index in range(len(choices)) if index == answer}
    else:
        text = str(answer).strip()
        letters = dict(enumerate(string.ascii_uppercase))
        matches = {
            index for index, choice in enumerate(choices) if text in (str(index), choice.strip(), letters.get(index))
        }
    if len(matches) > 1:
        raise ValueError(
            f"the answer {answer!r} could mean choices {sorted(matches)}. Give a letter, or a JSON number."
        )
    if not matches:
        raise ValueError(
            f"'answer' must be an index from 0 to {len(choices) - 1}, a letter or a choice, not {answer!r}."
        )
    return matches.pop()
