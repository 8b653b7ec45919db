"""Finds the format of the training answers, so that the health checks can see it spread to other prompts."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice

from replay_trainer.data.columns import Row
from replay_trainer.data.layouts import standard_row
from replay_trainer.data.model_kinds import IGNORED
from replay_trainer.evaluate.checks import expected_answers
from replay_trainer.evaluate.suite import Suite
from replay_trainer.evaluate.traits import format_of
from replay_trainer.files import digest
from replay_trainer.inference.thoughts import without_thought

_SAMPLED_ROWS = 512


def training_format(suite: Suite, tables: Iterable[Iterable[Row]]) -> frozenset[str]:
    """Return the format of the answers in the first rows of each table or, if they have none, in the targets."""
    if not any(encoded.generates for encoded in suite.slices.values()):
        return frozenset()
    answers = _distinct_answers((row for rows in tables for row in islice(rows, _SAMPLED_ROWS)), suite)
    if not answers:
        targets = (encoded for encoded in suite.slices.values() if encoded.is_target)
        answers = _distinct_answers((row for encoded in targets for row in encoded.rows[:_SAMPLED_ROWS]), suite)
    return format_of(answers)


def _distinct_answers(rows: Iterable[Row], suite: Suite) -> list[str]:
    """Return the answer of each distinct row, without its thought. A repeated row would look like a class label."""
    answers = {digest(dict(row)): _answer(row, suite) for row in rows if isinstance(row, Mapping)}
    return [without_thought(answer) for answer in answers.values() if answer]


def _answer(row: Row, suite: Suite) -> str | None:
    """Return a row's answer. A document, or a row in a layout that only its trainer reads, has none."""
    is_tokenized = row.get("input_ids") is not None and row.get("labels") is not None
    if is_tokenized and hasattr(suite.encoder.processing_class, "decode"):
        labels = list(map(int, row["labels"])) if hasattr(row["labels"], "__len__") else []
        if IGNORED in labels[1:2]:
            return str(
                suite.encoder.tokenizer.decode([one for one in labels if one != IGNORED], skip_special_tokens=True)
            )
    with suppress(ValueError, KeyError, TypeError):
        return next(iter(expected_answers(standard_row(row))), None)
    return None
