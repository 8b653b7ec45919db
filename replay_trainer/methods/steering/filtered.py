"""For `on_budget_miss="filter"`: the trained weights after the filter that `repair` uses, at several strengths."""

from collections.abc import Mapping
from functools import partial

import torch

from replay_trainer.data.model_kinds import inner_model, model_kind
from replay_trainer.data.sources import Inputs
from replay_trainer.distributed import named_weights
from replay_trainer.distributed.copies import readers
from replay_trainer.methods.context import Context
from replay_trainer.methods.filtering import FILTER_ROWS, Weights, filtered_blocks
from replay_trainer.methods.filtering.streaming import BlockwiseModel
from replay_trainer.models.checksums import is_zero_factor
from replay_trainer.models.lora import has_fresh_adapter

_STRENGTHS = (1 / 64, 1 / 16, 1 / 4, 1.0, 4.0, 16.0)


def check_can_filter(context: Context) -> None:
    """Raise if the run's model or engine rules out the filter."""
    option = "on_budget_miss='filter'"
    remedy = "Use 'repair'"
    model = context.model
    context.backend.check_mixes_rows(option, remedy)
    requirements = {
        "one process or DDP": not context.backend.engine.manages_weights,
        "a model that writes text": model_kind(model) != "other" and inner_model(model).main_input_name == "input_ids",
        "weights that are not quantized": not getattr(inner_model(model), "is_quantized", False),
        "whole weights or a fresh LoRA adapter": not getattr(model, "peft_config", None) or has_fresh_adapter(model),
    }
    for requirement, is_met in requirements.items():
        if not is_met:
            raise ValueError(
                f"{option} needs {requirement}. {remedy}, and `replay-trainer repair` afterwards if need be."
            )


def filtered_weights(context: Context, start: Mapping[str, torch.Tensor]) -> dict[float, Weights]:
    """Return the filtered weights for each strength, on the CPU.

    Args:
        start: The starting values of the weights that train, without LoRA's random factors.
    """
    model, device = context.model, context.args.device
    input_names = {"input_ids", "attention_mask", "position_ids"}
    if model_kind(model) == "seq2seq":
        input_names.add("labels")  # The decoder's inputs are made from them.

    def model_inputs(batch: Inputs) -> Inputs:
        return {name: batch[name] for name in input_names & batch.keys()}

    starting_weights = {name: partial(start.__getitem__, name) for name in start}
    base = BlockwiseModel(
        model, list(map(model_inputs, context.batches("replay", FILTER_ROWS))), device, starting_weights
    )
    tuned = BlockwiseModel(model, list(map(model_inputs, context.batches("new", FILTER_ROWS))), device)

    trainable = {name for name, weight in named_weights(model) if weight.requires_grad}
    before = {name: read for name, read in starting_weights.items() if not is_zero_factor(name)}
    after = {name: read for name, read in readers(model).items() if name in trainable}
    filtered: dict[float, Weights] = {strength: {} for strength in _STRENGTHS}
    for strength, block in filtered_blocks(base, tuned, before, after, _STRENGTHS):
        for name, value in block.items():
            filtered[strength][name] = context.ranks.from_first(value.clone()).cpu()
    return filtered
