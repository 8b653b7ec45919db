"""Trains each task's gates, and holds still the units that earlier tasks own.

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

# The paper's s_max, its bound on e, and its learning rate, which here is that of the embeddings alone.
SHARPEST, _MOST_EMBEDDING, _EMBEDDING_RATE = 400.0, 6.0, 0.05
_LEAST_FREE_SHARE = 0.05
DOWN, UP = "lora_A", "lora_B"


def sharpness(step: int, steps_in_an_epoch: int) -> float:
    """s, which rises linearly within each epoch."""
    position = step % steps_in_an_epoch / (steps_in_an_epoch - 1) if steps_in_an_epoch > 1 else 1
    return 1 / SHARPEST + (SHARPEST - 1 / SHARPEST) * position


def embedding_gradient(embeddings: torch.Tensor, to_gates: torch.Tensor, owned: torch.Tensor, c: float) -> torch.Tensor:
    """With the sparsity term, and compensated. The paper's factor cancels the gate's slope, which rounds to 0."""
    free = (~owned).float()
    return (to_gates + c * free / free.sum().clamp(min=1)) * SHARPEST / (2 * (embeddings.cosh() + 1))


class SharedAdapter:
    """What finished tasks left: the `weights` of the units that they own, and each one's `gates` by layer."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.weights: dict[str, torch.Tensor] = {}
        self.gates: dict[str, dict[str, torch.Tensor]] = {}
        self.heads: dict[str, dict[str, torch.Tensor]] = {}
        for folder in folders:
            saved = peft.load_peft_weights(str(folder), "cpu")
            layers = [name.removesuffix(f".{UP}.weight") for name in saved if name.endswith(f".{UP}.weight")]
            gates = {layer: saved[f"{layer}.{UP}.weight"].any(0) for layer in layers}
            for layer, is_open in gates.items():
                for factor, units in ((DOWN, is_open[:, None]), (UP, is_open)):
                    own = saved[name := f"{layer}.{factor}.weight"]
                    self.weights[name] = torch.where(units, own, self.weights.get(name, torch.zeros_like(own)))
            self.gates[folder.name] = gates
            self.heads[folder.name] = {name: value for name, value in saved.items() if name not in self.weights}


def _gated(down: torch.nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
    return output * vars(down)["gate"].to(output) if "gate" in vars(down) else output


class HAT(Method):
    """The embeddings are few, so every rank holds all of them, outside the model and its optimizer.

    They and `owned` have a row for each layer, and a column for each unit.
    """

    name = "hat"

    def __init__(self, rank: int, sparsity: float) -> None:
        self.rank = rank
        self.sparsity = sparsity

    def on_init(self, context: Context) -> None:
        self.context = context

    def on_task_start(self, task: TaskStart) -> None:
        rank, shared = self.rank, SharedAdapter(task.earlier)
        task.model = NewAdapter(rank, None).add_to(task.model, task.args)
        layers = {name: layer for name, layer in task.model.named_modules() if isinstance(layer, LoraLayer)}
        if any(hasattr(layer, "parameter_name") for layer in layers.values()):
            raise ValueError("HAT gates linear layers, which this model's fused experts are not. Use a buffer.")
        self._downs = {name: cast(torch.nn.Linear, layer.lora_A["default"]) for name, layer in layers.items()}
        self.owned = torch.zeros(len(layers), rank, dtype=torch.bool)
        self._taken: dict[str, float] = {}
        for name, gates in shared.gates.items():
            self._taken[name] = self._newly_taken(is_open := torch.stack([gates[layer] for layer in layers]))
            self.owned |= is_open
        for (name, layer), owned in zip(layers.items(), self.owned, strict=True):
            self._downs[name].register_forward_hook(_gated)
            for factor, units in ((DOWN, owned[:, None]), (UP, owned)) if task.earlier else ():
                with gathered(weight := getattr(layer, factor)["default"].weight, 0), torch.no_grad():
                    kept = shared.weights[f"{name}.{factor}.weight"].to(weight)
                    weight.copy_(torch.where(units.to(weight.device), kept, weight))
        generator = torch.Generator().manual_seed(task.args.seed + len(task.earlier))
        # Other tasks' units start closed. Open, they write those tasks' answers, which free units must then undo.
        drawn, self._task = torch.randn(self.owned.shape, generator=generator), task.name
        self.embeddings = torch.where(self.owned, -drawn.abs(), drawn)
        self._set_gates(None, torch.device("cpu"))
        if (free := float((~self.owned).float().mean())) < _LEAST_FREE_SHARE and task.args.process_index == 0:
            warnings.warn(
                f"HAT has used up its capacity: {free:.1%} of its units are left for the task {task.name!r}, which may "
                "learn little. Start a new sequence with a larger hat_rank or hat_sparsity.",
                stacklevel=2,
            )

    def _newly_taken(self, is_open: torch.Tensor) -> float:
        return float((is_open & ~self.owned).float().mean())

    def _set_gates(self, s: float | None, device: torch.device) -> None:
        """Without an `s` they are rounded, as they will be saved."""
        gates = (self.embeddings > 0).float() if s is None else (s * self.embeddings).sigmoid()
        self._gates = [row.clone().requires_grad_() for row in gates.to(device)]
        for down, gate in zip(self._downs.values(), self._gates, strict=True):
            vars(down)["gate"] = gate

    def _units(self, shard: Shard, marked: torch.Tensor) -> torch.Tensor | None:
        """Which of a shard's weights belong to the marked units. None unless it is of a factor."""
        layer, _, rest = shard.name.rpartition(".lora_")
        if layer not in self._downs:
            return None
        units, shape = (
            marked[list(self._downs).index(layer)],
            self.context.optimizer_shards(self.name).shapes[shard.name],
        )
        return shard.of((units[:, None] if rest.startswith("A") else units).expand(shape))

    def setup(self, context: Context) -> None:
        masks = {shard.name: self._units(shard, self.owned) for shard in context.shards}
        self._held = {name: mask for name, mask in masks.items() if mask is not None and mask.any()}

    def on_step_begin(self) -> None:
        context = self.context
        steps = min(context.steps_per_epoch or context.state.max_steps, context.state.max_steps)
        self._set_gates(sharpness(context.state.global_step, steps), context.args.device)
        self._loss_scale = context.backend.engine.loss_scale
        # On the optimizer's schedule, or gates would go on closing when the adapter can no longer make up for it.
        group = context.optimizer_shards(self.name).optimizers[0].param_groups[0]
        self._rate = _EMBEDDING_RATE * float(group["lr"]) / (float(group.get("initial_lr", group["lr"])) or 1)

    def before_update(self, shards: Sequence[Shard]) -> None:
        """A gradient of zero is not enough, since weight decay and momentum move a weight too."""
        self._kept = [(shard, shard.weights[self._held[shard.name]]) for shard in shards if shard.name in self._held]

    def after_update(self, shards: Sequence[Shard]) -> None:
        for shard, kept in self._kept:
            shard.weights[self._held[shard.name]] = kept

    def on_step_end(self) -> None:
        context = self.context
        own = torch.stack([torch.zeros_like(gate) if gate.grad is None else gate.grad for gate in self._gates])
        to_gates = context.sum(own).cpu() / (context.ranks.count * self._loss_scale)
        if to_gates.isfinite().all():  # Or else half precision has overflowed, and the step was skipped.
            output_gradient = embedding_gradient(self.embeddings, to_gates, self.owned, self.sparsity)
            self.embeddings = (self.embeddings - self._rate * output_gradient).clamp(-_MOST_EMBEDDING, _MOST_EMBEDDING)
        self._set_gates(None, context.args.device)  # For whatever scores the model before the next step.
        context.metrics["hat/capacity_left"] = 1 - sum(self._capacity().values())

    def on_train_end(self) -> None:
        """Round the gates, or they would leak, and fold them into B."""
        context, best = self.context, self.context.state.best_model_checkpoint
        if context.args.load_best_model_at_end and best:
            stored = read_state(Path(best))["methods"][self.name]
            self.load_state_dict(load_method(stored, self.name, Path(best), context.engine, context.ranks))
        for shard in context.shards:
            if f".{UP}." in shard.name and (is_closed := self._units(shard, self.embeddings <= 0)) is not None:
                shard.weights[is_closed] = 0
        context.write_shards()
        for down in self._downs.values():
            del vars(down)["gate"]

    def state_dict(self) -> dict[str, Json]:
        return {"embeddings": self.embeddings.tolist()}

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        self.embeddings = torch.tensor(state["embeddings"])
        self._set_gates(None, self.context.args.device)

    def _capacity(self) -> dict[str, float]:
        return self._taken | {self._task: self._newly_taken(self.embeddings > 0)}

    def summary(self) -> dict[str, Json]:
        taken, sparsity = self._capacity(), self.sparsity
        return {
            "hat_sparsity": sparsity,
            "capacity taken": taken,
            "capacity left": {"free units": 1 - sum(taken.values())},
        }
