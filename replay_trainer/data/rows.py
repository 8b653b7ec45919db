"""Named sets of rows, and views that rewrite them as they are read."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

import datasets
import jinja2
import numpy as np
import torch

from replay_trainer.data.arrow import FileRows, arrow_table
from replay_trainer.data.columns import column_name

Row = Mapping[str, Any]  # A column may hold anything.
Rewrite = Callable[[Row, int], Row]


class Indexed(Protocol):
    def __getitem__(self, index: int, /) -> Row: ...


RowSet = Indexed | Iterable[Row]  # A list, a dataset of any library, or a stream.


@dataclass(frozen=True)
class Part:
    """A replay source or a retention slice, and where its rows came from.

    The lines of several files are numbered through. `files` has each one's name, and the number that it follows.
    """

    name: str
    rows: Any
    origin: str
    lines: Sequence[int] | np.ndarray | None = None
    unit: str = "row"
    is_whole: bool = True
    files: Sequence[tuple[int, str]] = ()

    def where(self, index: int) -> str:
        line = index if self.lines is None else int(self.lines[index])
        before, file = self.files[bisect_left(self.files, (line,)) - 1] if self.files else (0, self.origin)
        return f"{file}, {self.unit} {line - before}"

    def only(self, indices: np.ndarray) -> "Part":
        lines = indices if self.lines is None else np.asarray(self.lines)[indices]
        return replace(self, rows=selected(self.rows, indices), lines=lines)


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Say which row a complaint is about."""
    try:
        yield
    except (ValueError, jinja2.TemplateError) as error:
        raise ValueError(f"{where}: {error}") from None


class Rows(Sequence[Any]):
    """Those of `base` at `indices`, each rewritten as it is read. `rewrite` also gets its index in `base`."""

    def __init__(self, base: Any, rewrite: Rewrite | None = None, indices: np.ndarray | None = None) -> None:
        self.base, self.rewrite, self.indices = base, rewrite, indices

    def __len__(self) -> int:
        return len(self.base if self.indices is None else self.indices)

    def __getitem__(self, index: Any) -> Any:
        at = range(len(self))[index] if self.indices is None else int(self.indices[index])
        return self.rewrite(self.base[at], at) if self.rewrite else self.base[at]

    def __iter__(self) -> Iterator[Any]:
        if self.indices is not None or self.rewrite is None:
            return map(self.__getitem__, range(len(self)))
        return (self.rewrite(row, index) for index, row in enumerate(each_row(self.base)))


class RowStream(torch.utils.data.IterableDataset):
    """What `read` gives. It is made from the streams in `bases`, which may shuffle by epoch."""

    def __init__(self, read: Callable[[], Iterable[Any]], *bases: Any) -> None:
        self.read, self.bases = read, bases

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read())

    def set_epoch(self, epoch: int) -> None:
        for base in self.bases:
            if hasattr(base, "set_epoch"):
                base.set_epoch(epoch)


def underlying(rows: Any) -> Any:
    """What the user gave, beneath our views."""
    while isinstance(rows, Rows) or (isinstance(rows, RowStream) and rows.bases):
        rows = rows.base if isinstance(rows, Rows) else rows.bases[0]
    return rows


def may_have(rows: Any, *columns: str) -> bool:
    """False if it is known, without reading them, that no row has any of the columns."""
    known = rows.columns if isinstance(rows, FileRows) else getattr(rows, "column_names", None)
    return known is None or any(column_name(name) in columns for name in known)


def is_stream(rows: Any) -> bool:
    return isinstance(rows, torch.utils.data.IterableDataset | datasets.IterableDataset) or not hasattr(rows, "__len__")


def size_of(rows: object) -> int | None:
    return None if is_stream(rows) else len(cast(Sized, rows))


def each_row(rows: Any) -> Iterable[Any]:
    """A torch dataset need not be iterable, nor stop at its length."""
    is_iterable = is_stream(rows) or isinstance(rows, datasets.Dataset | Sequence)
    return rows if is_iterable else (rows[index] for index in range(len(rows)))


def first_row(part: Part) -> Any:
    if not is_stream(part.rows) and len(part.rows):
        return part.rows[0]
    for row in each_row(part.rows):
        return row
    raise ValueError(f"{part.origin} is empty. Give it rows, or leave it out.")


def selected(rows: Any, indices: np.ndarray) -> Any:
    return rows.select(indices) if hasattr(rows, "select") else Rows(rows, indices=indices)


@dataclass(frozen=True)
class _Named:
    """A class, since dataloader workers may have to pickle it."""

    part: Part
    rewrite: Callable[[Any], Any]

    def __call__(self, row: Any, index: int) -> Any:
        try:
            return self.rewrite(row)
        except (ValueError, jinja2.TemplateError) as error:
            raise ValueError(f"{self.part.where(index)}: {error}") from None


def rewritten(part: Part, rewrite: Callable[[Any], Any]) -> Part:
    """Every row goes through `rewrite` as it is read, and a complaint names the row."""
    rows, named = part.rows, _Named(part, rewrite)
    if is_stream(rows):
        return replace(part, rows=RowStream(lambda: (named(row, index) for index, row in enumerate(rows)), rows))
    return replace(part, rows=Rows(rows, named))


def as_dataset(part: Part) -> datasets.Dataset:
    """Rows that are no stream. A `Dataset` of which no row is rewritten stays what it is."""
    rows, table = part.rows, underlying(part.rows)
    is_whole_table = isinstance(table, datasets.Dataset) and len(table) == len(rows)
    if is_whole_table and (rows is table or all(map(_is_same, rows, table))):
        return table
    found = arrow_table(lambda: each_row(rows), part.origin)
    for column, feature in (getattr(table, "features", None) or {}).items():
        if isinstance(feature, datasets.ClassLabel) and found.features.get(column) == datasets.Value("int64"):
            found = found.cast_column(column, feature)
    return found


def _is_same(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    try:
        return first == second
    except (ValueError, RuntimeError):  # Arrays have no one answer.
        return False
