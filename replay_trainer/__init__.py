"""Drop-in Hugging Face trainers that limit forgetting and measure what was lost.

The names here and in `replay_trainer.evaluate` are public. Every other module is private.
"""

from typing import TYPE_CHECKING

from replay_trainer.lazy import lazy_names

if TYPE_CHECKING:
    from replay_trainer.config import ReplayConfig, RoDConfig
    from replay_trainer.data.examples import example_path
    from replay_trainer.data.loading import load_rows
    from replay_trainer.methods.interpolation import interpolate
    from replay_trainer.trainers.mixin import ReplayMixin
    from replay_trainer.trainers.rod import RoDTrainer
    from replay_trainer.trainers.sft import ReplaySFTTrainer, RoDSFTTrainer
    from replay_trainer.trainers.standard import ReplayTrainer

__all__ = [
    "ReplayConfig",
    "ReplayMixin",
    "ReplaySFTTrainer",
    "ReplayTrainer",
    "RoDConfig",
    "RoDSFTTrainer",
    "RoDTrainer",
    "example_path",
    "interpolate",
    "load_rows",
]

__getattr__, __dir__ = lazy_names(
    __name__,
    ReplayConfig="config",
    ReplayMixin="trainers.mixin",
    ReplaySFTTrainer="trainers.sft",
    ReplayTrainer="trainers.standard",
    RoDConfig="config",
    RoDSFTTrainer="trainers.sft",
    RoDTrainer="trainers.rod",
    example_path="data.examples",
    interpolate="methods.interpolation",
    load_rows="data.loading",
)
