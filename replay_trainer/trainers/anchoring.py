"""Adds the penalty's gradient inside the innermost optimizer's step, the one place that every engine shares."""

from contextlib import ExitStack
from typing import Any

import torch

from replay_trainer.distributed import local
from replay_trainer.distributed.shards import OptimizerShards, gradient_scale
from replay_trainer.methods.penalty import PathIntegral, Penalty


class Anchoring:
    """This rank's part of the anchor, the importance and SI's path. It starts with the weights as they are now."""

    def __init__(self, shards: OptimizerShards, is_uniform: bool, records_path: bool) -> None:
        self.shards, self.strength, self.is_measuring = shards, 0.0, False
        anchors = [found.clone(memory_format=torch.contiguous_format) for found in shards.weights()]
        self.penalties = [
            Penalty(anchor, anchor.new_ones(()).expand_as(anchor) if is_uniform else torch.zeros_like(anchor).float())
            for anchor in anchors
        ]
        self.paths = [PathIntegral(anchor) for anchor in anchors] if records_path else []
        self.state = {"anchor": anchors}
        self.state |= {} if is_uniform else {"importance": [found.importance for found in self.penalties]}
        self.state |= {"path": [found.total for found in self.paths]} if records_path else {}
        self.never_overshoots = False
        self._stepped: set[int] = set()
        self._measures: dict[int, torch.Tensor] = {}

    def hook(self, shards: OptimizerShards, stack: ExitStack) -> None:
        """`shards` may be a later optimizer's, with the same layout."""
        self.shards, self._stepped, self._measures = shards, set(), {}
        for optimizer in shards.optimizers:
            stack.enter_context(optimizer.register_step_pre_hook(self._before_step))
            stack.enter_context(optimizer.register_step_post_hook(self._after_step))

    @torch.no_grad()
    def _before_step(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        scale = gradient_scale(optimizer, kwargs)
        # Under SGD, a step moves a weight by this times its importance, as a share of its distance from the anchor.
        reach = self.never_overshoots and self.strength * max(float(group["lr"]) for group in optimizer.param_groups)
        for index in self.shards.stepping(optimizer):
            self.penalties[index].ceiling = 1 / reach if reach else None
            if index in self._stepped:  # An optimizer that calls its parent's `step` runs the hooks twice.
                continue
            self._stepped.add(index)
            tensor = self.shards.tensors[index]
            if tensor.grad is None and not self.strength:
                continue
            if tensor.grad is None:  # Unused in this step, as an expert may be. The penalty still pulls on it.
                tensor.grad = torch.zeros_like(tensor)
            weights, gradient = local(tensor), local(tensor.grad)
            if self.is_measuring:
                self._measures[index] = self.penalties[index].measure(weights, gradient)
                self._measures[index][2] /= scale
            if self.paths:
                self.paths[index].before_step(weights, gradient, scale)
            if self.strength:
                self.penalties[index].add_gradient(weights, gradient, self.strength * scale)

    @torch.no_grad()
    def _after_step(self, optimizer: Any, *_: Any) -> None:
        for index in self.shards.stepping(optimizer) if self.paths else ():
            self.paths[index].after_step(local(self.shards.tensors[index]))

    def sgd_reach(self) -> float:
        """How many times its distance from the anchor a step would move the stiffest weight, or 0 unless under SGD."""
        optimizer = self.shards.optimizers[0]
        if "SGD" not in type(optimizer).__name__:
            return 0.0
        rate = max(float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups)
        own = max((float(found.importance.max()) for found in self.penalties if found.importance.numel()), default=0.0)
        return rate * self.strength * max(self.shards.ranks.gather(own))

    def end_step(self, was_skipped: bool) -> list[float] | None:
        """If it was measuring, `Penalty.measure` over the whole model. All ranks call it together."""
        stepped, measures, self._stepped, self._measures = self._stepped, self._measures, set(), {}
        if len(stepped) != len(self.penalties) and not was_skipped:
            raise RuntimeError(
                "The penalty acts in the optimizer's step(), which was not called. Use another optimizer."
            )
        if not self.is_measuring:
            return None
        parts = torch.zeros(len(self.penalties), 3, device=self.shards.ranks.device)
        for index, found in measures.items():
            parts[index] = found
        return self.shards.total(parts).tolist()
