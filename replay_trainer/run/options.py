"""What a trainer was given, and the methods that follow from it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from replay_trainer.config import ReplayConfig, with_default_weights
from replay_trainer.evaluate.slices import Slice
from replay_trainer.files import Json
from replay_trainer.methods.base import Method
from replay_trainer.methods.built_in import BuiltIn, PolicyFactory, RunSettings
from replay_trainer.replay.sources import without_self
from replay_trainer.report.findings import AutoChoices
from replay_trainer.training.backend import TrainerBackend


@dataclass(frozen=True)
class Options:
    """What a trainer was given. `kinds` are the built-in methods, and `planned` those that a sequence has made.

    `task` is a sequence's plan. A `chooser` has still to complete the options, and `chosen` is what one did.
    """

    config: ReplayConfig
    replay_dataset: object = None
    retention_dataset: list[Slice] | None = None
    methods: Sequence[Method] = ()
    kinds: Sequence[type[BuiltIn]] = ()
    choice: PolicyFactory | None = None
    planned: Sequence[BuiltIn] | None = None
    base_model: object = None
    task: RunSettings | None = None
    chooser: "SettingsChooser | None" = None
    chosen: AutoChoices | None = None


class SettingsChooser(ABC):
    @abstractmethod
    def choose(self, options: Options, backend: TrainerBackend) -> Options:
        """Once the trainer is made. All ranks call it together, and get the same."""

    @abstractmethod
    def to_keep(self, config: ReplayConfig, earlier: Mapping[str, Json]) -> dict[str, Json]:
        """Of the values that a checkpoint's run had otherwise, the settings that it chooses itself."""


def plan_for(config: ReplayConfig, replay_dataset: object) -> RunSettings:
    return RunSettings(
        with_default_weights(config, without_self(replay_dataset)[1] is not None), replay_dataset is not None
    )


def built_in_for(options: Options, plan: RunSettings) -> list[BuiltIn]:
    """Those that a sequence has made have seen the task begin, so they stay, under the settings as completed."""
    if options.planned is not None and options.chosen is None:
        return list(options.planned)
    plan = replace(plan, sequence=options.task.sequence, task=options.task.task) if options.task else plan
    made = {type(method): method for method in options.planned or ()}
    for method in made.values():
        method.plan, method.config = plan, plan.config
    return [made.get(kind) or kind(plan) for kind in options.kinds if kind.is_wanted(plan)]


def by_name(methods: Sequence[Method]) -> dict[str, Method]:
    """A second of one name is `NAME 2`."""
    names = [method.name for method in methods]
    counts = [names[: place + 1].count(name) for place, name in enumerate(names)]
    return {f"{one.name} {count}" if count > 1 else one.name: one for one, count in zip(methods, counts, strict=True)}
