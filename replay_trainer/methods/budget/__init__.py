"""`keep_budget`: steer the KL weights by items that the report does not use, and fall back if that is not enough."""

import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TypedDict, cast

from replay_trainer.config.sections import value_of
from replay_trainer.distributed import Ranks
from replay_trainer.files import Json
from replay_trainer.methods.budget.fallback import Fallback, Outcome, misses
from replay_trainer.methods.budget.filtered import check_can_filter, filtered_weights
from replay_trainer.methods.budget.steering import Steering, SteeringState
from replay_trainer.methods.built_in import BuiltIn, RunSettings
from replay_trainer.methods.context import Context, RunContext
from replay_trainer.report.findings import Training
from replay_trainer.training import checkpoints
from replay_trainer.training.monitor import is_multiple


class BudgetState(TypedDict):
    """`fallbacks` has the marks of the run's earlier checkpoints."""

    steering: SteeringState
    fallbacks: dict[str, str] | None


class KeepBudget(BuiltIn):
    title, order, may_join = "keep_budget", 20, True

    @classmethod
    def is_wanted(cls, plan: RunSettings) -> bool:
        return bool(plan.config.keep_budget)

    def take_rows(self, context: RunContext) -> None:
        """Before the model writes any, so that a slice too small to split fails at once."""
        assert context.monitor is not None
        if self.config.on_budget_miss == "filter":
            check_can_filter(context)
        self.monitor, self.steering = context.monitor, Steering(context.monitor, context.rows.parts)
        context.rows.parts = self.steering.parts
        self._fallback: Fallback | None = None
        self._outcome: Outcome | None = None

    def resume(self, state: Mapping[str, object] | None) -> None:
        context, stored = self.context, cast(BudgetState | None, state)
        self._outcome = None
        self._earlier: list[Path] = []
        if context.is_new_start:
            self.steering.forget()
        if context.checkpoint and context.resumed.get("retention"):
            self.steering.load_state_dict(stored["steering"] if stored else None, context.checkpoint.resolve().parent)
            self._earlier = checkpoints.still_beside(context.checkpoint, (stored and stored["fallbacks"]) or {})
        elif context.checkpoint and self.steering.base is None:
            self.steering.score_base(Ranks())

    def on_start(self, _: Context) -> None:
        if self.config.on_budget_miss != "report" and (self._fallback is None or self.context.is_new_start):
            self._fallback = Fallback(self.context.model, self.context.replay, self.steering)
            if self.config.on_budget_miss == "filter":
                self._fallback.filtered = partial(filtered_weights, self.context)

    def setup(self, _: Context) -> None:
        if self.steering.base is None:
            self.steering.score_base()
        elif self.context.state.global_step == 0:
            self.steering.history = []
        self._apply_boosts()

    @property
    def _kl_weight(self) -> float:
        """Before the boosts, but with what the drift has made of it."""
        return (self.config.replay_kl_weight or 0) * self.context.replay.loss.kl_level

    def _apply_boosts(self) -> None:
        policy = self.context.replay
        policy.loss.kl_boosts = dict(enumerate(self.steering.boosts([one.name for one in policy.sources[1:]]), 1))

    def on_step_end(self) -> None:
        step, last = self.context.state.global_step, self.context.state.max_steps
        if step < last and is_multiple(step, value_of(self.config, "steering_steps"), last):
            self.steering.steer(step, self.context.rows.replayed, self._kl_weight)
            self._apply_boosts()

    def on_train_end(self) -> None:
        """Only this run's checkpoints are fallen back to. The folder may hold an earlier run's."""
        if self._fallback and misses(self.monitor.report()):
            self._outcome = self._fallback.run(self.monitor.step, self._earlier + self.context.checkpoints)
            if self.context.ranks.index == 0:
                warnings.warn(self._outcome["notice"], stacklevel=5)

    def state_dict(self) -> BudgetState:
        context = self.context
        marks = (
            checkpoints.marks(self._earlier + context.checkpoints)
            if self._fallback and not context.ranks.index
            else None
        )
        return {"steering": self.steering.state_dict(), "fallbacks": context.ranks.gather(marks)[0]}

    def identity(self) -> dict[str, Json]:
        return {"keep_budget": True} | ({"max_drop": self.config.max_drop} if self.config.max_drop else {})

    def describe(self, training: Training, notices: list[str]) -> None:
        training["steering"] = cast(Json, {"history": list(self.steering.history), "fallback": self._outcome})
        notices.append(self.steering.notice(self._kl_weight))
        notices += [self._outcome["notice"]] if self._outcome else []
