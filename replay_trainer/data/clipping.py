"""Drops text that truncation would discard before it is tokenized, which takes about 150 bytes per character."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from replay_trainer.data.columns import Fields, Row, characters

_MAX_UNCLIPPED_CHARACTERS = 1 << 16
_SPARE_TOKENS = 64  # Text near the cut may be tokenized differently.
_STUB_CHARACTERS = 8  # What is kept of a turn that lies wholly beyond the limit.
Value = TypeVar("Value", str, list[Fields], str | list[Fields])
_END_OF_REASONING = "</think>"


@dataclass(frozen=True)
class Clipper:
    """Shortens long text without changing the result of truncation.

    The clipped text has the same first `max_length` tokens, or with `keeps_end` the same last ones. It still has more
    than `max_length`, so the row is still counted as truncated.
    """

    count_tokens: Callable[[str], int]
    max_length: int | None
    keeps_end: bool = False

    def row(self, row: Row) -> Fields:
        """Return the row with each of its text columns clipped."""
        texts = ("text", "text_pair", "messages", "prompt", "completion", "segments")
        return {column: self(value) if column in texts else value for column, value in row.items()}

    def __call__(self, value: Value) -> Value:
        """Clip a text, or a list of turns or segments.

        No turn is removed, since how a template renders a turn can depend on the turns after it.
        """
        if self.max_length is None or characters(value) <= _MAX_UNCLIPPED_CHARACTERS:
            return value
        limit = self.max_length + _SPARE_TOKENS
        if isinstance(value, str):
            return self._clip_text(value, limit)[0]
        kept = []
        tokens_left = limit
        for piece in reversed(value) if self.keeps_end else value:
            key = "content" if "role" in piece else "text"
            is_system = piece.get("role") == "system"
            # Templates drop the reasoning of earlier turns, so it does not count towards the limit.
            reasoning, end_tag, text = (piece.get(key) or "").rpartition(_END_OF_REASONING)
            others = {name: self._clip_nested(entry, limit) for name, entry in piece.items() if name != key}
            if tokens_left > 0 or is_system:  # A template may put the system prompt anywhere.
                text, tokens = self._clip_text(text, limit)
                if not is_system:
                    tokens_left -= tokens
                kept.append({**others, key: f"{self._clip_nested(reasoning, limit)}{end_tag}{text}"})
            else:
                kept.append({**others, key: (reasoning + end_tag + text)[:_STUB_CHARACTERS]})
        return kept[::-1] if self.keeps_end else kept

    def _clip_nested(self, value: object, limit: int) -> object:
        """Clip every long string in a nested value, such as a turn's reasoning or tool calls."""
        if isinstance(value, Mapping):
            return {key: self._clip_nested(entry, limit) for key, entry in value.items()}
        if isinstance(value, list):
            return [self._clip_nested(entry, limit) for entry in value]
        return self._clip_text(value, limit)[0] if isinstance(value, str) and len(value) > 8 * limit else value

    def _clip_text(self, text: str, limit: int) -> tuple[str, int]:
        """Return a piece of the text with more than `limit` tokens, or else all of it, and its token count."""
        size = 8 * limit
        while True:
            part = text[-size:] if self.keeps_end else text[:size]
            tokens = self.count_tokens(part)
            if tokens > limit or size >= len(text):
                return part, tokens
            size *= 4
