"""A sequence of tasks as a table and its notes."""

from collections.abc import Hashable, Iterator

from replay_trainer.report.continual import ContinualMetrics, Row, SequenceResult
from replay_trainer.report.text import UNITS, number


def _figures(metrics: ContinualMetrics) -> dict[str, tuple[dict[Hashable, float] | None, float | None]]:
    return {
        "Final": (metrics.acc_per_task, metrics.acc),
        "BWT": (metrics.bwt_per_task, metrics.bwt),
        "Forgetting": (metrics.forgetting_per_task, metrics.forgetting),
        "FWT": (metrics.fwt_per_task, metrics.fwt),
        "FWT vs alone": (metrics.fwt_isolated_per_task, metrics.fwt_isolated),
    }


def table(result: SequenceResult) -> tuple[list[str], list[list[str]]]:
    """The header and the rows. A column with nothing to show is left out."""
    tasks, unit, has_means = result.tasks, result.unit, len(result.tasks) > 1

    def column(by_task: dict[Hashable, float] | None, mean: float | None = None, signed: bool = False) -> list[str]:
        values = [(by_task or {}).get(task) for task in tasks] + [mean]
        return ["" if value is None else number(value, unit, signed) for value in values]

    def scores(row: Row | None) -> list[str]:
        return column({task: value for task, value in zip(tasks, row or (), strict=False) if value is not None})

    columns = {
        "Task": [*tasks, "Mean"],
        "n": [str(result.items.get(task, "")) for task in tasks] + [""],
        "Base": scores(result.base),
        "Just trained": scores([row[index] for index, row in enumerate(result.matrix)]),
    }
    for name, figure in _figures(result.metrics).items() if has_means else ():
        columns[name] = column(*figure, signed=name != "Final")
        if name == "BWT":
            ends = [result.bwt_intervals.get(task, ()) for task in tasks]
            columns["95% interval"] = [" to ".join(number(end, unit, True) for end in pair) for pair in ends] + [""]
    if has_means and (plain := result.plain_metrics):
        columns["Plain final"] = column(plain.acc_per_task, plain.acc)
        columns["Plain BWT"] = column(plain.bwt_per_task, plain.bwt, signed=True)
    shown = {name: cells for name, cells in columns.items() if any(cells)}
    return list(shown), [list(row) for row in zip(*shown.values(), strict=True)][: len(tasks) + has_means]


def notes(result: SequenceResult) -> Iterator[str]:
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
