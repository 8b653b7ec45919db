"""The package's own methods and policies, which a config asks for by its fields."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from replay_trainer.config import ReplayConfig, SequenceConfig, own_adapters
from replay_trainer.files import Json
from replay_trainer.methods.base import Method, TaskStart
from replay_trainer.methods.context import RunContext
from replay_trainer.report.findings import Training
from replay_trainer.training.policy import BatchPolicy


@dataclass(kw_only=True)
class SequenceTask(TaskStart):
    """`known_classes` is how many a classifier had before it grew for this task."""

    has_replay: bool = False
    protects_nothing: bool = False  # It is the first, and nothing was named to protect from the start.
    known_classes: int | None = None
    will_grow: bool = False


@dataclass(frozen=True)
class RunSettings:
    """What is known before any model loads."""

    config: ReplayConfig
    has_replay: bool
    sequence: SequenceConfig = field(default_factory=SequenceConfig)
    task: SequenceTask | None = None

    @property
    def own_adapters(self) -> str | None:
        return own_adapters(self.sequence)


class BuiltIn(Method, ABC):
    """A method with the further hooks that a config's settings need. Its `summary` joins those settings.

    Attributes:
        title: Its name.
        order: Among the built-in methods, which run before the user's.
        chooses_rows: Whether it needs the run, and not the trainer's loader, to choose the rows.
        may_join: Whether a run may gain or lose it on a resume, as far as its `identity` allows.
    """

    title: ClassVar[str]
    order: ClassVar[int]
    chooses_rows: bool = False
    may_join: ClassVar[bool] = False

    def __init__(self, plan: RunSettings) -> None:
        self.plan, self.config = plan, plan.config

    @property
    def name(self) -> str:
        return self.title

    @classmethod
    @abstractmethod
    def is_wanted(cls, plan: RunSettings) -> bool: ...

    def check_sequence(self, has_general_rows: bool) -> None:
        """Refuse, before the first task, settings that a later one could not use."""

    def carried(self) -> dict[str, Json]:
        """What cannot change from one task to the next."""
        return {}

    def for_task(self, task: SequenceTask) -> dict[str, object]:
        """Changes to the config for one task of a sequence."""
        return {}

    def read(self) -> None:
        """Before any model loads: read its own data, and refuse what it can."""

    @property
    def fixed_rows_for(self) -> str | None:
        """What, if anything, needs to know all the replay rows before training."""
        return None

    def take_rows(self, context: RunContext) -> None:
        """As the trainer is made, before any replay row is tokenized or written."""

    def prepare(self, context: RunContext) -> None:
        """Once the trainer has its rows and their policy."""
        self.context = context

    def resume(self, state: Mapping[str, object] | None) -> None:
        """Just before `on_start`, with its `state_dict` in the checkpoint, or None."""

    def identity(self) -> dict[str, Json]:
        """What a resumed run must share with its checkpoint, unless it starts the epoch afresh."""
        return {}

    def save(self, checkpoint: Path) -> None:
        """Files of its own."""

    def logs(self) -> dict[str, float]:
        """For each of the trainer's logs of the loss."""
        return {}

    def counts(self) -> dict[str, float]:
        """For those logs and the card."""
        return {}

    def describe(self, training: Training, notices: list[str]) -> None:
        """Add whatever else the report should hold."""


def configured(kinds: Sequence[type[BuiltIn]], plan: RunSettings) -> list[BuiltIn]:
    return [kind(plan) for kind in kinds if kind.is_wanted(plan)]


class PolicyFactory(ABC):
    """A policy other than fixed replay. It is made before any model loads, to refuse what it can.

    `template_time` is the date that rows must have, and `shared_folder` one that it has in common with other runs.
    """

    template_time: str | None = None
    shared_folder: Path | None = None

    def check(self, method: Method) -> None:  # noqa: B027
        """Refuse one that it cannot serve."""

    @abstractmethod
    def make(self, context: RunContext, config: ReplayConfig) -> BatchPolicy: ...
