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

_NAME = "default"


def _layers(model: torch.nn.Module) -> dict[str, Any]:
    """A column adds attributes to them, which no class declares."""
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}


def add_column(
    model: torch.nn.Module, rank: int, earlier: Sequence[Path], training_args: TrainingArguments | None
) -> torch.nn.Module:
    """The model with a column to train. `earlier` are the folders of the columns so far, in order."""
    model = NewAdapter(rank, None).add_to(model, training_args)
    layers = _layers(model)
    if any(hasattr(layer, "parameter_name") for layer in layers.values()):
        raise ValueError("Columns connect linear layers, which this model's fused experts are not. Use a buffer.")
    own: dict[str, list[tuple[torch.Tensor, torch.Tensor]]] = {name: [] for name in layers}
    for folder in earlier:
        saved = peft.load_peft_weights(str(folder), "cpu")
        for name, factors in own.items():
            start = sum(len(down) for down, _ in factors)
            factors.append((saved[f"{name}.lora_A.weight"][start:], saved[f"{name}.lora_B.weight"][:, start:]))
    for name, layer in layers.items() if earlier else ():
        like, (downs, ups) = layer.lora_A[_NAME].weight, zip(*own[name], strict=True)
        layer.earlier_down = torch.nn.Parameter(torch.cat(downs).to(like), requires_grad=False)
        layer.earlier_up = torch.nn.Parameter(torch.cat(ups, 1).to(like), requires_grad=False)
        # Named and declared as PEFT's own are, so that checkpoints hold it.
        layer.lora_lateral = torch.nn.ParameterDict({_NAME: like.new_zeros([len(layer.earlier_down)] * 2)})
        layer.adapter_layer_names = (*layer.adapter_layer_names, "lora_lateral")
        layer.register_forward_hook(_add_lateral)
    return model


def _add_lateral(layer: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
    if not hasattr(layer, "lora_lateral") or layer.disable_adapters:
        return output
    features = linear(inputs[0].to(layer.earlier_down.dtype), layer.earlier_down)
    lateral = linear(linear(features, layer.lora_lateral[_NAME]), layer.earlier_up)
    return output + (lateral * layer.scaling[_NAME]).to(output.dtype)


@torch.no_grad()
def fold(model: torch.nn.Module) -> None:
    """Make the column a plain LoRA adapter that computes the same."""
    config = cast(peft.LoraConfig, cast(peft.PeftModel, model).peft_config[_NAME])
    for layer in (layer for layer in _layers(model).values() if hasattr(layer, "lora_lateral")):
        down, up = layer.lora_A[_NAME], layer.lora_B[_NAME]
        down.weight = torch.nn.Parameter(torch.cat([layer.earlier_down, down.weight]))
        up.weight = torch.nn.Parameter(torch.cat([layer.earlier_up @ layer.lora_lateral[_NAME], up.weight], 1))
        config.r = layer.r[_NAME] = down.out_features = up.in_features = len(down.weight)
        config.lora_alpha = layer.lora_alpha[_NAME] = round(layer.scaling[_NAME] * config.r)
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
