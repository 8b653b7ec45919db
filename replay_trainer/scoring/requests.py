"""The three questions that evaluation asks of a model. Their answers are plain JSON.

An answer that has no loss to show it says `nan` if the model's logits were NaN.
"""

from dataclasses import dataclass
from typing import TypedDict

import torch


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


Request = Likelihood | Generation | Forward


class Answer(TypedDict, total=False):
    loss: float
    tokens: int
    greedy: bool
    ending: list[float]
    text: str
    cut: bool
    prediction: int
    nan: bool
