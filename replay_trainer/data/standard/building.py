"""From wordings and seeded draws to questions."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import Template
from typing import Any, TypeVar

Value = TypeVar("Value")
Values = dict[str, Any]
ITEMS_A_WORDING, LEVELS = 10, 3
_MOST_DRAWS = 5000


@dataclass(frozen=True)
class Question:
    """`turns` alternate between the user and the assistant. Without any, `opening` is plain text.

    With `answers`, it is right if the model goes on from `opening` with one of them, which one forward pass can tell.
    Without, or where no opening can be given, `pattern` must be found in what it says within `max_new_tokens`.
    """

    turns: tuple[str, ...]
    opening: str
    answers: tuple[str, ...]
    pattern: str
    max_new_tokens: int
    is_prose: bool
    must_end: bool
    level: int
    wording: str

    @property
    def needs_chat(self) -> bool:
        return not self.answers or len(self.turns) > 1


class Draw:
    """Only `random()` is the same in every version of Python, so all choices come from it."""

    def __init__(self, seed: str, split: int) -> None:
        self._rng, self._split = random.Random(seed), split
        self.level = self.wording = 0

    def number(self, low: int, high: int) -> int:
        return low + int(self._rng.random() * (high - low + 1))

    def one(self, values: Sequence[Value]) -> Value:
        return values[self.number(0, len(values) - 1)]

    def some(self, values: Sequence[Value], count: int) -> list[Value]:
        left = list(values)
        return [left.pop(self.number(0, len(left) - 1)) for _ in range(count)]

    def own(self, values: Sequence[Value]) -> Value:
        """From this split's half."""
        return self.one(values[self._split :: 2])

    def by_level(self, *values: Value) -> Value:
        return values[self.level]

    def code(self, length: int) -> str:
        return "".join(self.one("BCDFGHJKMNPQRSTVWXZ" if at < 2 else "0123456789") for at in range(length))


@dataclass(frozen=True)
class Kind:
    """`wordings` has one on each line, and the splits take them in turn: `user // assistant // user => opening`.

    `values` fills their `$names`. It gives the `answer`, or several that are right, and may give the `wrong` ones that
    the prompt also has. A kind without openings gives a `pattern` instead. `is_whole` makes the opening part of what
    must be said when it cannot be given.
    """

    wordings: str
    values: Callable[[Draw], Values]
    max_new_tokens: int = 24
    is_prose: bool = True
    is_whole: bool = False
    must_end: bool = False
    is_plain: bool = False

    def question(self, wording: str, values: Values, level: int) -> Question:
        text = Template(wording.replace("\\n", "\n")).substitute(values)
        asked, _, opening = ("", "", text) if self.is_plain else text.partition(" => ")
        given = values.get("answer", ())
        answers = tuple(map(str, given if isinstance(given, tuple | list) else [given]))
        if "pattern" in values:
            pattern = values["pattern"]
        elif self.is_whole:
            pattern = _spaced_anyhow(opening + answers[0])
        else:  # The right one must come before any wrong one, or repeating the question would pass.
            wrong = [_word(str(one)) for one in values.get("wrong", ())]
            pattern = f"(?is)^(?:(?!{'|'.join(wrong)}).)*" if wrong else "(?i)"
            pattern += f"(?:{'|'.join(map(_word, answers))})"
        joined = tuple(" " * (not opening.endswith(tuple('"([._`\n'))) + answer for answer in answers)
        turns = tuple(asked.split(" // ")) if asked else ()
        settings = self.max_new_tokens, self.is_prose, self.must_end
        return Question(turns, opening, joined, pattern, *settings, level, wording)


def _word(text: str) -> str:
    """Not within a longer word or number: 12 is not in -12 or in 12.5."""
    if text.isdigit():
        return rf"(?<![\w.-]){text}(?!\w|[.,]\d*[1-9])"
    return r"(?<!\w)" * text[0].isalnum() + _spaced_anyhow(text) + r"(?!\w)" * text[-1].isalnum()


def _spaced_anyhow(text: str) -> str:
    return r"\s*".join(map(re.escape, re.findall(r"\w+|\S", text)))


def kind(wordings: str, **settings: Any) -> Callable[[Callable[[Draw], Values]], Kind]:
    return lambda values: Kind(wordings, values, **settings)


def table(text: str) -> list[list[str]]:
    """Rows end with a semicolon, and colons part their cells."""
    return [[cell.strip() for cell in row.split(":")] for row in " ".join(text.split()).split(";") if row.strip()]


def facts(wordings: str, rows: str, **settings: Any) -> Kind:
    """Each row is a subject, `$it`, and then its right answers."""
    known = table(rows)

    def values(draw: Draw) -> Values:
        subject, *answers = draw.own(known)
        return {"it": subject, "answer": answers}

    return Kind(wordings, values, **settings)


def listed(things: Sequence[object]) -> str:
    return ", ".join(map(str, things))


def both_splits(name: str, kinds: Sequence[Kind]) -> tuple[list[Question], list[Question]]:
    """No draw is used twice, within a split or across them."""
    seen: set[str] = set()
    splits: tuple[list[Question], list[Question]] = [], []
    for split, questions in enumerate(splits):
        draw = Draw(f"{name} {split}", split)
        wordings = [(own, line.strip()) for own in kinds for line in own.wordings.strip().splitlines()[split::2]]
        wordings = draw.some(wordings, len(wordings))
        for turn in range(ITEMS_A_WORDING):
            for draw.wording, (own, wording) in enumerate(wordings):
                draw.level = (turn + draw.wording) % LEVELS
                drawn = (own.values(draw) for _ in range(_MOST_DRAWS))
                values = next(found for found in drawn if repr((kinds.index(own), found)) not in seen)
                seen.add(repr((kinds.index(own), values)))
                questions.append(own.question(wording, values, draw.level))
    return splits
