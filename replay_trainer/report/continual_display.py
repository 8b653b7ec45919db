"""Formats the results of a task sequence as a table and its notes."""

from collections.abc import Hashable, Iterator

from replay_trainer.report.continual import ContinualMetrics, ScoreRow, SequenceResult
from replay_trainer.report.text import UNITS, number


def _figures(metrics: ContinualMetrics) -> dict[str, tuple[dict[Hashable, float] | None, float | None]]:
    """Return each metric's values by task and its mean, by column title."""
    return {
        "Final": (metrics.acc_per_task, metrics.acc),
        "BWT": (metrics.bwt_per_task, metrics.bwt),
        "Forgetting": (metrics.forgetting_per_task, metrics.forgetting),
        "FWT": (metrics.fwt_per_task, metrics.fwt),
        "FWT vs alone": (metrics.fwt_isolated_per_task, metrics.fwt_isolated),
    }


def table(result: SequenceResult) -> tuple[list[str], list[list[str]]]:
    """Return the table's header and rows. Empty columns are left out."""
    tasks = result.tasks
    unit = result.unit
    has_means = len(tasks) > 1

    def column(by_task: dict[Hashable, float] | None, mean: float | None = None, signed: bool = False) -> list[str]:
        values = [(by_task or {}).get(task) for task in tasks] + [mean]
        return ["" if value is None else number(value, unit, signed) for value in values]

    def scores(row: ScoreRow | None) -> list[str]:
        return column({task: value for task, value in zip(tasks, row or (), strict=False) if value is not None})

    columns = {
        "Task": [*tasks, "Mean"],
        "n": [str(result.items.get(task, "")) for task in tasks] + [""],
        "Base": scores(result.base),
        "Just trained": scores([row[index] for index, row in enumerate(result.matrix)]),
    }
    figures = _figures(result.metrics) if has_means else {}
    for name, (by_task, mean) in figures.items():
        columns[name] = column(by_task, mean, signed=name != "Final")
        if name == "BWT":
            ends = [result.bwt_intervals.get(task, ()) for task in tasks]
            columns["95% interval"] = [" to ".join(number(end, unit, True) for end in pair) for pair in ends] + [""]
    if has_means and (plain := result.plain_metrics):
        columns["Plain final"] = column(plain.acc_per_task, plain.acc)
        columns["Plain BWT"] = column(plain.bwt_per_task, plain.bwt, signed=True)
    shown = {name: cells for name, cells in columns.items() if any(cells)}
    rows = [list(row) for row in zip(*shown.values(), strict=True)]
    return list(shown), rows if has_means else rows[: len(tasks)]


def notes(result: SequenceResult) -> Iterator[str]:
    """Yield the notes that explain the table's columns."""
    yield f"Scores are in {UNITS[result.unit]}, and {'lower' if result.unit == 'loss' else 'higher'} is better."
    if len(result.tasks) == 1:
        yield "BWT, FWT and forgetting need a second task."
        return
    yield "ACC is the mean of Final. BWT is what the later tasks did to a task, and is negative where they hurt it."
    if result.base:
        yield "FWT is what the earlier tasks did for a task before its own training."
    if result.isolated:
        yield "FWT vs alone compares the score just after its training with that of training on it alone."
    if result.plain:
        yield "Plain is ordinary fine-tuning on the same tasks, with the same training arguments."
    if result.settings:
        yield f"Carried from task to task: {', '.join(f'{name} {value}' for name, value in result.settings.items())}."
