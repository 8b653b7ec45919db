"""The settings of every run: which rows are replayed, how the loss weighs them, and what is measured."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Self

from replay_trainer.config import DEFAULT_BATCH_SIZE, weights
from replay_trainer.config.settings import (
    PRIVATE,
    REPLAY,
    REPLAY_OR_EWC_DATASET,
    REPLAY_OR_RETENTION,
    RETENTION,
    SAYS_HOW,
    SELF_REPLAY,
    Settings,
    setting,
)
from replay_trainer.config.values import (
    Budgeted,
    Data,
    NumbersByName,
    budgets_by_name,
    check_scope,
    check_steps,
    numbers_by_name,
)

DEFAULT_REPLAY_RATIO = 0.1


@dataclass(kw_only=True)
class SelfReplaySettings(Settings):
    """How the model writes its own replay rows."""

    self_replay_rows: int | None = setting(
        None,
        "Rows that the model writes. Defaults to as many as the run will draw, from 64 to 4,096.",
        needs=SELF_REPLAY,
    )
    self_replay_length: int | None = setting(
        None,
        "The most tokens that the model writes for a document or an answer. Defaults to 128.",
        needs=SELF_REPLAY,
        fallback=128,
    )
    self_replay_temperature: float = setting(1.0, "The temperature that it samples at. 0 is greedy.", needs=SELF_REPLAY)
    self_replay_prompts: Data = setting(
        None, "A file or Hub id of prompts to answer, instead of writing its own.", needs=SELF_REPLAY, tags=[PRIVATE]
    )
    self_replay_format: str | None = setting(
        None,
        "'chat' writes turns, and 'text' documents. Defaults to 'chat' if the tokenizer has a chat template.",
        needs=SELF_REPLAY,
    )
    self_replay_batch_size: int | None = setting(
        None, "The most rows written at once, per device. Defaults to 64.", needs=SELF_REPLAY, fallback=64
    )
    self_replay_near: float | None = setting(
        None,
        "The share of its rows whose prompts resemble the training prompts in length and form. Defaults to 0.",
        needs=SELF_REPLAY,
        fallback=0.0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_numbers("self_replay_rows", "self_replay_length", "self_replay_batch_size", minimum=1, whole=True)
        self.check_numbers("self_replay_temperature", "self_replay_near")
        if self.value_of("self_replay_near") >= 1:
            raise ValueError(f"self_replay_near is a share of the rows, below 1, not {self.self_replay_near}.")
        if self.self_replay_format not in (None, "chat", "text"):
            raise ValueError(f"self_replay_format must be 'chat' or 'text', not {self.self_replay_format!r}.")


@dataclass(kw_only=True)
class ReplaySettings(SelfReplaySettings):
    """The part of `ReplayConfig` that belongs to no method.

    The KL weights are here, with the other loss weights, because rows share a forward pass only if theirs are equal.
    """

    auto: bool | None = setting(
        None,
        "Whether to choose the settings that you leave out. By default they are chosen unless you name a ratio, a "
        "loss weight or a method. Any field that you give holds.",
        fallback=False,
    )
    holdout_rows: int | None = setting(None, "Rows to take out of train_dataset as eval_dataset, and so as the target.")
    lora_rank: int | None = setting(
        None, "Train a LoRA adapter of this rank on all linear layers, with alpha twice the rank."
    )

    replay_ratio: float | None = setting(
        None,
        "Replay's share of the trained rows, in [0, 1). 0 trains as the stock trainer does. If it is not chosen, 0.1.",
        needs=REPLAY,
        tags=[SAYS_HOW],
    )
    replay_mode: str | None = setting(
        None,
        "'added' leaves your batches and steps as they are, and adds replay rows to each step. With 'mixed' they take "
        "places in the batches, so that an epoch has more steps. If it is not chosen, 'mixed'.",
        needs=REPLAY,
        fallback="mixed",
    )
    replay_source_weights: NumbersByName = setting(
        None,
        "Each source's share within replay, as 'math=1,web=3'. Defaults to by size, or equal if one is a stream.",
        needs=REPLAY,
    )
    replay_max_length: int | None = setting(
        None,
        "Tokens kept of each raw replay row. Defaults to SFTConfig's max_length, or else the model's context.",
        needs=REPLAY_OR_EWC_DATASET,
    )
    whole_batches: bool = setting(
        False,
        "For a loss of your own that couples a batch's rows: give replay and retention rows whole batches.",
        needs=REPLAY_OR_RETENTION,
    )

    replay_weight: float | None = setting(
        None,
        "Weight of the ordinary loss on replay rows. Defaults to 1, but less with self-replay or keep_budget.",
        needs=REPLAY,
        tags=[SAYS_HOW],
    )
    self_replay_weight: float | None = setting(
        None,
        "Weight of the ordinary loss on the model's own rows. Defaults to replay_weight.",
        needs=SELF_REPLAY,
        tags=[SAYS_HOW],
    )
    replay_kl_weight: float | None = setting(
        None,
        "Weight of the KL to the starting model on replay rows. Off, except with self-replay or keep_budget.",
        needs=REPLAY,
        tags=[SAYS_HOW],
    )
    lwf_weight: float = setting(0.0, "Weight of the same KL on new rows: Learning without Forgetting.")
    replay_loss_mean: str | None = setting(
        None,
        "'pooled', the default, averages over a step's tokens; 'separate' is mean(new) + weight * mean(replay).",
        needs=REPLAY,
        fallback="pooled",
    )

    max_drop: Budgeted = setting(
        None,
        "The retention budget by slice name, else by unit, as 'loss=0.05,accuracy=2' (nats per token, points out "
        "of 100). A bare number serves when all slices share a unit. A number with a percent sign is a share of the "
        "base score. 'overall_loss' and 'overall_accuracy' bound the mean drop. By default only the standard suite "
        "and public benchmarks have a budget.",
        needs=RETENTION,
    )
    scope: str | None = setting(
        None,
        "'task' keeps the new behaviour to prompts like the training prompts. 'everywhere' lets a new style, language "
        "or chat format spread to all answers, and the report does not fail the model for that. If it is not chosen, "
        "'task'.",
        needs=REPLAY_OR_RETENTION,
    )
    retention_steps: float | None = setting(
        None,
        "Score the retention slices every so many steps or, below 1, every such fraction of the run; 0 scores only "
        "the start and the end. Defaults to each evaluation, or to each quarter of a run that has none.",
        needs=RETENTION,
    )
    retention_batch_size: int = setting(
        DEFAULT_BATCH_SIZE, "The most retention rows in a forward pass, per device.", needs=RETENTION
    )
    push_on_budget_miss: bool = setting(False, "Push a model to the Hub even if its verdict is 'fail'.")
    publish_examples: bool = setting(
        False, "Whether the card and its JSON report may quote retention items.", needs=RETENTION
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.replay_source_weights = numbers_by_name("replay_source_weights", self.replay_source_weights)
        self.max_drop = budgets_by_name("max_drop", self.max_drop)
        check_scope(self.scope)
        if self.replay_mode not in (None, "added", "mixed"):
            raise ValueError(f"replay_mode must be 'added' or 'mixed', not {self.replay_mode!r}.")
        if not isinstance(self.auto, bool | None):
            raise ValueError(f"auto must be True or False, not {self.auto!r}.")
        ratio = self.replay_ratio
        if ratio is not None and not (isinstance(ratio, Real) and 0 <= ratio < 1):
            raise ValueError(f"replay_ratio is replay's share of the rows and must be in [0, 1), not {ratio!r}.")
        shares = self.replay_source_weights
        if shares is not None and not (isinstance(shares, dict) and any(shares.values())):
            raise ValueError("replay_source_weights must map source names to weights, at least one above 0.")
        if self.replay_loss_mean not in (None, "pooled", "separate"):
            raise ValueError(f"replay_loss_mean must be 'pooled' or 'separate', not {self.replay_loss_mean!r}.")
        self.check_numbers("replay_weight", "self_replay_weight", "replay_kl_weight", "lwf_weight")
        self.check_numbers("replay_max_length", "lora_rank", "retention_batch_size", minimum=1, whole=True)
        self.check_numbers("holdout_rows", whole=True)
        if self.retention_steps is not None:
            check_steps("retention_steps", self.retention_steps)

    def check_data(self, is_given: Mapping[str, bool]) -> None:
        if not self.auto:  # Under auto the data may still come, and the completed settings are checked then.
            super().check_data(is_given)

    def default_weights(self, has_self_replay: bool) -> weights.ReplayWeights:
        return weights.SELF_REPLAY if has_self_replay else weights.PLAIN_REPLAY

    def with_default_weights(self, has_self_replay: bool) -> Self:
        """Return a copy with the weights on replay rows filled in. Without a KL, the ordinary loss has full weight."""
        defaults = self.default_weights(has_self_replay)
        kl_weight = defaults.kl if self.replay_kl_weight is None else self.replay_kl_weight
        label_weight = self.replay_weight
        if label_weight is None:
            label_weight = defaults.label if kl_weight else weights.PLAIN_REPLAY.label
        return replace(self, replay_weight=label_weight, replay_kl_weight=kl_weight)
