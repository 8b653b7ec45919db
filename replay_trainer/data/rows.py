"""Named sets of rows, and views that rewrite them as they are read."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Protocol, cast

import datasets
import jinja2
import numpy as np
import torch

from replay_trainer.data.arrow import FileRows, arrow_table
from replay_trainer.data.columns import Row, column_name

Rewrite = Callable[[Row, int], Row]


class Indexed(Protocol):
    def __getitem__(self, index: int, /) -> Row: ...


RowSet = Indexed | Iterable[Row]  # A list, a dataset of any library, or a stream.
Table = datasets.Dataset | datasets.IterableDataset


@dataclass(frozen=True)
class Part:
    """A replay source or a retention slice, and where its rows came from.

    The lines of several files are numbered through. `files` has each one's name, and the number that it follows.
    `cell` is the value of the `source` or `slice` column that its rows share, if such a column set it apart.
    """

    name: str
    rows: RowSet
    origin: str
    lines: Sequence[int] | np.ndarray | None = None
    unit: str = "row"
    is_whole: bool = True
    files: Sequence[tuple[int, str]] = ()
    cell: str | None = None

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


class Rows(Sequence[Row]):
    """Those of `base` at `indices`, each rewritten as it is read. `rewrite` also gets its index in `base`."""

    def __init__(self, base: RowSet, rewrite: Rewrite | None = None, indices: np.ndarray | None = None) -> None:
        self.base, self.rewrite, self.indices = base, rewrite, indices

    def __len__(self) -> int:
        return len(cast(Sized, self.base) if self.indices is None else self.indices)

    def __getitem__(self, index: int) -> Row:  # type: ignore[override]
        at = range(len(self))[index] if self.indices is None else int(self.indices[index])
        row = cast(Indexed, self.base)[at]
        return self.rewrite(row, at) if self.rewrite else row

    def __iter__(self) -> Iterator[Row]:
        if self.indices is not None or self.rewrite is None:
            return map(self.__getitem__, range(len(self)))
        return (self.rewrite(row, index) for index, row in enumerate(each_row(self.base)))


class RowStream(torch.utils.data.IterableDataset):
    """What `read` gives. It is made from the streams in `bases`, which may shuffle by epoch."""

    def __init__(self, read: Callable[[], Iterable[Row]], *bases: RowSet) -> None:
        self.read, self.bases = read, bases

    def __iter__(self) -> Iterator[Row]:
        return iter(self.read())

    def set_epoch(self, epoch: int) -> None:
        for base in self.bases:
            if hasattr(base, "set_epoch"):
                base.set_epoch(epoch)


def underlying(rows: RowSet) -> RowSet:
    """What the user gave, beneath our views."""
    while isinstance(rows, Rows) or (isinstance(rows, RowStream) and rows.bases):
        rows = rows.base if isinstance(rows, Rows) else rows.bases[0]
    return rows


def may_have(rows: RowSet, *columns: str) -> bool:
    """False if it is known, without reading them, that no row has any of the columns."""
    known = rows.columns if isinstance(rows, FileRows) else getattr(rows, "column_names", None)
    return known is None or any(column_name(name) in columns for name in known)


def is_stream(rows: object) -> bool:
    return isinstance(rows, torch.utils.data.IterableDataset | datasets.IterableDataset) or not hasattr(rows, "__len__")


def can_be_read_twice(rows: RowSet | None) -> bool:
    return rows is None or not is_stream(rows) or isinstance(underlying(rows), datasets.IterableDataset)


def size_of(rows: object) -> int | None:
    return None if is_stream(rows) else len(cast(Sized, rows))


def each_row(rows: RowSet) -> Iterable[Row]:
    """A torch dataset need not be iterable, nor stop at its length."""
    if (size := size_of(rows)) is None or isinstance(rows, datasets.Dataset | Sequence):
        return cast(Iterable[Row], rows)
    return map(cast(Indexed, rows).__getitem__, range(size))


def first_row(part: Part) -> Row:
    if size_of(part.rows):
        return cast(Indexed, part.rows)[0]
    for row in each_row(part.rows):
        return row
    raise ValueError(f"{part.origin} is empty. Give it rows, or leave it out.")


def selected(rows: RowSet, indices: np.ndarray) -> RowSet:
    return rows.select(indices) if hasattr(rows, "select") else Rows(rows, indices=indices)


@dataclass(frozen=True)
class _Named:
    """A class, since dataloader workers may have to pickle it."""

    part: Part
    rewrite: Callable[[Row], Row]

    def __call__(self, row: Row, index: int) -> Row:
        try:
            return self.rewrite(row)
        except (ValueError, jinja2.TemplateError) as error:
            raise ValueError(f"{self.part.where(index)}: {error}") from None


def rewritten(part: Part, rewrite: Callable[[Row], Row]) -> Part:
    """Every row goes through `rewrite` as it is read, and a complaint names the row."""
    rows, named = part.rows, _Named(part, rewrite)
    if is_stream(rows):
        return replace(
            part, rows=RowStream(lambda: (named(row, index) for index, row in enumerate(each_row(rows))), rows)
        )
    return replace(part, rows=Rows(rows, named))


def check_rows(part: Part, check: Callable[[Row], object], most: int | None = None) -> None:
    """A complaint names the row."""
    deque(islice(each_row(rewritten(part, lambda row: {"found": check(row)}).rows), most), 0)


def as_dataset(part: Part) -> datasets.Dataset:
    """Rows that are no stream. A `Dataset` of which no row is rewritten stays what it is."""
    rows, table = part.rows, underlying(part.rows)
    is_whole_table = isinstance(table, datasets.Dataset) and len(table) == size_of(rows)
    if is_whole_table and (rows is table or all(map(_is_same, each_row(rows), each_row(table)))):
        return cast(datasets.Dataset, table)
    found = arrow_table(lambda: each_row(rows), part.origin)
    for column, feature in (getattr(table, "features", None) or {}).items():
        if isinstance(feature, datasets.ClassLabel) and found.features.get(column) == datasets.Value("int64"):
            found = found.cast_column(column, feature)
    return found


def _is_same(first: Row, second: Row) -> bool:
    try:
        return first == second
    except (ValueError, RuntimeError):  # Arrays have no one answer.
        return False
