"""The brief training that follows the filter: the new rows' own loss, and the KL from the base on old rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from replay_trainer.data.columns import Row
from replay_trainer.distributed import input_device
from replay_trainer.inference.likelihood import TokenScorer
from replay_trainer.inference.logits import Logits
from replay_trainer.inference.tiled_loss import Distill, tiled_loss
from replay_trainer.repairing.batches import RowBatch, RowBatcher
from replay_trainer.scoped import evaluating

_SORTED_STEPS = 4


@dataclass(frozen=True)
class DistillationBatch:
    """`teacher` has the states before its output layer, so the teacher itself need not be kept."""

    rows: RowBatch
    teacher: Logits


@dataclass(frozen=True)
class LossTerm:
    """The passes of each step, which come round again if there are more steps, and the weights of their two losses."""

    steps: list[list[DistillationBatch]]
    label_weight: float
    kl_weight: float
    first_token_weight: float = 1.0


def distillation_steps(
    rows: Sequence[Row], steps: int, size: int, packer: RowBatcher, teacher: torch.nn.Module
) -> list[list[DistillationBatch]]:
    """Rows of like length share a step, so that little of it is padding."""
    rows, size, found = rows[: steps * size], min(size, len(rows)), []
    for start in range(0, len(rows), size * _SORTED_STEPS):
        near = sorted(rows[start : start + size * _SORTED_STEPS], key=lambda row: len(row["input_ids"]))
        order = np.random.default_rng(start).permutation(range(0, len(near), size))
        found += [packer.passes(near[at : at + size]) for at in order]
    return with_teacher_outputs(found, teacher)


def with_teacher_outputs(
    steps: Sequence[Sequence[RowBatch]], teacher: torch.nn.Module
) -> list[list[DistillationBatch]]:
    with evaluating(teacher):
        scorer = TokenScorer(teacher, input_device(teacher))
        return [[DistillationBatch(one, one.read(scorer)[0]) for one in step] for step in steps]


def train(model: torch.nn.Module, sides: Sequence[LossTerm], steps: int, rate: float) -> Iterator[int]:
    """Gives the number of steps taken, after each. There is no dropout, so the same rows give the same weights."""
    weights, device = [one for one in model.parameters() if one.requires_grad], input_device(model).type
    optimizer = torch.optim.AdamW(weights, rate, betas=(0.8, 0.99), weight_decay=0, fused=device in ("cpu", "cuda"))
    is_mixed = any(one.dtype == torch.bfloat16 for one in model.parameters())
    autocast = partial(
        torch.autocast, device, torch.bfloat16, is_mixed or (device == "cuda" and torch.cuda.is_bf16_supported())
    )
    with autocast():
        scorer = TokenScorer(model, input_device(model))
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate * min((step + 1) / math.ceil(steps / 16), 1, 2 * (1 - step / steps))
        for side in sides:
            own = side.steps[step % len(side.steps)]
            tokens = sum(len(labels) for lesson in own for labels in lesson.rows.labels)
            for lesson in own:
                with autocast():
                    student, ids = lesson.rows.read(scorer)
                    factors = torch.where(lesson.rows.begins_answer, side.first_token_weight, 1.0).to(ids.device)
                    factors *= side.kl_weight / tokens
                    loss = tiled_loss(student, ids, side.label_weight / tokens, Distill(lesson.teacher, factors)).total
                loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield step + 1
