"""Calls `before_update` and `after_update` inside the innermost optimizer's step, which every engine shares."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import torch

from replay_trainer.distributed.shards import OptimizerShards, Shard
from replay_trainer.methods.base import Method


class UpdateHooks:
    """Registers the optimizer hooks, which are removed when `stack` closes."""

    def __init__(self, methods: Sequence[Method], shards: OptimizerShards, stack: ExitStack) -> None:
        self._methods = methods
        self._shards = shards
        self._stepped: set[str] = set()
        # A stack, since an optimizer that calls its parent's `step` runs the hooks twice.
        self._open: list[list[Shard]] = []
        for optimizer in shards.optimizers:
            stack.enter_context(optimizer.register_step_pre_hook(self._before))
            stack.enter_context(optimizer.register_step_post_hook(self._after))

    @torch.no_grad()
    def _before(self, optimizer: torch.optim.Optimizer, _: object, arguments: Mapping[str, object]) -> None:
        shards = [shard for shard in self._shards.stepping(optimizer, arguments) if shard.name not in self._stepped]
        self._stepped.update(shard.name for shard in shards)
        self._open.append(shards)
        if shards:
            for method in self._methods:
                method.before_update(shards)

    @torch.no_grad()
    def _after(self, *_: object) -> None:
        shards = self._open.pop()
        if shards:
            for method in reversed(self._methods):
                method.after_update(shards)

    def end_step(self, was_skipped: bool) -> None:
        """Raise unless the hooks saw every parameter in this step, or the step was skipped."""
        stepped, self._stepped = self._stepped, set()
        if len(stepped) != len(self._shards.by_name) and not was_skipped:
            raise RuntimeError(
                f"{self._methods[0].name} acts in the optimizer's step(), which was not called. Use another optimizer."
            )
