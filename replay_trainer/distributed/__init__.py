"""The only code that knows DDP from ZeRO from FSDP2."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from replay_trainer.scoped import patched

Job = TypeVar("Job")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Ranks:
    """The processes that share a piece of work. The default is this process alone."""

    index: int = 0
    count: int = 1
    device: torch.device | None = None

    def gather(self, value: Result) -> list[Result]:
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        if self.count == 1:
            return values
        total = values.to(self.device, copy=True)
        dist.all_reduce(total)
        return total.to(values.device)

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error on one rank is raised on all, so that none waits for it. The block must hold no collective."""
        try:
            yield
        except Exception as error:
            self.gather((isinstance(error, ValueError), f"Rank {self.index} failed: {type(error).__name__}: {error}"))
            raise
        failures: list[Any] = self.gather(None)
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


def training_ranks(accelerator: Any) -> Ranks:
    return Ranks(accelerator.process_index, accelerator.num_processes, accelerator.device)


def check_data_parallel(trainer: Any) -> None:
    """Rows are dealt out one share to a process, which other kinds of parallelism contradict."""
    if trainer.args.n_gpu > 1:
        raise ValueError(
            "Several GPUs are visible to one process, and nn.DataParallel is not supported. "
            "Start the script with `accelerate launch`, or set CUDA_VISIBLE_DEVICES to one GPU."
        )
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise ValueError("Tensor, context and sequence parallelism are not supported. Use DDP, ZeRO or FSDP2.")
    if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2:
        raise ValueError("FSDP version 1 is not supported. Set fsdp_version to 2.")


def check_start_is_readable(trainer: Any) -> None:
    """For options that run or copy the starting model on every rank, before the engine takes it."""
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.cpu_ram_efficient_loading:
        raise ValueError(
            "With FSDP's cpu_ram_efficient_loading only the first rank has the starting model, which these options "
            "need on every rank. Set fsdp_cpu_ram_efficient_loading to false."
        )


def check_saves_whole(trainer: Any) -> None:
    """For a model that is to be loaded again from what `save_model` writes."""
    if trainer.is_fsdp_enabled and "FULL" not in str(trainer.accelerator.state.fsdp_plugin.state_dict_type):
        raise ValueError(
            "Each task starts from the last one's saved model. Set FSDP's state_dict_type to FULL_STATE_DICT."
        )
    gathers = "stage3_gather_16bit_weights_on_model_save"
    if is_zero3(trainer.args) and not trainer.args.deepspeed_plugin.get_value(f"zero_optimization.{gathers}"):
        raise ValueError(f"Each task starts from the last one's saved model. Set {gathers} to true.")


def is_zero3(args: Any) -> bool:
    plugin = getattr(args, "deepspeed_plugin", None)
    return plugin is not None and plugin.zero_stage == 3


def is_sharded(model: torch.nn.Module) -> bool:
    return any(hasattr(parameter, "ds_id") for parameter in model.parameters()) or bool(_fsdp_modules(model))


def _fsdp_modules(model: torch.nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)] if fsdp else []


def reshard(model: torch.nn.Module) -> None:
    """FSDP2 keeps the last layers gathered for a backward pass. Without one, they would hide the shards."""
    for module in _fsdp_modules(model):
        module.reshard()


def uncompiled(model: Any) -> Any:
    """The model inside `torch.compile`."""
    return getattr(model, "_orig_mod", model)


def input_device(model: torch.nn.Module) -> torch.device:
    """Where its inputs go. Offloaded weights are on no device, and their hooks move the inputs."""
    return next((found.device for found in model.parameters() if not found.is_meta), torch.device("cpu"))


def named_weights(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """The parameters as the optimizer holds them, by the names that they had before FSDP2 wrapped any layer."""
    reshard(model)
    for name, parameter in uncompiled(model).named_parameters():
        yield name.replace("._checkpoint_wrapped_module", "").replace("._orig_mod", ""), parameter


def trainable_shapes(model: torch.nn.Module) -> dict[str, torch.Size]:
    """Of the whole parameters, however they are sharded."""
    trainable = ((name, found) for name, found in named_weights(model) if found.requires_grad)
    return {name: torch.Size(getattr(found, "ds_shape", found.shape)) for name, found in trainable}


def local(tensor: Any) -> torch.Tensor:
    """The part of a tensor that this process holds, sharing its memory."""
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


def local_weights(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    """The part of each parameter that this process holds."""
    return (local(getattr(parameter, "ds_tensor", parameter)) for _, parameter in named_weights(model))


def with_gathered(layer: Any, work: Callable[[Any, Any, Any], Result], hidden: torch.Tensor) -> Result:
    """Call `work` with `hidden` and the output layer's whole weight and bias, just after the model's forward pass."""
    hidden = hidden.to(layer.weight.device)
    if hasattr(layer.weight, "ds_id"):  # ZeRO-3 has them gathered only within the layer's call.
        with patched(layer, forward=lambda states: work(states, layer.weight, layer.bias)):
            return layer(hidden)
    # FSDP2 keeps the last layers gathered, and calling one of them alone would upset its bookkeeping.
    return work(hidden, *(_whole(tensor, hidden.dtype) for tensor in (layer.weight, layer.bias)))


def _whole(tensor: Any, dtype: torch.dtype) -> Any:
    if not hasattr(tensor, "full_tensor"):
        return tensor
    from torch.distributed.tensor import Partial

    return tensor.full_tensor(grad_placements=[Partial("avg")] * tensor.device_mesh.ndim).to(dtype)


def declare_direct_use(model: torch.nn.Module, layer: torch.nn.Module) -> None:
    """Tell ZeRO-3 that the model's forward reads a layer's weights without calling it, as TRL's loss does.

    ZeRO-3 finds that out by itself only if the weights are absent when first read. After scoring it prefetches them.
    """
    for parameter in layer.parameters():
        if hasattr(parameter, "ds_id"):
            import deepspeed

            deepspeed.zero.register_external_parameter(model, parameter)


@contextmanager
def accumulating(trainer: Any, model: torch.nn.Module) -> Iterator[None]:
    """A backward pass that only adds to the gradients. DeepSpeed would otherwise step inside it."""
    accelerator = trainer.accelerator
    syncing, accelerator.sync_gradients = accelerator.sync_gradients, False
    try:
        if syncing and not trainer.is_deepspeed_enabled:
            with accelerator.no_sync(model):
                yield
        else:
            yield
    finally:
        accelerator.sync_gradients = syncing


def parameter_count(model: torch.nn.Module) -> int:
    return sum(getattr(parameter, "ds_numel", None) or parameter.numel() for parameter in model.parameters())
