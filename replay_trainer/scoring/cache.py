"""A model's answers on disk, keyed by everything that they depend on."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from replay_trainer.data.formats import Encoder
from replay_trainer.files import digest, read_stored, stored_json, write_atomically
from replay_trainer.scoring.generation import end_tokens
from replay_trainer.scoring.requests import Answer, Generation, Likelihood, Request
from replay_trainer.scoring.runner import Runner
from replay_trainer.scoring.thoughts import may_think
from replay_trainer.scoring.weights import weights_digest

FORMAT_VERSION, _KEY_VERSION = 2, 1
logger = logging.getLogger(__name__)


def cached_answers(
    folder: Path, runner: Runner, requests: Sequence[Request], settings: dict[str, Any], progress: str | None
) -> list[Answer]:
    """A damaged entry is computed again, and a folder that cannot be written costs only the saving."""
    encoder = runner.encoder
    generates = encoder.kind != "other" and encoder.processing_class is not None
    decoding = [end_tokens(runner.model, encoder.tokenizer), encoder.tokenizer.get_vocab()] if generates else None
    software = [_KEY_VERSION, torch.__version__, transformers.__version__, torch.get_num_threads()]
    key = digest([weights_digest(runner.model), [vars(request) for request in requests], settings, decoding, software])
    path = folder / "scores" / f"{key}.json"
    known: dict[int, Answer] = {}
    with suppress(OSError, ValueError, KeyError):
        stored = read_stored(path, "scores", FORMAT_VERSION)
        if stored["checksum"] == digest(stored["answers"]):
            known = dict(enumerate(stored["answers"]))
            if stored.get("end_of_turn", "unknown") != encoder.end_of_turn:
                known = {
                    index: found for index, found in known.items() if _still_holds(requests[index], found, encoder)
                }
    if not (missing := [index for index in range(len(requests)) if index not in known]):
        return list(known.values())
    known.update(zip(missing, runner.answer([requests[index] for index in missing], progress), strict=True))
    answers = [known[index] for index in range(len(requests))]
    content = {"checksum": digest(answers), "end_of_turn": encoder.end_of_turn, "answers": answers}
    try:
        write_atomically(path, stored_json("scores", FORMAT_VERSION, content))
    except OSError as error:
        logger.warning("The base model's scores could not be cached: %s", error)
    return answers


def _still_holds(request: Request, answer: Answer, encoder: Encoder) -> bool:
    """Version 1 counted no ends of turns, and left a thought in the text."""
    if isinstance(request, Generation):
        return not (may_think(encoder.tokenizer) or "think" in answer["text"].lower())
    return not isinstance(request, Likelihood) or not ("turns" in answer or encoder.end_of_turn in request.labels)
