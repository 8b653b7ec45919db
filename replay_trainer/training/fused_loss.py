"""A causal model's ordinary loss, taken in tiles at the labelled positions, within the model's own forward pass."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from transformers.loss.loss_utils import ForCausalLMLoss

from replay_trainer.data.batching import labelled_positions
from replay_trainer.data.model_kinds import inner_model, model_kind
from replay_trainer.data.sources import Inputs
from replay_trainer.distributed import uncompiled
from replay_trainer.inference.logits import Logits
from replay_trainer.inference.output_layer import intercept
from replay_trainer.inference.outputs import OutputReader
from replay_trainer.inference.tiled_loss import Distill, TokenLosses, tiled_loss
from replay_trainer.scoped import evaluating, patched

_ENGINES = ("deepspeed", "torch", "accelerate")


class FusedLoss:
    """The output layer gives a stand-in of NaN, so a model that has another use for its logits fails the trial."""

    def __init__(self, reader: OutputReader, for_logs: bool) -> None:
        self._reader, self._for_logs = reader, for_logs
        self._distill: Distill | None = None
        self.last_losses: TokenLosses | None = None  # Of the last pass.

    @staticmethod
    def may_fit(model: torch.nn.Module, sample: Inputs) -> bool:
        """What can be told without running it. Ranks may differ here, as when only the first has a hook."""
        return _has_stock_loss(model) and isinstance(sample.get("labels"), torch.Tensor)

    @classmethod
    def find(cls, model: torch.nn.Module, sample: Inputs, for_logs: bool) -> "FusedLoss | None":
        """If it gives the model's own loss. That takes two forward passes, so all ranks call it together."""
        with evaluating(model):
            found = cls(OutputReader(model, sample), for_logs)
            if found._reader.head is None or _is_watched(found._reader.head):
                return None
            # Liger takes its own loss in training alone.
            with patched(inner_model(model), training=True), found._in_place(sample, 1.0, is_trial=True) as totals:
                loss = model(**sample).loss
        return found if len(totals) == 1 and loss is not None and loss.to(totals[0].device) == totals[0] else None

    @contextmanager
    def distilling(self, distill: Distill | None) -> Iterator[None]:
        """Add this KL to the loss of a forward pass within the block."""
        with patched(self, _distill=distill):
            yield

    def loss(self, compute: Callable[[], torch.Tensor], inputs: Inputs, share: float, tokens: int) -> torch.Tensor:
        """`share` times the mean loss that `compute` stands for, and any KL."""
        with self._in_place(inputs, share / max(tokens, 1)) as totals:
            loss = compute()
        (total,) = totals
        return total.to(loss.device) + share * (loss - total.to(loss.device))  # Whatever the model adds in training.

    @contextmanager
    def _in_place(self, inputs: Inputs, label_factor: float, is_trial: bool = False) -> Iterator[list[torch.Tensor]]:
        reader, head = self._reader, self._reader.head
        assert head is not None
        totals: list[torch.Tensor] = []
        labelled = labelled_positions(inputs, causal=True)
        ids = inputs.get("shift_labels", inputs["labels"].roll(-1, 1))[labelled]
        version = (given := inputs.get("shift_labels", inputs["labels"]))._version

        def in_tiles(student: Logits) -> torch.Tensor:
            losses = tiled_loss(student, ids, label_factor, self._distill, with_entropy=self._for_logs)
            self.last_losses = replace(losses, total=losses.total.detach())
            return losses.total

        def loss_function(logits: torch.Tensor, labels: object = None, *_: object, **named: object) -> torch.Tensor:
            passed = named.get("shift_labels") if "shift_labels" in inputs else labels
            # Prompt tuning adds positions, and a wrapper of the model's forward may mask labels.
            is_as_given = len(seen) == 1 and seen[0].shape[:2] == labelled.shape and given._version == version
            if is_trial and not (is_as_given and passed is given):
                return logits.new_full((), torch.nan)
            if not is_as_given or not (passed is given or _equal(passed, given)):
                raise RuntimeError(
                    "Something changed a batch's labels inside the model, which it had not done at the first step. "
                    "Change them in the collator, or override compute_loss, which keeps the general path."
                )
            student = Logits(seen[0][labelled.to(seen[0].device)], scale=reader.scale, cap=reader.cap)
            totals.append(reader.through_head(student, in_tiles))
            return totals[0].clone()

        own = vars(reader.inner)
        with intercept(head, stand_in=torch.nan) as seen:
            own["_loss_function"] = loss_function
            try:
                yield totals
            finally:
                del own["_loss_function"]


def is_compiled(model: torch.nn.Module) -> bool:
    """In whole or in part. Dynamo would trace the stand-ins, and some versions then lose the gradient."""
    return any(
        uncompiled(one) is not one or one._compiled_call_impl or hasattr(one.forward, "_torchdynamo_orig_callable")
        for one in model.modules()
    )


def _equal(passed: object, given: torch.Tensor) -> bool:
    return isinstance(passed, torch.Tensor) and passed.to(given.device).equal(given)


def _has_stock_loss(model: torch.nn.Module) -> bool:
    inner = inner_model(model)
    forward = inspect.unwrap(type(inner).forward)
    return (
        model_kind(model) == "causal"
        and forward.__module__.startswith("transformers.models.")
        and "loss_function" in forward.__code__.co_names
        and "_loss_function" not in vars(inner)
        and inner.loss_function is ForCausalLMLoss
        and not any(_is_watched(one) for one in (model, inner, inner.get_output_embeddings()) if one is not None)
    )


def _is_watched(module: torch.nn.Module) -> bool:
    """A user's hook may read the logits, or change the labels."""
    found = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    hooks = (getattr(hook, "func", hook) for hook in found)
    return any(str(getattr(hook, "__module__", "")).partition(".")[0] not in _ENGINES for hook in hooks)
