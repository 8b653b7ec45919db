"""`max_drift`: raise the KL weight while the model drifts too far on self-replay rows that it never trains on."""

import math
from collections.abc import Mapping
from typing import Any, TypedDict, cast

import torch

from replay_trainer.files import Json
from replay_trainer.inference.drift import DriftMeter
from replay_trainer.inference.features import CollatorFeatures, loss_requests
from replay_trainer.inference.requests import Likelihood
from replay_trainer.inference.runner import Runner
from replay_trainer.methods.base import Method
from replay_trainer.methods.context import Context
from replay_trainer.methods.steering.controller import KLController
from replay_trainer.report.findings import Training
from replay_trainer.scoped import private_rng

# The floor is 1 because a fine-tune that drifts little still forgets less under the full KL weight.
CONTROLLER = KLController(power=1, lowest_multiplier=0.5, highest_multiplier=2, floor=1.0, ceiling=8.0)
# Large drift shows early. Later checks are rare, since each costs as much as a few steps.
_EARLY_CHECKS = (8, 16, 32, 64)
_STEPS_BETWEEN_CHECKS = 128
_ROWS_PER_PASS = 8
_TOKEN_INPUTS = ("input_ids", "labels", "attention_mask", "position_ids")


class DriftCheck(TypedDict):
    """One measurement. `level` is the factor on the KL weight from that step on. `drift` is None if not finite."""

    step: int
    drift: float | None
    level: float


class LimitDrift(Method):
    """Steers the KL weight by the KL from the base model on held-out rows.

    Args:
        max_drift: The allowed KL, in nats per token.
    """

    name = "max_drift"
    needs = ("mixer", "held_out_rows")
    can_change_on_resume = True

    def __init__(self, max_drift: float) -> None:
        self.max_drift = max_drift
        self._history: list[DriftCheck] = []

    def on_init(self, context: Context) -> None:
        self.context = context
        self._encoder = context.backend.encoder()

    def _runner(self, model: torch.nn.Module) -> Runner:
        return Runner(model, self._encoder, _ROWS_PER_PASS, self.context.ranks)

    def _held_out_rows(self) -> list[Likelihood]:
        source = self.context.held_out_rows
        collate = CollatorFeatures(source.collator, self.context.model)
        rows = []
        with private_rng(0):
            for index in range(source.size or 0):
                tokens = {name: value for name, value in collate(source.row(index)).items() if name in _TOKEN_INPUTS}
                rows += loss_requests(tokens, self._encoder)[0]
        return cast(list[Likelihood], rows)

    def on_start(self, context: Context) -> None:
        self._history = []
        if context.is_new_start:
            context.base_model_digest()  # Refuses a resumed run that was given another starting model.
            engine = context.backend.engine
            with engine.ready_to_score(context.base_model) as base, engine.autocast():
                self._meter = DriftMeter(self._runner(base), self._held_out_rows())
        # Only such a run can put its drift down to its first update.
        self._starts_at_teacher = context.is_new_start and not context.backend.base.differs

    @property
    def _level(self) -> float:
        return self._history[-1]["level"] if self._history else 1.0

    @property
    def first_update_is_over(self) -> bool:
        """Whether the first update, by itself, drifted over `max_drift`."""
        return any(check["step"] == 1 and (check["drift"] or 0) > self.max_drift for check in self._history)

    def _apply_level(self) -> None:
        mixer = self.context.mixer
        mixer.scale_kl(self.name, dict.fromkeys(mixer.kl_weights(), self._level))

    def setup(self, context: Context) -> None:
        self._apply_level()

    def on_step_end(self) -> None:
        context, step = self.context, self.context.state.global_step
        is_due = (step == 1 and self._starts_at_teacher) or step in _EARLY_CHECKS or step % _STEPS_BETWEEN_CHECKS == 0
        is_last = step >= context.state.max_steps
        if not (is_due or is_last):
            return
        with context.overhead.timing(), context.backend.engine.autocast():
            drift = self._meter.measure(self._runner(context.model))
        context.backend.engine.drop_prefetched()
        if is_last:
            context.log({"replay/drift": drift})
            return
        level = self._level
        if step > 1:  # The KL has no gradient in the first step, so its weight was not the cause.
            level = CONTROLLER.update({"replay": level}, {"drift": drift / self.max_drift})["replay"]
        self._history.append({"step": step, "drift": drift if math.isfinite(drift) else None, "level": level})
        self._apply_level()
        context.log({"replay/drift": drift, "replay/kl_weight": max(context.mixer.kl_weights().values())})

    def state_dict(self) -> dict[str, list[DriftCheck]]:
        return {"history": self._history}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._history = list(state["history"])
        self._apply_level()

    def resume_settings(self) -> dict[str, Json]:
        return {"max_drift": self.max_drift}

    def summary(self) -> dict[str, Json]:
        return {"max_drift": self.max_drift}

    def on_report(self, training: Training, notices: list[str]) -> None:
        training["drift"] = cast(Json, list(self._history))
        if self._level == CONTROLLER.ceiling:
            notices.append(
                f"The KL weight reached its limit of {CONTROLLER.ceiling:g} times, and the drift stayed over "
                "max_drift. A lower learning rate would forget less."
            )
