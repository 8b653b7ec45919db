"""Real engines on two CPU ranks."""

import os
import socket

import torch
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from transformers import TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl import SFTConfig

from tests import tiny

EXACT = ("ddp", "zero1", "zero2", "zero3", "fsdp2", "zero2 offload", "zero3 offload")
HALF = ("zero2 bf16", "zero3 bf16", "fsdp2 bf16")
ON_CPU = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def skip_the_long_build():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def join(engine, rank, port):
    """What a launcher would do for this process."""
    if engine != "single":
        os.environ.update(ON_CPU, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    if engine.startswith("zero"):
        skip_the_long_build()


def settings(engine):
    """For steps of 8 rows."""
    found = {} if engine == "single" else {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    if engine.startswith("zero"):
        found["deepspeed"] = deepspeed_config(engine)
    if engine.startswith("fsdp"):
        found |= {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}
    return found | ({"bf16": True} if "bf16" in engine else {})


def deepspeed_config(engine):
    sharding = {"stage": int(engine[4]), "reduce_bucket_size": 1000}
    if "offload" in engine:
        sharding |= {"offload_optimizer": {"device": "cpu"}}
    if "zero3" in engine:
        sharding |= {"sub_group_size": 700}
        sharding |= {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 500}
        sharding |= {"stage3_gather_16bit_weights_on_model_save": True}
    automatic = (
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    optimizer = {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    return {"zero_optimization": sharding, "bf16": {"enabled": "auto"}, **optimizer, **dict.fromkeys(automatic, "auto")}


class _KeepingFSDP:
    """On a CPU, Accelerate would otherwise run DDP in its place."""

    def __post_init__(self):
        super().__post_init__()
        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU


class FSDPArguments(_KeepingFSDP, TrainingArguments):
    pass


class FSDPSFTConfig(_KeepingFSDP, SFTConfig):
    pass


_FOR_FSDP = {TrainingArguments: FSDPArguments, SFTConfig: FSDPSFTConfig}


def arguments(cls=TrainingArguments, **settings):
    args = tiny.arguments(_FOR_FSDP[cls] if "fsdp" in settings else cls, **settings)
    if "deepspeed" in settings:  # Accelerate leaves that out if another engine has started the ranks.
        import deepspeed

        deepspeed.init_distributed("gloo")
    return args


def whole_weights(trainer, engine):
    model = trainer.model
    if engine == "ddp":
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    if engine.startswith("fsdp"):
        return torch.cat([parameter.detach().full_tensor().flatten().float() for parameter in model.parameters()])
    if engine.startswith("zero"):
        assert trainer.model_wrapped.zero_optimization_stage() == int(engine[4])
        assert bool(trainer.model_wrapped.zero_cpu_offload()) == ("offload" in engine)
        assert trainer.model_wrapped.bfloat16_enabled() == ("bf16" in engine)
    if not engine.startswith("zero3"):
        return tiny.weights(model)
    import deepspeed

    assert any(parameter.ds_tensor.numel() < parameter.ds_numel for parameter in model.parameters())
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return tiny.weights(model)


def forget_the_engine():
    unset_hf_deepspeed_config()
    AcceleratorState._reset_state(reset_partial_state=True)
    for name in ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP", "ACCELERATE_MIXED_PRECISION"):
        os.environ.pop(name, None)
