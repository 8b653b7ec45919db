"""Whole weights of a model that may be sharded, one at a time, and copies of such a model."""

import copy
import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar, cast

import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from accelerate.utils import align_module_device
from torch.distributed.tensor import DTensor, distribute_tensor

from replay_trainer.distributed import FETCH, Ranks, local, named_weights, uncompiled, whole_shape

Model = TypeVar("Model", bound=torch.nn.Module)
# By parameter name, what gives its whole value. All ranks call one together.
Readers = Mapping[str, Callable[[], torch.Tensor]]


def _whole_value(model: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> torch.Tensor:
    if fetch := getattr(parameter, FETCH, None):
        return fetch(parameter)
    if hasattr(parameter, "ds_id"):
        with gathered(parameter):
            return parameter.detach().to("cpu", copy=True)
    if isinstance(sharded := parameter.detach(), DTensor):
        return cast(DTensor, sharded.to(sharded.device_mesh.device_type)).full_tensor()  # It may be offloaded.
    if parameter.is_meta:  # A `device_map` has offloaded it.
        owner, _, own_name = name.rpartition(".")
        with align_module_device(module := uncompiled(model).get_submodule(owner)):
            return getattr(module, own_name).detach()
    return parameter.detach()


def readers(model: torch.nn.Module) -> Readers:
    return {name: partial(_whole_value, model, name, parameter) for name, parameter in named_weights(model)}


def whole_weights(
    model: torch.nn.Module, trained_only: bool = False
) -> Iterator[tuple[str, torch.nn.Parameter, torch.Tensor]]:
    """Each parameter's name, itself, and its whole value, one at a time. If sharded, all ranks must call this."""
    for name, parameter in named_weights(model):
        if parameter.requires_grad or not trained_only:
            yield name, parameter, _whole_value(model, name, parameter)


@torch.no_grad()
def set_whole(tensor: torch.Tensor, whole: torch.Tensor) -> None:
    """Give a parameter or buffer a value that all ranks have."""
    if isinstance(tensor, DTensor):
        whole = whole.to(tensor.device_mesh.device_type, tensor.dtype)
        local(tensor).copy_(distribute_tensor(whole, tensor.device_mesh, tensor.placements).to_local())
        return
    with gathered(tensor, modifier_rank=0):
        tensor.copy_(whole)


def fetch_from_first_rank(model: torch.nn.Module, ranks: Ranks) -> None:
    """For a model whose weights only that rank has loaded. The others' hold whatever was in memory."""
    for parameter in model.parameters():
        if not isinstance(parameter.detach(), DTensor):
            setattr(parameter, FETCH, ranks.from_first)
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, ranks.from_first(buffer))


def whole_copy(model: Model, share_frozen: bool = False) -> Model:
    """A copy to change freely. That of a ZeRO-3 model, which must not have started training, is on the CPU."""
    copies: dict[int, object] = {}
    for _, parameter, whole in whole_weights(model):
        if hasattr(parameter, "ds_id") or hasattr(parameter, FETCH):
            copies[id(parameter)] = torch.nn.Parameter(whole, parameter.requires_grad)
        elif share_frozen and not parameter.requires_grad:
            copies[id(parameter)] = parameter
    return copy_with(model, copies)


def _alias(parameter: torch.nn.Parameter) -> torch.nn.Parameter:
    """Another parameter in the same memory. Subclasses, as quantized weights are, have state of their own."""
    if type(parameter) is torch.nn.Parameter or hasattr(parameter, "ds_id"):
        return torch.nn.Parameter(parameter.detach(), parameter.requires_grad)
    return copy.copy(parameter) if hasattr(parameter, "__copy__") else copy.deepcopy(parameter)


def hollow_copy(model: Model) -> Model:
    """Its parameters are empty, to be given their `data`."""
    copies: dict[int, object] = {}
    for parameter in model.parameters():
        nothing = torch.empty(0, dtype=parameter.dtype)
        copies[id(parameter)] = own = (
            torch.nn.Parameter(nothing, parameter.requires_grad) if parameter.is_meta else _alias(parameter)
        )
        own.data = nothing
    return copy_with(model, copies)


def copy_to_shard(model: Model) -> Model:
    """For ZeRO-3 or FSDP2 to train. Both copy out their shards, so until then it can lie in the original's memory."""
    copies: dict[int, object] = {}
    parameter: Any  # What DeepSpeed adds to it has no types.
    for name, parameter in named_weights(model):
        copies[id(parameter)] = own = _alias(parameter)
        if hasattr(parameter, "ds_id"):
            own.data = _whole_value(model, name, parameter)
            parameter.convert_to_zero_parameters([own])
    return copy_with(model, copies)


def lazy_copy(model: Model, weights: Readers, holds_trainable: bool) -> Model:
    """Cannot run, but stands for the model with those weights wherever they are read. The others are the model's."""
    copies: dict[int, object] = {}
    known = {**readers(model), **weights}
    for name, parameter in named_weights(model):

        def fetch(own: torch.Tensor, read: Callable[[], torch.Tensor] = known[name]) -> torch.Tensor:
            return read().to(own.dtype)

        if holds_trainable and parameter.requires_grad:
            copies[id(parameter)] = torch.nn.Parameter(fetch(parameter).to("cpu", copy=True))
        else:
            nothing = torch.empty(whole_shape(parameter), dtype=parameter.dtype, device="meta")
            copies[id(parameter)] = own = torch.nn.Parameter(nothing, parameter.requires_grad)
            setattr(own, FETCH, fetch)
    return copy_with(model, copies)


def copy_with(model: Model, copies: dict[int, object]) -> Model:
    """`copies` stand in for the parameters that have those ids."""
    if any(hasattr(parameter, "full_tensor") for parameter in model.parameters()):
        raise ValueError("A model that FSDP2 has already sharded cannot be copied. Load it anew, for a new trainer.")
    copied = copy.deepcopy(model, copies)
    for module in copied.modules():
        if uncompiled(module) is module:  # `torch.compile` has made its copy a forward of its own.
            _drop_closures(module)
    return copied


def _drop_closures(module: torch.nn.Module) -> None:
    """TRL and Accelerate replace methods with closures, which in a copy would go on running the original's weights."""
    own = vars(module)
    for name in [name for name, value in own.items() if getattr(value, "_accelerate_added_attribute", False)]:
        del own[name]
    for name in ("forward", "_old_forward", "_original_forward", "to", "cuda"):  # Accelerate 1.13 marks none.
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
