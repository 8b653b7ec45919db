"""The data in a report: each slice's result, and the verdict that follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

from replay_trainer.files import Json
from replay_trainer.models.settings import ModelSettings
from replay_trainer.report.continual import SequenceResult

EXIT_CODES = {None: 0, "pass": 0, "fail": 1, "inconclusive": 3}
IDENTICAL_WEIGHTS_NOTICE = (
    "The tuned model's weights are identical to the base's. Check that the right weights were trained and saved."
)


def non_finite_weights_fault(names: Sequence[str]) -> str:
    """Return the report's fault for the named weights, which hold NaN or infinity."""
    others = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
    return f"Its weights are not finite, in {names[0]}{others}. Use an earlier checkpoint, or a lower learning rate."


class Provenance(TypedDict):
    """How to repeat a measurement. `items` has a hash of the rows of each file or suite."""

    software: str
    suite: str | None
    items: dict[str, str]
    command: str
    seed: int | None
    learning_rate: float | None


class Overlaps(TypedDict):
    """Duplicates of retention items in the training data. `slices` has each slice's `exact` and `near` counts."""

    rows_checked: int
    complete: bool
    slices: dict[str, dict[str, int]]


class Measurement(TypedDict):
    """Each slice's drop at one training step."""

    step: int
    drops: dict[str, float | None]


class Stop(TypedDict):
    """Where training stopped early, and whether an exception stopped it."""

    step: int
    by_error: bool


class SelectionWindow(TypedDict):
    """Replay on Demand's choices over a span of steps that ends at `step`."""

    step: int
    shares: dict[str, float]
    rho_new: float | None
    rho_replay: float | None


class Selections(TypedDict):
    """What Replay on Demand chose: over time, and in total by source."""

    windows: list[SelectionWindow]
    allocation: dict[str, float]
    vulnerability: dict[str, float] | None


class AutoChoices(TypedDict):
    """What was chosen automatically: the config's fields, the name of the self-replay source, and the suite."""

    reasons: list[str]
    config: dict[str, object]
    own_source: str | None
    suite: str | None


class Training(TypedDict):
    """What a trainer adds to its report. `methods` has the summary of each method that the user passed in."""

    step: int
    max_steps: int
    unfinished: bool
    pending: NotRequired[bool]
    stopped: NotRequired[Stop]
    settings: dict[str, Json]
    trained: dict[str, float]
    methods: NotRequired[dict[str, dict[str, Json]]]
    selection: NotRequired[Selections]
    steering: NotRequired[Json]
    drift: NotRequired[Json]
    auto: NotRequired[AutoChoices]


class Benchmark(TypedDict):
    """A public benchmark: its usual name, its data on the Hub, and the number of worked examples in each prompt."""

    name: str
    dataset: str
    config: str | None
    split: str
    num_fewshot: int


class ItemResult(TypedDict):
    """Both models' output and score on one item.

    A score is from 0 to 1, or per token for a loss or drift. It is None if a server failed on the item. For drift,
    `token_kl` pairs each token of the base model's answer with the KL there.
    """

    slice: str
    index: int
    prompt: str
    expected: str
    base: str
    tuned: str
    base_score: float | None
    tuned_score: float | None
    token_kl: NotRequired[list[tuple[str, float]]]


@dataclass(frozen=True, kw_only=True)
class LocalFacts:
    """The paths, scope and times of this run, for the printed diagnosis. They are never stored or published."""

    base: str | None = None
    tuned: str | None = None
    train_data: Sequence[str] = ()
    scope: str | None = None
    repair_flags: Sequence[str] = ()  # Those that `repair` needs in order to load the models as they were loaded.
    scoring_seconds: float | None = None
    training_seconds: float | None = None


@dataclass(frozen=True)
class Example:
    """An item that the base model got right and the tuned model gets wrong, or that has drifted far."""

    prompt: str
    expected: str
    base: str
    tuned: str


@dataclass(frozen=True, kw_only=True)
class HealthCheck:
    """How often each model's generated answers show one sign of damage.

    Attributes:
        check: `training_format`, `same_answer`, `loops`, `no_end`, `empty`, `language`, `lost_thinking`,
            `unclosed_thinking` or `malformed_call`.
        where: The slice, or the name of the standard suite, whose slices are checked together.
        base, tuned: The percent of the `n` answers that show it.
        rise, low, high: The difference, and its paired 95% interval.
        verdict: `fail` for a clear rise, or `intended` for one that `scope="everywhere"` allows. Otherwise it is
            `unclear` if the rise is over the tolerance and its interval is not, and else `pass`.
        example: An item on which only the tuned model shows it.
    """

    check: str
    where: str
    base: float
    tuned: float
    rise: float
    low: float
    high: float
    n: int
    verdict: str
    example: Example | None = None


@dataclass(frozen=True, kw_only=True)
class SliceResult:
    """The base and the tuned model's results on one slice.

    Attributes:
        metric: How its items are judged; `accuracy` where they differ, and `likelihood` for a slice of the standard
            suite on which nothing is generated.
        unit: `loss`, in nats per token; `accuracy`, in points out of 100; `error_rate`, in errors per 100; or `drift`,
            the KL from the base model in nats per token.
        base: The base model's score.
        score: The tuned model's score.
        drop: Positive when the model got worse.
        low, high: The drop's paired 95% interval.
        n: The number of items.
        verdict: `pass`, `fail` or `inconclusive`. None without a budget, or if the base score is within the budget,
            so that the slice could not fail.
        max_drop: Its budget, in its unit.
        max_drop_percent: The budget in percent of the base score, if it was given that way.
        is_target: Whether it is meant to change, and so never counts as forgetting.
        is_in_mean: Whether it counts in the overall drop.
        benchmark: Which public benchmark it is, if any.
        items_to_decide: About how many items would decide an inconclusive slice.
        base_cut_short, tuned_cut_short: Generations that reached the token limit.
        base_never_answered: Whether the base model scored 0 with every answer cut short.
        turns: The number of turns and generations that should end.
        base_ended, tuned_ended: How many of them each model ended. None if that is not known.
        base_end_chance, tuned_end_chance: Each model's mean probability of ending a turn.
        runs_on: Whether the tuned model has stopped ending its turns, which fails any budget.
        repeats: Items that repeat another, and so do not count in the interval.
        changed: For drift, the share of the answers that are no longer the base model's, from 0 to 1.
        unanswered: Items that a server rejected or failed on, by cause. They are left out of both scores and `n`.
        incomplete: A server's answers that were empty or that it cut off, by cause. They count as wrong.
        has_replay: Whether a replay source has this slice's name; None where replay is unknown.
        examples: A few of the items that got worse, each with `prompt`, `expected`, `base` and `tuned`.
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
    base_end_chance: float = 0.0
    tuned_end_chance: float = 0.0
    runs_on: bool = False
    repeats: int = 0
    changed: float | None = None
    unanswered: dict[str, int] = field(default_factory=dict)
    incomplete: dict[str, int] = field(default_factory=dict)
    is_in_mean: bool = True
    benchmark: Benchmark | None = None


class RepairCandidate(TypedDict):
    """One candidate of a repair, measured on validation rows.

    `kept` is the share of the fine-tune's gain that it kept, and `forgetting` is its rise in loss or KL on old rows.
    """

    strength: float
    steps: int
    kept: float
    forgetting: float


@dataclass(frozen=True, kw_only=True)
class Repair:
    """What a repair started from and tried.

    Attributes:
        tuned: The results of the model before its repair, by slice.
        overall: Their means, by unit.
        candidates: The models that were tried. The first is the tuned model.
        chosen: The index of the candidate that was saved.
        settings: Such as the learning rate, and the numbers of rows.
    """

    tuned: dict[str, SliceResult]
    overall: dict[str, SliceResult]
    candidates: list[RepairCandidate]
    chosen: int
    settings: dict[str, Json]


@dataclass(frozen=True, kw_only=True, repr=False)
class Findings:
    """A `Report`'s data and verdict. The display modules need only this, and so do not import `Report`."""

    slices: dict[str, SliceResult]
    settings: dict[str, ModelSettings] = field(default_factory=dict)
    overlap: Overlaps | None = None
    training: Training | None = None
    history: list[Measurement] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    sequence: SequenceResult | None = None
    overall: dict[str, SliceResult] = field(default_factory=dict)
    provenance: Provenance | None = None
    repair: Repair | None = None
    from_start: dict[str, SliceResult] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    health: list[HealthCheck] = field(default_factory=list)
    items: list[ItemResult] = field(default_factory=list, compare=False)
    local: LocalFacts = field(default=LocalFacts(), compare=False)

    @property
    def verdict(self) -> str | None:
        """The worst of the verdicts. A budget that could not be tested is inconclusive.

        It is None without a budget, unless the model is broken.
        """
        results = [*self.slices.values(), *self.overall.values(), *self.from_start.values()]
        verdicts = {result.verdict for result in results} - {None}
        if is_pending(self):
            return None
        if self.faults or "fail" in verdicts or any(check.verdict == "fail" for check in self.health):
            return "fail"
        if not (verdicts or any(result.max_drop is not None for result in results)):
            return None
        base_never_answered = any(result.base_never_answered for result in results)
        return "pass" if verdicts == {"pass"} and not (base_never_answered or self.is_trial) else "inconclusive"

    @property
    def is_trial(self) -> bool:
        """Whether it used the suite's smallest size, whose few items can show a collapse but never a pass."""
        return bool(self.provenance and "smoke:tiny" in (self.provenance["suite"] or ""))

    @property
    def exit_code(self) -> int:
        """For a script to exit with: 0 for a pass or no budget, 1 for a failure, and 3 if inconclusive."""
        return EXIT_CODES[self.verdict]

    @property
    def passed(self) -> bool:
        """True only if there is a budget, something was judged by it, and all that was judged passes."""
        return self.verdict == "pass"

    @property
    def forgetting(self) -> dict[str, float]:
        """For each unit, the mean of max(drop, 0) over the slices in its mean, so that a gain never hides a loss."""
        drops: dict[str, list[float]] = {}
        for result in self.slices.values():
            if result.is_in_mean and not result.is_target:
                drops.setdefault(result.unit, []).append(0.0 if result.drop < 0 else result.drop)
        return {unit: sum(values) / len(values) for unit, values in drops.items()}


def is_pending(report: Findings) -> bool:
    """Return whether the report describes weights other than the final, saved ones."""
    if report.training is None:
        return False
    # Format version 1 has no `pending` key, and used `unfinished` for this too.
    return report.training.get("pending", report.training.get("unfinished", False))


def results_by_budget_name(report: Findings) -> dict[str, SliceResult]:
    """Return every slice's result and each overall mean that has a budget, keyed by the names that `max_drop` uses."""
    means = {f"overall_{unit}": mean for unit, mean in report.overall.items() if mean.max_drop is not None}
    return report.slices | means
