"""Regroups a step's collated rows so that rows of similar length share a forward pass, which reduces padding."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

import torch

from replay_trainer.data.batching import ForwardPass
from replay_trainer.data.mixing import NEW
from replay_trainer.data.model_kinds import IGNORED
from replay_trainer.data.sources import Inputs

_COLUMNS = {"input_ids", "attention_mask", "labels"}


class _Row(NamedTuple):
    """A collated row: its batch, its position in that batch, and its length without padding."""

    batch: ForwardPass
    position: int
    length: int


def unpadded_lengths(inputs: Inputs) -> list[int] | None:
    """Return each row's length, or None unless the batch is right-padded text with no label on the padding."""
    if inputs.keys() != _COLUMNS or not all(isinstance(value, torch.Tensor) for value in inputs.values()):
        return None
    mask = inputs["attention_mask"]
    if mask.ndim != 2 or any(value.shape != mask.shape for value in inputs.values()):
        return None
    lengths = mask.sum(1, keepdim=True)
    is_text = torch.arange(mask.shape[1], device=mask.device) < lengths
    is_plain = (mask == is_text).all() and (inputs["labels"][~is_text] == IGNORED).all() and lengths.all()
    return lengths.flatten().tolist() if is_plain else None


def first_row_of_batch(inputs: Inputs) -> Inputs:
    """Return the first row of a text-only batch. Any other batch is returned whole, as it may not split by row."""
    return {name: value[:1] for name, value in inputs.items()} if inputs.keys() <= _COLUMNS else inputs


def regroup_by_length(
    step: list[list[ForwardPass]], groups: Sequence[int], pass_tokens: int | None, multiple: int
) -> list[list[ForwardPass]]:
    """Return the step's micro-batches with their rows regrouped by length.

    Rows move only among the passes of one group, and no pass gets more rows than it had.

    Args:
        step: The micro-batches of one optimizer step, each a list of passes.
        groups: The group of each source, as for `Batcher`.
        pass_tokens: The fixed cost of a pass, in tokens. A pass is split wherever that saves more padding than this.
            With None, no pass is split.
        multiple: Pad each regrouped pass to a multiple of this many tokens.
    """
    pools: dict[int, list[_Row]] = {}
    movable = set()
    for batch in chain.from_iterable(step):
        lengths = None if batch.filler or batch.from_parent_loader else unpadded_lengths(batch.inputs)
        if lengths and len(lengths) == len(batch.draws):
            movable.add(id(batch))
            rows = (_Row(batch, position, length) for position, length in enumerate(lengths))
            pools.setdefault(groups[batch.draws[0].source], []).extend(rows)
    queues = {group: iter(sorted(rows, key=lambda row: -row.length)) for group, rows in pools.items()}

    def refill(batch: ForwardPass) -> list[ForwardPass]:
        if id(batch) not in movable:
            return [batch]
        queue = queues[groups[batch.draws[0].source]]
        rows = list(islice(queue, len(batch.draws)))
        chunks = list(_split(rows, pass_tokens))
        if len(chunks) == 1 and all(row.batch is batch for row in rows):
            return [batch]
        return [_collate(chunk, batch, multiple) for chunk in chunks]

    return [list(chain.from_iterable(map(refill, passes))) for passes in step]


def _split(rows: list[_Row], pass_tokens: int | None) -> Iterator[list[_Row]]:
    """Split rows, sorted longest first, wherever that saves more than `pass_tokens` tokens of padding."""
    longest = rows[0].length
    savings = [((longest - row.length) * (len(rows) - index), index) for index, row in enumerate(rows)]
    saved_tokens, split_at = max(savings)
    if pass_tokens is None or saved_tokens <= pass_tokens:
        yield rows
    else:
        yield from _split(rows[:split_at], pass_tokens)
        yield from _split(rows[split_at:], pass_tokens)


def _collate(rows: list[_Row], original: ForwardPass, multiple: int) -> ForwardPass:
    """Return a copy of `original` that holds these rows, which are sorted longest first."""
    widest = rows[0].batch.inputs
    # Never pad beyond the collator's own width, which may be the model's whole context.
    width = min(math.ceil(rows[0].length / multiple) * multiple, widest["input_ids"].shape[1])
    inputs = {}
    for name, tensor in widest.items():
        inputs[name] = tensor.new_full((len(rows), width), IGNORED if name == "labels" else 0)
        for index, row in enumerate(rows):
            inputs[name][index, : row.length] = row.batch.inputs[name][row.position, : row.length]
    draws = [row.batch.draws[row.position] for row in rows]
    tokens = [row.batch.tokens[row.position] for row in rows]
    is_replay = [draw.source != NEW for draw in draws]
    return replace(original, inputs=inputs, draws=draws, tokens=tokens, is_replay=is_replay)
