"""What the health checks need to know of one generated answer. It holds no text, so a checkpoint can store it."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import TypedDict

from replay_trainer.evaluate.checks import is_refusal
from replay_trainer.evaluate.item import Item
from replay_trainer.evaluate.language_id import language_of
from replay_trainer.evaluate.tool_checks import has_malformed_call
from replay_trainer.files import digest
from replay_trainer.inference.requests import Answer
from replay_trainer.inference.thoughts import without_thought

# An answer's first word with the punctuation around it, or else its first two words.
_OPENING = re.compile(r"\W*[\w'’]+(?:[^\w\s]+|\s+[\w'’]+)?")
_QUOTES = "\"'“”"  # A label is the same label in quotes, or with a full stop.
_LOOP_WINDOW, _LOOP_NGRAM = 600, 12  # In characters.
_SHORTEST_LOOP = 60
_SHORTEST_STOCK_ANSWER = 4
# Training answers have a format if their common openings cover this share of them.
_FORMAT_COVERAGE = 0.8


class Traits(TypedDict):
    """One answer's traits.

    Attributes:
        flags: Those that apply of "loops", "cut", "empty", "thinks", "unclosed", "malformed_call" and "structured".
        language, wanted_language: The answer's language, and that of the reference or the prompt, if they are clear.
        opening: A hash of the answer's first words, too short to give them away. None if they are called for.
        answer: A number that is equal for one model's equal answers. None if it may rightly recur.
    """

    flags: list[str]
    language: str | None
    wanted_language: str | None
    opening: str | None
    answer: int | None


def traits_of(
    item: Item, answer: Answer, is_correct: bool, references: Collection[str], seen: dict[str, int]
) -> Traits:
    """Return an answer's traits.

    Args:
        references: The expected answers of its whole slice, such as its labels, as `plain_form` gives them.
        seen: The number of each of this model's answers so far. A new one is added.
    """
    text = answer["text"].strip()
    thought = answer.get("thought", "")
    is_unclosed = answer.get("thought_is_closed") is False
    calls = item.read_calls(answer) if item.read_calls else []
    flags = {
        "loops": answer["cut"] and _is_loop(thought if is_unclosed else text),
        "cut": answer["cut"] and item.must_end,
        "empty": not (text or calls or is_unclosed),
        "thinks": bool(thought),
        "unclosed": is_unclosed,
        "malformed_call": item.read_calls is not None and has_malformed_call(calls, text),
        "structured": is_structured(text),
    }
    opening = opening_of(text)
    prompt_words = set(_words(item.prompt))
    is_called_for = (
        item.read_calls is not None
        or item.metric in ("valid_json", "json_schema")
        or opening == opening_of(item.expected)
        or (is_correct and is_refusal(text))
        or prompt_words.issuperset(_words(opening or ""))
    )
    plain = plain_form(text)
    may_repeat = (is_correct and item.may_repeat) or plain in references or len(plain) < _SHORTEST_STOCK_ANSWER
    return {
        "flags": [name for name, applies in flags.items() if applies],
        "language": language_of(text),
        "wanted_language": language_of(item.expected) or language_of(item.prompt),
        "opening": None if opening is None or is_called_for else _hash(opening),
        "answer": None if may_repeat else seen.setdefault(plain, len(seen)),
    }


def is_structured(text: str) -> bool:
    """Return whether the answer is JSON or markup."""
    return without_thought(text).lstrip().startswith(("{", "[", "<"))


def plain_form(text: str) -> str:
    """Return the text without case and punctuation."""
    return " ".join(re.findall(r"\w+", text.casefold()))


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W\d]+", text.lower())


def _hash(text: str) -> str:
    return digest(text)[:4]


def opening_of(text: str) -> str | None:
    """Return the normalized opening of an answer, such as `{"intent":`, or None if it has no word."""
    found = _OPENING.match(text.strip().lstrip(_QUOTES).lower())
    if not (found and _words(found[0])):
        return None
    return re.sub(r"(?<=\W)\s+|\s+(?=\W)", "", re.sub(r"\d+", "0", found[0])).rstrip(f"{_QUOTES}.")


def _is_loop(text: str) -> bool:
    """Return whether the end of the text mostly repeats itself. Digits are ignored, since a loop may count."""
    tail = re.sub(r"\d+", "0", text)[-_LOOP_WINDOW:]
    ngrams = [tail[start : start + _LOOP_NGRAM] for start in range(len(tail) - _LOOP_NGRAM)]
    return len(tail) >= _SHORTEST_LOOP and len(set(ngrams)) < 0.4 * len(ngrams)


def format_of(answers: Sequence[str]) -> frozenset[str]:
    """Return the hashes of the openings that make up the format of training answers, or none if they have no format.

    An opening is part of it if it begins a twentieth of the answers, or an answer that recurs, as a class label does.
    """
    openings = Counter(map(opening_of, answers))
    recurring = {opening_of(answer) for answer, count in Counter(answers).items() if count > 1}
    common = {
        opening
        for opening, count in openings.items()
        if opening and (opening in recurring or count >= max(len(answers) / 20, 2))
    }
    if sum(openings[opening] for opening in common) < _FORMAT_COVERAGE * len(answers):
        return frozenset()
    return frozenset(map(_hash, common))
