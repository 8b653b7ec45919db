"""The setting that scales the optimizer's steps."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from replay_trainer.config.settings import REPLAY, setting
from replay_trainer.methods.settings import MethodSettings

if TYPE_CHECKING:
    from replay_trainer.methods.base import Method


@dataclass(kw_only=True)
class StepSizeSettings(MethodSettings):
    order = 50

    step_scale: float | None = setting(
        None,
        "A factor on the size of each optimizer step, since replay slows the task. If it is not chosen, 1. One over 1 "
        "is halved if the first step alone drifts over max_drift.",
        needs=REPLAY,
        fallback=1.0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_numbers("step_scale")
        if self.step_scale == 0:
            raise ValueError("step_scale must be above 0. For steps of the usual size, set it to 1.")

    def make_methods(self, has_replay: bool) -> list["Method"]:
        from replay_trainer.methods.steering.drift import LimitDrift
        from replay_trainer.methods.step_size.method import ScaleSteps

        methods = super().make_methods(has_replay)
        if self.is_set("step_scale"):
            drift = next((method for method in methods if isinstance(method, LimitDrift)), None)
            methods.append(ScaleSteps(self.value_of("step_scale"), drift))
        return methods
