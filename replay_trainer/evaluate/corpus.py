"""Metrics that are one ratio over a whole slice. Each item gives its part of the numerator and of the denominator."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch

from replay_trainer.data.columns import Row
from replay_trainer.data.model_kinds import IGNORED
from replay_trainer.data.processing import Collated
from replay_trainer.evaluate.checks import needed_answers
from replay_trainer.evaluate.item import Item
from replay_trainer.inference.features import Features
from replay_trainer.inference.requests import Answer, Batched, Request

Entities = set[tuple[str, int, int]]


@cache
def _library(name: str, metric: str, extra: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        library = name.partition(".")[0]
        raise ValueError(
            f"the metric {metric!r} needs {library}. Install replay_trainer with its `{extra}` extra."
        ) from None


def error_counter(metric: str, reference: str) -> tuple[Callable[[str], float], int]:
    """What counts a text's edits, and the reference's words or characters. Case and punctuation do not count."""
    jiwer = _library("jiwer", metric, "speech")
    align = jiwer.process_words if metric == "wer" else jiwer.process_characters

    def plain(text: str) -> str:
        return " ".join(_without_punctuation(metric)(text.casefold().replace("-", " ")).split())

    def errors(text: str) -> float:
        found = align(wanted, plain(text))
        return found.substitutions + found.deletions + found.insertions

    if not (wanted := plain(reference)):
        raise ValueError(f"{metric!r} needs a reference that has words, not {reference!r:.60}.")
    return errors, len(wanted.split() if metric == "wer" else wanted)


@cache
def _without_punctuation(metric: str) -> Callable[[str], str]:
    return _library("jiwer", metric, "speech").RemovePunctuation()


def error_rate_item(metric: str, request: Request, row: Row, text: Callable[[list[Answer]], str], prompt: str) -> Item:
    errors, length = error_counter(metric, reference := needed_answers(row)[0])
    return Item(metric, [request], lambda found: errors(text(found)), text, prompt, reference, weigh=lambda _: length)


def entities(tags: Sequence[int], names: Mapping[int, str]) -> Entities:
    """Each one's type, and its first and last word. A class that the base model lacks is a type of its own."""
    seqeval = _library("seqeval.metrics.sequence_labeling", "entity_f1", "entities")
    return set(seqeval.get_entities([names.get(tag, f"I-class {tag}") for tag in tags]))


def has_entity_tags(names: Mapping[int, str]) -> bool:
    return any(name[:2] in ("B-", "I-", "S-") for name in names.values())


def entity_item(features: Features, text: str, names: Mapping[int, str]) -> Item:
    """F1 is twice the entities found rightly, over those found and those that there are."""
    labels = features.get("labels")
    if not (isinstance(labels, torch.Tensor) and labels.ndim == 1 and has_entity_tags(names)):
        raise ValueError("'entity_f1' needs a tag for each token, and a model whose classes are such as 'B-PER'.")
    places = (labels != IGNORED).nonzero()[:, 0].tolist()
    wanted = entities(labels[places].tolist(), names)

    def found(answers: list[Answer]) -> Entities:
        return entities([answers[0]["predictions"][place] for place in places], names)

    def worded(spans: Entities) -> str:
        words = text.split() if len(text.split()) == len(places) else [str(at) for at in range(len(places))]
        return ", ".join(f"{' '.join(words[first : last + 1])} ({kind})" for kind, first, last in sorted(spans))

    inputs = Collated({name: value[None] for name, value in features.items() if name != "labels"})
    return Item(
        "entity_f1",
        [Batched(inputs, predicts=True)] * bool(places),
        judge=lambda answers: 2 * len(found(answers) & wanted),
        show=lambda answers: worded(found(answers)),
        prompt=text,
        expected=worded(wanted),
        weigh=lambda answers: len(found(answers)) + len(wanted),
    )
