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
from replay_trainer.replay.rod.policy import Selector
from replay_trainer.training.backend import HelperTraining


@dataclass
class PlateauSchedule:
    warmup: int
    check_every: int
    decay: int
    end: int
    best: float = math.inf

    @classmethod
    def fitting(cls, epoch: int, most: int, warmup: int) -> "PlateauSchedule":
        """Checks and the decay take half an epoch each, or a quarter of the `most` steps allowed if that is less."""
        span = max(1, min(math.ceil(epoch / 2), most // 4))
        return cls(min(warmup or math.ceil(span / 5), most - span), span, span, most)

    def rate(self, step: int) -> float:
        if step < self.warmup:
            return (step + 1) / (self.warmup + 1)
        return (1 + math.cos(math.pi * min(max(step - self.end + self.decay, 0) / self.decay, 1))) / 2

    def wants_loss(self, step: int) -> bool:
        return self.warmup <= step < self.end - self.decay and step % self.check_every == 0

    def observe(self, step: int, loss: float) -> None:
        if loss < self.best:
            self.best = loss
        else:
            self.end = step + self.decay


RECORD_FILE, FORMAT_VERSION = "specialist.json", 1
_VALIDATION_SHARE, _MOST_VALIDATION_ROWS, _MOST_HASHED_ROWS = 0.05, 256, 100_000
_SETTINGS = (
    "learning_rate optim optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm bf16 fp16 "
    "label_smoothing_factor neftune_noise_alpha loss_type"
)


class Specialist:
    """All ranks call each method together."""

    def __init__(self, selector: Selector, start: str, cache: Path, resumed: str | None) -> None:
        """`resumed` names the specialist of the checkpoint being resumed, which must not change."""
        self.selector, self.backend = selector, selector.backend
        args, self.new = self.backend.args, selector.sources[NEW]
        size = self.new.size or 0
        order = np.random.default_rng(selector.seed).permutation(size)
        held = min(math.ceil(_VALIDATION_SHARE * size), _MOST_VALIDATION_ROWS)
        self.validation_rows, self.training_rows = np.sort(order[:held]), np.sort(order[held:])
        epoch = math.ceil(len(self.training_rows) / selector.shape.rows)
        most = selector.config.specialist_max_steps or 3 * selector.total_steps()
        self.schedule = PlateauSchedule.fitting(epoch, most, args.get_warmup_steps(most))
        self._make = selector.candidate_maker()
        self._make.fraction = 1
        rows = [self._row(row).key for row in range(0, size, math.ceil(size / _MOST_HASHED_ROWS))]
        settings = [getattr(args, name, None) for name in _SETTINGS.split()] + self.backend.recipe()
        self.key = digest([start, rows, size, settings, vars(self.schedule), selector.seed, selector.shape.rows])
        self.folder = cache / "specialists" / (resumed or self.key)
        if resumed not in (None, self.key) and not self.folder.exists():
            raise ValueError(
                f"The checkpoint's specialist is not in {self.folder}, and these settings would train another."
            )

    def _row(self, row: int) -> Candidate:
        return self._make(Draw(NEW, row), self.new.row(row))

    def obtain(self) -> tuple[torch.nn.Module, int]:
        """The specialist, from an earlier run or trained now, and how many steps it took."""
        if all(self.selector.ranks.gather((self.folder / RECORD_FILE).exists())):
            steps = read_stored(self.folder / RECORD_FILE, "specialist", FORMAT_VERSION)["steps"]
            self._say(f"Reusing the specialist in {self.folder}.")
            return self._load(), steps
        most, rows, run = self.schedule.end, self.selector.shape.rows, self.selector.total_steps()
        self._say(
            f"RoD has no reference_model, so it first trains a specialist on the new data: up to {most:,} plain steps "
            f"of {rows} rows, before its own {run:,}. It stops early once validation loss stops falling, needs room "
            f"for a second copy of the trainable weights, and is kept for reuse in {self.folder}."
        )
        weights, steps = self._train()
        free_memory()
        model = self._with(weights.readers())
        self._save(model, steps)
        return model, steps

    def _save(self, model: torch.nn.Module, steps: int) -> None:
        """An adapter saves itself. A model is written a weight at a time, since it may fit on no rank."""
        is_adapter = _is_adapter(model)
        stored = model.state_dict().keys()
        buffers = {name: value for name, value in model.named_buffers() if name in stored}
        blanks = {} if is_adapter else dict(named_weights(model)) | buffers
        values = (read() for read in {**readers(model), **_constant(buffers)}.values() if blanks)

        def write(wholes: Iterator[torch.Tensor]) -> None:
            try:
                with atomic_folder(self.folder) as folder:
                    if not is_adapter:
                        write_safetensors(folder / "model.safetensors", blanks, wholes, lambda: {"format": "pt"})
                    for part in (model if is_adapter else _saved_config(model), self.backend.tokenizer):
                        if part is not None:
                            cast(PreTrainedModel, part).save_pretrained(folder)
                    write_atomically(folder / RECORD_FILE, stored_json("specialist", FORMAT_VERSION, {"steps": steps}))
            except OSError:
                if not (self.folder / RECORD_FILE).exists():  # Or else a run that shares the cache was first.
                    raise

        write_collectively(
            self.selector.ranks, self.backend.args.should_save and not self.folder.exists(), values, write
        )

    def _say(self, message: str) -> None:
        if self.selector.ranks.index == 0:
            print(message, file=sys.stderr)

    def _with(self, weights: Readers) -> torch.nn.Module:
        """A copy of the starting model, with those of its parameters and buffers replaced."""
        start, engine = uncompiled(self.backend.model), self.backend.engine
        is_lazy = engine.shards_weights
        model = lazy_copy(start, weights, _is_adapter(start)) if is_lazy else engine.copy_to_train(start)
        trainable = () if is_lazy else ((name, found) for name, found in named_weights(model) if found.requires_grad)
        for name, tensor in chain(trainable, model.named_buffers()):
            if name in weights:
                set_whole(tensor, weights[name]())
        return model

    def _load(self) -> torch.nn.Module:
        start = uncompiled(self.backend.model)
        if _is_adapter(start):
            model = cast(PeftModel, self._with({}))
            model.load_adapter(str(self.folder), str(model.active_adapter))
            return model
        if not isinstance(start, PreTrainedModel):
            return self._with(_constant(load_file(self.folder / "model.safetensors")))
        self.backend.engine.adopt(saved := type(start).from_pretrained(self.folder, dtype="auto"))
        return self._with({**readers(saved), **_constant(dict(saved.named_buffers()))})

    def _train(self) -> tuple[ShardedTensorDict, int]:
        """By a twin of the user's trainer, so that its loss and optimizer are the user's too."""
        ranks, weights = self.selector.ranks, ShardedTensorDict(self.selector.ranks)
        own = [self._row(int(row)) for row in self.validation_rows[ranks.index :: ranks.count]]

        def keep(model: torch.nn.Module) -> None:
            weights.update((name, value) for name, _, value in whole_weights(model, trained_only=True))
            weights.update(uncompiled(model).named_buffers())

        rows, schedule = _Subset(self.new, self.training_rows), self.schedule
        start = self.backend.engine.copy_to_train(self.backend.model)
        job = HelperTraining(start, rows, schedule.end, schedule.rate, _Validation(schedule, self.selector, own), keep)
        return weights, self.backend.train_helper(job)


def _is_adapter(model: torch.nn.Module) -> bool:
    return hasattr(model, "load_adapter") and bool(getattr(model, "peft_config", None))


def _constant(values: Mapping[str, torch.Tensor]) -> Readers:
    return {name: value.detach for name, value in values.items()}


def _saved_config(model: torch.nn.Module) -> PreTrainedConfig | None:
    """As `save_pretrained` would write it, so that the folder can be another run's `reference_model`."""
    if not isinstance(model, PreTrainedModel):
        return None
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    return config


class _Subset(torch.utils.data.Dataset):
    def __init__(self, source: Source, indices: Sequence[int] | np.ndarray) -> None:
        self.source, self.indices = source, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Row:
        return self.source.row(int(self.indices[index]))


class _Validation(TrainerCallback):
    def __init__(self, schedule: PlateauSchedule, selector: Selector, rows: list[Candidate]) -> None:
        self.schedule, self.selector, self.rows = schedule, selector, rows

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        selector = self.selector
        if self.schedule.wants_loss(state.global_step):
            runner = selector.runner(given["model"])
            losses = [loss for loss in selector.ranks.interleave(mean_losses(runner, self.rows)) if loss is not None]
            self.schedule.observe(state.global_step, sum(losses) / max(len(losses), 1))
        control.should_training_stop |= state.global_step >= self.schedule.end
