"""Reads rows and their line numbers from JSON, CSV, TSV and text files, without loading a whole file."""

import bz2
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from replay_trainer.data.columns import MAX_ROW_CHARACTERS, UNPAIRED_SURROGATE_ERROR, Fields, distinct_columns
from replay_trainer.data.csv_files import DELIMITERS, csv_rows

TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
_COMPRESSED: dict[str, Callable[..., IO[str]]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_CHUNK_CHARACTERS = 1 << 20
_MAX_JSON_CHARACTERS = 8 * MAX_ROW_CHARACTERS  # A \uXXXX escape takes six characters.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # Concatenated files may have byte order marks in the middle.
_SURROGATE = re.compile("[\ud800-\udfff]")


def uncompressed_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path


def read_file(path: Path) -> Iterator[tuple[int, Fields]]:
    """Yield the line number and the row for each row of a file, which may be compressed."""

    def open_file() -> IO[str]:
        return _COMPRESSED.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig")

    suffix = uncompressed_name(path).suffix.lower()
    try:
        if suffix in DELIMITERS:
            yield from csv_rows(path, open_file, DELIMITERS[suffix])
            return
        with open_file() as file:
            if suffix == ".txt":
                for number, line in enumerate(file, 1):
                    if line.strip():
                        yield number, {"text": line.rstrip("\n")}
            else:
                yield from _json_rows(path, file)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"{path} cannot be unpacked ({error}). Compress or download it again.") from None


def _dict_with_unique_keys(pairs: list[tuple[str, object]]) -> Fields:
    """Return the pairs of a JSON object as a dict, and raise if a key is repeated."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = [key for key, _ in pairs]
        repeated = next(key for key in keys if keys.count(key) > 1)
        raise ValueError(f"the key {repeated!r} appears twice")
    return fields


def _json_rows(path: Path, file: IO[str]) -> Iterator[tuple[int, Fields]]:
    """Yield the line number and the row for JSON objects that follow one another, or are in one array."""
    decoder = json.JSONDecoder(object_pairs_hook=_dict_with_unique_keys)
    text = ""  # The part of the file that is in memory. It has been parsed up to `position`.
    position = 0
    line = 1
    at_file_start = True
    in_array = False
    while True:
        start = _BETWEEN_ROWS.match(text, position).end()  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        opens_array = at_file_start and text.startswith("[", start)
        if opens_array or (in_array and text.startswith("]", start)):
            position = start + 1
            in_array = opens_array
            at_file_start = False
            continue
        try:
            row, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # No JSON token contains a newline, so reading further can only fix an error in the last line.
            may_be_partial = text.find("\n", error.pos) < 0
            if may_be_partial and len(text) - start > _MAX_JSON_CHARACTERS:
                raise ValueError(f"{path}, line {line}: the row has over {MAX_ROW_CHARACTERS:,} characters.") from None
            more = file.read(max(_CHUNK_CHARACTERS, len(text) - start)) if may_be_partial else ""
            if more:
                text = text[start:] + more
                position = 0
                continue
            if start == len(text):
                break
            raise ValueError(f"{path}, line {line}: not valid JSON ({error.msg}). Fix or remove the row.") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {line}: {error}. Fix or remove the row.") from None
        if not isinstance(row, dict):
            raise ValueError(f'{path}, line {line}: each row must be a JSON object, such as {{"text": "..."}}.')
        has_escapes = text.find("\\ud", start, end) >= 0 or text.find("\\uD", start, end) >= 0
        if has_escapes and _SURROGATE.search(json.dumps(row, ensure_ascii=False)):
            raise ValueError(f"{path}, line {line}: {UNPAIRED_SURROGATE_ERROR}")
        if row:
            columns = distinct_columns(f"{path}, line {line}", list(row))
            yield line, dict(zip(columns, row.values(), strict=True))
        line += text.count("\n", start, end)
        position = end
        at_file_start = False
    if in_array:
        raise ValueError(f"{path} ends before its closing ']'. The file seems to be cut short.")
