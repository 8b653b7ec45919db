"""EWC (Kirkpatrick et al., arXiv:1612.00796) and its kin: online EWC, MAS, SI, and a plain pull to the start."""

import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict, cast

from transformers.trainer_utils import has_length

from replay_trainer.config import ReplayConfig
from replay_trainer.config.sections import value_of
from replay_trainer.data.rows import is_stream
from replay_trainer.distributed.copies import whole_weights
from replay_trainer.distributed.shards import Shard
from replay_trainer.distributed.spread import Spread
from replay_trainer.files import Json, PathLike
from replay_trainer.methods.built_in import BuiltIn, RunSettings, SequenceTask
from replay_trainer.methods.context import Context, RunContext
from replay_trainer.methods.ewc.estimation import RECORDED_FILE, ImportanceSource
from replay_trainer.methods.ewc.importance import Importance, weight_samples
from replay_trainer.methods.ewc.penalty import ShardedPenalty, read_parts
from replay_trainer.models.checksums import is_random_factor
from replay_trainer.models.lora import has_fresh_adapter
from replay_trainer.report.findings import Training
from replay_trainer.training.checkpoints import resume_error

STATE_FILE = "penalty_state.safetensors"
ONLY_RECORDS = (
    "No penalty acts in this run, since it has no earlier task's importance. It only records importance, in "
    f"{RECORDED_FILE}, for a later task's ewc_importance_file."
)
# `ewc_pull` sets λ once this share of the steps has shown how far, and which way, the weights go.
_CALIBRATION_SHARE = 0.1
_SETTINGS = ("ewc_lambda", "ewc_pull", "ewc_importance", "ewc_rows", "ewc_labels", "ewc_gamma", "ewc_si_damping")


class PenaltyState(TypedDict):
    """`identity` is what a resumed run must share with the checkpoint, whose importance and anchor it takes."""

    identity: dict[str, Json]
    strength: float


class EWC(BuiltIn):
    """No rank holds more than its share of the anchor and the importance, beside one whole parameter."""

    title, order = "EWC penalty", 30

    def __init__(self, plan: RunSettings) -> None:
        super().__init__(plan)
        self.kind, self.strength = self.config.ewc_importance, float(self.config.ewc_lambda or 0)
        self._penalty: ShardedPenalty | None = None
        self._recorded: Importance | None = None
        self._waiting: dict[str, Spread] = {}  # For the engine to shard, by the prefix that `take` needs.
        self._logs: dict[str, float] = {}

    @classmethod
    def is_wanted(cls, plan: RunSettings) -> bool:
        return plan.config._has_penalty or plan.config._records_importance

    def check_sequence(self, has_general_rows: bool) -> None:
        if self.plan.own_adapters:
            raise ValueError(
                f"A penalty has no effect with {self.plan.own_adapters}, where earlier tasks never change."
            )

    def carried(self) -> dict[str, Json]:
        return {} if self.kind == "uniform" else {"importance": self.kind}

    def for_task(self, task: SequenceTask) -> dict[str, object]:
        """Each task records the importance so far. With nothing to protect, the first does only that."""
        changes: dict[str, object] = {"ewc_lambda": 0.0, "ewc_pull": None} if task.protects_nothing else {}
        if self.kind == "uniform":
            return changes | ({"ewc_importance": ReplayConfig.ewc_importance} if task.protects_nothing else {})
        if self.kind != "si" and self.config.ewc_gamma is None:
            changes["ewc_gamma"] = 1.0
        if task.earlier:
            changes |= {"ewc_importance_file": str(task.earlier[-1] / RECORDED_FILE), "ewc_dataset": None}
        return changes

    def read(self) -> None:
        self.source = ImportanceSource(self.plan)

    @property
    def fixed_rows_for(self) -> str | None:
        return "Estimating importance" if self.source.uses_replay_rows else None

    def take_rows(self, context: RunContext) -> None:
        """Online EWC reads the new rows again at the end, which a stream may not allow."""
        self.chooses_rows = self.config.ewc_gamma is not None and is_stream(context.backend.trainer.train_dataset)

    def prepare(self, context: RunContext) -> None:
        super().prepare(context)
        if context.backend.base.differs_where_frozen:
            raise ValueError(
                "A penalty holds the weights that train, but base_model differs in some that are frozen. Train those "
                "too, or use distillation."
            )
        self.source.prepare(context)
        self.has_importance = self.source.has_importance or self.kind == "uniform"
        self._notice: str | None = None if self.has_importance else ONLY_RECORDS
        if self.config.ewc_importance_file:
            self._take_importance()
        if not self.has_importance and self.kind == "si" and context.ranks.index == 0:
            warnings.warn(ONLY_RECORDS, stacklevel=2)

    def _take_importance(self) -> None:
        if self.source.has_importance and "importance/" not in self._waiting:
            self._waiting["importance/"] = self.source.at_the_start()

    def resume(self, state: Mapping[str, object] | None) -> None:
        """A stock checkpoint has no state. The penalty then starts from the model that was passed."""
        self._resumed = stored = cast(PenaltyState | None, state)
        if stored and self.context.checkpoint:
            before, now = stored["identity"], self.state_dict()["identity"]
            if changed := [name for name in now | before if before.get(name) != now.get(name)]:
                raise resume_error(self.context.checkpoint, changed)
        else:
            self.context.check_is_start("anchor")

    def on_start(self, _: Context) -> None:
        """A second run keeps the first one's anchor, as it does its teacher."""
        context = self.context
        self._recorded, self._logs = None, {}
        if context.backend.trainer.model_init is not None:
            self._penalty, self._waiting, self.strength = None, {}, float(self.config.ewc_lambda or 0)
        if self._penalty is None:
            self._samples = weight_samples(context.base_model)
            self.source.on_start()
        if self._resumed and context.checkpoint:
            self.strength = self._resumed["strength"]
            self._waiting = {"": read_parts(context.checkpoint / STATE_FILE, context.ranks)}
        elif self._penalty is None:
            self._take_importance()
            if context.checkpoint or context.base_model is not context.model:
                self._waiting["anchor/"] = self._starting_weights()

    def _starting_weights(self) -> Spread:
        """As the engine will round them. A fresh adapter's A is left out: the checkpoint's may be another draw."""
        model, dtype = self.context.base_model, self.context.backend.engine.dtype
        is_fresh, weights = has_fresh_adapter(model), whole_weights(model, trained_only=True)
        kept = ((name, whole) for name, _, whole in weights if not (is_fresh and is_random_factor(name)))
        return Spread(self.context.ranks, ((name, whole.to(dtype or whole.dtype)) for name, whole in kept))

    def setup(self, _: Context) -> None:
        if self.config.ewc_pull and self.has_importance and self.context.state.max_steps < 3:
            raise ValueError(
                "ewc_pull sets λ from the first two steps or more, so the run needs three. Use ewc_lambda."
            )
        shards = self.context.optimizer_shards(self.name)
        self.penalty = self._penalty = self._penalty or ShardedPenalty(
            shards, self.kind == "uniform", self.kind == "si"
        )
        self.penalty.shards, self.penalty.strength = shards, 0.0
        for prefix in list(self._waiting):
            self.penalty.take(self._waiting.pop(prefix), prefix)

    def _is_calibrating(self, step: int) -> bool:
        is_due = step >= max(2, math.ceil(_CALIBRATION_SHARE * self.context.state.max_steps))
        return bool(self.config.ewc_pull) and not self.strength and is_due

    def on_step_begin(self) -> None:
        args, state = self.context.args, self.context.state
        loader = self.context.backend.trainer.callback_handler.train_dataloader
        step, every = state.global_step + 1, state.logging_steps if args.logging_strategy == "steps" else 0
        if args.logging_strategy == "epoch" and has_length(loader):
            every = math.ceil(len(loader) / args.gradient_accumulation_steps)
        is_logged = (every and step % every == 0) or step >= state.max_steps
        if self.has_importance and self.penalty.strength != self.strength:
            self._set_strength()
        self.penalty.is_measuring = self.has_importance and (is_logged or self._is_calibrating(step))

    def _set_strength(self) -> None:
        """A λ of the user's own stands as it is. One that `ewc_pull` chose must not make the run diverge."""
        penalty = self.penalty
        penalty.strength, self._notice = self.strength, None
        penalty.never_overshoots = (reach := penalty.sgd_reach()) >= 2 and bool(self.config.ewc_pull)
        if reach > 1:
            remedy = "From 2 it diverges. Lower the penalty or the learning rate, or use AdamW"
            self._notice = (
                f"Under SGD, a step of the penalty at λ = {self.strength:.3g} takes some weights {reach:.3g} times as "
                f"far as back to their start. {'Their pull is limited to 1' if penalty.never_overshoots else remedy}."
            )
        if self._notice and self.context.ranks.index == 0:
            warnings.warn(self._notice, stacklevel=2)

    def before_update(self, shards: Sequence[Shard]) -> None:
        for shard in shards:
            self.penalty.before_update(shard)

    def after_update(self, shards: Sequence[Shard]) -> None:
        for shard in shards if self.penalty.paths else ():
            self.penalty.paths[shard.name].after_step(shard.weights)

    def on_step_end(self) -> None:
        penalty, pull, push = self.penalty.measures()
        if not 0 < push < math.inf:
            return
        strength = self.strength
        self._logs = {"ewc/penalty": strength * penalty, "ewc/pull": strength * pull / push, "ewc/lambda": strength}
        if self._is_calibrating(self.context.state.global_step) and 0 < pull < math.inf:
            self.strength = (self.config.ewc_pull or 0) * push / pull

    def on_train_end(self) -> None:
        """For SI and online EWC, add this task's importance, at the weights that training left."""
        config, context = self.config, self.context
        if not config._records_importance or self._penalty is None:
            return
        path = self.penalty.path_importance(config.ewc_si_damping)
        values = Spread(context.ranks, path) if self.kind == "si" else self.source.of_new_rows()
        for name, earlier in self.penalty.whole("importance"):
            values[name] = values[name].add_(earlier, alpha=1 if config.ewc_gamma is None else config.ewc_gamma)
        self._recorded = Importance(self.kind, values, weight_samples(context.model))
        self.save_importance(context.backend.output_dir / RECORDED_FILE)

    def save_importance(self, path: PathLike) -> None:
        found, ranks = self._recorded, self.context.ranks
        if found is None and not self.source.has_importance:
            cause = "is 1 for every weight" if self.has_importance else "is recorded by train(), which has not finished"
            raise ValueError(f"There is no importance to save: it {cause}.")
        if found is None and self._penalty:
            found = Importance(self.kind, Spread(ranks, self._penalty.whole("importance")), self._samples)
        elif found is None:
            self._take_importance()
            found = Importance(self.kind, self._waiting["importance/"], weight_samples(self.context.base_model))
        found.save(Path(path).expanduser())

    def state_dict(self) -> PenaltyState:
        settings = {name: value_of(self.config, name) for name in _SETTINGS}
        return {"identity": settings | self.source.identity(), "strength": self.strength}

    def save(self, checkpoint: Path) -> None:
        if self._penalty:
            self._penalty.write_parts(checkpoint / STATE_FILE)

    def logs(self) -> dict[str, float]:
        return self._logs

    def summary(self) -> Mapping[str, Json]:
        found: dict[str, Json] = {"ewc_importance": self.kind, "ewc_lambda": self.strength * self.has_importance}
        found |= {
            name: value for name in ("ewc_pull", "ewc_gamma") if (value := getattr(self.config, name)) is not None
        }
        return found | ({"importance from": self.source.origin} if self.source.has_importance else {})

    def describe(self, training: Training, notices: list[str]) -> None:
        notices += [self._notice] if self._notice else []
