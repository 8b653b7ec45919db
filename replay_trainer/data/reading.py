"""Rows from the text files that people save and type, each with its line number."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]

_CONTENT_COLUMNS = {"text", "messages", "prompt", "completion", "input_ids", "choices", "answer", "label", "labels"}
_CONTENT_COLUMNS |= {"conversations", "instruction", "question"}
_OTHER_COLUMNS = {"source", "slice", "metric", "is_target", "document", "pattern", "schema", "text_pair"}
_COLUMNS = _CONTENT_COLUMNS | _OTHER_COLUMNS | {"max_new_tokens", "input", "output", "response", "system", "tools"}
_JSON_CELLS = {"messages", "conversations", "history", "choices", "schema", "input_ids", "attention_mask", "labels"}
_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}
TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")


def column_name(name: str) -> str:
    """The standard spelling of a column we know, and any other name unchanged."""
    folded = name.strip().lower().replace(" ", "_")
    return folded if folded in _COLUMNS else name


def read_file(path: Path) -> Iterator[tuple[int, Row]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    suffix = path.suffix.lower()
    if suffix == ".txt":
        return ((number, {"text": line}) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    if suffix in _DELIMITERS:
        return _table_rows(path, text, _DELIMITERS[suffix])
    return _json_rows(path, text)


def _json_rows(path: Path, text: str) -> Iterator[tuple[int, Row]]:
    """JSON objects one after another, or in one array."""
    decoder = json.JSONDecoder()
    in_array = text.lstrip().startswith("[")
    position, line, counted_to, closed = text.find("[") + 1 if in_array else 0, 1, 0, False
    while position < len(text):
        if text[position].isspace() or text[position] == ",":
            position += 1
            continue
        if in_array and not closed and text[position] == "]":
            position, closed = position + 1, True
            continue
        line, counted_to = line + text.count("\n", counted_to, position), position
        try:
            row, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {line}: not valid JSON ({error.msg}). Fix or remove the row.") from None
        if not isinstance(row, dict):
            raise ValueError(f'{path}, line {line}: each row must be a JSON object, such as {{"text": "..."}}.')
        if row:
            yield line, dict(zip(_distinct(path, line, list(row)), row.values(), strict=True))
    if in_array and not closed:
        raise ValueError(f"{path} ends before its closing ']'. The file seems to be cut short.")


def _distinct(path: Path, line: int, names: list[str]) -> list[str]:
    columns = [column_name(name) for name in names]
    for column in columns:
        if column.strip() and columns.count(column) > 1:
            raise ValueError(f"{path}, line {line}: the column {column!r} appears twice. Rename one.")
    return columns


def _table_rows(path: Path, text: str, delimiters: str) -> Iterator[tuple[int, Row]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text.rstrip().removesuffix("\n```") if text.startswith("```") else text).readlines()
    header_at, delimiter, columns = _find_header(path, lines, delimiters)
    # A completion's leading space matters, so spaces after separators go only if the header has them too.
    is_spaced = f"{delimiter} " in lines[header_at].rstrip()
    reader = csv.reader(lines[header_at + 1 :], delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    line = header_at + 2
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise csv.Error(f"more cells than the header's {len(columns)}; quote text that contains {delimiter!r}")
            row = {name: cell for name, cell in zip(columns, cells, strict=False) if cell.strip() and name.strip()}
            if row and [column_name(cell) for cell in cells] != columns:
                blank = (
                    {"prompt": ""} if "prompt" in columns and "choices" in row else {}
                )  # Whole sentences to compare.
                yield line, blank | {name: _decode_cell(name, cell) for name, cell in row.items()}
            line = header_at + 2 + reader.line_num
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}.") from None


def _find_header(path: Path, lines: list[str], delimiters: str) -> tuple[int, str, list[str]]:
    """The header is the first line that names a column we know. Whatever stands above it is a title."""
    for index, line in enumerate(lines[:50]):
        splits = [(next(csv.reader([line], delimiter=mark, skipinitialspace=True), []), mark) for mark in delimiters]
        names, delimiter = max(splits, key=lambda split: sum(column_name(name) in _COLUMNS for name in split[0]))
        if any(column_name(name) in _CONTENT_COLUMNS for name in names):
            return index, delimiter, _distinct(path, index + 1, names)
    raise ValueError(f"{path} has no header row. It must name a column such as text, messages, prompt or completion.")


def _decode_cell(column: str, cell: str) -> Any:
    holds_turns = column in ("prompt", "completion") and re.match(r'\s*\[\s*\{\s*"(role|content)"', cell)
    if column not in _JSON_CELLS and not holds_turns:
        return cell
    try:
        return json.loads(cell)
    except json.JSONDecodeError as error:
        raise csv.Error(f"the {column!r} cell must hold JSON, with double quotes ({error.msg})") from None
