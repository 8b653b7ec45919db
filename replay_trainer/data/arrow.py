"""Stores rows in Arrow without changing their values' types. Large tables go to the `datasets` cache on disk."""

import hashlib
import json
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import TypeAlias

import datasets
from tqdm.auto import tqdm

from replay_trainer.data.columns import Fields, Row
from replay_trainer.files import canonical_json

_MAX_CHARACTERS_IN_MEMORY = 4_000_000
_BATCH_ROWS = 200
_VALUE_TYPES: dict[object, str] = {None: "null", str: "string", bool: "bool", int: "int64", float: "float64"}
_MIXED = "mixed"
# The inferred type of a column: a Python type, `[kind]` for a list, (key, kind) pairs for a dict, `_MIXED` for values
# that must be stored as JSON, or None if only nulls have been seen.
Kind: TypeAlias = "type | list[Kind] | tuple[tuple[str, Kind], ...] | str | None"
# These columns are compared or trained on as text, so a 4 among floats must not become 4.0.
_TEXT_COLUMNS = ("answer", "choices", "completion", "output", "response")


def arrow_table(rows: Callable[[], Iterable[Row]], origin: str) -> datasets.Dataset:
    """Build a `Dataset` from rows, inferring the type of each column.

    Args:
        rows: Returns the rows. It is called once to find the types and a hash, and again if the table is large and
            not yet cached.
        origin: Names the data in errors and warnings.
    """
    kinds: dict[str, Kind] = {}
    kept: list[Row] = []
    content_hash = hashlib.sha256()
    size = 0
    for row in rows():
        for column, value in row.items():
            kinds[column] = _merge_kinds(kinds.get(column), _kind(value), int_to_float=column not in _TEXT_COLUMNS)
        text = canonical_json([list(row.items())], sort_keys=False)
        content_hash.update(text.encode())
        size += len(text)
        if size <= _MAX_CHARACTERS_IN_MEMORY:
            kept.append(row)
    rounded: set[str] = set()

    def to_record(row: Row) -> Fields:
        return {
            column: _encode_value(row.get(column), kind, partial(rounded.add, column)) for column, kind in kinds.items()
        }

    features = {column: _feature(kind) for column, kind in kinds.items()}
    is_small = size <= _MAX_CHARACTERS_IN_MEMORY
    if is_small or None in features.values():
        records = [to_record(row) for row in (kept if is_small else rows())]
        table = _in_memory(records, features, origin)
    else:
        key = hashlib.sha256(f"{content_hash.hexdigest()} {features}".encode()).hexdigest()[:32]
        with warnings.catch_warnings(action="ignore"):  # The first pass has already raised them.
            table = datasets.Dataset.from_generator(
                lambda: map(to_record, rows()),
                datasets.Features(**features),
                fingerprint=key,
                writer_batch_size=_BATCH_ROWS,
            )
    if rounded:
        warnings.warn(
            f"{origin}: {sorted(rounded)} need the JSON type of `datasets`, which changes the last digit of some of "
            "their floats. Replay and retention data given by its path is read exactly.",
            stacklevel=3,
        )
    return table


def spooled_table(rows: Iterable[Row], origin: str, title: str) -> datasets.Dataset:
    """Build a `Dataset` from rows that are costly to produce, by writing them once to a temporary file."""
    with tempfile.TemporaryFile("w+", encoding="utf-8") as spool:
        hidden = not datasets.is_progress_bar_enabled()
        for row in tqdm(rows, desc=title, unit=" rows", delay=2, leave=False, disable=hidden):
            print(json.dumps(row, default=lambda value: value.tolist()), file=spool)

        def read() -> Iterator[Row]:
            spool.seek(0)
            return map(json.loads, spool)

        return arrow_table(read, origin)


def _in_memory(records: list[Fields], features: dict[str, object], origin: str) -> datasets.Dataset:
    """Build an in-memory `Dataset`. Where a feature is None, as for arrays and images, `datasets` infers it."""
    columns = {column: [record[column] for record in records] for column in features}
    others = {column: columns[column] for column, feature in features.items() if feature is None}
    try:
        inferred = datasets.Dataset.from_dict(others).features
        return datasets.Dataset.from_dict(columns, datasets.Features(**features | inferred))
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{origin}: a column mixes types ({error}). Give each format its own file.") from None


def _kind(value: object) -> Kind:
    """Return the `Kind` of one value."""
    if isinstance(value, list):
        types = set(map(type, value))
        entries = types - {type(None)} if types.isdisjoint((list, dict)) else map(_kind, value)
        return [reduce(_merge_kinds, entries, None)]
    if isinstance(value, dict):
        # Arrow uses null for a key that a row lacks, so a real null can only be kept as JSON.
        has_null = not value or any(entry is None for entry in value.values())
        return _MIXED if has_null else tuple((key, _kind(entry)) for key, entry in value.items())
    return None if value is None else type(value)


def _merge_kinds(first: Kind, second: Kind, int_to_float: bool = True) -> Kind:
    """Return a kind that can hold the values of both. With `int_to_float`, int and float merge to float."""
    if first is None or second is None or first == second:
        return second if first is None else first
    if isinstance(first, list) and isinstance(second, list):
        return [_merge_kinds(first[0], second[0], int_to_float)]
    if isinstance(first, tuple) and isinstance(second, tuple) and list(dict(first)) == list(dict(second)):
        return tuple(
            (key, _merge_kinds(a, b, int_to_float=False)) for (key, a), (_, b) in zip(first, second, strict=True)
        )
    for kind in (first, second):
        if _feature(kind) is None:
            return kind
    return float if int_to_float and (first, second) in ((int, float), (float, int)) else _MIXED


def _feature(kind: Kind) -> object:
    """Return the `datasets` feature for a kind, or None if `datasets` must infer it."""
    if isinstance(kind, list):
        entry_feature = _feature(kind[0])
        return None if entry_feature is None else datasets.List(entry_feature)
    if isinstance(kind, tuple):
        fields = {key: _feature(entry) for key, entry in kind}
        return None if None in fields.values() else fields
    if kind == _MIXED:
        return datasets.Json()
    return datasets.Value(_VALUE_TYPES[kind]) if kind in _VALUE_TYPES else None


def _encode_value(value: object, kind: Kind, on_rounding: Callable[..., None]) -> object:
    """Return a value as it is given to `datasets`, and call `on_rounding` if it will not be read back exactly.

    Mixed values are serialized here, because `datasets` would parse the string "1.50" in a JSON column as a number.
    """
    if value is None or isinstance(kind, type) or kind in ([int], [float], [str]):
        return value
    if kind == _MIXED:
        text = json.dumps(value, ensure_ascii=False)
        if datasets.Json().decode_example(text) != value:
            on_rounding()
        return text
    if isinstance(kind, list) and isinstance(value, list):
        return [_encode_value(entry, kind[0], on_rounding) for entry in value]
    if isinstance(kind, tuple) and isinstance(value, dict):
        return {key: _encode_value(value.get(key), entry, on_rounding) for key, entry in kind}
    return value


class FileRows(Sequence[Row]):
    """The rows of text files, each stored as JSON so that it keeps its own columns and types.

    Attributes:
        columns: The columns that any row has.
        lines: The line number of each row.
    """

    def __init__(self, numbered_rows: Callable[[], Iterable[tuple[int, Row]]], origin: str) -> None:
        self.columns: set[str] = set()

        def stored() -> Iterator[Row]:
            for line, row in numbered_rows():
                self.columns.update(row)
                yield {"line": line, "row": json.dumps(row)}

        table = arrow_table(stored, origin)
        self.lines = table.data["line"].to_numpy() if len(table) else []
        self._table = table.data

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Row:  # type: ignore[override]
        return json.loads(self._table.fast_slice(range(len(self))[index], 1)["row"][0].as_py())

    def __iter__(self) -> Iterator[Row]:
        for batch in self._table.to_batches():
            yield from map(json.loads, batch["row"].to_pylist())


def without_added_nulls(value: object, feature: object) -> object:
    """Return a value without the nulls that Arrow adds to give all dicts of a column the same keys."""
    if isinstance(feature, Mapping) and isinstance(value, Mapping):
        return {key: without_added_nulls(entry, feature.get(key)) for key, entry in value.items() if entry is not None}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [without_added_nulls(entry, feature.feature) for entry in value]
    return value
