"""Rows into Arrow, with each value's type kept. A table past a few megabytes lies in the `datasets` cache."""

import hashlib
import json
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import TypeAlias

import datasets
from tqdm.auto import tqdm

from replay_trainer.data.columns import Fields, Row
from replay_trainer.files import canonical_json

_MOST_IN_MEMORY = 4_000_000  # Characters.
_BATCH_ROWS = 200
_VALUE_TYPES: dict[object, str] = {None: "null", str: "string", bool: "bool", int: "int64", float: "float64"}
_MIXED = "mixed"
# A type, a list of one kind, an object's (key, kind) pairs, or `_MIXED`. None says nothing yet.
Kind: TypeAlias = "type | list[Kind] | tuple[tuple[str, Kind], ...] | str | None"
# Here a 4 among decimals is compared or learned as text, and must not become 4.0.
_WORDED_COLUMNS = ("answer", "choices", "completion", "output", "response")


def arrow_table(rows: Callable[[], Iterable[Row]], origin: str) -> datasets.Dataset:
    """`rows` is called once for the columns' types and a hash, and again if the table is large and not yet cached."""
    kinds: dict[str, Kind] = {}
    kept: list[Row] = []
    content, size = hashlib.sha256(), 0
    for row in rows():
        for column, value in row.items():
            kinds[column] = _joined(kinds.get(column), _kind(value), column not in _WORDED_COLUMNS)
        text = canonical_json([list(row.items())], sort_keys=False)
        content.update(text.encode())
        size += len(text)
        kept += [row] * (size <= _MOST_IN_MEMORY)
    rounded: set[str] = set()

    def stored(row: Row) -> Fields:
        return {
            column: _stored(row.get(column), kind, lambda c=column: rounded.add(c)) for column, kind in kinds.items()
        }

    features = {column: _feature(kind) for column, kind in kinds.items()}
    if size <= _MOST_IN_MEMORY or None in features.values():
        records = [stored(row) for row in (kept if size <= _MOST_IN_MEMORY else rows())]
        table = _in_memory(records, features, origin)
    else:
        key = hashlib.sha256(f"{content.hexdigest()} {features}".encode()).hexdigest()[:32]
        with warnings.catch_warnings(action="ignore"):  # The first reading has given them.
            table = datasets.Dataset.from_generator(
                lambda: map(stored, rows()),
                datasets.Features(**features),
                fingerprint=key,
                writer_batch_size=_BATCH_ROWS,
            )
    if rounded:
        warnings.warn(
            f"{origin}: {sorted(rounded)} need the JSON type of `datasets`, which reads some of their decimals back "
            "with another last digit. Replay and retention data given by its path is read exactly.",
            stacklevel=3,
        )
    return table


def spooled_table(rows: Iterable[Row], origin: str, title: str) -> datasets.Dataset:
    """For rows that are costly to make, and so are made once."""
    with tempfile.TemporaryFile("w+", encoding="utf-8") as spool:
        hidden = not datasets.is_progress_bar_enabled()
        for row in tqdm(rows, desc=title, unit=" rows", delay=2, leave=False, disable=hidden):
            print(json.dumps(row, default=lambda value: value.tolist()), file=spool)

        def read() -> Iterator[Row]:
            spool.seek(0)
            return map(json.loads, spool)

        return arrow_table(read, origin)


def _in_memory(records: list[Fields], features: dict[str, object], origin: str) -> datasets.Dataset:
    """`datasets` finds the type of arrays, images and other objects, for which `features` has None."""
    columns = {column: [record[column] for record in records] for column in features}
    others = {column: columns[column] for column, feature in features.items() if feature is None}
    try:
        found = datasets.Dataset.from_dict(others).features
        return datasets.Dataset.from_dict(columns, datasets.Features(**features | found))
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{origin}: a column mixes types ({error}). Give each format its own file.") from None


def _kind(value: object) -> Kind:
    if isinstance(value, list):
        types = set(map(type, value))
        entries = types - {type(None)} if types.isdisjoint((list, dict)) else map(_kind, value)
        return [reduce(_joined, entries, None)]
    if isinstance(value, dict):  # Arrow's own nulls stand for keys that a row lacks, so a real one needs JSON.
        has_null = not value or any(entry is None for entry in value.values())
        return _MIXED if has_null else tuple((key, _kind(entry)) for key, entry in value.items())
    return None if value is None else type(value)


def _joined(first: Kind, second: Kind, widens: bool = True) -> Kind:
    if first is None or second is None or first == second:
        return second if first is None else first
    if isinstance(first, list) and isinstance(second, list):
        return [_joined(first[0], second[0], widens)]
    if isinstance(first, tuple) and isinstance(second, tuple) and list(dict(first)) == list(dict(second)):
        return tuple((key, _joined(a, b, False)) for (key, a), (_, b) in zip(first, second, strict=True))
    for kind in (first, second):
        if _feature(kind) is None:
            return kind
    return float if widens and (first, second) in ((int, float), (float, int)) else _MIXED


def _feature(kind: Kind) -> object:
    if isinstance(kind, list):
        return (entry := _feature(kind[0])) and datasets.List(entry)
    if isinstance(kind, tuple):
        fields = {key: _feature(entry) for key, entry in kind}
        return None if None in fields.values() else fields
    name = _VALUE_TYPES.get(kind)
    return datasets.Json() if kind == _MIXED else name and datasets.Value(name)


def _stored(value: object, kind: Kind, on_rounding: Callable[..., None]) -> object:
    """Left to itself, `datasets` would take the text "1.50" in a JSON column for a number."""
    if value is None or isinstance(kind, type) or kind in ([int], [float], [str]):
        return value
    if kind == _MIXED:
        text = json.dumps(value, ensure_ascii=False)
        if datasets.Json().decode_example(text) != value:
            on_rounding()
        return text
    if isinstance(kind, list) and isinstance(value, list):
        return [_stored(entry, kind[0], on_rounding) for entry in value]
    if isinstance(kind, tuple) and isinstance(value, dict):
        return {key: _stored(value.get(key), entry, on_rounding) for key, entry in kind}
    return value


class FileRows(Sequence[Row]):
    """A text file's rows, each kept as JSON so that it has its own columns and types. `lines` are their numbers."""

    def __init__(self, numbered: Callable[[], Iterable[tuple[int, Row]]], origin: str) -> None:
        self.columns: set[str] = set()

        def stored() -> Iterator[Row]:
            for line, row in numbered():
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


def without_padding(value: object, feature: object) -> object:
    """Without the nulls by which Arrow gives all of a column's objects the same keys."""
    if isinstance(feature, Mapping) and isinstance(value, Mapping):
        return {key: without_padding(entry, feature.get(key)) for key, entry in value.items() if entry is not None}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [without_padding(entry, feature.feature) for entry in value]
    return value
