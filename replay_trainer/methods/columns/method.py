"""Adds a column to the model before each task, and folds it into a plain adapter afterwards.

In each linear layer, column k adds B_k·A_k·x, and B·U·A·x over the earlier columns' frozen factors, stacked. U is the
lateral connection. A trained column is folded into one plain LoRA adapter, whose last rows and columns are its own.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch.nn.functional import linear
from transformers import TrainingArguments

from replay_trainer.methods.base import Method
from replay_trainer.methods.context import Context, TaskStart
from replay_trainer.models.lora import NewAdapter

_ADAPTER = "default"


def _lora_layers(model: torch.nn.Module) -> dict[str, Any]:
    """Return the LoRA layers by name. They are typed `Any`, since a column adds attributes to them."""
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}


def add_column(
    model: torch.nn.Module, rank: int, earlier: Sequence[Path], training_args: TrainingArguments | None
) -> torch.nn.Module:
    """Return the model with a new column to train. `earlier` are the folders of the columns so far, in order."""
    model = NewAdapter(rank, None).add_to(model, training_args)
    layers = _lora_layers(model)
    if any(hasattr(layer, "parameter_name") for layer in layers.values()):
        raise ValueError("Columns need linear layers, but this model has fused experts. Use a buffer.")
    if not earlier:
        return model

    downs: dict[str, list[torch.Tensor]] = {name: [] for name in layers}
    ups: dict[str, list[torch.Tensor]] = {name: [] for name in layers}
    for folder in earlier:
        saved = peft.load_peft_weights(str(folder), "cpu")
        for name in layers:
            start = sum(len(down) for down in downs[name])  # A saved column's own units follow the earlier ones'.
            downs[name].append(saved[f"{name}.lora_A.weight"][start:])
            ups[name].append(saved[f"{name}.lora_B.weight"][:, start:])
    for name, layer in layers.items():
        lora_a = layer.lora_A[_ADAPTER].weight
        layer.earlier_down = torch.nn.Parameter(torch.cat(downs[name]).to(lora_a), requires_grad=False)
        layer.earlier_up = torch.nn.Parameter(torch.cat(ups[name], 1).to(lora_a), requires_grad=False)
        earlier_rank = len(layer.earlier_down)
        # Named and declared like PEFT's own parameters, so that checkpoints include it.
        layer.lora_lateral = torch.nn.ParameterDict({_ADAPTER: lora_a.new_zeros(earlier_rank, earlier_rank)})
        layer.adapter_layer_names = (*layer.adapter_layer_names, "lora_lateral")
        layer.register_forward_hook(_add_lateral)
    return model


def _add_lateral(layer: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
    """Add B·U·A·x over the earlier columns to a layer's output, as a forward hook."""
    if not hasattr(layer, "lora_lateral") or layer.disable_adapters:
        return output
    features = linear(inputs[0].to(layer.earlier_down.dtype), layer.earlier_down)
    lateral = linear(linear(features, layer.lora_lateral[_ADAPTER]), layer.earlier_up)
    return output + (lateral * layer.scaling[_ADAPTER]).to(output.dtype)


@torch.no_grad()
def fold(model: torch.nn.Module) -> None:
    """Turn the column, in place, into a plain LoRA adapter that gives the same outputs."""
    config = cast(peft.LoraConfig, cast(peft.PeftModel, model).peft_config[_ADAPTER])
    for layer in _lora_layers(model).values():
        if not hasattr(layer, "lora_lateral"):
            continue
        down, up = layer.lora_A[_ADAPTER], layer.lora_B[_ADAPTER]
        down.weight = torch.nn.Parameter(torch.cat([layer.earlier_down, down.weight]))
        lateral_up = layer.earlier_up @ layer.lora_lateral[_ADAPTER]
        up.weight = torch.nn.Parameter(torch.cat([lateral_up, up.weight], 1))
        config.r = layer.r[_ADAPTER] = down.out_features = up.in_features = len(down.weight)
        config.lora_alpha = layer.lora_alpha[_ADAPTER] = round(layer.scaling[_ADAPTER] * config.r)
        del layer.earlier_down, layer.earlier_up, layer.lora_lateral, layer.adapter_layer_names


class ProgressiveColumns(Method):
    """Gives each task of a sequence a new column of this `rank`."""

    name = "column_rank"
    engines = ("single", "ddp", "zero1", "zero2")  # Folding reshapes the adapter, which the others have sharded.
    can_change_on_resume = True  # The sequence itself checks that all its tasks have columns.

    def __init__(self, rank: int) -> None:
        self.rank = rank

    def on_task_start(self, task: TaskStart) -> None:
        task.model = add_column(task.model, self.rank, task.earlier, task.args)

    def on_init(self, context: Context) -> None:
        self.context = context

    def on_train_end(self) -> None:
        fold(self.context.model)
