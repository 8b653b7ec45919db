"""The settings of `max_drift` and `keep_budget`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from replay_trainer.config import weights
from replay_trainer.config.settings import REPLAY, SELF_REPLAY, setting
from replay_trainer.config.values import check_steps
from replay_trainer.methods.settings import MethodSettings

if TYPE_CHECKING:
    from replay_trainer.methods.base import Method


@dataclass(kw_only=True)
class SteeringSettings(MethodSettings):
    order = 20  # The fallback may replace the weights, and EWC must record its importance after that.

    max_drift: float | None = setting(
        None,
        "Raise the KL weight, up to eightfold, while the KL on held-out self-replay rows is over so many nats a token.",
        needs=SELF_REPLAY,
    )
    keep_budget: bool | None = setting(
        None, "Steer the KL weights so that every slice ends within max_drop.", needs=REPLAY, fallback=False
    )
    on_budget_miss: str = setting(
        "report",
        "Under keep_budget, 'report' keeps the trained weights and their verdict. 'repair' replaces them with a "
        "checkpoint or interpolation that is within the budget, and 'filter' tries the filtered change too.",
        needs=REPLAY,
    )
    steering_steps: float | None = setting(
        None,
        "Steer every so many steps or, below 1, every such fraction of the run. Defaults to 0.1.",
        needs=REPLAY,
        fallback=0.1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_numbers("max_drift")
        check_steps("steering_steps", self.value_of("steering_steps"))
        if self.max_drift == 0:
            raise ValueError("max_drift must be above 0, since any training drifts. To not steer, leave it out.")
        if self.on_budget_miss not in ("repair", "filter", "report"):
            raise ValueError(f"on_budget_miss must be 'repair', 'filter' or 'report', not {self.on_budget_miss!r}.")
        auto_may_turn_it_on = self.keep_budget is None and self.auto is not False and self.max_drop is not None
        if not (self.keep_budget or auto_may_turn_it_on):
            self.check_unused(["on_budget_miss", "steering_steps"], "without keep_budget=True. Set that, or drop it.")
        if self.keep_budget and self.max_drop is None:
            raise ValueError("keep_budget needs a budget to keep. Set max_drop, such as {'loss': 0.05, 'accuracy': 2}.")
        if self.max_drift:
            self._check_not_zero("max_drift", "replay_ratio", "replay_kl_weight")
        if self.keep_budget:
            self._check_not_zero("keep_budget", "replay_ratio", "replay_kl_weight", "steering_steps")

    def _check_not_zero(self, method: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) == 0:
                raise ValueError(f"{method} steers the KL weight on replay rows, so {name} cannot be 0.")

    def default_weights(self, has_self_replay: bool) -> weights.ReplayWeights:
        if self.keep_budget and not has_self_replay:
            return weights.KEEP_BUDGET
        return super().default_weights(has_self_replay)

    def make_methods(self, has_replay: bool) -> list["Method"]:
        from replay_trainer.methods.steering.budget import KeepBudget
        from replay_trainer.methods.steering.drift import LimitDrift

        methods = super().make_methods(has_replay)
        if self.max_drift:
            methods.append(LimitDrift(self.max_drift))
        if self.keep_budget:
            every = self.value_of("steering_steps")
            methods.append(KeepBudget(every, self.on_budget_miss, is_cautious=bool(self.max_drift)))
        return methods
