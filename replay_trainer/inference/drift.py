"""Drift: a model's mean KL from the base model, in nats per labelled token."""

from collections.abc import Sequence

from replay_trainer.inference.requests import Divergence, Likelihood, TopK
from replay_trainer.inference.runner import Runner

_TOP_K = 64


class DriftMeter:
    """Keeps the base model's likeliest tokens on some rows, so that later models can be measured without it.

    It sends the same requests as a `drift` slice does. All ranks call each method together.
    """

    def __init__(self, base: Runner, rows: Sequence[Likelihood]) -> None:
        answers = base.answer([TopK(row.input_ids, row.labels, _TOP_K) for row in rows])
        if any(answer.get("nan") for answer in answers):
            raise ValueError("The base model's outputs are not finite, so drift cannot be measured. Try a wider dtype.")
        self._requests = [
            Divergence(row.input_ids, row.labels, answer["top"]) for row, answer in zip(rows, answers, strict=True)
        ]

    def measure(self, model: Runner) -> float:
        answers = model.answer(self._requests)
        return sum(answer["loss"] for answer in answers) / sum(answer["tokens"] for answer in answers)
