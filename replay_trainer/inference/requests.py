"""The questions that evaluation asks of a model. Their answers are plain JSON.

An answer that has no loss to show it says `nan` if the model's logits were NaN. One that a server did not give
names its `failure`, and one that it left empty or cut off says why it is `incomplete`.
"""

import base64
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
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
    """At each position, the likeliest tokens and their log-probabilities, and that of all the `rest`.

    The first two are arrays in base64. As lists of Python's numbers they would take eight times the memory.
    """

    ids: str
    log_probs: str
    rest: list[float]


def _packed(values: object, dtype: str) -> str:
    return base64.b64encode(np.asarray(values, dtype).tobytes()).decode()


def _unpacked(text: str, dtype: str, rows: int) -> torch.Tensor:
    return torch.tensor(np.frombuffer(base64.b64decode(text), dtype).reshape(rows, -1))


def top_of(ids: object, log_probs: object, rest: list[float]) -> Top:
    return {"ids": _packed(ids, "<i4"), "log_probs": _packed(log_probs, "<f4"), "rest": rest}


def top_tensors(top: Top) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    rows = len(top["rest"])
    return (
        _unpacked(top["ids"], "<i4", rows).long(),
        _unpacked(top["log_probs"], "<f4", rows),
        torch.tensor(top["rest"]),
    )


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
    incomplete: str


def with_packed_top(answer: Answer) -> Answer:
    """Of a stored answer. Earlier formats have the top tokens as lists."""
    top: Any = answer.get("top")
    return answer | {"top": top_of(**top)} if top and isinstance(top["ids"], list) else answer
