"""The user's prompts that self-replay reads: those of the training rows, and `self_replay_prompts`."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from replay_trainer.data.columns import Row
from replay_trainer.data.layouts import standard_row
from replay_trainer.data.loading import load_unsplit_parts
from replay_trainer.data.media import has_media
from replay_trainer.data.rows import RowSet, can_be_read_twice, each_row, is_stream, locate_errors, select_rows, size_of
from replay_trainer.data.tokenizing import checked_turns
from replay_trainer.data.turns import Messages

_MAX_STREAMED_PROMPTS = 100_000
_SAMPLED_ROWS = 1000
_ROLE_BY_COLUMN = {"prompt": "user", "messages": "user", "completion": "assistant"}  # For columns of plain text.


class Exchange(NamedTuple):
    """The first user turn and the first assistant turn of a training row."""

    prompt: str
    answer: str


def load_prompts(data: object) -> list[str | Messages]:
    """Load `self_replay_prompts`: strings, or rows with a `prompt`, `messages` or `text`, minus any answer."""
    if isinstance(data, list | tuple) and data and all(isinstance(entry, str) for entry in data):
        data = data if all(map(os.path.exists, data)) else [{"prompt": text} for text in data]
    prompts = []
    for part in load_unsplit_parts(data, "self_replay_prompts"):
        for index, row in enumerate(
            islice(each_row(part.rows), _MAX_STREAMED_PROMPTS if is_stream(part.rows) else None)
        ):
            with locate_errors(part.where(index)):
                prompts.append(_prompt_of(standard_row(row)))
    return prompts


def _prompt_of(row: Row) -> str | Messages:
    columns = [name for name in ("prompt", "messages", "text") if isinstance(row, Mapping) and row.get(name)]
    if not columns:
        raise ValueError("the row needs a 'prompt', 'messages' or 'text' for the model to answer.")
    prompt = checked_turns(row[columns[0]], columns[0])
    prompt = prompt[:-1] if isinstance(prompt, list) and prompt[-1]["role"] == "assistant" else prompt
    if not prompt:
        raise ValueError("'messages' has only the assistant's turn, so there is nothing to answer.")
    is_one_question = isinstance(prompt, list) and [turn["role"] for turn in prompt] == ["user"]
    return prompt[0]["content"] if is_one_question else prompt


def first_exchanges(rows: Iterable[Row]) -> list[Exchange]:
    """Return the first prompt and answer of each row. Rows without a prompt are skipped."""
    exchanges = []
    for row in rows:
        if not isinstance(row, Mapping):
            continue
        turns: Messages = []
        for column, role in _ROLE_BY_COLUMN.items():
            content = row.get(column) or []
            turns += [{"role": role, "content": content}] if isinstance(content, str) else content
        prompt = _first_turn_text("user", turns)
        if prompt.strip():
            exchanges.append(Exchange(prompt, _first_turn_text("assistant", turns)))
    return exchanges


def _first_turn_text(role: str, turns: Messages) -> str:
    content = next((turn.get("content") for turn in turns if turn["role"] == role), "")
    return content if isinstance(content, str) else ""


def training_exchanges(rows: RowSet | None) -> list[Exchange]:
    """Return the first prompt and answer of up to 1,000 evenly spaced training rows.

    The list is empty unless the rows are text with prompts, and can be read twice.
    """
    if rows is None or isinstance(rows, Mapping) or not can_be_read_twice(rows):
        return []
    if size := size_of(rows):  # A file may be sorted by subject.
        rows = select_rows(rows, np.unique(np.linspace(0, size - 1, _SAMPLED_ROWS).astype(int)))
    exchanges_by_row = map(_exchanges_in, islice(each_row(rows), _SAMPLED_ROWS))
    first = next(exchanges_by_row, [])
    if not first:  # Leave the other rows unread, since images load slowly.
        return []
    return [*first, *chain.from_iterable(exchanges_by_row)]


def _exchanges_in(row: Row) -> list[Exchange]:
    if not isinstance(row, Mapping):
        return []
    with suppress(ValueError):  # Reporting bad training rows is left to the trainer.
        standard = standard_row(row)
        if not has_media(standard):
            return first_exchanges([standard])
    return []
