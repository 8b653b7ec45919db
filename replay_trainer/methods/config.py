"""The three public configs. Each has, as flat fields, the settings of every method in this folder."""

from dataclasses import dataclass, make_dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from replay_trainer.methods.settings import MethodSettings, SequenceMethodSettings
from replay_trainer.replay.rod.config import RoDSettings


def _join_settings(base: type[MethodSettings | SequenceMethodSettings]) -> type:
    """Return a dataclass that inherits each subclass of `base` that some `methods/NAME/config.py` defines."""
    for path in sorted(Path(__file__).parent.glob("*/config.py")):
        import_module(f"{__package__}.{path.parent.name}.config")
    # Each calls `super()` first, so the last base comes first in `make_methods`.
    bases = sorted(base.__subclasses__(), key=lambda settings: -settings.order)
    return make_dataclass(f"All{base.__name__}", [], bases=tuple(bases), kw_only=True)


if TYPE_CHECKING:  # This lets editors complete the fields. A method works without being listed here.
    from replay_trainer.methods.columns.config import ColumnSettings
    from replay_trainer.methods.distillation.config import DistillationSettings
    from replay_trainer.methods.ewc.config import EWCSettings
    from replay_trainer.methods.gem.config import GEMSettings
    from replay_trainer.methods.hat.config import HATSettings
    from replay_trainer.methods.steering.config import SteeringSettings

    class _AllMethodSettings(GEMSettings, EWCSettings, SteeringSettings, DistillationSettings): ...

    class _AllSequenceMethodSettings(HATSettings, ColumnSettings): ...
else:
    _AllMethodSettings = _join_settings(MethodSettings)
    _AllSequenceMethodSettings = _join_settings(SequenceMethodSettings)


@dataclass(kw_only=True)
class ReplayConfig(_AllMethodSettings):
    """How much to replay, and how much forgetting to accept. Each field's `help` metadata describes it."""


@dataclass(kw_only=True)
class RoDConfig(RoDSettings, ReplayConfig):
    """Replay on Demand's settings, beside `ReplayConfig`'s. Here `replay_ratio` is for the ablations only."""


@dataclass(kw_only=True)
class SequenceConfig(_AllSequenceMethodSettings):
    """What a sequence of tasks carries forward, beside what `ReplayConfig` asks for, and what it is compared with."""
