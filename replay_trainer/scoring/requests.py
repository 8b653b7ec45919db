"""The questions that evaluation asks of a model. Their answers are plain JSON.

An answer that has no loss to show it says `nan` if the model's logits were NaN. One that a server did not give
names its `failure`.
"""

from dataclasses import dataclass
from typing import TypedDict

import torch

from replay_trainer.data.columns import Row
from replay_trainer.data.processing import Collated
from replay_trainer.data.turns import Messages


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
class Draft:
    """Answered with the `predictions` that greedy generation makes after `start` tokens, as far as one pass shows them.

    That is to the first one that is not the draft's, or to the one that follows the draft.
    """

    input_ids: list[int]
    start: int


@dataclass(frozen=True)
class Reference(Generation):
    """Also answered with what was said as `predictions` and, if `with_top`, the model's `top` tokens at each."""

    with_top: bool = True


@dataclass(frozen=True)
class Divergence:
    """Answered as a `Likelihood` is, but that `loss` is the KL from `top` at the last tokens of `input_ids`."""

    input_ids: list[int]
    top: "Top"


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


@dataclass(frozen=True)
class Prompt:
    """A `Generation` for a server, which has its own tokenizer and chat template. `options` are for that template."""

    prompt: str | Messages
    max_new_tokens: int
    stop: tuple[str, ...]
    options: Row


Request = Likelihood | Generation | Draft | Divergence | Forward | Batched | Decoding | Prompt


class Top(TypedDict):
    """At each position, the likeliest tokens and their log-probabilities, and that of all the `rest`."""

    ids: list[list[int]]
    log_probs: list[list[float]]
    rest: list[float]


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
    top: Top
    failure: str
