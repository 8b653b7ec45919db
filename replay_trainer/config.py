"""The settings, validated when built. `TrlParser` reads them from flags or YAML beside TRL's own."""

import json
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    NumbersByName = Mapping[str, float] | str | float | None
    Budgeted = Mapping[str, float | str] | str | float | None
    Data = Any
else:
    NumbersByName = Budgeted = dict | str | None  # The only such union that TrlParser can parse.
    Data = str | None  # From Python, also a dataset or a list.

DEFAULT_REPLAY_RATIO = 0.1
# `replay_weight` and `replay_kl_weight` where they are not given: the best pairs in benchmarks/frontier.py.
SELF_REPLAY_WEIGHTS, STEERED_WEIGHTS = (0.0, 3.0), (0.5, 3.0)
DEFAULT_BATCH_SIZE = 32
BUFFER_POLICIES = ("reservoir", "balanced", "prioritised")
DEFAULT_MAX_NEW_TOKENS = 64
_NO_PENALTY = float("0")  # Told by its identity from a 0 that the user gave.
Entry = TypeVar("Entry")


def setting(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


def check_number(name: str, value: Any, *, minimum: float = 0, whole: bool = False) -> None:
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not is_number or not math.isfinite(value) or value < minimum:
        raise ValueError(f"{name} must be a {'whole ' * whole}number of at least {minimum}, not {value!r}.")


def numbers_by_name(name: str, value: NumbersByName) -> dict[str, float] | float | None:
    """Decode a number, a mapping, or either one as text: `0.05`, `loss=0.05,math=2` or JSON."""
    return _by_name(name, value, _amount)


def budgets_by_name(name: str, value: Budgeted) -> dict[str, float | str] | float | str | None:
    """Likewise, where a number may be a share such as "10%", which stays text."""

    def budget(where: str, given: Any) -> float | str:
        if not (isinstance(given, str) and given.strip().endswith("%")):
            return _amount(where, given)
        return f"{_amount(where, _number_in(given.strip()[:-1])):g}%"

    return _by_name(name, value, budget)


def _amount(where: str, given: Any) -> float:
    check_number(where, given)
    return float(given)


def _number_in(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _by_name(name: str, value: Any, decode: Callable[[str, Any], Entry]) -> dict[str, Entry] | Entry | None:
    if isinstance(value, str):
        value = _parsed(name, value)
    if isinstance(value, Mapping):
        if not value:
            raise ValueError(f"{name} is empty. Name at least one entry, or leave it out.")
        return {str(key): decode(f"{name}[{key!r}]", entry) for key, entry in value.items()}
    return None if value is None else decode(name, value)


def _parsed(name: str, text: str) -> Any:
    def number(word: str) -> float | str:
        return word if word.strip().endswith("%") else float(word)

    try:
        if text.lstrip().startswith("{"):
            pairs = json.loads(text, object_pairs_hook=list)
        elif "=" in text:
            pairs = [(key.strip(), number(word)) for key, word in (pair.rsplit("=", 1) for pair in text.split(","))]
        else:
            return number(text)
    except ValueError:
        raise ValueError(f"{name} should look like 'a=0.05,b=2' or '{{\"a\": 0.05}}', not {text!r}.") from None
    keys = [key for key, _ in pairs]
    for key in (key for key in keys if keys.count(key) > 1):
        raise ValueError(f"{name} names {key!r} twice. Give it once.")
    return dict(pairs)


@dataclass(kw_only=True)
class ReplayConfig:
    """How much to replay, and how much forgetting to accept. Each field's `help` metadata describes it."""

    replay_ratio: float | None = setting(
        None, "Replay's share of the trained rows, in [0, 1). Defaults to 0.1 when there is replay data."
    )
    replay_source_weights: NumbersByName = setting(
        None, "Each source's share within replay, as 'math=1,web=3'. Defaults to by size, or equal if one is a stream."
    )
    replay_weight: float | None = setting(
        None, "Weight of the ordinary loss on replay rows. Defaults to 1, but less with self-replay or keep_budget."
    )
    replay_kl_weight: float | None = setting(
        None, "Weight of the KL to the starting model on replay rows. Off, except with self-replay or keep_budget."
    )
    lwf_weight: float = setting(0.0, "Weight of that KL on new rows: Learning without Forgetting.")
    teacher_top_k: int | None = setting(
        None, "Store the starting model's so many likeliest tokens beforehand, and keep no copy of it."
    )
    replay_loss_mean: str = setting(
        "pooled", "'pooled' averages over all of a step's tokens; 'separate' is mean(new) + weight * mean(replay)."
    )
    replay_max_length: int | None = setting(
        None, "Tokens kept of each raw replay row. Defaults to SFTConfig's max_length, or else the model's context."
    )
    self_replay_rows: int | None = setting(
        None, "Rows that the model writes. Defaults to as many as the run will draw, from 64 to 4,096."
    )
    self_replay_length: int = setting(128, "The most tokens that the model writes for a document or an answer.")
    self_replay_temperature: float = setting(1.0, "The temperature that it samples at. 0 is greedy.")
    self_replay_prompts: Data = setting(None, "A file or Hub id of prompts to answer, instead of writing its own.")
    self_replay_format: str | None = setting(
        None, "'chat' writes turns, and 'text' documents. Defaults to 'chat' if the tokenizer has a chat template."
    )
    self_replay_batch_size: int = setting(64, "Rows written at once, per device.")
    ewc_lambda: float = setting(_NO_PENALTY, "The strength of a penalty on moving important weights.")
    ewc_pull: float | None = setting(
        None, "Instead of ewc_lambda: set it, a tenth into the run, so that its gradient is this share of the task's."
    )
    ewc_importance: str = setting("fisher", "How weights are ranked: 'fisher', 'mas', 'si' or 'uniform'.")
    ewc_dataset: Data = setting(
        None, "Rows to estimate importance from, which are not trained on; or 'self'. Defaults to the replay data."
    )
    ewc_importance_file: str | None = setting(None, "Importance from save_importance, instead of estimating it.")
    ewc_rows: int = setting(256, "The most rows that an estimate uses.")
    ewc_labels: str = setting("sampled", "Fisher's labels: 'sampled' from the model, or those of the 'data'.")
    ewc_gamma: float | None = setting(
        None, "Online EWC: after training, record this times the earlier importance plus the new rows' own."
    )
    ewc_si_damping: float = setting(1e-3, "SI's xi, which is added to each weight's squared change.")
    gradient_projection: str | None = setting(
        None, "Keep each step from raising the loss on replay data: 'gem' on each source, or 'agem' on their mix."
    )
    projection_rows: int | None = setting(None, "Rows in each of those memory gradients. Defaults to a step's rows.")
    lora_rank: int | None = setting(
        None, "Train a LoRA adapter of this rank on all linear layers, with alpha twice the rank."
    )
    max_drop: Budgeted = setting(
        None,
        "The retention budget by slice name, else by unit, as 'loss=0.05,accuracy=2' (nats per token, points out "
        "of 100). A bare number serves when all slices share a unit. A number with a percent sign is a share of the "
        "base score. 'overall_loss' and 'overall_accuracy' bound the mean drop.",
    )
    keep_budget: bool = setting(False, "Steer the KL weights so that every slice ends within max_drop.")
    on_budget_miss: str = setting(
        "repair", "Under keep_budget, 'repair' falls back to weights that hold, and 'report' keeps the trained ones."
    )
    steering_steps: float = setting(0.1, "Steer every so many steps or, below 1, every such fraction of the run.")
    retention_steps: float | None = setting(
        None,
        "Score the retention slices every so many steps or, below 1, every such fraction of the run; 0 scores only "
        "the start and the end. Defaults to each evaluation, or to each quarter of a run that has none.",
    )
    retention_batch_size: int = setting(DEFAULT_BATCH_SIZE, "The most retention rows in a forward pass, per device.")
    push_on_budget_miss: bool = setting(True, "Whether a model whose verdict is 'fail' may be pushed to the Hub.")
    publish_examples: bool = setting(False, "Whether the card and its JSON report may quote retention items.")

    def __post_init__(self) -> None:
        self.replay_source_weights = numbers_by_name("replay_source_weights", self.replay_source_weights)
        self.max_drop = budgets_by_name("max_drop", self.max_drop)
        ratio, weights = self.replay_ratio, self.replay_source_weights
        if ratio is not None and not (isinstance(ratio, Real) and 0 <= ratio < 1):
            raise ValueError(f"replay_ratio is replay's share of the rows and must be in [0, 1), not {ratio!r}.")
        if weights is not None and not (isinstance(weights, dict) and any(weights.values())):
            raise ValueError("replay_source_weights must map source names to weights, at least one above 0.")
        if self.replay_loss_mean not in ("pooled", "separate"):
            raise ValueError(f"replay_loss_mean must be 'pooled' or 'separate', not {self.replay_loss_mean!r}.")
        for name in ("replay_weight", "replay_kl_weight", "retention_steps"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name))
        for name in ("replay_max_length", "lora_rank", "teacher_top_k", "self_replay_rows", "projection_rows"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), minimum=1, whole=True)
        for name in ("lwf_weight", "self_replay_temperature", "steering_steps"):
            check_number(name, getattr(self, name))
        for name in ("retention_batch_size", "self_replay_length", "self_replay_batch_size"):
            check_number(name, getattr(self, name), minimum=1, whole=True)
        for name in ("retention_steps", "steering_steps"):
            if (every := getattr(self, name) or 0) > 1 and every % 1:
                raise ValueError(f"{name} must be a whole number or a fraction below 1: {every}.")
        if self.self_replay_format not in (None, "chat", "text"):
            raise ValueError(f"self_replay_format must be 'chat' or 'text', not {self.self_replay_format!r}.")
        if self.gradient_projection not in (None, "gem", "agem"):
            raise ValueError(f"gradient_projection must be 'gem' or 'agem', not {self.gradient_projection!r}.")
        if self.projection_rows and not self.gradient_projection:
            raise ValueError("projection_rows has no effect without gradient_projection. Set that, or drop it.")
        if not self.push_on_budget_miss and self.max_drop is None:
            raise ValueError("push_on_budget_miss=False needs a budget to miss. Set max_drop.")
        self._check_steering()
        self._check_penalty()

    def _check_penalty(self) -> None:
        kind, file = self.ewc_importance, self.ewc_importance_file
        if kind not in _UNUSED_BY_IMPORTANCE:
            raise ValueError(f"ewc_importance must be one of {list(_UNUSED_BY_IMPORTANCE)}, not {kind!r}.")
        if self.ewc_labels not in ("sampled", "data"):
            raise ValueError(f"ewc_labels must be 'sampled' or 'data', not {self.ewc_labels!r}.")
        check_number("ewc_lambda", self.ewc_lambda)
        check_number("ewc_rows", self.ewc_rows, minimum=1, whole=True)
        for name in ("ewc_pull", "ewc_si_damping"):
            if (value := getattr(self, name)) is not None and not (
                isinstance(value, Real) and 0 < float(value) < math.inf
            ):
                raise ValueError(f"{name} must be a number above 0, not {value!r}.")
        if self.ewc_gamma is not None and not (isinstance(self.ewc_gamma, Real) and 0 <= self.ewc_gamma <= 1):
            raise ValueError(f"ewc_gamma must be from 0 to 1, not {self.ewc_gamma!r}.")
        if self.ewc_lambda and self.ewc_pull:
            raise ValueError("ewc_lambda and ewc_pull each set the penalty's strength. Give one of them.")
        unused = dict.fromkeys(_UNUSED_BY_IMPORTANCE[kind], f"with ewc_importance={kind!r}")
        if file is not None:
            estimating = ("ewc_dataset",) if self.ewc_gamma is not None else _ESTIMATING
            unused |= dict.fromkeys(estimating, "with ewc_importance_file")
        idle = [] if has_penalty(self) or records_importance(self) else [n for n in vars(self) if n.startswith("ewc_")]
        if self.ewc_lambda is _NO_PENALTY:
            unused |= dict.fromkeys(idle, "without ewc_lambda or ewc_pull")
        for name in filter(self._is_set, unused):
            raise ValueError(f"{name} has no effect {unused[name]}. Drop it.")
        if idle := list(filter(self._is_set, idle)):  # As in a sweep that includes 0.
            warnings.warn(
                f"With ewc_lambda=0 there is no penalty, so {', '.join(idle)} will have no effect.", stacklevel=4
            )

    def _is_set(self, name: str) -> bool:
        value, default = getattr(self, name), getattr(ReplayConfig, name)
        return value is not None if default is None else value != default

    def _check_steering(self) -> None:
        if self.on_budget_miss not in ("repair", "report"):
            raise ValueError(f"on_budget_miss must be 'repair' or 'report', not {self.on_budget_miss!r}.")
        for name in () if self.keep_budget else ("on_budget_miss", "steering_steps"):
            if getattr(self, name) != getattr(ReplayConfig, name):
                raise ValueError(f"{name} has no effect without keep_budget=True. Set that, or drop it.")
        if self.keep_budget and self.max_drop is None:
            raise ValueError("keep_budget needs a budget to keep. Set max_drop, such as {'loss': 0.05, 'accuracy': 2}.")
        for name in ("replay_ratio", "replay_kl_weight", "steering_steps") if self.keep_budget else ():
            if getattr(self, name) == 0:
                raise ValueError(f"keep_budget steers the KL weight on replay rows, so {name} cannot be 0.")


_ESTIMATING = ("ewc_dataset", "ewc_rows", "ewc_labels")
_UNUSED_BY_IMPORTANCE = {
    "fisher": ("ewc_si_damping",),
    "mas": ("ewc_si_damping", "ewc_labels"),
    "si": _ESTIMATING,
    "uniform": (*_ESTIMATING, "ewc_si_damping", "ewc_gamma", "ewc_importance_file"),
}


def has_penalty(config: ReplayConfig) -> bool:
    return bool(config.ewc_lambda or config.ewc_pull)


def records_importance(config: ReplayConfig) -> bool:
    """Whether the run leaves importance for the tasks that follow."""
    return config.ewc_importance == "si" or config.ewc_gamma is not None


def with_default_weights(config: ReplayConfig, writes_its_own: bool) -> ReplayConfig:
    """Fill in the weights on replay rows. Without any KL, the ordinary loss keeps its full weight."""
    own, kl = SELF_REPLAY_WEIGHTS if writes_its_own else STEERED_WEIGHTS if config.keep_budget else (1.0, 0.0)
    kl = kl if config.replay_kl_weight is None else config.replay_kl_weight
    own = config.replay_weight if config.replay_weight is not None else own if kl else 1.0
    if config.teacher_top_k and not (kl or config.lwf_weight):
        raise ValueError("teacher_top_k has no effect without distillation. Set replay_kl_weight or lwf_weight.")
    return replace(config, replay_weight=own, replay_kl_weight=kl)


SELF_REPLAY, OLD_ROWS = 'replay_dataset="self"', "replay_dataset or ewc_dataset"
_NEEDS_DATA = {
    "replay_dataset": (
        "replay_ratio",
        "replay_source_weights",
        "replay_weight",
        "replay_kl_weight",
        "replay_loss_mean",
        "keep_budget",
        "gradient_projection",
        "projection_rows",
    ),
    OLD_ROWS: ("replay_max_length",),
    SELF_REPLAY: tuple(name for name in vars(ReplayConfig) if name.startswith("self_replay_")),
    "retention_dataset": ("max_drop", "retention_steps", "retention_batch_size", "publish_examples"),
}


def check_data_is_given(config: ReplayConfig, **datasets: Any) -> None:
    """Refuse a setting that would do nothing because its data is missing."""
    for argument, dataset in datasets.items():
        for name in _NEEDS_DATA[argument] if dataset is None else ():
            value = getattr(config, name)
            if value != getattr(ReplayConfig, name) and (name, value) != ("replay_ratio", 0):
                remedy = 'Pass one, or "self" if you have none' if name == "keep_budget" else "Pass one"
                raise ValueError(
                    f"{name}={value!r:.60} has no effect without {argument}. {remedy}, or drop the setting."
                )


def without_settings_for(config: ReplayConfig, *arguments: str, **changes: Any) -> ReplayConfig:
    """With the defaults for all that needs those arguments' data."""
    defaults = {name: getattr(ReplayConfig, name) for argument in arguments for name in _NEEDS_DATA[argument]}
    if "keep_budget" in defaults:
        defaults |= {name: getattr(ReplayConfig, name) for name in ("on_budget_miss", "steering_steps")}
    return replace(config, **defaults | changes)


@dataclass(kw_only=True)
class SequenceConfig:
    """What a sequence of tasks carries forward, beside what `ReplayConfig` asks for, and what it is compared with."""

    buffer_size: int = setting(0, "Rows kept of the earlier tasks, to replay or to project on.")
    buffer_policy: str = setting("balanced", "'balanced' by task, 'reservoir', or 'prioritised' by forgetting.")
    buffer_top_k: int | None = setting(None, "Store so many outputs for each token, for replay_kl_weight: DER.")
    buffer_share: float = setting(0.5, "The buffer's share of the replayed rows, where there is a replay_dataset too.")
    column_rank: int | None = setting(None, "Train a new progressive column of this rank for each task.")
    plain_baseline: bool = setting(False, "Also train the tasks with no protection, and report that beside.")
    isolated_baseline: bool = setting(False, "Also train each task alone, for FWT against isolation.")

    def __post_init__(self) -> None:
        check_number("buffer_size", self.buffer_size, whole=True)
        for name in ("buffer_top_k", "column_rank"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), minimum=1, whole=True)
        if self.buffer_policy not in BUFFER_POLICIES:
            raise ValueError(f"buffer_policy must be one of {list(BUFFER_POLICIES)}, not {self.buffer_policy!r}.")
        if not (isinstance(self.buffer_share, Real) and 0 < self.buffer_share < 1):
            raise ValueError(f"buffer_share must be above 0 and below 1, not {self.buffer_share!r}.")
        for name in () if self.buffer_size else ("buffer_policy", "buffer_top_k", "buffer_share"):
            if getattr(self, name) != getattr(SequenceConfig, name):
                raise ValueError(f"{name} has no effect without buffer_size. Set that, or drop it.")
        if self.column_rank and self.buffer_size:
            raise ValueError("buffer_size has no effect with column_rank, where earlier tasks never change. Drop it.")


@dataclass(kw_only=True)
class RoDConfig(ReplayConfig):
    """Replay on Demand's settings, beside `ReplayConfig`'s. Here `replay_ratio` is for the ablations only."""

    candidate_multiplier: float = setting(2.0, "Candidates scored for each row trained, half new and half replay.")
    replay_preference: float = setting(1.0, "A factor on replay rows' scores. Above 1 forgets less and learns less.")
    score_fraction: float = setting(1.0, "The share of each row's labelled tokens that is scored. Less is cheaper.")
    selection: str = setting(
        "joint",
        "'joint' is RoD. The ablations fix the share at replay_ratio, and fill it 'uniform'ly, by score "
        "'within_replay', or by score on 'each_side'.",
    )
    selection_trace: str | None = setting(None, "Train the rows that another run chose, in order, with no scoring.")
    specialist_max_steps: int | None = setting(
        None, "The most steps for the specialist, if one is trained. Defaults to three times the run's."
    )
    reference_cache_dir: str | None = setting(
        None, "Where reference losses and the specialist are kept. Defaults to _replay in output_dir."
    )
    scoring_batch_size: int = setting(DEFAULT_BATCH_SIZE, "The most candidates in a forward pass, per device.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("candidate_multiplier", "replay_preference", "score_fraction"):
            check_number(name, getattr(self, name))
        check_number("scoring_batch_size", self.scoring_batch_size, minimum=1, whole=True)
        if self.specialist_max_steps is not None:
            check_number("specialist_max_steps", self.specialist_max_steps, minimum=1, whole=True)
        if self.candidate_multiplier <= 1:
            raise ValueError(f"candidate_multiplier must be above 1 to leave a choice: {self.candidate_multiplier}.")
        if not 0 < self.score_fraction <= 1:
            raise ValueError(f"score_fraction must be above 0 and at most 1, not {self.score_fraction}.")
        if self.selection not in RANKED_SIDES:
            raise ValueError(f"selection must be one of {list(RANKED_SIDES)}, not {self.selection!r}.")
        if self.selection != "joint" and not self.replay_ratio:
            raise ValueError(f"selection={self.selection!r} fills a fixed share. Set replay_ratio above 0.")
        cause = "with a selection_trace" if self.selection_trace else f"with selection={self.selection!r}"
        for name in _UNUSED["trace" if self.selection_trace else self.selection]:
            if getattr(self, name) != getattr(RoDConfig, name):
                hint = " The share emerges; replay_preference moves it." * (name == "replay_ratio")
                raise ValueError(f"{name} has no effect {cause}. Drop it.{hint}")


# For each selection rule, whether it ranks the new and the replay candidates by their scores.
RANKED_SIDES = {
    "joint": (True, True),
    "each_side": (True, True),
    "within_replay": (False, True),
    "uniform": (False, False),
}
_UNSCORED = ("replay_preference", "specialist_max_steps", "score_fraction", "reference_cache_dir", "scoring_batch_size")
_UNUSED = {
    "joint": ("replay_ratio",),
    "each_side": _UNSCORED[:1],
    "within_replay": _UNSCORED[:2],
    "uniform": _UNSCORED,
    "trace": (*_UNSCORED, "selection", "replay_ratio", "candidate_multiplier", "replay_source_weights"),
}
