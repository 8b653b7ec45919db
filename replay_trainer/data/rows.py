"""Named sets of rows, and views that rewrite them as they are read."""

from bisect import bisect_left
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

    Attributes:
        name: The name of the source or slice.
        rows: A list, a dataset or a stream.
        origin: The path or argument that the rows came from, for errors.
        lines: The position of each row in `origin`, if that is not its index. Line numbers continue across files.
        unit: What errors call such a position: "row" or "line".
        is_whole: False if `rows` leaves out some of the data.
        files: For a glob, the line offset and the name of each file.
        cell: The value of the `source` or `slice` column, if the part was split off by that column.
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
        """Return the location of a row for an error message, such as "old.jsonl, line 12"."""
        line = index if self.lines is None else int(self.lines[index])
        if not self.files:
            return f"{self.origin}, {self.unit} {line}"
        offset, file = self.files[bisect_left(self.files, (line,)) - 1]
        return f"{file}, {self.unit} {line - offset}"

    def only(self, indices: np.ndarray) -> "Part":
        """Return the part with only the rows at `indices`, which keep their locations."""
        lines = indices if self.lines is None else np.asarray(self.lines)[indices]
        return replace(self, rows=select_rows(self.rows, indices), lines=lines)


@contextmanager
def locate_errors(where: str) -> Iterator[None]:
    """Put `where` at the start of any `ValueError` or template error raised in the block."""
    try:
        yield
    except (ValueError, jinja2.TemplateError) as error:
        raise ValueError(f"{where}: {error}") from None


class Rows(Sequence[Row]):
    """A lazy view of `base`, or of its rows at `indices`. `rewrite` is given each row and its index in `base`."""

    def __init__(self, base: RowSet, rewrite: Rewrite | None = None, indices: np.ndarray | None = None) -> None:
        self.base = base
        self.rewrite = rewrite
        self.indices = indices

    def __len__(self) -> int:
        return len(cast(Sized, self.base) if self.indices is None else self.indices)

    def __getitem__(self, index: int) -> Row:  # type: ignore[override]
        base_index = range(len(self))[index] if self.indices is None else int(self.indices[index])
        row = cast(Indexed, self.base)[base_index]
        return self.rewrite(row, base_index) if self.rewrite else row

    def __iter__(self) -> Iterator[Row]:
        if self.indices is not None or self.rewrite is None:
            return map(self.__getitem__, range(len(self)))
        return (self.rewrite(row, index) for index, row in enumerate(each_row(self.base)))


class RowStream(torch.utils.data.IterableDataset):
    """A stream of the rows that `read` returns. `set_epoch` is passed on to `bases`, the streams that it reads."""

    def __init__(self, read: Callable[[], Iterable[Row]], *bases: RowSet) -> None:
        self.read = read
        self.bases = bases

    def __iter__(self) -> Iterator[Row]:
        return iter(self.read())

    def set_epoch(self, epoch: int) -> None:
        for base in self.bases:
            if hasattr(base, "set_epoch"):
                base.set_epoch(epoch)


def underlying(rows: RowSet) -> RowSet:
    """Return the user's original data beneath any `Rows` and `RowStream` views."""
    while isinstance(rows, Rows) or (isinstance(rows, RowStream) and rows.bases):
        rows = rows.base if isinstance(rows, Rows) else rows.bases[0]
    return rows


def may_have(rows: RowSet, *columns: str) -> bool:
    """Return False if it is known, without reading the rows, that none has any of the columns."""
    known = rows.columns if isinstance(rows, FileRows) else getattr(rows, "column_names", None)
    return known is None or any(column_name(name) in columns for name in known)


def is_stream(rows: object) -> bool:
    return isinstance(rows, torch.utils.data.IterableDataset | datasets.IterableDataset) or not hasattr(rows, "__len__")


def can_be_read_twice(rows: RowSet | None) -> bool:
    """Return False for a stream that may be a one-shot iterator, which is any but a `datasets.IterableDataset`."""
    return rows is None or not is_stream(rows) or isinstance(underlying(rows), datasets.IterableDataset)


def size_of(rows: object) -> int | None:
    """Return the number of rows, or None for a stream."""
    return None if is_stream(rows) else len(cast(Sized, rows))


def each_row(rows: RowSet) -> Iterable[Row]:
    """Return an iterable of the rows. A torch dataset is read by index, as iterating it may not stop at its length."""
    if (size := size_of(rows)) is None or isinstance(rows, datasets.Dataset | Sequence):
        return cast(Iterable[Row], rows)
    return map(cast(Indexed, rows).__getitem__, range(size))


def first_row(part: Part) -> Row:
    """Return the part's first row, or raise if it is empty."""
    if size_of(part.rows):
        return cast(Indexed, part.rows)[0]
    for row in each_row(part.rows):
        return row
    raise ValueError(f"{part.origin} is empty. Give it rows, or leave it out.")


def select_rows(rows: RowSet, indices: np.ndarray) -> RowSet:
    """Return a view of the rows at `indices`."""
    return rows.select(indices) if hasattr(rows, "select") else Rows(rows, indices=indices)


@dataclass(frozen=True)
class _LocatedRewrite:
    """Calls `rewrite`, and adds the row's location to its errors. Dataloader workers could not pickle a closure."""

    part: Part
    rewrite: Callable[[Row], Row]

    def __call__(self, row: Row, index: int) -> Row:
        try:
            return self.rewrite(row)
        except (ValueError, jinja2.TemplateError) as error:
            raise ValueError(f"{self.part.where(index)}: {error}") from None


def map_rows(part: Part, rewrite: Callable[[Row], Row]) -> Part:
    """Return the part with `rewrite` applied to each row as it is read. Errors name the row."""
    rows = part.rows
    located_rewrite = _LocatedRewrite(part, rewrite)
    if not is_stream(rows):
        return replace(part, rows=Rows(rows, located_rewrite))

    def read() -> Iterator[Row]:
        return (located_rewrite(row, index) for index, row in enumerate(each_row(rows)))

    return replace(part, rows=RowStream(read, rows))


def check_rows(part: Part, check: Callable[[Row], object], most: int | None = None) -> None:
    """Call `check` on every row, or on the first `most`. Errors name the row."""
    checked = map_rows(part, lambda row: {"result": check(row)})
    for _ in islice(each_row(checked.rows), most):
        pass


def as_dataset(part: Part) -> datasets.Dataset:
    """Return the rows, which must not be a stream, as a `Dataset`: the original one if no row has changed."""
    rows = part.rows
    original = underlying(rows)
    is_whole_dataset = isinstance(original, datasets.Dataset) and len(original) == size_of(rows)
    if is_whole_dataset and (rows is original or all(map(_is_same, each_row(rows), each_row(original)))):
        return cast(datasets.Dataset, original)
    dataset = arrow_table(lambda: each_row(rows), part.origin)
    for column, feature in (getattr(original, "features", None) or {}).items():
        if isinstance(feature, datasets.ClassLabel) and dataset.features.get(column) == datasets.Value("int64"):
            dataset = dataset.cast_column(column, feature)
    return dataset


def _is_same(first: Row, second: Row) -> bool:
    try:
        return first == second
    except (ValueError, RuntimeError):  # Comparing arrays gives no single truth value.
        return False


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hide the progress bars of `datasets` within the block."""
    was_enabled = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if was_enabled:
            datasets.enable_progress_bars()
