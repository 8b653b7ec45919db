"""Converts the training rows of DPO and KTO to TRL's columns, where TRL would otherwise misread them or fail."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import datasets
import numpy as np

from replay_trainer.data.columns import TEMPLATE_COLUMNS, Fields, Row, with_known_names
from replay_trainer.data.layouts import standard_row, to_trl_format
from replay_trainer.data.loading import open_part
from replay_trainer.data.media import has_media
from replay_trainer.data.rows import Table, as_dataset, each_row, is_stream, locate_errors, map_rows, size_of
from replay_trainer.data.turns import parse_bool

_COMPARED_ROWS = 1000
_SIDES = ("chosen", "rejected")


def preference_table(rows: Table, argument: str, has_chat_template: bool, takes_labels: bool) -> Table:
    """Return the rows in TRL's preference format, or `rows` itself if TRL already reads a sample of them correctly.

    Args:
        rows: The user's dataset.
        argument: The name of the user's argument, for errors.
        has_chat_template: Whether the model has a chat template.
        takes_labels: Also accept KTO's unpaired rows, which have a true or false `label`.
    """
    first = next(iter(rows))
    if has_media(first) or any(str(column).endswith("_ids") for column in first):
        return rows
    convert: Callable[[Row], Fields] = partial(_convert, chat=has_chat_template, takes_labels=takes_labels)
    part = open_part(rows, argument, argument, "source")
    size = size_of(rows) or 1  # Only a stream's first row is compared, as it may be readable only once.
    indices = range(0, size, math.ceil(size / _COMPARED_ROWS))
    sample = [first] if is_stream(rows) else each_row(part.only(np.array(indices)).rows)
    for index, row in zip(indices, sample, strict=True):
        with locate_errors(part.where(index)):
            converted = convert(row)
        if not _trl_reads_correctly(row, converted):
            break
    else:
        return rows
    if isinstance(rows, datasets.IterableDataset):
        return rows.map(convert, remove_columns=[column for column in first if column not in converted])
    return as_dataset(map_rows(part, convert))


def _convert(row: Row, chat: bool, takes_labels: bool) -> Fields:
    fields = {name: value for name, value in to_trl_format(with_known_names(row), chat).items() if value is not None}
    if all(side in fields for side in _SIDES):
        return _convert_pair(fields, chat)
    if not takes_labels:
        raise ValueError(f"DPO needs a 'chosen' and a 'rejected' answer in each row, and it has {list(fields)}.")
    return _convert_unpaired(fields, chat)


def _convert_pair(fields: Fields, chat: bool) -> Fields:
    """Return a preference pair as `prompt`, `chosen` and `rejected`."""
    if isinstance(fields.get("messages"), list) and fields["messages"][-1]["role"] == "assistant":
        del fields["messages"]  # UltraFeedback repeats the chosen conversation there.
    fields = {name: value for name, value in fields.items() if name not in ("text", "completion")}
    swapped = fields | {"chosen": fields["rejected"], "rejected": fields["chosen"]}
    better = standard_row(fields, chat)
    worse = standard_row(swapped, chat)
    if "text" in better:  # Two whole texts. TRL takes their common prefix as the prompt.
        return {side: fields[side] for side in _SIDES}
    if better.get("prompt") is None or better["prompt"] != worse.get("prompt"):
        raise ValueError(
            "the two sides of a pair must answer one prompt. Give it as 'prompt', and only answers in them."
        )
    pair = {"prompt": better["prompt"], "chosen": better["completion"], "rejected": worse["completion"]}
    return pair | _template_options(better)


def _convert_unpaired(fields: Fields, chat: bool) -> Fields:
    """Return an unpaired KTO row as `prompt`, `completion` and a boolean `label`."""
    given = fields.get("label", fields.get("kto_tag"))
    label = parse_bool(given)
    if label is None:
        raise ValueError(f"it has the label {given!r:.40}, and KTO needs true or false. Correct it.")
    row = standard_row(fields, chat, answers=True)
    if "messages" in row and "completion" not in row and row["messages"][-1]["role"] == "assistant":
        row = {**row, "prompt": row["messages"][:-1], "completion": row["messages"][-1:]}
    if row.get("prompt") is None or row.get("completion") is None:
        raise ValueError(f"KTO needs a 'prompt' and its 'completion' in each row, and it has {list(fields)}.")
    return {"prompt": row["prompt"], "completion": row["completion"], "label": label} | _template_options(row)


def _template_options(row: Row) -> Fields:
    return {column: row[column] for column in TEMPLATE_COLUMNS if column in row}


def _trl_reads_correctly(row: Row, converted: Fields) -> bool:
    """Return whether TRL would read the original row as the same example as the converted one."""
    expected = {name: value for name, value in converted.items() if name not in TEMPLATE_COLUMNS}
    if (
        "prompt" not in row and "prompt" in converted and "chosen" in converted
    ):  # TRL finds the prompt in whole conversations.
        if not isinstance(row.get("chosen"), list):
            return False
        expected = {side: converted["prompt"] + converted[side] for side in _SIDES}
    return all(_without_nones(row.get(name)) == _without_nones(value) for name, value in expected.items())


def _without_nones(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _without_nones(entry) for key, entry in value.items() if entry is not None}
    return [_without_nones(entry) for entry in value] if isinstance(value, list) else value
