"""`check_method`, which tests your own `Method`. It runs a tiny model on the CPU, and downloads nothing."""

import io
import tempfile
import warnings
from collections.abc import Callable, Collection
from contextlib import redirect_stdout
from pathlib import Path

from safetensors.torch import load_file

from replay_trainer.distributed.engine import ENGINES
from replay_trainer.files import Json
from replay_trainer.methods.base import Method
from replay_trainer.report.report import Report
from replay_trainer.testing.launch import run_on_two_ranks
from replay_trainer.testing.trials import Subject, Trial

__all__ = ["check_method"]
_TOLERANCE = 1e-5


def check_method(make_method: Callable[[], Subject], *, engines: Collection[str] | None = None) -> None:
    """Raise an `AssertionError` that says which promise a method breaks, if any.

    It must give the same weights and summary with accumulation as without, resumed as uninterrupted, in a sequence
    that is stopped and taken up again, and on two ranks of each engine as in one process. Its card must show it.

    Args:
        make_method: Makes a new `Method` at each call. A `ReplayConfig` or `SequenceConfig` stands for the built-in
            methods that it asks for.
        engines: The engines to test on two ranks. By default, all that the method supports. ZeRO needs DeepSpeed.
    """
    with (
        tempfile.TemporaryDirectory() as name,
        redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        trial = Trial(make_method, Path(name))
        claimed = trial.engines()
        if unclaimed := [engine for engine in engines or () if engine not in claimed]:
            raise ValueError(f"engines has {unclaimed}, but the method works only on {claimed}.")
        if trial.works_without_sequence:
            _check_runs(trial)
        whole = trial.sequence("sequence")
        advice = "What outlasts a task must be in state_dict, and come back from earlier_state in on_task_start."
        _check_same(whole, trial.interrupted_sequence("stopped"), "in a sequence that is taken up again", advice)
        if not trial.works_without_sequence:
            _check_same(whole, trial.sequence("split", splits=True), "with gradient accumulation", "")
        launched = [engine for engine in (claimed if engines is None else engines) if engine != "single"]
        run_on_two_ranks(trial, launched)
        advice = "Sum over the ranks with context.sum, leave out duplicate shards, or drop it from `engines`."
        for engine in launched:
            for case in sorted((trial.folder / engine).iterdir()):
                if case.name == "sequence":
                    expected, actual = whole, case / whole.name
                else:
                    expected, actual = trial.folder / "whole", case
                _check_same(expected, actual, f"on two ranks under {ENGINES[engine]} ({case.name})", advice)


def _check_runs(trial: Trial) -> None:
    """Check that a single run is the same with accumulation and when resumed, and that its card shows the method."""
    whole = trial.run("whole")
    advice = "Weigh a loss by batch.weight, and count steps rather than passes."
    _check_same(whole, trial.run("split", splits=True), "with gradient accumulation", advice)
    if trial.works_without_replay:
        unsplit, split = (trial.run(f"own {splits}", replays=False, splits=splits) for splits in (False, True))
        _check_same(unsplit, split, "with gradient accumulation and no replay", advice)
    advice = "Put all that changes in state_dict, and the starting weights too: setup sees the checkpoint's."
    _check_same(whole, trial.run("resumed", resume=whole), "when resumed from a checkpoint", advice)
    card = (whole / "README.md").read_text("utf-8").replace("\\", "")
    if isinstance(method := trial.make(), Method):
        summary = _summaries(whole).get(method.name)
        if summary is None or not all(word in card for word in (method.name, *summary)):
            raise AssertionError(f"The card does not show {method.name} and its summary. Use short, plain names.")


def _summaries(folder: Path) -> dict[str, dict[str, Json]]:
    training = Report.load(folder / "retention" / "report.json").training
    return training.get("methods", {}) if training else {}


def _check_same(expected: Path, actual: Path, case: str, advice: str) -> None:
    """Raise unless two output folders have the same weights and summaries. `case` and `advice` go in the message."""
    first, second = (load_file(next(folder.glob("*model.safetensors"))) for folder in (expected, actual))
    if first.keys() != second.keys():
        raise AssertionError(f"The model has other weights {case}: {sorted(first.keys() ^ second.keys())[:3]}.")
    for name in first:
        gap = float((first[name] - second[name]).abs().max())
        if not gap <= _TOLERANCE:  # Written so that NaN fails too.
            raise AssertionError(f"The weights differ {case}: {name} by {gap:.2g}. {advice}".strip())
    summaries = [_summaries(folder) for folder in (expected, actual)]
    if not _is_close(*summaries):
        raise AssertionError(f"The summary differs {case}: {summaries[1]}, not {summaries[0]}. {advice}".strip())


def _is_close(first: object, second: object) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_is_close(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_is_close, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return abs(first - second) <= 1e-3 * abs(first) + _TOLERANCE
    return first == second
