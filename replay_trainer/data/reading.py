"""Rows from the text files that people save and type, each with its line number. No file is held whole."""

import bz2
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from replay_trainer.data.columns import MAX_ROW_CHARACTERS, Fields, distinct_columns
from replay_trainer.data.tables import DELIMITERS, table_rows

TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
_COMPRESSED: dict[str, Callable[..., IO[str]]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_CHUNK = 1 << 20
_LONGEST_JSON = 8 * MAX_ROW_CHARACTERS  # An escaped character takes six.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # Files that were joined bring their BOMs along.
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


def uncompressed_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path


def read_file(path: Path) -> Iterator[tuple[int, Fields]]:
    def opened() -> IO[str]:
        return _COMPRESSED.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig")

    suffix = uncompressed_name(path).suffix.lower()
    try:
        if suffix in DELIMITERS:
            yield from table_rows(path, opened, DELIMITERS[suffix])
            return
        with opened() as file:
            if suffix == ".txt":
                yield from ((at, {"text": line.rstrip("\n")}) for at, line in enumerate(file, 1) if line.strip())
            else:
                yield from _json_rows(path, file)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"{path} cannot be unpacked ({error}). Compress or download it again.") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> Fields:
    if len(found := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in keys if keys.count(key) > 1)!r} appears twice")
    return found


def _json_rows(path: Path, file: IO[str]) -> Iterator[tuple[int, Fields]]:
    """JSON objects one after another, or in one array."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    text, position, line, is_first, is_open = "", 0, 1, True, False
    while True:
        start = _BETWEEN_ROWS.match(text, position).end()  # type: ignore[union-attr]
        line, position = line + text.count("\n", position, start), start
        if (is_first and text.startswith("[", start)) or (is_open and text.startswith("]", start)):
            position, is_open, is_first = start + 1, is_first, False
            continue
        try:
            row, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # No JSON value spans lines but by white space, so more text can only mend a fault in the last line.
            may_be_partial = text.find("\n", error.pos) < 0
            if may_be_partial and len(text) - start > _LONGEST_JSON:
                raise ValueError(f"{path}, line {line}: the row has over {MAX_ROW_CHARACTERS:,} characters.") from None
            if may_be_partial and (more := file.read(max(_CHUNK, len(text) - start))):
                text, position = text[start:] + more, 0
                continue
            if start == len(text):
                break
            raise ValueError(f"{path}, line {line}: not valid JSON ({error.msg}). Fix or remove the row.") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {line}: {error}. Fix or remove the row.") from None
        if not isinstance(row, dict):
            raise ValueError(f'{path}, line {line}: each row must be a JSON object, such as {{"text": "..."}}.')
        has_escapes = text.find("\\ud", start, end) >= 0 or text.find("\\uD", start, end) >= 0
        if has_escapes and _HALF_A_CHARACTER.search(json.dumps(row, ensure_ascii=False)):
            raise ValueError(f"{path}, line {line}: a text has half a character, as of a cut emoji. Remove that half.")
        if row:
            yield line, dict(zip(distinct_columns(f"{path}, line {line}", list(row)), row.values(), strict=True))
        line, position, is_first = line + text.count("\n", start, end), end, False
    if is_open:
        raise ValueError(f"{path} ends before its closing ']'. The file seems to be cut short.")
