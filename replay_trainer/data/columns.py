"""The recognized column names, and checks for missing and oversized values."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

MAX_ROW_CHARACTERS = 10_000_000
UNPAIRED_SURROGATE_ERROR = "a text has half a character (an unpaired surrogate), such as a truncated emoji. Remove it."
REASONING_COLUMNS = ("reasoning_content", "reasoning", "thinking")
TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
SETTING_COLUMNS = {"source", "slice", "metric", "is_target", "document", "max_new_tokens"}
# A line of a CSV file must name one of these to be taken for its header.
CONTENT_COLUMNS = {"text", "messages", "prompt", "completion", "input_ids", "choices", "answer", "label", "labels"}
CONTENT_COLUMNS |= {"conversations", "instruction", "question", "output", "response", "chosen", "segments"}
CONTENT_COLUMNS |= {"image", "audio", "contents", "preferred_output", "conversation"}
KNOWN_COLUMNS = {
    *CONTENT_COLUMNS,
    *SETTING_COLUMNS,
    *REASONING_COLUMNS,
    *TEMPLATE_COLUMNS,
    *("input", "query", "passage", "context", "history", "functions", "text_pair", "pattern", "schema", "answers"),
    *("system", "system_prompt", "systeminstruction", "system_instruction"),
    *("rejected", "non_preferred_output", "kto_tag"),
    *("images", "audios", "video", "videos"),
    *("role", "message_id", "parent_id", "rank", "deleted"),
}


def folded_name(name: str) -> str:
    """Return a column's name in lower case, with underscores for its inner spaces."""
    return name.strip().lower().replace(" ", "_")


@lru_cache(maxsize=1024)
def column_name(name: str) -> str:
    """Return the standard spelling of a recognized column, and any other name unchanged."""
    folded = folded_name(name)
    return folded if folded in KNOWN_COLUMNS else name


Row = Mapping[str, Any]  # A column may hold anything.
Fields = dict[str, Any]  # A mutable row.


def with_known_names(row: Row) -> Fields:
    """Return the row with recognized columns renamed to their standard spelling, unless that name is taken."""
    names = {column: column_name(column) if isinstance(column, str) else column for column in row}
    return {column if name in row else name: row[column] for column, name in names.items()}


def distinct_columns(where: str, names: list[str]) -> list[str]:
    """Return the standard spelling of each name, and raise if two are the same. `where` begins the error."""
    columns = [column_name(name) for name in names]
    if len(set(columns)) < len(columns):
        for column in columns:
            if column.strip() and columns.count(column) > 1:
                raise ValueError(f"{where}: the column {column!r} appears twice. Rename one.")
    return columns


def is_missing(value: object) -> bool:
    """Return whether the value is None, NaN or `pandas.NA`."""
    return value is None or (isinstance(value, float) and math.isnan(value)) or type(value).__name__ == "NAType"


def is_blank(value: object) -> bool:
    """Return whether the value is missing, or a string of only whitespace."""
    return is_missing(value) or (isinstance(value, str) and not value.strip())


def check_size(row: Row) -> None:
    """Raise if the row has too many characters, or text that is not valid Unicode."""
    if (size := characters(row)) > MAX_ROW_CHARACTERS:
        raise ValueError(f"the row has {size:,} characters, and the limit is {MAX_ROW_CHARACTERS:,}. Split it.")


def characters(value: object) -> int:
    """Return the total length of the strings in a nested value. Raise if one has an unpaired surrogate."""
    if isinstance(value, Mapping | list):
        return sum(map(characters, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ValueError(UNPAIRED_SURROGATE_ERROR) from None
    return len(value) if isinstance(value, str) else 0
