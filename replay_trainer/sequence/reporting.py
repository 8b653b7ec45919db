"""A task's report: its trainer's own, with the whole sequence so far."""

from collections.abc import Callable
from dataclasses import replace

from replay_trainer.evaluate.pairing import paired_report
from replay_trainer.report.continual import Row, SequenceResult
from replay_trainer.report.report import Report
from replay_trainer.sequence.chain import TaskRun
from replay_trainer.sequence.record import Record, TrainedTask
from replay_trainer.training.state import without_references


def sequence_result(
    task_run: TaskRun, trained: TrainedTask, plain: Record | None, alone: dict[str, float]
) -> SequenceResult:
    record, scorer = task_run.chain.record, task_run.scorer
    tasks = [*record.tasks, trained]
    names = [task.name for task in tasks]
    intervals: dict[str, list[float]] = {}

    def row(scores: dict[str, float]) -> Row:
        return [scores.get(name) for name in names]

    for task in record.tasks:
        now = task_run.scores[task.name]
        low, high = scorer.suite.slices[task.name].paired(replace(now, values=task.items), now).interval()
        intervals |= {task.name: [-high, -low]} if high - low < float("inf") else {}
    return SequenceResult(
        tasks=names,
        unit=scorer.unit,
        matrix=[row(task.scores) for task in tasks],
        base=row(record.base),
        isolated=row(alone) if alone else None,
        plain=plain and [row(task.scores) for task in plain.tasks[: len(tasks)]],  # type: ignore[arg-type]
        items={name: len(scorer.suite.slices[name].items) for name in names},
        bwt_intervals=intervals,
        seconds={task.name: task.seconds for task in tasks},
        settings={name: value for name, value in record.carried.items() if not name.endswith("_baseline")},
    )


def amendment(task_run: TaskRun, result: SequenceResult) -> Callable[[Report], Report]:
    """Retention is judged against the first model of all, so that small drops cannot add up unseen."""
    record, monitor = task_run.chain.record, task_run.run.context.monitor
    if monitor and not record.tasks:
        record.retention = monitor.state_dict()
    first = record.retention
    last = record.tasks[-1].name if record.tasks else None
    overlap = task_run.scorer.suite.overlap([(task_run.task.train, 100_000)])["slices"]  # type: ignore[list-item]
    shared = [f"{name} {sum(counts.values())}" for name, counts in overlap.items() if any(counts.values())]
    notices = [f"Test items that are in or near this task's training rows: {', '.join(shared)}."] * bool(shared)
    notices += filter(None, (ready.truncation.notice() for ready in task_run.scorer.suite.slices.values()))
    same = (
        [
            name
            for name, own in monitor.suite.fingerprints().items()
            if first["slices"].get(name) == own and "references" not in first["base"][name]
        ]
        if monitor and first
        else []
    )

    def amend(report: Report) -> Report:
        report = replace(report, sequence=result, notices=report.notices + notices)
        if not (last and monitor and monitor.base and monitor.tuned and report.slices):
            return report
        base = monitor.base | {name: without_references(first["base"][name]) for name in same if first}
        notice = "Base is the model that the sequence started from"
        if others := [name for name in report.slices if name not in same]:
            notice += f", but the one after the task {last} for these, which it was not scored on: {', '.join(others)}"
        found = paired_report(monitor.suite, base, monitor.tuned, monitor.budgets, monitor.replayed)
        return replace(
            report,
            slices=found.slices,
            overall=found.overall,
            settings=report.settings | ({"base": first["settings"]} if first and first["settings"] else {}),
            history=[],
            from_start={},
            notices=[*report.notices, f"{notice}."],
            provenance=None,
        )

    return amend
