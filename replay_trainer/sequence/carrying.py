"""What a task's trainer is given, so that it goes on from the earlier ones: its settings and its replay rows."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from replay_trainer.config import (
    OLD_ROWS,
    SELF_REPLAY,
    ReplayConfig,
    RoDConfig,
    SequenceConfig,
    check_data_is_given,
    has_penalty,
    records_importance,
    without_settings_for,
)
from replay_trainer.data.buffer import ReplayBuffer
from replay_trainer.data.loading import load_parts
from replay_trainer.data.plan import source_shares
from replay_trainer.data.rows import is_stream
from replay_trainer.trainers.mixin import ReplayMixin
from replay_trainer.trainers.own_rows import SELF, without_self
from replay_trainer.trainers.run import Run

_SET_BY_SEQUENCE = {
    "train_dataset": "Each Task has its own.",
    "eval_dataset": "Give each Task its validation rows.",
    "model_init": "Pass model.",
    "optimizers": "Each task has a new optimizer. Use optimizer_cls_and_kwargs.",
    "reference_model": "Each task trains its own specialist.",
}


@dataclass(frozen=True)
class Method:
    """The user's choices, for all the tasks. `options` go to each trainer."""

    trainer_class: type
    config: ReplayConfig
    sequence: SequenceConfig
    replay_dataset: Any
    options: Mapping[str, Any]

    def check(self) -> None:
        """What the second task's trainer would refuse fails now, before the first is trained."""
        config, sequence = self.config, self.sequence
        for name in _SET_BY_SEQUENCE.keys() & self.options.keys():
            raise ValueError(f"A sequence takes no {name}. {_SET_BY_SEQUENCE[name]}")
        if isinstance(self.replay_dataset, ReplayBuffer):
            raise ValueError("A sequence keeps its own buffer. Set buffer_size, or replay yours with by_task().")
        has_general = self.replay_dataset is not None
        old_rows = "replay_dataset or buffer_size"
        if not (has_general or sequence.buffer_size):
            try:
                check_data_is_given(config, replay_dataset=None, **{OLD_ROWS: config.ewc_dataset})
            except ValueError as error:
                raise ValueError(str(error).replace("replay_dataset", old_rows)) from None
        writes = without_self(self.replay_dataset)[1] or without_self(config.ewc_dataset)[1]
        check_data_is_given(config, **{SELF_REPLAY: writes})
        is_rod, is_anchored = isinstance(config, RoDConfig), has_penalty(config) or records_importance(config)
        is_distilled = bool(config.replay_kl_weight or config.keep_budget or writes) and config.replay_ratio != 0
        refusals = {
            f"Replay on Demand needs {old_rows}.": is_rod and not (has_general or sequence.buffer_size),
            "A selection_trace belongs to one run, not to a sequence.": getattr(config, "selection_trace", None),
            "buffer_size has no effect at replay_ratio=0 without gradient_projection.": (
                sequence.buffer_size and config.replay_ratio == 0 and not config.gradient_projection
            ),
            "buffer_top_k has no effect without replay_kl_weight.": sequence.buffer_top_k and not is_distilled,
            "teacher_top_k has no effect where the buffer stores its own outputs.": (
                config.teacher_top_k and sequence.buffer_top_k and not (has_general or config.lwf_weight)
            ),
            "buffer_share has no effect without a replay_dataset.": (
                sequence.buffer_share != SequenceConfig.buffer_share and not has_general
            ),
            "replay_source_weights is for the sources of a replay_dataset. For tasks, use buffer_policy.": (
                config.replay_source_weights and not has_general
            ),
            "column_rank adds the adapter itself. Drop lora_rank and peft_config.": (
                sequence.column_rank and self.has_adapter
            ),
            "A penalty has no effect with column_rank, where earlier tasks never change.": (
                sequence.column_rank and is_anchored
            ),
        }
        for message in (message for message, applies in refusals.items() if applies):
            raise ValueError(message)

    @property
    def has_adapter(self) -> bool:
        return bool(self.config.lora_rank or self.options.get("peft_config"))

    @property
    def carries_importance(self) -> bool:
        return (has_penalty(self.config) or records_importance(self.config)) and self.config.ewc_importance != "uniform"

    def carried(self) -> dict[str, Any]:
        """What cannot change from one task to the next."""
        names = ("buffer_size", "buffer_top_k", "plain_baseline", "isolated_baseline")
        found = {name: getattr(self.sequence, name) for name in names} | {
            "buffer_policy": self.sequence.buffer_size and self.sequence.buffer_policy,
            "columns": bool(self.sequence.column_rank),
            "adapter": self.config.lora_rank or self.has_adapter,
            "importance": self.carries_importance and self.config.ewc_importance,
        }
        return {name: value for name, value in found.items() if value}

    def plain(self) -> "Method":
        """The same trainer and adapter, with nothing against forgetting."""
        options = {name: value for name, value in self.options.items() if name != "retention_dataset"}
        config = ReplayConfig(lora_rank=self.config.lora_rank)
        return Method(self.trainer_class, config, SequenceConfig(), None, options)

    def for_task(self, is_first: bool, buffer: ReplayBuffer | None, importance: Path | None) -> tuple[type, Any]:
        """The trainer's class and its further arguments. `importance` is what the last task recorded."""
        config, options = self.config, dict(self.options)
        data, weights = self._replay(buffer)
        changes: dict[str, Any] = {"replay_source_weights": weights}
        if self.carries_importance and config.ewc_importance != "si" and config.ewc_gamma is None:
            changes["ewc_gamma"] = 1.0
        if importance:
            changes |= {"ewc_importance_file": str(importance), "ewc_dataset": None}
        if not is_first:
            changes["lora_rank"] = options["peft_config"] = None
        elif data is None and config.ewc_dataset is None and config.ewc_importance_file is None:
            # Nothing was named to protect yet, so the first task only records what the next ones need.
            changes |= {"lwf_weight": 0.0, "ewc_lambda": 0.0, "ewc_pull": None}
            changes |= {} if self.carries_importance else {"ewc_importance": ReplayConfig.ewc_importance}
        if data is None and not changes.get("lwf_weight", config.lwf_weight):
            changes["teacher_top_k"] = None
        for_importance = changes.get("ewc_dataset", config.ewc_dataset)
        absent = {
            "replay_dataset": data is None,
            OLD_ROWS: data is None and for_importance is None,
            SELF_REPLAY: not (without_self(data)[1] or without_self(for_importance)[1]),
        }
        cls = self.trainer_class
        if data is None and isinstance(config, RoDConfig):
            cls, config = _without_selection(cls), _as_replay_config(config)
        config = without_settings_for(config, *(name for name in absent if absent[name]), **changes)
        return _always_on(cls), options | {"replay_dataset": data, "replay_config": config}

    def _replay(self, buffer: ReplayBuffer | None) -> tuple[Any, Any]:
        """The user's sources and the buffer's tasks, and their weights."""
        if not buffer or self.replay_dataset is None:
            return buffer.by_task() if buffer else self.replay_dataset, self.config.replay_source_weights
        rest, own = without_self(self.replay_dataset)
        parts = [] if rest is None else load_parts(rest, "replay_dataset", "source", "replay")
        sizes = {part.name: None if is_stream(part.rows) else len(part.rows) for part in parts}
        sizes |= {own: None} if own else {}
        shares, share = source_shares(sizes, self.config.replay_source_weights), self.sequence.buffer_share
        tasks = {f"task {name}" if name in sizes else name: rows for name, rows in buffer.by_task().items()}
        weights = {name: (1 - share) * part for name, part in zip(sizes, shares, strict=True)}
        weights |= {name: share * len(rows) / len(buffer) for name, rows in tasks.items()}
        return {part.name: part for part in parts} | ({own: SELF} if own else {}) | tasks, weights


def _as_replay_config(config: ReplayConfig) -> ReplayConfig:
    return replace(ReplayConfig(), **{field.name: getattr(config, field.name) for field in fields(ReplayConfig)})


def _without_selection(cls: type) -> type:
    """A RoD trainer for a task that has no replay rows to choose from."""

    def make_run(self: Any, replay_dataset: Any, retention_dataset: Any, kwargs: dict[str, Any]) -> Run:
        kwargs.pop("reference_model", None)
        return ReplayMixin._make_run(self, replay_dataset, retention_dataset, kwargs)

    return type(cls.__name__, (cls,), {"_config_class": ReplayConfig, "_make_run": make_run})


def _always_on(cls: Any) -> type:
    """A task with no option on reads its rows as the others do."""

    def make_run(self: Any, *args: Any) -> Run:
        run = cls._make_run(self, *args)
        run.is_on = True
        return run

    return type(cls.__name__, (cls,), {"_make_run": make_run})
