"""Runs a model a block at a time. Only that block, the activations and the weights outside blocks are loaded."""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from accelerate.hooks import ModelHook

from replay_trainer.data.model_kinds import inner_model
from replay_trainer.data.sources import Inputs
from replay_trainer.distributed import named_weights, uncompiled
from replay_trainer.distributed.auxiliary import shardable_blocks
from replay_trainer.distributed.copies import Readers, empty_copy, readers
from replay_trainer.methods.filtering.usage import InputRecorder, InputStats
from replay_trainer.models.lineage import plain_name
from replay_trainer.scoped import patched


class _StopForward(Exception):
    """Ends a forward pass once the block being measured has run."""


class BlockwiseModel:
    """Records the inputs of a model's weights, one transformer block at a time.

    The model's own forward runs once for each block, so its masks and positions are right in any architecture. The
    blocks before that one do not run again: they return the stored output of the last of them.

    Args:
        batches: Model inputs, without padding.
        weights: Functions that read weights to use in place of the model's, by name.
    """

    def __init__(
        self, model: torch.nn.Module, batches: Sequence[Inputs], device: torch.device, weights: Readers | None = None
    ) -> None:
        self._weights = {**readers(model), **(weights or {})}
        self.device = device
        self._model = empty_copy(uncompiled(model)).requires_grad_(False).eval().to(device, torch.float32)
        self._inner = inner_model(self._model)
        for module in self._model.modules():
            if "_hf_hook" in vars(module):  # Accelerate's hook would replace the weights with offloaded ones.
                vars(module)["_hf_hook"] = ModelHook()
        self._inner.config._experts_implementation = "eager"  # The others hide which inputs each expert gets.
        if "flash" in str(self._inner.config._attn_implementation):  # It cannot run in float32.
            self._inner.config._attn_implementation = "sdpa"
        self._batches = [{name: value.to(device) for name, value in batch.items()} for batch in batches]
        self.tokens = sum(batch["input_ids"].numel() for batch in batches)
        self._names = {id(parameter): name for name, parameter in named_weights(self._model)}
        self._blocks = shardable_blocks(self._inner)
        paths = {module: path for path, module in self._inner.named_modules()}
        # The module list that each block is in. An encoder-decoder has two.
        self._stacks = [paths[block].rpartition(".")[0] for block in self._blocks]
        self._outputs: dict[tuple[str, int], object] = {}  # By stack and batch.
        self._shared_state: dict[tuple[str, int], dict[object, object]] = {}  # By keyword argument and batch.

    def __len__(self) -> int:
        return len(self._blocks) + 1

    def parts(self) -> Iterator[tuple[list[str], dict[str, InputStats]]]:
        """Yield each block's parameter names, and their statistics by `plain_name`. Those in no block come last."""
        in_blocks = {id(parameter) for block in self._blocks for parameter in block.parameters()}
        outside = [parameter for parameter in self._model.parameters() if id(parameter) not in in_blocks]
        self._load_weights(outside)
        for index, block in enumerate(self._blocks):
            parameters = list(block.parameters())
            self._load_weights(parameters)
            stats = self._record(index, parameters)
            for parameter in parameters:
                parameter.data = parameter.new_empty(0)
            yield [self._names[id(parameter)] for parameter in parameters], stats
            stats.clear()  # Frees the moments, which the caller may still refer to.
        yield [self._names[id(parameter)] for parameter in outside], self._record(len(self._blocks), outside)

    def _load_weights(self, parameters: list[torch.nn.Parameter]) -> None:
        for parameter in parameters:
            value = self._weights[self._names[id(parameter)]]()
            parameter.data = value.to(self.device, torch.float32, copy=True, memory_format=torch.contiguous_format)

    def _record(self, target: int, parameters: list[torch.nn.Parameter]) -> dict[str, InputStats]:
        """Run every batch through block number `target`, and return the statistics of `parameters`.

        A `target` past the last block stands for the layers outside the blocks.
        """
        recorder = InputRecorder(weight for weight in parameters if "lora_" not in self._names[id(weight)])
        is_outside_blocks = target == len(self._blocks)
        batch_index = 0

        def block_forward(index: int, forward: Callable[..., object], *args: Any, **kwargs: Any) -> object:
            if index < target:
                return self._outputs[self._stacks[index], batch_index]
            if index == target:
                # Blocks pass some state on in mappings, such as the keys and values that later blocks reuse.
                mappings = {name: value for name, value in kwargs.items() if isinstance(value, MutableMapping)}
                for name, mapping in mappings.items():
                    mapping.update(self._shared_state.get((name, batch_index), {}))
                with recorder:
                    self._outputs[self._stacks[index], batch_index] = forward(*args, **kwargs)
                for name, mapping in mappings.items():
                    self._shared_state[name, batch_index] = dict(mapping)
            raise _StopForward

        def before_output_layer(head: torch.nn.Linear, inputs: tuple[torch.Tensor, ...]) -> None:
            with torch._C.DisableTorchFunction():
                recorder.add_inputs(head.weight, inputs[0])
            raise _StopForward

        with ExitStack() as stack, torch.no_grad():
            for index, block in enumerate(self._blocks):
                stack.enter_context(patched(block, forward=partial(block_forward, index, block.forward)))
            stack.enter_context(self._inner.get_output_embeddings().register_forward_pre_hook(before_output_layer))
            for batch_index, batch in enumerate(self._batches):  # noqa: B007
                with suppress(_StopForward), recorder if is_outside_blocks else nullcontext():
                    self._model(**batch, use_cache=False)
        return {
            plain_name(name): recorder.stats[id(parameter)]
            for name, parameter in self._model.named_parameters(remove_duplicate=False)
            if id(parameter) in recorder.stats
        }
