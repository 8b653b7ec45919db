"""Rows that are ready to collate, and a count of what truncation did to them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, cast

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from transformers import DataCollatorForSeq2Seq, DataCollatorWithPadding

from replay_trainer.data.arrow import spooled_table
from replay_trainer.data.columns import Fields, Row
from replay_trainer.data.processing import Processing, with_class_names
from replay_trainer.data.rows import (
    Indexed,
    Part,
    Rows,
    RowSet,
    RowStream,
    can_be_read_twice,
    check_rows,
    each_row,
    first_row,
    is_stream,
    rewritten,
    size_of,
    underlying,
)
from replay_trainer.data.standardizing import without_undesirable
from replay_trainer.data.tokenizing import Encoder, PaddingCollator, is_raw, raw_format
from replay_trainer.files import digest, list_digest
from replay_trainer.scoped import private_rng

SAMPLE_SIZE, _MOST_HASHED_ROWS, _MOST_CHECKED_ROWS = 128, 100_000, 10_000
# A replay source with more rows than this is prepared as it is drawn, not beforehand.
MOST_PREPARED_ROWS = 50_000
Inputs = Mapping[str, Any]  # Mostly tensors, but a collator may add anything.
Collator = Callable[[list[Row]], Inputs]


@dataclass
class Truncation:
    """What a length limit did to one source. A stream's counts grow as it is read."""

    name: str
    max_length: int | None
    rows: int = 0
    cut: int = 0
    unlabelled: int = 0

    def count(self, cut: bool | np.ndarray, labelled: bool | np.ndarray) -> None:
        """Add one row, or arrays of rows."""
        self.rows += int(np.size(cut))
        self.cut += int(np.sum(cut))
        self.unlabelled += int(np.size(labelled) - np.count_nonzero(labelled))

    def notice(self) -> str | None:
        found = [f"{self.cut:,} were cut to {self.max_length:,} tokens"] if self.cut else []
        found += [f"{self.unlabelled:,} had no labelled tokens and were left out"] if self.unlabelled else []
        return f"Of {self.rows:,} rows of {self.name}, {' and '.join(found)}." if found else None


class Stream:
    """A stream read by position, starting over when it ends. Reading in order costs one pass."""

    def __init__(self, rows: Iterable[Row], name: str) -> None:
        self._source, self._name = rows, name
        self._rows = self._laps()
        # Kept so that looking ahead does not use up a stream that can be read only once.
        self.head = list(islice(self._rows, SAMPLE_SIZE))
        self._position = SAMPLE_SIZE

    def __getitem__(self, position: int) -> Row:
        if position < SAMPLE_SIZE:
            return self.head[position]
        if position < self._position:
            self._rows, self._position = self._laps(), 0
        row = next(islice(self._rows, position - self._position, None))
        self._position = position + 1
        return row

    def _laps(self) -> Iterator[Row]:
        lap, self.first_lap_size = 0, None
        while True:
            if hasattr(self._source, "set_epoch"):
                self._source.set_epoch(lap)
            size = 0
            for row in self._source:
                size += 1
                yield row
            if not size:
                cause = "ran out and cannot be read again" if lap else "is empty, or has no labelled rows"
                raise ValueError(f"The stream {self._name} {cause}.")
            lap, self.first_lap_size = lap + 1, self.first_lap_size or size


@dataclass
class Source:
    """The new data, or one replay source. `corpus_size` is that of a corpus that is read as a stream."""

    name: str
    rows: RowSet
    collator: Collator
    corpus_size: int | None = None
    is_models_own: bool = False

    def __post_init__(self) -> None:
        if is_stream(self.rows):
            self.rows = Stream(each_row(self.rows), repr(self.name))
        elif size_of(self.rows) == 0:
            raise ValueError(f"{self.name!r} has no rows with labelled tokens. Check its rows and the maximum length.")

    @property
    def size(self) -> int | None:
        return size_of(self.rows)

    @property
    def known_size(self) -> int | None:
        return self.corpus_size or self.size

    def row(self, index: int) -> Row:
        return cast(Indexed, self.rows)[index]

    def sample(self) -> list[Row]:
        if isinstance(self.rows, Stream):
            return self.rows.head
        size = self.size or 0
        return [self.row(int(index)) for index in np.linspace(0, size - 1, min(size, SAMPLE_SIZE))]

    @cached_property
    def fingerprint(self) -> list[int | str | None]:
        """The size and a hash. Rows that are made as they are read, which may be slow, are only sampled."""
        step = math.ceil((self.size or 1) / _MOST_HASHED_ROWS)
        if isinstance(self.rows, Sequence):
            return [self.size, list_digest(self.rows[index] for index in range(0, len(self.rows), step))]
        if isinstance(self.rows, datasets.Dataset):
            return [self.size, _table_digest(self.rows.select(range(0, len(self.rows), step)))]
        with private_rng(0):
            return [self.known_size, digest(self.sample())]


def check_rows_repeat(sources: Sequence[Source], setting: str) -> None:
    """Stored outputs belong to one reading of a row."""
    for source in sources:
        readings: list[Inputs] = []
        for seed in range(2):
            with private_rng(seed):
                readings.append(dict(source.collator(source.sample()[:8])))
        if digest(readings[0]) != digest(readings[1]):
            raise ValueError(
                f"{setting} stores each row's outputs once, but the rows of {source.name!r} are masked or "
                f"augmented at random. Drop {setting}."
            )


def _table_digest(rows: datasets.Dataset) -> str:
    """Of the values, however Arrow has laid them out."""
    parts = []
    for table in rows.with_format("arrow").iter(1000):
        for name in sorted(table.column_names):
            values, lengths = table[name], []
            while hasattr(values.type, "value_field"):
                lengths.append(pc.list_value_length(values).to_numpy().astype(float))
                values = pc.list_flatten(values)
            is_numeric = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
            parts.append(digest([name, lengths, values.to_numpy().astype(float) if is_numeric else values.to_pylist()]))
    return digest(parts)


def shuffled_stream(part: Part, seed: int) -> Part:
    """A large corpus in a random order, so that only the rows which a run draws are ever tokenized."""
    rows = part.rows
    if isinstance(underlying(rows), Sequence) and is_raw(first_row(part)):
        check_rows(part, raw_format)  # These have been read already, so a bad one can still fail early.
    size = size_of(rows) or 0
    order = np.arange(size, dtype=np.min_scalar_type(size))
    np.random.default_rng(seed).shuffle(order)
    shuffled = Rows(rows, indices=order)
    return replace(
        part, rows=RowStream(lambda: shuffled), lines=order if part.lines is None else np.asarray(part.lines)[order]
    )


def tokenized_source(
    part: Part, model: torch.nn.Module, encoder: Encoder, collator: Collator, truncation: Truncation
) -> Source:
    """Tokenize a part's raw rows. Tokenized rows go to the user's collator as they are."""
    if not is_raw(first_row(part)):
        _check_columns(part)
        return Source(part.name, part.rows, collator)

    is_labelled = any(first_row(part).get(column) is not None for column in ("label", "labels"))

    def tokenize(row: Row) -> Row:
        encoded, cut = encoder.truncate(encoder.encode(row, add_eos=True))
        if encoder.kind == "other" and is_labelled and "labels" not in encoded:
            raise ValueError("the row has no 'label', although the first row does.")
        return {"encoded": encoded, "cut": cut}

    def labelled_rows() -> Iterator[Fields]:
        for found in each_row(rewritten(part, tokenize).rows):
            truncation.count(found["cut"], labelled := encoder.labelled_tokens(found["encoded"]) > 0)
            if labelled:
                yield found["encoded"]

    if is_stream(part.rows):
        rows: RowSet = RowStream(labelled_rows, part.rows)
    else:
        rows = spooled_table(labelled_rows(), part.origin, f"Tokenizing {part.name}")
    if encoder.kind == "causal":
        collator = PaddingCollator(encoder.tokenizer.pad_token_id or 0)
    elif encoder.kind == "seq2seq":  # With the model it adds the decoder's inputs, which label smoothing needs.
        collator = DataCollatorForSeq2Seq(encoder.tokenizer, model)
    elif is_labelled:  # Without labels, it is the user's collator that makes them, as for a masked LM.
        collator = cast(Collator, DataCollatorWithPadding(encoder.tokenizer))
    return Source(part.name, rows, collator)


class _Lazy(torch.utils.data.Dataset):
    """Rows that are slow to read, so that a fingerprint only samples them."""

    def __init__(self, rows: RowSet) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return size_of(self.rows) or 0

    def __getitem__(self, index: int) -> Row:
        return cast(Indexed, self.rows)[index]


def processed_source(part: Part, processing: Processing) -> Source:
    """Rows with images, sounds or tags. Their first few are tried whole, and many more without being decoded."""
    part = without_undesirable(with_class_names(part))
    if can_be_read_twice(part.rows):
        check_rows(part, processing.check, _MOST_CHECKED_ROWS)
        check_rows(part, lambda row: processing([row]), 4)
    return Source(part.name, part.rows if is_stream(part.rows) else _Lazy(part.rows), processing)


def _check_columns(part: Part) -> None:
    """Rows in a list or a file, unlike those of a `Dataset`, can each have their own columns."""
    if isinstance(part.rows, Sequence) and isinstance(part.rows[0], Mapping):
        needed = {"input_ids", "label", "labels"} & part.rows[0].keys()
        for index, row in enumerate(part.rows):
            if missing := [column for column in needed if row.get(column) is None]:
                raise ValueError(f"{part.where(index)}: the row has no {missing[0]!r}, although the first row does.")
