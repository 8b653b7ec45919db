"""Sums over rows of the size of each row's own gradient. The ranks take different rows."""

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
from replay_trainer.distributed.helpers import blocks_of
from replay_trainer.scoped import patched


class GradientSums:
    """Σ weight · |gradient|^power, with a power of 1 or 2. Each rank has the whole model, and a whole sum."""

    def __init__(self, model: torch.nn.Module, power: int, ranks: Ranks, is_on_cpu: bool = False) -> None:
        self.power, self.ranks = power, ranks
        self._parameters = {name: found for name, found in named_weights(model) if found.requires_grad}
        self._sums = {
            name: torch.zeros(found.shape, device="cpu" if is_on_cpu else found.device)
            for name, found in self._parameters.items()
        }

    def add(self, outputs: torch.Tensor, output_gradient: torch.Tensor, weight: float) -> None:
        gradients = torch.autograd.grad(outputs, list(self._parameters.values()), output_gradient, allow_unused=True)
        for total, gradient in zip(self._sums.values(), gradients, strict=True):
            if gradient is not None and self.power == 1:
                total.add_(gradient.to(total.device).abs(), alpha=weight)
            elif gradient is not None:
                total.addcmul_(wide := gradient.to(total.device).float(), wide, value=weight)

    def totals(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Over all ranks. Each is let go as it is given."""
        for name in list(self._sums):
            yield name, self.ranks.sum(self._sums.pop(name))


class ShardedGradientSums:
    """The same for a helper that FSDP2 shards. All ranks add a row together.

    It takes the place of FSDP2's reduction, to raise a block's gradient to the power before the ranks' rows mix. The
    shards' own gradients then are the sums.
    """

    def __init__(self, model: torch.nn.Module, power: int) -> None:
        self._model, self.power, self._weight = model, power, 0.0
        reduction: Any = self  # The class that it stands in for is private.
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
def recomputing(model: torch.nn.Module) -> Iterator[None]:
    """Activation checkpointing, which transformers has only in training mode, and so with dropout."""
    with ExitStack() as stack:
        for block in blocks_of(model):
            contexts = partial(_around_passes, block)
            forward = partial(checkpoint, block.forward, use_reentrant=False, context_fn=contexts)
            stack.enter_context(patched(block, forward=forward))
        for config in {id(own): own for module in model.modules() if (own := vars(module).get("config"))}.values():
            if getattr(config, "use_cache", False):  # It would be added to twice.
                stack.enter_context(patched(config, use_cache=False))
        yield


def _around_passes(block: torch.nn.Module) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    return nullcontext(), _with_all_gradients(block) if isinstance(block, FSDPModule) else nullcontext()


@contextmanager
def _with_all_gradients(block: torch.nn.Module) -> Iterator[None]:
    """The ranks must reduce the same weights, even if an expert is used by only one rank's row."""
    for parameter in block.parameters():
        if parameter.requires_grad and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)
    yield
