"""Scores items that the report does not use, and moves the KL weights."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

from replay_trainer.core.retention import Tracker
from replay_trainer.core.state import StoredScores
from replay_trainer.core.stored_scores import restored
from replay_trainer.data.rows import Part
from replay_trainer.distributed import Ranks
from replay_trainer.evaluate.budgets import Budgets
from replay_trainer.evaluate.pairing import check_base_scores
from replay_trainer.evaluate.questions import is_standard, validation_twin
from replay_trainer.evaluate.slices import Slice
from replay_trainer.evaluate.statistics import Drop, MeanDrop
from replay_trainer.evaluate.suite import ReadySlice, Scores, Suite
from replay_trainer.methods.budget.rule import CAUTION, CAUTIOUS_START, expected_top, pressure, steered
from replay_trainer.methods.budget.splitting import documents_of, held_out_rows, split_slice
from replay_trainer.scoped import private_rng


class Move(TypedDict):
    """`boosts` are the factors on each source's KL weight from that step on."""

    step: int
    boosts: dict[str, float]


class SteeringState(TypedDict):
    slices: dict[str, str]
    base: dict[str, StoredScores]
    history: list[Move]


def budgeted_drops(
    suite: Suite, base: Mapping[str, Scores], now: Mapping[str, Scores], reported: Mapping[str, int], budgets: Budgets
) -> dict[str, tuple[Drop, int]]:
    """By the names that `max_drop` gives them, each with the number of documents that the report has of it."""
    paired = {name: ready.paired(base[name], now[name]) for name, ready in suite.slices.items()}
    drops: dict[str, tuple[Drop, int]] = {name: (found, reported[name]) for name, found in paired.items()}
    for unit in budgets.overall:
        own = [name for name, ready in suite.slices.items() if ready.unit == unit]
        drops[f"overall_{unit}"] = MeanDrop([paired[name] for name in own]), sum(reported[name] for name in own)
    return drops


class Steering:
    """Takes its items out of the tracker's slices, or out of `parts`. All ranks call each method together."""

    def __init__(self, tracker: Tracker, parts: list[Part]) -> None:
        self.tracker, self.parts = tracker, list(parts)
        self.suite = copy.copy(tracker.suite)
        self.suite.slices = {}
        self.origins: dict[str, str] = {}
        self._is_cautious = tracker.config.max_drift is not None
        self._start = CAUTIOUS_START if self._is_cautious else 1.0
        places = {part.name.casefold(): index for index, part in enumerate(parts)}
        for name, ready in list(tracker.suite.slices.items()):
            budget, place = tracker.budgets.slices.get(name), places.get(name.casefold())
            if budget is None and (ready.is_target or ready.unit not in tracker.budgets.overall):
                continue
            if is_standard(ready.suite) and (twin := validation_twin(ready.settings.data)):
                self.suite.slices[name] = ReadySlice(replace(ready.settings, data=twin), tracker.maker)
                self.origins[name] = "the suite's validation items"
            elif (
                ready.unit == "loss"
                and not tracker.adapter.couples_rows
                and place is not None
                and (found := held_out_rows(self.parts[place]))
            ):
                with private_rng(0):
                    self.suite.slices[name] = ReadySlice(Slice(found[0], metric="loss"), tracker.maker)
                self.suite.slices[name].name, self.parts[place] = name, found[1]
                self.origins[name] = "held-out replay rows"
            else:
                self.suite.slices[name], tracker.suite.slices[name] = split_slice(
                    ready, budget.on(100) if budget else math.inf
                )
                self.origins[name] = "items taken out of the slice"
        self._reported = {name: len(documents_of(tracker.suite.slices[name])) for name in self.suite.slices}
        self.forget()

    def forget(self) -> None:
        self.base: dict[str, Scores] | None = None
        self.history: list[Move] = []

    def score_base(self, ranks: Ranks | None = None) -> None:
        with self.tracker.base_model() as model:
            self.base = self.tracker.score(self.suite, "Steering (base model)", ranks, model)
        check_base_scores(self.base)

    def _drops(self) -> dict[str, tuple[Drop, int]]:
        """Of all that can miss its budget."""
        assert self.base is not None
        now = self.tracker.score(self.suite.following(self.base), "Steering")
        drops = budgeted_drops(self.suite, self.base, now, self._reported, self.tracker.budgets)
        limits = self.tracker.limits()
        return {name: found for name, found in drops.items() if name in limits}

    def tops(self) -> dict[str, float]:
        """For each budget, the top of the report's interval as these items foretell it."""
        return {name: expected_top(*found) for name, found in self._drops().items()}

    def boosts(self, sources: list[str]) -> list[float]:
        return [self.history[-1]["boosts"].get(name, 1.0) if self.history else self._start for name in sources]

    def _caution(self, name: str) -> float:
        unit = self.suite.slices[name].unit if name in self.suite.slices else name.removeprefix("overall_")
        return CAUTION if self._is_cautious and unit == "accuracy" else 1.0

    def steer(self, step: int, sources: list[str], kl_weight: float) -> None:
        drops, limits = self._drops(), self.tracker.limits()
        if not drops:
            return
        pressures = {name: self._caution(name) * pressure(*found, limits[name]) for name, found in drops.items()}
        moved = steered(self.boosts(sources), pressures, sources)
        least = 1.0 if self._is_cautious else 0.0
        boosts = {name: max(boost, least) for name, boost in zip(sources, moved, strict=True)}
        self.history.append({"step": step, "boosts": boosts})
        logs = {f"budget/{name}/drop": found.drop for name, (found, _) in drops.items()}
        self.tracker.adapter.log(
            logs | {f"budget/kl_weight/{name}": kl_weight * boost for name, boost in boosts.items()}
        )

    def notice(self, kl_weight: float) -> str:
        counts: dict[str, list[str]] = {}
        for name, origin in self.origins.items():
            counts.setdefault(origin, []).append(f"{name} {len(self.suite.slices[name].items)}")
        used = "; and ".join(f"{origin} ({', '.join(found)})" for origin, found in counts.items())
        boosts = self.history[-1]["boosts"].values() if self.history else [self._start]
        ended = " to ".join(dict.fromkeys(f"{kl_weight * end(boosts):.3g}" for end in (min, max)))
        return f"The KL weight was steered, and ended at {ended}, by items that the table does not use: {used}."

    def state_dict(self) -> SteeringState:
        return {"slices": self.suite.fingerprints(), "base": self.tracker.stored(self.base), "history": self.history}

    def load_state_dict(self, state: SteeringState | None, run_folder: Path) -> None:
        if state is None or state["slices"] != self.suite.fingerprints():
            raise ValueError(
                "keep_budget cannot resume: the checkpoint was not steered on these items, so they have no base "
                "scores. Restore keep_budget, max_drop and the data as they were."
            )
        self.base, self.history = restored(state["base"], self.suite, run_folder), state["history"]
