"""From whatever the user passed (a dataset, a path, a Hub id, or several) to named parts."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
from datasets.exceptions import DatasetNotFoundError
from datasets.iterable_dataset import ExamplesIterable

from replay_trainer.data.formats import naming
from replay_trainer.data.layouts import standard_row
from replay_trainer.data.reading import TEXT_SUFFIXES, column_name, read_file
from replay_trainer.files import PathLike

MAX_PARTS = 256
_SUFFIXES = (*TEXT_SUFFIXES, ".parquet")


@dataclass(frozen=True)
class Part:
    """A replay source or a retention slice, and where its rows came from."""

    name: str
    rows: Any
    origin: str
    lines: Sequence[int] | np.ndarray | None = None
    unit: str = "row"
    is_whole: bool = True

    def where(self, index: int) -> str:
        return f"{self.origin}, {self.unit} {index if self.lines is None else self.lines[index]}"


class _Peeked(torch.utils.data.IterableDataset):
    """A stream that loses nothing when we or TRL look at its first rows, even if it can be read only once."""

    def __init__(self, rows: Any) -> None:
        self._rows, self._rest = rows, iter(rows)
        self._head, self._is_past_head = list(islice(self._rest, 2)), False

    def __iter__(self) -> Iterator[Any]:
        if self._is_past_head:
            yield from self._rows
        else:
            yield from self._head
            self._is_past_head = True
            yield from self._rest


def first_row(part: Part) -> Any:
    for row in each_row(part.rows):
        return row
    raise ValueError(f"{part.origin} is empty. Give it rows, or leave it out.")


def is_stream(rows: Any) -> bool:
    return isinstance(rows, torch.utils.data.IterableDataset | datasets.IterableDataset) or not hasattr(rows, "__len__")


def each_row(rows: Any) -> Iterable[Any]:
    """A torch dataset need not be iterable, nor stop at its length."""
    return rows if is_stream(rows) or isinstance(rows, datasets.Dataset) else (rows[i] for i in range(len(rows)))


def is_collection(data: Any) -> bool:
    """Whether this is a list of datasets, as opposed to a list of rows."""
    kinds = str | os.PathLike | datasets.Dataset | datasets.IterableDataset | torch.utils.data.Dataset
    return isinstance(data, list | tuple) and bool(data) and isinstance(data[0], kinds)


def load_parts(data: Any, argument: str, name_column: str, default_name: str) -> list[Part]:
    """A dict's keys name its parts. Within one dataset, `name_column` does."""
    if isinstance(data, Mapping):
        parts = [open_part(rows, f"{argument}[{name!r}]", str(name), name_column) for name, rows in data.items()]
    elif is_collection(data):
        parts = [part for entry in data for part in load_parts(entry, argument, name_column, stem(entry, default_name))]
    else:
        parts = _split(open_part(data, argument, default_name, name_column), name_column)
    check_distinct(parts, argument)
    return parts


def whole_parts(data: Any, argument: str) -> list[Part]:
    """Each dataset in `data`, whatever its columns say."""
    entries = data.values() if isinstance(data, Mapping) else data if is_collection(data) else [data]
    return [open_part(entry, argument, argument, "source") for entry in entries]


def check_distinct(parts: list[Part], argument: str) -> None:
    names = [part.name for part in parts]
    if not parts:
        raise ValueError(f"{argument} is empty. Give it rows, or leave it out.")
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"{argument} has two parts named {repeated.pop()!r}. Pass a dict that names each one.")


def load_rows(path: PathLike, split: str = "train") -> datasets.Dataset:
    """Open a JSONL, JSON, CSV, TSV, text or Parquet file, a dataset folder or a Hub id, as the trainers do.

    A file is one split, `train`. ShareGPT and Alpaca rows come back as turns, which TRL understands.
    """
    return as_dataset(rewritten(_open_location(path, "path", (split,), exact=split != "train"), standard_row))


def rewritten(part: Part, rewrite: Callable[[Any], Any]) -> Part:
    """`rewrite` returns a row itself if it needs no change. A table whose first row needs none is left alone."""

    def named(row: Any, index: int) -> Any:
        with naming(part.where(index)):
            return rewrite(row)

    if isinstance(part.rows, list):
        return replace(part, rows=[named(row, index) for index, row in enumerate(part.rows)])
    first = first_row(part)
    if (changed := named(first, 0)) is first:
        return part
    dropped = [column for column in first if column not in changed]
    return replace(part, rows=as_dataset(part).map(named, with_indices=True, remove_columns=dropped))


def open_part(data: Any, argument: str, name: str, name_column: str) -> Part:
    if isinstance(data, Part):
        return replace(data, name=name)
    if isinstance(data, str | os.PathLike):
        splits = ("test", "validation") if name_column == "slice" else ("train",)
        part = replace(_open_location(data, argument, splits), name=name)
    elif isinstance(data, Mapping) or not (hasattr(data, "__getitem__") or hasattr(data, "__iter__")):
        raise TypeError(f"{argument} must be a dataset, a list of rows, a path or a Hub id, not {type(data).__name__}.")
    else:
        part = Part(
            name,
            _Peeked(data) if is_stream(data) and not isinstance(data, datasets.IterableDataset) else data,
            argument,
        )
    if not is_stream(part.rows) and len(part.rows) == 0:
        raise ValueError(f"{part.origin} is empty. Give it rows, or leave it out.")
    return part


def as_dataset(part: Part) -> Any:
    """The part as a `datasets` dataset or stream."""
    rows = part.rows
    if isinstance(rows, datasets.Dataset | datasets.IterableDataset):
        return rows
    if is_stream(rows):
        columns = dict.fromkeys(first_row(part))  # Declared, so that nothing is read to find them.
        features = datasets.Dataset.from_dict({column: [first_row(part)[column]] for column in columns}).features
        return datasets.IterableDataset(
            ExamplesIterable(lambda: enumerate(rows), {}), datasets.DatasetInfo(features=features)
        )
    records = list(each_row(rows))
    columns = dict.fromkeys(column for record in records for column in record)
    try:
        table = {column: [record.get(column) for record in records] for column in columns}
        return datasets.Dataset.from_dict(table, on_mixed_types="use_json")
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise ValueError(f"{part.origin}: a column mixes types ({error}). Give each format its own file.") from None


def stem(data: Any, default: str) -> str:
    return Path(data).stem if isinstance(data, str | os.PathLike) else default


def _open_location(location: PathLike, argument: str, splits: tuple[str, ...], exact: bool = False) -> Part:
    path, origin = Path(location).expanduser(), os.fspath(location)
    suffix = path.suffix.lower()
    if exact and (path.is_file() or (path / "state.json").exists()):
        raise ValueError(f"{origin} has no split {splits[0]!r}: it is one set of rows. Keep held-out rows in another.")
    if path.is_file() and suffix in TEXT_SUFFIXES:
        numbered = list(read_file(path))
        return Part("", [row for _, row in numbered], origin, [line for line, _ in numbered], "line")
    if path.is_file() and suffix != ".parquet":
        raise ValueError(f"{argument}: cannot read {origin}. Save it as one of {', '.join(_SUFFIXES)}.")
    if path.is_file():
        loaded = datasets.Dataset.from_parquet(str(path))
    elif (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        loaded = datasets.load_from_disk(str(path))
    elif not path.is_dir() and (suffix in _SUFFIXES or origin.startswith(("/", ".", "~")) or origin.count("/") != 1):
        raise FileNotFoundError(f"{argument}: there is no file or folder {origin}, and a Hub id looks like owner/name.")
    else:
        try:
            loaded = datasets.load_dataset(str(path) if path.is_dir() else origin)
        except DatasetNotFoundError as error:
            raise FileNotFoundError(f"{argument}: {origin} is not a local path, and: {error}") from None
    if isinstance(loaded, Mapping):
        found = [split for split in splits if split in loaded] or list(loaded)
        if found[0] not in splits and (exact or len(found) > 1):
            raise ValueError(f"{origin} has the splits {found}, but no {splits[0]!r}. Load one and pass the dataset.")
        loaded = loaded[found[0]]
    renames = {name: column_name(name) for name in loaded.column_names if column_name(name) not in loaded.column_names}
    return Part("", loaded.rename_columns(renames) if renames else loaded, origin)


def _split(part: Part, column: str) -> list[Part]:
    rows = part.rows
    if isinstance(rows, datasets.Dataset) and column in rows.column_names:
        encoded = (
            rows.select_columns([column])
            .with_format("arrow")[:][column]
            .combine_chunks()
            .dictionary_encode(null_encoding="encode")
        )
        names, codes = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
        if isinstance(rows.features[column], datasets.ClassLabel):
            names = rows.features[column].int2str(names)
    elif isinstance(rows, list | tuple):
        code_of: dict[Any, int] = defaultdict(lambda: len(code_of))
        codes = np.array([code_of[_name_in(row, column)] for row in rows])
        names = list(code_of)
    else:
        return [part]  # Splitting a stream or a torch dataset would mean reading all of it.
    if names == [None]:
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
        if (other := spelling.setdefault(name.strip().casefold(), name)) != name:
            raise ValueError(f"{part.origin}: the {column} is spelled both {other!r} and {name!r}. Use one spelling.")
    if isinstance(rows, datasets.Dataset):
        part = replace(part, rows=rows.remove_columns(column))
    else:
        part = replace(part, rows=[{key: value for key, value in row.items() if key != column} for row in rows])
    return [_select(part, str(name), np.flatnonzero(codes == code)) for code, name in enumerate(names)]


def _name_in(row: Any, column: str) -> str | None:
    name = row.get(column) if isinstance(row, Mapping) else None
    return None if name is None else str(name).strip() or None


def _select(part: Part, name: str, indices: Any) -> Part:
    rows = part.rows.select(indices) if isinstance(part.rows, datasets.Dataset) else [part.rows[i] for i in indices]
    return replace(part, name=name, rows=rows, lines=indices if part.lines is None else np.array(part.lines)[indices])
