"""Drop-in Hugging Face trainers that limit forgetting and measure what was lost.

The names here, and in the `__all__` of `evaluate`, `testing` and `axolotl`, are public. Every other module is private.
"""

from typing import TYPE_CHECKING

from replay_trainer.lazy import lazy_names

if TYPE_CHECKING:
    from replay_trainer.data.batching import Batch
    from replay_trainer.data.examples import example_path
    from replay_trainer.data.loading import load_rows
    from replay_trainer.distributed.shards import Shard
    from replay_trainer.methods.base import Method
    from replay_trainer.methods.config import ReplayConfig, RoDConfig, SequenceConfig
    from replay_trainer.methods.context import Context, TaskStart
    from replay_trainer.repairing import repair
    from replay_trainer.repairing.interpolation import interpolate
    from replay_trainer.replay.buffer import ReplayBuffer
    from replay_trainer.sequence.gated import GatedAdapter
    from replay_trainer.sequence.models import Columns
    from replay_trainer.sequence.tasks import Task
    from replay_trainer.sequence.training import train_sequence
    from replay_trainer.trainers.mixin import ReplayMixin
    from replay_trainer.trainers.preference import ReplayDPOTrainer, ReplayGRPOTrainer, ReplayKTOTrainer
    from replay_trainer.trainers.rod import RoDTrainer
    from replay_trainer.trainers.sft import ReplaySFTTrainer, RoDSFTTrainer
    from replay_trainer.trainers.standard import ReplaySeq2SeqTrainer, ReplayTrainer

__all__ = [
    "Batch",
    "Columns",
    "Context",
    "GatedAdapter",
    "Method",
    "ReplayBuffer",
    "ReplayConfig",
    "ReplayDPOTrainer",
    "ReplayGRPOTrainer",
    "ReplayKTOTrainer",
    "ReplayMixin",
    "ReplaySFTTrainer",
    "ReplaySeq2SeqTrainer",
    "ReplayTrainer",
    "RoDConfig",
    "RoDSFTTrainer",
    "RoDTrainer",
    "SequenceConfig",
    "Shard",
    "Task",
    "TaskStart",
    "example_path",
    "interpolate",
    "load_rows",
    "repair",
    "train_sequence",
]

__getattr__, __dir__ = lazy_names(
    __name__,
    Batch="data.batching",
    Columns="sequence.models",
    Context="methods.context",
    GatedAdapter="sequence.gated",
    Method="methods.base",
    ReplayBuffer="replay.buffer",
    ReplayConfig="methods.config",
    ReplayDPOTrainer="trainers.preference",
    ReplayGRPOTrainer="trainers.preference",
    ReplayKTOTrainer="trainers.preference",
    ReplayMixin="trainers.mixin",
    ReplaySFTTrainer="trainers.sft",
    ReplaySeq2SeqTrainer="trainers.standard",
    ReplayTrainer="trainers.standard",
    RoDConfig="methods.config",
    RoDSFTTrainer="trainers.sft",
    RoDTrainer="trainers.rod",
    SequenceConfig="methods.config",
    Shard="distributed.shards",
    Task="sequence.tasks",
    TaskStart="methods.context",
    example_path="data.examples",
    interpolate="repairing.interpolation",
    load_rows="data.loading",
    repair="repairing",
    train_sequence="sequence.training",
)
