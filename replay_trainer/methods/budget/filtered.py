"""For `on_budget_miss="filter"`: the trained weights through the repair's filter, at several strengths."""

from collections.abc import Mapping
from functools import partial

import torch

from replay_trainer.data.model_kinds import inner_model, model_kind
from replay_trainer.distributed import named_weights
from replay_trainer.distributed.copies import readers
from replay_trainer.methods.context import RunContext
from replay_trainer.methods.filtering import FILTER_ROWS, Weights, filtered_parts
from replay_trainer.methods.filtering.streaming import Streamed
from replay_trainer.models.checksums import is_zero_factor
from replay_trainer.models.lora import has_fresh_adapter

_STRENGTHS = (1 / 64, 1 / 16, 1 / 4, 1.0, 4.0, 16.0)


def check_can_filter(context: RunContext) -> None:
    user, remedy, model = "on_budget_miss='filter'", "Use 'repair'", context.model
    context.backend.check_mixes_rows(user, remedy)
    needs = {
        "one process or DDP": not context.backend.engine.takes_weights,
        "a model that writes text": model_kind(model) != "other" and inner_model(model).main_input_name == "input_ids",
        "weights that are not quantized": not getattr(inner_model(model), "is_quantized", False),
        "whole weights or a fresh LoRA adapter": not getattr(model, "peft_config", None) or has_fresh_adapter(model),
    }
    for need in (need for need, is_met in needs.items() if not is_met):
        raise ValueError(f"{user} needs {need}. {remedy}, and `replay-trainer repair` afterwards if need be.")


def filtered_weights(context: RunContext, start: Mapping[str, torch.Tensor]) -> dict[float, Weights]:
    """By strength, on the CPU. `start` has the starting values of those that train, but for LoRA's random factors."""
    model, device = context.model, context.args.device
    kept = {"input_ids", "attention_mask", "position_ids"} | ({"labels"} if model_kind(model) == "seq2seq" else set())
    old, new = (
        [{name: row[name] for name in kept & row.keys()} for row in context.batches(side, FILTER_ROWS)]
        for side in ("replay", "new")
    )
    before = {name: partial(start.__getitem__, name) for name in start}
    trained = {name for name, one in named_weights(model) if one.requires_grad}
    end = {name: read for name, read in readers(model).items() if name in trained}
    whole = {name: read for name, read in before.items() if not is_zero_factor(name)}
    sides = Streamed(model, old, device, before), Streamed(model, new, device)
    found: dict[float, Weights] = {strength: {} for strength in _STRENGTHS}
    for strength, weights in filtered_parts(*sides, whole, end, _STRENGTHS):
        found[strength] |= {name: context.ranks.from_first(value.clone()).cpu() for name, value in weights.items()}
    return found
