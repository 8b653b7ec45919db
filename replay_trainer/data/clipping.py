"""Shortens text that truncation would discard, since tokenizing takes about 150 bytes a character."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from replay_trainer.data.columns import Fields, Row, characters

_FEWEST_CHARACTERS = 1 << 16
_SPARE_TOKENS = 64  # Tokens near a cut may merge otherwise.
_STUB = 8
Value = TypeVar("Value", str, list[Fields], str | list[Fields])
_END_OF_THOUGHT = "</think>"


@dataclass(frozen=True)
class Clipper:
    """What it leaves has the same first `max_length` tokens, or with `keeps_end` the same last, and still has more."""

    count_tokens: Callable[[str], int]
    max_length: int | None
    keeps_end: bool = False

    def row(self, row: Row) -> Fields:
        texts = ("text", "text_pair", "messages", "prompt", "completion", "segments")
        return {column: self(value) if column in texts else value for column, value in row.items()}

    def __call__(self, value: Value) -> Value:
        """A text, turns or segments. Every turn stays, since a template may write a turn by what follows it."""
        if self.max_length is None or characters(value) <= _FEWEST_CHARACTERS:
            return value
        wanted = self.max_length + _SPARE_TOKENS
        if isinstance(value, str):
            return self._text(value, wanted)[0]
        kept, room = [], wanted
        for piece in reversed(value) if self.keeps_end else value:
            key, is_system = "content" if "role" in piece else "text", piece.get("role") == "system"
            # Templates drop the thoughts of earlier turns, so those cannot be counted on to fill the room.
            thought, mark, text = (piece.get(key) or "").rpartition(_END_OF_THOUGHT)
            others = {name: self._within(entry, wanted) for name, entry in piece.items() if name != key}
            if room > 0 or is_system:  # A template may put the system's text anywhere.
                text, tokens = self._text(text, wanted)
                room -= 0 if is_system else tokens
                kept.append({**others, key: f"{self._within(thought, wanted)}{mark}{text}"})
            else:
                kept.append({**others, key: (thought + mark + text)[:_STUB]})
        return kept[::-1] if self.keeps_end else kept

    def _within(self, value: object, wanted: int) -> object:
        """Each long text in a turn's reasoning or tool calls."""
        if isinstance(value, Mapping):
            return {key: self._within(entry, wanted) for key, entry in value.items()}
        if isinstance(value, list):
            return [self._within(entry, wanted) for entry in value]
        return self._text(value, wanted)[0] if isinstance(value, str) and len(value) > 8 * wanted else value

    def _text(self, text: str, wanted: int) -> tuple[str, int]:
        size = 8 * wanted
        while True:
            part = text[-size:] if self.keeps_end else text[:size]
            if (tokens := self.count_tokens(part)) > wanted or size >= len(text):
                return part, tokens
            size *= 4
