"""A model's outputs at a batch's labelled positions. Where it can, it stops short of the output layer."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TypeVar

import torch

from replay_trainer.data.batching import batch_size_of, labelled_positions
from replay_trainer.data.model_kinds import decoder_ids, inner_model, is_contrastive, model_inputs, model_kind
from replay_trainer.data.sources import Inputs
from replay_trainer.distributed import is_sharded, with_gathered
from replay_trainer.inference.logits import Logits, TopTokens
from replay_trainer.inference.output_layer import all_logits, find_output_layer, intercept
from replay_trainer.scoped import evaluating

Result = TypeVar("Result")


class OutputReader:
    """Tries the model on `sample` to learn how its logits come about. Under ZeRO-3 all ranks call it together."""

    def __init__(self, model: torch.nn.Module, sample: Inputs) -> None:
        self.model, self.inner, self.kind = model, inner_model(model), model_kind(model)
        parameters = inspect.signature(type(self.inner).forward).parameters.values()
        self._takes_any = any(found.kind == found.VAR_KEYWORD for found in parameters)
        self._declared, self._is_sharded = model_inputs(model), is_sharded(model)
        with evaluating(model):
            layer = find_output_layer(model, self._inputs(sample, has_head=True))
        self.is_at_labels = True  # False once it has read a head whose outputs have no label each.
        self.head = layer.linear if layer else None
        self.trunk = layer.trunk if layer else None
        self.scale, self.cap = (layer.scale, layer.cap) if layer else (1.0, None)

    def _inputs(self, batch: Inputs, has_head: bool) -> Inputs:
        inputs = {name: value for name, value in batch.items() if self._takes_any or name in self._declared}
        if self.kind == "other" and not has_head:  # Its forward may insist on labels.
            return inputs
        if self.kind == "seq2seq" and "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = decoder_ids(self.model, batch["labels"])
        inputs = {name: value for name, value in inputs.items() if name not in ("labels", "shift_labels")}
        return inputs if self.kind == "other" else inputs | {"use_cache": False}

    def read(self, batch: Inputs) -> Logits:
        """By a forward pass of its own. A sharded model's give no gradient."""
        logits = self._at_labels(self._forward(batch), batch)
        if self.head is None:
            return logits
        if not (self._is_sharded or self.head.weight.is_meta):
            logits = replace(logits, hidden=logits.hidden.to(self.head.weight.device))
            return replace(logits, weight=self.head.weight, bias=self.head.bias)
        found = []

        def keep(whole: Logits) -> torch.Tensor:
            weight, bias = (None if value is None else value.detach().clone() for value in (whole.weight, whole.bias))
            found.append(replace(whole, weight=weight, bias=bias))
            return whole.hidden

        self.through_head(logits, keep)
        return found[0]

    def through_head(self, logits: Logits, work: Callable[[Logits], Result]) -> Result:
        """Give `work` the layer's weights while an engine has them gathered."""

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
        """Collects what `reuse` needs from someone else's forward pass. TRL's never calls the output layer."""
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

    def reuse(self, seen: Sequence[torch.Tensor | None], batch: Inputs) -> Logits:
        """For `through_head`. If the watched pass was not one on this batch, it takes a pass of its own."""
        rows = batch_size_of(batch)
        usable = (found for found in seen if found is not None and found.requires_grad and len(found) == rows)
        states = next(usable, None)
        return self._at_labels(self._forward(batch) if states is None else states, batch)

    def _at_labels(self, states: torch.Tensor, batch: Inputs) -> Logits:
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, torch.Tensor):
            return self._everywhere(states, batch)
        labelled = labelled_positions(batch, self.kind == "causal").to(states.device)
        is_by_token = self.kind != "other" or "input_ids" in batch or states.shape[:2] == labelled.shape
        if states.ndim == 3 and labelled.ndim == 2 and is_by_token:
            rows, positions = labelled.nonzero(as_tuple=True)
            # Prompt tuning puts positions in front. A causal loss may have left out the last, which predicts nothing.
            states = states[rows, positions + max(states.shape[1] - labelled.shape[1], 0)]
        elif states.ndim <= 2 and labelled.numel() == len(states):
            states = states.reshape(len(states), -1)[labelled.flatten()]
        else:
            return self._everywhere(states, batch)
        if self.head is not None:
            return Logits(states, scale=self.scale, cap=self.cap)
        if states.shape[1] == 1 or labels.is_floating_point():  # Each logit is a choice of yes or no.
            states = torch.stack([states.flatten(), torch.zeros_like(states).flatten()], 1)
        return Logits(states)

    def _everywhere(self, states: torch.Tensor, batch: Inputs) -> Logits:
        """Every output, for a head whose labels are spans, boxes, transcripts or the batch's other rows."""
        if self.head is not None or states.ndim < 2 or len(states) != batch_size_of(batch):
            raise ValueError(f"Distillation cannot match logits of shape {list(states.shape)} with their rows.")
        self.is_at_labels, mask = False, batch.get("attention_mask")
        if states.ndim == 4 and states.shape[1] == getattr(self.inner.config, "num_labels", None):
            states = states.movedim(1, -1)  # A class for each pixel.
        elif (
            states.ndim == 3
            and mask is not None
            and states.shape[2] == mask.shape[1]
            and not is_contrastive(self.model)
        ):
            states = states.masked_fill(~mask[:, None].bool().to(states.device), -torch.inf)  # A choice of a token.
        return Logits(states.flatten(0, -2))

    def top_tokens(self, batch: Inputs, count: int) -> TopTokens:
        """To store. How many other outputs a row has may depend on its batch."""
        found = self.read(batch)
        if not self.is_at_labels:
            raise ValueError(
                "Only outputs that have a label each can be stored. Drop teacher_top_k, or the buffer's top_k."
            )
        return TopTokens.of(found, count)
