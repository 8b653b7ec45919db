"""A causal model's ordinary loss, taken in tiles at the labelled positions, within the model's own forward pass."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from transformers.loss.loss_utils import ForCausalLMLoss

from replay_trainer.data.batching import labelled_positions, true_indices
from replay_trainer.data.model_kinds import inner_model, model_kind
from replay_trainer.data.sources import Inputs
from replay_trainer.distributed import uncompiled
from replay_trainer.inference.logits import Logits
from replay_trainer.inference.output_layer import intercept
from replay_trainer.inference.outputs import OutputReader
from replay_trainer.inference.tiled_loss import Distill, TokenLosses, tiled_loss
from replay_trainer.scoped import evaluating, patched

_ENGINE_PACKAGES = ("deepspeed", "torch", "accelerate")


class FusedLoss:
    """Replaces a causal model's loss function with one that never computes the full logits.

    The output layer is skipped and returns NaN. A model that uses its logits for anything else therefore fails the
    trial in `find`.

    Args:
        for_logs: Whether to compute the entropy too, which TRL logs.
    """

    def __init__(self, reader: OutputReader, for_logs: bool) -> None:
        self.reader = reader
        self._for_logs = for_logs
        self._distill: Distill | None = None
        self.last_losses: TokenLosses | None = None  # Of the last pass.

    @staticmethod
    def may_apply(model: torch.nn.Module, sample: Inputs) -> bool:
        """Return whether the model passes the checks that need no forward pass.

        Ranks may disagree, for example when only the first has a hook.
        """
        return _has_stock_loss(model) and isinstance(sample.get("labels"), torch.Tensor)

    @classmethod
    def find(cls, model: torch.nn.Module, sample: Inputs, for_logs: bool) -> "FusedLoss | None":
        """Return a fused loss if a trial shows that it can replace the model's loss, and otherwise None.

        The trial takes two forward passes, so all ranks call this together.
        """
        with evaluating(model):
            fused = cls(OutputReader(model, sample), for_logs)
            if fused.reader.head is None or _has_user_hooks(fused.reader.head):
                return None
            # Liger uses its own loss only in training mode.
            with (
                patched(inner_model(model), training=True),
                fused._replace_loss_function(sample, 1.0, is_trial=True) as totals,
            ):
                loss = model(**sample).loss
        is_same_loss = len(totals) == 1 and loss is not None and loss.to(totals[0].device) == totals[0]
        return fused if is_same_loss else None

    @contextmanager
    def distilling(self, distill: Distill | None) -> Iterator[None]:
        """Add this KL to the loss of a forward pass within the block."""
        with patched(self, _distill=distill):
            yield

    def loss(self, compute: Callable[[], torch.Tensor], inputs: Inputs, share: float, tokens: int) -> torch.Tensor:
        """Return `share` times the pass's mean loss, plus any KL.

        Args:
            compute: Runs the model's forward pass on `inputs`, and returns its loss.
            tokens: The number of labelled tokens in the pass.
        """
        with self._replace_loss_function(inputs, share / max(tokens, 1), tokens) as totals:
            loss = compute()
        (total,) = totals
        # `loss - total` is whatever the model adds to the loss in training.
        return total.to(loss.device) + share * (loss - total.to(loss.device))

    def loss_from_states(self, hidden: torch.Tensor, inputs: Inputs, share: float, tokens: int) -> torch.Tensor:
        """Return what `loss` would, given the last hidden states of `inputs` from a larger forward pass."""
        indices = true_indices(labelled_positions(inputs, causal=True), tokens)
        return self._in_tiles(hidden, inputs, indices, share / max(tokens, 1))

    def _in_tiles(self, hidden: torch.Tensor, inputs: Inputs, indices: torch.Tensor, factor: float) -> torch.Tensor:
        """Return `factor` times the summed loss at these flat positions, plus any KL."""
        ids = inputs.get("shift_labels", inputs["labels"].roll(-1, 1)).flatten()[indices]

        def in_tiles(student: Logits) -> torch.Tensor:
            losses = tiled_loss(student, ids, factor, self._distill, with_entropy=self._for_logs)
            self.last_losses = replace(losses, total=losses.total.detach())
            return losses.total

        states = hidden.flatten(0, 1)[indices.to(hidden.device)]
        return self.reader.with_head_weights(Logits(states, scale=self.reader.scale, cap=self.reader.cap), in_tiles)

    @contextmanager
    def _replace_loss_function(
        self, inputs: Inputs, label_factor: float, tokens: int | None = None, is_trial: bool = False
    ) -> Iterator[list[torch.Tensor]]:
        """Make the model use the tiled loss within the block. Yields the list of losses it computes."""
        reader = self.reader
        head = self.reader.head
        assert head is not None
        totals: list[torch.Tensor] = []
        labelled = labelled_positions(inputs, causal=True)
        batch_labels = inputs.get("shift_labels", inputs["labels"])
        version = batch_labels._version  # Changes if the labels are edited in place.

        def loss_function(logits: torch.Tensor, labels: object = None, *_: object, **kwargs: object) -> torch.Tensor:
            passed = kwargs.get("shift_labels") if "shift_labels" in inputs else labels
            # Prompt tuning adds positions, and a wrapper of the model's forward may mask labels.
            is_unchanged = (
                len(hidden_states) == 1
                and hidden_states[0].shape[:2] == labelled.shape
                and batch_labels._version == version
            )
            if is_trial and not (is_unchanged and passed is batch_labels):
                return logits.new_full((), torch.nan)
            if not is_unchanged or not (passed is batch_labels or _equal(passed, batch_labels)):
                raise RuntimeError(
                    "Something changed a batch's labels inside the model, which it had not done at the first step. "
                    "Change them in the collator, or override compute_loss, which keeps the general path."
                )
            totals.append(self._in_tiles(hidden_states[0], inputs, true_indices(labelled, tokens), label_factor))
            return totals[0].clone()

        attributes = vars(reader.inner)
        with intercept(head, stand_in=torch.nan) as hidden_states:
            attributes["_loss_function"] = loss_function
            try:
                yield totals
            finally:
                del attributes["_loss_function"]


def is_compiled(model: torch.nn.Module) -> bool:
    """Return whether any part of the model is compiled.

    Dynamo would trace the fused loss's replacement functions, and some versions then lose the gradient.
    """
    return any(
        uncompiled(module) is not module
        or module._compiled_call_impl
        or hasattr(module.forward, "_torchdynamo_orig_callable")
        for module in model.modules()
    )


def _equal(passed: object, given: torch.Tensor) -> bool:
    return isinstance(passed, torch.Tensor) and passed.to(given.device).equal(given)


def _has_stock_loss(model: torch.nn.Module) -> bool:
    """Return whether this is a transformers causal model that calls the standard loss, with no user hooks."""
    inner = inner_model(model)
    forward = inspect.unwrap(type(inner).forward)
    return (
        model_kind(model) == "causal"
        and forward.__module__.startswith("transformers.models.")
        and "loss_function" in forward.__code__.co_names
        and "_loss_function" not in vars(inner)
        and inner.loss_function is ForCausalLMLoss
        and not any(
            _has_user_hooks(module) for module in (model, inner, inner.get_output_embeddings()) if module is not None
        )
    )


def _has_user_hooks(module: torch.nn.Module) -> bool:
    """Return whether the module has a forward hook of the user's, which may read logits or change labels."""
    registered = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    hooks = (getattr(hook, "func", hook) for hook in registered)
    return any(str(getattr(hook, "__module__", "")).partition(".")[0] not in _ENGINE_PACKAGES for hook in hooks)
