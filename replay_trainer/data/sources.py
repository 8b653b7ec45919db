"""Tokenizes a `Part` into a `Source`, whose rows are ready to collate, and counts the rows that are truncated."""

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
from replay_trainer.data.processing import MediaCollator, with_class_names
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
    map_rows,
    size_of,
    underlying,
)
from replay_trainer.data.standardizing import without_undesirable
from replay_trainer.data.tokenizing import Encoder, PaddingCollator, is_raw, raw_format
from replay_trainer.files import digest, list_digest
from replay_trainer.scoped import private_rng

SAMPLE_SIZE = 128
_MAX_HASHED_ROWS = 100_000
_MAX_CHECKED_ROWS = 10_000
# A replay source with more rows than this is prepared as it is drawn, not beforehand.
MAX_PREPARED_ROWS = 50_000
Inputs = Mapping[str, Any]  # Mostly tensors, but a collator may add anything.
Collator = Callable[[list[Row]], Inputs]


@dataclass
class Truncation:
    """Counts a source's rows that were truncated or had no labelled token. For a stream, counts grow as it is read."""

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
        """Return a warning about the truncated and dropped rows, or None if there are none."""
        clauses = []
        if self.cut:
            clauses.append(f"{self.cut:,} were cut to {self.max_length:,} tokens")
        if self.unlabelled:
            clauses.append(f"{self.unlabelled:,} had no labelled tokens and were left out")
        return f"Of {self.rows:,} rows of {self.name}, {' and '.join(clauses)}." if clauses else None


class Stream:
    """Gives a stream's rows by position, and restarts it when it ends. Going backwards reads it again.

    Attributes:
        head: The first `SAMPLE_SIZE` rows, kept so that sampling does not use up a one-shot iterator.
        first_epoch_size: The number of rows in the stream, once it has been read to its end.
    """

    def __init__(self, rows: Iterable[Row], name: str) -> None:
        self._source = rows
        self._name = name
        self._rows = self._repeat()
        self.head = list(islice(self._rows, SAMPLE_SIZE))
        self._position = SAMPLE_SIZE

    def __getitem__(self, position: int) -> Row:
        if position < SAMPLE_SIZE:
            return self.head[position]
        if position < self._position:
            self._rows = self._repeat()
            self._position = 0
        row = next(islice(self._rows, position - self._position, None))
        self._position = position + 1
        return row

    def _repeat(self) -> Iterator[Row]:
        lap = 0
        self.first_epoch_size: int | None = None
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
            lap += 1
            self.first_epoch_size = self.first_epoch_size or size


@dataclass
class Source:
    """The new data, or one replay source, with the collator for its rows.

    Attributes:
        corpus_size: The number of rows in a large corpus that is read as a stream.
        is_self_generated: Whether the model generated the rows itself, for self-replay.
    """

    name: str
    rows: RowSet
    collator: Collator
    corpus_size: int | None = None
    is_self_generated: bool = False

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
        """Return up to `SAMPLE_SIZE` evenly spaced rows, or the first rows of a stream."""
        if isinstance(self.rows, Stream):
            return self.rows.head
        size = self.size or 0
        return [self.row(int(index)) for index in np.linspace(0, size - 1, min(size, SAMPLE_SIZE))]

    @cached_property
    def fingerprint(self) -> list[int | str | None]:
        """The size and a hash of the rows. Rows that are produced as they are read may be slow, so are sampled."""
        step = math.ceil((self.size or 1) / _MAX_HASHED_ROWS)
        if isinstance(self.rows, Sequence):
            return [self.size, list_digest(self.rows[index] for index in range(0, len(self.rows), step))]
        if isinstance(self.rows, datasets.Dataset):
            return [self.size, _table_digest(self.rows.select(range(0, len(self.rows), step)))]
        with private_rng(0):
            return [self.known_size, digest(self.sample())]


def check_rows_deterministic(sources: Sequence[Source], setting: str) -> None:
    """Raise if collating the same rows twice gives different inputs, since `setting` stores outputs for each row."""
    for source in sources:
        batches: list[Inputs] = []
        for seed in range(2):
            with private_rng(seed):
                batches.append(dict(source.collator(source.sample()[:8])))
        if digest(batches[0]) != digest(batches[1]):
            raise ValueError(
                f"{setting} stores each row's outputs once, but the rows of {source.name!r} are masked or "
                f"augmented at random. Drop {setting}."
            )


def _table_digest(rows: datasets.Dataset) -> str:
    """Return a hash of a dataset's values that does not depend on their layout in Arrow."""
    parts = []
    for table in rows.with_format("arrow").iter(1000):
        for name in sorted(table.column_names):
            values = table[name]
            lengths = []
            while hasattr(values.type, "value_field"):
                lengths.append(pc.list_value_length(values).to_numpy().astype(float))
                values = pc.list_flatten(values)
            is_numeric = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
            parts.append(digest([name, lengths, values.to_numpy().astype(float) if is_numeric else values.to_pylist()]))
    return digest(parts)


def shuffled_stream(part: Part, seed: int) -> Part:
    """Return a large corpus as a shuffled stream, so that only the rows that a run draws are tokenized."""
    rows = part.rows
    if isinstance(underlying(rows), Sequence) and is_raw(first_row(part)):
        check_rows(part, raw_format)  # The rows are already loaded, so a bad one can be reported before training.
    size = size_of(rows) or 0
    order = np.arange(size, dtype=np.min_scalar_type(size))
    np.random.default_rng(seed).shuffle(order)
    shuffled = Rows(rows, indices=order)
    lines = order if part.lines is None else np.asarray(part.lines)[order]
    return replace(part, rows=RowStream(lambda: shuffled), lines=lines)


def tokenized_source(
    part: Part, model: torch.nn.Module, encoder: Encoder, collator: Collator, truncation: Truncation
) -> Source:
    """Tokenize and truncate a part's rows, and drop those without a labelled token.

    Args:
        part: Rows in a standard format, or rows that are already tokenized.
        model: The model to be trained.
        encoder: Tokenizes rows for that model.
        collator: The user's collator. It is used for rows that are already tokenized, and for unlabelled text.
        truncation: Updated with the counts of truncated and dropped rows.
    """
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
        for result in each_row(map_rows(part, tokenize).rows):
            has_labels = encoder.labelled_tokens(result["encoded"]) > 0
            truncation.count(result["cut"], has_labels)
            if has_labels:
                yield result["encoded"]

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


class _LazyRows(torch.utils.data.Dataset):
    """Wraps rows that are slow to read. It is not a `Sequence`, so `Source.fingerprint` only samples it."""

    def __init__(self, rows: RowSet) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return size_of(self.rows) or 0

    def __getitem__(self, index: int) -> Row:
        return cast(Indexed, self.rows)[index]


def processed_source(part: Part, processing: MediaCollator) -> Source:
    """Return a source of rows with images, audio or tags, which are processed as they are collated.

    To fail early, the first four rows are processed now, and many more are checked without decoding their media.
    """
    part = without_undesirable(with_class_names(part))
    if can_be_read_twice(part.rows):
        check_rows(part, processing.check, _MAX_CHECKED_ROWS)
        check_rows(part, lambda row: processing([row]), 4)
    return Source(part.name, part.rows if is_stream(part.rows) else _LazyRows(part.rows), processing)


def _check_columns(part: Part) -> None:
    """Raise if a row of a list or a file lacks the `input_ids` or labels that the first row has."""
    if isinstance(part.rows, Sequence) and isinstance(part.rows[0], Mapping):
        needed = {"input_ids", "label", "labels"} & part.rows[0].keys()
        for index, row in enumerate(part.rows):
            if missing := [column for column in needed if row.get(column) is None]:
                raise ValueError(f"{part.where(index)}: the row has no {missing[0]!r}, although the first row does.")
