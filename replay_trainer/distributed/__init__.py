"""The only code that knows DDP from ZeRO from FSDP2."""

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
# Names the attribute of a parameter that does not hold its own value: a function that all ranks call with it, for that.
FETCH = "_replay_fetch"


@dataclass(frozen=True)
class Ranks:
    """The processes that share a piece of work. The default is this process alone."""

    index: int = 0
    count: int = 1
    device: torch.device | None = None

    def gather(self, value: Result) -> list[Result]:
        if self.count == 1:
            return [value]
        values = [value] * self.count
        dist.all_gather_object(values, value)
        return values

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        if self.count == 1:
            return values
        total = values.to(self.device, copy=True)
        dist.all_reduce(total)
        return total.to(values.device)

    def from_first(self, tensor: torch.Tensor) -> torch.Tensor:
        """The first rank's value, on the CPU if it had to be sent. The others' need only its shape and dtype."""
        if self.count == 1 or not tensor.numel():
            return tensor.detach()
        sent = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
        dist.broadcast((sent.copy_(tensor.detach()) if self.index == 0 else sent).view(-1).view(torch.uint8), 0)
        return sent.cpu()

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error on one rank is raised on all, so that none waits for it. The block must hold no collective."""
        try:
            yield
        except Exception as error:
            self.gather((isinstance(error, ValueError), f"Rank {self.index} failed: {type(error).__name__}: {error}"))
            raise
        failures: list[tuple[bool, str] | None] = self.gather(None)
        for is_bad_input, message in filter(None, failures):
            raise (ValueError if is_bad_input else RuntimeError)(message)

    def map(self, work: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
        """Deal out the jobs and give every rank all the results.

        A sharded model needs equally many forwards everywhere, so a rank with no job left repeats the last one.
        """
        starts = range(0, len(jobs), self.count)
        own = [work(jobs[min(start + self.index, len(jobs) - 1)]) for start in starts]
        return self.interleave(own)[: len(jobs)]

    def map_own(self, work: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
        """Do this rank's own jobs, and repeat the last for as long as another rank is still working."""
        rounds = range(max(self.gather(len(jobs))))
        return [work(jobs[min(index, len(jobs) - 1)]) for index in rounds][: len(jobs)]

    def interleave(self, own: Sequence[Result]) -> list[Result]:
        """The whole list, from each rank's `whole[index::count]`."""
        parts = self.gather(own)
        return [parts[index % self.count][index // self.count] for index in range(sum(map(len, parts)))]


def ranks_of(args: "TrainingArguments") -> Ranks:
    return Ranks(args.process_index, args.world_size, args.device)


def is_zero3(args: "TrainingArguments | None") -> bool:
    plugin = getattr(args, "deepspeed_plugin", None)
    return plugin is not None and plugin.zero_stage == 3


def is_sharded(model: torch.nn.Module) -> bool:
    marks = (hasattr(parameter, "ds_id") or hasattr(parameter, FETCH) for parameter in model.parameters())
    return any(marks) or bool(_fsdp_modules(model))


def _fsdp_modules(model: torch.nn.Module) -> list["FSDPModule"]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)] if fsdp else []


def is_fsdp_unit(module: torch.nn.Module) -> bool:
    return any(found is module for found in _fsdp_modules(module))


def reshard(model: torch.nn.Module) -> None:
    """FSDP2 keeps the last layers gathered for a backward pass. Without one, they would hide the shards."""
    for module in _fsdp_modules(model):
        module.reshard()


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    """The model inside `torch.compile`."""
    return getattr(model, "_orig_mod", model)


def input_device(model: torch.nn.Module) -> torch.device:
    """Where its inputs go. Offloaded weights are on no device, and their hooks move the inputs."""
    return next((found.device for found in model.parameters() if not found.is_meta), torch.device("cpu"))


def named_weights(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Parameter]]:
    """The parameters as the optimizer holds them, by the names that they had before FSDP2 wrapped any layer."""
    reshard(model)
    for name, parameter in uncompiled(model).named_parameters():
        yield name.replace("._checkpoint_wrapped_module", "").replace("._orig_mod", ""), parameter


def whole_shape(parameter: torch.Tensor) -> torch.Size:
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def trainable_shapes(model: torch.nn.Module) -> dict[str, torch.Size]:
    """Of the whole parameters, however they are sharded."""
    return {name: whole_shape(found) for name, found in named_weights(model) if found.requires_grad}


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The part of a tensor that this process holds, sharing its memory."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def local_weights(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    """The part of each parameter that this process holds."""
    return (local(getattr(parameter, "ds_tensor", parameter)) for _, parameter in named_weights(model))


def computing(layer: torch.nn.Module, forward: Callable[..., object]) -> AbstractContextManager[None]:
    """Has the layer compute something else, inside the hooks by which an engine or `device_map` brings its weights."""
    return patched(layer, **{"_old_forward" if hasattr(layer, "_hf_hook") else "forward": forward})


def with_gathered(
    layer: torch.nn.Linear,
    work: Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], Result],
    hidden: torch.Tensor,
) -> Result:
    """Call `work` with `hidden` and the output layer's whole weight and bias, just after the model's forward pass."""
    if hasattr(layer.weight, "ds_id") or layer.weight.is_meta:  # They are there only within the layer's call.
        with computing(layer, lambda states: work(states, layer.weight, layer.bias)):
            return layer(hidden if layer.weight.is_meta else hidden.to(layer.weight.device))
    hidden = hidden.to(layer.weight.device)
    # FSDP2 keeps the last layers gathered, and calling one of them alone would upset its bookkeeping.
    return work(
        hidden, _whole(layer.weight, hidden.dtype), None if layer.bias is None else _whole(layer.bias, hidden.dtype)
    )


def _whole(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    return tensor.full_tensor(grad_placements=[Partial("avg")] * tensor.device_mesh.ndim).to(dtype)


def declare_direct_use(model: torch.nn.Module, layer: torch.nn.Module) -> None:
    """Tell ZeRO-3 that the model's forward reads a layer's weights without calling it, as TRL's loss does.

    ZeRO-3 finds that out by itself only if the weights are absent when first read. After scoring it prefetches them.
    """
    for parameter in layer.parameters():
        if hasattr(parameter, "ds_id"):
            import deepspeed

            deepspeed.zero.register_external_parameter(model, parameter)


def parameter_count(model: torch.nn.Module) -> int:
    return sum(whole_shape(parameter).numel() for parameter in model.parameters())
