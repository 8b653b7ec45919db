"""Reading the full weights of a possibly sharded model one at a time, and copying such a model."""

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
# Maps a parameter's name to a function that returns its full value. Calling that function is collective.
Readers = Mapping[str, Callable[[], torch.Tensor]]


def _whole_value(model: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> torch.Tensor:
    """Return the unsharded value of a parameter, wherever it is stored."""
    if fetch := getattr(parameter, FETCH, None):
        return fetch(parameter)
    if hasattr(parameter, "ds_id"):
        with gathered(parameter):
            return parameter.detach().to("cpu", copy=True)
    detached = parameter.detach()
    if isinstance(detached, DTensor):
        on_device = detached.to(detached.device_mesh.device_type)  # It may be offloaded to the CPU.
        return cast(DTensor, on_device).full_tensor()
    if parameter.is_meta:  # A `device_map` has offloaded it.
        module_name, _, attribute = name.rpartition(".")
        module = uncompiled(model).get_submodule(module_name)
        with align_module_device(module):
            return getattr(module, attribute).detach()
    return parameter.detach()


def readers(model: torch.nn.Module) -> Readers:
    """Return, by parameter name, a function that reads the parameter's full value."""
    return {name: partial(_whole_value, model, name, parameter) for name, parameter in named_weights(model)}


def whole_weights(
    model: torch.nn.Module, trained_only: bool = False
) -> Iterator[tuple[str, torch.nn.Parameter, torch.Tensor]]:
    """Yield `(name, parameter, full value)`, gathering one parameter at a time. Collective if the model is sharded."""
    for name, parameter in named_weights(model):
        if parameter.requires_grad or not trained_only:
            yield name, parameter, _whole_value(model, name, parameter)


@torch.no_grad()
def set_whole(tensor: torch.Tensor, whole: torch.Tensor) -> None:
    """Copy a full value, which must be the same on all ranks, into a possibly sharded parameter or buffer."""
    if isinstance(tensor, DTensor):
        whole = whole.to(tensor.device_mesh.device_type, tensor.dtype)
        local(tensor).copy_(distribute_tensor(whole, tensor.device_mesh, tensor.placements).to_local())
        return
    with gathered(tensor, modifier_rank=0):
        tensor.copy_(whole)


def fetch_from_first_rank(model: torch.nn.Module, ranks: Ranks) -> None:
    """Make reads of the model's weights broadcast them from rank 0, and broadcast its buffers now.

    This is for a model that only rank 0 has loaded. On the other ranks its weights are uninitialized memory.
    """
    for parameter in model.parameters():
        if not isinstance(parameter.detach(), DTensor):
            setattr(parameter, FETCH, ranks.from_first)
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, ranks.from_first(buffer))


def whole_copy(model: Model, share_frozen: bool = False) -> Model:
    """Return an unsharded copy of the model. With `share_frozen`, the copy shares the frozen parameters.

    A ZeRO-3 model must not have started training, and its copy is on the CPU.
    """
    copies: dict[int, object] = {}
    for _, parameter, whole in whole_weights(model):
        if hasattr(parameter, "ds_id") or hasattr(parameter, FETCH):
            copies[id(parameter)] = torch.nn.Parameter(whole, parameter.requires_grad)
        elif share_frozen and not parameter.requires_grad:
            copies[id(parameter)] = parameter
    return copy_with(model, copies)


def _alias(parameter: torch.nn.Parameter) -> torch.nn.Parameter:
    """Return a new parameter that shares the memory of `parameter`.

    Subclasses, such as quantized weights, carry extra state and so are copied by their own methods.
    """
    if type(parameter) is torch.nn.Parameter or hasattr(parameter, "ds_id"):
        return torch.nn.Parameter(parameter.detach(), parameter.requires_grad)
    return copy.copy(parameter) if hasattr(parameter, "__copy__") else copy.deepcopy(parameter)


def empty_copy(model: Model) -> Model:
    """Return a copy of the model with empty parameters. The caller fills in their `data`."""
    copies: dict[int, object] = {}
    for parameter in model.parameters():
        empty = torch.empty(0, dtype=parameter.dtype)
        copied = torch.nn.Parameter(empty, parameter.requires_grad) if parameter.is_meta else _alias(parameter)
        copied.data = empty
        copies[id(parameter)] = copied
    return copy_with(model, copies)


def copy_to_shard(model: Model) -> Model:
    """Return a copy for ZeRO-3 or FSDP2 to train.

    Both copy the data when they shard it, so until then the copy can share the original's memory.
    """
    copies: dict[int, object] = {}
    parameter: Any  # DeepSpeed's attributes are untyped.
    for name, parameter in named_weights(model):
        copied = _alias(parameter)
        copies[id(parameter)] = copied
        if hasattr(parameter, "ds_id"):
            copied.data = _whole_value(model, name, parameter)
            parameter.convert_to_zero_parameters([copied])
    return copy_with(model, copies)


def lazy_copy(model: Model, weights: Readers, holds_trainable: bool) -> Model:
    """Return a copy whose weights are fetched when they are read. It cannot run a forward pass.

    Args:
        model: The model to copy.
        weights: Readers for the weights that differ from the model's. The rest are read from the model.
        holds_trainable: Read the trainable weights now, and keep them on the CPU.
    """
    copies: dict[int, object] = {}
    all_readers = {**readers(model), **weights}
    for name, parameter in named_weights(model):

        def fetch(target: torch.Tensor, read: Callable[[], torch.Tensor] = all_readers[name]) -> torch.Tensor:
            return read().to(target.dtype)

        if holds_trainable and parameter.requires_grad:
            copies[id(parameter)] = torch.nn.Parameter(fetch(parameter).to("cpu", copy=True))
        else:
            empty = torch.empty(whole_shape(parameter), dtype=parameter.dtype, device="meta")
            placeholder = torch.nn.Parameter(empty, parameter.requires_grad)
            setattr(placeholder, FETCH, fetch)
            copies[id(parameter)] = placeholder
    return copy_with(model, copies)


def copy_with(model: Model, copies: dict[int, object]) -> Model:
    """Return a deep copy of the model, in which `copies[id(parameter)]` replaces each parameter listed there."""
    if any(hasattr(parameter, "full_tensor") for parameter in model.parameters()):
        raise ValueError("A model that FSDP2 has already sharded cannot be copied. Load it anew, for a new trainer.")
    copied = copy.deepcopy(model, copies)
    for module in copied.modules():
        if uncompiled(module) is module:  # A copied `torch.compile` wrapper already has its own forward.
            _drop_closures(module)
    return copied


def _drop_closures(module: torch.nn.Module) -> None:
    """Remove the methods that TRL and Accelerate patched in. They are closures that would run the original model."""
    attributes = vars(module)
    for name, value in list(attributes.items()):
        if getattr(value, "_accelerate_added_attribute", False):
            del attributes[name]
    for name in ("forward", "_old_forward", "_original_forward", "to", "cuda"):  # Accelerate 1.13 does not mark these.
        attributes.pop(name, None)
    hook = attributes.pop("_hf_hook", None)
    if hook is not None:
        # A `device_map` needs its hook. Attach a no-op hook and swap it, since the real one is already initialized.
        add_hook_to_module(module, ModelHook())
        attributes["_hf_hook"] = hook


@contextmanager
def forbid_forward(original: torch.nn.Module) -> Iterator[None]:
    """Raise if any module of `original` runs within the block, which wraps the forward pass of its copy.

    A teacher that calls back into the model being trained would always agree with it.
    """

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
    """Return a context in which a ZeRO-3 parameter is gathered. It does nothing for other tensors."""
    if not hasattr(tensor, "ds_id"):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters([tensor], modifier_rank)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
