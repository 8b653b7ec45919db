"""A saved model stops where its own settings say, which no likelihood shows. These compare two models' settings."""

from dataclasses import dataclass
from itertools import pairwise

import torch

from replay_trainer.data.model_kinds import IGNORED, inner_model
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.evaluate.suite import Suite
from replay_trainer.inference.generation import end_tokens
from replay_trainer.inference.requests import Divergence, Draft, Likelihood, Request
from replay_trainer.report.text import quoted


@dataclass(frozen=True)
class StoppingSettings:
    """What a model's generation config does to its answers.

    Attributes:
        tokens: Those that stop its generation.
        settings: The names of its settings that stop it at a turn's end.
        banned: The tokens that it may never write.
        fewest_new_tokens: It may not stop before so many.
    """

    tokens: frozenset[int]
    settings: frozenset[str]
    banned: frozenset[int]
    fewest_new_tokens: int

    @classmethod
    def of(cls, model: torch.nn.Module, encoder: Encoder) -> "StoppingSettings | None":
        """None for a model that writes no text."""
        if encoder.kind == "other" or encoder.processing_class is None:
            return None
        tokens = end_tokens(model, encoder.tokenizer)
        by_setting = {"generation_config.eos_token_id": end_tokens(model, None), "end tokens": tokens}
        end = encoder.tokenizer.eos_token_id if encoder.end_of_turn is None else encoder.end_of_turn
        config = inner_model(model).generation_config
        words = getattr(config, "bad_words_ids", None) or ()
        banned = {*(getattr(config, "suppress_tokens", None) or ()), *(word[0] for word in words if len(word) == 1)}
        settings = frozenset(name for name, own in by_setting.items() if end in own)
        return cls(frozenset(tokens), settings, frozenset(banned), getattr(config, "min_new_tokens", None) or 0)


def lost_settings(base: StoppingSettings | None, tuned: StoppingSettings | None) -> list[str]:
    """Those that end the base model's turns, and no longer the tuned one's."""
    return [] if base is None or tuned is None else sorted(base.settings - tuned.settings)


def generation_faults(base: StoppingSettings | None, tuned: StoppingSettings | None, suite: Suite) -> list[str]:
    """Return what the tuned model's generation config would break, although its scores do not show it."""
    if tuned is None:
        return []
    return list(filter(None, [_early_stop(base, tuned, suite), _blocked_answer(base, tuned, suite)]))


def _blocked_answer(base: StoppingSettings | None, tuned: StoppingSettings, suite: Suite) -> str | None:
    """A new ban on a token that the items' answers need, or a new minimum length that they do not reach."""
    banned = tuned.banned - (base.banned if base else frozenset())
    fewest = tuned.fewest_new_tokens if tuned.fewest_new_tokens > (base.fewest_new_tokens if base else 0) else 0
    if not (banned or fewest):
        return None
    tokenizer = suite.encoder.tokenizer
    for item in (item for ready in suite.slices.values() for item in ready.items):
        scored = [token for request in item.requests for token in _answer_in(request) if token != IGNORED]
        answer = scored or tokenizer(item.expected, add_special_tokens=False)["input_ids"]
        if needed := banned.intersection([*answer, *tuned.tokens]):
            word = quoted(str(tokenizer.decode([min(needed)])))
            return (
                f'It may no longer write "{word}", which its answers need. Take that out of suppress_tokens and '
                "bad_words_ids in its generation_config.json."
            )
        if 0 < len(answer) < fewest:
            return (
                f"It may not stop before {fewest} tokens, and so runs on past shorter answers. Lower min_new_tokens in "
                "its generation_config.json."
            )
    return None


def _early_stop(base: StoppingSettings | None, tuned: StoppingSettings, suite: Suite) -> str | None:
    """A new end token that stands in the middle of the items' answers."""
    encoder = suite.encoder
    added = (
        tuned.tokens - (base.tokens if base else frozenset()) - {encoder.end_of_turn, encoder.tokenizer.eos_token_id}
    )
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
