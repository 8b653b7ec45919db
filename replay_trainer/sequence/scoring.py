"""Scores models on the tasks' test rows, with the harness that scores retention slices."""

import copy
import math
from contextlib import nullcontext
from dataclasses import replace

import torch

from replay_trainer.evaluate.slices import Slice
from replay_trainer.evaluate.statistics import slice_score
from replay_trainer.evaluate.suite import Scores
from replay_trainer.report.text import UNITS
from replay_trainer.scoped import private_rng
from replay_trainer.sequence.labels import labels_of
from replay_trainer.sequence.tasks import with_label_ids
from replay_trainer.training.backend import TrainerBackend
from replay_trainer.training.monitor import answers, item_maker, suite_for_trainer


class Scorer:
    """Scores every task by one kind of metric.

    `labels` are a classifier's classes after all the tasks. A model that lacks a class gets its rows wrong.
    """

    def __init__(
        self, backend: TrainerBackend, tests: dict[str, Slice], labels: list[str] | None, batch_size: int
    ) -> None:
        self.backend = backend
        self._batch_size = batch_size
        maker = item_maker(backend)
        slices = list(tests.values())
        if labels:
            label_ids = {label: index for index, label in enumerate(labels)}
            maker = replace(maker, encoder=replace(maker.encoder, label_ids=label_ids))
            slices = [replace(test, data=with_label_ids(test.data, maker.encoder.label_id)) for test in slices]
        self.suite = suite_for_trainer(slices, maker, backend)
        self.fingerprints = self.suite.fingerprints()
        units = {ready.unit: name for name, ready in self.suite.slices.items()}
        if "drift" in units:
            raise ValueError(
                f"The task {units['drift']!r} is scored by drift, which no model can learn. Use another metric."
            )
        if len(units) > 1:
            first, second, *_ = (unit for unit in UNITS if unit in units)
            raise ValueError(
                f"The task {units[first]!r} is scored by {first} and {units[second]!r} by {second}, which have no "
                "mean. Give them one kind of metric, with Slice(rows, metric=...)."
            )
        (self.unit,) = units
        if self.unit == "loss" and labels and len(labels) > len(labels_of(backend.model)):
            raise ValueError("A class that the model lacks has no loss. Score these tasks by accuracy.")

    def score(self, names: list[str], model: torch.nn.Module | None = None) -> dict[str, Scores]:
        """Return the item scores on the named tasks, of the trainer's model or of `model` on the same devices."""
        backend, ranks = self.backend, self.backend.ranks
        scores: dict[str, Scores] = {}
        with (
            private_rng(0),
            nullcontext(backend.model) if model is None else backend.engine.ready_to_score(model) as ready,
        ):
            for name in names:  # One at a time, so that a task's batches, and its rounding, never depend on the others.
                suite = copy.copy(self.suite)
                suite.slices = {name: self.suite.slices[name]}
                outputs = answers(backend, ready, suite, self._batch_size, f"Scoring {name}", ranks)
                with ranks.together():
                    scores |= suite.judge(outputs)
        return scores

    def means(self, scores: dict[str, Scores]) -> dict[str, float]:
        """Return each task's mean score, and raise if one is not finite."""
        means = {name: slice_score(items.values, items.weights, self.unit) for name, items in scores.items()}
        for name, mean in means.items():
            if not math.isfinite(mean):
                raise FloatingPointError(
                    f"The score on the task {name!r} is not finite. If training diverged, delete "
                    f"{self.backend.output_dir} and lower the learning rate. The earlier tasks are kept."
                )
        return means
