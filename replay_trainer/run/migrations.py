"""What a checkpoint from before version 3 lacks, or holds under other names."""

from collections.abc import Mapping
from typing import cast

import numpy as np

from replay_trainer.distributed import Ranks
from replay_trainer.files import Json
from replay_trainer.inference.prefix_tree import carries_state
from replay_trainer.training.monitor import RetentionMonitor
from replay_trainer.training.state import MethodState, RetentionState, RunState

# How far one model's scores on an item may be apart on another device: in nats per token, and as a share of the items.
_ROUNDING = {"loss": 0.005, "accuracy": 0.1, "error_rate": 0.1, "drift": 0.0}
_COULD_CHANGE_ON_RESUME = ("distillation", "max_drift", "keep_budget", "gradient_projection", "column_rank")


def is_before_version_3(state: RunState) -> bool:
    return bool(state) and "self_replay_rows" not in state


def ordered_rows_itself(state: RunState) -> bool:
    """Whether the run chose its own order of rows even without replay, as version 1 did."""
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
    """Earlier versions named a source by its cell in a `source` column. `renamed` has each one's name now."""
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
    """Earlier versions have only the source's fingerprint, which begins with its size."""
    if not is_before_version_3(state):
        return state["self_replay_rows"]
    return fingerprint[0] if isinstance(fingerprint, list) else None


def holdout_rows(state: RunState, new_rows: int | None) -> int | None:
    """How many of so many new rows `auto` took out of training unasked, if this checkpoint shows that it did."""
    had_target = "eval" in (state.get("retention") or {"slices": {}})["slices"]
    if not (is_before_version_3(state) and had_target and new_rows and new_rows >= 160):
        return None
    return min(max(round(0.03 * new_rows), 16), 256)


def with_base_scores(stored: RetentionState, monitor: RetentionMonitor) -> RetentionState:
    """Earlier versions misread some layouts, and version 1 did not count the turns that the base model ends.

    The model in hand makes up for both, if it scores as the base model did on the slices that are unchanged. One whose
    layers carry a state was scored wrongly, so its stored scores are all replaced.
    """
    now, base = monitor.suite.fingerprints(), stored["base"]
    same = [name for name in now if stored["slices"].get(name) == now[name]]
    has_endings = monitor.suite.encoder.end_of_turn is None or any("endings" in scores for scores in base.values())
    are_wrong = carries_state(monitor.backend.model)
    if (has_endings and len(same) == len(now) and not are_wrong) or not same or now.keys() - base.keys():
        return stored
    found = monitor.score(monitor.suite, "Retention (base model)", Ranks())
    same = [] if are_wrong else same
    for name in same:
        values, leeway = np.array(base[name]["values"]), _ROUNDING[monitor.suite.slices[name].unit]
        if not np.abs(values - found[name].values).sum() <= leeway * sum(found[name].weights):
            return stored
    base = {name: own | (base[name] if name in same else {}) for name, own in monitor.stored(found).items()}
    return stored | {"slices": now, "base": base}
