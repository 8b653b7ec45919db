"""Reading a model's outputs at a batch's labelled positions, as hidden states instead of logits where possible."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TypeVar

import torch

from replay_trainer.data.batching import batch_size_of, labelled_positions, true_indices
from replay_trainer.data.model_kinds import decoder_ids, inner_model, is_contrastive, model_inputs, model_kind
from replay_trainer.data.sources import Inputs
from replay_trainer.distributed import is_sharded, with_gathered
from replay_trainer.inference.logits import Logits, TopTokens
from replay_trainer.inference.output_layer import all_logits, find_output_layer, intercept
from replay_trainer.scoped import evaluating

Result = TypeVar("Result")


class OutputReader:
    """Reads a model's outputs for distillation. Under ZeRO-3 all ranks call each method together.

    It runs the model on `sample` to find the linear output layer. If there is one, the outputs are that layer's inputs
    and weights, so the full logits are never computed.

    Attributes:
        head: The linear output layer, or None if the model's logits must be read directly.
        trunk: The module whose output goes into `head`, if there is one.
        scale, cap: The factor and soft cap that the model applies to the logits.
    """

    def __init__(self, model: torch.nn.Module, sample: Inputs) -> None:
        self.model = model
        self.inner = inner_model(model)
        self.kind = model_kind(model)
        parameters = inspect.signature(type(self.inner).forward).parameters.values()
        self._accepts_kwargs = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
        self._input_names = model_inputs(model)
        self._is_sharded = is_sharded(model)
        with evaluating(model):
            layer = find_output_layer(model, self._inputs(sample, has_head=True))
        self.is_at_labels = True  # False once outputs were read that do not match labels one to one.
        self.head = layer.linear if layer else None
        self.trunk = layer.trunk if layer else None
        self.scale, self.cap = (layer.scale, layer.cap) if layer else (1.0, None)

    def _inputs(self, batch: Inputs, has_head: bool) -> Inputs:
        inputs = {name: value for name, value in batch.items() if self._accepts_kwargs or name in self._input_names}
        if self.kind == "other" and not has_head:  # Its forward may insist on labels.
            return inputs
        if self.kind == "seq2seq" and "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = decoder_ids(self.model, batch["labels"])
        inputs = {name: value for name, value in inputs.items() if name not in ("labels", "shift_labels")}
        return inputs if self.kind == "other" else inputs | {"use_cache": False}

    def read(self, batch: Inputs, tokens: int | None = None) -> Logits:
        """Run a forward pass and return its outputs. For a sharded model, the head's weights are detached copies.

        `tokens` is the number of labelled tokens, if that is known.
        """
        logits = self.select_labelled(self._forward(batch), batch, tokens)
        if self.head is None:
            return logits
        if not (self._is_sharded or self.head.weight.is_meta):
            logits = replace(logits, hidden=logits.hidden.to(self.head.weight.device))
            return replace(logits, weight=self.head.weight, bias=self.head.bias)
        copies = []

        def copy_weights(gathered: Logits) -> torch.Tensor:
            weight = None if gathered.weight is None else gathered.weight.detach().clone()
            bias = None if gathered.bias is None else gathered.bias.detach().clone()
            copies.append(replace(gathered, weight=weight, bias=bias))
            return gathered.hidden

        self.with_head_weights(logits, copy_weights)
        return copies[0]

    def with_head_weights(self, logits: Logits, work: Callable[[Logits], Result]) -> Result:
        """Return `work(logits)`, called with the output layer's weights attached while they are gathered."""

        def with_weights(hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Result:
            return work(replace(logits, hidden=hidden, weight=weight, bias=bias))

        return work(logits) if self.head is None else with_gathered(self.head, with_weights, logits.hidden)

    def _forward(self, batch: Inputs) -> torch.Tensor:
        if self.head is None:
            logits = all_logits(self.model(**self._inputs(batch, has_head=False)))
            if logits is None:
                raise ValueError("Distillation needs a model that returns 'logits'. Use replay without KL weights.")
            return logits
        with intercept(self.head) as hidden_states:
            self.model(**self._inputs(batch, has_head=True))
        return hidden_states[0]

    @contextmanager
    def watching(self) -> Iterator[list[torch.Tensor | None]]:
        """Record the outputs of the caller's forward passes, for `reuse`.

        The hook goes on the trunk where there is one, because TRL's loss never calls the output layer.
        """
        seen: list[torch.Tensor | None] = []
        with ExitStack() as stack:
            if self.head is None:
                hook = self.model.register_forward_hook(lambda _, __, out: seen.append(all_logits(out)))
            elif self.trunk is None:
                hook = self.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
            else:
                hook = self.trunk.register_forward_hook(lambda _, __, output: seen.append(output[0]))
            stack.enter_context(hook)
            yield seen

    def reuse(self, seen: Sequence[torch.Tensor | None], batch: Inputs, tokens: int | None = None) -> Logits:
        """Return the outputs that `watching` recorded for this batch, to pass to `with_head_weights`.

        If no recorded pass matches the batch, a new forward pass is run.
        """
        rows = batch_size_of(batch)
        usable = (output for output in seen if output is not None and output.requires_grad and len(output) == rows)
        states = next(usable, None)
        return self.select_labelled(self._forward(batch) if states is None else states, batch, tokens)

    def select_labelled(self, states: torch.Tensor, batch: Inputs, tokens: int | None) -> Logits:
        """Return the outputs at the labelled positions, or all outputs if they do not match the labels."""
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, torch.Tensor):
            return self._all_outputs(states, batch)
        labelled = labelled_positions(batch, self.kind == "causal").to(states.device)
        is_by_token = self.kind != "other" or "input_ids" in batch or states.shape[:2] == labelled.shape
        if states.ndim == 3 and labelled.ndim == 2 and is_by_token:
            indices = true_indices(labelled, tokens if self.kind != "other" else None)
            rows, positions = indices // labelled.shape[1], indices % labelled.shape[1]
            # Prompt tuning puts positions in front. A causal loss may have left out the last, which predicts nothing.
            states = states[rows, positions + max(states.shape[1] - labelled.shape[1], 0)]
        elif states.ndim <= 2 and labelled.numel() == len(states):
            states = states.reshape(len(states), -1)[labelled.flatten()]
        else:
            return self._all_outputs(states, batch)
        if self.head is not None:
            return Logits(states, scale=self.scale, cap=self.cap)
        if states.shape[1] == 1 or labels.is_floating_point():  # Each logit is a binary decision.
            states = torch.stack([states.flatten(), torch.zeros_like(states).flatten()], 1)
        return Logits(states)

    def _all_outputs(self, states: torch.Tensor, batch: Inputs) -> Logits:
        """Return every output, for a head whose labels are spans, boxes, transcripts or the batch's other rows."""
        if self.head is not None or states.ndim < 2 or len(states) != batch_size_of(batch):
            raise ValueError(f"Distillation cannot match logits of shape {list(states.shape)} with their rows.")
        self.is_at_labels = False
        mask = batch.get("attention_mask")
        if states.ndim == 4 and states.shape[1] == getattr(self.inner.config, "num_labels", None):
            states = states.movedim(1, -1)  # A class for each pixel.
        elif (
            states.ndim == 3
            and mask is not None
            and states.shape[2] == mask.shape[1]
            and not is_contrastive(self.model)
        ):
            # The head chooses among the input tokens, so padding is ruled out.
            states = states.masked_fill(~mask[:, None].bool().to(states.device), -torch.inf)
        return Logits(states.flatten(0, -2))

    def top_tokens(self, batch: Inputs, count: int) -> TopTokens:
        """Return the `count` likeliest outputs at each labelled position, for storing.

        Outputs that do not match labels one to one are refused, since their number may depend on the batch.
        """
        logits = self.read(batch)
        if not self.is_at_labels:
            raise ValueError(
                "Only outputs that have a label each can be stored. Drop teacher_top_k, or the buffer's top_k."
            )
        return TopTokens.of(logits, count)
