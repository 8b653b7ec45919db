"""The new rows of DPO and KTO, rewritten in TRL's columns where TRL would misread them or fail."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import datasets
import numpy as np

from replay_trainer.data.columns import TEMPLATE_COLUMNS, Fields, Row, with_known_names
from replay_trainer.data.layouts import respelled, standard_row
from replay_trainer.data.loading import open_part
from replay_trainer.data.media import has_media
from replay_trainer.data.rows import Table, as_dataset, each_row, is_stream, naming, rewritten, size_of
from replay_trainer.data.turns import truth

_COMPARED_ROWS = 1000
_SIDES = ("chosen", "rejected")


def preference_table(rows: Table, argument: str, has_chat_template: bool, takes_labels: bool) -> Table:
    """Return `rows` itself if TRL reads them as they are meant. `takes_labels` is for KTO's unpaired rows."""
    first = next(iter(rows))
    if has_media(first) or any(str(column).endswith("_ids") for column in first):
        return rows
    read: Callable[[Row], Fields] = partial(_read, chat=has_chat_template, takes_labels=takes_labels)
    part = open_part(rows, argument, argument, "source")
    size = 1 if is_stream(rows) else size_of(rows) or 1  # A stream may be readable only once.
    indices = range(0, size, math.ceil(size / _COMPARED_ROWS))
    sample = [first] if is_stream(rows) else each_row(part.only(np.array(indices)).rows)
    for index, row in zip(indices, sample, strict=True):
        with naming(part.where(index)):
            meant = read(row)
        if not _is_read_as_meant(row, meant):
            break
    else:
        return rows
    if isinstance(rows, datasets.IterableDataset):
        return rows.map(read, remove_columns=[column for column in first if column not in meant])
    return as_dataset(rewritten(part, read))


def _read(row: Row, chat: bool, takes_labels: bool) -> Fields:
    fields = {name: value for name, value in respelled(with_known_names(row), chat).items() if value is not None}
    if all(side in fields for side in _SIDES):
        return _pair(fields, chat)
    if not takes_labels:
        raise ValueError(f"DPO needs a 'chosen' and a 'rejected' answer in each row, and it has {list(fields)}.")
    return _labelled(fields, chat)


def _pair(fields: Fields, chat: bool) -> Fields:
    if isinstance(fields.get("messages"), list) and fields["messages"][-1]["role"] == "assistant":
        del fields["messages"]  # UltraFeedback repeats the chosen conversation there.
    fields = {name: value for name, value in fields.items() if name not in ("text", "completion")}
    swapped = fields | {"chosen": fields["rejected"], "rejected": fields["chosen"]}
    better, worse = standard_row(fields, chat), standard_row(swapped, chat)
    if "text" in better:  # Two whole texts, whose prompt is what they share.
        return {side: fields[side] for side in _SIDES}
    if better.get("prompt") is None or better["prompt"] != worse.get("prompt"):
        raise ValueError(
            "the two sides of a pair must answer one prompt. Give it as 'prompt', and only answers in them."
        )
    pair = {"prompt": better["prompt"], "chosen": better["completion"], "rejected": worse["completion"]}
    return pair | _template_options(better)


def _labelled(fields: Fields, chat: bool) -> Fields:
    given = fields.get("label", fields.get("kto_tag"))
    if (label := truth(given)) is None:
        raise ValueError(f"it has the label {given!r:.40}, and KTO needs true or false. Correct it.")
    row = standard_row(fields, chat, answers=True)
    if "messages" in row and "completion" not in row and row["messages"][-1]["role"] == "assistant":
        row = {**row, "prompt": row["messages"][:-1], "completion": row["messages"][-1:]}
    if row.get("prompt") is None or row.get("completion") is None:
        raise ValueError(f"KTO needs a 'prompt' and its 'completion' in each row, and it has {list(fields)}.")
    return {"prompt": row["prompt"], "completion": row["completion"], "label": label} | _template_options(row)


def _template_options(row: Row) -> Fields:
    return {column: row[column] for column in TEMPLATE_COLUMNS if column in row}


def _is_read_as_meant(row: Row, meant: Fields) -> bool:
    expected = {name: value for name, value in meant.items() if name not in TEMPLATE_COLUMNS}
    if "prompt" not in row and "prompt" in meant and "chosen" in meant:  # TRL finds the prompt in whole conversations.
        if not isinstance(row.get("chosen"), list):
            return False
        expected = {side: meant["prompt"] + meant[side] for side in _SIDES}
    return all(_without_nones(row.get(name)) == _without_nones(value) for name, value in expected.items())


def _without_nones(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _without_nones(entry) for key, entry in value.items() if entry is not None}
    return [_without_nones(entry) for entry in value] if isinstance(value, list) else value
