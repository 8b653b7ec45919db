"""Copies of a model's weights outside the engine: a replica to take gradients of, and a snapshot to restore."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch

from replay_trainer.distributed import Ranks, is_sharded, named_weights, uncompiled
from replay_trainer.distributed.copies import empty_copy, set_whole, whole_weights
from replay_trainer.distributed.engine import Engine
from replay_trainer.distributed.sharded_tensors import ShardedTensorDict


class Replica:
    """Provides a model with the current weights, whose gradients can be taken outside the training engine.

    Create it before the engine wraps the model.
    """

    def __init__(self, model: torch.nn.Module, engine: Engine) -> None:
        self.engine = engine
        needs_copy = engine.manages_weights or is_sharded(model)
        self._hollow = empty_copy(uncompiled(model)) if needs_copy else None

    @contextmanager
    def of(self, model: torch.nn.Module, may_shard: bool = False) -> Iterator[torch.nn.Module]:
        """Yield the replica on this rank's device. It is unsharded unless `may_shard` is set. Collective."""
        model = uncompiled(model)
        engine = self.engine
        if self._hollow is None:
            with engine.ready_to_score(model) as ready:
                yield ready
        else:
            yield engine.filled(empty_copy(self._hollow), model, is_sharded=may_shard and engine.ranks.count > 1)


class Snapshot:
    """A model's trainable weights and buffers, split over the ranks' CPU memory. Every method is collective."""

    def __init__(self, model: torch.nn.Module, ranks: Ranks) -> None:
        weights = ((name, whole) for name, _, whole in whole_weights(model, trained_only=True))
        self.values = ShardedTensorDict(ranks, chain(weights, model.named_buffers()))

    def restore(self, engine: Engine, start: "Snapshot", weight: float) -> None:
        """Set the model to `(1 - weight) * start + weight * self`. Tensors missing from `start` get this snapshot's."""
        trainable = ((name, parameter) for name, parameter in named_weights(engine.model) if parameter.requires_grad)
        for name, tensor in chain(trainable, engine.model.named_buffers()):
            set_whole(tensor, _interpolate(start.values.get(name), self.values[name], weight))
        engine.refresh_master_weights()


def _interpolate(start: torch.Tensor | None, end: torch.Tensor, weight: float) -> torch.Tensor:
    if start is None or weight == 1 or not end.is_floating_point() or start.shape != end.shape:
        return end
    if weight == 0 or torch.equal(start, end):
        return start
    return torch.lerp(start.float(), end.float(), weight)
