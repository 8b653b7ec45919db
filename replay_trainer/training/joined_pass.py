"""Runs a step's replay rows within the forward pass of its new rows.

On a GPU, a pass on a few short rows launches as many kernels as a full batch does, and takes nearly as long.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from replay_trainer.data.batching import ForwardPass
from replay_trainer.data.length_grouping import unpadded_lengths
from replay_trainer.data.model_kinds import IGNORED, text_config
from replay_trainer.training.backend import TrainerBackend

# Takes a function that computes a pass's loss, and the pass. Returns the loss to train on.
AroundLoss = Callable[[Callable[[], torch.Tensor], ForwardPass], torch.Tensor]
TEXT_INPUTS = {"input_ids", "attention_mask", "labels"}
PASS_TOKENS = 2048  # On an accelerator, a pass of its own costs about as much as this many more tokens.
_MOST_ADDED_BYTES = 2**29
# What a layer keeps of a token for the backward pass, in bytes for each channel: everything, or only its input.
_KEPT_BYTES, _CHECKPOINTED_BYTES = 64, 2


def most_added_tokens(backend: TrainerBackend) -> int:
    """Return how many tokens, with padding, replay rows may add to the user's batch."""
    config = text_config(backend.model)
    width, layers = getattr(config, "hidden_size", 0), getattr(config, "num_hidden_layers", 0)
    if not (width and layers):
        return 0
    per_channel = (
        layers * _CHECKPOINTED_BYTES + _KEPT_BYTES if backend.checkpoints_activations else layers * _KEPT_BYTES
    )
    return min(_MOST_ADDED_BYTES // (width * per_channel), PASS_TOKENS)


def _padded_size(passes: Sequence[ForwardPass]) -> int:
    shapes = [batch.inputs["input_ids"].shape for batch in passes]
    return sum(rows for rows, _ in shapes) * max(width for _, width in shapes)


def joinable(new: ForwardPass, others: Sequence[ForwardPass], most_added: int) -> list[ForwardPass]:
    """Return the replay passes among `others` that fit into the pass of new rows."""
    if not most_added or new.inputs.keys() != TEXT_INPUTS:
        return []
    chosen: list[ForwardPass] = []
    for batch in reversed(others):  # The shortest rows come last.
        is_right_padded_text = all(batch.is_replay) and unpadded_lengths(batch.inputs)
        if is_right_padded_text and _padded_size([new, *chosen, batch]) - _padded_size([new]) <= most_added:
            chosen.append(batch)
    return chosen


class JoinedPass:
    """A pass of new rows, with replay rows beneath them.

    Those have no labels there, so the trainer's loss is as it was. Their own loss is taken from the hidden states.

    Attributes:
        batch: The pass to train on, with `around_loss`.
        replay_share: The share of its padded tokens that the replay rows have added.
        replay_loss: The replay rows' part of the loss, once it has run.
    """

    def __init__(
        self, backend: TrainerBackend, new: ForwardPass, replay: Sequence[ForwardPass], around_loss: AroundLoss
    ) -> None:
        self._backend = backend
        self._replay = replay
        self._around_loss = around_loss
        self._new_rows = len(new.inputs["input_ids"])
        self.replay_share = 1 - _padded_size([new]) / _padded_size([new, *replay])
        width = max(batch.inputs["input_ids"].shape[1] for batch in (new, *replay))
        inputs = {}
        for name, own in new.inputs.items():
            padding = IGNORED if name == "labels" else 0
            added = [batch.inputs[name].to(own.device) for batch in replay]
            if name == "labels":
                added = [torch.full_like(labels, IGNORED) for labels in added]
            padded = (
                torch.nn.functional.pad(rows, (0, width - rows.shape[1]), value=padding) for rows in (own, *added)
            )
            inputs[name] = torch.cat(list(padded))
        self.batch = replace(new, inputs=inputs)

    def around_loss(self, compute: Callable[[], torch.Tensor], batch: ForwardPass) -> torch.Tensor:
        backend = self._backend
        fused = backend.fused_loss
        assert fused is not None
        with fused.reader.watching() as seen:
            new_loss = self._around_loss(compute, batch)
        (hidden,) = seen
        assert hidden is not None
        losses = []
        start = self._new_rows
        for part in self._replay:
            # Padding on the right needs no mask, which the teacher would wait for the device to read.
            inputs = backend.on_device({name: part.inputs[name] for name in ("input_ids", "labels")})
            rows, width = inputs["input_ids"].shape
            states = hidden[start : start + rows, :width]
            from_states = partial(fused.loss_from_states, states, inputs, part.share, sum(part.tokens))
            with backend.engine.autocast():
                losses.append(self._around_loss(from_states, replace(part, inputs=inputs)).to(new_loss.device))
            start += rows
        replay_loss = torch.stack(losses).sum()
        self.replay_loss = replay_loss.detach()
        return new_loss + replay_loss
