"""Data-parallel training. This is the only package that distinguishes DDP, DeepSpeed ZeRO and FSDP2.

A function marked "collective" must be called by all ranks, in the same order.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial

from replay_trainer.scoped import patched

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule
    from transformers import TrainingArguments

Job = TypeVar("Job")
Result = TypeVar("Result")
# The attribute of a placeholder parameter, whose value is stored elsewhere. It holds a collective function that takes
# the parameter and returns its full value.
FETCH = "_replay_fetch"


@dataclass(frozen=True)
class Ranks:
    """A group of processes and its collective operations. The default is this process alone."""

    index: int = 0
    count: int = 1
    device: torch.device | None = None

    def gather(self, value: Result) -> list[Result]:
        """Return every rank's `value`, in rank order."""
        if self.count == 1:
            return [value]
        values = [value] * self.count
        dist.all_gather_object(values, value)
        return values

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Return the elementwise sum of `values` over the ranks."""
        if self.count == 1:
            return values
        total = values.to(self.device, copy=True)
        dist.all_reduce(total)
        return total.to(values.device)

    def from_first(self, tensor: torch.Tensor) -> torch.Tensor:
        """Broadcast rank 0's tensor. The result is on the CPU, unless there was nothing to send.

        On the other ranks, only the shape and dtype of `tensor` matter.
        """
        if self.count == 1 or not tensor.numel():
            return tensor.detach()
        buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
        if self.index == 0:
            buffer.copy_(tensor.detach())
        dist.broadcast(buffer.view(-1).view(torch.uint8), 0)
        return buffer.cpu()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank if the block raises on any, so that no rank hangs. The block must run no collective."""
        try:
            yield
        except Exception as error:
            self.gather((isinstance(error, ValueError), f"Rank {self.index} failed: {type(error).__name__}: {error}"))
            raise
        failures: list[tuple[bool, str] | None] = self.gather(None)
        for is_bad_input, message in filter(None, failures):
            raise (ValueError if is_bad_input else RuntimeError)(message)

    def map(self, work: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
        """Split the jobs among the ranks, and return all the results on every rank.

        A sharded model needs the same number of forward passes on each rank, so a rank with no job left repeats the
        last job.
        """
        starts = range(0, len(jobs), self.count)
        own = [work(jobs[min(start + self.index, len(jobs) - 1)]) for start in starts]
        return self.interleave(own)[: len(jobs)]

    def map_own(self, work: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
        """Run this rank's own jobs and return their results. The last job is repeated until all ranks have finished."""
        rounds = range(max(self.gather(len(jobs))))
        return [work(jobs[min(index, len(jobs) - 1)]) for index in rounds][: len(jobs)]

    def interleave(self, own: Sequence[Result]) -> list[Result]:
        """Return the full list, given that each rank holds `full[index::count]`."""
        parts = self.gather(own)
        return [parts[index % self.count][index // self.count] for index in range(sum(map(len, parts)))]


def ranks_of(args: "TrainingArguments") -> Ranks:
    return Ranks(args.process_index, args.world_size, args.device)


def is_zero3(args: "TrainingArguments | None") -> bool:
    plugin = getattr(args, "deepspeed_plugin", None)
    return plugin is not None and plugin.zero_stage == 3


def is_sharded(model: torch.nn.Module) -> bool:
    """Return whether the model's weights are split over the ranks, or must be fetched by a collective."""
    if any(hasattr(parameter, "ds_id") or hasattr(parameter, FETCH) for parameter in model.parameters()):
        return True
    return bool(_fsdp_modules(model))


def _fsdp_modules(model: torch.nn.Module) -> list["FSDPModule"]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)] if fsdp else []


def is_fsdp_unit(module: torch.nn.Module) -> bool:
    """Return whether `fully_shard` was applied to this module itself."""
    return any(found is module for found in _fsdp_modules(module))


def reshard(model: torch.nn.Module) -> None:
    """Free the gathered weights that FSDP2 keeps for a backward pass. Until then they hide the sharded parameters."""
    for module in _fsdp_modules(model):
        module.reshard()


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    """Return the model without its `torch.compile` wrapper."""
    return getattr(model, "_orig_mod", model)


def input_device(model: torch.nn.Module) -> torch.device:
    """Return the device for the model's inputs. Offloaded weights are skipped, since their hooks move the inputs."""
    return next((found.device for found in model.parameters() if not found.is_meta), torch.device("cpu"))


def named_weights(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Parameter]]:
    """Yield the parameters that the optimizer holds, under the names they had before FSDP2 wrapped any layer."""
    reshard(model)
    for name, parameter in uncompiled(model).named_parameters():
        yield name.replace("._checkpoint_wrapped_module", "").replace("._orig_mod", ""), parameter


def whole_shape(parameter: torch.Tensor) -> torch.Size:
    """Return the unsharded shape of a parameter."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def trainable_shapes(model: torch.nn.Module) -> dict[str, torch.Size]:
    """Return the unsharded shape of each trainable parameter, by name."""
    return {name: whole_shape(found) for name, found in named_weights(model) if found.requires_grad}


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a tensor, detached and sharing its memory."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def local_weights(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Yield this rank's shard of each parameter."""
    return (local(getattr(parameter, "ds_tensor", parameter)) for _, parameter in named_weights(model))


def replaced_forward(layer: torch.nn.Module, forward: Callable[..., object]) -> AbstractContextManager[None]:
    """Temporarily replace a layer's `forward`, keeping the hooks with which ZeRO-3 or `device_map` load its weights."""
    attribute = "_old_forward" if hasattr(layer, "_hf_hook") else "forward"
    return patched(layer, **{attribute: forward})


def with_gathered(
    layer: torch.nn.Linear,
    work: Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], Result],
    hidden: torch.Tensor,
) -> Result:
    """Return `work(hidden, weight, bias)` with the output layer's unsharded weight and bias.

    Call this right after the model's forward pass.
    """
    # ZeRO-3 and offloading provide the weights only during the layer's own call.
    if hasattr(layer.weight, "ds_id") or layer.weight.is_meta:
        with replaced_forward(layer, lambda states: work(states, layer.weight, layer.bias)):
            return layer(hidden if layer.weight.is_meta else hidden.to(layer.weight.device))
    hidden = hidden.to(layer.weight.device)
    # FSDP2 keeps the last layers gathered, and calling one of them alone would corrupt its state.
    weight = _full_tensor(layer.weight, hidden.dtype)
    bias = None if layer.bias is None else _full_tensor(layer.bias, hidden.dtype)
    return work(hidden, weight, bias)


def _full_tensor(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    return tensor.full_tensor(grad_placements=[Partial("avg")] * tensor.device_mesh.ndim).to(dtype)


def declare_direct_use(model: torch.nn.Module, layer: torch.nn.Module) -> None:
    """Tell ZeRO-3 that the model's forward reads a layer's weights without calling the layer, as TRL's loss does.

    ZeRO-3 detects this itself only if the weights are not gathered when first read, and after an evaluation it
    prefetches them.
    """
    for parameter in layer.parameters():
        if hasattr(parameter, "ds_id"):
            import deepspeed

            deepspeed.zero.register_external_parameter(model, parameter)


def parameter_count(model: torch.nn.Module) -> int:
    return sum(whole_shape(parameter).numel() for parameter in model.parameters())
