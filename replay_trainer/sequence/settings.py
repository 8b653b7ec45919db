"""What a task's trainer is given, so that it goes on from the earlier ones: its settings and its replay rows."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

from replay_trainer.config import (
    ReplayConfig,
    RoDConfig,
    SequenceConfig,
    check_data_is_given,
    names_what_to_protect,
    other_old_rows,
    without_settings_for,
)
from replay_trainer.config.sections import REPLAY
from replay_trainer.config.values import NumbersByName
from replay_trainer.data.loading import load_parts, with_public_names
from replay_trainer.data.mixing import source_shares
from replay_trainer.data.model_kinds import model_kind
from replay_trainer.data.rows import size_of
from replay_trainer.evaluate.slices import load_slices
from replay_trainer.files import Json
from replay_trainer.methods import built_in_methods
from replay_trainer.methods.base import Method, needs_of
from replay_trainer.methods.built_in import BuiltIn, RunSettings, SequenceTask, configured
from replay_trainer.replay.buffer import ReplayBuffer
from replay_trainer.replay.sources import SELF, data_given, public_names, without_self
from replay_trainer.run.options import by_name, plan_for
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
    """What makes one task's trainer. `methods` are all of its methods, the built-in ones first."""

    trainer_class: type[ReplayMixin]
    options: dict[str, object]
    methods: dict[str, Method]


@dataclass(frozen=True)
class SequenceSettings:
    """The user's, for all the tasks. `options` go to each trainer."""

    trainer_class: type[ReplayMixin]
    config: ReplayConfig
    sequence: SequenceConfig
    replay_dataset: object
    methods: Sequence[Method]
    options: Mapping[str, object]

    @cached_property
    def plan(self) -> RunSettings:
        """That of the tasks after the first."""
        plan = plan_for(self.config, self.replay_dataset)
        return replace(plan, has_replay=plan.has_replay or bool(self.sequence.buffer_size), sequence=self.sequence)

    @cached_property
    def built_in(self) -> list[BuiltIn]:
        return configured(built_in_methods(), self.plan)

    def check(self) -> None:
        """What the second task's trainer would refuse fails now, before the first is trained."""
        config, sequence = self.config, self.sequence
        for name in _SET_BY_SEQUENCE.keys() & self.options.keys():
            raise ValueError(f"A sequence takes no {name}. {_SET_BY_SEQUENCE[name]}")
        if isinstance(self.replay_dataset, ReplayBuffer):
            raise ValueError("A sequence keeps its own buffer. Set buffer_size, or replay yours with by_task().")
        has_general, old_rows = self.replay_dataset is not None, "replay_dataset or buffer_size"
        has_rows = has_general or bool(sequence.buffer_size)
        try:
            check_data_is_given(
                config, data_given(self.replay_dataset if has_general else has_rows or None, other_old_rows(config))
            )
        except ValueError as error:
            raise ValueError(re.sub(f"{REPLAY}(?!=)", old_rows, str(error))) from None
        users = [method.name for method in (*self.built_in, *self.methods) if "replay_rows" in needs_of(method)]
        users += ["Replay on Demand"] * isinstance(config, RoDConfig)
        is_distilled = bool(self.plan.config.replay_kl_weight or config.auto) and config.replay_ratio != 0
        refusals = {
            f"{users and users[0]} needs {old_rows}.": users and not has_rows,
            "A selection_trace belongs to one run, not to a sequence.": getattr(config, "selection_trace", None),
            "buffer_size has no effect at replay_ratio=0, since no method uses its rows.": (
                sequence.buffer_size and config.replay_ratio == 0 and not users
            ),
            "buffer_top_k has no effect without replay_kl_weight.": sequence.buffer_top_k and not is_distilled,
            "holdout_rows has no effect in a sequence, where each task has its own test rows.": config.holdout_rows,
            f"auto has no effect with {self.plan.own_adapters}, where earlier tasks never change.": (
                config.auto and self.plan.own_adapters
            ),
            "buffer_share has no effect without a replay_dataset.": (
                sequence.buffer_share != SequenceConfig.buffer_share and not has_general
            ),
            "replay_source_weights is for the sources of a replay_dataset. For tasks, use buffer_policy.": (
                config.replay_source_weights and not has_general
            ),
            f"{self.plan.own_adapters} adds the adapter itself. Drop lora_rank and peft_config.": (
                self.plan.own_adapters and self.has_adapter
            ),
        }
        for message in (message for message, applies in refusals.items() if applies):
            raise ValueError(message)
        for method in self.built_in:
            method.check_sequence(has_general)

    @property
    def has_adapter(self) -> bool:
        return bool(self.config.lora_rank or self.options.get("peft_config"))

    def carried(self) -> dict[str, Json]:
        """What cannot change from one task to the next."""
        names = ("buffer_size", "buffer_top_k", "plain_baseline", "isolated_baseline")
        found = {name: getattr(self.sequence, name) for name in names} | {
            "buffer_policy": self.sequence.buffer_size and self.sequence.buffer_policy,
            "adapter": self.config.lora_rank or self.has_adapter,
            "methods": ", ".join(by_name(self.methods)),
        }
        for method in self.built_in:
            found |= method.carried()
        return {name: value for name, value in found.items() if value}

    def plain(self) -> "SequenceSettings":
        """The same trainer and adapter, with nothing against forgetting."""
        options = {name: value for name, value in self.options.items() if name != "retention_dataset"}
        config = ReplayConfig(lora_rank=self.config.lora_rank)
        return SequenceSettings(self.trainer_class, config, SequenceConfig(), None, (), options)

    def for_task(self, task: SequenceTask, buffer: ReplayBuffer | None) -> TaskSetup:
        """A method that needs replay rows sits out a first task that has none."""
        config, options, (data, weights) = self.config, dict(self.options), self._replay(buffer)
        task.has_replay = data is not None or (config.auto and self._writes_rows(task))
        task.protects_nothing = not (task.earlier or task.has_replay or names_what_to_protect(config))
        changes: dict[str, object] = {"replay_source_weights": weights}
        for method in self.built_in:
            changes |= method.for_task(task)
        if task.earlier:
            changes["lora_rank"] = options["peft_config"] = None
        if config.auto and not task.has_replay:  # A classifier's first task has nothing to protect.
            config = replace(config, auto=False)
        if not task.has_replay and isinstance(config, RoDConfig):
            config = ReplayConfig(**{field.name: getattr(config, field.name) for field in fields(ReplayConfig)})
        given = data_given(data, other_old_rows(config, changes))
        config = without_settings_for(config, *(name for name in given if not (given[name] or config.auto)), **changes)
        plan = replace(plan_for(config, data), has_replay=task.has_replay, sequence=self.sequence, task=task)
        planned = configured(built_in_methods(), plan)
        users = [method for method in self.methods if task.has_replay or "replay_rows" not in needs_of(method)]
        cls = type(
            self.trainer_class.__name__,
            (self.trainer_class,),
            {
                "_config_class": RoDConfig if isinstance(config, RoDConfig) else ReplayConfig,
                "_planned_methods": planned,
                "_task_plan": plan,
            },
        )
        options |= {"replay_dataset": data, "replay_config": config} | ({"methods": users} if users else {})
        return TaskSetup(cls, options, by_name([*planned, *users]))

    def _writes_rows(self, task: SequenceTask) -> bool:
        return model_kind(task.model) == "causal" or self.config.self_replay_prompts is not None

    def _replay(self, buffer: ReplayBuffer | None) -> tuple[object, NumbersByName]:
        """The user's sources and the buffer's tasks, and their weights."""
        if not buffer or self.replay_dataset is None:
            return buffer.by_task() if buffer else self.replay_dataset, self.config.replay_source_weights
        rest, own = without_self(self.replay_dataset)
        parts = [] if rest is None else load_parts(rest, "replay_dataset", "source", "replay")
        if any(part.cell for part in parts):
            retention = self.options.get("retention_dataset")
            slices = [] if retention is None else load_slices(retention)
            parts = with_public_names(parts, public_names(self.config, slices))
        sizes = {part.name: size_of(part.rows) for part in parts}
        sizes |= {own: None} if own else {}
        shares, share = source_shares(sizes, self.config.replay_source_weights), self.sequence.buffer_share
        tasks = {f"task {name}" if name in sizes else name: rows for name, rows in buffer.by_task().items()}
        weights = {name: (1 - share) * part for name, part in zip(sizes, shares, strict=True)}
        weights |= {name: share * len(rows) / len(buffer) for name, rows in tasks.items()}
        return {part.name: part for part in parts} | ({own: SELF} if own else {}) | tasks, weights
