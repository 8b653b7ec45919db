"""A base model's answers, from the cache where it has them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict

import torch
import transformers

from replay_trainer.cache import Cache
from replay_trainer.data.formats import Encoder
from replay_trainer.scoring.generation import end_tokens
from replay_trainer.scoring.prefix_tree import carries_state
from replay_trainer.scoring.requests import Answer, Generation, Likelihood, Request, with_packed_top
from replay_trainer.scoring.runner import Runner
from replay_trainer.scoring.thoughts import may_think
from replay_trainer.scoring.weights import weights_digest

FORMAT_VERSION, _KEY_VERSION = 3, 1


class _Entry(TypedDict):
    """Version 1 was the list of answers alone."""

    end_of_turn: int | None
    answers: list[Answer]


def cached_answers(
    folder: Path, runner: Runner, requests: Sequence[Request], settings: Mapping[str, object], progress: str | None
) -> list[Answer]:
    encoder = runner.encoder
    generates = encoder.kind != "other" and encoder.processing_class is not None
    decoding = [end_tokens(runner.model, encoder.tokenizer), encoder.tokenizer.get_vocab()] if generates else None
    software = [_KEY_VERSION, torch.__version__, transformers.__version__, torch.get_num_threads()]
    if carries_state(runner.model):  # Earlier versions shared such a model's prefixes, and cached wrong scores.
        software.append("each row alone")
    key = [weights_digest(runner.model), [vars(request) for request in requests], settings, decoding, software]
    cache: Cache[_Entry | list[Answer]] = Cache(folder / "scores", "scores", FORMAT_VERSION, "answers")
    stored = cache.get(key) or []
    if not isinstance(stored, list) and stored["end_of_turn"] == encoder.end_of_turn:
        return list(map(with_packed_top, stored["answers"]))
    older = enumerate(stored if isinstance(stored, list) else ())
    known = {index: answer for index, answer in older if _still_holds(requests[index], answer, encoder)}
    if missing := [index for index in range(len(requests)) if index not in known]:
        known.update(zip(missing, runner.answer([requests[index] for index in missing], progress), strict=True))
    answers = [known[index] for index in range(len(requests))]
    cache.put(key, {"end_of_turn": encoder.end_of_turn, "answers": answers})
    return answers


def _still_holds(request: Request, answer: Answer, encoder: Encoder) -> bool:
    """Version 1 counted no ends of turns, and left a thought in the text."""
    if isinstance(request, Generation):
        return not (may_think(encoder.tokenizer) or "think" in answer["text"].lower())
    return not isinstance(request, Likelihood) or encoder.end_of_turn not in request.labels
