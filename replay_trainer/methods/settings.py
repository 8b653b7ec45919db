"""The base classes of a built-in method's settings.

A config inherits one such class from each method's folder, so an override calls `super()` and adds to its result.
Nothing here or in a method's `config.py` imports torch, so that flags and YAML files are checked at once.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from replay_trainer.config.replay import ReplaySettings
from replay_trainer.config.sequence import SequenceSettings

if TYPE_CHECKING:
    from replay_trainer.methods.base import Method
    from replay_trainer.methods.context import TaskStart


@dataclass(kw_only=True)
class MethodSettings(ReplaySettings):
    """Subclass this in `methods/NAME/config.py` to add fields to `ReplayConfig`.

    Attributes:
        order: Methods with a lower number run their hooks first, but `after_update` last. The others have 10 to 40.
    """

    order: ClassVar[int] = 100

    def make_methods(self, has_replay: bool) -> list["Method"]:
        """Return new objects for the methods that these settings turn on. No model has been loaded yet."""
        return []

    def check_sequence(self, sequence: SequenceSettings, has_replay_dataset: bool) -> None:
        """Raise, before a sequence's first task, if a later task could not use these settings."""

    def changes_for_task(self, task: "TaskStart") -> dict[str, Any]:
        """Return the fields that have other values in this task of a sequence."""
        return {}

    def fixed_in_sequence(self) -> dict[str, Any]:
        """Return what must stay the same when a later call adds tasks to a sequence."""
        return {}


@dataclass(kw_only=True)
class SequenceMethodSettings(SequenceSettings):
    """Like `MethodSettings`, but for fields of `SequenceConfig`."""

    order: ClassVar[int] = 100

    def make_methods(self) -> list["Method"]:
        return []

    def fixed_in_sequence(self) -> dict[str, Any]:
        return {}
