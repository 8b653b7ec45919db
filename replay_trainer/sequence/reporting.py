"""Adds the results of the sequence so far to a task's retention report."""

from collections.abc import Callable
from dataclasses import replace

from replay_trainer.evaluate.item_results import item_results
from replay_trainer.evaluate.pairing import paired_report
from replay_trainer.report.continual import ScoreRow, SequenceResult
from replay_trainer.report.report import Report
from replay_trainer.sequence.record import Record, TrainedTask
from replay_trainer.sequence.runner import TaskRun
from replay_trainer.training.state import without_references


def sequence_result(
    task_run: TaskRun, trained: TrainedTask, plain: Record | None, alone: dict[str, float]
) -> SequenceResult:
    """Return the score matrix, baselines and intervals, up to the task that was just `trained`.

    `plain` is the record of the plain baseline, and `alone` has each task's score when it is trained in isolation.
    """
    record, scorer = task_run.runner.record, task_run.scorer
    tasks = [*record.tasks, trained]
    names = [task.name for task in tasks]
    intervals: dict[str, list[float]] = {}

    def row(scores: dict[str, float]) -> ScoreRow:
        return [scores.get(name) for name in names]

    for task in record.tasks:
        now = task_run.scores[task.name]
        low, high = scorer.suite.slices[task.name].paired(replace(now, values=task.items), now).interval()
        if high - low < float("inf"):
            intervals[task.name] = [-high, -low]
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


def report_amender(task_run: TaskRun, result: SequenceResult) -> Callable[[Report], Report]:
    """Return a function that adds `result` to a report, and judges retention against the sequence's first model.

    Judged against the previous task's model, small drops could add up unseen.
    """
    record, monitor = task_run.runner.record, task_run.run.context.monitor
    if monitor and not record.tasks:
        record.retention = monitor.state_dict()
    first_scores = record.retention
    previous_task = record.tasks[-1].name if record.tasks else None
    overlap = task_run.scorer.suite.overlap([(task_run.task.train, 100_000)])["slices"]  # type: ignore[list-item]
    shared = [f"{name} {sum(counts.values())}" for name, counts in overlap.items() if any(counts.values())]
    notices = [f"Test items that are in or near this task's training rows: {', '.join(shared)}."] if shared else []
    notices += filter(None, (ready.truncation.notice() for ready in task_run.scorer.suite.slices.values()))
    comparable = []  # The slices that the first model has comparable scores on.
    if monitor and first_scores:
        for name, fingerprint in monitor.suite.fingerprints().items():
            if first_scores["slices"].get(name) == fingerprint and "references" not in first_scores["base"][name]:
                comparable.append(name)

    def amend(report: Report) -> Report:
        report = replace(report, sequence=result, notices=report.notices + notices)
        if not (previous_task and monitor and monitor.base and monitor.tuned and report.slices):
            return report
        base = monitor.base | {
            name: without_references(first_scores["base"][name]) for name in comparable if first_scores
        }
        notice = "Base is the model that the sequence started from"
        if rest := [name for name in report.slices if name not in comparable]:
            names = ", ".join(rest)
            notice += f", but the one after the task {previous_task} for these, which it was not scored on: {names}"
        settings = report.settings
        if first_scores and first_scores["settings"]:
            settings = settings | {"base": first_scores["settings"]}
        paired = paired_report(monitor.suite, base, monitor.tuned, monitor.budgets, monitor.replayed)
        return replace(
            report,
            slices=paired.slices,
            overall=paired.overall,
            health=paired.health,
            items=item_results(monitor.suite, base, monitor.tuned),
            settings=settings,
            history=[],
            from_start={},
            notices=[*report.notices, f"{notice}."],
            provenance=None,
        )

    return amend
