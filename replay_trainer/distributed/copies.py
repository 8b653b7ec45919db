"""Whole copies of a model that may be sharded, and helper models that run beside the one in training."""

import copy
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from replay_trainer.distributed import is_zero3


def whole_weights(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each parameter's name, itself, and its whole value, one at a time. Under ZeRO-3 all ranks must call this."""
    for name, parameter in model.named_parameters():
        if hasattr(parameter, "ds_id"):
            import deepspeed

            with deepspeed.zero.GatheredParameters([parameter]):
                whole = parameter.detach().to("cpu", copy=True)
            yield name, parameter, whole
        else:
            yield name, parameter, parameter.detach()


def whole_copy(model: torch.nn.Module, share_frozen: bool = False) -> Any:
    """A copy to change freely. That of a ZeRO-3 model, which must not have started training, is on the CPU."""
    copies: dict[int, Any] = {}
    for _, parameter, whole in whole_weights(model):
        if hasattr(parameter, "ds_id"):
            copies[id(parameter)] = torch.nn.Parameter(whole, parameter.requires_grad)
        elif share_frozen and not parameter.requires_grad:
            copies[id(parameter)] = parameter
    copied = copy.deepcopy(model, copies)
    for module in copied.modules():
        # TRL and Accelerate replace `forward` with a closure, which would go on running the original's weights.
        if "forward" in vars(module) and not hasattr(module, "_hf_hook"):
            del module.forward
    return copied


@contextmanager
def ready_to_score(model: Any, trainer: Any) -> Iterator[Any]:
    """The model on training's device and in its precision; under ZeRO-3, sharded too. The original stays as it is."""
    if not trainer.is_deepspeed_enabled:
        home = next(model.parameters()).device
        is_placed = len(getattr(model, "hf_device_map", None) or ()) > 1 or getattr(model, "is_quantized", False)
        try:
            yield model if is_placed else model.to(trainer.args.device)
        finally:
            if not is_placed:
                model.to(home)
        return
    import deepspeed

    dtype = deepspeed_dtype(trainer)
    helper = whole_copy(model).requires_grad_(False)
    for parameter in helper.parameters():
        parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data
    if not is_zero3(trainer.args):
        yield helper.to(trainer.args.device)
        return
    precision = {"bf16": {"enabled": dtype == torch.bfloat16}, "fp16": {"enabled": dtype == torch.float16}}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}, **precision}
    engine, *_ = deepspeed.initialize(model=helper, config=config)
    yield helper
    engine.destroy()


def deepspeed_dtype(trainer: Any) -> torch.dtype:
    return trainer.accelerator.state.deepspeed_plugin.hf_ds_config.dtype()


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
