"""Continual-learning metrics, from the score on each task after each task was trained.

They are final accuracy (ACC), backward transfer (BWT), forward transfer (FWT) and forgetting.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from statistics import fmean
from typing import cast

from replay_trainer.files import Json

ScoreRow = list[float | None]


@dataclass(frozen=True, kw_only=True)
class ContinualMetrics:
    """Continual-learning metrics, by task and as means.

    Negative transfer and positive forgetting are worse, whichever way the underlying score points.

    Attributes:
        acc_per_task: The final score, after the last task.
        bwt_per_task: The final score, compared with the score just after the task's own training. The last task
            has no entry.
        forgetting_per_task: The best score from the task's own training until just before the last task's, compared
            with the final score.
        fwt_per_task: The score just before the task's training, compared with the starting model's. The first task
            has no entry.
        fwt_isolated_per_task: The score just after the task's training, compared with training on that task alone.
    """

    acc_per_task: dict[Hashable, float]
    bwt_per_task: dict[Hashable, float]
    forgetting_per_task: dict[Hashable, float]
    fwt_per_task: dict[Hashable, float] | None
    fwt_isolated_per_task: dict[Hashable, float] | None

    @property
    def acc(self) -> float:
        return fmean(self.acc_per_task.values())

    @property
    def bwt(self) -> float:
        return fmean(self.bwt_per_task.values())

    @property
    def forgetting(self) -> float:
        return fmean(self.forgetting_per_task.values())

    @property
    def fwt(self) -> float | None:
        """The mean zero-shot FWT, or None if the starting model's scores were not given."""
        return None if self.fwt_per_task is None else fmean(self.fwt_per_task.values())

    @property
    def fwt_isolated(self) -> float | None:
        """The mean FWT against training on each task alone, or None if those scores were not given."""
        return None if self.fwt_isolated_per_task is None else fmean(self.fwt_isolated_per_task.values())


def continual_metrics(
    matrix: object,
    *,
    base: object = None,
    isolated: object = None,
    tasks: Sequence[str] | None = None,
    lower_is_better: bool = False,
) -> ContinualMetrics:
    """Compute the standard continual-learning metrics for a sequence of tasks.

    Args:
        matrix: Row i has the score on each task after task i was trained. It is square or lower-triangular, and
            above the diagonal it may hold None or NaN.
        base: The starting model's score on each task, for zero-shot FWT.
        isolated: Each task's score when trained alone, for the other FWT. The first is not used, and may be None.
        tasks: The names for the figures by task. By default they count from 0.
        lower_is_better: For a loss or an error rate.

    Returns:
        ACC, BWT, FWT and forgetting, by task and as means.
    """
    rows = _as_square_matrix(matrix)
    count = len(rows)
    sign = -1 if lower_is_better else 1
    names = list(range(count) if tasks is None else tasks)
    if isinstance(tasks, str) or len(names) != count or len(set(names)) != count:
        raise ValueError(f"tasks must be {count} different names, one for each row of the matrix, not {tasks!r}.")
    final = rows[-1]
    all_but_last = range(count - 1)
    all_but_first = range(1, count)

    def gain(score: float | None, reference: float | None) -> float:
        return sign * (cast(float, score) - cast(float, reference)) + 0.0  # Adding 0.0 turns -0.0 into 0.0.

    def transfer(argument: str, given: object, rows_back: int) -> dict[Hashable, float] | None:
        """Compare each task's score, `rows_back` tasks before its own training ended, with the `given` scores."""
        if given is None:
            return None
        references = _as_scores(given, argument)
        if len(references) != count or None in references[1:]:
            raise ValueError(f"{argument} must have a score for each of the {count} tasks, not {references}.")
        if any(rows[j - rows_back][j] is None for j in all_but_first):
            raise ValueError(
                "Zero-shot FWT needs each task's score just before its training, which lies above the matrix's "
                "diagonal. Add those, or leave out base."
            )
        return {names[j]: gain(rows[j - rows_back][j], references[j]) for j in all_but_first}

    return ContinualMetrics(
        acc_per_task=dict(zip(names, final, strict=True)),  # type: ignore[arg-type]
        bwt_per_task={names[j]: gain(final[j], rows[j][j]) for j in all_but_last},
        forgetting_per_task={names[j]: max(gain(row[j], final[j]) for row in rows[j:-1]) for j in all_but_last},
        fwt_per_task=transfer("base", base, 1),
        fwt_isolated_per_task=transfer("isolated", isolated, 0),
    )


def _as_list(values: object, where: str) -> list[object]:
    values = values.to_numpy() if hasattr(values, "to_numpy") else values
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple):
        raise ValueError(f"{where} must be a list or an array, not {values!r:.60}.")
    return list(values)


def _as_scores(values: object, where: str) -> ScoreRow:
    """Return the values as floats, with None for NaN. `where` names them in errors."""
    entries = _as_list(values, where)
    for value in entries:
        if value is not None and (not isinstance(value, Real) or isinstance(value, bool) or math.isinf(value)):
            raise ValueError(f"{where} holds {value!r:.60}, which is not a finite number.")
    return [None if value is None or math.isnan(value) else float(value) for value in cast(ScoreRow, entries)]


def _as_square_matrix(matrix: object) -> list[ScoreRow]:
    """Check the score matrix, and return it with its rows padded with None."""
    rows = [_as_scores(row, f"Row {i} of the matrix") for i, row in enumerate(_as_list(matrix, "The matrix"))]
    count = len(rows)
    for i, row in enumerate(rows):
        if not i < len(row) <= count:
            raise ValueError(
                f"Row {i} of the matrix has {len(row)} scores, and should have from {i + 1} to {count}. Give one row "
                "for each task trained, and the starting model's scores as base."
            )
        if None in row[: i + 1]:
            raise ValueError(f"Row {i} of the matrix lacks a score on task {row.index(None)}, which had been trained.")
    if count < 2:
        raise ValueError(f"BWT compares a task before and after later ones, so it needs two tasks, not {count}.")
    return [row + [None] * (count - len(row)) for row in rows]


@dataclass(frozen=True, kw_only=True)
class SequenceResult:
    """A sequence of tasks in a `Report`. A score that was not measured is None.

    Attributes:
        tasks: The names, in the order of training.
        unit: `accuracy`, in points out of 100, or `loss`, in nats per token.
        matrix, base, isolated: As `continual_metrics` takes them.
        plain: The matrix of plain fine-tuning on the same tasks.
        items: How many test items each task has.
        bwt_intervals: The 95% interval of each earlier task's BWT, paired over its test items.
        seconds: The time that each task took, without scoring the tasks.
        settings: The sequence's settings, such as its buffer's size.
    """

    tasks: list[str]
    matrix: list[ScoreRow]
    unit: str = "accuracy"
    base: ScoreRow | None = None
    isolated: ScoreRow | None = None
    plain: list[ScoreRow] | None = None
    items: dict[str, int] = field(default_factory=dict)
    bwt_intervals: dict[str, list[float]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    settings: dict[str, Json] = field(default_factory=dict)

    @property
    def metrics(self) -> ContinualMetrics:
        """The metrics of `matrix`. They need at least two tasks."""
        return self._metrics(self.matrix)

    @property
    def plain_metrics(self) -> ContinualMetrics | None:
        return None if self.plain is None else self._metrics(self.plain)

    def _metrics(self, matrix: list[ScoreRow]) -> ContinualMetrics:
        return continual_metrics(
            matrix, base=self.base, isolated=self.isolated, tasks=self.tasks, lower_is_better=self.unit != "accuracy"
        )
