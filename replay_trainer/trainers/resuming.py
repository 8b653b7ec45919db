"""Whether a checkpoint's state fits the run that resumes from it."""

import warnings
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from replay_trainer.data.formats import inner_model
from replay_trainer.distributed import Ranks, is_sharded
from replay_trainer.trainers.steering import Steering
from replay_trainer.trainers.tracking import Tracker

# How far one model's scores on an item may be apart on another device: in nats per token, and as a share of the items.
_ROUNDING = {"loss": 0.005, "accuracy": 0.1}


def _refusal(checkpoint: str, changed: Iterable[str], alternative: str = "") -> ValueError:
    return ValueError(
        f"Cannot resume from {checkpoint}, because these changed: {', '.join(changed)}. Restore them{alternative}."
    )


def check_time(state: dict[str, Any], time: str | None, checkpoint: str) -> None:
    if time and state.get("template_time", time) not in (None, time):
        raise ValueError(
            f"Cannot resume from {checkpoint}: the chat template writes the date, and the rows were prepared for "
            "another day than the checkpoint's. Name it as resume_from_checkpoint in the training arguments too."
        )


def check_penalty(state: dict[str, Any], now: dict[str, Any], checkpoint: str) -> None:
    """A stock checkpoint has no state at all. A penalty then starts from the model that was passed."""
    before = (state.get("penalty") or {}).get("identity", {})
    if state and (changed := [name for name in now | before if before.get(name) != now.get(name)]):
        raise _refusal(checkpoint, changed if now and before else ["whether there is a penalty"])


def ledger(
    state: dict[str, Any], now: dict[str, Any], mixes: bool, may_change: bool, checkpoint: str
) -> dict[str, Any] | None:
    """The counts to go on from, if the run goes on from the same row. `now` is its identity."""
    if (stored := state.get("mixing")) is None:
        if mixes:
            warnings.warn(
                f"{checkpoint} was trained without these options, so this epoch may repeat or skip new rows.",
                stacklevel=2,
            )
        return None
    before = stored["identity"]
    changed = [name for name in (now | before if mixes else now) if before.get(name) != now.get(name)]
    if changed and not may_change:
        raise _refusal(checkpoint, changed, ", or set ignore_data_skip=True to start the epoch afresh")
    return None if changed else stored["ledger"]


def check_is_start(model: Any, lacking: list[str], checkpoint: str) -> None:
    """`lacking` are the roles, such as the teacher's, that the checkpoint leaves to the model in hand."""
    if lacking and _is_of_the_run(model, checkpoint):
        raise ValueError(
            f"The {lacking[0]} must be the starting model, but this one is itself a checkpoint. Pass that."
        )


def restore_scores(tracker: Tracker, steering: Steering | None, state: dict[str, Any], checkpoint: str) -> None:
    """From the checkpoint or, if it has none, from the model in hand."""
    model = tracker.trainer.model
    if state.get("retention"):
        if steering:
            steering.load_state_dict(state.get("steering"))
        can_score = not (is_sharded(model) or _is_of_the_run(model, checkpoint))
        stored = _with_endings(state["retention"], tracker) if can_score else state["retention"]
        tracker.load_state_dict(stored, Path(checkpoint).resolve().parent)
    elif tracker.base is None:
        if is_sharded(model) or _is_of_the_run(model, checkpoint):
            raise ValueError(
                f"{checkpoint} holds no base scores, and the model is sharded or is itself a checkpoint. Pass the "
                "starting model; or resume without retention_dataset, and use `replay-trainer compare` afterwards."
            )
        for scorer in (tracker, steering):
            if scorer and scorer.base is None:
                scorer.score_base(Ranks())


def _with_endings(stored: dict[str, Any], tracker: Tracker) -> dict[str, Any]:
    """Version 1 did not count the turns that the base model ends, and misread some rows.

    The model in hand makes up for both, if it scores as the base model did on the slices that are unchanged.
    """
    now, base = tracker.suite.fingerprints(), stored["base"]
    same = [name for name in now if stored["slices"].get(name) == now[name]]
    is_whole = len(same) == len(now) and tracker.suite.encoder.end_of_turn is None
    if is_whole or not same or now.keys() - base.keys() or any("endings" in scores for scores in base.values()):
        return stored
    found = tracker.score(tracker.suite, "Retention (base model)", Ranks())
    for name in same:
        values, leeway = np.array(base[name]["values"]), _ROUNDING[tracker.suite.slices[name].unit]
        if not np.abs(values - found[name].values).sum() <= leeway * sum(found[name].weights):
            return stored
    base = {name: asdict(found[name]) | (base[name] if name in same else {}) for name in now}
    return stored | {"slices": now, "base": base}


def _is_of_the_run(model: Any, checkpoint: str) -> bool:
    """Whether the model is itself one of that run's checkpoints, and so not where the run started."""
    origin = Path(getattr(inner_model(model), "name_or_path", "")).resolve()
    return origin.parent == Path(checkpoint).resolve().parent and origin.name.startswith("checkpoint-")
