"""Settings and workarounds that run the real DDP, DeepSpeed and FSDP2 on two CPU ranks."""

import inspect
import os
import socket
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import torch
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from transformers import TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from replay_trainer.scoped import patched

Arguments = TypeVar("Arguments", bound=TrainingArguments)
ON_CPU = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1], "CUDA_VISIBLE_DEVICES": ""}


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def rank_environment(rank: int, port: int) -> dict[str, str]:
    """Return the environment variables that a launcher would set for one of two ranks."""
    place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    return ON_CPU | place | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}


def prepare_deepspeed_for_cpu() -> None:
    """Set DeepSpeed up for CPU ranks, without its shared-memory extension, which is slow to compile."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    _gather_as_on_gpus()


@cache
def _gather_as_on_gpus() -> None:
    """Patch the all-gathers of older DeepSpeed versions so that they work on Gloo.

    ZeRO-3 waits only for the last of several gathers, which on Gloo may not be the last to finish. ZeRO-1 and 2 gather
    into a tensor that requires a gradient, which Gloo refuses.
    """
    from deepspeed import comm
    from deepspeed.runtime.zero.partition_parameters import Init

    def gather_and_wait(gather: Callable[..., Any], *args: object, **kwargs: object) -> object:
        handle = gather(*args, **kwargs)
        handle.wait()
        return handle

    def gather_all(*args: object, **kwargs: object) -> object:
        names = ("all_gather", "all_gather_into_tensor")
        with patched(comm, **{name: partial(gather_and_wait, getattr(comm, name)) for name in names}):
            return coalesced(*args, **kwargs)

    def detached(output: torch.Tensor, shard: torch.Tensor, *args: object, **kwargs: object) -> object:
        return into_tensor(output.detach(), shard.detach(), *args, **kwargs)

    into_tensor = comm.all_gather_into_tensor
    coalesced = Init._allgather_params_coalesced
    if "launch_handles[-1]" in inspect.getsource(coalesced):
        Init._allgather_params_coalesced = gather_all
        comm.all_gather_into_tensor = detached


def settings(engine: str) -> dict[str, object]:
    """Return an engine's training arguments, for steps of 8 rows. Its name may end in `offload`, `lean` or `bf16`."""
    options: dict[str, object] = {}
    if engine != "single":
        options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    if engine.startswith("zero"):
        options["deepspeed"] = _deepspeed_config(engine)
    if engine.startswith("fsdp"):
        options |= {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": "lean" in engine}}
    if "bf16" in engine:
        options["bf16"] = True
    return options


def _deepspeed_config(engine: str) -> dict[str, object]:
    """Return a DeepSpeed config with buckets so small that even a tiny model is split into many."""
    sharding: dict[str, object] = {"stage": int(engine[4]), "reduce_bucket_size": 1000}
    if "offload" in engine:
        sharding |= {"offload_optimizer": {"device": "cpu"}}
    if "zero3" in engine:
        sharding |= {"sub_group_size": 700, "stage3_gather_16bit_weights_on_model_save": True}
        sharding |= {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 500}
    automatic = "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping"
    optimizer = {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    return {
        "zero_optimization": sharding,
        "bf16": {"enabled": "auto"},
        **optimizer,
        **dict.fromkeys(automatic.split(), "auto"),
    }


def with_cpu_fsdp(cls: type[Arguments]) -> type[Arguments]:
    """Return a subclass of the arguments that keeps FSDP on a CPU, where Accelerate would run DDP instead."""
    name = f"FSDP{cls.__name__}"

    def __post_init__(self: Arguments) -> None:
        cls.__post_init__(self)
        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU

    # Trainer pickles its arguments, so their class must be importable by name.
    return globals().setdefault(name, type(name, (cls,), {"__post_init__": __post_init__, "__module__": __name__}))


@cache
def _allow_numbered_cpus() -> None:
    """Let `torch.load` map to "cpu:0", where older versions of Trainer resume an optimizer on several CPU ranks."""
    torch.serialization.register_package(9, lambda _: None, lambda storage, to: storage if to == "cpu:0" else None)


def arguments(cls: type[Arguments], **kwargs: Any) -> Arguments:
    """Return training arguments of class `cls` that work on CPU ranks under the engine that they name."""
    _allow_numbered_cpus()
    args = (with_cpu_fsdp(cls) if "fsdp" in kwargs else cls)(**kwargs)
    if "deepspeed" in kwargs:  # Accelerate leaves that out if another engine has started the ranks.
        import deepspeed

        deepspeed.init_distributed("gloo")
    return args


def reset_engine_state() -> None:
    """Reset the global state of Accelerate and DeepSpeed, so that this process can run another engine."""
    unset_hf_deepspeed_config()
    AcceleratorState._reset_state(reset_partial_state=True)
    for name in (
        "ACCELERATE_USE_DEEPSPEED",
        "ACCELERATE_USE_FSDP",
        "ACCELERATE_MIXED_PRECISION",
        "FSDP_CPU_RAM_EFFICIENT_LOADING",
    ):
        os.environ.pop(name, None)
