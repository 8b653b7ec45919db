"""Trains each task's gates, and freezes the units that earlier tasks own.

In each linear layer a task adds B·(a ⊙ A·x) to the frozen model, where a = sigmoid(s·e) are its gates. A finished task
is saved as a plain adapter whose closed units have columns of zeros in B. So its folder tells which units it owns.
"""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import peft
import torch
from peft.tuners.lora import LoraLayer

from replay_trainer.distributed.copies import gathered
from replay_trainer.distributed.shards import Shard
from replay_trainer.files import Json
from replay_trainer.methods.base import Method
from replay_trainer.methods.context import Context, TaskStart
from replay_trainer.models.lora import NewAdapter
from replay_trainer.training.state import load_method, read_state

MAX_SHARPNESS = 400.0  # The paper's s_max.
_EMBEDDING_LIMIT = 6.0  # The paper's bound on e.
_EMBEDDING_LEARNING_RATE = 0.05  # The paper's learning rate, used here for the embeddings alone.
_LOW_CAPACITY = 0.05  # A task that starts with a smaller share of free units gets a warning.
LORA_A, LORA_B = "lora_A", "lora_B"


def sharpness(step: int, steps_per_epoch: int) -> float:
    """Return the paper's s, which rises linearly within each epoch."""
    position = step % steps_per_epoch / (steps_per_epoch - 1) if steps_per_epoch > 1 else 1
    return 1 / MAX_SHARPNESS + (MAX_SHARPNESS - 1 / MAX_SHARPNESS) * position


def embedding_gradient(
    embeddings: torch.Tensor, gate_gradient: torch.Tensor, owned: torch.Tensor, sparsity: float
) -> torch.Tensor:
    """Return the embeddings' gradient, with the paper's sparsity term and compensation factor.

    That factor cancels the sigmoid's derivative, which would round to 0, so their product is in closed form.

    Args:
        gate_gradient: The gradient of the task's loss with respect to the gates.
        owned: Whether each unit belongs to an earlier task.
        sparsity: The paper's c.
    """
    free = (~owned).float()
    return (gate_gradient + sparsity * free / free.sum().clamp(min=1)) * MAX_SHARPNESS / (2 * (embeddings.cosh() + 1))


class SharedAdapter:
    """The adapter that finished tasks share, read from their folders.

    Attributes:
        weights: The LoRA factors, with zeros for the units that no task owns.
        gates: By task and then by layer, whether each unit is open.
        heads: By task, its other saved weights, such as a classifier's.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        self.weights: dict[str, torch.Tensor] = {}
        self.gates: dict[str, dict[str, torch.Tensor]] = {}
        self.heads: dict[str, dict[str, torch.Tensor]] = {}
        for folder in folders:
            saved = peft.load_peft_weights(str(folder), "cpu")
            layers = [name.removesuffix(f".{LORA_B}.weight") for name in saved if name.endswith(f".{LORA_B}.weight")]
            gates = {layer: saved[f"{layer}.{LORA_B}.weight"].any(0) for layer in layers}
            for layer, is_open in gates.items():
                for factor, units in ((LORA_A, is_open[:, None]), (LORA_B, is_open)):
                    name = f"{layer}.{factor}.weight"
                    earlier = self.weights.get(name, torch.zeros_like(saved[name]))
                    self.weights[name] = torch.where(units, saved[name], earlier)
            self.gates[folder.name] = gates
            self.heads[folder.name] = {name: value for name, value in saved.items() if name not in self.weights}


def _apply_gates(down: torch.nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
    """Multiply LoRA A's output by the layer's gates, as a forward hook."""
    return output * vars(down)["gate"].to(output) if "gate" in vars(down) else output


def _load_owned_units(layer: LoraLayer, name: str, owned: torch.Tensor, shared: SharedAdapter) -> None:
    """Copy into a new LoRA layer the weights of the units that earlier tasks own."""
    for factor, units in ((LORA_A, owned[:, None]), (LORA_B, owned)):
        weight = getattr(layer, factor)["default"].weight
        with gathered(weight, 0), torch.no_grad():
            earlier = shared.weights[f"{name}.{factor}.weight"].to(weight)
            weight.copy_(torch.where(units.to(weight.device), earlier, weight))


class HAT(Method):
    """Gives each task of a sequence its own gates on one shared LoRA adapter.

    `embeddings` and `owned` have a row for each layer, and a column for each unit. The embeddings are few, so every
    rank holds all of them, outside the model and its optimizer.

    Args:
        rank: The adapter's units in each layer, for all tasks together.
        sparsity: The paper's c, the weight of the loss on taking free units.
    """

    name = "hat"

    def __init__(self, rank: int, sparsity: float) -> None:
        self.rank = rank
        self.sparsity = sparsity

    def on_init(self, context: Context) -> None:
        self.context = context

    def on_task_start(self, task: TaskStart) -> None:
        self._task_name = task.name
        shared = SharedAdapter(task.earlier)
        task.model = NewAdapter(self.rank, None).add_to(task.model, task.args)
        layers = {name: layer for name, layer in task.model.named_modules() if isinstance(layer, LoraLayer)}
        if any(hasattr(layer, "parameter_name") for layer in layers.values()):
            raise ValueError("HAT needs linear layers, but this model has fused experts. Use a buffer.")
        self._lora_a = {name: cast(torch.nn.Linear, layer.lora_A["default"]) for name, layer in layers.items()}
        self.owned = torch.zeros(len(layers), self.rank, dtype=torch.bool)
        self._taken: dict[str, float] = {}
        for name, gates in shared.gates.items():
            is_open = torch.stack([gates[layer] for layer in layers])
            self._taken[name] = self._newly_taken(is_open)
            self.owned |= is_open
        for (name, layer), owned in zip(layers.items(), self.owned, strict=True):
            self._lora_a[name].register_forward_hook(_apply_gates)
            if task.earlier:
                _load_owned_units(layer, name, owned, shared)

        generator = torch.Generator().manual_seed(task.args.seed + len(task.earlier))
        initial = torch.randn(self.owned.shape, generator=generator)
        # Other tasks' units start closed. If open, they give those tasks' answers, which free units must then undo.
        self.embeddings = torch.where(self.owned, -initial.abs(), initial)
        self._set_gates(None, torch.device("cpu"))
        free = float((~self.owned).float().mean())
        if free < _LOW_CAPACITY and task.args.process_index == 0:
            warnings.warn(
                f"HAT has used up its capacity: {free:.1%} of its units are left for the task {task.name!r}, which may "
                "learn little. Start a new sequence with a larger hat_rank or hat_sparsity.",
                stacklevel=2,
            )

    def _newly_taken(self, is_open: torch.Tensor) -> float:
        """Return the share of all units that are open and that no earlier task owns."""
        return float((is_open & ~self.owned).float().mean())

    def _set_gates(self, s: float | None, device: torch.device) -> None:
        """Give each layer its gates at sharpness `s`. With None they are rounded to 0 or 1, as they will be saved."""
        gates = (self.embeddings > 0).float() if s is None else (s * self.embeddings).sigmoid()
        self._gates = [row.clone().requires_grad_() for row in gates.to(device)]
        for down, gate in zip(self._lora_a.values(), self._gates, strict=True):
            vars(down)["gate"] = gate

    def _weight_mask(self, shard: Shard, marked: torch.Tensor) -> torch.Tensor | None:
        """Return a mask of the shard's weights that belong to the `marked` units, or None if it is no LoRA factor."""
        layer, _, rest = shard.name.rpartition(".lora_")
        if layer not in self._lora_a:
            return None
        units = marked[list(self._lora_a).index(layer)]
        shape = self.context.optimizer_shards(self.name).shapes[shard.name]
        return shard.of((units[:, None] if rest.startswith("A") else units).expand(shape))

    def setup(self, context: Context) -> None:
        masks = {shard.name: self._weight_mask(shard, self.owned) for shard in context.shards}
        self._frozen_masks = {name: mask for name, mask in masks.items() if mask is not None and mask.any()}

    def on_step_begin(self) -> None:
        context = self.context
        steps = min(context.steps_per_epoch or context.state.max_steps, context.state.max_steps)
        self._set_gates(sharpness(context.state.global_step, steps), context.args.device)
        self._loss_scale = context.backend.engine.loss_scale
        # Follow the optimizer's schedule, or gates would keep closing when the adapter can no longer compensate.
        group = context.optimizer_shards(self.name).optimizers[0].param_groups[0]
        peak_rate = float(group.get("initial_lr", group["lr"])) or 1
        self._rate = _EMBEDDING_LEARNING_RATE * float(group["lr"]) / peak_rate

    def before_update(self, shards: Sequence[Shard]) -> None:
        """Save the frozen weights. A zero gradient would not do, since weight decay and momentum move them too."""
        masks = self._frozen_masks
        self._frozen_weights = [(shard, shard.weights[masks[shard.name]]) for shard in shards if shard.name in masks]

    def after_update(self, shards: Sequence[Shard]) -> None:
        for shard, weights in self._frozen_weights:
            shard.weights[self._frozen_masks[shard.name]] = weights

    def on_step_end(self) -> None:
        context = self.context
        gradients = [torch.zeros_like(gate) if gate.grad is None else gate.grad for gate in self._gates]
        gate_gradient = context.sum(torch.stack(gradients)).cpu() / (context.ranks.count * self._loss_scale)
        if gate_gradient.isfinite().all():  # Otherwise half precision overflowed, and the step was skipped.
            gradient = embedding_gradient(self.embeddings, gate_gradient, self.owned, self.sparsity)
            self.embeddings = (self.embeddings - self._rate * gradient).clamp(-_EMBEDDING_LIMIT, _EMBEDDING_LIMIT)
        self._set_gates(None, context.args.device)  # For whatever scores the model before the next step.
        context.metrics["hat/capacity_left"] = 1 - sum(self._capacity().values())

    def on_train_end(self) -> None:
        """Round the gates to 0 or 1, and fold them into B. A half-open unit would be changed by later tasks."""
        context = self.context
        best = context.state.best_model_checkpoint
        if context.args.load_best_model_at_end and best:
            stored = read_state(Path(best))["methods"][self.name]
            self.load_state_dict(load_method(stored, self.name, Path(best), context.engine, context.ranks))
        for shard in context.shards:
            if f".{LORA_B}." not in shard.name:
                continue
            is_closed = self._weight_mask(shard, self.embeddings <= 0)
            if is_closed is not None:
                shard.weights[is_closed] = 0
        context.write_shards()
        for down in self._lora_a.values():
            del vars(down)["gate"]

    def state_dict(self) -> dict[str, Json]:
        return {"embeddings": self.embeddings.tolist()}

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        self.embeddings = torch.tensor(state["embeddings"])
        self._set_gates(None, self.context.args.device)

    def _capacity(self) -> dict[str, float]:
        """Return the share of the units that each task has taken, the present one included."""
        return self._taken | {self._task_name: self._newly_taken(self.embeddings > 0)}

    def summary(self) -> dict[str, Json]:
        taken = self._capacity()
        return {
            "hat_sparsity": self.sparsity,
            "capacity taken": taken,
            "capacity left": {"free units": 1 - sum(taken.values())},
        }
