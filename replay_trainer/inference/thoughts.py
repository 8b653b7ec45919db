"""Tells a thinking model's answer from the thought before it."""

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
    """If a prompt ends by opening a thought, as some chat templates have it, the mark that would close it."""
    tail = str(tokenizer.decode(list(context[-_TAIL_TOKENS:]))).rstrip()
    return next((closing for opening, closing in _MARKS.items() if tail.endswith(opening)), None)


def has_closing(text: str) -> bool:
    return bool(_CLOSING.search(text))


def has_thought(text: str) -> bool:
    """Or a part of one."""
    return bool(_OPENING.search(text)) or has_closing(text)


def may_think(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether it has a token for either end of a thought."""
    marks = "".join([*_MARKS, *_MARKS.values()])
    return any(len(token) > 3 and token in marks for token in tokenizer.get_added_vocab())


def without_thought(text: str) -> str:
    """For text that comes without its tokens."""
    rest = _OPENING.split(_CLOSING.split(text)[-1])[0]
    return text if rest == text else rest.lstrip()


def answer_in(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], is_thinking: bool) -> str:
    """What follows the thought, without any that is unfinished. `is_thinking` if the prompt opened one."""
    *thoughts, rest = _CLOSING.split(str(tokenizer.decode(list(ids))))  # The marks may be special tokens.
    rest, *unfinished = _OPENING.split(rest)
    if is_thinking and not thoughts:
        return ""
    if not (thoughts or unfinished):
        return str(tokenizer.decode(list(ids), skip_special_tokens=True))
    for token in tokenizer.added_tokens_decoder.values():
        rest = rest.replace(token.content, "") if token.special else rest
    return rest.lstrip()
