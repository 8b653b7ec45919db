"""What the rule needs to know of the model, the new rows and the machine."""

from collections.abc import Mapping
from functools import cached_property
from itertools import islice
from statistics import median

import psutil
import torch

from replay_trainer.data.model_kinds import IGNORED, inner_model, is_regression
from replay_trainer.data.rows import can_be_read_twice, each_row, size_of
from replay_trainer.distributed import whole_shape
from replay_trainer.models.lora import has_fresh_adapter
from replay_trainer.scoped import private_rng
from replay_trainer.training.backend import TrainerBackend

_SAMPLED_ROWS = 128
_ADAM_BYTES = 8  # For each weight that trains.
_FOR_ACTIVATIONS = 0.25  # Of the device's memory.


def device_memory(device: torch.device, processes: int) -> int:
    """All of it and not what is free, so that a resumed run chooses as the first did."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // processes


class RunFacts:
    """All ranks ask together."""

    def __init__(self, backend: TrainerBackend) -> None:
        self.backend, args = backend, backend.args
        self.encoder = backend.encoder()
        self.step_rows = backend.micro_batch_size * args.gradient_accumulation_steps * backend.ranks.count
        self.is_language_model = self.encoder.kind == "causal" and backend.tokenizer is not None
        self.can_distil = backend.has_logits and not is_regression(backend.model)
        self.model_name = type(inner_model(backend.model)).__name__

    @cached_property
    def steps(self) -> int:
        """Without replay. 0 if the trainer will refuse to start."""
        args, size = self.backend.args, size_of(self.backend.trainer.train_dataset or []) or 0
        return args.max_steps if args.max_steps > 0 else round(args.num_train_epochs * size / self.step_rows)

    @cached_property
    def lengths(self) -> tuple[float, float] | None:
        """A typical new row's tokens, and its labelled ones, if the rows are tokenized."""
        rows = self.backend.trainer.train_dataset
        if rows is None or not can_be_read_twice(rows) or not self.is_language_model:
            return None
        with private_rng(0):
            sample = list(islice(each_row(rows), _SAMPLED_ROWS))
        if not sample or not all(isinstance(row, Mapping) and "input_ids" in row for row in sample):
            return None
        labelled = [sum(int(one != IGNORED) for one in row.get("labels", row["input_ids"])) for row in sample]
        return median(len(row["input_ids"]) for row in sample), median(labelled)

    @cached_property
    def _bytes(self) -> tuple[int, int, int]:
        """Of all the weights and of those that train, and the number of those."""
        sizes = [(whole_shape(one).numel(), one.element_size(), one.requires_grad) for one in self._weights]
        trained = [(count, size) for count, size, trains in sizes if trains]
        return sum(n * size for n, size, _ in sizes), sum(n * size for n, size in trained), sum(n for n, _ in trained)

    @property
    def _weights(self) -> list[torch.nn.Parameter]:
        return list(self.backend.model.parameters())

    @cached_property
    def teacher_bytes(self) -> int:
        """On one device."""
        backend, (whole, trained, _) = self.backend, self._bytes
        if backend.reference_model is not None or (has_fresh_adapter(backend.model) and not backend.base.is_given):
            return 0
        if backend.engine.takes_weights or backend.base.is_given:
            return whole // (backend.ranks.count if backend.engine.shards_weights else 1)
        return trained

    @cached_property
    def teacher_fits(self) -> bool:
        """Beside the weights, their gradients and Adam's moments."""
        engine, (whole, trained, count) = self.backend.engine, self._bytes
        ranks = engine.ranks.count
        held = whole / (ranks if engine.shards_weights else 1)
        held += (trained + _ADAM_BYTES * count) / (ranks if engine.takes_weights else 1)
        devices = {one.device for one in self._weights if one.device.type == "cuda"} or {engine.device}
        room = (1 - _FOR_ACTIVATIONS) * sum(device_memory(device, ranks) for device in devices)
        return not self.teacher_bytes or all(engine.ranks.gather(held + self.teacher_bytes <= room))
