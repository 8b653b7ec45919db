"""Where each trainable weight lies among the tensors that this rank's optimizer steps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from replay_trainer.distributed import Ranks, local, named_weights, trainable_shapes


class Piece(NamedTuple):
    """`size` values of a flattened parameter, from `start`, which lie at `offset` in a flattened stepped tensor."""

    tensor: int
    offset: int
    start: int
    size: int
    is_duplicate: bool


class OptimizerShards:
    """Made once the engine holds the model. All ranks call each method together.

    A list of `shards` has one tensor for each of `tensors`, shaped like its local part. Only the first rank holds
    `whole` values, which are by parameter name.
    """

    def __init__(self, trainer: Any, ranks: Ranks) -> None:
        self.ranks = ranks
        engine = trainer.model_wrapped.optimizer if trainer.is_deepspeed_enabled else trainer.optimizer
        if getattr(engine, "swap_optimizer", False):
            raise ValueError("A penalty cannot reach weights that are offloaded to NVMe. Offload to the CPU.")
        innermost = engine
        while hasattr(innermost, "optimizer"):
            innermost = innermost.optimizer
        # With an offload ratio below 1, ZeRO-3 steps some of the weights with a second optimizer.
        self.optimizers = [found for found in (innermost, getattr(engine, "backup_optimizer", None)) if found]
        self.tensors: list[torch.Tensor] = []
        self.index: dict[int, int] = {}
        self.shapes = trainable_shapes(trainer.model)
        self._pieces: dict[str, Piece] = {}
        held = {id(parameter) for group in innermost.param_groups for parameter in group["params"]}
        for name, parameter in named_weights(trainer.model):
            if name in self.shapes and (found := _place(parameter, engine, innermost, held, ranks)):
                tensor, offset, start, size, is_duplicate = found
                if id(tensor) not in self.index:
                    self.index[id(tensor)] = len(self.tensors)
                    self.tensors.append(tensor)
                self._pieces[name] = Piece(self.index[id(tensor)], offset, start, size, is_duplicate)
        self._check_cover()

    def _check_cover(self) -> None:
        own = {name: piece.size for name, piece in self._pieces.items() if not piece.is_duplicate}
        sizes = self.ranks.sum(torch.tensor([own.get(name, 0) for name in self.shapes])).tolist()
        if missed := [name for (name, shape), n in zip(self.shapes.items(), sizes, strict=True) if n != shape.numel()]:
            raise ValueError(
                f"The penalty acts in the optimizer's step, which does not cover {missed[0]} once. Freeze the weights "
                "that it leaves out, or use a standard optimizer, under DDP, FSDP2 or ZeRO stage 1, 2 or 3."
            )

    def weights(self) -> list[torch.Tensor]:
        return [local(tensor) for tensor in self.tensors]

    def stepping(self, optimizer: Any) -> Iterator[int]:
        """Which of `tensors` this call of `step` is for. DeepSpeed makes one call for each group or subgroup."""
        held = (id(tensor) for group in optimizer.param_groups for tensor in group["params"])
        return (self.index[key] for key in held if key in self.index)

    def total(self, parts: torch.Tensor) -> torch.Tensor:
        """The sum over the whole model of a row of figures for each of `tensors`."""
        counted = sorted({piece.tensor for piece in self._pieces.values() if not piece.is_duplicate})
        return self.ranks.sum(parts[counted].sum(0))

    def scatter(self, whole: Mapping[str, torch.Tensor], shards: Sequence[torch.Tensor]) -> None:
        """Overwrite `shards`, which must be contiguous, with the parameters that the first rank's `whole` names."""
        for name in self.ranks.gather([name for name in self.shapes if name in whole])[0]:
            values = whole[name].flatten().float() if self.ranks.index == 0 else torch.empty(self.shapes[name].numel())
            if self.ranks.count > 1:
                dist.broadcast(values := values.to(self.ranks.device), 0)
            if piece := self._pieces.get(name):
                shards[piece.tensor].view(-1).narrow(0, piece.offset, piece.size).copy_(
                    values.narrow(0, piece.start, piece.size)
                )

    def gather(self, shards: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        whole = {}
        for name, shape in self.shapes.items():
            values, piece = torch.zeros(shape.numel()), self._pieces.get(name)
            if piece and not piece.is_duplicate:
                values.narrow(0, piece.start, piece.size).copy_(
                    shards[piece.tensor].reshape(-1).narrow(0, piece.offset, piece.size)
                )
            values = self.ranks.sum(values)
            if self.ranks.index == 0:
                whole[name] = values.view(shape)
        return whole


def _place(
    parameter: Any, engine: Any, innermost: Any, held: set[int], ranks: Ranks
) -> tuple[torch.Tensor, int, int, int, bool] | None:
    """The stepped tensor that holds this rank's part of a parameter, and the rest of its `Piece`."""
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


def gradient_scale(optimizer: Any, step_arguments: Mapping[str, Any]) -> Any:
    """What the gradients are too large by, where the optimizer unscales them itself.

    A fused torch optimizer divides by its attribute. DeepSpeedCPUAdam multiplies by its argument, which also clips.
    """
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        return float(scale)
    return 1 / step_arguments.get("grad_scale", 1.0)
