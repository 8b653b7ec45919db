"""The requests that evaluation sends to a model, and their `Answer`, which is plain JSON.

An answer without a loss sets `nan` if the model's logits were NaN. For a served model, `failure` says why there is no
answer, and `incomplete` says why an answer is empty or cut off.
"""

import base64
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import torch

from replay_trainer.data.columns import Row
from replay_trainer.data.model_kinds import IGNORED
from replay_trainer.data.processing import Collated
from replay_trainer.data.turns import Messages


@dataclass(frozen=True)
class Likelihood:
    """Asks for the labelled tokens' summed `loss`, their number `tokens`, and whether all are the `greedy` choice.

    If some are end-of-turn tokens, `ending` holds their number, how many are the argmax, and their summed probability.
    """

    input_ids: list[int]
    labels: list[int]

    @staticmethod
    def of_continuation(input_ids: list[int], start: int) -> "Likelihood":
        """Return a row whose labels are `input_ids[start:]`, and a placeholder for the token that follows them."""
        input_ids = [*input_ids, 0]
        return Likelihood(input_ids, [IGNORED] * start + input_ids[start:])


@dataclass(frozen=True)
class TopK(Likelihood):
    """Asks instead for the `k` likeliest tokens at each labelled position, as `top`, and for the number of `tokens`."""

    k: int


@dataclass(frozen=True)
class Divergence(Likelihood):
    """Asks instead for the `kl` from `top` at each labelled position, its sum as `loss`, and the number `tokens`."""

    top: "Top"


@dataclass(frozen=True)
class Generation:
    """Asks for the greedy `text`, its token ids as `predictions`, and whether the token limit `cut` it short.

    Any reasoning is left out of `text`, and given as `thought` and `thought_is_closed`.
    """

    input_ids: list[int]
    max_new_tokens: int
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class ThinkingGeneration(Generation):
    """A `Generation` whose thought does not count towards `max_new_tokens`. It may add up to `thought_tokens`."""

    thought_tokens: int = 0


@dataclass(frozen=True)
class Reference(Generation):
    """A `Generation` that also asks, if `with_top`, for each position's `top`."""

    with_top: bool = True


@dataclass(frozen=True)
class Forward:
    """Asks any other kind of model for its own `loss` and `tokens` or, if `classify`, for its `prediction`."""

    features: dict[str, torch.Tensor]
    classify: bool


@dataclass(frozen=True)
class Batched:
    """Inputs that are already collated into a batch of `rows` rows.

    A generative model answers as for a `Likelihood`, and any other with its `loss` and `tokens`. If `predicts`, the
    answer is instead the `predictions` at each position.
    """

    inputs: Collated
    rows: int = 1
    predicts: bool = False


@dataclass(frozen=True)
class Decoding:
    """A `Generation` whose inputs are not only tokens, such as audio or images.

    `silence` holds the labels of an empty answer, including any language and task tags.
    """

    inputs: Collated
    max_new_tokens: int
    stop: tuple[str, ...] = ()
    silence: tuple[int, ...] = ()


@dataclass(frozen=True)
class Prompt:
    """A `Generation` for a server, which has its own tokenizer and chat template. `options` are for that template.

    The answer has the tool `calls` that the server parsed, and no `predictions`.
    """

    prompt: str | Messages
    max_new_tokens: int
    stop: tuple[str, ...]
    options: Row
    thought_tokens: int = 0


Request = Likelihood | Generation | Forward | Batched | Decoding | Prompt


class Top(TypedDict):
    """The most likely tokens at each position, their log-probabilities, and the log-probability of all the `rest`.

    `ids` and `log_probs` are base64-encoded arrays, since Python lists would take eight times the memory.
    """

    ids: str
    log_probs: str
    rest: list[float]


def _to_base64(values: object, dtype: str) -> str:
    return base64.b64encode(np.asarray(values, dtype).tobytes()).decode()


def _from_base64(text: str, dtype: str, rows: int) -> torch.Tensor:
    return torch.tensor(np.frombuffer(base64.b64decode(text), dtype).reshape(rows, -1))


def pack_top(ids: object, log_probs: object, rest: list[float]) -> Top:
    return {"ids": _to_base64(ids, "<i4"), "log_probs": _to_base64(log_probs, "<f4"), "rest": rest}


def top_tensors(top: Top) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the `ids`, `log_probs` and `rest` of a `Top` as tensors."""
    rows = len(top["rest"])
    return (
        _from_base64(top["ids"], "<i4", rows).long(),
        _from_base64(top["log_probs"], "<f4", rows),
        torch.tensor(top["rest"]),
    )


class ToolCall(TypedDict):
    """`arguments` is a dict, unless the model wrote something that does not parse as one."""

    name: str
    arguments: object


class Answer(TypedDict, total=False):
    loss: float
    tokens: int
    greedy: bool
    ending: list[float]
    text: str
    cut: bool
    thought: str
    thought_is_closed: bool
    calls: list[ToolCall]
    kl: list[float]
    prediction: int
    predictions: list[int]
    nan: bool
    top: Top
    failure: str
    incomplete: str


def with_nan_flag(answer: Answer, is_nan: bool) -> Answer:
    """Return the answer, with `nan` set only if `is_nan`."""
    return answer | {"nan": True} if is_nan else answer


def with_packed_top(answer: Answer) -> Answer:
    """Migrate a stored answer from earlier formats, which kept the top tokens as lists."""
    top: Any = answer.get("top")
    if top and isinstance(top["ids"], list):
        return answer | {"top": pack_top(**top)}
    return answer
