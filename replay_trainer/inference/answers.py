"""Greedy answers as text: where each one stops, and what is its thought and what its answer."""

from collections.abc import Sequence
from typing import Any

import torch

from replay_trainer.data.tokenizing import Encoder
from replay_trainer.inference.continuous import Completion
from replay_trainer.inference.generation import GenerationSettings, generate
from replay_trainer.inference.requests import Answer, Generation, ThinkingGeneration, with_nan_flag
from replay_trainer.inference.thoughts import decode_answer, has_closing, has_thought, open_thought, thought_of

_TAIL_TOKENS = 12  # Enough for any mark that opens or closes a thought.


def until_stop(text: str, stop: Sequence[str]) -> tuple[str, bool]:
    """Return the text before the first stop string, and whether there was one.

    Leading white space does not count, or a model that opens with a line break would never answer.
    """
    start = len(text) - len(text.lstrip())
    ends = [found for mark in stop if (found := text.find(mark, start)) >= 0]
    return text[: min(ends, default=None)], bool(ends)


def token_limit(request: Generation) -> int:
    """Return the most tokens that a request may generate, with its thought."""
    return request.max_new_tokens + (request.thought_tokens if isinstance(request, ThinkingGeneration) else 0)


def greedy_answers(
    model: torch.nn.Module, encoder: Encoder, requests: Sequence[Generation], device: torch.device, **options: Any
) -> list[Answer]:
    """Answer generation requests. `options` are fields of `GenerationSettings`."""
    readers = [_AnswerReader(encoder, request) for request in requests]
    settings = GenerationSettings(
        list(map(token_limit, requests)), should_stop=lambda row, ids: readers[row].should_stop(ids), **options
    )
    completions = generate(model, encoder, [request.input_ids for request in requests], device, settings)
    return [reader.answer(completion) for reader, completion in zip(readers, completions, strict=True)]


class _AnswerReader:
    """Follows one row's tokens as they are generated. Only the last few are decoded at each step."""

    def __init__(self, encoder: Encoder, request: Generation) -> None:
        self._tokenizer = encoder.tokenizer
        self._request = request
        self._prompt_opens_thought = encoder.kind == "causal" and bool(
            open_thought(encoder.tokenizer, request.input_ids)
        )
        self._is_thinking = self._prompt_opens_thought
        self._thought_length = 0
        self._tail_tokens = _TAIL_TOKENS + max((len(mark.encode()) for mark in request.stop), default=0)

    def should_stop(self, ids: list[int]) -> bool:
        """Return whether the answer has reached a stop string or, not counting its thought, its token limit."""
        request = self._request
        may_think = isinstance(request, ThinkingGeneration)
        if not (request.stop or may_think):
            return False
        tail = str(self._tokenizer.decode(ids[-self._tail_tokens :]))
        if may_think and not self._thought_length:
            if has_closing(tail):
                self._thought_length = len(ids)
                self._is_thinking = False
            else:
                self._is_thinking = self._is_thinking or has_thought(tail)
        if may_think and not self._is_thinking and len(ids) - self._thought_length >= request.max_new_tokens:
            return True
        return any(mark in tail for mark in request.stop) and self._text(ids)[1]

    def _text(self, ids: list[int]) -> tuple[str, bool]:
        return until_stop(decode_answer(self._tokenizer, ids, self._prompt_opens_thought), self._request.stop)

    def answer(self, completion: Completion) -> Answer:
        text, has_stopped = self._text(completion.ids)
        is_cut = completion.end_token is None and not has_stopped
        answer: Answer = {"text": text, "cut": is_cut, "predictions": completion.ids}
        if thought := thought_of(str(self._tokenizer.decode(completion.ids)), self._prompt_opens_thought):
            answer["thought"], answer["thought_is_closed"] = thought
        return with_nan_flag(answer, completion.has_nan)
