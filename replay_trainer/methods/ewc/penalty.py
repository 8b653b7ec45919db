"""The penalty (λ/2)·Σ Ω·(θ − θ*)², and the path integral of Synaptic Intelligence."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from replay_trainer.distributed import Ranks
from replay_trainer.distributed.sharded_tensors import ShardedTensorDict, read_sharded, write_sharded
from replay_trainer.distributed.shards import OptimizerShards, Shard

FORMAT_VERSION = 1
# Values processed at once. An embedding may have a billion, and temporary tensors should not double that.
_CPU_CHUNK = 2**18
_ACCELERATOR_CHUNK = 2**26


def _chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Split tensors of one shape along their first axis, and return the matching views together."""
    views = [torch.atleast_1d(tensor) for tensor in tensors]
    chunk_size = _CPU_CHUNK if views[0].device.type == "cpu" else _ACCELERATOR_CHUNK
    rows = max(chunk_size // max(views[0].shape[1:].numel(), 1), 1)
    return zip(*(view.split(rows) for view in views), strict=True)


@dataclass
class Penalty:
    """The penalty on one tensor of weights. Its importance is clamped to `ceiling`, if that is set."""

    anchor: torch.Tensor
    importance: torch.Tensor
    ceiling: float | None = None

    def _capped(self, importance: torch.Tensor) -> torch.Tensor:
        return importance if self.ceiling is None else importance.clamp(max=self.ceiling)

    def add_gradient(self, weights: torch.Tensor, gradient: torch.Tensor, strength: float) -> None:
        """Add the penalty's gradient at λ = `strength` to `gradient`, in place."""
        for current, total, anchor, importance in _chunks(weights, gradient, self.anchor, self.importance):
            total.addcmul_(self._capped(importance), current - anchor, value=strength)

    def measure(self, weights: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        """Return the penalty and its gradient's L1 norm, both at λ = 1, and the L1 norm of the task's `gradient`."""
        sums = torch.zeros(3, device=weights.device)
        for current, task, anchor, importance in _chunks(weights, gradient, self.anchor, self.importance):
            change = current.float() - anchor
            pull = self._capped(importance) * change
            sums += torch.stack([change.mul_(pull).sum() / 2, pull.abs_().sum(), task.abs().sum(dtype=torch.float32)])
        return sums


class PathIntegral:
    """Σ −gradient·update (Zenke et al., arXiv:1703.04200).

    An update is the difference of two distances from the anchor, which saves a copy of the weights.
    """

    def __init__(self, anchor: torch.Tensor) -> None:
        self.anchor = anchor
        self.total = torch.zeros_like(anchor, dtype=torch.float32)
        self._gradient: torch.Tensor | None = None

    def before_step(self, weights: torch.Tensor, gradient: torch.Tensor, scale: float = 1.0) -> None:
        """Add the first of the step's two terms, and keep the gradient for `after_step`.

        `gradient` is `scale` times the task's. Values that overflowed count as 0, since the step is then skipped.
        """
        self._gradient = gradient.to(torch.float32, copy=True).div_(scale).nan_to_num_(0, 0, 0)
        self._add(weights, self._gradient, 1)

    def after_step(self, weights: torch.Tensor) -> None:
        if self._gradient is not None:
            self._add(weights, self._gradient, -1)
        self._gradient = None

    def _add(self, weights: torch.Tensor, gradient: torch.Tensor, sign: int) -> None:
        for current, task, anchor, total in _chunks(weights, gradient, self.anchor, self.total):
            total.addcmul_(task, current.float() - anchor, value=sign)

    def importance(self, weights: torch.Tensor, damping: float) -> torch.Tensor:
        """Return SI's importance: the path integral over the squared total change plus `damping`.

        A weight that raised the loss gets 0, since a negative importance would push it away without limit.
        """
        return self.total.clamp(min=0) / ((weights.float() - self.anchor).square() + damping)


class ShardedPenalty:
    """This rank's shards of the penalty. The anchor starts as a copy of the present weights.

    Attributes:
        parts: The tensors of the "anchor", the "importance" and SI's "path", each by parameter name.
        strength: λ.
        is_measuring: Whether this step collects the figures that `measures` returns.
        prevents_overshoot: Cap the importance, so that an SGD step moves no weight past its anchor.
    """

    def __init__(self, shards: OptimizerShards, is_uniform: bool, records_path: bool) -> None:
        self.shards = shards
        self.strength = 0.0
        self.is_measuring = False
        self.prevents_overshoot = False
        self.penalties: dict[str, Penalty] = {}
        self.paths: dict[str, PathIntegral] = {}
        self._measures: list[torch.Tensor] = []
        for name, shard in shards.by_name.items():
            anchor = shard.weights.clone(memory_format=torch.contiguous_format)
            importance = anchor.new_ones(()).expand_as(anchor) if is_uniform else torch.zeros_like(anchor).float()
            self.penalties[name] = Penalty(anchor, importance)
            if records_path:
                self.paths[name] = PathIntegral(anchor)

        self.parts = {"anchor": {name: penalty.anchor for name, penalty in self.penalties.items()}}
        if not is_uniform:
            self.parts["importance"] = {name: penalty.importance for name, penalty in self.penalties.items()}
        if records_path:
            self.parts["path"] = {name: path.total for name, path in self.paths.items()}

    def before_update(self, shard: Shard) -> None:
        """Add the penalty's gradient to a shard's, even if the step did not use those weights, as with an expert."""
        if not (shard.has_gradient or self.strength):
            return
        penalty = self.penalties[shard.name]
        weights, gradient, scale = shard.weights, shard.gradient, shard.gradient_scale
        penalty.ceiling = None
        if self.prevents_overshoot:
            # Under SGD, a step moves a weight by this times its importance, as a share of its distance from the anchor.
            step_size = self.strength * shard.learning_rate
            if step_size:
                penalty.ceiling = 1 / step_size
        if self.is_measuring and not shard.is_duplicate:
            measure = penalty.measure(weights, gradient).to(self.shards.ranks.device)
            measure[2] /= scale  # The task's gradient still has the loss scale.
            self._measures.append(measure)
        if self.paths:
            self.paths[shard.name].before_step(weights, gradient, scale)
        if self.strength:
            penalty.add_gradient(weights, gradient, self.strength * scale)

    def measures(self) -> list[float]:
        """Return the step's `Penalty.measure` summed over the whole model, or zeros unless `is_measuring`."""
        total = torch.stack(self._measures).sum(0) if self._measures else torch.zeros(3)
        self._measures = []
        return (self.shards.ranks.sum(total) if self.is_measuring else total).tolist()

    def largest_sgd_step(self) -> float:
        """Return the penalty's largest SGD step, over that weight's distance from the anchor, or 0 without SGD."""
        optimizer = self.shards.optimizers[0]
        if "SGD" not in type(optimizer).__name__:
            return 0.0
        rate = max(float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups)
        maxima = (float(penalty.importance.max()) for penalty in self.penalties.values() if penalty.importance.numel())
        return rate * self.strength * max(self.shards.ranks.gather(max(maxima, default=0.0)))

    def load_parts(self, values: ShardedTensorDict, prefix: str = "") -> None:
        """Copy this rank's shards of `values` into `parts`, and empty `values` to free its memory.

        Each key, after `prefix`, has the form `part/parameter`. Parameters that do not train are skipped.
        """
        for key in list(values):
            part, _, name = (prefix + key).partition("/")
            unsharded = values.pop(key)
            if name in self.shards.by_name:
                self.parts[part][name].copy_(self.shards.by_name[name].of(unsharded))

    def whole(self, part: str) -> Iterator[tuple[str, torch.Tensor]]:
        """Gather one of the `parts` from all ranks, a parameter at a time."""
        return ((name, self.shards.whole(name, self.parts[part].get(name))) for name in self.shards.shapes)

    def path_importance(self, damping: float) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield SI's importance for each parameter, gathered from all ranks."""
        for name in self.shards.shapes:
            shard = self.shards.by_name.get(name)
            yield name, self.shards.whole(name, self.paths[name].importance(shard.weights, damping) if shard else None)

    def write_parts(self, path: Path) -> None:
        """Save the `parts` unsharded, so that the file does not depend on the engine or the number of ranks."""
        shapes = {f"{part}/{name}": shape for part in self.parts for name, shape in self.shards.shapes.items()}
        values = (whole for part in self.parts for _, whole in self.whole(part))
        write_sharded(path, "penalty", FORMAT_VERSION, {}, shapes, values, self.shards.ranks)


def read_parts(path: Path, ranks: Ranks) -> ShardedTensorDict:
    return read_sharded(path, "penalty", FORMAT_VERSION, ranks)[0]
