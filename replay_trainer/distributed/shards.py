"""Locates each trainable parameter within the tensors that this rank's optimizer updates."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
import torch.distributed as dist

from replay_trainer.distributed import Ranks, local, named_weights, trainable_shapes

if TYPE_CHECKING:
    from torch.optim import Optimizer


class Piece(NamedTuple):
    """The location of this rank's part of a parameter.

    Attributes:
        tensor: The tensor that the optimizer updates.
        offset: Where the part begins in the flattened `tensor`.
        start: Where the part begins in the flattened full parameter.
        size: The number of values in the part.
        is_duplicate: Whether another rank holds the same values.
    """

    tensor: torch.Tensor
    offset: int
    start: int
    size: int
    is_duplicate: bool


class Shard:
    """This rank's part of one trainable parameter, as the optimizer updates it.

    Attributes:
        name: The parameter's name.
        is_duplicate: Whether another rank holds the same values, so that a sum over the ranks must leave these out.
        learning_rate: The learning rate of the current step.
        gradient_scale: Divide `gradient` by this to get the true gradient. It is 1 unless the optimizer unscales
            gradients itself.
    """

    def __init__(self, name: str, piece: Piece) -> None:
        self.name = name
        self.is_duplicate = piece.is_duplicate
        self.learning_rate = 0.0
        self.gradient_scale = 1.0
        self._piece = piece
        self._optimizer: Optimizer | None = None

    @property
    def weights(self) -> torch.Tensor:
        """The shard's weights, to read or change in place. May be empty. An unsplit parameter keeps its shape."""
        return self._narrow(self._piece.tensor)

    @property
    def has_gradient(self) -> bool:
        """False if the step did not use the parameter, such as an idle expert. The optimizer then skips it."""
        return self._piece.tensor.grad is not None

    @property
    def gradient(self) -> torch.Tensor:
        """The shard's gradient. In `before_update` it is already averaged over the ranks and clipped.

        Reading a missing gradient creates one of zeros.
        """
        tensor = self._piece.tensor
        if tensor.grad is None:
            tensor.grad = torch.zeros_like(tensor)
        return self._narrow(tensor.grad)

    def optimizer_state(self, key: str) -> torch.Tensor | None:
        """Return the shard's part of a per-weight optimizer state, such as Adam's `exp_avg_sq`, or None."""
        values = self._optimizer.state.get(self._piece.tensor, {}).get(key) if self._optimizer else None
        if isinstance(values, torch.Tensor) and values.shape == self._piece.tensor.shape:
            return self._narrow(values)
        return None

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        """Return the part of a parameter-shaped tensor that corresponds to `weights`, as a copy on the same device."""
        weights = self.weights
        part = whole.reshape(-1).narrow(0, self._piece.start, self._piece.size)
        return part.to(weights.device, copy=True).view(weights.shape)

    def _narrow(self, tensor: torch.Tensor) -> torch.Tensor:
        values = local(tensor)
        if values.numel() == self._piece.size:
            return values
        return values.view(-1).narrow(0, self._piece.offset, self._piece.size)


def innermost_optimizers(outermost: "Optimizer") -> list["Optimizer"]:
    """Return the optimizers that step the weights, inside any engine's wrappers."""
    innermost = outermost
    while hasattr(innermost, "optimizer"):
        innermost = innermost.optimizer
    # With an offload ratio below 1, ZeRO-3 steps some of the weights with a second optimizer.
    backup = getattr(outermost, "backup_optimizer", None)
    return [optimizer for optimizer in (innermost, backup) if optimizer]


class OptimizerShards:
    """This rank's shards of all trainable parameters. Create it after the engine has wrapped the model.

    All ranks call each method together.
    """

    def __init__(self, model: torch.nn.Module, outermost: "Optimizer", ranks: Ranks, user: str) -> None:
        """`outermost` is the optimizer, possibly in an engine's wrapper. `user` is the method to name in an error."""
        self.ranks = ranks
        if getattr(outermost, "swap_optimizer", False):
            raise ValueError(f"{user} cannot reach weights that are offloaded to NVMe. Offload to the CPU.")
        self.optimizers = innermost_optimizers(outermost)
        innermost = self.optimizers[0]
        self.shapes = trainable_shapes(model)
        self.by_name: dict[str, Shard] = {}
        self._by_tensor: dict[int, list[Shard]] = {}
        optimized_ids = {id(parameter) for group in innermost.param_groups for parameter in group["params"]}
        for name, parameter in named_weights(model):
            piece = _locate(parameter, outermost, innermost, optimized_ids, ranks) if name in self.shapes else None
            if piece is not None:
                self.by_name[name] = Shard(name, piece)
                self._by_tensor.setdefault(id(piece.tensor), []).append(self.by_name[name])
        local_sizes = {name: shard._piece.size for name, shard in self.by_name.items() if not shard.is_duplicate}
        sizes = ranks.sum(torch.tensor([local_sizes.get(name, 0) for name in self.shapes])).tolist()
        missed = [name for name, size in zip(self.shapes, sizes, strict=True) if size != self.shapes[name].numel()]
        if missed:
            raise ValueError(
                f"{user} acts in the optimizer's step, which does not cover {missed[0]} exactly once. Freeze the "
                "weights that the optimizer leaves out, or use a standard optimizer, under DDP, FSDP2 or ZeRO stage "
                "1, 2 or 3."
            )

    def stepping(self, optimizer: "Optimizer", arguments: Mapping[str, object]) -> list[Shard]:
        """Return the shards that one call of `optimizer.step(**arguments)` updates, with their step attributes set.

        DeepSpeed makes one such call for each parameter group or subgroup.
        """
        shards = []
        scale = _gradient_scale(optimizer, arguments)
        for group in optimizer.param_groups:
            for tensor in group["params"]:
                for shard in self._by_tensor.get(id(tensor), ()):
                    shard.learning_rate = float(group["lr"] or 0)
                    shard.gradient_scale = scale
                    shard._optimizer = optimizer
                    shards.append(shard)
        return shards

    def whole(self, name: str, part: torch.Tensor | None) -> torch.Tensor:
        """Assemble a parameter-shaped float32 CPU tensor from each rank's `part`, which is None if it has no shard."""
        values = torch.zeros(self.shapes[name].numel())
        shard = self.by_name.get(name)
        if shard and part is not None and not shard.is_duplicate:
            values.narrow(0, shard._piece.start, shard._piece.size).copy_(part.reshape(-1))
        return self.ranks.sum(values).view(self.shapes[name])


def _locate(parameter: Any, engine: Any, innermost: "Optimizer", optimized_ids: set[int], ranks: Ranks) -> Piece | None:
    """Return this rank's `Piece` of a parameter, or None if its optimizer has none.

    `parameter` and `engine` are `Any` because DeepSpeed's attributes are untyped.
    """
    if hasattr(parameter, "ds_id"):  # ZeRO-3 pads each parameter, and gives every rank an equal part.
        position = engine.grad_position.get(engine.get_param_id(parameter))
        if position is None:
            return None
        group, offset, padded_size = position
        start = min(dist.get_rank(parameter.ds_process_group) * padded_size, parameter.ds_numel)
        size = min(padded_size, parameter.ds_numel - start)
        return Piece(engine.fp32_partitioned_groups_flat[group], offset, start, size, is_duplicate=False)

    mapping = getattr(parameter, "_hp_mapping", None)
    if mapping is not None:  # ZeRO-1 and 2 flatten a whole parameter group, and split that.
        (flat,) = innermost.param_groups[mapping.param_group_index]["params"]
        fragment = mapping.lp_fragment_address
        return Piece(flat, mapping.hp_fragment_address.start, fragment.start, fragment.numel, is_duplicate=False)

    if id(parameter) not in optimized_ids:
        return None
    if not hasattr(parameter, "device_mesh"):
        return Piece(parameter, 0, 0, parameter.numel(), is_duplicate=ranks.index > 0)

    # FSDP2 splits by rows. A two-dimensional mesh also has replicas.
    mesh = parameter.device_mesh
    rows = len(parameter)
    *replica, shard = mesh.get_coordinate()
    first_row = min(shard * math.ceil(rows / mesh.shape[-1]), rows)
    start = first_row * (parameter.numel() // rows)
    return Piece(parameter, 0, start, local(parameter).numel(), is_duplicate=any(replica))


def _gradient_scale(optimizer: "Optimizer", arguments: Mapping[str, object]) -> float:
    """Return the factor by which the gradients are still scaled, if the optimizer unscales them itself.

    A fused torch optimizer divides by its `grad_scale` attribute. DeepSpeedCPUAdam multiplies by its `grad_scale`
    argument, which includes clipping.
    """
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        return float(scale)
    return 1 / float(cast(float, arguments.get("grad_scale", 1.0)))
