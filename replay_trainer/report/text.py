"""Scores and users' text, as they are written in a line of a terminal, a plot or a card."""

import json
import re

_QUOTE_LENGTH = 160

UNITS = {"loss": "nats/token", "accuracy": "points", "error_rate": "errors/100", "drift": "KL/token"}
_DECIMALS = {"loss": 3, "drift": 4}


def number(value: float, unit: str, signed: bool = False) -> str:
    return f"{value:{'+z' if signed else ''}.{_DECIMALS.get(unit, 1)}f}"


def one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def markdown_text(text: str) -> str:
    """Users' text must not become markup, a link, or one of the card's markers."""
    escaped = re.sub(r"[\\`*\[\]|$~#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", one_line(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def quoted(text: str, keep_end: bool = False) -> str:
    if len(text) > _QUOTE_LENGTH:
        text = "…" + text[-_QUOTE_LENGTH:] if keep_end else text[:_QUOTE_LENGTH] + "…"
    return one_line(json.dumps(text, ensure_ascii=False).replace('\\"', '"')[1:-1])
