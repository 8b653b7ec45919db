"""The penalty (λ/2)·Σ Ω·(θ − θ*)², and the path integral of Synaptic Intelligence."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from replay_trainer.distributed import Ranks
from replay_trainer.distributed.sharded_tensors import ShardedTensorDict, read_sharded, write_sharded
from replay_trainer.distributed.shards import OptimizerShards, Shard

FORMAT_VERSION = 1
# Values worked on at once. An embedding may have a billion, and temporaries should not double that.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**18, 2**26


def _chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    views = [torch.atleast_1d(tensor) for tensor in tensors]
    most = _CPU_CHUNK if views[0].device.type == "cpu" else _ACCELERATOR_CHUNK
    rows = max(most // max(views[0].shape[1:].numel(), 1), 1)
    return zip(*(view.split(rows) for view in views), strict=True)


@dataclass
class Penalty:
    """An importance above `ceiling` counts as that."""

    anchor: torch.Tensor
    importance: torch.Tensor
    ceiling: float | None = None

    def _capped(self, importance: torch.Tensor) -> torch.Tensor:
        return importance if self.ceiling is None else importance.clamp(max=self.ceiling)

    def add_gradient(self, weights: torch.Tensor, gradient: torch.Tensor, strength: float) -> None:
        for now, total, anchor, importance in _chunks(weights, gradient, self.anchor, self.importance):
            total.addcmul_(self._capped(importance), now - anchor, value=strength)

    def measure(self, weights: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        """At λ = 1, the penalty and its gradient's L1 norm; and the L1 norm of the task's `gradient`."""
        sums = torch.zeros(3, device=weights.device)
        for now, task, anchor, importance in _chunks(weights, gradient, self.anchor, self.importance):
            change = now.float() - anchor
            pull = self._capped(importance) * change
            sums += torch.stack([change.mul_(pull).sum() / 2, pull.abs_().sum(), task.abs().sum(dtype=torch.float32)])
        return sums


class PathIntegral:
    """Σ −gradient·update (Zenke et al., arXiv:1703.04200).

    An update is the difference of two distances from the anchor, which saves a copy of the weights.
    """

    def __init__(self, anchor: torch.Tensor) -> None:
        self.anchor, self.total = anchor, torch.zeros_like(anchor, dtype=torch.float32)
        self._gradient: torch.Tensor | None = None

    def before_step(self, weights: torch.Tensor, gradient: torch.Tensor, scale: float = 1.0) -> None:
        """`gradient` is `scale` times the task's. It overflows in half precision, and the step is then skipped."""
        self._gradient = gradient.to(torch.float32, copy=True).div_(scale).nan_to_num_(0, 0, 0)
        self._add(weights, self._gradient, 1)

    def after_step(self, weights: torch.Tensor) -> None:
        if self._gradient is not None:
            self._add(weights, self._gradient, -1)
        self._gradient = None

    def _add(self, weights: torch.Tensor, gradient: torch.Tensor, sign: int) -> None:
        for now, task, anchor, total in _chunks(weights, gradient, self.anchor, self.total):
            total.addcmul_(task, now.float() - anchor, value=sign)

    def importance(self, weights: torch.Tensor, damping: float) -> torch.Tensor:
        """A weight that raised the loss gets 0, since a negative importance would push it away without limit."""
        return self.total.clamp(min=0) / ((weights.float() - self.anchor).square() + damping)


class ShardedPenalty:
    """This rank's `parts` of the anchor, the importance and SI's path. It starts with the weights as they are now."""

    def __init__(self, shards: OptimizerShards, is_uniform: bool, records_path: bool) -> None:
        self.shards, self.strength = shards, 0.0
        self.is_measuring = self.never_overshoots = False
        anchors = {
            name: one.weights.clone(memory_format=torch.contiguous_format) for name, one in shards.by_name.items()
        }
        self.penalties = {
            name: Penalty(
                anchor, anchor.new_ones(()).expand_as(anchor) if is_uniform else torch.zeros_like(anchor).float()
            )
            for name, anchor in anchors.items()
        }
        self.paths = {name: PathIntegral(anchor) for name, anchor in anchors.items() if records_path}
        self.parts = {"anchor": anchors}
        self.parts |= (
            {} if is_uniform else {"importance": {name: one.importance for name, one in self.penalties.items()}}
        )
        self.parts |= {"path": {name: path.total for name, path in self.paths.items()}} if records_path else {}
        self._measures: list[torch.Tensor] = []

    def before_update(self, shard: Shard) -> None:
        """A weight that the step did not use, as an expert may be, is still pulled on."""
        if not (shard.has_gradient or self.strength):
            return
        penalty, weights, gradient, scale = (
            self.penalties[shard.name],
            shard.weights,
            shard.gradient,
            shard.gradient_scale,
        )
        # Under SGD, a step moves a weight by this times its importance, as a share of its distance from the anchor.
        reach = self.never_overshoots and self.strength * shard.learning_rate
        penalty.ceiling = 1 / reach if reach else None
        if self.is_measuring and not shard.is_duplicate:
            self._measures.append(penalty.measure(weights, gradient).to(self.shards.ranks.device))
            self._measures[-1][2] /= scale
        if self.paths:
            self.paths[shard.name].before_step(weights, gradient, scale)
        if self.strength:
            penalty.add_gradient(weights, gradient, self.strength * scale)

    def measures(self) -> list[float]:
        """The step's `Penalty.measure` over the whole model, or zeros if it was not measuring."""
        own, self._measures = self._measures, []
        total = torch.stack(own).sum(0) if own else torch.zeros(3)
        return (self.shards.ranks.sum(total) if self.is_measuring else total).tolist()

    def sgd_reach(self) -> float:
        """How many times its distance from the anchor a step would move the stiffest weight, or 0 unless under SGD."""
        optimizer = self.shards.optimizers[0]
        if "SGD" not in type(optimizer).__name__:
            return 0.0
        rate = max(float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups)
        own = (float(one.importance.max()) for one in self.penalties.values() if one.importance.numel())
        return rate * self.strength * max(self.shards.ranks.gather(max(own, default=0.0)))

    def take(self, values: ShardedTensorDict, prefix: str = "") -> None:
        """And empty them. With the prefix, each is named `part/parameter`. Those that do not train are passed over."""
        for key in list(values):
            (part, _, name), whole = (prefix + key).partition("/"), values.pop(key)
            if name in self.shards.by_name:
                self.parts[part][name].copy_(self.shards.by_name[name].of(whole))

    def whole(self, part: str) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, self.shards.whole(name, self.parts[part].get(name))) for name in self.shards.shapes)

    def path_importance(self, damping: float) -> Iterator[tuple[str, torch.Tensor]]:
        for name in self.shards.shapes:
            shard = self.shards.by_name.get(name)
            yield name, self.shards.whole(name, self.paths[name].importance(shard.weights, damping) if shard else None)

    def write_parts(self, path: Path) -> None:
        """Unsharded, so that the file does not depend on the engine or the number of ranks."""
        shapes = {f"{part}/{name}": shape for part in self.parts for name, shape in self.shards.shapes.items()}
        values = (whole for part in self.parts for _, whole in self.whole(part))
        write_sharded(path, "penalty", FORMAT_VERSION, {}, shapes, values, self.shards.ranks)


def read_parts(path: Path, ranks: Ranks) -> ShardedTensorDict:
    return read_sharded(path, "penalty", FORMAT_VERSION, ranks)[0]
