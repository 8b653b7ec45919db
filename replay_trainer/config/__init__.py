"""The settings, validated when built. `TrlParser` reads them from flags or YAML beside TRL's own."""

from collections.abc import Container
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar, TypeVar

from replay_trainer.config import sections, weights
from replay_trainer.config.sections import ANY_ROWS, OLD_ROWS, REPLAY, RETENTION
from replay_trainer.config.values import (
    Budgeted,
    NumbersByName,
    budgets_by_name,
    check_number,
    numbers_by_name,
    setting,
)

DEFAULT_REPLAY_RATIO = 0.1
DEFAULT_BATCH_SIZE = 32
BUFFER_POLICIES = ("reservoir", "balanced", "prioritised")
DEFAULT_MAX_NEW_TOKENS = 64
Config = TypeVar("Config", bound="ReplayConfig")


@dataclass(kw_only=True)
class ReplayConfig(
    sections.GEMSettings,
    sections.EWCSettings,
    sections.BudgetSettings,
    sections.SelfReplaySettings,
    sections.DistillationSettings,
):
    """How much to replay, and how much forgetting to accept. Each field's `help` metadata describes it."""

    auto: bool = setting(
        False, "Protect the model and report on it, with no data or settings. Any field that you give still holds."
    )
    holdout_rows: int | None = setting(None, "Rows to take out of train_dataset as eval_dataset, and so as the target.")
    replay_ratio: float | None = setting(
        None, "Replay's share of the trained rows, in [0, 1). Defaults to 0.1 when there is replay data."
    )
    replay_source_weights: NumbersByName = setting(
        None, "Each source's share within replay, as 'math=1,web=3'. Defaults to by size, or equal if one is a stream."
    )
    replay_weight: float | None = setting(
        None, "Weight of the ordinary loss on replay rows. Defaults to 1, but less with self-replay or keep_budget."
    )
    replay_loss_mean: str | None = setting(
        None, "'pooled', the default, averages over a step's tokens; 'separate' is mean(new) + weight * mean(replay)."
    )
    replay_max_length: int | None = setting(
        None, "Tokens kept of each raw replay row. Defaults to SFTConfig's max_length, or else the model's context."
    )
    whole_batches: bool = setting(
        False, "For a loss of your own that couples a batch's rows: give replay and retention rows whole batches."
    )
    lora_rank: int | None = setting(
        None, "Train a LoRA adapter of this rank on all linear layers, with alpha twice the rank."
    )
    max_drop: Budgeted = setting(
        None,
        "The retention budget by slice name, else by unit, as 'loss=0.05,accuracy=2' (nats per token, points out "
        "of 100). A bare number serves when all slices share a unit. A number with a percent sign is a share of the "
        "base score. 'overall_loss' and 'overall_accuracy' bound the mean drop.",
    )
    retention_steps: float | None = setting(
        None,
        "Score the retention slices every so many steps or, below 1, every such fraction of the run; 0 scores only "
        "the start and the end. Defaults to each evaluation, or to each quarter of a run that has none.",
    )
    retention_batch_size: int = setting(DEFAULT_BATCH_SIZE, "The most retention rows in a forward pass, per device.")
    push_on_budget_miss: bool = setting(False, "Push a model to the Hub even if its verdict is 'fail'.")
    publish_examples: bool = setting(False, "Whether the card and its JSON report may quote retention items.")

    _needs: ClassVar = {
        REPLAY: ("replay_ratio", "replay_source_weights", "replay_weight", "replay_loss_mean"),
        ANY_ROWS: ("whole_batches",),
        OLD_ROWS: ("replay_max_length",),
        RETENTION: ("max_drop", "retention_steps", "retention_batch_size", "publish_examples"),
    }

    def _check(self) -> None:
        self.replay_source_weights = numbers_by_name("replay_source_weights", self.replay_source_weights)
        self.max_drop = budgets_by_name("max_drop", self.max_drop)
        ratio, shares = self.replay_ratio, self.replay_source_weights
        if ratio is not None and not (isinstance(ratio, Real) and 0 <= ratio < 1):
            raise ValueError(f"replay_ratio is replay's share of the rows and must be in [0, 1), not {ratio!r}.")
        if shares is not None and not (isinstance(shares, dict) and any(shares.values())):
            raise ValueError("replay_source_weights must map source names to weights, at least one above 0.")
        if self.replay_loss_mean not in (None, "pooled", "separate"):
            raise ValueError(f"replay_loss_mean must be 'pooled' or 'separate', not {self.replay_loss_mean!r}.")
        self._check_numbers("replay_weight")
        self._check_numbers("replay_max_length", "lora_rank", "retention_batch_size", minimum=1, whole=True)
        self._check_numbers("holdout_rows", whole=True)
        if not isinstance(self.auto, bool):
            raise ValueError(f"auto must be True or False, not {self.auto!r}.")
        sections.check_steps("retention_steps", 0 if self.retention_steps is None else self.retention_steps)


def with_default_weights(config: Config, writes_its_own: bool) -> Config:
    """Fill in the weights on replay rows. Without any KL, the ordinary loss keeps its full weight."""
    if writes_its_own:
        defaults = weights.SELF_REPLAY
    else:
        defaults = weights.KEEP_BUDGET if config.keep_budget else weights.PLAIN_REPLAY
    kl = defaults.kl if config.replay_kl_weight is None else config.replay_kl_weight
    label = config.replay_weight
    if label is None:
        label = defaults.label if kl else weights.PLAIN_REPLAY.label
    if config.teacher_top_k and not (kl or config.lwf_weight):
        raise ValueError("teacher_top_k has no effect without distillation. Set replay_kl_weight or lwf_weight.")
    if config._is_set("first_token_weight") and not kl:
        raise ValueError("first_token_weight has no effect without distillation. Set replay_kl_weight, or drop it.")
    return replace(config, replay_weight=label, replay_kl_weight=kl)


def other_old_rows(config: ReplayConfig, without: Container[str] = ()) -> list[object]:
    """The data, beside `replay_dataset`, that stands for what the model knew."""
    return [getattr(config, name) for name in config._marked("_old_rows") if name not in without]


def names_what_to_protect(config: ReplayConfig) -> bool:
    return bool(config._marked("_old_knowledge"))


def check_data_is_given(config: ReplayConfig, is_given: dict[str, bool]) -> None:
    """Refuse a setting that would do nothing because its data is missing."""
    for data in (data for data in is_given if not (is_given[data] or config.auto)):  # That may bring the data.
        for name in filter(config._is_set, config._needing(data)):
            if (name, value := getattr(config, name)) != ("replay_ratio", 0):
                remedy = 'Pass one, or "self" if you have none' if data == REPLAY else "Pass one"
                raise ValueError(f"{name}={value!r:.60} has no effect without {data}. {remedy}, or drop the setting.")


def without_settings_for(config: Config, *absent: str, **changes: Any) -> Config:
    """With the defaults for all that needs that data."""
    defaults = {name: getattr(ReplayConfig, name) for data in absent for name in config._needing(data)}
    return replace(config, **defaults | changes)


@dataclass(kw_only=True)
class SequenceConfig(sections.HATSettings, sections.ColumnSettings):
    """What a sequence of tasks carries forward, beside what `ReplayConfig` asks for, and what it is compared with."""

    buffer_size: int | None = setting(
        None, "Rows kept of the earlier tasks, to replay or to project on. Defaults to 0, or 512 under auto."
    )
    buffer_policy: str = setting("balanced", "'balanced' by task, 'reservoir', or 'prioritised' by forgetting.")
    buffer_top_k: int | None = setting(None, "Store so many outputs for each token, for replay_kl_weight: DER.")
    buffer_share: float = setting(0.5, "The buffer's share of the replayed rows, where there is a replay_dataset too.")
    plain_baseline: bool = setting(False, "Also train the tasks with no protection, and report that beside.")
    isolated_baseline: bool = setting(False, "Also train each task alone, for FWT against isolation.")

    def _check(self) -> None:
        self._check_numbers("buffer_size", whole=True)
        self._check_numbers("buffer_top_k", minimum=1, whole=True)
        if self.buffer_policy not in BUFFER_POLICIES:
            raise ValueError(f"buffer_policy must be one of {list(BUFFER_POLICIES)}, not {self.buffer_policy!r}.")
        if not (isinstance(self.buffer_share, Real) and 0 < self.buffer_share < 1):
            raise ValueError(f"buffer_share must be above 0 and below 1, not {self.buffer_share!r}.")
        for name in () if self.buffer_size else ("buffer_policy", "buffer_top_k", "buffer_share"):
            if getattr(self, name) != getattr(SequenceConfig, name):
                raise ValueError(f"{name} has no effect without buffer_size. Set that, or drop it.")
        if len(own := self._marked("_own_adapters")) > 1:
            raise ValueError(f"{' and '.join(own)} each give a task its own model. Choose one.")
        if own and self.buffer_size:
            raise ValueError(f"buffer_size has no effect with {own[0]}, where earlier tasks never change. Drop it.")


def own_adapters(config: SequenceConfig) -> str | None:
    """The setting, if any, by which each task has a model of its own on the frozen start."""
    return next(iter(config._marked("_own_adapters")), None)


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

    def _check(self) -> None:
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
    "trace": (*_UNSCORED, "selection", "replay_ratio", "candidate_multiplier", "replay_source_weights", "auto"),
}
