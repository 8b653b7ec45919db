"""`Method`, the base class of everything that limits forgetting by changing the loss, the gradient or the update."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from replay_trainer.data.batching import Batch
from replay_trainer.distributed.engine import ENGINES, Engine
from replay_trainer.distributed.shards import Shard
from replay_trainer.files import Json
from replay_trainer.methods.context import Context, TaskStart
from replay_trainer.report.findings import Training

NEEDS = ("teacher", "whole_gradients", "replay_rows", "new_rows", "mixer", "held_out_rows", "validation_items")
_ENGINES_WITH_WHOLE_GRADIENTS = ("ddp", "single")


class Method:
    """Subclass it, override the hooks that you need, and pass it to a trainer or `train_sequence` in `methods`.

    Every rank calls each hook, in the order below. Only `summary` and `on_report` may be called on one rank alone.

    Attributes:
        needs: What the run must provide. A run that cannot is refused before training. Any of:
            `"teacher"`, for `context.teacher()`;
            `"replay_rows"`, a fixed `replay_dataset`;
            `"new_rows"`, to read `train_dataset` again even if it is a stream;
            `"whole_gradients"`, which `after_backward` implies;
            `"mixer"`, `"held_out_rows"` and `"validation_items"`, for the attributes of `Context` with those names.
        engines: The engines that it works on, of `single`, `ddp`, `zero1`, `zero2`, `zero3` and `fsdp2`.
        reads_logits: Whether `around_loss` needs the model to compute whole logits. False allows the fast path.
        can_change_on_resume: Whether a resumed run may gain or lose the method, as far as `resume_settings` allows.
    """

    needs: Collection[str] = ()
    engines: Collection[str] = tuple(ENGINES)
    reads_logits: bool = True
    can_change_on_resume: bool = False

    @property
    def name(self) -> str:
        """The name in messages, the card and checkpoints. It defaults to the class's."""
        return type(self).__name__

    def on_task_start(self, task: TaskStart) -> None:
        """Called in a sequence before each task's trainer is made. State from earlier tasks is in `earlier_state`."""

    def on_init(self, context: Context) -> None:
        """Called at the end of the trainer's `__init__`. Refuse here a model or data that the method cannot use."""

    def resume_settings(self) -> Mapping[str, Json]:
        """Return the settings that a resumed run must share with its checkpoint, unless `ignore_data_skip` is set."""
        return {}

    def on_start(self, context: Context) -> None:
        """Called by `train()` with the starting model, before an engine takes it or a checkpoint is loaded into it."""

    def setup(self, context: Context) -> None:
        """Called before the first step, once the engine holds the model. On a resume, `load_state_dict` follows."""

    def on_step_begin(self) -> None:
        """Called before an optimizer step's first forward pass."""

    def around_loss(self, compute: Callable[[], torch.Tensor], batch: Batch) -> torch.Tensor:
        """Return the loss of one forward pass, which `compute()` runs.

        To add a term, take its mean over the batch's labelled tokens, and multiply that by `batch.weight`.
        """
        return compute()

    def after_backward(self) -> None:
        """Called once a step, when the parameters have whole, unclipped gradients. It rules out sharding."""

    def before_update(self, shards: Sequence[Shard]) -> None:
        """Called inside the optimizer's step. DeepSpeed steps in parts, so each call may have only some shards."""

    def after_update(self, shards: Sequence[Shard]) -> None:
        """Called just after those shards' weights have moved. Several methods are called in reverse order."""

    def on_step_end(self) -> None:
        """Called after the optimizer's step."""

    def on_train_end(self) -> None:
        """Called after the last step. The report describes the weights that this leaves."""

    def state_dict(self) -> Mapping[str, Any]:
        """Return tensors and JSON values to save in a checkpoint. Under ZeRO and FSDP2 each rank keeps its own."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""

    def on_save(self, checkpoint: Path) -> None:
        """Called while a checkpoint is written, for state that needs a file format of its own."""

    def summary(self) -> Mapping[str, Json]:
        """Return a few names and values for the report and the card."""
        return {}

    def on_report(self, training: Training, notices: list[str]) -> None:
        """Called with a report's `training` record and its `notices`, to add what does not fit in `summary`."""


def overrides(method: Method, *hooks: str) -> bool:
    """Return whether the method defines any of these hooks."""
    return any(hook in vars(method) or getattr(type(method), hook) is not getattr(Method, hook) for hook in hooks)


def needs_of(method: Method) -> set[str]:
    """Return the method's `needs`, with those that its hooks imply."""
    needs = {method.needs} if isinstance(method.needs, str) else set(method.needs)
    if unknown := sorted(needs - set(NEEDS)):
        raise ValueError(f"{method.name} needs {unknown[0]!r}, which is not one of {list(NEEDS)}.")
    if overrides(method, "after_backward"):
        needs.add("whole_gradients")
    return needs


def engines_of(method: Method) -> list[str]:
    """Return the engines that the method claims, and that can meet its needs."""
    claimed = [method.engines] if isinstance(method.engines, str) else list(method.engines)
    if unknown := sorted(set(claimed) - ENGINES.keys()):
        raise ValueError(f"{method.name} claims the engine {unknown[0]!r}, which is not one of {list(ENGINES)}.")
    possible = _ENGINES_WITH_WHOLE_GRADIENTS if "whole_gradients" in needs_of(method) else ENGINES
    return [engine for engine in possible if engine in claimed]


def by_name(methods: Sequence[Method]) -> dict[str, Method]:
    """Return the methods by unique names. The second with one name is called `NAME 2`."""
    named = {}
    counts: dict[str, int] = {}
    for method in methods:
        count = counts[method.name] = counts.get(method.name, 0) + 1
        named[method.name if count == 1 else f"{method.name} {count}"] = method
    return named


def check_methods(methods: object) -> list[Method]:
    """Return the `methods` argument as a list, or raise if it is not a list of valid methods."""
    if methods is None:
        return []
    if not isinstance(methods, list | tuple):
        raise TypeError(f"methods must be a list of Method objects, not a {type(methods).__name__}.")
    for method in methods:
        if not isinstance(method, Method):
            raise TypeError(f"methods must hold Method objects, not {method!r}. Subclass Method, and make an instance.")
        engines_of(method)
    return list(methods)


def check_can_run(method: Method, engine: Engine, args: TrainingArguments) -> None:
    """Raise if the method cannot work under this engine and optimizer."""
    needs_whole_gradients = "whole_gradients" in needs_of(method)
    engines = engines_of(method)
    if engine.name not in engines:
        cause = "does not work"
        if needs_whole_gradients and engine.manages_weights:
            cause = "needs whole gradients, which there are not"
        choices = " or ".join(ENGINES[name] for name in engines) or "another method"
        raise ValueError(f"{method.name} {cause} under {ENGINES[engine.name]}. Use {choices}.")
    optimizer = str(getattr(args.optim, "value", args.optim))
    acts_after_backward = needs_whole_gradients or overrides(method, "before_update", "after_update")
    if acts_after_backward and any(word in optimizer for word in ("lomo", "layerwise")):
        raise ValueError(f"{method.name} cannot work with {optimizer}, which steps within the backward pass.")
