"""The real engines, on two CPU ranks."""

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
    """What a launcher would set."""
    place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    return ON_CPU | place | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}


def skip_the_long_build() -> None:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    _gather_as_on_gpus()


@cache
def _gather_as_on_gpus() -> None:
    """For older versions of DeepSpeed, on Gloo.

    ZeRO-3 waits only for the last of several gathers, which there may not be the last to end. ZeRO-1 and 2 gather into
    a tensor that needs a gradient, which it refuses.
    """
    from deepspeed import comm
    from deepspeed.runtime.zero.partition_parameters import Init

    def waiting(gather: Callable[..., Any], *args: object, **kwargs: object) -> object:
        (handle := gather(*args, **kwargs)).wait()
        return handle

    def gather_all(*args: object, **kwargs: object) -> object:
        names = ("all_gather", "all_gather_into_tensor")
        with patched(comm, **{name: partial(waiting, getattr(comm, name)) for name in names}):
            return coalesced(*args, **kwargs)

    def detached(output: torch.Tensor, own: torch.Tensor, *args: object, **kwargs: object) -> object:
        return into_tensor(output.detach(), own.detach(), *args, **kwargs)

    into_tensor = comm.all_gather_into_tensor
    if "launch_handles[-1]" in inspect.getsource(coalesced := Init._allgather_params_coalesced):
        Init._allgather_params_coalesced = gather_all
        comm.all_gather_into_tensor = detached


def settings(engine: str) -> dict[str, object]:
    """For steps of 8 rows. An engine's name may be followed by `offload`, `lean` or `bf16`."""
    found: dict[str, object] = (
        {} if engine == "single" else {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    )
    if engine.startswith("zero"):
        found["deepspeed"] = _deepspeed_config(engine)
    if engine.startswith("fsdp"):
        found |= {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": "lean" in engine}}
    return found | ({"bf16": True} if "bf16" in engine else {})


def _deepspeed_config(engine: str) -> dict[str, object]:
    """With sizes so small that a tiny model is cut into many parts."""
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


def keeping_fsdp(cls: type[Arguments]) -> type[Arguments]:
    """On a CPU, Accelerate would otherwise run DDP in its place."""
    name = f"FSDP{cls.__name__}"

    def __post_init__(self: Arguments) -> None:
        cls.__post_init__(self)
        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU

    # Trainer stores its arguments, for which their class must be found by name.
    return globals().setdefault(name, type(name, (cls,), {"__post_init__": __post_init__, "__module__": __name__}))


@cache
def _allow_numbered_cpus() -> None:
    """On several CPU ranks, older versions of Trainer resume an optimizer onto "cpu:0", which torch does not know."""
    torch.serialization.register_package(9, lambda _: None, lambda storage, to: storage if to == "cpu:0" else None)


def arguments(cls: type[Arguments], **given: Any) -> Arguments:
    _allow_numbered_cpus()
    args = (keeping_fsdp(cls) if "fsdp" in given else cls)(**given)
    if "deepspeed" in given:  # Accelerate leaves that out if another engine has started the ranks.
        import deepspeed

        deepspeed.init_distributed("gloo")
    return args


def forget_the_engine() -> None:
    unset_hf_deepspeed_config()
    AcceleratorState._reset_state(reset_partial_state=True)
    for name in (
        "ACCELERATE_USE_DEEPSPEED",
        "ACCELERATE_USE_FSDP",
        "ACCELERATE_MIXED_PRECISION",
        "FSDP_CPU_RAM_EFFICIENT_LOADING",
    ):
        os.environ.pop(name, None)
