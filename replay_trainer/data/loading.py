"""Loads what the user passed (a dataset, a path, a Hub id, or several of them) as named `Part`s."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, TypeGuard, cast

import datasets
import numpy as np
import torch

from replay_trainer.data import locations
from replay_trainer.data.arrow import without_added_nulls
from replay_trainer.data.columns import TEMPLATE_COLUMNS, Fields, Row, is_blank
from replay_trainer.data.layouts import to_trl_format
from replay_trainer.data.message_trees import is_message_tree, join_message_trees
from replay_trainer.data.rows import (
    Part,
    RowSet,
    as_dataset,
    first_row,
    is_stream,
    map_rows,
    may_have,
    size_of,
    underlying,
)
from replay_trainer.data.standardizing import part_to_trl_format
from replay_trainer.data.tokenizing import class_key
from replay_trainer.files import PathLike

MAX_PARTS = 256
_MIN_ROWS_FOR_ID_CHECK = 10  # With fewer rows, a different slice name in each may be intended.
_ADDRESS = re.compile(r"\S@\S+\.[a-z]{2}|://|^([/\\]|~/|\.\.?/|[a-z]:[/\\])", re.IGNORECASE)
_DATASET_DICTS = datasets.DatasetDict | datasets.IterableDatasetDict


class _PeekableStream(torch.utils.data.IterableDataset):
    """A stream whose first rows can be inspected, here or by TRL, without using up a one-shot iterator."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows = rows
        self._rest = iter(rows)
        self._head = list(islice(self._rest, 2))
        self._is_past_head = False

    def __iter__(self) -> Iterator[Row]:
        if self._is_past_head:
            yield from self._rows
        else:
            yield from self._head
            self._is_past_head = True
            yield from self._rest


def is_collection(data: object) -> TypeGuard[Sequence[object]]:
    """Return whether `data` is a list of datasets or paths, as opposed to a list of rows."""
    kinds = str | os.PathLike | datasets.Dataset | datasets.IterableDataset | torch.utils.data.Dataset | _DATASET_DICTS
    return isinstance(data, list | tuple) and bool(data) and isinstance(data[0], kinds)


def load_parts(data: object, argument: str, name_column: str, default_name: str) -> list[Part]:
    """Load `data` as one or more named parts.

    Args:
        data: A dataset, a list of rows, a path or a Hub id, or a list or dict of those. A dict's keys name its parts.
        argument: The name of the user's argument, for errors.
        name_column: "source" for training data, or "slice" for evaluation data. Unless `data` is a dict, a dataset
            with this column is split into one part for each value.
        default_name: The name of a part that has no other.
    """
    if isinstance(data, Mapping):
        data = _without_held_out(data, argument) if name_column == "source" else data
        parts = [open_part(rows, f"{argument}[{name!r}]", str(name), name_column) for name, rows in data.items()]
    elif is_collection(data):
        parts = [part for entry in data for part in load_parts(entry, argument, name_column, stem(entry, default_name))]
    else:
        parts = _split_by_column(open_part(data, argument, default_name, name_column), name_column)
    check_distinct(parts, argument)
    return parts


def _without_held_out(data: Mapping[str, object], argument: str) -> Mapping[str, object]:
    """Return a `DatasetDict` without its held-out splits, and any other dict as it is."""
    return (
        locations.training_splits(cast(Mapping[str, object], data), argument)
        if isinstance(data, _DATASET_DICTS)
        else data
    )


def load_unsplit_parts(data: object, argument: str) -> list[Part]:
    """Return one part for each dataset in `data`, without splitting any by its `source` column."""
    entries: Iterable[object]
    if isinstance(data, Mapping):
        entries = _without_held_out(data, argument).values()
    elif is_collection(data):
        entries = data
    else:
        entries = [data]
    return [open_part(entry, argument, argument, "source") for entry in entries]


def check_distinct(parts: list[Part], argument: str) -> None:
    """Raise if there are no parts, or two have the same name."""
    names = [part.name for part in parts]
    if not parts:
        raise ValueError(f"{argument} is empty. Give it rows, or leave it out.")
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"{argument} has two parts named {repeated.pop()!r}. Pass a dict that names each one.")


def load_rows(
    path: PathLike,
    split: str = "train",
    *,
    config: str | None = None,
    revision: str | None = None,
    streaming: bool = False,
) -> datasets.Dataset | datasets.IterableDataset:
    """Open a JSONL, JSON, CSV, TSV, text or Parquet file, a glob, a dataset folder or a Hub id, as the trainers do.

    ShareGPT, Alpaca and OpenAI rows come back as turns, which TRL understands. Other layouts keep their columns.

    Args:
        path: A text file may be compressed, as in `rows.jsonl.gz`.
        split: A file is one split, `train`.
        config, revision: Of a dataset on the Hub.
        streaming: Return an `IterableDataset`, which downloads as it is read.

    Returns:
        A `Dataset`, or with `streaming` an `IterableDataset`.
    """
    options = {"split": split != "train" and split, "config": config, "revision": revision, "streaming": streaming}
    part = locations.open_location(path, "path", "any", **options)
    if is_stream(part.rows):
        return _respelled_stream(part)
    if is_message_tree(first_row(part)):  # `first_row` also raises for an empty file.
        part = join_message_trees(part)
    return as_dataset(part_to_trl_format(_remove_added_nulls(part)))


def _respelled_stream(part: Part) -> datasets.IterableDataset:
    rows = cast(datasets.IterableDataset, part.rows)
    remove_nulls = _NullRemover(rows.features or {})
    first = first_row(part)
    dropped = [column for column in first if column not in to_trl_format(first)]
    return rows.map(lambda row: to_trl_format(remove_nulls(row)), remove_columns=dropped)


def open_part(data: object, argument: str, name: str, name_column: str) -> Part:
    """Open one dataset, list of rows, path or Hub id as a part called `name`. See `load_parts` for the arguments."""
    use: locations.Use = "test" if name_column == "slice" else "train"
    if isinstance(data, Part):
        return replace(data, name=name)
    if isinstance(data, _DATASET_DICTS):
        data = locations.one_split(cast(Mapping[str, object], data), argument, use)
    elif hasattr(data, "iloc"):  # A pandas table.
        data = cast(Any, data).to_dict("records")
    if isinstance(data, str | os.PathLike):
        part = replace(locations.open_location(data, argument, use), name=name)
    elif isinstance(data, Mapping) or not (hasattr(data, "__getitem__") or hasattr(data, "__iter__")):
        raise TypeError(f"{argument} must be a dataset, a list of rows, a path or a Hub id, not {type(data).__name__}.")
    elif is_stream(data) and not isinstance(data, datasets.IterableDataset):
        part = Part(name, _PeekableStream(cast(Iterable[Row], data)), argument)
    else:
        part = Part(name, cast(RowSet, data), argument)
    if size_of(part.rows) == 0:
        raise ValueError(f"{part.origin} is empty. Give it rows, or leave it out.")
    return join_message_trees(part) if _holds_message_trees(part) else _remove_added_nulls(part)


def _holds_message_trees(part: Part) -> bool:
    """Return whether the part is in OpenAssistant's layout, without reading a stream or decoding images."""
    if not may_have(part.rows, "message_id") or not isinstance(part.rows, Sequence | datasets.Dataset):
        return False
    return is_message_tree(first_row(part))


@dataclass(frozen=True)
class _NullRemover:
    features: Mapping[str, object]

    def __call__(self, row: Row) -> Fields:
        return {column: without_added_nulls(value, self.features.get(column)) for column, value in row.items()}


def _remove_added_nulls(part: Part) -> Part:
    """Remove the null keys that Arrow added to tools and call arguments, which a chat template would render."""
    features = getattr(part.rows, "features", None) or {}
    affected = {}
    for column, feature in features.items():
        has_call_arguments = "'arguments': {" in repr(feature)
        has_dicts = column in (*TEMPLATE_COLUMNS, "schema") and "{" in repr(feature)
        if has_call_arguments or has_dicts:
            affected[column] = feature
    return map_rows(part, _NullRemover(affected)) if affected else part


def stem(data: object, default: str) -> str:
    """Return a name for the data, taken from its path or Hub id, or `default` if it has neither."""
    return locations.stem(data) if isinstance(data, str | os.PathLike) else default


def _split_by_column(part: Part, column: str) -> list[Part]:
    """Split a part into one part for each value of `column`, which is removed from the rows."""
    rows = part.rows
    if isinstance(rows, datasets.Dataset) and column in rows.column_names:
        values = rows.select_columns([column]).with_format("arrow")[:][column]
        encoded = values.combine_chunks().dictionary_encode(null_encoding="encode")
        names = encoded.dictionary.to_pylist()
        codes = encoded.indices.to_numpy()
        if isinstance(rows.features[column], datasets.ClassLabel):
            names = rows.features[column].int2str(names)
        names = [None if is_blank(name) else name for name in names]
    elif isinstance(rows, Sequence) and may_have(underlying(rows), column):
        code_of: dict[str | None, int] = defaultdict(lambda: len(code_of))
        codes = np.fromiter((code_of[_name_in(row, column)] for row in rows), np.int32)
        names = list(code_of)
    else:
        return [part]  # Splitting a stream or a torch dataset would mean reading all of it.
    if set(names) == {None}:
        return [part]
    if None in names:
        where = part.where(int(np.argmax(codes == names.index(None))))
        raise ValueError(f"{where}: the row has no {column!r}, although other rows do. Name its {column}.")
    if len(names) > MAX_PARTS:
        raise ValueError(
            f"{part.origin}: the {column!r} column has {len(names):,} values, and the limit is {MAX_PARTS}. "
            "To use the data as one part, pass it in a dict: {'name': data}."
        )
    spelling: dict[str, str] = {}
    for name in map(str, names):
        other = spelling.setdefault(class_key(name), name)
        if other != name:
            raise ValueError(f"{part.origin}: the {column} is spelled both {other!r} and {name!r}. Use one spelling.")
    if column == "slice":
        _check_can_be_published(part, list(map(str, names)), len(codes))
    if isinstance(rows, datasets.Dataset):
        part = replace(part, rows=rows.remove_columns(column))
    else:
        part = map_rows(part, partial(_without_column, column))
    return [
        replace(part.only(np.flatnonzero(codes == code)), name=str(name), cell=str(name))
        for code, name in enumerate(names)
    ]


def _check_can_be_published(part: Part, names: list[str], rows: int) -> None:
    """Raise if the slice names look like private data or row ids, since the model card shows them."""
    remedy = "Slice names are published in the card. Rename the column, or pass the data in a dict: {'name': data}."
    if private := next(filter(_ADDRESS.search, names), None):
        raise ValueError(f"{part.origin}: the slice {private!r} looks like an address or a path. {remedy}")
    if len(names) == rows >= _MIN_ROWS_FOR_ID_CHECK:
        raise ValueError(f"{part.origin}: the 'slice' column has a different value in each row. {remedy}")


def with_public_names(parts: list[Part], public: Iterable[str]) -> list[Part]:
    """Rename the parts named by a `source` column to "source 1", "source 2" and so on, except those in `public`.

    Names appear in the model card and the logs, and many datasets keep a URL, a path or an author in that column.
    """
    public_names = {name.casefold() for name in public}
    renamed = []
    for number, part in enumerate(parts, 1):
        is_private = part.name == part.cell and part.name.casefold() not in public_names
        renamed.append(replace(part, name=f"source {number}") if is_private else part)
    return renamed


def _without_column(column: str, row: Row) -> Fields:
    return {key: value for key, value in row.items() if key != column}


def _name_in(row: Row, column: str) -> str | None:
    name = row.get(column) if isinstance(row, Mapping) else None
    return None if is_blank(name) else str(name).strip()
