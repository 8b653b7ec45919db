"""Whether a checkpoint's state fits the run that resumes from it."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from replay_trainer.data.rows import size_of
from replay_trainer.distributed import Ranks, is_sharded
from replay_trainer.files import Json
from replay_trainer.methods.base import Method
from replay_trainer.methods.built_in import BuiltIn
from replay_trainer.methods.context import RunContext
from replay_trainer.run import migrations
from replay_trainer.run.options import Options
from replay_trainer.training.backend import TrainerBackend
from replay_trainer.training.checkpoints import resume_error
from replay_trainer.training.monitor import RetentionMonitor
from replay_trainer.training.state import MethodState, RunState, TrainedCountsState


def check_settings(state: RunState, backend: TrainerBackend, checkpoint: Path) -> None:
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


def check_holdout(state: RunState, context: RunContext, checkpoint: Path) -> None:
    """Refuse a checkpoint for which `auto` held rows out. The parent trainer has prepared them all by now."""
    backend = context.backend
    if backend.trainer.eval_dataset is not None or backend.args.ignore_data_skip:
        return
    has_slice = context.monitor is not None and "eval" in context.monitor.suite.slices
    if not has_slice and (count := migrations.holdout_rows(state, size_of(backend.given_new_rows))):
        raise ValueError(
            f"{checkpoint} is from a release in which auto=True held rows out of training. To resume it, set "
            f"holdout_rows={count}. To go on with all the rows, set ignore_data_skip=True."
        )


def earlier_choices(state: RunState, now: dict[str, Json], options: Options, own_source: str | None) -> dict[str, Any]:
    """Settings that the user left open, and that were chosen otherwise for the checkpoint's run.

    Some follow from the run's length, which a resumed run may raise. `now` is the identity of the run in hand.
    """
    before = (state.get("mixing") or {"identity": {}})["identity"]
    changed = {name: value for name, value in before.items() if now.get(name) != value}
    choices = options.chooser.to_keep(options.config, changed) if options.chooser else {}
    if own_source and (choices or f"the rows of {own_source}" in changed):
        choices["self_replay_rows"] = migrations.self_replay_rows(state, before.get(f"the rows of {own_source}"))
    return {name: value for name, value in choices.items() if value and getattr(options.config, name) is None}


def method_states(
    state: RunState, methods: Mapping[str, Method], kinds: Sequence[type[BuiltIn]], checkpoint: Path
) -> dict[str, MethodState]:
    """By name, once they are known to be these methods'. A stock checkpoint has none, and any may join it."""
    stored = migrations.method_states(state)
    free = {kind.title for kind in kinds if kind.may_join}
    before, now = ([name for name in names if name not in free] for names in (stored, methods))
    if state and before != now:
        raise resume_error(checkpoint, [f"the methods, from {before} to {now}"])
    if not state and (users := [name for name, method in methods.items() if not isinstance(method, BuiltIn)]):
        warnings.warn(f"{checkpoint} was trained without {users}, whose setup will see its weights.", stacklevel=2)
    return stored


def ledger(
    state: RunState, now: dict[str, Json], chooses_rows: bool, may_change: bool, checkpoint: Path
) -> TrainedCountsState | None:
    """The counts to go on from, if the run goes on from the same row. `now` is its identity."""
    if not (stored := state.get("mixing")):
        if chooses_rows:
            notice = f"{checkpoint} was trained without these options, so this epoch may repeat or skip new rows."
            warnings.warn(notice, stacklevel=2)
        return None
    before = stored["identity"]
    changed = [name for name in (now | before if chooses_rows else now) if before.get(name) != now.get(name)]
    if changed and not may_change:
        raise resume_error(checkpoint, changed, ", or set ignore_data_skip=True to start the epoch afresh")
    return None if changed else stored["ledger"]


def restore_scores(monitor: RetentionMonitor, context: RunContext, checkpoint: Path) -> None:
    """From the checkpoint or, if it has none, from the model in hand."""
    can_score = context.backend.base.differs or not (is_sharded(context.model) or context.is_a_checkpoint)
    if stored := context.resumed.get("retention"):
        if can_score and migrations.is_before_version_3(context.resumed):
            stored = migrations.with_base_scores(stored, monitor)
        monitor.load_state_dict(stored, checkpoint.resolve().parent)
    elif monitor.base is None:
        if not can_score:
            raise ValueError(
                f"{checkpoint} holds no base scores, and the model is sharded or is itself a checkpoint. Pass the "
                "starting model; or resume without retention_dataset, and use `replay-trainer compare` afterwards."
            )
        monitor.score_base(Ranks())
