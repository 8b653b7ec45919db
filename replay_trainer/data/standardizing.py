"""Converts a whole `Part` to the standard formats, and warns of the columns and rows that this leaves out."""

import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import filterfalse

import datasets
import numpy as np

from replay_trainer.data.columns import CONTENT_COLUMNS, SETTING_COLUMNS, Row, column_name, is_blank
from replay_trainer.data.layouts import is_undesirable, standard_row, to_trl_format
from replay_trainer.data.media import has_media, media_columns
from replay_trainer.data.rows import (
    Part,
    RowStream,
    each_row,
    first_row,
    is_stream,
    map_rows,
    may_have,
    size_of,
    underlying,
)
from replay_trainer.data.tokenizing import FORMAT_COLUMNS, Encoder, is_raw
from replay_trainer.data.turns import parse_bool
from replay_trainer.files import digest

LayOut = Callable[[Row], Row]
# Four words, or eight characters of a script without spaces. Less is an id or a category.
_PROSE = re.compile(r"\S\s+\S+\s+\S+\s+\S|[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{8}")
_MIN_SUBSTRING_CHARACTERS = 40  # A shorter text may occur within another by chance.
_RESPELLED_COLUMNS = {"conversations", "instruction", "question", "messages", "contents", "preferred_output"}
_RESPELLED_COLUMNS |= {"conversation"}
_ANSWER_COLUMNS = ("completion", "messages", "conversations", "output", "response", "answer")


def training_layout(encoder: Encoder) -> LayOut:
    """Return a function that converts a row to the format that the encoder's model is trained on."""

    def lay_out(row: Row) -> Row:
        if has_media(row) and encoder.inputs.isdisjoint(media_columns(row)):
            raise ValueError(
                "the row has an image or a sound, but its source's first row has none. Put such a row first."
            )
        return (
            to_trl_format(row)
            if encoder.kind == "other"
            else standard_row(row, encoder.has_chat_template, answers=True)
        )

    return lay_out


def part_to_trl_format(part: Part, chat: bool = True) -> Part:
    """Apply `to_trl_format` to each row. A `Dataset` of plain text, tokens or images is returned without being read."""
    features = getattr(part.rows, "features", None) if isinstance(part.rows, datasets.Dataset) else None
    if features is not None:
        has_turns = any(hasattr(features.get(name), "feature") for name in ("prompt", "completion"))
        if "input_ids" in features or not (has_turns or _RESPELLED_COLUMNS & features.keys()):
            return part
    return map_rows(part, lambda row: to_trl_format(row, chat))


def used_columns(row: Row) -> set[str]:
    """Return the columns that training reads from a row in a standard format."""
    format_name = next((name for name in FORMAT_COLUMNS if row.get(name) is not None), "text")
    used = {*FORMAT_COLUMNS[format_name], *SETTING_COLUMNS, "kto_tag", "answers"}
    if format_name == "text":
        used |= {"label", "labels", "text_pair"}
    elif str(row.get("label")).strip().lower() in ("true", "false"):  # A KTO label.
        used.add("label")
    return used


@dataclass
class IgnoredColumns:
    """Warns once for each column that holds text but is not used."""

    origin: str
    _warned: set[str] = field(default_factory=set)

    def check(self, row: Row, used: set[str]) -> None:
        """Warn of the row's text columns that are not in `used`, unless they only repeat a used column."""
        for column, value in row.items():
            if column in used or column in self._warned:
                continue
            if _holds_text(column, value) and not _occurs_in(value, [row.get(name) for name in used]):
                self._warned.add(column)
                remedy = "If 0 marks a bad answer, write false" if column == "label" else "Merge it in, if it matters"
                warnings.warn(
                    f"{self.origin}: the column {column!r} is ignored. {remedy}. `replay-trainer preview` shows what "
                    "the model sees.",
                    stacklevel=2,
                )


def _holds_text(column: object, value: object) -> bool:
    """Return whether a column seems to hold content, as opposed to an id or a category."""
    if is_blank(value) or (isinstance(value, list) and not value):
        return False
    if column_name(str(column)) in CONTENT_COLUMNS | {"input", "context", "system", "history", "reasoning"}:
        return True
    if isinstance(value, Mapping | list):
        return any(_holds_text("", entry) for entry in (value.values() if isinstance(value, Mapping) else value[:1]))
    return isinstance(value, str) and bool(_PROSE.search(value))


def _occurs_in(value: object, used: object) -> bool:
    """Return whether `value` occurs anywhere in `used`. Many datasets repeat the first turn in a column of its own."""
    if isinstance(value, str) and isinstance(used, str):
        return value.strip() == used.strip() or (len(value) >= _MIN_SUBSTRING_CHARACTERS and value in used)
    if isinstance(used, Mapping):
        return any(_occurs_in(value, entry) for entry in used.values())
    if isinstance(used, list):
        return (isinstance(value, list) and value == used) or any(_occurs_in(value, entry) for entry in used)
    return False


def standardize_part(part: Part, lay_out: LayOut) -> Part:
    """Convert a part's rows with `lay_out`, warn of unused columns, and drop KTO's bad answers.

    A part of tokenized or numeric rows is returned as it is.
    """
    if not is_raw(first_row(map_rows(part, lay_out))):
        return part
    ignored = IgnoredColumns(part.origin)

    def standard(row: Row) -> Row:
        row = lay_out(row)
        if is_raw(row):
            ignored.check(row, used_columns(row))
        return row

    return without_undesirable(map_rows(part, standard))


def without_undesirable(part: Part, lay_out: LayOut = lambda row: row) -> Part:
    """Return the part without the rows that a KTO label marks as bad answers. Rows are tested after `lay_out`."""
    rows = part.rows
    notice = f"{part.origin}: rows whose label is false, KTO's bad answers, are left out"
    if is_stream(rows):
        if any(str(first_row(part).get(name)).lower() in ("true", "false") for name in ("label", "kto_tag")):
            warnings.warn(f"{notice}.", stacklevel=2)
        return replace(part, rows=RowStream(lambda: filterfalse(is_undesirable, each_row(rows)), rows))
    if not (may_have(underlying(rows), "label", "kto_tag") and may_have(underlying(rows), *_ANSWER_COLUMNS)):
        return part
    kept: list[int] = []
    label_by_prompt: dict[str, bool | None] = {}
    for index, row in enumerate(each_row(map_rows(part, lay_out).rows)):
        if not is_undesirable(row):
            kept.append(index)
            label = parse_bool(row.get("label")) if _has_answer(row) and row.get("prompt") else None
            if label is not None and label_by_prompt.setdefault(digest(row["prompt"]), label) != label:
                raise ValueError(
                    f"{part.where(index)}: this prompt occurs with a 'label' of both 0 and 1. If 0 marks a bad answer, "
                    "as for KTO, write true and false. Otherwise drop the column."
                )
    size = size_of(rows) or 0
    if len(kept) == size:
        return part
    if not kept:
        raise ValueError(f"{notice}, and it has no others. Give it rows whose label is true.")
    warnings.warn(f"{notice}: {size - len(kept):,} of {size:,}.", stacklevel=2)
    return part.only(np.array(kept))


def _has_answer(row: Row) -> bool:
    return isinstance(row, Mapping) and any(row.get(name) is not None for name in ("completion", "messages"))
