"""Caches a base model's answers on disk."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict

import torch
import transformers

from replay_trainer.cache import Cache
from replay_trainer.inference.generation import end_tokens
from replay_trainer.inference.requests import Answer, Request
from replay_trainer.inference.runner import Runner
from replay_trainer.models.checksums import weights_digest

FORMAT_VERSION = 3
_KEY_VERSION = 2


class _Entry(TypedDict):
    end_of_turn: int | None
    answers: list[Answer]


def cached_answers(
    folder: Path, runner: Runner, requests: Sequence[Request], settings: Mapping[str, object], progress: str | None
) -> list[Answer]:
    """Return the runner's answers to `requests`, from the cache in `folder` if it has them.

    The cache key covers the weights, the requests, `settings`, the end tokens, the vocabulary and the library versions.
    """
    encoder = runner.encoder
    generates = encoder.kind != "other" and encoder.processing_class is not None
    decoding = [end_tokens(runner.model, encoder.tokenizer), encoder.tokenizer.get_vocab()] if generates else None
    software = [_KEY_VERSION, torch.__version__, transformers.__version__, torch.get_num_threads()]
    key = [weights_digest(runner.model), [vars(request) for request in requests], settings, decoding, software]
    cache: Cache[_Entry] = Cache(folder / "scores", "scores", FORMAT_VERSION, "answers")
    stored = cache.get(key)
    if stored and stored["end_of_turn"] == encoder.end_of_turn:
        return stored["answers"]
    answers = runner.answer(requests, progress)
    cache.put(key, {"end_of_turn": encoder.end_of_turn, "answers": answers})
    return answers
