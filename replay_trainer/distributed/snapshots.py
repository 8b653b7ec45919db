"""A model's weights beside the engine's own: to take gradients of, or to go back to."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch

from replay_trainer.distributed import Ranks, is_sharded, named_weights, uncompiled
from replay_trainer.distributed.copies import hollow_copy, set_whole, whole_weights
from replay_trainer.distributed.engine import Engine
from replay_trainer.distributed.spread import Spread


class Replica:
    """Gives a model to take gradients of, with the present weights. Made before an engine holds the model."""

    def __init__(self, model: torch.nn.Module, engine: Engine) -> None:
        self.engine = engine
        self._hollow = hollow_copy(uncompiled(model)) if engine.takes_weights or is_sharded(model) else None

    @contextmanager
    def of(self, model: torch.nn.Module, may_shard: bool = False) -> Iterator[torch.nn.Module]:
        """On this rank's device, and whole unless it `may_shard`. All ranks call it together."""
        model, engine = uncompiled(model), self.engine
        if self._hollow is None:
            with engine.ready_to_score(model) as ready:
                yield ready
        else:
            yield engine.filled(hollow_copy(self._hollow), model, is_sharded=may_shard and engine.ranks.count > 1)


class Snapshot:
    """A model's trainable weights and its buffers, spread over the ranks' CPUs. All call each method together."""

    def __init__(self, model: torch.nn.Module, ranks: Ranks) -> None:
        weights = ((name, whole) for name, _, whole in whole_weights(model, trained_only=True))
        self.values = Spread(ranks, chain(weights, model.named_buffers()))

    def restore(self, engine: Engine, start: "Snapshot", weight: float) -> None:
        """Give the model (1 - weight) * start + weight * these. What `start` lacks is restored as it is here."""
        trainable = ((name, found) for name, found in named_weights(engine.model) if found.requires_grad)
        for name, tensor in chain(trainable, engine.model.named_buffers()):
            set_whole(tensor, _between(start.values.get(name), self.values[name], weight))
        engine.refresh_master_weights()


def _between(start: torch.Tensor | None, end: torch.Tensor, weight: float) -> torch.Tensor:
    if start is None or weight == 1 or not end.is_floating_point() or start.shape != end.shape:
        return end
    return start if weight == 0 or torch.equal(start, end) else torch.lerp(start.float(), end.float(), weight)
