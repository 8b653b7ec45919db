"""Adds the penalty's gradient in each optimizer step, and records importance for later tasks."""

import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict, cast

from replay_trainer.distributed.copies import whole_weights
from replay_trainer.distributed.sharded_tensors import ShardedTensorDict
from replay_trainer.distributed.shards import Shard
from replay_trainer.files import Json, PathLike
from replay_trainer.methods.base import Method
from replay_trainer.methods.context import Context
from replay_trainer.methods.ewc.estimation import RECORDED_FILE, ImportanceSource
from replay_trainer.methods.ewc.importance import Importance, weight_samples
from replay_trainer.methods.ewc.penalty import ShardedPenalty, read_parts
from replay_trainer.models.checksums import is_random_factor
from replay_trainer.models.lora import has_fresh_adapter
from replay_trainer.report.findings import Training
from replay_trainer.training.checkpoints import resume_error

STATE_FILE = "penalty_state.safetensors"
_NO_PENALTY_NOTICE = (
    "No penalty acts in this run, since it has no earlier task's importance. It only records importance, in "
    f"{RECORDED_FILE}, for a later task's ewc_importance_file."
)
# `ewc_pull` sets λ after this share of the steps, once the weights have moved enough to measure the penalty.
_CALIBRATION_SHARE = 0.1


class PenaltyState(TypedDict):
    """`identity` is what a resumed run must share with the checkpoint, whose importance and anchor it takes."""

    identity: dict[str, Json]
    strength: float


class EWC(Method):
    """The penalty (λ/2)·Σ importance·(weight − anchor)². Each rank holds only its shard of the last two.

    Args:
        source: Where the importance comes from.
        strength: λ.
        pull: Instead of `strength`: choose λ so that the penalty's gradient is this share of the task's.
        gamma: For online EWC: after training, record this times the earlier importance plus the new rows' own.
        si_damping: SI's ξ.
    """

    name = "EWC penalty"

    def __init__(
        self,
        source: ImportanceSource,
        strength: float = 0.0,
        pull: float | None = None,
        gamma: float | None = None,
        si_damping: float = 1e-3,
    ) -> None:
        self.source = source
        self.kind = source.kind
        self.given_strength = strength
        self.strength = float(strength)
        self.pull = pull
        self.gamma = gamma
        self.si_damping = si_damping
        self.needs = () if gamma is None else ("new_rows",)
        self._records_importance = self.kind == "si" or gamma is not None
        self._penalty: ShardedPenalty | None = None
        self._recorded: Importance | None = None
        # Whole tensors that wait for `setup`, when the shards are known. The keys are prefixes for `load_parts`.
        self._unsharded: dict[str, ShardedTensorDict] = {}

    @property
    def penalty(self) -> ShardedPenalty:
        assert self._penalty is not None
        return self._penalty

    def on_init(self, context: Context) -> None:
        self.context = context
        if context.backend.base.differs_where_frozen:
            raise ValueError(
                "A penalty holds the weights that train, but base_model differs in some that are frozen. Train those "
                "too, or use distillation."
            )
        self.source.prepare(context, estimates_new_rows=self.gamma is not None and self.kind != "si")
        self.has_importance = self.source.has_importance or self.kind == "uniform"
        self._notice = None if self.has_importance else _NO_PENALTY_NOTICE
        if self.source.file:  # A file that does not fit the model should fail now.
            self._check_file_is_not_overwritten(Path(self.source.file).expanduser())
            self._load_or_estimate_importance()
        if not self.has_importance and self.kind == "si" and context.ranks.index == 0:
            warnings.warn(_NO_PENALTY_NOTICE, stacklevel=2)

    def _check_file_is_not_overwritten(self, file: Path) -> None:
        if self._records_importance and file.resolve() == (self.context.backend.output_dir / RECORDED_FILE).resolve():
            raise ValueError(
                f"ewc_importance_file is {file}, where this run would record its own importance in its place. Use "
                "another output_dir, or a copy of the file."
            )

    def _load_or_estimate_importance(self) -> None:
        if self.source.has_importance and "importance/" not in self._unsharded:
            self._unsharded["importance/"] = self.source.for_base_model()

    def on_start(self, context: Context) -> None:
        """Find the anchor and the importance. A second `train()` keeps the first one's, as it does its teacher."""
        resumed = cast(PenaltyState | None, context.resumed_state(self))
        if resumed and context.checkpoint:
            self._check_same_settings(resumed, context.checkpoint)
        else:  # Also for a stock trainer's checkpoint, which has no anchor.
            context.check_is_starting_model("anchor")
        self._recorded = None
        if context.backend.trainer.model_init is not None:
            self._penalty = None
            self._unsharded = {}
            self.strength = float(self.given_strength)
        if self._penalty is None:
            self._weight_samples = weight_samples(context.base_model)
            self.source.on_start()
        if resumed and context.checkpoint:
            self.strength = resumed["strength"]
            self._unsharded = {"": read_parts(context.checkpoint / STATE_FILE, context.ranks)}
        elif self._penalty is None:
            self._load_or_estimate_importance()
            if context.checkpoint or context.base_model is not context.model:  # Else `setup` copies the weights.
                self._unsharded["anchor/"] = self._starting_weights()

    def _check_same_settings(self, resumed: PenaltyState, checkpoint: Path) -> None:
        before, now = resumed["identity"], self.state_dict()["identity"]
        if changed := [name for name in now | before if before.get(name) != now.get(name)]:
            raise resume_error(checkpoint, changed)

    def _starting_weights(self) -> ShardedTensorDict:
        """Return the base model's trainable weights, rounded as the engine will round them."""
        model = self.context.base_model
        dtype = self.context.backend.engine.dtype
        is_fresh = has_fresh_adapter(model)
        anchor = ShardedTensorDict(self.context.ranks)
        for name, _, weight in whole_weights(model, trained_only=True):
            if not (is_fresh and is_random_factor(name)):  # A checkpoint may have another random LoRA A.
                anchor[name] = weight.to(dtype or weight.dtype)
        return anchor

    def setup(self, context: Context) -> None:
        if self.pull and self.has_importance and context.state.max_steps < 3:
            raise ValueError(
                "ewc_pull sets λ from the first two steps or more, so the run needs three. Use ewc_lambda."
            )
        shards = context.optimizer_shards(self.name)
        if self._penalty is None:
            self._penalty = ShardedPenalty(shards, is_uniform=self.kind == "uniform", records_path=self.kind == "si")
        self.penalty.shards = shards
        self.penalty.strength = 0.0  # `on_step_begin` sets it, and checks it against the learning rate.
        for prefix in list(self._unsharded):
            self.penalty.load_parts(self._unsharded.pop(prefix), prefix)

    def _should_calibrate(self, step: int) -> bool:
        is_due = step >= max(2, math.ceil(_CALIBRATION_SHARE * self.context.state.max_steps))
        return bool(self.pull) and not self.strength and is_due

    def _will_be_logged(self, step: int) -> bool:
        context = self.context
        intervals = {"steps": context.state.logging_steps, "epoch": context.steps_per_epoch}
        interval = intervals.get(context.args.logging_strategy)
        return step >= context.state.max_steps or bool(interval and step % interval == 0)

    def on_step_begin(self) -> None:
        if not self.has_importance:
            return
        if self.penalty.strength != self.strength:
            self._apply_strength()
        step = self.context.state.global_step + 1
        self.penalty.is_measuring = self._will_be_logged(step) or self._should_calibrate(step)

    def _apply_strength(self) -> None:
        """Give the penalty its λ. If that overshoots the anchor under SGD, it is capped only if `pull` chose it."""
        penalty = self.penalty
        penalty.strength = self.strength
        relative_step = penalty.largest_sgd_step()
        penalty.prevents_overshoot = relative_step >= 2 and bool(self.pull)
        self._notice = None
        if relative_step <= 1:
            return
        advice = "From 2 it diverges. Lower the penalty or the learning rate, or use AdamW"
        if penalty.prevents_overshoot:
            advice = "Their pull is limited to 1"
        self._notice = (
            f"Under SGD, a step of the penalty at λ = {self.strength:.3g} takes some weights {relative_step:.3g} times "
            f"as far as back to their start. {advice}."
        )
        if self.context.ranks.index == 0:
            warnings.warn(self._notice, stacklevel=2)

    def before_update(self, shards: Sequence[Shard]) -> None:
        for shard in shards:
            self.penalty.before_update(shard)

    def after_update(self, shards: Sequence[Shard]) -> None:
        if self.penalty.paths:
            for shard in shards:
                self.penalty.paths[shard.name].after_step(shard.weights)

    def on_step_end(self) -> None:
        value, penalty_norm, task_norm = self.penalty.measures()  # The first two are at λ = 1.
        if not 0 < task_norm < math.inf:
            return
        self.context.metrics["ewc/penalty"] = self.strength * value
        self.context.metrics["ewc/pull"] = self.strength * penalty_norm / task_norm
        self.context.metrics["ewc/lambda"] = self.strength
        if self.pull and self._should_calibrate(self.context.state.global_step) and 0 < penalty_norm < math.inf:
            self.strength = self.pull * task_norm / penalty_norm

    def on_train_end(self) -> None:
        """For SI and online EWC, add this task's importance to the earlier tasks', and save the sum."""
        context = self.context
        if not self._records_importance or self._penalty is None:
            return
        if self.kind == "si":
            importance = ShardedTensorDict(context.ranks, self.penalty.path_importance(self.si_damping))
        else:
            importance = self.source.for_new_rows()
        for name, earlier in self.penalty.whole("importance"):
            importance[name] = importance[name].add_(earlier, alpha=1 if self.gamma is None else self.gamma)
        self._recorded = Importance(self.kind, importance, weight_samples(context.model))
        self.save_importance(context.backend.output_dir / RECORDED_FILE)

    def save_importance(self, path: PathLike) -> None:
        """Write the importance that training recorded, or else the one that the penalty uses."""
        if self._recorded:
            importance = self._recorded
        elif not self.source.has_importance:
            cause = "is 1 for every weight" if self.has_importance else "is recorded by train(), which has not finished"
            raise ValueError(f"There is no importance to save: it {cause}.")
        elif self._penalty:
            values = ShardedTensorDict(self.context.ranks, self._penalty.whole("importance"))
            importance = Importance(self.kind, values, self._weight_samples)
        else:
            self._load_or_estimate_importance()
            importance = Importance(self.kind, self._unsharded["importance/"], weight_samples(self.context.base_model))
        importance.save(Path(path).expanduser())

    def state_dict(self) -> PenaltyState:
        settings: dict[str, Json] = {
            "ewc_lambda": self.given_strength,
            "ewc_pull": self.pull,
            "ewc_gamma": self.gamma,
            "ewc_si_damping": self.si_damping,
        }
        return {"identity": settings | self.source.identity(), "strength": self.strength}

    def on_save(self, checkpoint: Path) -> None:
        """Write the anchor and the importance unsharded, so that a resumed run may have another engine."""
        if self._penalty:
            self._penalty.write_parts(checkpoint / STATE_FILE)

    def summary(self) -> Mapping[str, Json]:
        summary: dict[str, Json] = {
            "ewc_importance": self.kind,
            "ewc_lambda": self.strength if self.has_importance else 0.0,
            "ewc_pull": self.pull,
            "ewc_gamma": self.gamma,
            "importance from": self.source.origin if self.source.has_importance else None,
        }
        return {name: value for name, value in summary.items() if value is not None}

    def on_report(self, training: Training, notices: list[str]) -> None:
        if self._notice:
            notices.append(self._notice)
