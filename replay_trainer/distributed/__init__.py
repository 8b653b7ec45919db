"""The only code that knows DDP from ZeRO from FSDP2."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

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
        raise ValueError("Tensor, context and sequence parallelism are not supported. Use DDP or DeepSpeed ZeRO.")


def is_zero3(args: Any) -> bool:
    plugin = getattr(args, "deepspeed_plugin", None)
    return plugin is not None and plugin.zero_stage == 3


def is_sharded(model: torch.nn.Module) -> bool:
    return any(hasattr(parameter, "ds_id") or hasattr(parameter, "to_local") for parameter in model.parameters())


def local_weights(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    """The part of each parameter that this process holds."""
    for parameter in model.parameters():
        shard: Any = getattr(parameter, "ds_tensor", parameter)
        yield (shard.to_local() if hasattr(shard, "to_local") else shard).detach()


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
