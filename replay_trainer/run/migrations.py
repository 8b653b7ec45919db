"""Reads checkpoints in formats before version 3, which lack some state or keep it under other names."""

from collections.abc import Mapping
from typing import cast

import numpy as np

from replay_trainer.distributed import Ranks
from replay_trainer.files import Json
from replay_trainer.inference.prefix_tree import carries_state
from replay_trainer.training.monitor import RetentionMonitor
from replay_trainer.training.state import MethodState, RetentionState, RunState

# How much one model's scores may differ between devices: in nats per token for a loss, else as a share of the items.
_ROUNDING = {"loss": 0.005, "accuracy": 0.1, "error_rate": 0.1, "drift": 0.0}
_COULD_CHANGE_ON_RESUME = ("distillation", "max_drift", "keep_budget", "gradient_projection", "column_rank")


def is_before_version_3(state: RunState) -> bool:
    return bool(state) and "self_replay_rows" not in state


def predates_default_protection(state: RunState) -> bool:
    """Return whether the run began in a release that chose no settings unless `auto=True` asked for them."""
    return state.get("predates_default_protection", bool(state))


def ordered_rows_itself(state: RunState) -> bool:
    """Return whether the run chose its own order of rows even without replay, as version 1 did."""
    mixing = cast(Mapping[str, Json], state.get("mixing") or {})
    return bool(mixing) and not mixing.get("is_trainers_own", not is_before_version_3(state))


def method_states(state: RunState) -> dict[str, MethodState]:
    """Return each method's state by its name. Version 1 kept those of three methods among the run's own keys."""
    states = state["methods"] if "methods" in state else _method_states_of_version_1(cast(Mapping[str, Json], state))
    for name, stored in states.items():
        stored.setdefault("can_change_on_resume", name in _COULD_CHANGE_ON_RESUME)
    return states


def _method_states_of_version_1(state: Mapping[str, Json]) -> dict[str, MethodState]:
    trees: dict[str, Json] = {}
    if state.get("steering"):
        trees["keep_budget"] = {"steering": state["steering"], "fallbacks": state.get("fallbacks")}
    if state.get("penalty"):
        trees["EWC penalty"] = state["penalty"]
    if state.get("projected_steps"):
        trees["gradient_projection"] = {"projected_steps": state["projected_steps"]}
    return {name: MethodState(trees=[tree], engine=None) for name, tree in trees.items()}


def with_public_sources(state: RunState, renamed: Mapping[str, str]) -> RunState:
    """Return the state with its sources' current names, which `renamed` gives for each old name.

    Earlier versions named a source by its value in the `source` column.
    """
    names = {**renamed, **{f"the rows of {cell}": f"the rows of {name}" for cell, name in renamed.items()}}

    def rename(tree: object) -> object:
        if isinstance(tree, dict):
            return {names.get(key, key): rename(entry) for key, entry in tree.items()}
        if isinstance(tree, list):
            return [rename(entry) for entry in tree]
        return names.get(tree, tree) if isinstance(tree, str) else tree

    if not (renamed and is_before_version_3(state)):
        return state
    parts = {key: rename(entry) for key, entry in state.items() if key in ("mixing", "methods", "steering")}
    return cast(RunState, {**state, **parts})


def self_replay_rows(state: RunState, fingerprint: object) -> int | None:
    """Return the number of self-replay rows. Earlier versions have it only as the first item of the fingerprint."""
    if not is_before_version_3(state):
        return state["self_replay_rows"]
    return fingerprint[0] if isinstance(fingerprint, list) else None


def holdout_rows(state: RunState, new_rows: int | None) -> int | None:
    """Return how many of `new_rows` an earlier version's `auto` held out of training, or None if it held out none."""
    had_target = "eval" in (state.get("retention") or {"slices": {}})["slices"]
    if not (is_before_version_3(state) and had_target and new_rows and new_rows >= 160):
        return None
    return min(max(round(0.03 * new_rows), 16), 256)


def with_base_scores(stored: RetentionState, monitor: RetentionMonitor) -> RetentionState:
    """Return the stored retention state, with the base scores that earlier versions got wrong computed again.

    Earlier versions misread some row layouts, and version 1 did not count the turns that the base model ends. The
    current model's scores fill in both, provided that it scores as the base model did on the unchanged slices. A model
    whose layers carry a state was scored wrongly throughout, so all of its stored scores are replaced.
    """
    fingerprints = monitor.suite.fingerprints()
    base = stored["base"]
    unchanged = [name for name in fingerprints if stored["slices"].get(name) == fingerprints[name]]
    has_endings = monitor.suite.encoder.end_of_turn is None or any("endings" in scores for scores in base.values())
    are_wrong = carries_state(monitor.backend.model)
    if (
        (has_endings and len(unchanged) == len(fingerprints) and not are_wrong)
        or not unchanged
        or fingerprints.keys() - base.keys()
    ):
        return stored
    rescored = monitor.score(monitor.suite, "Retention (base model)", Ranks())
    if are_wrong:
        unchanged = []
    for name in unchanged:
        values = np.array(base[name]["values"])
        tolerance = _ROUNDING[monitor.suite.slices[name].unit]
        if not np.abs(values - rescored[name].values).sum() <= tolerance * sum(rescored[name].weights):
            return stored
    base = {
        name: scores | (base[name] if name in unchanged else {}) for name, scores in monitor.stored(rescored).items()
    }
    return stored | {"slices": fingerprints, "base": base}
