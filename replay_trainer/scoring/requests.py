"""The questions that evaluation asks of a model. Their answers are plain JSON.

An answer that has no loss to show it says `nan` if the model's logits were NaN.
"""

from dataclasses import dataclass
from typing import TypedDict

import torch

from replay_trainer.data.processing import Collated


@dataclass(frozen=True)
class Likelihood:
    """Answered with the labelled tokens' summed `loss`, their number `tokens`, and whether all were `greedy`.

    If some of them end a chat's turn, `ending` has their number, how many are the likeliest, and their summed chance.
    """

    input_ids: list[int]
    labels: list[int]


@dataclass(frozen=True)
class Generation:
    """Answered with the greedy `text` that follows any thought, and whether the token limit `cut` it short."""

    input_ids: list[int]
    max_new_tokens: int
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class Forward:
    """For any other model. Answered with its own `loss` and `tokens` or, if `classify`, its `prediction`."""

    features: dict[str, torch.Tensor]
    classify: bool


@dataclass(frozen=True)
class Batched:
    """Inputs that are a batch of so many `rows` already.

    Answered as a `Likelihood` is if the model generates, and else with its `loss` and `tokens`. If it `predicts`, with
    the `predictions` at each position instead.
    """

    inputs: Collated
    rows: int = 1
    predicts: bool = False


@dataclass(frozen=True)
class Decoding:
    """A `Generation` from inputs other than tokens alone. `silence` is the labels of an empty answer, tags included."""

    inputs: Collated
    max_new_tokens: int
    stop: tuple[str, ...] = ()
    silence: tuple[int, ...] = ()


Request = Likelihood | Generation | Forward | Batched | Decoding


class Answer(TypedDict, total=False):
    loss: float
    tokens: int
    greedy: bool
    ending: list[float]
    text: str
    cut: bool
    prediction: int
    predictions: list[int]
    nan: bool
