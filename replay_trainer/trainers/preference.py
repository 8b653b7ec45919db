"""TRL's preference and reinforcement trainers, with replay beside their own batches."""

from trl import DPOTrainer, GRPOTrainer, KTOTrainer

from replay_trainer.trainers.mixin import ReplayMixin, with_parent_signature


@with_parent_signature
class ReplayDPOTrainer(ReplayMixin, DPOTrainer):
    """A `trl.DPOTrainer` that adds replay rows to each step, and reports what the model forgot.

    It takes all of `DPOTrainer`'s arguments and those of `ReplayMixin`. With none of the latter it trains bit for bit
    as its parent does. Replay rows get the language model's loss and any KL, and the pairs keep the parent's loss.
    """


@with_parent_signature
class ReplayKTOTrainer(ReplayMixin, KTOTrainer):
    """A `trl.KTOTrainer` that adds replay rows to each step, as `ReplayDPOTrainer` does."""


@with_parent_signature
class ReplayGRPOTrainer(ReplayMixin, GRPOTrainer):
    """A `trl.GRPOTrainer` that adds replay rows to each step, as `ReplayDPOTrainer` does. A completion is one row."""
