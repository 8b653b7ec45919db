"""Metrics that are one ratio over a whole slice: WER, CER and entity F1. Each item adds to both terms of the ratio."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch

from replay_trainer.data.columns import Row
from replay_trainer.data.model_kinds import IGNORED
from replay_trainer.data.processing import Collated
from replay_trainer.evaluate.checks import required_answers
from replay_trainer.evaluate.item import Item
from replay_trainer.inference.features import Features
from replay_trainer.inference.requests import Answer, Batched, Request

Entities = set[tuple[str, int, int]]


@cache
def _import_optional(name: str, metric: str, extra: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        library = name.partition(".")[0]
        raise ValueError(
            f"the metric {metric!r} needs {library}. Install replay_trainer with its `{extra}` extra."
        ) from None


def error_counter(metric: str, reference: str) -> tuple[Callable[[str], float], int]:
    """Return a function that counts a text's edits from `reference`, and the reference's length.

    Both are in words for "wer" and in characters for "cer". Case and punctuation are ignored.
    """
    jiwer = _import_optional("jiwer", metric, "speech")
    align = jiwer.process_words if metric == "wer" else jiwer.process_characters

    def normalize(text: str) -> str:
        return " ".join(_punctuation_remover(metric)(text.casefold().replace("-", " ")).split())

    def errors(text: str) -> float:
        alignment = align(expected, normalize(text))
        return alignment.substitutions + alignment.deletions + alignment.insertions

    expected = normalize(reference)
    if not expected:
        raise ValueError(f"{metric!r} needs a reference that has words, not {reference!r:.60}.")
    return errors, len(expected.split() if metric == "wer" else expected)


@cache
def _punctuation_remover(metric: str) -> Callable[[str], str]:
    return _import_optional("jiwer", metric, "speech").RemovePunctuation()


def error_rate_item(metric: str, request: Request, row: Row, text: Callable[[list[Answer]], str], prompt: str) -> Item:
    """Return a WER or CER item. `text` extracts the transcript from the model's answers."""
    reference = required_answers(row)[0]
    count_errors, length = error_counter(metric, reference)
    return Item(
        metric,
        [request],
        judge=lambda answers: count_errors(text(answers)),
        show=text,
        prompt=prompt,
        expected=reference,
        weigh=lambda _: length,
    )


def entities(tags: Sequence[int], names: Mapping[int, str]) -> Entities:
    """Return each entity as (type, first word, last word). A class id missing from `names` is a type of its own."""
    seqeval = _import_optional("seqeval.metrics.sequence_labeling", "entity_f1", "entities")
    return set(seqeval.get_entities([names.get(tag, f"I-class {tag}") for tag in tags]))


def has_entity_tags(names: Mapping[int, str]) -> bool:
    return any(name[:2] in ("B-", "I-", "S-") for name in names.values())


def entity_item(features: Features, text: str, names: Mapping[int, str]) -> Item:
    """Return an item for entity F1, which is 2 × correct entities / (predicted + expected entities)."""
    labels = features.get("labels")
    if not (isinstance(labels, torch.Tensor) and labels.ndim == 1 and has_entity_tags(names)):
        raise ValueError("'entity_f1' needs a tag for each token, and a model whose classes are such as 'B-PER'.")
    positions = (labels != IGNORED).nonzero()[:, 0].tolist()
    expected = entities(labels[positions].tolist(), names)

    def predicted(answers: list[Answer]) -> Entities:
        return entities([answers[0]["predictions"][position] for position in positions], names)

    def format_spans(spans: Entities) -> str:
        words = text.split() if len(text.split()) == len(positions) else [str(at) for at in range(len(positions))]
        return ", ".join(f"{' '.join(words[first : last + 1])} ({kind})" for kind, first, last in sorted(spans))

    inputs = Collated({name: value[None] for name, value in features.items() if name != "labels"})
    return Item(
        "entity_f1",
        [Batched(inputs, predicts=True)] if positions else [],
        judge=lambda answers: 2 * len(predicted(answers) & expected),
        show=lambda answers: format_spans(predicted(answers)),
        prompt=text,
        expected=format_spans(expected),
        weigh=lambda answers: len(predicted(answers)) + len(expected),
    )
