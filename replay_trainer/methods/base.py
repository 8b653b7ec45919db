"""The base class of everything that limits forgetting by changing the loss, the gradient or the update."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from replay_trainer.data.batching import Batch
from replay_trainer.distributed.engine import ENGINES, Engine
from replay_trainer.distributed.shards import Shard
from replay_trainer.files import Json
from replay_trainer.methods.context import Context

NEEDS = ("teacher", "whole_gradients", "replay_rows")
_WITH_WHOLE_GRADIENTS = ("ddp", "single")


@dataclass(kw_only=True)
class TaskStart:
    """A task of a sequence, before its trainer is made.

    Attributes:
        name: The task's.
        model: What it will train. A method may put another in its place.
        args: Its training arguments.
        earlier: The folders of the tasks before it, in order.
        earlier_state: The method's own `state_dict` at the end of the last of those, or None.
    """

    name: str
    model: torch.nn.Module
    args: TrainingArguments
    earlier: list[Path]
    earlier_state: Mapping[str, Any] | None = None


class Method:
    """Subclass it, override the hooks that you need, and pass it to a trainer or `train_sequence` in `methods`.

    Every rank calls each hook, in the order below. Only `summary` may be called on one rank alone.

    Attributes:
        needs: Any of `"teacher"`, `"replay_rows"` and `"whole_gradients"`, which `after_backward` implies. A run that
            cannot meet one is refused before training.
        engines: Those that it works on, of `single`, `ddp`, `zero1`, `zero2`, `zero3` and `fsdp2`.
    """

    needs: Collection[str] = ()
    engines: Collection[str] = tuple(ENGINES)

    @property
    def name(self) -> str:
        """In messages, the card and checkpoints."""
        return type(self).__name__

    def on_task_start(self, task: TaskStart) -> None:
        """In a sequence, before each task. Whatever is to outlast a task must come through `task.earlier_state`."""

    def on_start(self, context: Context) -> None:
        """With the starting model: before an engine takes it, and before a checkpoint is loaded into it."""

    def setup(self, context: Context) -> None:
        """Before the first step, once the engine holds the model. On a resume, `load_state_dict` follows."""

    def on_step_begin(self) -> None:
        """Before an optimizer step's first forward pass."""

    def around_loss(self, compute: Callable[[], torch.Tensor], batch: Batch) -> torch.Tensor:
        """For each forward pass, which `compute` runs. Add a mean over its labelled tokens times `batch.weight`."""
        return compute()

    def after_backward(self) -> None:
        """Once an optimizer step, on the parameters' whole, unclipped gradients: in one process and under DDP."""

    def before_update(self, shards: Sequence[Shard]) -> None:
        """Inside the optimizer's step, under any engine. That may come in parts, which have each shard once."""

    def after_update(self, shards: Sequence[Shard]) -> None:
        """Just after those shards' weights have moved. With several methods, this runs in their reverse order."""

    def on_step_end(self) -> None:
        """After the optimizer's step."""

    def on_train_end(self) -> None:
        """After the last step. The weights that it leaves are the ones reported."""

    def state_dict(self) -> Mapping[str, Any]:
        """Tensors and JSON values, saved in each checkpoint. Under ZeRO and FSDP2 each rank keeps its own."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """What `state_dict` gave."""

    def summary(self) -> Mapping[str, Json]:
        """What the report and the card should say."""
        return {}


def overrides(method: Method, *hooks: str) -> bool:
    return any(hook in vars(method) or getattr(type(method), hook) is not getattr(Method, hook) for hook in hooks)


def needs_of(method: Method) -> set[str]:
    needs = {method.needs} if isinstance(method.needs, str) else set(method.needs)
    if unknown := sorted(needs - set(NEEDS)):
        raise ValueError(f"{method.name} needs {unknown[0]!r}, which is not one of {list(NEEDS)}.")
    return needs | ({"whole_gradients"} if overrides(method, "after_backward") else set())


def engines_of(method: Method) -> list[str]:
    """Those that it claims, and that can meet its needs."""
    claimed = [method.engines] if isinstance(method.engines, str) else list(method.engines)
    if unknown := sorted(set(claimed) - ENGINES.keys()):
        raise ValueError(f"{method.name} claims the engine {unknown[0]!r}, which is not one of {list(ENGINES)}.")
    possible = _WITH_WHOLE_GRADIENTS if "whole_gradients" in needs_of(method) else ENGINES
    return [engine for engine in possible if engine in claimed]


def check_methods(methods: object) -> list[Method]:
    """The user's `methods`."""
    if methods is not None and not isinstance(methods, list | tuple):
        raise TypeError(f"methods must be a list of Method objects, not a {type(methods).__name__}.")
    for method in methods or ():
        if not isinstance(method, Method):
            raise TypeError(f"methods must hold Method objects, not {method!r}. Subclass Method, and make an instance.")
        engines_of(method)
    return list(methods or ())


def check_can_run(method: Method, engine: Engine, args: TrainingArguments) -> None:
    is_whole = "whole_gradients" in needs_of(method)
    if engine.name not in (engines := engines_of(method)):
        cause = "needs whole gradients, which there are not" if is_whole and engine.takes_weights else "does not work"
        choices = " or ".join(ENGINES[name] for name in engines) or "another method"
        raise ValueError(f"{method.name} {cause} under {ENGINES[engine.name]}. Use {choices}.")
    optimizer = str(getattr(args.optim, "value", args.optim))
    acts_late = is_whole or overrides(method, "before_update", "after_update")
    if acts_late and any(word in optimizer for word in ("lomo", "layerwise")):
        raise ValueError(f"{method.name} cannot work with {optimizer}, which steps within the backward pass.")
