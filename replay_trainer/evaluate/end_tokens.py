"""A saved model stops where its own settings say, which no likelihood shows. These compare two models' settings."""

from dataclasses import dataclass
from itertools import pairwise

import torch

from replay_trainer.data.formats import Encoder
from replay_trainer.data.model_kinds import IGNORED
from replay_trainer.evaluate.suite import Suite
from replay_trainer.evaluate.text import quoted
from replay_trainer.scoring.generation import end_tokens
from replay_trainer.scoring.requests import Divergence, Draft, Likelihood, Request


@dataclass(frozen=True)
class EndTokens:
    """`tokens` stop the model's generation, and `settings` names those of its settings that stop it at a turn's end."""

    tokens: frozenset[int]
    settings: frozenset[str]

    @classmethod
    def of(cls, model: torch.nn.Module, encoder: Encoder) -> "EndTokens | None":
        """None for a model that writes no text."""
        if encoder.kind == "other" or encoder.processing_class is None:
            return None
        tokens = end_tokens(model, encoder.tokenizer)
        by_setting = {"generation_config.eos_token_id": end_tokens(model, None), "end tokens": tokens}
        end = encoder.tokenizer.eos_token_id if encoder.end_of_turn is None else encoder.end_of_turn
        return cls(frozenset(tokens), frozenset(name for name, own in by_setting.items() if end in own))


def lost_settings(base: EndTokens | None, tuned: EndTokens | None) -> list[str]:
    """Those that end the base model's turns, and no longer the tuned one's."""
    return [] if base is None or tuned is None else sorted(base.settings - tuned.settings)


def early_stop(base: EndTokens | None, tuned: EndTokens | None, suite: Suite) -> str | None:
    """The fault of a tuned model with a new end token that stands in the middle of the items' answers."""
    if tuned is None:
        return None
    encoder = suite.encoder
    usual = base.tokens if base else {encoder.tokenizer.eos_token_id}
    added = tuned.tokens - usual - {encoder.end_of_turn}
    items = (item for ready in suite.slices.values() for item in ready.items) if added else ()
    for request in (request for item in items for request in item.requests):
        for token, following in pairwise(_answer_in(request)):
            if token in added and following not in (IGNORED, encoder.end_of_turn):
                return (
                    f'Its end tokens now include "{quoted(str(encoder.tokenizer.decode([token])))}", which cuts its '
                    "answers short. Take that out of eos_token_id in its generation_config.json."
                )
    return None


def _answer_in(request: Request) -> list[int]:
    """The tokens that are scored without being generated."""
    if isinstance(request, Likelihood):
        return request.labels
    if isinstance(request, Draft):
        return request.input_ids[request.start :]
    if isinstance(request, Divergence):
        return request.input_ids[len(request.input_ids) - len(request.top["rest"]) + 1 :]
    return []
