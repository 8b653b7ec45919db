"""Rows from CSV and TSV files, as spreadsheets save them and as people type them."""

import csv
import json
import re
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Literal, NamedTuple

from replay_trainer.data.columns import (
    CONTENT_COLUMNS,
    KNOWN_COLUMNS,
    MAX_ROW_CHARACTERS,
    Fields,
    column_name,
    distinct_columns,
)

DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}
_JSON_CELLS = {"messages", "conversations", "choices", "schema", "input_ids", "attention_mask", "segments"}
_MAY_HOLD_OBJECTS = {"answers", "system", "contents", "systeminstruction", "system_instruction"}
_MAY_HOLD_OBJECTS |= {"conversation", "preferred_output", "non_preferred_output"}
_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role["']|content["']|from["']\s*:\s*["'](human|gpt|system))""")
_ONE_ANSWER = re.compile(r"""\s*\{\s*["'](role|from)["']\s*:\s*["'](assistant|gpt)["']""")
_OBJECTS = re.compile(r"""\s*(\[\s*)?\{\s*["'](text|type|answer_start|role|parts|content)["']\s*:""")
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_FENCE = "```"
_MOST_TITLE_LINES = 50


class _Header(NamedTuple):
    line: int
    delimiter: str
    columns: list[str]


def table_rows(path: Path, opened: Callable[[], IO[str]], delimiters: str) -> Iterator[tuple[int, Fields]]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    with opened() as file:
        head = list(islice(file, _MOST_TITLE_LINES))
    header = index, delimiter, columns = _find_header(path, head, delimiters)

    def body() -> Iterator[str]:
        with opened() as file:
            lines = islice(file, index + 1, None)
            yield from _within_fence(lines) if head[0].startswith(_FENCE) else lines

    # A completion's leading space matters, so spaces after separators go only if the header has them too.
    is_spaced = f"{delimiter} " in head[index].rstrip()
    quoting: Literal[0, 3] = (
        csv.QUOTE_NONE if delimiter == "\t" and _has_plain_quotes(header, body) else csv.QUOTE_MINIMAL
    )
    reader = csv.reader(body(), delimiter=delimiter, strict=True, skipinitialspace=is_spaced, quoting=quoting)
    line = index + 2
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise csv.Error(f"more cells than the header's {len(columns)}; quote text that contains {delimiter!r}")
            row = {name: cell for name, cell in zip(columns, cells, strict=False) if cell.strip()}
            if list(map(column_name, cells)) == columns:
                warnings.warn(f"{path}, line {line} repeats the header, and is left out.", stacklevel=2)
            elif row:
                blank = {"prompt": ""} if "prompt" in columns and "choices" in row else {}  # Sentences to compare.
                named = {name: _decode_cell(column_name(name), cell) for name, cell in row.items() if name.strip()}
                unnamed = {f"column {at}": cell for at, cell in _unnamed_cells(columns, cells)}
                yield line, blank | named | unnamed
            line = index + 2 + reader.line_num
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}.") from None


def _unnamed_cells(columns: list[str], cells: list[str]) -> Iterator[tuple[int, str]]:
    """Those under a blank header, but for the row numbers that pandas and R write there."""
    for place, (name, cell) in enumerate(zip(columns, cells, strict=False), 1):
        if not name.strip() and cell.strip() and not cell.strip().isdecimal():
            yield place, cell


def _within_fence(lines: Iterator[str]) -> Iterator[str]:
    """Without the fence that closes a table copied from Markdown. One inside a cell has further lines after it."""
    held: list[str] = []
    for line in lines:
        if line.strip():
            yield from held
            held.clear()
        if line.strip() == _FENCE or (held and not line.strip()):
            held.append(line)
        else:
            yield line


def _has_plain_quotes(header: _Header, body: Callable[[], Iterator[str]]) -> bool:
    """Most TSV files quote nothing. Such a file has all its cells on each line, and a quote that encloses no cell."""
    has_stray_quote = False
    for line in body():
        cells = line.rstrip("\n").split("\t")
        if line.strip() and len(cells) != len(header.columns):
            return False
        has_stray_quote |= any(cell.startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells)
    if not has_stray_quote or len(header.columns) > 1:
        return has_stray_quote
    try:  # With one column, every line has all its cells.
        merged = sum("\n" in "".join(cells) for cells in csv.reader(body(), delimiter="\t", strict=True))
    except csv.Error:
        return True
    warnings.warn(f"{merged} quoted texts of a one-column TSV file span lines, and are one row each.", stacklevel=3)
    return False


def _find_header(path: Path, lines: list[str], delimiters: str) -> _Header:
    """The first line that names a column we know, unless what stands above it is more like a table than a title."""

    def cells(line: str, delimiter: str) -> list[str]:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])

    def known(names: list[str]) -> int:
        return sum(column_name(name) in KNOWN_COLUMNS for name in names)

    def filled(line: str, delimiter: str) -> list[str]:
        return [cell for cell in cells(line, delimiter) if cell.strip() and not line.startswith((_FENCE, "#", "sep="))]

    for index, line in enumerate(lines):
        delimiter = max(delimiters, key=lambda mark: (known(cells(line, mark)), len(cells(line, mark))))
        names = filled(line.lstrip("#"), delimiter)
        if not any(column_name(name) in CONTENT_COLUMNS for name in names):
            continue
        above = [filled(earlier, delimiter) for earlier in lines[:index]]
        is_row_above = bool(above) and len(above[-1]) >= len(names) and (len(names) > 1 or sum(map(bool, above)) > 1)
        if is_row_above and not known(names) == len(names) > 1:
            continue
        if any(above):
            warnings.warn(f"{path}: the header is on line {index + 1}, and what is above it is a title.", stacklevel=3)
        return _Header(index, delimiter, distinct_columns(f"{path}, line {index + 1}", cells(line, delimiter)))
    first = next((line for line in lines if line.strip()), "")
    names = max((cells(first, mark) for mark in delimiters), key=len)
    raise ValueError(
        f"{path} has no header row that we know: it begins with {names!r:.200}. Name a column text, messages, prompt, "
        "completion, question, answer or the like."
    )


def _decode_cell(column: str, cell: str) -> object:
    """Any other cell stays text."""
    is_json = column in _JSON_CELLS or (column in ("prompt", "completion", "chosen", "rejected") and _TURNS.match(cell))
    is_json = is_json or (column in ("chosen", "rejected") and _ONE_ANSWER.match(cell))
    may_be_json = (column == "history" and cell.lstrip().startswith("[")) or column == "labels"
    is_json = is_json or (column in _MAY_HOLD_OBJECTS and bool(_OBJECTS.match(cell)))
    if not (is_json or may_be_json):
        return cell
    try:
        return json.loads(cell)
    except json.JSONDecodeError as error:
        if may_be_json and not re.match(r"\s*\[\s*[-\d\['\"]", cell):
            return cell
        raise csv.Error(f"the {column!r} cell must hold JSON, with double quotes ({error.msg})") from None
