"""A model's answers on disk, keyed by everything that they depend on."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from replay_trainer.files import digest, read_stored, stored_json, write_atomically
from replay_trainer.scoring.generation import end_tokens
from replay_trainer.scoring.requests import Answer, Request
from replay_trainer.scoring.runner import Runner
from replay_trainer.scoring.weights import weights_digest

FORMAT_VERSION = 1
logger = logging.getLogger(__name__)


def cached_answers(
    folder: Path, runner: Runner, requests: Sequence[Request], settings: dict[str, Any], progress: str | None
) -> list[Answer]:
    """A damaged entry is computed again, and a folder that cannot be written costs only the saving."""
    encoder = runner.encoder
    generates = encoder.kind != "other" and encoder.processing_class is not None
    decoding = [end_tokens(runner.model, encoder.tokenizer), encoder.tokenizer.get_vocab()] if generates else None
    software = [FORMAT_VERSION, torch.__version__, transformers.__version__, torch.get_num_threads()]
    key = digest([weights_digest(runner.model), [vars(request) for request in requests], settings, decoding, software])
    path = folder / "scores" / f"{key}.json"
    try:
        stored = read_stored(path, "scores", FORMAT_VERSION)
        if stored["checksum"] == digest(stored["answers"]):
            return stored["answers"]
    except (OSError, ValueError, KeyError):
        pass
    answers = runner.answer(requests, progress)
    try:
        write_atomically(path, stored_json("scores", FORMAT_VERSION, {"checksum": digest(answers), "answers": answers}))
    except OSError as error:
        logger.warning("The base model's scores could not be cached: %s", error)
    return answers
