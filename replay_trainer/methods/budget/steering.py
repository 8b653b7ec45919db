"""Scores items that the report does not use, and moves the KL weights."""

from pathlib import Path
from typing import TypedDict

from replay_trainer.data.rows import Part
from replay_trainer.distributed import Ranks
from replay_trainer.evaluate.pairing import check_base_scores
from replay_trainer.evaluate.suite import Scores
from replay_trainer.evaluate.validation import Prediction, ValidationItems
from replay_trainer.methods.budget.rule import CAUTION, CAUTIOUS_START, pressure, steered
from replay_trainer.training.monitor import RetentionMonitor
from replay_trainer.training.state import StoredScores
from replay_trainer.training.stored_scores import restored


class Move(TypedDict):
    """`boosts` are the factors on each source's KL weight from that step on."""

    step: int
    boosts: dict[str, float]


class SteeringState(TypedDict):
    slices: dict[str, str]
    base: dict[str, StoredScores]
    history: list[Move]


class Steering:
    """Takes its items out of the tracker's slices, or out of `parts`. All ranks call each method together."""

    def __init__(self, monitor: RetentionMonitor, parts: list[Part]) -> None:
        self.monitor = monitor
        sources = [] if monitor.backend.couples_rows else parts  # Coupled rows are scored in whole batches.
        self.items = ValidationItems(monitor.suite, monitor.maker, monitor.budgets, sources, "keep_budget steers")
        self.suite = self.items.suite
        self.parts = self.items.replay or list(parts)
        monitor.suite.slices.update(self.items.reported)
        self._is_cautious = monitor.config.max_drift is not None
        self._start = CAUTIOUS_START if self._is_cautious else 1.0
        self.forget()

    def forget(self) -> None:
        self.base: dict[str, Scores] | None = None
        self.history: list[Move] = []

    def score_base(self, ranks: Ranks | None = None) -> None:
        with self.monitor.base_model() as model:
            self.base = self.monitor.score(self.suite, "Steering (base model)", ranks, model)
        check_base_scores(self.base)

    def _predictions(self) -> dict[str, Prediction]:
        """Score the model, and return the prediction for each budget that can be missed."""
        assert self.base is not None
        now = self.monitor.score(self.suite.following(self.base), "Steering")
        drops = self.items.predict(self.base, now)
        limits = self.monitor.limits()
        return {name: found for name, found in drops.items() if name in limits}

    def tops(self) -> dict[str, float]:
        """For each budget, the top of the report's interval as these items foretell it."""
        return {name: found.upper_bound for name, found in self._predictions().items()}

    def boosts(self, sources: list[str]) -> list[float]:
        return [self.history[-1]["boosts"].get(name, 1.0) if self.history else self._start for name in sources]

    def _caution(self, name: str) -> float:
        unit = self.suite.slices[name].unit if name in self.suite.slices else name.removeprefix("overall_")
        return CAUTION if self._is_cautious and unit == "accuracy" else 1.0

    def steer(self, step: int, sources: list[str], kl_weight: float) -> None:
        drops, limits = self._predictions(), self.monitor.limits()
        if not drops:
            return
        pressures = {name: self._caution(name) * pressure(found, limits[name]) for name, found in drops.items()}
        moved = steered(self.boosts(sources), pressures, sources)
        least = 1.0 if self._is_cautious else 0.0
        boosts = {name: max(boost, least) for name, boost in zip(sources, moved, strict=True)}
        self.history.append({"step": step, "boosts": boosts})
        logs = {f"budget/{name}/drop": found.drop for name, (found, _) in drops.items()}
        self.monitor.backend.log(
            logs | {f"budget/kl_weight/{name}": kl_weight * boost for name, boost in boosts.items()}
        )

    def notice(self, kl_weight: float) -> str:
        counts: dict[str, list[str]] = {}
        for name, origin in self.items.origins.items():
            counts.setdefault(origin, []).append(f"{name} {len(self.suite.slices[name].items)}")
        used = "; and ".join(f"{origin} ({', '.join(found)})" for origin, found in counts.items())
        boosts = self.history[-1]["boosts"].values() if self.history else [self._start]
        ended = " to ".join(dict.fromkeys(f"{kl_weight * end(boosts):.3g}" for end in (min, max)))
        return f"The KL weight was steered, and ended at {ended}, by items that the table does not use: {used}."

    def state_dict(self) -> SteeringState:
        return {"slices": self.suite.fingerprints(), "base": self.monitor.stored(self.base), "history": self.history}

    def load_state_dict(self, state: SteeringState | None, run_folder: Path) -> None:
        if state is None or state["slices"] != self.suite.fingerprints():
            raise ValueError(
                "keep_budget cannot resume: the checkpoint was not steered on these items, so they have no base "
                "scores. Restore keep_budget, max_drop and the data as they were."
            )
        self.base, self.history = restored(state["base"], self.suite, run_folder), state["history"]
