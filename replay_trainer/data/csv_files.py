"""Reads rows from CSV and TSV files, whether saved by a spreadsheet or typed by hand."""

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

# The delimiters to try for each suffix, in order of preference.
DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}
_JSON_CELLS = {"messages", "conversations", "choices", "schema", "input_ids", "attention_mask", "segments"}
_MAY_HOLD_OBJECTS = {"answers", "system", "contents", "systeminstruction", "system_instruction"}
_MAY_HOLD_OBJECTS |= {"conversation", "preferred_output", "non_preferred_output"}
_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role["']|content["']|from["']\s*:\s*["'](human|gpt|system))""")
_ONE_ANSWER = re.compile(r"""\s*\{\s*["'](role|from)["']\s*:\s*["'](assistant|gpt)["']""")
_OBJECTS = re.compile(r"""\s*(\[\s*)?\{\s*["'](text|type|answer_start|role|parts|content)["']\s*:""")
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_FENCE = "```"  # A table copied from Markdown may still be inside its code fence.
_MAX_TITLE_LINES = 50


class _Header(NamedTuple):
    line: int
    delimiter: str
    columns: list[str]


def csv_rows(path: Path, open_file: Callable[[], IO[str]], delimiters: str) -> Iterator[tuple[int, Fields]]:
    """Yield the line number and the row for each row of a CSV or TSV file.

    Args:
        path: Names the file in errors and warnings.
        open_file: Opens the file. It is called more than once.
        delimiters: The characters that may separate the cells.
    """
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    with open_file() as file:
        head = list(islice(file, _MAX_TITLE_LINES))
    header = _find_header(path, head, delimiters)
    index, delimiter, columns = header

    def body() -> Iterator[str]:
        with open_file() as file:
            lines = islice(file, index + 1, None)
            yield from _without_closing_fence(lines) if head[0].startswith(_FENCE) else lines

    # A completion's leading space matters, so spaces after separators go only if the header has them too.
    has_spaces = f"{delimiter} " in head[index].rstrip()
    is_unquoted = delimiter == "\t" and _has_literal_quotes(header, body)
    quoting: Literal[0, 3] = csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL
    reader = csv.reader(body(), delimiter=delimiter, strict=True, skipinitialspace=has_spaces, quoting=quoting)
    line = index + 2
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise csv.Error(f"more cells than the header's {len(columns)}; quote text that contains {delimiter!r}")
            row = {name: cell for name, cell in zip(columns, cells, strict=False) if cell.strip()}
            if list(map(column_name, cells)) == columns:
                warnings.warn(f"{path}, line {line} repeats the header, and is left out.", stacklevel=2)
            elif row:
                # With an empty prompt, the choices are compared as whole sentences.
                blank = {"prompt": ""} if "prompt" in columns and "choices" in row else {}
                named = {name: _decode_cell(column_name(name), cell) for name, cell in row.items() if name.strip()}
                unnamed = {f"column {number}": cell for number, cell in _unnamed_cells(columns, cells)}
                yield line, blank | named | unnamed
            line = index + 2 + reader.line_num
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}.") from None


def _unnamed_cells(columns: list[str], cells: list[str]) -> Iterator[tuple[int, str]]:
    """Yield the column number and text of cells under a blank header, except the row numbers of pandas and R."""
    for number, (name, cell) in enumerate(zip(columns, cells, strict=False), 1):
        if not name.strip() and cell.strip() and not cell.strip().isdecimal():
            yield number, cell


def _without_closing_fence(lines: Iterator[str]) -> Iterator[str]:
    """Yield the lines without a closing Markdown fence. A fence with more text after it is inside a cell, and stays."""
    pending: list[str] = []
    for line in lines:
        if line.strip():
            yield from pending
            pending.clear()
        if line.strip() == _FENCE or (pending and not line.strip()):
            pending.append(line)
        else:
            yield line


def _has_literal_quotes(header: _Header, body: Callable[[], Iterator[str]]) -> bool:
    """Return whether the quotes in a TSV file are ordinary characters, as they are in most TSV files.

    They are if every line has all its cells, and some cell begins with a quote that does not enclose it.
    """
    has_stray_quote = False
    for line in body():
        cells = line.rstrip("\n").split("\t")
        if line.strip() and len(cells) != len(header.columns):
            return False
        has_stray_quote |= any(cell.startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells)
    if not has_stray_quote or len(header.columns) > 1:
        return has_stray_quote
    # With one column every line has all its cells, so test instead whether the file parses with quoting.
    try:
        multiline = sum("\n" in "".join(cells) for cells in csv.reader(body(), delimiter="\t", strict=True))
    except csv.Error:
        return True
    warnings.warn(f"{multiline} quoted texts of a one-column TSV file span lines, and are one row each.", stacklevel=3)
    return False


def _find_header(path: Path, lines: list[str], delimiters: str) -> _Header:
    """Return the first line that names a content column, unless the lines above it look like data, not a title."""

    def cells(line: str, delimiter: str) -> list[str]:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])

    def count_known(names: list[str]) -> int:
        return sum(column_name(name) in KNOWN_COLUMNS for name in names)

    def filled_cells(line: str, delimiter: str) -> list[str]:
        return [cell for cell in cells(line, delimiter) if cell.strip() and not line.startswith((_FENCE, "#", "sep="))]

    for index, line in enumerate(lines):
        delimiter = max(
            delimiters, key=lambda candidate: (count_known(cells(line, candidate)), len(cells(line, candidate)))
        )
        names = filled_cells(line.lstrip("#"), delimiter)
        if not any(column_name(name) in CONTENT_COLUMNS for name in names):
            continue
        above = [filled_cells(earlier, delimiter) for earlier in lines[:index]]
        is_as_wide_above = bool(above) and len(above[-1]) >= len(names)
        is_data_above = is_as_wide_above and (len(names) > 1 or sum(map(bool, above)) > 1)
        is_clearly_header = len(names) > 1 and count_known(names) == len(names)
        if is_data_above and not is_clearly_header:
            continue
        if any(above):
            warnings.warn(f"{path}: the header is on line {index + 1}, and what is above it is a title.", stacklevel=3)
        return _Header(index, delimiter, distinct_columns(f"{path}, line {index + 1}", cells(line, delimiter)))
    first = next((line for line in lines if line.strip()), "")
    names = max((cells(first, candidate) for candidate in delimiters), key=len)
    raise ValueError(
        f"{path} has no header row with a known column: it begins with {names!r:.200}. Name a column text, messages, "
        "prompt, completion, question, answer or the like."
    )


def _decode_cell(column: str, cell: str) -> object:
    """Parse a cell as JSON if its column and its first characters call for that. Any other cell stays text."""
    is_json = (
        column in _JSON_CELLS
        or (column in ("prompt", "completion", "chosen", "rejected") and _TURNS.match(cell))
        or (column in ("chosen", "rejected") and _ONE_ANSWER.match(cell))
        or (column in _MAY_HOLD_OBJECTS and _OBJECTS.match(cell))
    )
    may_be_json = (column == "history" and cell.lstrip().startswith("[")) or column == "labels"
    if not (is_json or may_be_json):
        return cell
    try:
        return json.loads(cell)
    except json.JSONDecodeError as error:
        if may_be_json and not re.match(r"\s*\[\s*[-\d\['\"]", cell):
            return cell
        raise csv.Error(f"the {column!r} cell must hold JSON, with double quotes ({error.msg})") from None
