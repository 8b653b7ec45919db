"""The columns that we know, and what counts as a missing or an oversized value."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

MAX_ROW_CHARACTERS = 10_000_000
REASONING_COLUMNS = ("reasoning_content", "reasoning", "thinking")
TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
SETTING_COLUMNS = {"source", "slice", "metric", "is_target", "document", "max_new_tokens"}
# A table's header has one of these.
CONTENT_COLUMNS = {"text", "messages", "prompt", "completion", "input_ids", "choices", "answer", "label", "labels"}
CONTENT_COLUMNS |= {"conversations", "instruction", "question", "output", "response", "chosen", "segments"}
CONTENT_COLUMNS |= {"image", "audio", "contents", "preferred_output", "conversation"}
# `load_rows` returns these as the file spells them, and users' programs rely on that.
_KEPT_AS_SPELLED = {*REASONING_COLUMNS, "chat_template_kwargs", "context", "system_prompt", "history", "functions"}
_KEPT_AS_SPELLED |= {"chosen", "rejected", "segments", "kto_tag"}
_KEPT_AS_SPELLED |= {"image", "images", "audio", "audios", "video", "videos"}
_KEPT_AS_SPELLED |= {"contents", "systeminstruction", "system_instruction", "answers"}
_KEPT_AS_SPELLED |= {"preferred_output", "non_preferred_output"}
_KEPT_AS_SPELLED |= {"role", "message_id", "parent_id", "rank", "deleted", "query", "passage"}
KNOWN_COLUMNS = CONTENT_COLUMNS | SETTING_COLUMNS | _KEPT_AS_SPELLED
KNOWN_COLUMNS |= {"pattern", "schema", "text_pair", "input", "system", "tools"}


@lru_cache(maxsize=1024)
def column_name(name: str) -> str:
    """The standard spelling of a column we know, and any other name unchanged."""
    folded = name.strip().lower().replace(" ", "_")
    return folded if folded in KNOWN_COLUMNS else name


Row = Mapping[str, Any]  # A column may hold anything.
Fields = dict[str, Any]  # A row that is being made.


def name_in_file(name: str) -> str:
    """What a file's column is called once it is read."""
    return name if column_name(name) in _KEPT_AS_SPELLED else column_name(name)


def with_known_names(row: Row) -> Fields:
    """The row with the standard spelling of each column that we know."""
    names = {column: column_name(column) if isinstance(column, str) else column for column in row}
    return {column if name in row else name: row[column] for column, name in names.items()}


def distinct_columns(where: str, names: list[str]) -> list[str]:
    columns = [column_name(name) for name in names]
    for column in columns if len(set(columns)) < len(columns) else ():
        if column.strip() and columns.count(column) > 1:
            raise ValueError(f"{where}: the column {column!r} appears twice. Rename one.")
    return [name_in_file(name) for name in names]


def is_missing(value: object) -> bool:
    """None, or one of pandas' stand-ins for it."""
    return value is None or (isinstance(value, float) and math.isnan(value)) or type(value).__name__ == "NAType"


def is_blank(value: object) -> bool:
    return is_missing(value) or (isinstance(value, str) and not value.strip())


def check_size(row: Row) -> None:
    if (size := characters(row)) > MAX_ROW_CHARACTERS:
        raise ValueError(f"the row has {size:,} characters, and the limit is {MAX_ROW_CHARACTERS:,}. Split it.")


def characters(value: object) -> int:
    if isinstance(value, Mapping | list):
        return sum(map(characters, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ValueError("a text has half a character, as of a cut emoji. Remove that half.") from None
    return len(value) if isinstance(value, str) else 0
