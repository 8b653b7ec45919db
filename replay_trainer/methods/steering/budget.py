"""`keep_budget`: steer the KL weight towards the least that keeps every slice within `max_drop`."""

import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import TypedDict, cast

from replay_trainer.distributed import Ranks
from replay_trainer.evaluate.pairing import check_base_scores
from replay_trainer.evaluate.suite import Scores
from replay_trainer.evaluate.validation import Prediction
from replay_trainer.files import Json
from replay_trainer.methods.base import Method
from replay_trainer.methods.context import Context
from replay_trainer.methods.steering.controller import KLController
from replay_trainer.methods.steering.fallback import Fallback, Outcome, missed_budgets
from replay_trainer.methods.steering.filtered import check_can_filter
from replay_trainer.report.findings import Training
from replay_trainer.training import checkpoints
from replay_trainer.training.monitor import is_multiple
from replay_trainer.training.state import StoredBaseScores

# A drop goes roughly as 1 / √weight, so a power of 2 would correct it in one update. Less allows for lag and noise.
CONTROLLER = KLController(power=1.5, lowest_multiplier=0.6, highest_multiplier=2.0, floor=0.0, ceiling=16.0)
# A short run does its damage before the first check, and has too few steps left to undo it.
CAUTIOUS_START = 3.0
# A factor on the pressure on accuracies, which fall suddenly. On a loss it would chase a drop that no weight removes.
_CAUTIOUS_PRESSURE = 1.5


class Update(TypedDict):
    """One steering update. `boosts` are the factors on each source's KL weight from that step on."""

    step: int
    boosts: dict[str, float]


class SteeringState(StoredBaseScores):
    history: list[Update]


class BudgetState(TypedDict):
    """What a checkpoint keeps. `fallbacks` has a hash of each of the run's earlier checkpoints, by name."""

    steering: SteeringState
    fallbacks: dict[str, str] | None


def pressure(prediction: Prediction, budget: float) -> float:
    """Return the drop divided by the largest drop that should still pass. Above 1, the KL weight must rise."""
    drop = prediction.drop.drop
    if not math.isfinite(drop):
        return math.inf
    allowed = budget - (prediction.upper_bound - drop)
    return max(drop, 0) / max(allowed, budget / 4, 1e-6)


class KeepBudget(Method):
    """Scores validation items during the run, and updates the KL weight of each replay source.

    Args:
        every: Update every so many steps or, below 1, every such fraction of the run.
        on_miss: If training ends over budget: "report", or "repair" or "filter" to fall back to other weights.
        is_cautious: Start at a higher weight, never go below `replay_kl_weight`, and leave more room on accuracies.
    """

    name = "keep_budget"
    needs = ("mixer", "validation_items")
    can_change_on_resume = True

    def __init__(self, every: float = 0.1, on_miss: str = "report", is_cautious: bool = False) -> None:
        self.every = every
        self.on_miss = on_miss
        self.is_cautious = is_cautious
        self._controller = replace(CONTROLLER, floor=1.0) if is_cautious else CONTROLLER
        self._base_scores: dict[str, Scores] | None = None
        self._history: list[Update] = []
        self._fallback: Fallback | None = None
        self._outcome: Outcome | None = None
        self._earlier_checkpoints: list[Path] = []

    def on_init(self, context: Context) -> None:
        assert context.monitor and context.validation_items
        self.context = context
        self._monitor = context.monitor
        self._items = context.validation_items
        if self.on_miss == "filter":
            check_can_filter(context)
        self._apply_factors()

    def on_start(self, context: Context) -> None:
        self._outcome = None
        self._earlier_checkpoints = []
        if context.is_new_start:
            self._base_scores = None
            self._history = []
        if context.checkpoint and context.resumed.get("retention"):
            self._restore(cast(BudgetState | None, context.resumed_state(self)), context.checkpoint)
        elif context.checkpoint and self._base_scores is None:
            self._score_base(Ranks())  # Now, since the checkpoint's weights are about to replace the base's.
        if self.on_miss != "report" and (self._fallback is None or context.is_new_start):
            self._fallback = Fallback(context, self._predict, tries_filter=self.on_miss == "filter")

    def _restore(self, state: BudgetState | None, checkpoint: Path) -> None:
        suite = self._items.suite
        can_score = self.context.can_score_base_model
        if state:
            run_folder = checkpoint.resolve().parent
            self._base_scores = self._monitor.base_scores_for(suite, state["steering"], run_folder, can_score)
        if state is None or (self._base_scores or {}).keys() != suite.slices.keys():
            raise ValueError(
                "keep_budget cannot resume: the checkpoint was not steered on these items, so they have no base "
                "scores. Restore keep_budget, max_drop and the data as they were."
            )
        self._history = state["steering"]["history"]
        self._earlier_checkpoints = checkpoints.unchanged_checkpoints(checkpoint, state["fallbacks"] or {})

    def _score_base(self, ranks: Ranks | None = None) -> None:
        with self._monitor.base_model() as model:
            self._base_scores = self._monitor.score(self._items.suite, "Steering (base model)", ranks, model)
        check_base_scores(self._base_scores)

    def setup(self, context: Context) -> None:
        if self._base_scores is None:
            self._score_base()
        elif context.state.global_step == 0:
            self._history = []
        self._apply_factors()

    def _factors(self) -> dict[str, float]:
        sources = self.context.mixer.kl_weights()
        if self._history:
            return {source: self._history[-1]["boosts"].get(source, 1.0) for source in sources}
        return dict.fromkeys(sources, CAUTIOUS_START if self.is_cautious else 1.0)

    def _apply_factors(self) -> None:
        self.context.mixer.scale_kl(self.name, self._factors())

    def _predict(self) -> dict[str, Prediction]:
        """Score the model on the validation items, and return a prediction for each budget that can be missed."""
        assert self._base_scores is not None
        scores = self._monitor.score(self._items.suite.following(self._base_scores), "Steering")
        predictions = self._items.predict(self._base_scores, scores)
        budgets = self._monitor.limits()
        return {name: prediction for name, prediction in predictions.items() if name in budgets}

    def _pressure(self, name: str, prediction: Prediction, budget: float) -> float:
        slices = self._items.suite.slices
        unit = slices[name].unit if name in slices else name.removeprefix("overall_")
        caution = _CAUTIOUS_PRESSURE if self.is_cautious and unit == "accuracy" else 1.0
        return caution * pressure(prediction, budget)

    def on_step_end(self) -> None:
        context, state = self.context, self.context.state
        if state.global_step >= state.max_steps or not is_multiple(state.global_step, self.every, state.max_steps):
            return
        predictions = self._predict()
        budgets = self._monitor.limits()
        if not predictions:
            return
        pressures = {name: self._pressure(name, predictions[name], budgets[name]) for name in predictions}
        factors = {source: factor for source, factor in self._factors().items() if source in context.rows.replayed}
        self._history.append({"step": state.global_step, "boosts": self._controller.update(factors, pressures)})
        self._apply_factors()
        logs = {f"budget/{name}/drop": prediction.drop.drop for name, prediction in predictions.items()}
        logs |= {f"budget/kl_weight/{source}": weight for source, weight in self._kl_weights().items()}
        context.log(logs)

    def _kl_weights(self) -> dict[str, float]:
        weights = self.context.mixer.kl_weights()
        return {source: weights[source] for source in self.context.rows.replayed}

    @property
    def _checkpoints(self) -> list[Path]:
        """This run's checkpoints. The folder may also hold an earlier run's, which must not be fallen back to."""
        return self._earlier_checkpoints + self.context.saved_checkpoints

    def on_train_end(self) -> None:
        if self._fallback and missed_budgets(self._monitor.report()):
            self._outcome = self._fallback.run(self._checkpoints)
            if self.context.ranks.index == 0:
                warnings.warn(self._outcome["notice"], stacklevel=5)

    def state_dict(self) -> BudgetState:
        ranks = self.context.ranks
        hashes = checkpoints.marks(self._checkpoints) if self._fallback and ranks.index == 0 else None
        steering: SteeringState = {
            "slices": self._items.suite.fingerprints(),
            "base": self._monitor.stored(self._base_scores),
            "history": self._history,
        }
        return {"steering": steering, "fallbacks": ranks.gather(hashes)[0]}

    def resume_settings(self) -> dict[str, Json]:
        max_drop = self._monitor.config.max_drop
        return {"keep_budget": True, "max_drop": max_drop} if max_drop else {"keep_budget": True}

    def on_report(self, training: Training, notices: list[str]) -> None:
        training["steering"] = cast(Json, {"history": list(self._history), "fallback": self._outcome})
        sizes_by_origin: dict[str, list[str]] = {}
        for name, origin in self._items.origins.items():
            sizes_by_origin.setdefault(origin, []).append(f"{name} {len(self._items.suite.slices[name].items)}")
        items = "; and ".join(f"{origin} ({', '.join(sizes)})" for origin, sizes in sizes_by_origin.items())
        weights = self._kl_weights().values()
        lowest, highest = f"{min(weights):.3g}", f"{max(weights):.3g}"
        final = lowest if lowest == highest else f"{lowest} to {highest}"
        notices.append(
            f"The KL weight was steered, and ended at {final}, by items that the table does not use: {items}."
        )
        if self._outcome:
            notices.append(self._outcome["notice"])
