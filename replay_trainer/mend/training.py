"""The brief training that follows the filter: the new rows' own loss, and the KL from the base on old rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from replay_trainer.data.columns import Row
from replay_trainer.data.formats import PaddingCollator
from replay_trainer.data.model_kinds import model_kind
from replay_trainer.data.sources import Inputs
from replay_trainer.distributed import input_device
from replay_trainer.methods.distillation.kl import Labels, weighted_kl
from replay_trainer.scoring.logits import Logits
from replay_trainer.scoring.outputs import OutputReader
from replay_trainer.scoring.runner import length_batches

_MOST_ROWS_IN_A_PASS, _SORTED_STEPS = 32, 4


@dataclass(frozen=True)
class Lesson:
    """One forward pass. `teacher` has the states before its output layer, so the teacher itself need not be kept."""

    inputs: Inputs
    teacher: Logits | None = None


@dataclass(frozen=True)
class Side:
    """The passes of each step, which come round again if there are more steps, and the weights of their two losses."""

    steps: list[list[Lesson]]
    label_weight: float
    kl_weight: float


def lessons(rows: Sequence[Row], steps: int, size: int, teacher: torch.nn.Module | None) -> list[list[Lesson]]:
    """Rows of like length share a step, so that little of it is padding."""
    rows, size = rows[: steps * size], min(size, len(rows))
    collate, found = PaddingCollator(0), []
    for start in range(0, len(rows), size * _SORTED_STEPS):
        near = sorted(rows[start : start + size * _SORTED_STEPS], key=lambda row: len(row["input_ids"]))
        for at in np.random.default_rng(start).permutation(range(0, len(near), size)):
            own = near[at : at + size]
            passes = length_batches([len(row["input_ids"]) for row in own], _MOST_ROWS_IN_A_PASS)
            found.append([Lesson(collate([own[index] for index in batch])) for batch in passes])
    if teacher is None:
        return found
    with torch.no_grad():
        reader = OutputReader(teacher, _on(found[0][0].inputs, teacher))
        return [[replace(one, teacher=reader.read(_on(one.inputs, teacher))) for one in step] for step in found]


def _on(inputs: Inputs, model: torch.nn.Module) -> Inputs:
    return {name: value.to(input_device(model)) for name, value in inputs.items()}


def train(model: torch.nn.Module, sides: Sequence[Side], steps: int, rate: float) -> Iterator[int]:
    """Gives the number of steps taken, after each. There is no dropout, so the same rows give the same weights."""
    weights, device = [one for one in model.parameters() if one.requires_grad], input_device(model).type
    optimizer = torch.optim.AdamW(weights, rate, betas=(0.8, 0.99), weight_decay=0, fused=device in ("cpu", "cuda"))
    is_causal, is_mixed = model_kind(model) == "causal", device == "cuda" and torch.cuda.is_bf16_supported()
    reader = OutputReader(model, _on(sides[0].steps[0][0].inputs, model))
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate * min((step + 1) / math.ceil(steps / 16), 1, 2 * (1 - step / steps))
        for side in sides:
            own = side.steps[step % len(side.steps)]
            labels = [one.inputs["labels"][:, is_causal:] for one in own]
            labels = [found[found >= 0] for found in labels]
            tokens = sum(map(len, labels))
            for lesson, ids in zip(own, labels, strict=True):
                with torch.autocast(device, torch.bfloat16, is_mixed):
                    student = reader.read(_on(lesson.inputs, model))
                    factors = torch.full(ids.shape, side.kl_weight / tokens, device=student.hidden.device)
                    wanted = Labels(ids.to(factors.device), side.label_weight / tokens) if side.label_weight else None
                    loss, _ = weighted_kl(student, lesson.teacher, factors, wanted)
                loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield step + 1
