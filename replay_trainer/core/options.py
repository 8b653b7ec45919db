"""What a trainer was given, and the methods that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass

from replay_trainer.config import ReplayConfig, with_default_weights
from replay_trainer.core.built_in import BuiltIn, Plan, PolicyChoice
from replay_trainer.core.method import Method
from replay_trainer.core.replay_rows import without_self


@dataclass(frozen=True)
class Options:
    """What a trainer was given. `kinds` are the built-in methods, and `planned` those that a sequence has made."""

    config: ReplayConfig
    replay_dataset: object = None
    retention_dataset: object = None
    methods: Sequence[Method] = ()
    kinds: Sequence[type[BuiltIn]] = ()
    choice: PolicyChoice | None = None
    planned: Sequence[BuiltIn] | None = None
    base_model: object = None


def plan_for(config: ReplayConfig, replay_dataset: object) -> Plan:
    return Plan(with_default_weights(config, without_self(replay_dataset)[1] is not None), replay_dataset is not None)


def by_name(methods: Sequence[Method]) -> dict[str, Method]:
    """A second of one name is `NAME 2`."""
    names = [method.name for method in methods]
    counts = [names[: place + 1].count(name) for place, name in enumerate(names)]
    return {f"{one.name} {count}" if count > 1 else one.name: one for one, count in zip(methods, counts, strict=True)}
