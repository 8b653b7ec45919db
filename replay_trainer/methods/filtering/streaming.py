"""Takes rows through a model a block at a time, holding only that block, the rows' activations and what is outside."""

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
from replay_trainer.methods.filtering.usage import Usage, Use
from replay_trainer.models.lineage import plain_name
from replay_trainer.scoped import patched


class _FarEnough(Exception):
    """Ends a forward pass."""


class Streamed:
    """The model's own forward runs once for each block, so its masks and positions are right in any architecture.

    The earlier blocks only hand on what the last of them gave. `batches` have no padding. Any `weights`
    stand for the model's own.
    """

    def __init__(
        self, model: torch.nn.Module, batches: Sequence[Inputs], device: torch.device, weights: Readers | None = None
    ) -> None:
        self._weights, self.device = {**readers(model), **(weights or {})}, device
        self._model = empty_copy(uncompiled(model)).requires_grad_(False).eval().to(device, torch.float32)
        self._inner = inner_model(self._model)
        for module in self._model.modules():
            if "_hf_hook" in vars(module):  # It would bring offloaded weights in place of ours.
                vars(module)["_hf_hook"] = ModelHook()
        self._inner.config._experts_implementation = "eager"  # The others do not show an expert its own inputs.
        self._batches = [{name: value.to(device) for name, value in batch.items()} for batch in batches]
        self.tokens = sum(batch["input_ids"].numel() for batch in batches)
        self._names = {id(parameter): name for name, parameter in named_weights(self._model)}
        self._blocks = shardable_blocks(self._inner)
        paths = {module: path for path, module in self._inner.named_modules()}
        self._stacks = [paths[block].rpartition(".")[0] for block in self._blocks]
        self._outputs: dict[tuple[str, int], object] = {}  # By stack and batch.
        self._shared: dict[tuple[str, int], dict[object, object]] = {}

    def __len__(self) -> int:
        return len(self._blocks) + 1

    def parts(self) -> Iterator[tuple[list[str], dict[str, Use]]]:
        """For each block, and last for the rest: its parameters' names, and their uses by `plain_name`."""
        inside = {id(parameter) for block in self._blocks for parameter in block.parameters()}
        self._fill(rest := [parameter for parameter in self._model.parameters() if id(parameter) not in inside])
        for place, block in enumerate(self._blocks):
            self._fill(parameters := list(block.parameters()))
            uses = self._run(place, parameters)
            for parameter in parameters:
                parameter.data = parameter.new_empty(0)
            yield [self._names[id(parameter)] for parameter in parameters], uses
            uses.clear()
        yield [self._names[id(parameter)] for parameter in rest], self._run(len(self._blocks), rest)

    def _fill(self, parameters: list[torch.nn.Parameter]) -> None:
        for parameter in parameters:
            value = self._weights[self._names[id(parameter)]]()
            parameter.data = value.to(self.device, torch.float32, copy=True, memory_format=torch.contiguous_format)

    def _run(self, place: int, parameters: list[torch.nn.Parameter]) -> dict[str, Use]:
        usage = Usage(one for one in parameters if "lora_" not in self._names[id(one)])
        is_last, now = place == len(self._blocks), 0

        def stand_in(at: int, forward: Callable[..., object], *args: Any, **kwargs: Any) -> object:
            if at < place:
                return self._outputs[self._stacks[at], now]
            if at == place:
                shared = {name: value for name, value in kwargs.items() if isinstance(value, MutableMapping)}
                for name, value in shared.items():  # Such as the keys that some blocks leave for later ones.
                    value.update(self._shared.get((name, now), {}))
                with usage:
                    self._outputs[self._stacks[at], now] = forward(*args, **kwargs)
                self._shared |= {(name, now): dict(value) for name, value in shared.items()}
            raise _FarEnough

        def at_the_head(head: torch.nn.Linear, inputs: tuple[torch.Tensor, ...]) -> None:
            with torch._C.DisableTorchFunction():
                usage.add_inputs(head.weight, inputs[0])
            raise _FarEnough

        with ExitStack() as stack, torch.no_grad():
            for at, block in enumerate(self._blocks):
                stack.enter_context(patched(block, forward=partial(stand_in, at, block.forward)))
            stack.enter_context(self._inner.get_output_embeddings().register_forward_pre_hook(at_the_head))
            for now, batch in enumerate(self._batches):  # noqa: B007
                with suppress(_FarEnough), usage if is_last else nullcontext():
                    self._model(**batch, use_cache=False)
        everyone = self._model.named_parameters(remove_duplicate=False)
        return {plain_name(name): usage.uses[id(one)] for name, one in everyone if id(one) in usage.uses}
