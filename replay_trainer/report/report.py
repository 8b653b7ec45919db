"""The retention report, and its file."""

import math
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any, cast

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
        overlap: Items that also stand in the training or replay data, by slice; None if not checked.
        training: From a trainer: the step, the replay settings, and what was trained.
        history: From a trainer: each measurement's `step`, and its `drops` by slice.
        notices: Whatever else bears on the figures, such as truncation.
        sequence: From `train_sequence`: every task's score after every task.
        provenance: What is needed to repeat the measurement, such as a hash of the items and the `command`.
        repair: From `repair`: the `tuned` model's results, the `candidates` that were tried, and which was `chosen`.
        from_start: From a trainer that did not start at the base, as with `base_model`: the drops from the model that
            it started from. Those count in the verdict where that model was better than the base.
        faults: What fails the model whatever the budget, such as weights that are not finite.
    """

    def save(self, path: PathLike, *, include_examples: bool | None = None) -> None:
        """Write the report as JSON.

        Its examples quote retention items. By default they are left out of a file in a model's folder, which may be
        uploaded.
        """
        write_atomically(path, report_json(self, may_quote(path, include_examples)))

    @classmethod
    def load(cls, path: PathLike) -> "Report":
        return stored_report(read_stored(path, "report", FORMAT_VERSION), path)

    def markdown(self, *, include_examples: bool = False) -> str:
        """The table and its notes, for a pull request or a job's summary."""
        quotes = markdown.examples(self) if include_examples else ()
        return "\n\n".join(["## Retention", *markdown.figures(self), *quotes, *markdown.how_to_repeat(self)])

    def __str__(self) -> str:
        return as_text(self)

    __repr__ = __str__


def stored_report(stored: dict[str, Any], path: PathLike) -> Report:
    try:
        slices = {name: _stored_result(found) for name, found in stored["slices"].items()}
        rest = {name: stored[name] for name in ("settings", "overlap", "training", "history", "notices")}
        overall = {unit: _stored_result(found) for unit, found in stored.get("overall", {}).items()}
        rest["overall"] = overall if "overall" in stored else _overall_from_intervals(slices)
        rest["sequence"] = stored.get("sequence") and SequenceResult(**stored["sequence"])
        rest["repair"] = stored.get("repair") and _stored_repair(stored["repair"])
        rest["from_start"] = {name: _stored_result(found) for name, found in stored.get("from_start", {}).items()}
        rest["faults"] = stored.get("faults", [])
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a whole report: {error!r}.") from None
    return Report(slices=slices, provenance=stored.get("provenance"), **rest)


def pending(report: Report) -> Report:
    """The same figures, with no verdict."""
    slices, overall, from_start = (
        {name: replace(found, verdict=None, items_to_decide=None) for name, found in results.items()}
        for results in (report.slices, report.overall, report.from_start)
    )
    assert report.training is not None
    return replace(
        report, slices=slices, overall=overall, from_start=from_start, training=report.training | {"pending": True}
    )


def _overall_from_intervals(slices: dict[str, SliceResult]) -> dict[str, SliceResult]:
    """Version 1 has no overall drop and no items to find it from, so the slices are taken to be independent."""
    overall = {}
    for unit in dict.fromkeys(found.unit for found in slices.values() if not found.is_target):
        own = [found for found in slices.values() if found.unit == unit and not found.is_target]
        base, score, drop = (fmean(getattr(found, name) for found in own) for name in ("base", "score", "drop"))
        low, high = -math.inf, math.inf
        if all(math.isfinite(found.high) for found in own):
            centre = fmean((found.low + found.high) / 2 for found in own)
            margin = math.hypot(*((found.high - found.low) / 2 for found in own)) / len(own)
            low, high = min(centre - margin, drop), max(centre + margin, drop)
        figures = {"base": base, "score": score, "drop": drop, "low": low, "high": high}
        overall[unit] = SliceResult(metric="mean", unit=unit, n=sum(found.n for found in own), **figures)  # type: ignore[arg-type]
    return overall


def report_json(report: Report, include_examples: bool) -> str:
    if not include_examples:
        repair = report.repair and replace(report.repair, tuned=_without_examples(report.repair.tuned))
        report = replace(report, slices=_without_examples(report.slices), repair=repair)
    content = {"verdict": report.verdict, "forgetting": report.forgetting, **asdict(report)}
    content = {key: value for key, value in content.items() if value or key not in ("sequence", "repair")}
    return stored_json("report", FORMAT_VERSION, {key: _finite(value) for key, value in content.items()})


def _without_examples(results: dict[str, SliceResult]) -> dict[str, SliceResult]:
    return {name: replace(found, examples=[]) for name, found in results.items()}


def _finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _stored_result(stored: dict[str, Any]) -> SliceResult:
    restored = {name: value for name, value in _NOT_FINITE.items() if stored[name] is None}
    return SliceResult(**{**stored, **restored, "examples": [Example(**example) for example in stored["examples"]]})


def _stored_repair(stored: dict[str, Any]) -> Repair:
    results: dict[str, Any] = {
        key: {name: _stored_result(one) for name, one in stored[key].items()} for key in ("tuned", "overall")
    }
    candidates = [
        {key: math.nan if value is None else value for key, value in one.items()} for one in stored["candidates"]
    ]
    return Repair(**stored | results | {"candidates": cast(Any, candidates)})
