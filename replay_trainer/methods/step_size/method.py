"""Multiplies the learning rate while the optimizer steps, so that the scheduler and the logs see the user's."""

from contextlib import ExitStack
from typing import Any

import torch

from replay_trainer.files import Json
from replay_trainer.methods.base import Method
from replay_trainer.methods.context import Context
from replay_trainer.methods.steering.drift import LimitDrift
from replay_trainer.report.findings import Training


class ScaleSteps(Method):
    """Gives the task back the size of step that it would have had.

    Adam and gradient clipping both divide by the size of the whole gradient. The replay loss adds to that, and so acts
    on the task like a lower learning rate.

    Args:
        scale: The factor on the learning rate.
        drift: Measures the first update. If that alone drifts too far, a factor over 1 is halved.
    """

    name = "step_scale"
    can_change_on_resume = True

    def __init__(self, scale: float, drift: LimitDrift | None = None) -> None:
        self.scale = scale
        self._drift = drift
        self._hooks = ExitStack()

    @property
    def _factor(self) -> float:
        is_halved = self.scale > 1 and self._drift is not None and self._drift.first_update_is_over
        return self.scale / 2 if is_halved else self.scale

    def setup(self, context: Context) -> None:
        self._hooks.close()
        # A stack, since an optimizer that calls its parent's `step` runs the hooks twice.
        self._rates: list[list[Any]] = []
        for optimizer in context.optimizers:
            self._hooks.enter_context(optimizer.register_step_pre_hook(self._raise_rates))
            self._hooks.enter_context(optimizer.register_step_post_hook(self._restore_rates))

    def _raise_rates(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._rates.append([group["lr"] for group in optimizer.param_groups])
        if len(self._rates) == 1:
            for group in optimizer.param_groups:
                group["lr"] = group["lr"] * self._factor

    def _restore_rates(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        for group, rate in zip(optimizer.param_groups, self._rates.pop(), strict=True):
            group["lr"] = rate

    def on_train_end(self) -> None:
        self._hooks.close()

    def resume_settings(self) -> dict[str, Json]:
        return {"step_scale": self.scale}

    def summary(self) -> dict[str, Json]:
        return {"step_scale": self.scale}

    def on_report(self, training: Training, notices: list[str]) -> None:
        if self._factor != self.scale:
            notices.append(
                f"The first update alone drifted over max_drift, so later ones were scaled by {self._factor:g}, and "
                f"not by {self.scale:g}. A warm-up or a lower learning rate would forget less."
            )
