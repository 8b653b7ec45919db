"""Turns the standard suite's questions into slices, and into items for one model."""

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

VALIDATION = "validation"
SUITE_MAX_LENGTH = 512  # Every item fits in this many tokens.
_QUICK_VALIDATION = f"{standard.NAME}:{VALIDATION}:quick"
# Each name of the suite, and how many items of each slice it has. None is all.
_SIZES = {
    standard.NAME: None,
    f"{standard.NAME}:quick": standard.QUICK_ITEMS,
    "smoke": standard.SMOKE_ITEMS,
    f"{standard.NAME}:{VALIDATION}": None,
    _QUICK_VALIDATION: standard.QUICK_ITEMS,
}
_THINKING_OFF = {"chat_template_kwargs": {"enable_thinking": False}}
_ANSWER_ONLY = "\nReply with the answer alone."


def is_standard(name: object) -> bool:
    return isinstance(name, str) and name.strip().lower().partition(":")[0] in _SIZES


def standard_parts(name: str) -> list[Part]:
    """Return one part for each slice of the named suite, such as "standard" or "standard:quick"."""
    name = name.strip().lower()
    if name not in _SIZES:
        raise ValueError(f"There is no suite {name!r}. Choose from {list(_SIZES)}.")
    limit = _SIZES[name]
    parts = []
    for slice_name, questions in standard.questions(VALIDATION in name).items():
        rows = [
            {"prompt": _chat_turns(question) or question.opening, "task_item": question}
            for question in questions[:limit]
        ]
        parts.append(Part(slice_name, rows, name, unit="item"))
    return parts


def validation_split(part: Part) -> Part | None:
    """Return the quick validation items for the same slice, or None if `part` holds validation items already."""
    if VALIDATION in part.origin:
        return None
    splits = {split.name: split for split in standard_parts(_QUICK_VALIDATION)}
    return replace(splits[part.name.rpartition("/")[2]], name=part.name)


def _chat_turns(question: Question) -> Messages:
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(question.turns)]


@dataclass(frozen=True)
class QuestionItemMaker:
    """Makes items from the standard suite's questions.

    Attributes:
        prompts: Encodes prompts for the model.
        is_chat: Whether to use the chat template.
        can_prefill: Whether the model is given each answer's first words, the question's `opening`. Otherwise it
            generates the whole answer, as a served model must.
    """

    prompts: PromptEncoder
    is_chat: bool
    can_prefill: bool

    def make(self, question: Question, max_new_tokens: int | None, stop: tuple[str, ...]) -> Item:
        """Return the item for one question."""
        expected = " | ".join(answer.strip() for answer in question.answers) or f"regex {question.pattern}"
        shown_prompt = question.turns[-1] if question.turns else question.opening
        if question.answers and self.can_prefill:
            return self._teacher_forced_item(question, shown_prompt, expected)
        turns = _chat_turns(question) or [{"role": "user", "content": f"Give the next word: {question.opening}"}]
        if question.answers:
            turns[-1]["content"] += _ANSWER_ONLY
        prompt = turns if self.is_chat else turns[-1]["content"]
        limit = max_new_tokens or question.max_new_tokens
        request, truncated = self.prompts.generation(prompt, limit, stop, _THINKING_OFF)
        if isinstance(request, Generation) and self.is_chat and not truncated:
            # Some templates open a thought even with thinking turned off, so close it.
            request = replace(request, input_ids=self.prompts.ids_before_answer(turns, _THINKING_OFF))
        pattern = re.compile(question.pattern)
        return Item(
            "accuracy",
            [request],
            judge=lambda answers: bool(pattern.search(answers[0]["text"].strip())),
            show=lambda answers: answers[0]["text"],
            prompt=shown_prompt,
            expected=expected,
            truncated=truncated,
            must_end=question.must_end,
        )

    def _teacher_forced_item(self, question: Question, shown_prompt: str, expected: str) -> Item:
        """Return an item that checks the model's greedy continuation with one forward pass for each correct answer."""
        encoder = self.prompts.encoder
        if question.turns and self.is_chat:
            context = self.prompts.ids_before_answer(_chat_turns(question), _THINKING_OFF)
            encode = self.prompts.token_ids
            lead = ""
        else:
            context = []
            encode = partial(_encode_without_trailing_specials, encoder)
            lead = f"Question: {question.turns[0]}\nAnswer: " if question.turns else ""
        drafts: list[Request] = []
        prefixes = []
        for prefill, answer in _answer_variants(question):
            prefill_ids = encode(lead + prefill)
            full_ids = encode(lead + prefill + answer)
            # Tokens may merge across the join, and at least one token must precede the first prediction.
            start = max(shared_prefix(prefill_ids, full_ids), 0 if context else 1)
            if len(context + full_ids) > (encoder.max_length or math.inf):
                raise ValueError(f"the item does not fit in {encoder.max_length} tokens. Raise the limit to 512.")
            drafts.append(Draft(context + full_ids, len(context) + start))
            prefixes.append(full_ids[:start])
        opening_ids = encode(lead + question.opening)

        def continuations(answers: list[Answer]) -> list[str]:
            """Return the text that the model predicted after the question's opening, for each draft."""
            decode = encoder.tokenizer.decode
            texts = (str(decode(ids + answer["predictions"])) for ids, answer in zip(prefixes, answers, strict=True))
            opening = str(decode(opening_ids))
            return [text[len(opening) :] if text.startswith(opening) else "" for text in texts]

        def first_correct(answers: list[Answer]) -> str | None:
            return next((text for text in continuations(answers) if _starts_with_answer(text, question)), None)

        def show(answers: list[Answer]) -> str:
            return question.opening + (first_correct(answers) or continuations(answers)[0])

        return Item("accuracy", drafts, lambda answers: bool(first_correct(answers)), show, shown_prompt, expected)


def _encode_without_trailing_specials(encoder: Encoder, text: str) -> list[int]:
    """Tokenize `text` with leading special tokens such as BOS, but without trailing ones such as EOS."""
    encoded = encoder.tokenizer(text, return_special_tokens_mask=True)
    trailing = encoded["special_tokens_mask"][::-1].index(0)
    return encoded["input_ids"][: len(encoded["input_ids"]) - trailing]


def _answer_variants(question: Question) -> list[tuple[str, str]]:
    """Return the (prefill, correct answer) pairs to try.

    "It is" can continue in many harmless ways. So the prefill also includes the space before a number, or the `**`
    that opens bold text, after which the model has to answer.
    """
    opening = question.opening
    first = question.answers[0]
    plain = [(opening, answer) for answer in question.answers]
    if not (question.turns and question.is_prose and first.startswith(" ")):
        return plain
    if first[1].isdigit():
        return [(f"{opening} ", first[1:])]
    return [*plain, (f"{opening} **", first[1:])]


def _starts_with_answer(text: str, question: Question) -> bool:
    """Return whether `text` starts with a correct answer that is not part of a longer word or number.

    Letter case is ignored in prose.
    """
    flags = re.IGNORECASE if question.is_prose else re.NOFLAG
    ends = {answer.strip(): r"(?![A-Za-z0-9_])" if answer[-1].isalnum() else "" for answer in question.answers}
    return any(re.match(rf"\s*(?:\*\*)?{re.escape(answer)}{end}", text, flags) for answer, end in ends.items())
