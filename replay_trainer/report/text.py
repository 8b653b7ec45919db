"""Formats scores and users' text for one line of a terminal, a plot or a card."""

import json
import re

_QUOTE_LENGTH = 160

UNITS = {"loss": "nats/token", "accuracy": "points", "error_rate": "errors/100", "drift": "KL/token"}
_DECIMALS = {"loss": 3, "drift": 4}


def number(value: float, unit: str, signed: bool = False) -> str:
    """Format a score with the number of decimals that suits its unit."""
    return f"{value:{'+z' if signed else ''}.{_DECIMALS.get(unit, 1)}f}"


def one_line(text: str) -> str:
    """Replace newlines and other unprintable characters with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def markdown_text(text: str) -> str:
    """Escape users' text, so that it cannot become markup, a link, or one of the card's markers."""
    escaped = re.sub(r"[\\`*\[\]|$~#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", one_line(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def quoted(text: str, keep_end: bool = False) -> str:
    """Return text shortened and escaped to fit on one line.

    Its middle is cut, since an answer's result is often at its end. `keep_end` cuts its start instead.
    """
    if len(text) > _QUOTE_LENGTH:
        start = 0 if keep_end else _QUOTE_LENGTH // 2
        text = f"{text[:start]}…{text[start - _QUOTE_LENGTH :]}"
    return one_line(json.dumps(text, ensure_ascii=False).replace('\\"', '"')[1:-1])
