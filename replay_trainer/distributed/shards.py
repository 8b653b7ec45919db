"""Where each trainable weight lies among the tensors that this rank's optimizer steps."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
import torch.distributed as dist

from replay_trainer.distributed import Ranks, local, named_weights, trainable_shapes

if TYPE_CHECKING:
    from torch.optim import Optimizer


class Piece(NamedTuple):
    """`size` values of a flattened parameter, from `start`, which lie at `offset` in a flattened stepped tensor."""

    tensor: torch.Tensor
    offset: int
    start: int
    size: int
    is_duplicate: bool


class Shard:
    """This rank's part of one trainable parameter, as the optimizer steps it.

    Attributes:
        name: The parameter's.
        is_duplicate: Whether another rank holds the same values, so that a sum over the ranks must leave these out.
        learning_rate: That of the step under way.
        gradient_scale: What `gradient` is too large by in that step. It is 1, unless the optimizer unscales it itself.
    """

    def __init__(self, name: str, piece: Piece) -> None:
        self.name, self.is_duplicate, self._piece = name, piece.is_duplicate, piece
        self.learning_rate, self.gradient_scale = 0.0, 1.0
        self._optimizer: Optimizer | None = None

    @property
    def weights(self) -> torch.Tensor:
        """To read or to change in place. It has the parameter's shape if it is all of it, and may be empty."""
        return self._within(self._piece.tensor)

    @property
    def has_gradient(self) -> bool:
        """False for a parameter that the step did not use, as an expert may be. The optimizer then skips it."""
        return self._piece.tensor.grad is not None

    @property
    def gradient(self) -> torch.Tensor:
        """Within `before_update`: averaged over the ranks, and clipped. Reading a missing one makes it, of zeros."""
        tensor = self._piece.tensor
        if tensor.grad is None:
            tensor.grad = torch.zeros_like(tensor)
        return self._within(tensor.grad)

    def optimizer_state(self, key: str) -> torch.Tensor | None:
        """Such as Adam's `exp_avg_sq`, where the optimizer keeps a value for each weight."""
        values = self._optimizer.state.get(self._piece.tensor, {}).get(key) if self._optimizer else None
        return (
            self._within(values)
            if isinstance(values, torch.Tensor) and values.shape == self._piece.tensor.shape
            else None
        )

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        """The part of a tensor with the parameter's shape that goes with `weights`, as a copy on their device."""
        weights, part = self.weights, whole.reshape(-1).narrow(0, self._piece.start, self._piece.size)
        return part.to(weights.device, copy=True).view(weights.shape)

    def _within(self, tensor: torch.Tensor) -> torch.Tensor:
        own, piece = local(tensor), self._piece
        return own if own.numel() == piece.size else own.view(-1).narrow(0, piece.offset, piece.size)


class OptimizerShards:
    """Made once the engine holds the model. All ranks call each method together."""

    def __init__(self, model: torch.nn.Module, outermost: "Optimizer", ranks: Ranks, user: str) -> None:
        """`outermost` may be an engine's wrapper. `user` is the method to name in a refusal."""
        self.ranks = ranks
        if getattr(outermost, "swap_optimizer", False):
            raise ValueError(f"{user} cannot reach weights that are offloaded to NVMe. Offload to the CPU.")
        innermost = outermost
        while hasattr(innermost, "optimizer"):
            innermost = innermost.optimizer
        # With an offload ratio below 1, ZeRO-3 steps some of the weights with a second optimizer.
        self.optimizers = [found for found in (innermost, getattr(outermost, "backup_optimizer", None)) if found]
        self.shapes = trainable_shapes(model)
        self.by_name: dict[str, Shard] = {}
        self._by_tensor: dict[int, list[Shard]] = {}
        held = {id(parameter) for group in innermost.param_groups for parameter in group["params"]}
        for name, parameter in named_weights(model):
            if name in self.shapes and (place := _place(parameter, outermost, innermost, held, ranks)):
                self.by_name[name] = Shard(name, Piece(*place))
                self._by_tensor.setdefault(id(place[0]), []).append(self.by_name[name])
        own = {name: shard._piece.size for name, shard in self.by_name.items() if not shard.is_duplicate}
        sizes = ranks.sum(torch.tensor([own.get(name, 0) for name in self.shapes])).tolist()
        if missed := [name for (name, shape), n in zip(self.shapes.items(), sizes, strict=True) if n != shape.numel()]:
            raise ValueError(
                f"{user} acts in the optimizer's step, which does not cover {missed[0]} once. Freeze the weights that "
                "it leaves out, or use a standard optimizer, under DDP, FSDP2 or ZeRO stage 1, 2 or 3."
            )

    def stepping(self, optimizer: "Optimizer", arguments: Mapping[str, object]) -> list[Shard]:
        """The shards that this call of `step` is for. DeepSpeed makes one call for each group or subgroup."""
        found, scale = [], _gradient_scale(optimizer, arguments)
        for group in optimizer.param_groups:
            for shard in (shard for tensor in group["params"] for shard in self._by_tensor.get(id(tensor), ())):
                shard.learning_rate, shard.gradient_scale = float(group["lr"] or 0), scale
                shard._optimizer = optimizer
                found.append(shard)
        return found

    def whole(self, name: str, part: torch.Tensor | None) -> torch.Tensor:
        """In float32 on the CPU, from each rank's values for its shard of a parameter, if it has one."""
        values, shard = torch.zeros(self.shapes[name].numel()), self.by_name.get(name)
        if shard and part is not None and not shard.is_duplicate:
            values.narrow(0, shard._piece.start, shard._piece.size).copy_(part.reshape(-1))
        return self.ranks.sum(values).view(self.shapes[name])


def _place(
    parameter: Any, engine: Any, innermost: "Optimizer", held: set[int], ranks: Ranks
) -> tuple[torch.Tensor, int, int, int, bool] | None:
    """The fields of this rank's `Piece` of a parameter. What DeepSpeed adds to it and to optimizers has no types."""
    if hasattr(parameter, "ds_id"):  # ZeRO-3 pads each parameter, and gives every rank an equal part.
        if (position := engine.grad_position.get(engine.get_param_id(parameter))) is None:
            return None
        group, offset, size = position
        start = min(dist.get_rank(parameter.ds_process_group) * size, parameter.ds_numel)
        return engine.fp32_partitioned_groups_flat[group], offset, start, min(size, parameter.ds_numel - start), False
    if (mapping := getattr(parameter, "_hp_mapping", None)) is not None:  # ZeRO-1 and 2 cut a whole group.
        (flat,), part = innermost.param_groups[mapping.param_group_index]["params"], mapping.lp_fragment_address
        return flat, mapping.hp_fragment_address.start, part.start, part.numel, False
    if id(parameter) not in held:
        return None
    if not hasattr(parameter, "device_mesh"):
        return parameter, 0, 0, parameter.numel(), ranks.index > 0
    # FSDP2 cuts by rows. A mesh of two dimensions also has replicas.
    mesh, rows = parameter.device_mesh, len(parameter)
    *replica, shard = mesh.get_coordinate()
    first = min(shard * -(-rows // mesh.shape[-1]), rows)
    return parameter, 0, first * (parameter.numel() // rows), local(parameter).numel(), any(replica)


def _gradient_scale(optimizer: "Optimizer", arguments: Mapping[str, object]) -> float:
    """What the gradients are too large by, where the optimizer unscales them itself.

    A fused torch optimizer divides by its attribute. DeepSpeedCPUAdam multiplies by its argument, which also clips.
    """
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        return float(scale)
    return 1 / float(cast(float, arguments.get("grad_scale", 1.0)))
