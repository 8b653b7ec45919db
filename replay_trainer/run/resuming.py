"""Saves a run's state in a checkpoint, and checks that a resumed run fits that state."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from replay_trainer.data.columns import Fields
from replay_trainer.data.rows import size_of
from replay_trainer.distributed import Ranks
from replay_trainer.files import PRIVATE_FOLDER, Json, PathLike, digest
from replay_trainer.methods.base import Method
from replay_trainer.methods.config import ReplayConfig
from replay_trainer.methods.context import Context
from replay_trainer.replay.sources import WRITTEN_ROWS_FILE
from replay_trainer.run import auto, migrations
from replay_trainer.run.plan import RunPlan
from replay_trainer.training.backend import TrainerBackend
from replay_trainer.training.checkpoints import resume_error
from replay_trainer.training.monitor import RetentionMonitor
from replay_trainer.training.policy import OwnLoaderPolicy, TrainerLoaderPolicy
from replay_trainer.training.state import (
    MethodState,
    RunState,
    TrainedCountsState,
    read_state,
    save_method,
    write_state,
)


def save(checkpoint: Path, plan: RunPlan, context: Context, given: ReplayConfig, predates_default: bool) -> None:
    """Write the run's state into a checkpoint's folder. `given` is the config before any setting was chosen."""
    backend, policy = context.backend, context.policy
    state: RunState = {
        "mixing": None,
        "retention": context.monitor.state_dict() if context.monitor else None,
        "start": context.starting_model.digest,
        "base_model": backend.base.digest,
        "template_time": backend.template_time,
        "learning_rate": backend.args.learning_rate,
        "self_replay_rows": plan.rows.to_write,
        "self_replay_settings": _self_replay_settings(given, plan),
        "predates_default_protection": predates_default,
        "methods": save_methods(checkpoint, plan.methods, backend),
    }
    if policy:
        state["mixing"] = {"identity": _resume_settings(plan, context), "ledger": policy.ledger.state_dict()}
        policy.save(checkpoint, state)
    for method in plan.methods.values():
        method.on_save(checkpoint)
    with context.ranks.together():
        if backend.args.should_save:
            write_state(checkpoint, state)


def save_methods(folder: Path, methods: Mapping[str, Method], backend: TrainerBackend) -> dict[str, MethodState]:
    """Write the methods' tensors to the folder, and return the rest of their state."""
    states = {}
    for name, method in methods.items():
        states[name] = save_method(method.state_dict(), name, folder, backend.engine, backend.args.should_save)
        states[name]["can_change_on_resume"] = method.can_change_on_resume
    return states


def _resume_settings(plan: RunPlan, context: Context) -> dict[str, Json]:
    """Return what a resumed run must share with its checkpoint to go on from the same row."""
    settings: dict[str, Json] = context.policy.identity() if context.policy else {"replay_ratio": 0.0}
    for name, method in plan.methods.items():
        prefix = "" if method in plan.config_methods else f"{name}'s "  # Only config fields have unique names.
        settings |= {f"{prefix}{key}": value for key, value in method.resume_settings().items()}
    return settings


def read(checkpoint: Path | None, plan: RunPlan, context: Context, given: ReplayConfig) -> RunState:
    """Return a checkpoint's state, which is empty for a stock trainer's. `given` is the config as the user wrote it."""
    if checkpoint is None:
        return {}
    state = migrations.with_public_sources(read_state(checkpoint), plan.rows.renamed)
    if state and given.auto:
        _check_holdout(state, context, checkpoint)
    return state


def _check_holdout(state: RunState, context: Context, checkpoint: Path) -> None:
    """Raise for a checkpoint whose `auto` held rows out, since the parent trainer has by now prepared all rows."""
    backend = context.backend
    if backend.trainer.eval_dataset is not None or backend.args.ignore_data_skip:
        return
    if context.monitor is not None and "eval" in context.monitor.suite.slices:
        return
    if count := migrations.holdout_rows(state, size_of(backend.original_train_rows)):
        raise ValueError(
            f"{checkpoint} is from a release in which auto=True held rows out of training. To resume it, set "
            f"holdout_rows={count}. To go on with all the rows, set ignore_data_skip=True."
        )


def settings_from_checkpoint(state: RunState, plan: RunPlan, context: Context, given: ReplayConfig) -> dict[str, Any]:
    """Return the settings that the user left open, and that had other values in the checkpoint's run.

    Some follow from the run's length, which a resumed run may raise. They must keep their first values.
    """
    if not (mixing := state.get("mixing")):
        return {}
    before, now = mixing["identity"], _resume_settings(plan, context)
    settings: dict[str, Any] = {}
    for name in auto.kept_on_resume(given):
        earlier = before.get(name, given.value_of(name))  # A setting that was off is not stored.
        if earlier is not None and earlier != now.get(name, given.value_of(name)):
            settings[name] = earlier
    if "replay_kl_weight" in settings:  # These are chosen only along with that weight.
        settings = {name: before[name] for name in ("max_drift", "step_scale") if name in before} | settings
    if plan.rows.self_replay_name and (settings or _own_rows_differ(state, plan, context)):
        fingerprint = before.get(f"the rows of {plan.rows.self_replay_name}")
        settings["self_replay_rows"] = migrations.self_replay_rows(state, fingerprint)
    return {name: value for name, value in settings.items() if value is not None and getattr(given, name) is None}


def _own_rows_differ(state: RunState, plan: RunPlan, context: Context) -> bool:
    key = f"the rows of {plan.rows.self_replay_name}"
    before = (state.get("mixing") or {"identity": {}})["identity"]
    return key in before and before[key] != _resume_settings(plan, context).get(key)


def _self_replay_settings(given: ReplayConfig, plan: RunPlan) -> str:
    """Return a hash of the user's settings that decide which rows the model writes."""
    names = ("self_replay_rows", "self_replay_length", "self_replay_temperature", "self_replay_format", "scope")
    return digest([[getattr(given, name) for name in (*names, "self_replay_near")], plan.rows.prompts])


def written_rows(
    checkpoint: Path, state: RunState, plan: RunPlan, context: Context, given: ReplayConfig
) -> list[Fields] | None:
    """Return the self-replay rows in the checkpoint's run folder, if the same settings have now given other rows.

    That happens on another kind of device, where rounding differs, and under another release.
    """
    settings = _self_replay_settings(given, plan)
    if not _own_rows_differ(state, plan, context) or state.get("self_replay_settings", settings) != settings:
        return None
    path = checkpoint.resolve().parent / PRIVATE_FOLDER / WRITTEN_ROWS_FILE
    is_there = context.ranks.index == 0 and path.exists()
    return context.ranks.gather(list(map(json.loads, path.read_bytes().splitlines())) if is_there else None)[0]


def resume(checkpoint: Path, plan: RunPlan, context: Context) -> TrainedCountsState | None:
    """Check the run against `context.resumed`, and restore the base scores and the methods' state.

    Returns:
        The counts of trained rows and tokens if the run goes on from the same row, and else None.
    """
    state = context.resumed
    _check_settings(state, context.backend, checkpoint)
    stored = migrations.method_states(state)
    if state:
        _check_same_methods(stored, plan.methods, checkpoint)
    elif names := [name for name, method in plan.methods.items() if not method.can_change_on_resume]:
        warnings.warn(f"{checkpoint} was trained without {names}, whose setup will see its weights.", stacklevel=2)
    context._resumed_methods = {
        id(method): (name, stored[name]) for name, method in plan.methods.items() if name in stored
    }
    if isinstance(context.policy, TrainerLoaderPolicy) and migrations.ordered_rows_itself(state):
        notice = f"{checkpoint} had another order of rows, so the rest of this epoch may repeat or skip some."
        warnings.warn(notice, stacklevel=2)
    counts = _trained_counts(plan, context, checkpoint)
    if context.monitor:
        _restore_scores(context.monitor, context, checkpoint)
    return counts


def check_had_no_methods(checkpoint: PathLike | None) -> None:
    """Raise if a checkpoint has methods, which a trainer with no option on would silently leave out."""
    if checkpoint:
        _check_same_methods(migrations.method_states(read_state(Path(checkpoint))), {}, Path(checkpoint))


def _check_same_methods(stored: Mapping[str, MethodState], methods: Mapping[str, Method], checkpoint: Path) -> None:
    before = [name for name, state in stored.items() if not state["can_change_on_resume"]]
    now = [name for name, method in methods.items() if not method.can_change_on_resume]
    if before != now:
        raise resume_error(checkpoint, [f"the methods, from {before} to {now}"])


def _check_settings(state: RunState, backend: TrainerBackend, checkpoint: Path) -> None:
    """Refuse another date in the chat template, another learning rate, or another `base_model`."""
    time, learning_rate = backend.template_time, backend.args.learning_rate
    if time and state.get("template_time") not in (None, time):
        raise ValueError(
            f"Cannot resume from {checkpoint}: the chat template writes the date, and the rows were prepared for "
            "another day than the checkpoint's. Name it as resume_from_checkpoint in the training arguments too."
        )
    if state.get("learning_rate", learning_rate) != learning_rate:
        raise ValueError(
            f"Cannot resume from {checkpoint} at another learning_rate: its optimizer would go on from "
            f"{state['learning_rate']:g}. Restore that, or start a new run from the checkpoint's model."
        )
    if state and state.get("base_model") != backend.base.digest:
        raise resume_error(checkpoint, ["base_model"])


def _trained_counts(plan: RunPlan, context: Context, checkpoint: Path) -> TrainedCountsState | None:
    """Return the checkpoint's counts of trained rows and tokens, or None if the order of rows has changed.

    A change of settings raises, unless `ignore_data_skip` is set.
    """
    chooses_rows = isinstance(context.policy, OwnLoaderPolicy)
    if not (mixing := context.resumed.get("mixing")):
        if context.policy and context.policy.has_own_loader:
            notice = f"{checkpoint} was trained without these options, so this epoch may repeat or skip new rows."
            warnings.warn(notice, stacklevel=2)
        return None
    before, now = mixing["identity"], _resume_settings(plan, context)
    compared = now | before if chooses_rows else now
    changed = [name for name in compared if before.get(name) != now.get(name)]
    if changed and not context.args.ignore_data_skip:
        # Texts are left out, since most are hashes.
        earlier = ", ".join(f"{name}={before[name]}" for name in changed if isinstance(before.get(name), int | float))
        values = f" (the checkpoint has {earlier})" if earlier else ""
        raise resume_error(checkpoint, changed, f"{values}, or set ignore_data_skip=True to start the epoch afresh")
    return None if changed else mixing["ledger"]


def _restore_scores(monitor: RetentionMonitor, context: Context, checkpoint: Path) -> None:
    """Take the base scores from the checkpoint or, if it has none, score the model that the trainer was given."""
    has_base = context.can_score_base_model
    if stored := context.resumed.get("retention"):
        if has_base and migrations.is_before_version_3(context.resumed):
            stored = migrations.with_base_scores(stored, monitor)
        monitor.load_state_dict(stored, checkpoint.resolve().parent, has_base)
    elif monitor.base is None:
        retained = [encoded for encoded in monitor.suite.slices.values() if not encoded.is_target]
        has_only_suite = retained and all(encoded.suite for encoded in retained)
        if has_only_suite and not has_base and monitor.config.max_drop is None:
            monitor.leave_out_suite(list(monitor.suite.slices))
            monitor.suite.slices.clear()  # The targets have no base scores either.
            monitor.base = {}
            return
        if not has_base:
            raise ValueError(
                f"{checkpoint} holds no base scores, and the model is sharded or is itself a checkpoint. Pass the "
                "starting model; or resume without retention_dataset, and use `replay-trainer compare` afterwards."
            )
        monitor.score_base(Ranks())
