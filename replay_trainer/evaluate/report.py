"""The retention report, and its file."""

import math
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

from replay_trainer.evaluate.continual import SequenceResult
from replay_trainer.files import PathLike, read_stored, stored_json, write_atomically

FORMAT_VERSION = 2
# JSON has no NaN or infinity, so these are stored as null.
_NOT_FINITE = {"score": math.nan, "drop": math.nan, "low": -math.inf, "high": math.inf}


@dataclass(frozen=True)
class Example:
    """An item that the base model got right and the tuned model gets wrong."""

    prompt: str
    expected: str
    base: str
    tuned: str


@dataclass(frozen=True, kw_only=True)
class SliceResult:
    """One slice, before and after.

    Attributes:
        metric: How its items are judged; `accuracy` where they differ.
        unit: `loss`, in nats per token, or `accuracy`, in points out of 100.
        base: The base model's score.
        score: The tuned model's score.
        drop: Positive when the model got worse.
        low, high: The drop's paired 95% interval.
        n: The number of items.
        verdict: `pass`, `fail` or `inconclusive`. None without a budget, or if the base score is within the budget,
            so that the slice could not fail.
        max_drop: Its budget, in its unit.
        max_drop_percent: That as a share of the base score, if it was given so.
        is_target: Whether it is meant to change, and so never counts as forgetting.
        items_to_decide: About how many items would decide an inconclusive slice.
        base_cut_short, tuned_cut_short: Generations that reached the token limit.
        base_never_answered: Whether, on a slice of the user's, the base model scored 0 with every answer cut short.
        turns: The turns and generations that should end.
        base_ended, tuned_ended: How many of them each model ended. None if that is not known.
        runs_on: Whether the tuned model has stopped ending them, which fails any budget.
        repeats: Items that repeat another, and so do not count in the interval.
        has_replay: Whether a replay source has this slice's name; None where replay is unknown.
        examples: A few items that broke, each with `prompt`, `expected`, `base` and `tuned`.
    """

    metric: str
    unit: str
    base: float
    score: float
    drop: float
    low: float
    high: float
    n: int
    verdict: str | None = None
    max_drop: float | None = None
    is_target: bool = False
    items_to_decide: int | None = None
    base_cut_short: int = 0
    tuned_cut_short: int = 0
    has_replay: bool | None = None
    examples: list[Example] = field(default_factory=list)
    max_drop_percent: float | None = None
    base_never_answered: bool = False
    turns: int = 0
    base_ended: int | None = 0
    tuned_ended: int = 0
    runs_on: bool = False
    repeats: int = 0


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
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
    """

    slices: dict[str, SliceResult]
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    overlap: dict[str, Any] | None = None
    training: dict[str, Any] | None = None
    history: list[dict[str, Any]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    sequence: SequenceResult | None = None
    overall: dict[str, SliceResult] = field(default_factory=dict)

    @property
    def verdict(self) -> str | None:
        """The worst of the verdicts, or None without a budget. A budget that could not be tested is inconclusive."""
        results = [*self.slices.values(), *self.overall.values()]
        verdicts = {result.verdict for result in results} - {None}
        if is_pending(self) or not (verdicts or any(result.max_drop is not None for result in results)):
            return None
        if "fail" in verdicts:
            return "fail"
        is_blind = any(result.base_never_answered for result in results)
        return "pass" if verdicts == {"pass"} and not is_blind else "inconclusive"

    @property
    def passed(self) -> bool:
        """True only if there is a budget, something was judged by it, and all that was judged passes."""
        return self.verdict == "pass"

    @property
    def forgetting(self) -> dict[str, float]:
        """For each unit, the mean of max(drop, 0) over its slices, targets aside. A gain never hides a loss."""
        drops: dict[str, list[float]] = {}
        for result in self.slices.values():
            if not result.is_target:
                drops.setdefault(result.unit, []).append(0.0 if result.drop < 0 else result.drop)
        return {unit: sum(values) / len(values) for unit, values in drops.items()}

    def save(self, path: PathLike, *, include_examples: bool = True) -> None:
        """Write the report as JSON. Its examples quote retention items."""
        write_atomically(path, report_json(self, include_examples))

    @classmethod
    def load(cls, path: PathLike) -> "Report":
        stored = read_stored(path, "report", FORMAT_VERSION)
        try:
            slices = {name: _stored_result(found) for name, found in stored["slices"].items()}
            rest = {name: stored[name] for name in ("settings", "overlap", "training", "history", "notices")}
            overall = {unit: _stored_result(found) for unit, found in stored.get("overall", {}).items()}
            rest["overall"] = overall if "overall" in stored else _overall_from_intervals(slices)
            rest["sequence"] = stored.get("sequence") and SequenceResult(**stored["sequence"])
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a whole report: {error!r}.") from None
        return cls(slices=slices, **rest)

    def __str__(self) -> str:
        from replay_trainer.evaluate.display import as_text

        return as_text(self)

    __repr__ = __str__


def is_pending(report: Report) -> bool:
    """Whether the weights that it describes are not the ones that will be used. Version 1 had one flag for both."""
    training = report.training or {}
    return bool(training.get("pending", training.get("unfinished")))


def pending(report: Report) -> Report:
    """The same figures, with no verdict."""
    slices, overall = (
        {name: replace(found, verdict=None, items_to_decide=None) for name, found in results.items()}
        for results in (report.slices, report.overall)
    )
    return replace(report, slices=slices, overall=overall, training={**(report.training or {}), "pending": True})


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
        report = replace(report, slices={name: replace(found, examples=[]) for name, found in report.slices.items()})
    content = {"verdict": report.verdict, "forgetting": report.forgetting, **asdict(report)}
    if report.sequence is None:
        del content["sequence"]
    return stored_json("report", FORMAT_VERSION, _finite(content))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _stored_result(stored: dict[str, Any]) -> SliceResult:
    restored = {name: value for name, value in _NOT_FINITE.items() if stored[name] is None}
    return SliceResult(**{**stored, **restored, "examples": [Example(**example) for example in stored["examples"]]})
