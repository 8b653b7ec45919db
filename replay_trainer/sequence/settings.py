"""Checks a sequence's settings, and derives each task's config, methods and replay rows from them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

from replay_trainer.config.settings import PROTECTS, REPLAY
from replay_trainer.config.values import NumbersByName
from replay_trainer.data.loading import load_parts, with_public_names
from replay_trainer.data.mixing import source_shares
from replay_trainer.data.model_kinds import model_kind
from replay_trainer.data.rows import size_of
from replay_trainer.evaluate.slices import load_slices
from replay_trainer.files import Json
from replay_trainer.methods.base import Method, by_name, needs_of, overrides
from replay_trainer.methods.config import ReplayConfig, RoDConfig, SequenceConfig
from replay_trainer.methods.context import TaskStart
from replay_trainer.replay.buffer import ReplayBuffer
from replay_trainer.replay.sources import SELF, data_given, public_names, split_self_source
from replay_trainer.trainers.mixin import ReplayMixin

_SET_BY_SEQUENCE = {
    "train_dataset": "Each Task has its own.",
    "eval_dataset": "Give each Task its validation rows.",
    "model_init": "Pass model.",
    "optimizers": "Each task has a new optimizer. Use optimizer_cls_and_kwargs.",
    "base_model": "Each task protects the one before. Start from the base, or repair the model first.",
    "reference_model": "Each task trains its own specialist.",
}


@dataclass(frozen=True)
class TaskSetup:
    """The class and arguments of one task's trainer. `methods` are those whose state is carried between tasks."""

    trainer_class: type[ReplayMixin]
    options: dict[str, object]
    methods: dict[str, Method]


@dataclass(frozen=True)
class SequenceOptions:
    """The arguments of `train_sequence` that hold for all its tasks. `options` go to each trainer."""

    trainer_class: type[ReplayMixin]
    config: ReplayConfig
    sequence: SequenceConfig
    replay_dataset: object
    methods: Sequence[Method]
    options: Mapping[str, object]

    @property
    def _weighted_config(self) -> ReplayConfig:
        return self.config.with_default_weights(split_self_source(self.replay_dataset)[1] is not None)

    @cached_property
    def all_methods(self) -> list[Method]:
        """The methods of the tasks after the first, which always have something to protect."""
        return [*self._weighted_config.make_methods(has_replay=True), *self.sequence.make_methods(), *self.methods]

    def check(self) -> None:
        """Raise now, before the first task is trained, for what the second task's trainer would refuse."""
        for name in _SET_BY_SEQUENCE.keys() & self.options.keys():
            raise ValueError(f"A sequence takes no {name}. {_SET_BY_SEQUENCE[name]}")
        if isinstance(self.replay_dataset, ReplayBuffer):
            raise ValueError("A sequence keeps its own buffer. Set buffer_size, or replay yours with by_task().")
        self._check_replay_settings()
        config, per_task = self.config, self.sequence.adapter_per_task
        if getattr(config, "selection_trace", None):
            raise ValueError("A selection_trace belongs to one run, not to a sequence.")
        if config.holdout_rows:
            raise ValueError("holdout_rows has no effect in a sequence, where each task has its own test rows.")
        if per_task:
            config.check_unused(["auto"], f"with {per_task}, where earlier tasks never change.")
        if per_task and self.has_adapter:
            raise ValueError(f"{per_task} adds the adapter itself. Drop lora_rank and peft_config.")
        config.check_sequence(self.sequence, has_replay_dataset=self.replay_dataset is not None)

    def _check_replay_settings(self) -> None:
        config, sequence = self.config, self.sequence
        either = "replay_dataset or buffer_size"
        replay = self.replay_dataset
        if replay is None and sequence.buffer_size:
            replay = "the buffer"
        try:
            config.check_data(data_given(config, replay))
        except ValueError as error:
            raise ValueError(re.sub(f"{REPLAY}(?!=)", either, str(error))) from None
        readers = [method.name for method in self.all_methods if "replay_rows" in needs_of(method)]
        if isinstance(config, RoDConfig):
            readers.append("Replay on Demand")
        if readers and replay is None:
            raise ValueError(f"{readers[0]} needs {either}.")
        if config.replay_ratio == 0 and not readers:
            sequence.check_unused(["buffer_size"], "at replay_ratio=0, since no method uses its rows.")
        if config.replay_ratio == 0 or not (self._weighted_config.replay_kl_weight or config.auto):
            sequence.check_unused(["buffer_top_k"], "without replay_kl_weight.")
        if self.replay_dataset is None:
            sequence.check_unused(["buffer_share"], "without a replay_dataset.")
            if config.replay_source_weights:
                raise ValueError(
                    "replay_source_weights is for the sources of a replay_dataset. For tasks, use buffer_policy."
                )

    @property
    def has_adapter(self) -> bool:
        return bool(self.config.lora_rank or self.options.get("peft_config"))

    def fixed_settings(self) -> dict[str, Json]:
        """Return what must stay the same when a later call adds tasks."""
        names = ("buffer_size", "buffer_top_k", "plain_baseline", "isolated_baseline")
        fixed = {name: getattr(self.sequence, name) for name in names}
        fixed["buffer_policy"] = self.sequence.buffer_policy if self.sequence.buffer_size else None
        fixed["adapter"] = self.config.lora_rank or self.has_adapter
        fixed["methods"] = ", ".join(by_name(self.methods))
        fixed |= self.config.fixed_in_sequence() | self.sequence.fixed_in_sequence()
        return {name: value for name, value in fixed.items() if value}

    def plain(self) -> "SequenceOptions":
        """Return the options of a baseline: the same trainer and adapter, with nothing against forgetting."""
        options = {name: value for name, value in self.options.items() if name != "retention_dataset"}
        config = ReplayConfig(auto=False, lora_rank=self.config.lora_rank)
        return SequenceOptions(self.trainer_class, config, SequenceConfig(), None, (), options)

    def for_task(self, task: TaskStart, buffer: ReplayBuffer | None) -> TaskSetup:
        """Return the setup of a task's trainer, and fill in the task's `has_replay` and `protects_nothing`."""
        replay, source_weights = self._replay(buffer)
        task.has_replay = replay is not None or (bool(self.config.auto) and self._can_self_replay(task))
        task.protects_nothing = not (task.earlier or task.has_replay or self.config.tagged(PROTECTS))
        config = self._task_config(task, replay, source_weights)

        # The trainer makes the other methods that the config asks for, since `auto` may still change their settings.
        weighted = config.with_default_weights(split_self_source(replay)[1] is not None)
        task_methods = [
            method for method in weighted.make_methods(task.has_replay) if overrides(method, "on_task_start")
        ]
        task_methods += self.sequence.make_methods()
        # A method that needs replay rows is left out of a first task that has none.
        user_methods = [method for method in self.methods if task.has_replay or "replay_rows" not in needs_of(method)]

        attributes = {"_config_class": RoDConfig if isinstance(config, RoDConfig) else ReplayConfig}
        trainer_class = type(
            self.trainer_class.__name__,
            (self.trainer_class,),
            {**attributes, "_task": task, "_task_methods": task_methods},
        )
        options = {**self.options, "replay_dataset": replay, "replay_config": config}
        if user_methods:
            options["methods"] = user_methods
        if task.earlier:  # The model has the first task's adapter.
            options["peft_config"] = None
        return TaskSetup(trainer_class, options, by_name([*task_methods, *user_methods]))

    def _task_config(self, task: TaskStart, replay: object, source_weights: NumbersByName) -> ReplayConfig:
        """Return the config, without the settings that need data which this task lacks."""
        config = self.config
        changes = {"replay_source_weights": source_weights, **config.changes_for_task(task)}
        if task.earlier:
            changes["lora_rank"] = None
        if not task.has_replay:
            if config.auto:  # A classifier's first task has nothing to protect.
                config = replace(config, auto=False)
            if isinstance(config, RoDConfig):
                config = ReplayConfig(**{field.name: getattr(config, field.name) for field in fields(ReplayConfig)})
        is_given = data_given(config, replay, ignored=changes)
        missing = [] if config.auto else [data for data in is_given if not is_given[data]]
        return config.without_data(missing, **changes)

    def _can_self_replay(self, task: TaskStart) -> bool:
        return model_kind(task.model) == "causal" or self.config.self_replay_prompts is not None

    def _replay(self, buffer: ReplayBuffer | None) -> tuple[object, NumbersByName]:
        """Return a task's replay sources and their weights: the user's sources, and the buffer's rows by task."""
        if not buffer:
            return self.replay_dataset, self.config.replay_source_weights
        if self.replay_dataset is None:
            return buffer.by_task(), self.config.replay_source_weights
        rest, self_source = split_self_source(self.replay_dataset)
        parts = [] if rest is None else load_parts(rest, "replay_dataset", "source", "replay")
        if any(part.cell for part in parts):
            retention = self.options.get("retention_dataset")
            slices = [] if retention is None else load_slices(retention)
            parts = with_public_names(parts, public_names(self.config, slices))
        sizes = {part.name: size_of(part.rows) for part in parts}
        sources: dict[str, object] = {part.name: part for part in parts}
        if self_source:
            sizes[self_source] = None
            sources[self_source] = SELF
        shares = source_shares(sizes, self.config.replay_source_weights)
        buffer_share = self.sequence.buffer_share
        tasks = {f"task {name}" if name in sizes else name: rows for name, rows in buffer.by_task().items()}
        weights = {name: (1 - buffer_share) * part for name, part in zip(sizes, shares, strict=True)}
        weights |= {name: buffer_share * len(rows) / len(buffer) for name, rows in tasks.items()}
        return {**sources, **tasks}, weights
