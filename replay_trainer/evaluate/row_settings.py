"""What a retention row, or else its slice, says of how it is scored."""

import string

from replay_trainer.data.columns import Row, is_blank
from replay_trainer.evaluate import checks
from replay_trainer.evaluate.item import ERROR_RATES
from replay_trainer.evaluate.slices import Slice

METRICS = ("loss", "accuracy", "greedy_match", *checks.BUILT_IN, *ERROR_RATES, "entity_f1", "drift")


def generation_limit(row: Row, settings: Slice, default: int) -> int:
    own = None if is_blank(row.get("max_new_tokens")) else row["max_new_tokens"]
    limit = str(own or settings.max_new_tokens or default).strip().removesuffix(".0")
    if not limit.isdecimal() or not int(limit):
        raise ValueError(f"'max_new_tokens' must be a whole number of at least 1, not {limit!r}.")
    return int(limit)


def chosen_metric(row: Row, settings: Slice, is_prompted: bool) -> object:
    """The row's, else the slice's, else what the columns imply. None leaves it to the model's inputs."""
    metric = row.get("metric") or settings.metric
    # Only the slice's settings may name an `evaluate` metric: loading one runs its code.
    if metric is settings.metric and not (isinstance(metric, str) and not metric.startswith(checks.EVALUATE_PREFIX)):
        by_column = {"choices": "accuracy", "schema": "json_schema", "pattern": "regex", "answer": "exact_match"}
        implied = next((name for column, name in by_column.items() if not is_blank(row.get(column))), "loss")
        return metric if metric is not None else implied if is_prompted else None
    name = str(metric).strip().lower().replace(" ", "_").replace("-", "_")
    if name not in METRICS:
        raise ValueError(f"there is no metric {metric!r}. Choose from {', '.join(METRICS)}.")
    return name


def choice_index(answer: object, choices: list[str]) -> int:
    """An index from 0, a choice's text, or a letter."""
    if isinstance(answer, int | float) and not isinstance(answer, bool):
        readings = {index for index in range(len(choices)) if index == answer}
    else:
        text = str(answer).strip()
        names = zip(range(len(choices)), choices, [*string.ascii_uppercase, *[""] * len(choices)], strict=False)
        readings = {index for index, choice, letter in names if text in (str(index), choice.strip(), letter or None)}
    if len(readings) > 1:
        raise ValueError(
            f"the answer {answer!r} could mean choices {sorted(readings)}. Give a letter, or a JSON number."
        )
    if not readings:
        raise ValueError(
            f"'answer' must be an index from 0 to {len(choices) - 1}, a letter or a choice, not {answer!r}."
        )
    return readings.pop()
