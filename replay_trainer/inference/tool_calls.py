"""Parses tool calls in a model's own format, which is learned by having its chat template write a sample call.

transformers' `parse_response` needs a response template, which most tokenizers do not have.
"""

import ast
import json
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

from replay_trainer.inference.requests import ToolCall

SAMPLE_NAME, SAMPLE_ID, SAMPLE_KEYS = "zqname", "zqcallid0", ("zqa", "zqb")
_NUMBERS, _TEXTS = (71717, 82828), ("zqx", "zqy")
_NAME = r"(?P<name>[\w.-]+)"
_KEY = r"([A-Za-z_][\w.-]*)"


@dataclass(frozen=True)
class CallFormat:
    """The text around the parts of a call.

    Attributes:
        opening: Matches a call up to its arguments, with the group `name`.
        closing: Matches what follows the arguments.
        first_key, next_key: Match an argument's name with the text around it. None if the arguments are JSON.
        quotes: The text around a value that is a string.
    """

    opening: re.Pattern[str]
    closing: re.Pattern[str]
    first_key: re.Pattern[str] | None = None
    next_key: re.Pattern[str] | None = None
    quotes: tuple[str, str] = ("", "")

    @classmethod
    def of(cls, render: Callable[[Mapping[str, object]], str]) -> "CallFormat | None":
        """Return the format, given a function that writes a call to `SAMPLE_NAME` with some arguments."""
        arguments = dict(zip(SAMPLE_KEYS, _NUMBERS, strict=True))
        text = render(arguments)
        before_name, has_name, rest = text.partition(SAMPLE_NAME)
        if not has_name:
            return None
        opening = _loosely(before_name) + _NAME
        if before_name.endswith("to=functions."):  # gpt-oss orders its header in several ways.
            return cls(re.compile(rf"to=functions\.{_NAME}[^{{]*?<\|message\|>"), re.compile(""))
        if found := re.search(_loosely(json.dumps(arguments)), rest):
            closing = rest[found.end() :]
            closing = "" if SAMPLE_ID in closing else closing  # The server adds the id, which a model need not write.
            return cls(re.compile(opening + _loosely(rest[: found.start()])), re.compile(_loosely(closing)))

        parts = re.split("|".join(map(str, [*SAMPLE_KEYS, *_NUMBERS])), rest)
        if len(parts) != 5:
            return None
        before_key, after_key, between, _, closing = (part.strip() for part in parts)
        # A call without arguments lacks the tag that opens each of them, as in "<parameter=".
        tag = next((before_key[at:] for at in range(len(before_key)) if between.endswith(before_key[at:])), "")
        tag = tag[tag.rfind("<") :] if "<" in tag else ""
        after_value = between.removesuffix(tag).strip() if tag else ""
        quoted = re.split("|".join([*SAMPLE_KEYS, *_TEXTS]), render(dict(zip(SAMPLE_KEYS, _TEXTS, strict=True))))
        before_text, after_text = quoted[1].strip(), quoted[2].strip()
        key = _KEY + _loosely(after_key)
        quotes = before_text.removeprefix(after_key), after_text.removesuffix(between)
        if not before_text.startswith(after_key):  # A tag says whether the value is a string.
            key, quotes = f"{_KEY}(?:{_loosely(after_key)}|{_loosely(before_text)})", ("", "")
        return cls(
            re.compile(opening + _loosely(before_key.removesuffix(tag))),
            re.compile(f"(?:{_loosely(after_value)})?{_loosely(closing.removeprefix(after_value))}"),
            re.compile(_loosely(tag) + key),
            re.compile(_loosely(between) + key),
            quotes,
        )

    def parse(self, text: str, text_keys: Collection[str]) -> list[ToolCall]:
        """Return the calls in generated text, which has its special tokens. A malformed call has no dict.

        `text_keys` are the parameters that take strings, for formats in which 94016 could be a string or a number.
        """
        calls: list[ToolCall] = []
        openings = list(self.opening.finditer(text))
        ends = [found.start() for found in openings[1:]] + [len(text)]
        for found, end in zip(openings, ends, strict=False):
            rest = text[found.end() : end].strip()
            arguments = (
                self._json_arguments(rest) if self.first_key is None else self._tagged_arguments(rest, text_keys)
            )
            calls.append({"name": found["name"], "arguments": arguments})
        return calls

    def _json_arguments(self, text: str) -> object:
        with suppress(ValueError, RecursionError):
            arguments, end = json.JSONDecoder().raw_decode(text)
            if self.closing.match(text, end):
                return arguments
        return text

    def _tagged_arguments(self, text: str, text_keys: Collection[str]) -> object:
        assert self.first_key and self.next_key
        closings = list(self.closing.finditer(text))
        if not closings:
            return text
        body = text[: closings[-1].start()]
        first = self.first_key.match(body)
        if not first:
            return text if body.strip() else {}
        parts = [first[1], *self.next_key.split(body[first.end() :])]
        pairs = zip(parts[::2], map(str.strip, parts[1::2]), strict=True)
        return {key: text if key in text_keys and not self.quotes[0] else self._value(text) for key, text in pairs}

    def _value(self, text: str) -> object:
        opening, closing = self.quotes
        if opening and text.startswith(opening) and text.endswith(closing):
            return text[len(opening) : -len(closing)]
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return read(text.replace(opening, '"') if len(opening) > 1 else text)
        return text


def _loosely(text: str) -> str:
    """Return a pattern that matches the text with any white space between its words, and any name or id in it."""
    pieces = re.findall(r"\w+|\S", text)
    patterns = (r"[\w.-]+" if piece in (SAMPLE_NAME, SAMPLE_ID) else re.escape(piece) for piece in pieces)
    return r"\s*".join(["", *patterns, ""])
