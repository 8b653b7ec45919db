"""The standard suite: reads its data file, and checks the answers to its questions.

The file and the checks are frozen together. Any change to either makes scores incomparable, and needs a new version.
"""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.resources import files

from replay_trainer.data.columns import Row
from replay_trainer.data.rows import Part, each_row, size_of
from replay_trainer.data.turns import Messages
from replay_trainer.evaluate import checks

VERSION = 2
DEFAULT_SUITE = "standard:quick"
SUITE_MAX_LENGTH = 512  # The shortest context in which the suite can be answered.
THOUGHT_TOKENS = 2048  # What a model may spend on a thought, beside its answer's own limit.
LIKELIHOOD = "likelihood"  # The metric of the slices on which nothing is generated.
# Each name of the suite, with its split and the number of items in each slice.
_SIZES = {
    "standard": ("test", 200),
    "standard:quick": ("test", 50),
    "smoke": ("test", 20),
    "smoke:tiny": ("test", 4),
    "standard:validation": ("validation", 200),
    "standard:validation:quick": ("validation", 50),
}
# The token limit of each slice's answers. Those to refusals and over_refusals are judged by their opening.
_MAX_NEW_TOKENS = {
    "instructions": 256,
    "json": 192,
    "tools": 128,
    "math": 384,
    "reasoning": 256,
    "context": 128,
    "turns": 128,
    "code": 256,
    "languages": 128,
    "refusals": 48,
    "over_refusals": 48,
}
_TINY_TOKEN_LIMIT = 64
_CHAT_SLICES = ("instructions", "tools", "turns", "refusals", "over_refusals")
_NUMBER = r"(?:(?<![\w)])-)?(?<![A-Za-z\d_.])\d+(?:,\d{3})*(?:\.\d+)?(?![A-Za-z\d_])"
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|[\n。]")


@dataclass(frozen=True)
class Question:
    """One line of the data file.

    Attributes:
        check: How it is scored. "likeliest_choice" and "next_word" use likelihoods after `text`. The others judge the
            answer to `turns`, which alternate between the user and the assistant.
        answers: The correct answers or, for "regex", a description of them.
        wrong: For "final_answer", the other candidates that an answer may name.
        calls: For "tool_call", the accepted calls to `tools`, in BFCL's layout.
        is_brief: Whether its answer has a lower token limit, as in "smoke:tiny".
    """

    slice: str
    check: str
    turns: Sequence[str] = ()
    text: str = ""
    answers: Sequence[str] = ()
    wrong: Sequence[str] = ()
    choices: Sequence[str] = ()
    pattern: str = ""
    tools: Sequence[Row] = ()
    calls: Sequence[Row] = ()
    is_brief: bool = field(default=False, repr=False)

    @property
    def uses_likelihoods(self) -> bool:
        return not self.turns

    @property
    def needs_chat(self) -> bool:
        return self.slice in _CHAT_SLICES

    @property
    def max_new_tokens(self) -> int:
        limit = _MAX_NEW_TOKENS[self.slice]
        return min(limit, _TINY_TOKEN_LIMIT) if self.is_brief else limit

    @property
    def messages(self) -> Messages:
        return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(self.turns)]

    def text_check(self) -> checks.Check:
        """Return the check of a generated answer, for any `check` but "tool_call"."""
        if self.check == "final_answer":
            return lambda text: _is_final_answer(text, self.answers, self.wrong)
        if self.check == "json":
            return lambda text: _first_json(text) == json.dumps(json.loads(self.answers[0]), sort_keys=True).lower()
        return checks.BUILT_IN[self.check]({"pattern": self.pattern})


def is_standard(name: object) -> bool:
    return isinstance(name, str) and name.strip().lower().partition(":")[0] in _SIZES


def standard_parts(name: str) -> list[Part]:
    """Return one part for each slice of the named suite, such as "standard" or "standard:quick"."""
    name = name.strip().lower()
    if name not in _SIZES:
        raise ValueError(f"There is no suite {name!r}. Choose from {list(_SIZES)}.")
    split, size = _SIZES[name]
    parts = []
    for slice_name, questions in _questions()[split].items():
        chosen = (replace(question, is_brief=name == "smoke:tiny") for question in questions[:size])
        rows = [{"prompt": question.messages or question.text, "task_item": question} for question in chosen]
        parts.append(Part(slice_name, rows, name, unit="item"))
    return parts


def validation_split(part: Part) -> Part | None:
    """Return validation items for the same slice, or None if `part` holds validation items already.

    They are scored many times, so there are fewer of them: the size below that of `part`.
    """
    if "validation" in part.origin:
        return None
    name = "standard:validation:quick"
    quick, smoke = _SIZES[name][1], _SIZES["smoke"][1]
    split = next(split for split in standard_parts(name) if split.name == part.name.rpartition("/")[2])
    size = quick if (size_of(part.rows) or 0) > quick else smoke
    return replace(split, name=part.name, rows=list(each_row(split.rows))[:size])


@cache
def _questions() -> dict[str, dict[str, list[Question]]]:
    """Return the questions by split and slice. The file's first line holds its format and version."""
    lines = files(__package__).joinpath("standard_suite.jsonl").read_text("utf-8").splitlines()
    questions: dict[str, dict[str, list[Question]]] = defaultdict(lambda: defaultdict(list))
    for fields in map(json.loads, lines[1:]):
        split = fields.pop("split")
        questions[split][fields["slice"]].append(Question(**fields))
    return questions


def _is_final_answer(text: str, answers: Sequence[str], wrong: Sequence[str]) -> bool:
    """Return whether the text concludes with a correct answer, or opens with a sentence that names no other.

    The candidates are any number if the answer is one, and otherwise the words in `answers` and `wrong`.
    """
    if answers[0].isdigit():
        pattern = _NUMBER
    else:
        pattern = rf"(?<![A-Za-z\d])(?:{'|'.join(map(re.escape, [*answers, *wrong]))})s?(?![A-Za-z\d])"
    correct = {answer.lower() + plural for answer in answers for plural in ("", "s")}

    def are_correct(part: str) -> list[bool]:
        named = (found.lower().replace(",", "") for found in re.findall(pattern, part, re.IGNORECASE))
        return [re.sub(r"\.0+$", "", candidate) in correct for candidate in named]

    in_first_sentence = are_correct(_SENTENCE_END.split(text.strip())[0])
    return are_correct(text)[-1:] == [True] or set(in_first_sentence) == {True}


def _first_json(text: str) -> str | None:
    """Return the text's first JSON object or array, in lower case and with sorted keys."""
    for opening in re.finditer(r"[{\[]", text):
        try:
            return json.dumps(json.JSONDecoder().raw_decode(text, opening.start())[0], sort_keys=True).lower()
        except (ValueError, RecursionError):
            continue
    return None
