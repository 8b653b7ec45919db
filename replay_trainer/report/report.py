"""The retention report, and its JSON format."""

import math
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

from replay_trainer.files import PathLike, read_stored, stored_json, write_atomically
from replay_trainer.privacy import may_quote
from replay_trainer.report import markdown
from replay_trainer.report.continual import SequenceResult
from replay_trainer.report.display import as_text
from replay_trainer.report.findings import Example, Findings, Repair, SliceResult

FORMAT_VERSION = 3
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
    """

    def save(self, path: PathLike, *, include_examples: bool | None = None) -> None:
        """Write the report as JSON.

        Its examples quote retention items. By default they are left out of a file in a model's folder, which may be
        uploaded.
        """
        write_atomically(path, report_json(self, may_quote(path, include_examples)))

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
        report = replace(report, slices=_without_examples(report.slices), repair=repair)
    content = {"verdict": report.verdict, "forgetting": report.forgetting, **asdict(report)}
    content = {key: value for key, value in content.items() if value or key not in ("sequence", "repair")}
    return stored_json("report", FORMAT_VERSION, {key: _null_if_not_finite(value) for key, value in content.items()})


def _without_examples(results: dict[str, SliceResult]) -> dict[str, SliceResult]:
    return {name: replace(result, examples=[]) for name, result in results.items()}


def _null_if_not_finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _null_if_not_finite(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_null_if_not_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _load_result(stored: dict[str, Any]) -> SliceResult:
    restored = {name: value for name, value in _NOT_FINITE.items() if stored[name] is None}
    return SliceResult(**{**stored, **restored, "examples": [Example(**example) for example in stored["examples"]]})


def _load_repair(stored: dict[str, Any]) -> Repair:
    fields = dict(stored)
    for key in ("tuned", "overall"):
        fields[key] = {name: _load_result(result) for name, result in stored[key].items()}
    fields["candidates"] = [
        {key: math.nan if value is None else value for key, value in candidate.items()}
        for candidate in stored["candidates"]
    ]
    return Repair(**fields)
