"""Whole weights beside a model that may be sharded: to take gradients of, or to go back to."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from replay_trainer.distributed import Ranks, is_sharded, local, named_weights, uncompiled
from replay_trainer.distributed.copies import copy_with, gathered, whole_weights
from replay_trainer.distributed.engine import Engine


class Replica:
    """Gives a whole model to take gradients of, on this rank's device. Made before an engine holds the model."""

    def __init__(self, model: torch.nn.Module, engine: Engine) -> None:
        self.engine = engine
        self._shell: torch.nn.Module | None = None
        if engine.takes_weights or is_sharded(model):
            # Subclasses of Parameter, as quantized weights are, keep state of their own and are copied.
            plain = (
                found for found in model.parameters() if type(found) is torch.nn.Parameter or hasattr(found, "ds_id")
            )
            empty: dict[int, object] = {
                id(found): torch.nn.Parameter(found.new_empty(0), found.requires_grad) for found in plain
            }
            self._shell = copy_with(uncompiled(model), empty)
        self._empty()

    def _empty(self) -> None:
        for parameter in self._shell.parameters() if self._shell else ():
            parameter.data = parameter.data.new_empty(0)

    @contextmanager
    def of(self, model: torch.nn.Module) -> Iterator[torch.nn.Module]:
        """With the model's present weights. All ranks call it together."""
        model, engine = uncompiled(model), self.engine
        if self._shell is None:
            with engine.ready_to_score(model) as ready:
                yield ready
            return
        dtype = engine.dtype
        try:
            for own, (_, _, whole) in zip(self._shell.parameters(), whole_weights(model), strict=True):
                own.data = whole.to(engine.device, dtype if whole.is_floating_point() else None, copy=True)
            for copied, buffer in zip(self._shell.buffers(), model.buffers(), strict=True):
                copied.data = buffer.to(engine.device, copy=True)
            yield self._shell
        finally:
            self._empty()


class Snapshot:
    """A model's trainable weights and its buffers, on the first rank's CPU. All ranks call each method together."""

    def __init__(self, model: torch.nn.Module, ranks: Ranks) -> None:
        self.ranks = ranks
        tensors = chain(((name, whole) for name, _, whole in whole_weights(model, True)), model.named_buffers())
        self.values = {name: value.to("cpu", copy=True) for name, value in tensors if ranks.index == 0}

    @torch.no_grad()
    def restore(self, engine: Engine, start: "Snapshot", weight: float) -> None:
        """Give the model (1 - weight) * start + weight * these. What `start` lacks is restored as it is here."""
        trainable = ((name, found) for name, found in named_weights(engine.model) if found.requires_grad)
        for name, tensor in chain(trainable, engine.model.named_buffers()):
            if isinstance(tensor, DTensor):
                is_first = self.ranks.index == 0
                whole = _between(start.values.get(name), self.values[name], weight) if is_first else None
                _fill_shards(tensor, whole, self.ranks)
                continue
            with gathered(tensor, modifier_rank=0):
                if self.ranks.index == 0:
                    tensor.copy_(_between(start.values.get(name), self.values[name], weight))
                if self.ranks.count > 1 and not hasattr(tensor, "ds_id"):
                    torch.distributed.broadcast(tensor.data, 0)
        engine.refresh_master_weights()


def _fill_shards(tensor: DTensor, whole: torch.Tensor | None, ranks: Ranks) -> None:
    """Of an FSDP2 parameter, from the first rank's `whole`."""
    whole = (torch.empty(tensor.shape) if whole is None else whole).to(ranks.device, tensor.dtype)
    local(tensor).copy_(distribute_tensor(whole, tensor.device_mesh, tensor.placements).to_local())


def _between(start: torch.Tensor | None, end: torch.Tensor, weight: float) -> torch.Tensor:
    if start is None or weight == 1 or not end.is_floating_point() or start.shape != end.shape:
        return end
    return start if weight == 0 or torch.equal(start, end) else torch.lerp(start.float(), end.float(), weight)
