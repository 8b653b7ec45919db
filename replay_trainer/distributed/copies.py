"""Whole copies of a model that may be sharded, and helper models that run beside the one in training."""

import copy
import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from accelerate.utils import align_module_device

from replay_trainer.distributed import Ranks, is_sharded, is_zero3, local, named_weights, uncompiled


def whole_weights(model: torch.nn.Module, trained_only: bool = False) -> Iterator[tuple[str, Any, torch.Tensor]]:
    """Each parameter's name, itself, and its whole value, one at a time. If sharded, all ranks must call this."""
    for name, parameter in named_weights(model):
        if trained_only and not parameter.requires_grad:
            continue
        if hasattr(parameter, "ds_id"):
            with _gathered(parameter):
                whole = parameter.detach().to("cpu", copy=True)
            yield name, parameter, whole
        elif hasattr(parameter, "full_tensor"):
            yield name, parameter, parameter.detach().full_tensor()
        elif parameter.is_meta:  # A `device_map` has offloaded it.
            owner, _, own_name = name.rpartition(".")
            with align_module_device(module := uncompiled(model).get_submodule(owner)):
                whole = getattr(module, own_name).detach()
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
    return _copy_with(model, copies)


def _copy_with(model: torch.nn.Module, copies: dict[int, Any]) -> Any:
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

    def refuse(module: torch.nn.Module, inputs: Any) -> None:
        raise ValueError(
            f"A copy of the model still runs the original's {type(module).__name__}, through a patch or hook, so it "
            "cannot be the teacher. Set teacher_top_k, or train a fresh LoRA adapter: neither needs a copy."
        )

    with ExitStack() as stack:
        for module in original.modules():
            stack.enter_context(module.register_forward_pre_hook(refuse))
        yield


class Replica:
    """Gives a whole model to take gradients of, on this rank's device. Made before an engine holds the model."""

    def __init__(self, model: torch.nn.Module, trainer: Any) -> None:
        self.trainer, self._shell = trainer, None
        if has_engine(trainer) or is_sharded(model):
            # Subclasses of Parameter, as quantized weights are, keep state of their own and are copied.
            plain = (
                found for found in model.parameters() if type(found) is torch.nn.Parameter or hasattr(found, "ds_id")
            )
            empty = {id(found): torch.nn.Parameter(found.new_empty(0), found.requires_grad) for found in plain}
            self._shell = _copy_with(uncompiled(model), empty)
        self._empty()

    def _empty(self) -> None:
        for parameter in self._shell.parameters() if self._shell else ():
            parameter.data = parameter.data.new_empty(0)

    @contextmanager
    def of(self, model: torch.nn.Module) -> Iterator[Any]:
        """With the model's present weights. All ranks call it together."""
        model, trainer = uncompiled(model), self.trainer
        if self._shell is None:
            with ready_to_score(model, trainer) as ready:
                yield ready
            return
        dtype = deepspeed_dtype(trainer) if trainer.is_deepspeed_enabled else None
        try:
            for own, (_, _, whole) in zip(self._shell.parameters(), whole_weights(model), strict=True):
                own.data = whole.to(trainer.args.device, dtype if whole.is_floating_point() else None, copy=True)
            for own, buffer in zip(self._shell.buffers(), model.buffers(), strict=True):
                own.data = buffer.to(trainer.args.device, copy=True)
            yield self._shell
        finally:
            self._empty()


def has_engine(trainer: Any) -> bool:
    """Whether DeepSpeed or FSDP2 takes over the model's parameters, which then cannot be shared with a copy."""
    return trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled


class Snapshot:
    """A model's trainable weights and its buffers, on the first rank's CPU. All ranks call each method together."""

    def __init__(self, model: torch.nn.Module, ranks: Ranks) -> None:
        self.ranks = ranks
        tensors = chain(((name, whole) for name, _, whole in whole_weights(model, True)), model.named_buffers())
        self.values = {name: value.to("cpu", copy=True) for name, value in tensors if ranks.index == 0}

    @torch.no_grad()
    def restore(self, trainer: Any, start: "Snapshot", weight: float) -> None:
        """Give the model (1 - weight) * start + weight * these. What `start` lacks is restored as it is here."""
        trainable = ((name, found) for name, found in named_weights(trainer.model) if found.requires_grad)
        for name, tensor in chain(trainable, trainer.model.named_buffers()):
            if hasattr(tensor, "device_mesh"):
                is_first = self.ranks.index == 0
                whole = _between(start.values.get(name), self.values[name], weight) if is_first else None
                _fill_shards(tensor, whole, self.ranks)
                continue
            with _gathered(tensor, modifier_rank=0):
                if self.ranks.index == 0:
                    tensor.copy_(_between(start.values.get(name), self.values[name], weight))
                if self.ranks.count > 1 and not hasattr(tensor, "ds_id"):
                    torch.distributed.broadcast(tensor.data, 0)
        if trainer.is_deepspeed_enabled and hasattr(trainer.model_wrapped.optimizer, "refresh_fp32_params"):
            trainer.model_wrapped.optimizer.refresh_fp32_params()  # DeepSpeed saves from its own copy.


def _fill_shards(tensor: Any, whole: torch.Tensor | None, ranks: Ranks) -> None:
    """Of an FSDP2 parameter, from the first rank's `whole`."""
    from torch.distributed.tensor import distribute_tensor

    whole = (torch.empty(tensor.shape) if whole is None else whole).to(ranks.device, tensor.dtype)
    local(tensor).copy_(distribute_tensor(whole, tensor.device_mesh, tensor.placements).to_local())


def _between(start: torch.Tensor | None, end: torch.Tensor, weight: float) -> torch.Tensor:
    if start is None or weight == 1 or not end.is_floating_point() or start.shape != end.shape:
        return end
    return start if weight == 0 or torch.equal(start, end) else torch.lerp(start.float(), end.float(), weight)


def _gathered(tensor: torch.Tensor, modifier_rank: int | None = None) -> AbstractContextManager[Any]:
    if not hasattr(tensor, "ds_id"):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters([tensor], modifier_rank)


@contextmanager
def ready_to_score(model: Any, trainer: Any) -> Iterator[Any]:
    """The model on training's device and in its precision; under ZeRO-3 and FSDP2, sharded too. The original stays."""
    if trainer.is_fsdp_enabled:
        yield _fully_sharded(whole_copy(model).requires_grad_(False), trainer)
        return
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
    try:
        yield helper
    finally:
        engine.destroy()


def _fully_sharded(helper: Any, trainer: Any) -> Any:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy = trainer.accelerator.state.fsdp_plugin.mixed_precision_policy or MixedPrecisionPolicy()
    blocks = {name for module in helper.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    for module in reversed(list(helper.modules())[1:]):
        if type(module).__name__ in blocks:
            fully_shard(module, mp_policy=policy)
    fully_shard(helper, mp_policy=policy, reshard_after_forward=False)
    if hasattr(helper, "generate"):  # PEFT's goes round the outermost forward.
        torch.distributed.fsdp.register_fsdp_forward_method(helper, "generate")
    return helper


def deepspeed_dtype(trainer: Any) -> torch.dtype:
    return trainer.accelerator.state.deepspeed_plugin.hf_ds_config.dtype()


def precision(trainer: Any) -> list[Any]:
    """What a model's outputs in `ready_to_score` depend on, beside its weights."""
    return [trainer.accelerator.mixed_precision, trainer.is_deepspeed_enabled and str(deepspeed_dtype(trainer))]


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
