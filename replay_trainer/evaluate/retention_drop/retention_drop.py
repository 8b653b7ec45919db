"""The retention drop as a metric module. `evaluate.load` requires each import to be on its own line."""

from collections.abc import Iterable
from typing import Any

import datasets
import evaluate

from replay_trainer.evaluate.statistics import paired_summary

_DESCRIPTION = "How much worse a tuned model is than its base model on the same items, with a paired 95% interval."
_INPUTS = """
Args:
    predictions: The tuned model's value on each item: 0 to 1 for accuracy, or the mean loss per token.
    references: The base model's value on the same items.
    unit: "accuracy" (the default), reported in points out of 100, or "loss", in nats per token.
    tokens: For loss, each item's labelled tokens. By default the items weigh equally.
    documents: Each item's document, where items share one.
    max_drop: The budget.
Returns:
    base, score, drop (positive is worse), low, high, n, and verdict (None without max_drop).
"""


class RetentionDrop(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features(predictions=datasets.Value("float64"), references=datasets.Value("float64"))
        return evaluate.MetricInfo(description=_DESCRIPTION, citation="", inputs_description=_INPUTS, features=features)

    def _compute(
        self, *, predictions: Iterable[float] = (), references: Iterable[float] = (), **options: Any
    ) -> dict[str, float | str | None]:
        return paired_summary(list(references), list(predictions), **options)
