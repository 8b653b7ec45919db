"""Compares two models' generation configs. A bad config breaks a saved model without changing any likelihood."""

from dataclasses import dataclass
from itertools import pairwise

import torch

from replay_trainer.data.model_kinds import IGNORED, inner_model
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.evaluate.suite import Suite
from replay_trainer.inference.generation import end_tokens
from replay_trainer.inference.requests import Divergence, Likelihood, Request
from replay_trainer.report.text import quoted


@dataclass(frozen=True)
class StoppingSettings:
    """The parts of a model's generation config that decide where its answers end.

    Attributes:
        tokens: The token ids that stop generation.
        settings: The names of the settings that include the end-of-turn token.
        banned: The token ids that the model may never generate.
        min_new_tokens: The minimum length of a generation.
    """

    tokens: frozenset[int]
    settings: frozenset[str]
    banned: frozenset[int]
    min_new_tokens: int

    @classmethod
    def of(cls, model: torch.nn.Module, encoder: Encoder) -> "StoppingSettings | None":
        """Return the model's settings, or None if it does not generate text."""
        if encoder.kind == "other" or encoder.processing_class is None:
            return None
        tokens = end_tokens(model, encoder.tokenizer)
        by_setting = {"generation_config.eos_token_id": end_tokens(model, None), "end tokens": tokens}
        end_of_turn = encoder.tokenizer.eos_token_id if encoder.end_of_turn is None else encoder.end_of_turn
        settings = frozenset(name for name, ids in by_setting.items() if end_of_turn in ids)
        config = inner_model(model).generation_config
        banned = set(getattr(config, "suppress_tokens", None) or ())
        bad_words = getattr(config, "bad_words_ids", None) or ()
        banned.update(word[0] for word in bad_words if len(word) == 1)
        return cls(frozenset(tokens), settings, frozenset(banned), getattr(config, "min_new_tokens", None) or 0)


def lost_stop_settings(base: StoppingSettings | None, tuned: StoppingSettings | None) -> list[str]:
    """Return the names of the settings that end a turn for the base model but not for the tuned model."""
    return [] if base is None or tuned is None else sorted(base.settings - tuned.settings)


def generation_faults(base: StoppingSettings | None, tuned: StoppingSettings | None, suite: Suite) -> list[str]:
    """Return what the tuned model's generation config would break, although its scores do not show it."""
    if tuned is None:
        return []
    return list(filter(None, [_early_stop(base, tuned, suite), _blocked_answer(base, tuned, suite)]))


def _blocked_answer(base: StoppingSettings | None, tuned: StoppingSettings, suite: Suite) -> str | None:
    """Return a fault if a newly banned token or a higher minimum length rules out an item's answer."""
    banned = tuned.banned - (base.banned if base else frozenset())
    base_min_length = base.min_new_tokens if base else 0
    min_length = tuned.min_new_tokens if tuned.min_new_tokens > base_min_length else 0
    if not (banned or min_length):
        return None
    tokenizer = suite.encoder.tokenizer
    for item in suite.items:
        scored = [token for request in item.requests for token in _scored_tokens(request) if token != IGNORED]
        answer = scored or tokenizer(item.expected, add_special_tokens=False)["input_ids"]
        if needed := banned.intersection([*answer, *tuned.tokens]):
            word = quoted(str(tokenizer.decode([min(needed)])))
            return (
                f'It may no longer write "{word}", which its answers need. Take that out of suppress_tokens and '
                "bad_words_ids in its generation_config.json."
            )
        if 0 < len(answer) < min_length:
            return (
                f"It may not stop before {min_length} tokens, and so runs on past shorter answers. Lower "
                "min_new_tokens in its generation_config.json."
            )
    return None


def _early_stop(base: StoppingSettings | None, tuned: StoppingSettings, suite: Suite) -> str | None:
    """Return a fault if a newly added end token occurs in the middle of an item's answer."""
    encoder = suite.encoder
    base_tokens = base.tokens if base else frozenset()
    added = tuned.tokens - base_tokens - {encoder.end_of_turn, encoder.tokenizer.eos_token_id}
    if not added:
        return None
    for request in (request for item in suite.items for request in item.requests):
        for token, next_token in pairwise(_scored_tokens(request)):
            if token in added and next_token not in (IGNORED, encoder.end_of_turn):
                word = quoted(str(encoder.tokenizer.decode([token])))
                return (
                    f'Its end tokens now include "{word}", which cuts its answers short. Take that out of '
                    "eos_token_id in its generation_config.json."
                )
    return None


def _scored_tokens(request: Request) -> list[int]:
    """Return the answer tokens that a request scores by teacher forcing. A generation has none."""
    if isinstance(request, Divergence):
        return request.labels[:-1]  # The last label is a placeholder.
    if isinstance(request, Likelihood):
        return request.labels
    return []
