"""Sums of absolute or squared per-example gradients, with different examples on each rank."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from replay_trainer.distributed import Ranks, named_weights
from replay_trainer.distributed.auxiliary import shardable_blocks
from replay_trainer.scoped import patched


class GradientSums:
    """Accumulates Σ weight · |gradient|^power, for a power of 1 or 2. Each rank holds the full model and full sums."""

    def __init__(self, model: torch.nn.Module, power: int, ranks: Ranks, is_on_cpu: bool = False) -> None:
        self.power = power
        self.ranks = ranks
        self._parameters = {name: parameter for name, parameter in named_weights(model) if parameter.requires_grad}
        self._sums = {
            name: torch.zeros(parameter.shape, device="cpu" if is_on_cpu else parameter.device)
            for name, parameter in self._parameters.items()
        }

    def add(self, outputs: torch.Tensor, output_gradient: torch.Tensor, weight: float) -> None:
        """Backpropagate `output_gradient` through one example's `outputs`, and add the result to the sums."""
        gradients = torch.autograd.grad(outputs, list(self._parameters.values()), output_gradient, allow_unused=True)
        for total, gradient in zip(self._sums.values(), gradients, strict=True):
            if gradient is None:
                continue
            if self.power == 1:
                total.add_(gradient.to(total.device).abs(), alpha=weight)
            else:
                gradient = gradient.to(total.device).float()
                total.addcmul_(gradient, gradient, value=weight)

    def totals(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield each parameter's name and its sum over all ranks, freeing the local sum. Collective."""
        for name in list(self._sums):
            yield name, self.ranks.sum(self._sums.pop(name))


class ShardedGradientSums:
    """`GradientSums` for an auxiliary model that FSDP2 shards. `add` and `totals` are collective.

    It replaces FSDP2's reduce-scatter, to raise each block's gradient to the power before the ranks' examples are
    summed. The sums then accumulate in the sharded parameters' own `grad`.
    """

    def __init__(self, model: torch.nn.Module, power: int) -> None:
        self._model = model
        self.power = power
        self._weight = 0.0
        reduction: Any = self  # Implements FSDP2's private reduce-scatter interface: `allocate` and `__call__`.
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.set_custom_reduce_scatter(reduction)

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: dist.ProcessGroup, **_: object
    ) -> None:
        reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        reduce_scatter(output_tensor, input_tensor.abs_().pow_(self.power).mul_(self._weight), group=group)

    def add(self, outputs: torch.Tensor, output_gradient: torch.Tensor, weight: float) -> None:
        self._weight = weight
        outputs.backward(output_gradient)

    def totals(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, parameter in named_weights(self._model):
            if parameter.requires_grad:
                total, parameter.grad = parameter.grad, None
                yield name, total.full_tensor() if isinstance(total, DTensor) else torch.zeros(parameter.shape)


@contextmanager
def recomputing_activations(model: torch.nn.Module) -> Iterator[None]:
    """Turn on activation checkpointing. transformers has it only in training mode, which also enables dropout."""
    with ExitStack() as stack:
        for block in shardable_blocks(model):
            contexts = partial(_checkpoint_contexts, block)
            forward = partial(checkpoint, block.forward, use_reentrant=False, context_fn=contexts)
            stack.enter_context(patched(block, forward=forward))
        for module in model.modules():
            config = vars(module).get("config")
            if getattr(config, "use_cache", False):  # Recomputation would append to the KV cache twice.
                stack.enter_context(patched(config, use_cache=False))
        yield


def _checkpoint_contexts(block: torch.nn.Module) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Return the contexts for a checkpointed block's forward pass and for its recomputation."""
    return nullcontext(), _with_all_gradients(block) if isinstance(block, FSDPModule) else nullcontext()


@contextmanager
def _with_all_gradients(block: torch.nn.Module) -> Iterator[None]:
    """Give every trainable weight a gradient. All ranks must reduce the same weights, even an expert that one uses."""
    for parameter in block.parameters():
        if parameter.requires_grad and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)
    yield
