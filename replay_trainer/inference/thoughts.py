"""Separates a reasoning model's answer from the reasoning (the "thought") that precedes it."""

import re
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

# How each family of models opens and closes a thought.
_MARKS = {
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
_OPENING = re.compile("|".join(map(re.escape, _MARKS)))
_CLOSING = re.compile("|".join(map(re.escape, _MARKS.values())))
_TAIL_TOKENS = 24


def open_thought(tokenizer: PreTrainedTokenizerBase, context: Sequence[int]) -> str | None:
    """Return the closing marker if the prompt ends by opening a thought, as some chat templates do, or else None."""
    tail = str(tokenizer.decode(list(context[-_TAIL_TOKENS:]))).rstrip()
    return next((closing for opening, closing in _MARKS.items() if tail.endswith(opening)), None)


def has_closing(text: str) -> bool:
    return bool(_CLOSING.search(text))


def has_thought(text: str) -> bool:
    """Return whether the text contains an opening or closing marker of a thought."""
    return bool(_OPENING.search(text)) or has_closing(text)


def may_think(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether the tokenizer has an added token that opens or closes a thought, or a template with a mark."""
    marks = "".join([*_MARKS, *_MARKS.values()])
    has_token = any(len(token) > 3 and token in marks for token in tokenizer.get_added_vocab())
    return has_token or has_thought(str(tokenizer.chat_template or ""))


def without_thought(text: str) -> str:
    """Return the text without its thoughts, finished or not. Use `decode_answer` if the token ids are known."""
    rest = _OPENING.split(_CLOSING.split(text)[-1])[0]
    return text if rest == text else rest.lstrip()


def thought_of(text: str, is_thinking: bool = False) -> tuple[str, bool] | None:
    """Return the first thought in the text and whether it is closed, or None if there is none.

    `is_thinking` says that the prompt opened a thought.
    """
    if not (is_thinking or has_thought(text)):
        return None
    before_closing, *after_closing = _CLOSING.split(text)
    return _OPENING.split(before_closing, maxsplit=1)[-1].strip(), bool(after_closing)


def decode_answer(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], is_thinking: bool) -> str:
    """Decode the text after the last thought, leaving out an unfinished thought.

    `is_thinking` says that the prompt opened a thought.
    """
    *thoughts, rest = _CLOSING.split(str(tokenizer.decode(list(ids))))  # The marks may be special tokens.
    rest, *unfinished = _OPENING.split(rest)
    if is_thinking and not thoughts:
        return ""
    if not (thoughts or unfinished):
        return str(tokenizer.decode(list(ids), skip_special_tokens=True))
    for token in tokenizer.added_tokens_decoder.values():
        if token.special:
            rest = rest.replace(token.content, "")
    return rest.lstrip()
