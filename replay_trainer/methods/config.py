"""The three public configs. Each has, as flat fields, the settings of every method in this folder."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, make_dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Self

from replay_trainer.config.settings import SAYS_HOW
from replay_trainer.methods.settings import MethodSettings, SequenceMethodSettings
from replay_trainer.replay.rod.config import RoDSettings

_CHAINED = ("__post_init__", "make_methods", "check_sequence", "changes_for_task", "fixed_in_sequence")


def _join_settings(base: type[MethodSettings | SequenceMethodSettings]) -> type:
    """Return a dataclass that inherits each subclass of `base` that some `methods/NAME/config.py` defines."""
    for path in sorted(Path(__file__).parent.glob("*/config.py")):
        import_module(f"{__package__}.{path.parent.name}.config")
    # Each `make_methods` adds to `super()`'s list, so this puts the methods with the lowest `order` first in it.
    bases = sorted(base.__subclasses__(), key=lambda settings: -settings.order)
    _check_can_be_joined(base, bases)
    return make_dataclass(f"All{base.__name__}", [], bases=tuple(bases), kw_only=True)


def _check_can_be_joined(base: type, subclasses: Sequence[type]) -> None:
    """Raise for the mistakes in a method's settings that would silently break another method's."""
    owners = dict.fromkeys(vars(base)["__dataclass_fields__"], base.__name__)
    for settings in subclasses:
        if "__dataclass_fields__" not in vars(settings):
            raise TypeError(f"{settings.__name__} needs the decorator @dataclass(kw_only=True).")
        for name in inspect.get_annotations(settings):
            if owners.setdefault(name, settings.__name__) != settings.__name__:
                raise TypeError(f"{settings.__name__} and {owners[name]} both declare {name}. Rename one.")
        for name, function in vars(settings).items():
            is_override = inspect.isfunction(function) and name in _CHAINED
            if is_override and "super" not in function.__code__.co_names:
                raise TypeError(f"{settings.__name__}.{name} must call super().{name}, and add to its result.")


if TYPE_CHECKING:  # This lets editors complete the fields. A method works without being listed here.
    from replay_trainer.methods.columns.config import ColumnSettings
    from replay_trainer.methods.distillation.config import DistillationSettings
    from replay_trainer.methods.ewc.config import EWCSettings
    from replay_trainer.methods.gem.config import GEMSettings
    from replay_trainer.methods.hat.config import HATSettings
    from replay_trainer.methods.steering.config import SteeringSettings
    from replay_trainer.methods.step_size.config import StepSizeSettings

    class _AllMethodSettings(StepSizeSettings, GEMSettings, EWCSettings, SteeringSettings, DistillationSettings): ...

    class _AllSequenceMethodSettings(HATSettings, ColumnSettings): ...
else:
    _AllMethodSettings = _join_settings(MethodSettings)
    _AllSequenceMethodSettings = _join_settings(SequenceMethodSettings)


@dataclass(kw_only=True)
class ReplayConfig(_AllMethodSettings):
    """What protects the model, such as `replay_ratio` or `ewc_lambda`, and the budget for forgetting, `max_drop`.

    docs/settings.md lists the fields. Each one's `help` metadata describes it too.
    """

    def with_auto_decided(self, has_other_protection: bool) -> Self:
        """Return the config with `auto` True or False. Left open, it is True unless the user has said how to protect.

        Args:
            has_other_protection: Whether they have said so outside the config, such as by passing `methods`.
        """
        if self.auto is not None:
            return self
        says_how = has_other_protection or isinstance(self, RoDSettings) or self.tagged(SAYS_HOW)
        return replace(self, auto=not (says_how or self.make_methods(has_replay=True)))


@dataclass(kw_only=True)
class RoDConfig(RoDSettings, ReplayConfig):
    """Replay on Demand's settings, beside `ReplayConfig`'s. RoD chooses replay's share of the rows itself."""


@dataclass(kw_only=True)
class SequenceConfig(_AllSequenceMethodSettings):
    """The settings of a sequence of tasks: its replay buffer, an adapter for each task, and its baselines."""
