"""Users' text, made safe for a line of a terminal, a plot or a card."""

import json
import re

_QUOTE_LENGTH = 160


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
