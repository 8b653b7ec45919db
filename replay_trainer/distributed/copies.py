"""Whole copies of a model that may be sharded."""

import copy
import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TypeVar

import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from accelerate.utils import align_module_device
from torch.distributed.tensor import DTensor

from replay_trainer.distributed import named_weights, uncompiled

Model = TypeVar("Model", bound=torch.nn.Module)


def whole_weights(
    model: torch.nn.Module, trained_only: bool = False
) -> Iterator[tuple[str, torch.nn.Parameter, torch.Tensor]]:
    """Each parameter's name, itself, and its whole value, one at a time. If sharded, all ranks must call this."""
    for name, parameter in named_weights(model):
        if trained_only and not parameter.requires_grad:
            continue
        if hasattr(parameter, "ds_id"):
            with gathered(parameter):
                whole = parameter.detach().to("cpu", copy=True)
            yield name, parameter, whole
        elif isinstance(sharded := parameter.detach(), DTensor):
            yield name, parameter, sharded.full_tensor()
        elif parameter.is_meta:  # A `device_map` has offloaded it.
            owner, _, own_name = name.rpartition(".")
            with align_module_device(module := uncompiled(model).get_submodule(owner)):
                whole = getattr(module, own_name).detach()
            yield name, parameter, whole
        else:
            yield name, parameter, parameter.detach()


def whole_copy(model: Model, share_frozen: bool = False) -> Model:
    """A copy to change freely. That of a ZeRO-3 model, which must not have started training, is on the CPU."""
    copies: dict[int, object] = {}
    for _, parameter, whole in whole_weights(model):
        if hasattr(parameter, "ds_id"):
            copies[id(parameter)] = torch.nn.Parameter(whole, parameter.requires_grad)
        elif share_frozen and not parameter.requires_grad:
            copies[id(parameter)] = parameter
    return copy_with(model, copies)


def copy_with(model: Model, copies: dict[int, object]) -> Model:
    """`copies` stand in for the parameters that have those ids."""
    if any(hasattr(parameter, "full_tensor") for parameter in model.parameters()):
        raise ValueError("A model that FSDP2 has already sharded cannot be copied. Load it anew, for a new trainer.")
    copied = copy.deepcopy(model, copies)
    for module in copied.modules():
        _drop_closures(module)
    return copied


def _drop_closures(module: torch.nn.Module) -> None:
    """TRL and Accelerate replace methods with closures, which in a copy would go on running the original's weights."""
    own = vars(module)
    for name in [name for name, value in own.items() if getattr(value, "_accelerate_added_attribute", False)]:
        del own[name]
    for name in ("forward", "_old_forward", "_original_forward"):
        own.pop(name, None)
    if (hook := own.pop("_hf_hook", None)) is not None:  # A `device_map` needs it. It has been set up already.
        add_hook_to_module(module, ModelHook())
        own["_hf_hook"] = hook


@contextmanager
def never_run(original: torch.nn.Module) -> Iterator[None]:
    """Around a copy's forward pass. One that calls back into the original would agree with it for ever."""

    def refuse(module: torch.nn.Module, inputs: object) -> None:
        raise ValueError(
            f"A copy of the model still runs the original's {type(module).__name__}, through a patch or hook, so it "
            "cannot be the teacher. Set teacher_top_k, or train a fresh LoRA adapter: neither needs a copy."
        )

    with ExitStack() as stack:
        for module in original.modules():
            stack.enter_context(module.register_forward_pre_hook(refuse))
        yield


def gathered(tensor: torch.Tensor, modifier_rank: int | None = None) -> AbstractContextManager[object]:
    if not hasattr(tensor, "ds_id"):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters([tensor], modifier_rank)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
