"""RoD's specialist: a copy of the starting model, trained on the new data alone until validation loss stops falling."""

import copy
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import (
    PreTrainedConfig,
    PreTrainedModel,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from replay_trainer.data.columns import Row
from replay_trainer.data.mixing import NEW, Draw
from replay_trainer.data.sources import Source
from replay_trainer.distributed import named_weights, uncompiled
from replay_trainer.distributed.copies import Readers, free_memory, lazy_copy, readers, set_whole, whole_weights
from replay_trainer.distributed.sharded_tensors import ShardedTensorDict, write_collectively, write_safetensors
from replay_trainer.files import atomic_folder, digest, read_stored, stored_json, write_atomically
from replay_trainer.replay.candidates import Candidate, mean_losses
from replay_trainer.replay.rod.policy import SelectionPolicy
from replay_trainer.training.backend import HelperTraining


@dataclass
class PlateauSchedule:
    """A warmup, a constant rate until the validation loss stops falling, and then a cosine decay.

    The fields are hashed into the specialist's cache key, so they cannot be renamed.

    Attributes:
        warmup, check_every, decay: Lengths in steps.
        end: The last step. It moves earlier when the loss stops falling.
        best: The lowest validation loss so far.
    """

    warmup: int
    check_every: int
    decay: int
    end: int
    best: float = math.inf

    @classmethod
    def for_run(cls, steps_per_epoch: int, max_steps: int, warmup: int) -> "PlateauSchedule":
        """Return a schedule whose check interval and decay are half an epoch, or `max_steps / 4` if less."""
        span = max(1, min(math.ceil(steps_per_epoch / 2), max_steps // 4))
        return cls(min(warmup or math.ceil(span / 5), max_steps - span), span, span, max_steps)

    def rate(self, step: int) -> float:
        """Return the factor on the learning rate."""
        if step < self.warmup:
            return (step + 1) / (self.warmup + 1)
        steps_into_decay = max(step - self.end + self.decay, 0)
        return (1 + math.cos(math.pi * min(steps_into_decay / self.decay, 1))) / 2

    def wants_loss(self, step: int) -> bool:
        """Return whether the validation loss should be measured at this step."""
        return self.warmup <= step < self.end - self.decay and step % self.check_every == 0

    def observe(self, step: int, loss: float) -> None:
        """Record a validation loss, and start the decay if it is no better than the best."""
        if loss < self.best:
            self.best = loss
        else:
            self.end = step + self.decay


RECORD_FILE = "specialist.json"
FORMAT_VERSION = 1
_VALIDATION_SHARE = 0.05
_MAX_VALIDATION_ROWS = 256
_MAX_HASHED_ROWS = 100_000
# The training arguments that are part of the cache key.
_SETTINGS = (
    "learning_rate optim optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm bf16 fp16 "
    "label_smoothing_factor neftune_noise_alpha loss_type"
)


class Specialist:
    """Trains the specialist, or loads it from the cache. All ranks call each method together.

    Args:
        start_digest: A hash of the starting model's weights.
        cache: The folder under which specialists are kept.
        resumed: The folder name of the specialist that a resumed checkpoint used. The run must keep using it.
    """

    def __init__(self, policy: SelectionPolicy, start_digest: str, cache: Path, resumed: str | None) -> None:
        self.policy = policy
        self.backend = policy.backend
        self.new = policy.sources[NEW]
        args = self.backend.args
        size = self.new.size or 0
        order = np.random.default_rng(policy.seed).permutation(size)
        validation_size = min(math.ceil(_VALIDATION_SHARE * size), _MAX_VALIDATION_ROWS)
        self.validation_rows = np.sort(order[:validation_size])
        self.training_rows = np.sort(order[validation_size:])
        steps_per_epoch = math.ceil(len(self.training_rows) / policy.shape.rows)
        max_steps = policy.config.specialist_max_steps or 3 * policy.total_steps()
        self.schedule = PlateauSchedule.for_run(steps_per_epoch, max_steps, args.get_warmup_steps(max_steps))
        self._make_candidate = policy.candidate_maker()
        self._make_candidate.fraction = 1
        row_keys = [self._candidate(row).key for row in range(0, size, math.ceil(size / _MAX_HASHED_ROWS))]
        settings = [getattr(args, name, None) for name in _SETTINGS.split()] + self.backend.recipe()
        self.key = digest([start_digest, row_keys, size, settings, vars(self.schedule), policy.seed, policy.shape.rows])
        self.folder = cache / "specialists" / (resumed or self.key)
        if resumed not in (None, self.key) and not self.folder.exists():
            raise ValueError(
                f"The checkpoint's specialist is not in {self.folder}, and these settings would train another."
            )

    def _candidate(self, row: int) -> Candidate:
        return self._make_candidate(Draw(NEW, row), self.new.row(row))

    def load_or_train(self) -> tuple[torch.nn.Module, int]:
        """Return the specialist, cached or newly trained, and the number of steps it was trained for."""
        if all(self.policy.ranks.gather((self.folder / RECORD_FILE).exists())):
            steps = read_stored(self.folder / RECORD_FILE, "specialist", FORMAT_VERSION)["steps"]
            self._print(f"Reusing the specialist in {self.folder}.")
            return self._load(), steps
        max_steps = self.schedule.end
        rows = self.policy.shape.rows
        run_steps = self.policy.total_steps()
        self._print(
            f"RoD has no reference_model, so it first trains a specialist on the new data: up to {max_steps:,} plain "
            f"steps of {rows} rows, before its own {run_steps:,}. It stops early once validation loss stops falling, "
            f"needs room for a second copy of the trainable weights, and is kept for reuse in {self.folder}."
        )
        weights, steps = self._train()
        free_memory()
        model = self._copy_with_weights(weights.readers())
        self._save(model, steps)
        return model, steps

    def _save(self, model: torch.nn.Module, steps: int) -> None:
        """Save the specialist. A full model is written one weight at a time, since it may not fit on one rank."""
        is_adapter = _is_adapter(model)
        stored = model.state_dict().keys()
        buffers = {name: value for name, value in model.named_buffers() if name in stored}
        layout = {} if is_adapter else dict(named_weights(model)) | buffers
        values = (read() for read in {**readers(model), **_as_readers(buffers)}.values() if layout)

        def write(full_tensors: Iterator[torch.Tensor]) -> None:
            try:
                with atomic_folder(self.folder) as folder:
                    if not is_adapter:
                        write_safetensors(folder / "model.safetensors", layout, full_tensors, lambda: {"format": "pt"})
                    for part in (model if is_adapter else _saved_config(model), self.backend.tokenizer):
                        if part is not None:
                            cast(PreTrainedModel, part).save_pretrained(folder)
                    write_atomically(folder / RECORD_FILE, stored_json("specialist", FORMAT_VERSION, {"steps": steps}))
            except OSError:
                if not (self.folder / RECORD_FILE).exists():  # If it exists, another run saved it first.
                    raise

        write_collectively(self.policy.ranks, self.backend.args.should_save and not self.folder.exists(), values, write)

    def _print(self, message: str) -> None:
        if self.policy.ranks.index == 0:
            print(message, file=sys.stderr)

    def _copy_with_weights(self, weights: Readers) -> torch.nn.Module:
        """Return a copy of the starting model, with the parameters and buffers in `weights` replaced."""
        start = uncompiled(self.backend.model)
        engine = self.backend.engine
        if engine.shards_weights:
            model = lazy_copy(start, weights, _is_adapter(start))
            trainable = []
        else:
            model = engine.copy_to_train(start)
            trainable = [(name, weight) for name, weight in named_weights(model) if weight.requires_grad]
        for name, tensor in chain(trainable, model.named_buffers()):
            if name in weights:
                set_whole(tensor, weights[name]())
        return model

    def _load(self) -> torch.nn.Module:
        start = uncompiled(self.backend.model)
        if _is_adapter(start):
            model = cast(PeftModel, self._copy_with_weights({}))
            model.load_adapter(str(self.folder), str(model.active_adapter))
            return model
        if not isinstance(start, PreTrainedModel):
            return self._copy_with_weights(_as_readers(load_file(self.folder / "model.safetensors")))
        saved = type(start).from_pretrained(self.folder, dtype="auto")
        self.backend.engine.adopt(saved)
        return self._copy_with_weights({**readers(saved), **_as_readers(dict(saved.named_buffers()))})

    def _train(self) -> tuple[ShardedTensorDict, int]:
        """Train with a copy of the user's trainer, for its loss and optimizer. Return the weights and step count."""
        ranks = self.policy.ranks
        weights = ShardedTensorDict(ranks)
        validation_rows = [self._candidate(int(row)) for row in self.validation_rows[ranks.index :: ranks.count]]

        def keep_weights(model: torch.nn.Module) -> None:
            weights.update((name, value) for name, _, value in whole_weights(model, trained_only=True))
            weights.update(uncompiled(model).named_buffers())

        rows = _Subset(self.new, self.training_rows)
        schedule = self.schedule
        start = self.backend.engine.copy_to_train(self.backend.model)
        callback = _ValidationCallback(schedule, self.policy, validation_rows)
        job = HelperTraining(start, rows, schedule.end, schedule.rate, callback, keep_weights)
        return weights, self.backend.train_helper(job)


def _is_adapter(model: torch.nn.Module) -> bool:
    return hasattr(model, "load_adapter") and bool(getattr(model, "peft_config", None))


def _as_readers(values: Mapping[str, torch.Tensor]) -> Readers:
    return {name: value.detach for name, value in values.items()}


def _saved_config(model: torch.nn.Module) -> PreTrainedConfig | None:
    """Return the config as `save_pretrained` writes it, so the folder can be another run's `reference_model`."""
    if not isinstance(model, PreTrainedModel):
        return None
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = model.dtype
    return config


class _Subset(torch.utils.data.Dataset):
    def __init__(self, source: Source, indices: Sequence[int] | np.ndarray) -> None:
        self.source = source
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Row:
        return self.source.row(int(self.indices[index]))


class _ValidationCallback(TrainerCallback):
    def __init__(self, schedule: PlateauSchedule, policy: SelectionPolicy, rows: list[Candidate]) -> None:
        self.schedule = schedule
        self.policy = policy
        self.rows = rows

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        policy = self.policy
        if self.schedule.wants_loss(state.global_step):
            runner = policy.runner(kwargs["model"])
            losses = [loss for loss in policy.ranks.interleave(mean_losses(runner, self.rows)) if loss is not None]
            self.schedule.observe(state.global_step, sum(losses) / max(len(losses), 1))
        control.should_training_stop |= state.global_step >= self.schedule.end
