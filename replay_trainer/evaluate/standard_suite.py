"""The standard suite's questions as slices, and as items for one model."""

import math
import re
from dataclasses import dataclass, replace
from functools import partial

from replay_trainer.data import standard
from replay_trainer.data.rows import Part
from replay_trainer.data.standard.building import Question
from replay_trainer.data.templates import shared_prefix
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.data.turns import Messages
from replay_trainer.evaluate.item import Item
from replay_trainer.evaluate.prompts import PromptEncoder
from replay_trainer.inference.requests import Answer, Draft, Generation, Request

VALIDATION, QUICK = "validation", "quick"
SUITE_CONTEXT = 512  # Every item fits in so many tokens.
_FORMS = [standard.NAME, *(f"{standard.NAME}:{form}" for form in (QUICK, VALIDATION, f"{VALIDATION}:{QUICK}"))]
_NO_THOUGHT = {"chat_template_kwargs": {"enable_thinking": False}}
_BRIEFLY = "\nReply with the answer alone."


def is_standard(name: object) -> bool:
    return isinstance(name, str) and name.strip().lower().partition(":")[0] == standard.NAME


def standard_parts(name: str) -> list[Part]:
    if (name := name.strip().lower()) not in _FORMS:
        raise ValueError(f"There is no suite {name!r}. Choose from {_FORMS}.")
    most = standard.QUICK_ITEMS if QUICK in name else None
    return [
        Part(
            own,
            [{"prompt": _turns(one) or one.opening, "task_item": one} for one in questions[:most]],
            name,
            unit="item",
        )
        for own, questions in standard.questions(VALIDATION in name).items()
    ]


def validation_split(part: Part) -> Part | None:
    """The quick validation items of the same slice, unless these are validation items themselves."""
    if VALIDATION in part.origin:
        return None
    splits = {split.name: split for split in standard_parts(_FORMS[-1])}
    return replace(splits[part.name.rpartition("/")[2]], name=part.name)


def _turns(question: Question) -> Messages:
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(question.turns)]


@dataclass(frozen=True)
class QuestionMaker:
    """Unless `gives_openings`, the model starts each answer itself, as a served one must."""

    asker: PromptEncoder
    is_chat: bool
    gives_openings: bool

    def make(self, question: Question, max_new_tokens: int | None, stop: tuple[str, ...]) -> Item:
        expected = " | ".join(answer.strip() for answer in question.answers) or f"regex {question.pattern}"
        asked = question.turns[-1] if question.turns else question.opening
        if question.answers and self.gives_openings:
            return self._in_one_pass(question, asked, expected)
        turns = _turns(question) or [{"role": "user", "content": f"Give the next word: {question.opening}"}]
        turns[-1]["content"] += _BRIEFLY * bool(question.answers)
        limit, pattern = max_new_tokens or question.max_new_tokens, re.compile(question.pattern)
        request, cut = self.asker.generation(turns if self.is_chat else turns[-1]["content"], limit, stop, _NO_THOUGHT)
        if isinstance(request, Generation) and self.is_chat and not cut:  # Some templates think whatever they are told.
            request = replace(request, input_ids=self.asker.after_thought(turns, _NO_THOUGHT))
        return Item(
            "accuracy",
            [request],
            lambda answers: bool(pattern.search(answers[0]["text"].strip())),
            lambda answers: answers[0]["text"],
            asked,
            expected,
            cut,
            must_end=question.must_end,
        )

    def _in_one_pass(self, question: Question, asked: str, expected: str) -> Item:
        encoder, lead = self.asker.encoder, ""
        if question.turns and self.is_chat:
            context, encode = self.asker.after_thought(_turns(question), _NO_THOUGHT), self.asker.bare
        else:
            context, encode = [], partial(_begun, encoder)
            lead = f"Question: {question.turns[0]}\nAnswer: " if question.turns else ""
        drafts: list[Request] = []
        begun = []
        for opening, answer in _ways_to_say(question):
            opened, whole = encode(lead + opening), encode(lead + opening + answer)
            start = max(shared_prefix(opened, whole), not context)  # Tokens may merge across the join.
            if len(context + whole) > (encoder.max_length or math.inf):
                raise ValueError(f"the item does not fit in {encoder.max_length} tokens. Raise the limit to 512.")
            drafts.append(Draft(context + whole, len(context) + start))
            begun.append(whole[:start])
        before = encode(lead + question.opening)

        def said(answers: list[Answer]) -> list[str]:
            """After the opening."""
            decode = encoder.tokenizer.decode
            texts = (str(decode(ids + own["predictions"])) for ids, own in zip(begun, answers, strict=True))
            opening = str(decode(before))
            return [text[len(opening) :] if text.startswith(opening) else "" for text in texts]

        def right(answers: list[Answer]) -> str | None:
            return next((text for text in said(answers) if _goes_on_with(text, question)), None)

        def show(answers: list[Answer]) -> str:
            return question.opening + (right(answers) or said(answers)[0])

        return Item("accuracy", drafts, lambda answers: bool(right(answers)), show, asked, expected)


def _begun(encoder: Encoder, text: str) -> list[int]:
    """With what the tokenizer puts before a text, but not what it puts after."""
    found = encoder.tokenizer(text, return_special_tokens_mask=True)
    return found["input_ids"][: len(found["input_ids"]) - found["special_tokens_mask"][::-1].index(0)]


def _ways_to_say(question: Question) -> list[tuple[str, str]]:
    """Openings, each with a right answer.

    "It is" can go on in many harmless ways. So the model is also given the space before a number, or the mark that
    opens bold text, after which it has to answer.
    """
    opening, (first, *_) = question.opening, question.answers
    plainly = [(opening, answer) for answer in question.answers]
    if not (question.turns and question.is_prose and first.startswith(" ")):
        return plainly
    return [(f"{opening} ", first[1:])] if first[1].isdigit() else [*plainly, (f"{opening} **", first[1:])]


def _goes_on_with(text: str, question: Question) -> bool:
    """In any letter case if it is prose, and not as the start of a longer word or number."""
    flags = re.IGNORECASE if question.is_prose else re.NOFLAG
    ends = {answer.strip(): r"(?![A-Za-z0-9_])" * answer[-1].isalnum() for answer in question.answers}
    return any(re.match(rf"\s*(?:\*\*)?{re.escape(answer)}{end}", text, flags) for answer, end in ends.items())
