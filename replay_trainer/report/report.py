"""The retention report, and its JSON format."""

import json
import math
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

from replay_trainer.files import PathLike, null_if_not_finite, read_stored, stored_json, write_atomically
from replay_trainer.privacy import may_quote
from replay_trainer.report import html, markdown
from replay_trainer.report.continual import SequenceResult
from replay_trainer.report.findings import Example, Findings, HealthCheck, Repair, SliceResult
from replay_trainer.report.terminal import as_text

FORMAT_VERSION = 3
ITEMS_VERSION = 1
# JSON has no NaN or infinity, so these are stored as null.
_NOT_FINITE = {"score": math.nan, "drop": math.nan, "low": -math.inf, "high": math.inf}


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(Findings):
    """What a fine-tune lost. Printing it gives the table.

    Attributes:
        slices: Results by slice name.
        overall: For each unit, the signed mean of its slices, targets aside. It has a verdict only if the budget
            names `overall_loss` or `overall_accuracy`.
        settings: How the `base` and the `tuned` model were each loaded and run.
        overlap: Items that also occur in the training or replay data, by slice; None if not checked.
        training: From a trainer: the step, the replay settings, and what was trained.
        history: From a trainer: each measurement's `step`, and its `drops` by slice.
        notices: Anything else that affects the figures, such as truncation.
        sequence: From `train_sequence`: every task's score after every task.
        provenance: What is needed to repeat the measurement, such as a hash of the items and the `command`.
        repair: From `repair`: the `tuned` model's results, the `candidates` that were tried, and which was `chosen`.
        from_start: From a trainer that did not start at the base, as with `base_model`: the drops from the model that
            it started from. Those count in the verdict where that model was better than the base.
        faults: Problems that fail the model regardless of the budget, such as weights that are not finite.
        health: The health checks on generated answers, such as for loops. A clear rise fails the model.
        items: Both models' output and score on every item. `save` does not store them.
    """

    def save(self, path: PathLike, *, include_examples: bool | None = None) -> None:
        """Write the report as JSON.

        Its examples quote retention items. By default they are left out of a file in a model's folder, which may be
        uploaded.
        """
        write_atomically(path, report_json(self, may_quote(path, include_examples)))

    def save_html(self, path: PathLike, *, include_examples: bool | None = None) -> None:
        """Write one self-contained page, with the verdict, the slices, and both models' answers to every item.

        By default the items are left out of a file in a model's folder, which may be uploaded.
        """
        write_atomically(path, html.page(self, may_quote(path, include_examples), with_paths=may_quote(path, None)))

    def save_jsonl(self, path: PathLike) -> None:
        """Write `items`, one on each line. Each line also has the file's `format` and `version`."""
        check_may_save_items(path)
        if not self.items:
            raise ValueError("This report has no items, since a saved report does not keep them. Run compare again.")
        header = {"format": "replay_trainer.items", "version": ITEMS_VERSION}
        lines = (json.dumps(null_if_not_finite(header | dict(item))) + "\n" for item in self.items)
        write_atomically(path, "".join(lines))

    @classmethod
    def load(cls, path: PathLike) -> "Report":
        """Read a report that `save` wrote, in this format version or an earlier one."""
        return stored_report(read_stored(path, "report", FORMAT_VERSION), path)

    def markdown(self, *, include_examples: bool = False) -> str:
        """Return the table and its notes as Markdown, for a pull request or a CI job's summary."""
        examples = markdown.examples(self) if include_examples else ()
        return "\n\n".join(["## Retention", *markdown.figures(self), *examples, *markdown.how_to_repeat(self)])

    def __str__(self) -> str:
        return as_text(self)

    __repr__ = __str__


def check_may_save_items(path: PathLike) -> None:
    if not may_quote(path, None):
        raise ValueError(
            f"{path} is in a model's folder, where the items could be uploaded. Put it in _replay/, or elsewhere."
        )


def stored_report(stored: dict[str, Any], path: PathLike) -> Report:
    """Build a report from its parsed JSON. `path` is for the error message."""
    try:
        slices = {name: _load_result(result) for name, result in stored["slices"].items()}
        rest = {name: stored[name] for name in ("settings", "overlap", "training", "history", "notices")}
        overall = {unit: _load_result(result) for unit, result in stored.get("overall", {}).items()}
        rest["overall"] = overall if "overall" in stored else _overall_from_intervals(slices)
        rest["sequence"] = stored.get("sequence") and SequenceResult(**stored["sequence"])
        rest["repair"] = stored.get("repair") and _load_repair(stored["repair"])
        rest["from_start"] = {name: _load_result(result) for name, result in stored.get("from_start", {}).items()}
        rest["faults"] = stored.get("faults", [])
        rest["health"] = list(map(_load_health_check, stored.get("health", [])))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a whole report: {error!r}.") from None
    return Report(slices=slices, provenance=stored.get("provenance"), **rest)


def pending(report: Report) -> Report:
    """Return a trainer's report marked as pending: the same figures, with no verdicts."""
    slices, overall, from_start = (
        {name: replace(result, verdict=None, items_to_decide=None) for name, result in results.items()}
        for results in (report.slices, report.overall, report.from_start)
    )
    assert report.training is not None
    return replace(
        report, slices=slices, overall=overall, from_start=from_start, training=report.training | {"pending": True}
    )


def _overall_from_intervals(slices: dict[str, SliceResult]) -> dict[str, SliceResult]:
    """Estimate the overall drops of a version 1 report, which has neither those nor per-item scores.

    The slices are assumed to be independent.
    """
    overall = {}
    for unit in dict.fromkeys(result.unit for result in slices.values() if not result.is_target):
        results = [result for result in slices.values() if result.unit == unit and not result.is_target]
        base, score, drop = (fmean(getattr(result, name) for result in results) for name in ("base", "score", "drop"))
        low, high = -math.inf, math.inf
        if all(math.isfinite(result.high) for result in results):
            centre = fmean((result.low + result.high) / 2 for result in results)
            margin = math.hypot(*((result.high - result.low) / 2 for result in results)) / len(results)
            low, high = min(centre - margin, drop), max(centre + margin, drop)
        items = sum(result.n for result in results)
        overall[unit] = SliceResult(
            metric="mean", unit=unit, base=base, score=score, drop=drop, low=low, high=high, n=items
        )
    return overall


def report_json(report: Report, include_examples: bool) -> str:
    """Return the report as the JSON text that `Report.save` writes."""
    if not include_examples:
        repair = report.repair and replace(report.repair, tuned=_without_examples(report.repair.tuned))
        health = [replace(check, example=None) for check in report.health]
        report = replace(report, slices=_without_examples(report.slices), repair=repair, health=health)
    content = {"verdict": report.verdict, "forgetting": report.forgetting, **asdict(replace(report, items=[]))}
    del content["items"], content["local"]
    content = {key: value for key, value in content.items() if value or key not in ("sequence", "repair")}
    return stored_json("report", FORMAT_VERSION, {key: null_if_not_finite(value) for key, value in content.items()})


def _without_examples(results: dict[str, SliceResult]) -> dict[str, SliceResult]:
    return {name: replace(result, examples=[]) for name, result in results.items()}


def _load_result(stored: dict[str, Any]) -> SliceResult:
    restored = {name: value for name, value in _NOT_FINITE.items() if stored[name] is None}
    return SliceResult(**{**stored, **restored, "examples": [Example(**example) for example in stored["examples"]]})


def _load_health_check(stored: dict[str, Any]) -> HealthCheck:
    restored = {name: _NOT_FINITE[name] for name in ("low", "high") if stored[name] is None}
    return HealthCheck(**{**stored, **restored, "example": stored["example"] and Example(**stored["example"])})


def _load_repair(stored: dict[str, Any]) -> Repair:
    fields = dict(stored)
    for key in ("tuned", "overall"):
        fields[key] = {name: _load_result(result) for name, result in stored[key].items()}
    fields["candidates"] = [
        {key: math.nan if value is None else value for key, value in candidate.items()}
        for candidate in stored["candidates"]
    ]
    return Repair(**fields)
