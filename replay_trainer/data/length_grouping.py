"""Regroups a step's collated rows, so that rows of like length share a pass and little of it is padding."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import torch

from replay_trainer.data.batching import ForwardPass
from replay_trainer.data.mixing import NEW
from replay_trainer.data.model_kinds import IGNORED
from replay_trainer.data.sources import Inputs

_COLUMNS = {"input_ids", "attention_mask", "labels"}


class _Row(NamedTuple):
    batch: ForwardPass
    place: int
    length: int


def _lengths(inputs: Inputs) -> list[int] | None:
    """If the rows are text that is padded on the right, with no label on the padding."""
    if inputs.keys() != _COLUMNS or not all(isinstance(value, torch.Tensor) for value in inputs.values()):
        return None
    mask = inputs["attention_mask"]
    if mask.ndim != 2 or any(value.shape != mask.shape for value in inputs.values()):
        return None
    lengths = mask.sum(1, keepdim=True)
    is_text = torch.arange(mask.shape[1], device=mask.device) < lengths
    is_plain = (mask == is_text).all() and (inputs["labels"][~is_text] == IGNORED).all() and lengths.all()
    return lengths.flatten().tolist() if is_plain else None


def one_row(inputs: Inputs) -> Inputs:
    """Where it can be taken out."""
    return {name: value[:1] for name, value in inputs.items()} if inputs.keys() <= _COLUMNS else inputs


def by_length(
    step: list[list[ForwardPass]], groups: Sequence[int], pass_tokens: int | None, multiple: int
) -> list[list[ForwardPass]]:
    """Rows move only among the passes of one group, and none of those gets more rows than it had.

    A pass is also cut in two wherever that spares more than `pass_tokens`, which is what a pass itself costs.
    """
    pools: dict[int, list[_Row]] = {}
    movable = set()
    for batch in (batch for passes in step for batch in passes if not batch.filler):
        if (lengths := _lengths(batch.inputs)) and len(lengths) == len(batch.draws):
            movable.add(id(batch))
            rows = (_Row(batch, place, length) for place, length in enumerate(lengths))
            pools.setdefault(groups[batch.draws[0].source], []).extend(rows)
    queues = {group: iter(sorted(rows, key=lambda row: -row.length)) for group, rows in pools.items()}

    def refilled(batch: ForwardPass) -> list[ForwardPass]:
        if id(batch) not in movable:
            return [batch]
        rows = list(islice(queues[groups[batch.draws[0].source]], len(batch.draws)))
        runs = list(_cut(rows, pass_tokens))
        if len(runs) == 1 and all(row.batch is batch for row in rows):
            return [batch]
        return [_joined(run, batch, multiple) for run in runs]

    return [[own for batch in passes for own in refilled(batch)] for passes in step]


def _cut(rows: list[_Row], pass_tokens: int | None) -> Iterator[list[_Row]]:
    """Of rows from the longest down."""
    spared, at = max(((rows[0].length - row.length) * (len(rows) - at), at) for at, row in enumerate(rows))
    if pass_tokens is None or spared <= pass_tokens:
        yield rows
    else:
        yield from _cut(rows[:at], pass_tokens)
        yield from _cut(rows[at:], pass_tokens)


def _joined(rows: list[_Row], slot: ForwardPass, multiple: int) -> ForwardPass:
    """No wider than the collator made the longest row's batch, which may be all that the model takes."""
    widest = rows[0].batch.inputs
    width = min(-(-rows[0].length // multiple) * multiple, widest["input_ids"].shape[1])
    inputs = {name: one.new_full((len(rows), width), IGNORED * (name == "labels")) for name, one in widest.items()}
    for index, (batch, place, length) in enumerate(rows):
        for name, value in inputs.items():
            value[index, :length] = batch.inputs[name][place, :length]
    draws, tokens = [row.batch.draws[row.place] for row in rows], [row.batch.tokens[row.place] for row in rows]
    return replace(slot, inputs=inputs, draws=draws, tokens=tokens, is_replay=[one.source != NEW for one in draws])
