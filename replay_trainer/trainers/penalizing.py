"""A penalty over a run: where its importance comes from, its strength, and what it leaves for the next task."""

import math
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import has_length

from replay_trainer.config import ReplayConfig, records_importance
from replay_trainer.data.sources import Source
from replay_trainer.distributed import trainable_shapes, uncompiled
from replay_trainer.distributed.copies import Replica, Snapshot, deepspeed_dtype
from replay_trainer.distributed.shards import OptimizerShards
from replay_trainer.files import PRIVATE_FOLDER, PathLike, read_arrays, write_arrays
from replay_trainer.methods.importance import Importance, weight_samples
from replay_trainer.methods.lora import has_fresh_adapter
from replay_trainer.scoped import private_rng
from replay_trainer.scoring.weights import is_random_factor
from replay_trainer.trainers.anchoring import Anchoring
from replay_trainer.trainers.estimating import estimate
from replay_trainer.trainers.mixing import Mixer

STATE_FILE, STATE_VERSION = "penalty_state.safetensors", 1
RECORDED_FILE = f"{PRIVATE_FOLDER}/importance.safetensors"
ONLY_RECORDS = (
    "No penalty acts in this run, since it has no earlier task's importance. It only records importance, in "
    f"{RECORDED_FILE}, for a later task's ewc_importance_file."
)
# `ewc_pull` sets λ once this share of the steps has shown how far, and which way, the weights go.
_CALIBRATION_SHARE = 0.1
_SETTINGS = ("ewc_lambda", "ewc_pull", "ewc_importance", "ewc_rows", "ewc_labels", "ewc_gamma", "ewc_si_damping")
Whole = dict[str, torch.Tensor]


class Penalizer:
    """All ranks call each method together, except `settings`. Only the first holds anything whole."""

    def __init__(self, mixer: Mixer, config: ReplayConfig, sources: Sequence[Source], shares: Sequence[float]) -> None:
        """`sources` are what importance is estimated from, if it is."""
        self.mixer, self.trainer, self.ranks, self.config = mixer, mixer.trainer, mixer.ranks, config
        self.sources, self.shares = sources, shares
        self.kind, self.strength = config.ewc_importance, float(config.ewc_lambda)
        self.has_importance = bool(sources or config.ewc_importance_file) or self.kind == "uniform"
        self.logs: dict[str, float] = {}
        self.notice: str | None = None if self.has_importance else ONLY_RECORDS
        self._anchoring: Anchoring | None = None
        self._replica: Replica | None = None
        self._recorded: Importance | None = None
        self._samples: dict[str, list[float]] = {}
        self._waiting: dict[str, Whole] = {}  # For the engine to shard.
        self._file_digest: str | None = None
        if config.ewc_importance_file:
            self._load_file(self.trainer.model)
        if not self.has_importance and self.kind == "si" and self.ranks.index == 0:
            warnings.warn(ONLY_RECORDS, stacklevel=2)

    @property
    def _recorded_path(self) -> Path:
        return Path(self.trainer.args.output_dir, RECORDED_FILE)

    def _load_file(self, model: Any) -> None:
        path, samples = Path(self.config.ewc_importance_file or "").expanduser(), weight_samples(model)
        if records_importance(self.config) and path.resolve() == self._recorded_path.resolve():
            raise ValueError(
                f"ewc_importance_file is {path}, where this run would record its own importance in its place. Use "
                "another output_dir, or a copy of the file."
            )
        self._waiting["importance"] = {}
        with self.ranks.together():
            if self.ranks.index == 0:
                found = Importance.load(path)
                found.check_fits(path, self.kind, trainable_shapes(model), samples)
                self._waiting["importance"], self._file_digest = found.values, found.checksum
        self._file_digest = self.ranks.gather(self._file_digest)[0]

    def _take_importance(self, model: Any) -> None:
        if self.config.ewc_importance_file and "importance" not in self._waiting:
            self._load_file(model)
        elif self.sources and "importance" not in self._waiting:
            self._waiting["importance"] = self._estimate(model, self.sources, self.shares)

    def _estimate(self, model: Any, sources: Sequence[Source], shares: Sequence[float]) -> Whole:
        with private_rng(0):
            replica = self._replica or Replica(model, self.trainer)
            values = estimate(model, replica, sources, shares, self.mixer, self.config)
        with self.ranks.together():
            remedy = "Check that the model's loss is finite on those rows, or use a wider dtype."
            Importance(self.kind, values, {}).check_values("The estimated importance", remedy)
        return values

    def start_from(self, model: Any, checkpoint: str | None, stored: dict[str, Any] | None) -> None:
        """With the starting model, before `checkpoint` is loaded into it. `stored` is that one's `state_dict`."""
        self._recorded, self.logs = None, {}
        if self.trainer.model_init is not None:
            self._anchoring, self._replica, self._waiting = None, None, {}
            self.strength = float(self.config.ewc_lambda)
        is_first = self._anchoring is None
        if is_first:
            self._samples = weight_samples(model)
            if self.config.ewc_gamma is not None and self.kind != "si":
                self._replica = Replica(model, self.trainer)  # A model cannot be copied once an engine holds it.
        if stored and checkpoint:
            self.strength, self._waiting = stored["strength"], self._read_state(Path(checkpoint, STATE_FILE))
        elif is_first:
            self._take_importance(model)
            if checkpoint:
                self._waiting["anchor"] = self._starting_weights(model)

    def _starting_weights(self, model: Any) -> Whole:
        """As the engine will round them. A fresh adapter's A is left out: the checkpoint's may be another draw."""
        dtype = deepspeed_dtype(self.trainer) if self.trainer.is_deepspeed_enabled else None
        is_fresh = has_fresh_adapter(model)
        values = Snapshot(uncompiled(model), self.ranks).values.items()
        return {
            name: found.to(dtype or found.dtype) for name, found in values if not (is_fresh and is_random_factor(name))
        }

    def begin(self, stack: ExitStack) -> None:
        """Once the engine holds the model. A second run keeps the first one's anchor, as it does its teacher."""
        if self.config.ewc_pull and self.has_importance and self.trainer.state.max_steps < 3:
            raise ValueError(
                "ewc_pull sets λ from the first two steps or more, so the run needs three. Use ewc_lambda."
            )
        shards = OptimizerShards(self.trainer, self.ranks)
        self._anchoring = self._anchoring or Anchoring(shards, self.kind == "uniform", self.kind == "si")
        for part in list(self._waiting):
            shards.scatter(self._waiting.pop(part), self._anchoring.state[part])
        self._anchoring.hook(shards, stack)
        self._anchoring.strength = 0.0

    def _is_calibrating(self, step: int) -> bool:
        is_due = step >= max(2, math.ceil(_CALIBRATION_SHARE * self.trainer.state.max_steps))
        return bool(self.config.ewc_pull) and not self.strength and is_due

    def begin_step(self) -> None:
        assert self._anchoring is not None
        args, state, loader = self.trainer.args, self.trainer.state, self.trainer.callback_handler.train_dataloader
        step, every = state.global_step + 1, state.logging_steps if args.logging_strategy == "steps" else 0
        if args.logging_strategy == "epoch" and has_length(loader):
            every = math.ceil(len(loader) / args.gradient_accumulation_steps)
        is_logged = (every and step % every == 0) or step >= state.max_steps
        if self.has_importance and self._anchoring.strength != self.strength:
            self._set_strength(self._anchoring)
        self._anchoring.is_measuring = self.has_importance and (is_logged or self._is_calibrating(step))

    def _set_strength(self, anchoring: Anchoring) -> None:
        """A λ of the user's own stands as it is. One that `ewc_pull` chose must not make the run diverge."""
        anchoring.strength, self.notice = self.strength, None
        anchoring.never_overshoots = (reach := anchoring.sgd_reach()) >= 2 and bool(self.config.ewc_pull)
        if reach > 1:
            remedy = "From 2 it diverges. Lower the penalty or the learning rate, or use AdamW"
            self.notice = (
                f"Under SGD, a step of the penalty at λ = {self.strength:.3g} takes some weights {reach:.3g} times as "
                f"far as back to their start. {'Their pull is limited to 1' if anchoring.never_overshoots else remedy}."
            )
        if self.notice and self.ranks.index == 0:
            warnings.warn(self.notice, stacklevel=2)

    def end_step(self) -> None:
        assert self._anchoring is not None
        measures = self._anchoring.end_step(self.trainer.accelerator.optimizer_step_was_skipped)
        if measures is None or not 0 < measures[2] < math.inf:
            return
        penalty, pull, push = measures
        self.logs = {"penalty": self.strength * penalty, "pull": self.strength * pull / push, "lambda": self.strength}
        if self._is_calibrating(self.trainer.state.global_step) and 0 < pull < math.inf:
            self.strength = (self.config.ewc_pull or 0) * push / pull

    def finish(self) -> None:
        """For SI and online EWC, add this task's importance, at the weights that training left."""
        if not records_importance(self.config) or self._anchoring is None:
            return
        anchoring, shards, model = self._anchoring, self._anchoring.shards, self.trainer.model
        if self.kind == "si":
            pairs = zip(anchoring.paths, shards.weights(), strict=True)
            values = shards.gather([path.importance(now, self.config.ewc_si_damping) for path, now in pairs])
        else:
            values = self._estimate(model, self.mixer.sources[:1], [1.0])
        for name, earlier in shards.gather(anchoring.state["importance"]).items():
            values[name].add_(earlier, alpha=1 if self.config.ewc_gamma is None else self.config.ewc_gamma)
        self._recorded = Importance(self.kind, values, weight_samples(model))
        self.save_importance(self._recorded_path)

    def save_importance(self, path: PathLike) -> None:
        found, model = self._recorded, self.trainer.model
        if found is None and (self.kind == "uniform" or not self.has_importance):
            cause = "is 1 for every weight" if self.has_importance else "is recorded by train(), which has not finished"
            raise ValueError(f"There is no importance to save: it {cause}.")
        if found is None and self._anchoring:
            found = Importance(
                self.kind, self._anchoring.shards.gather(self._anchoring.state["importance"]), self._samples
            )
        elif found is None:
            self._take_importance(model)
            found = Importance(self.kind, self._waiting["importance"], weight_samples(model))
        with self.ranks.together():
            if self.ranks.index == 0:
                found.save(Path(path).expanduser())

    def settings(self) -> dict[str, Any]:
        config, found = self.config, {"ewc_importance": self.kind, "ewc_lambda": self.strength * self.has_importance}
        found |= {name: value for name in ("ewc_pull", "ewc_gamma") if (value := getattr(config, name)) is not None}
        if self.sources:
            found["importance from"] = ", ".join(source.name for source in self.sources)
        return found | ({"importance from": "a file"} if config.ewc_importance_file else {})

    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with its checkpoint, whose importance and anchor it takes."""
        found = {name: getattr(self.config, name) for name in _SETTINGS} | {"ewc_importance_file": self._file_digest}
        return found | {"the rows for importance": [source.fingerprint for source in self.sources]}

    def state_dict(self) -> dict[str, Any]:
        return {"identity": self.identity(), "strength": self.strength}

    def save_state(self, checkpoint: str) -> None:
        """Whole tensors, so that the file does not depend on the engine or the number of ranks."""
        if self._anchoring is None:
            return
        arrays = {
            f"{part}/{name}": values.numpy()
            for part, shards in self._anchoring.state.items()
            for name, values in self._anchoring.shards.gather(shards).items()
        }
        with self.ranks.together():
            if self.ranks.index == 0:
                write_arrays(Path(checkpoint, STATE_FILE), "penalty", STATE_VERSION, arrays, {})

    def _read_state(self, path: Path) -> dict[str, Whole]:
        parts: dict[str, Whole] = {}
        with self.ranks.together():
            for key, array in read_arrays(path, "penalty", STATE_VERSION)[0].items() if self.ranks.index == 0 else ():
                part, name = key.split("/", 1)
                parts.setdefault(part, {})[name] = torch.from_numpy(array)
        return {part: parts.get(part, {}) for part in self.ranks.gather(list(parts))[0]}
