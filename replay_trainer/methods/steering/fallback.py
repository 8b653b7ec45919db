"""`on_budget_miss`: if training ends over budget, replace its weights with the best that are within it."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypedDict

from replay_trainer.data.mixing import NEW, Draw
from replay_trainer.distributed import named_weights
from replay_trainer.distributed.copies import set_whole
from replay_trainer.distributed.snapshots import Snapshot
from replay_trainer.evaluate.validation import LEAST_KEPT, Prediction, best_within_budget
from replay_trainer.inference.features import CollatorFeatures
from replay_trainer.methods.context import Context
from replay_trainer.methods.filtering import Weights
from replay_trainer.methods.steering.filtered import filtered_weights
from replay_trainer.models.checksums import is_random_factor
from replay_trainer.models.lora import has_fresh_adapter
from replay_trainer.replay.candidates import CandidateMaker, mean_losses
from replay_trainer.report.findings import SliceResult, results_by_budget_name
from replay_trainer.report.report import Report
from replay_trainer.report.text import number
from replay_trainer.training.checkpoints import TRAINED_WEIGHTS_FOLDER, fault

_INTERPOLATIONS = (0.98, 0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)
_MOST_CHECKPOINTS = 5


class FallbackWeights(NamedTuple):
    """`load` puts the weights in the model. `progress` is the share of the training that they hold."""

    load: Callable[[], None]
    progress: float


class Outcome(TypedDict):
    """`weights` is None if the trained ones stay. `looks` counts the candidates scored on the report's items."""

    weights: str | None
    kept: float
    looks: int
    notice: str


class Fallback:
    """Tries interpolations towards the start, the run's checkpoints, and optionally the filtered change.

    Make it while the model has its starting weights. All ranks call each method together.

    Args:
        predict: Scores the model on validation items, and predicts the report's drop for each budget.
    """

    def __init__(self, context: Context, predict: Callable[[], dict[str, Prediction]], tries_filter: bool) -> None:
        assert context.monitor
        self._context = context
        self._backend = context.backend
        self._monitor = context.monitor
        self._predict = predict
        self._tries_filter = tries_filter
        self._start = Snapshot(context.model, context.ranks)
        if has_fresh_adapter(context.model):  # With A held, the product B·A moves in a straight line.
            for name in list(filter(is_random_factor, self._start.values)):
                del self._start.values[name]

    def run(self, checkpoints: list[Path]) -> Outcome:
        """Leave in the model the best weights that pass, or else the trained ones. Return what the report says."""
        backend = self._backend
        backend.save_weights(backend.output_dir / TRAINED_WEIGHTS_FOLDER)
        backend.engine.wait_for_all()
        trained = Snapshot(backend.model, backend.ranks)
        self._interpolate = partial(trained.restore, backend.engine, self._start)
        try:
            return self._search(checkpoints)
        except BaseException as error:
            # An interrupt reaches every rank. After another error, the others may not be there to take part.
            if backend.ranks.count == 1 or isinstance(error, KeyboardInterrupt):
                self._interpolate(1.0)
            error.add_note(f"The trained weights are in {backend.output_dir / TRAINED_WEIGHTS_FOLDER}.")
            raise
        finally:
            del self._interpolate  # It holds a copy of the weights.

    def _search(self, checkpoints: list[Path]) -> Outcome:
        step = self._monitor.step
        trained_report = self._monitor.report()
        trained_loss = self._task_loss(progress=1)
        limits = self._validation_limits(trained_report)
        candidates = self._candidates(checkpoints, step, can_filter=math.isfinite(trained_loss))
        self._interpolate(0.0)
        start_loss = self._task_loss(progress=0)
        losses = {}
        for name, candidate in candidates.items():
            candidate.load()
            losses[name] = self._task_loss(candidate.progress)
        best_loss = trained_loss
        if not math.isfinite(trained_loss):  # Training diverged, so the best candidate stands in for its weights.
            best_loss = min(filter(math.isfinite, [start_loss, *losses.values()]))
        gain = start_loss - best_loss
        kept = {name: (start_loss - loss) / gain if gain > 0 else 0.0 for name, loss in losses.items()}
        reported: list[str] = []

        def passes(name: str) -> bool:
            candidates[name].load()
            predictions = self._predict()
            if not all(prediction.upper_bound <= limits[budget] for budget, prediction in predictions.items()):
                return False
            reported.append(name)
            self._monitor.measure(step)
            return not missed_budgets(self._monitor.report())

        best = best_within_budget(kept, passes)
        missed = _describe_misses(trained_report)
        if best is None:
            self._interpolate(1.0)
            self._monitor.measure(step)
            notice = (
                f"{missed} No checkpoint or interpolation both passes and keeps {LEAST_KEPT:.0%} of what was "
                "learned, so these are the trained weights. Raise replay_ratio or max_drop, or add retention items."
            )
            return {"weights": None, "kept": 1.0, "looks": len(reported), "notice": notice}
        costs = _target_costs(trained_report, self._monitor.report())
        lost = f"{1 - kept[best]:.0%}"
        if not self._backend.keeps_own_batches:
            costs.insert(0, f"{lost} of the task's gain in loss on new rows ({trained_loss:.3f} to {losses[best]:.3f})")
        cost = ", and ".join(costs) or f"{lost} of the training, at a cost to the task that was not measured"
        notice = (
            f"{missed} These weights are {best}. That gave up {cost}. The steering items screened them, and they are "
            f"candidate {len(reported)} to be scored on the table's items. The trained weights are in "
            f"{TRAINED_WEIGHTS_FOLDER}."
        )
        return {"weights": best, "kept": kept[best], "looks": len(reported), "notice": notice}

    def _validation_limits(self, trained_report: Report) -> dict[str, float]:
        """Return the budgets, raised where the validation items are harder than the report's for the trained model."""
        limits = self._monitor.limits()
        for name, prediction in self._predict().items():
            excess = prediction.upper_bound - results_by_budget_name(trained_report)[name].high
            if 0 < excess < math.inf:
                limits[name] += excess
        return limits

    def _candidates(self, checkpoints: list[Path], step: int, can_filter: bool) -> dict[str, FallbackWeights]:
        """Return the weights to try, by the words that the report uses. The model must have the trained weights."""
        candidates = {}
        for share in _INTERPOLATIONS:
            name = f"{share:.0%} of the way from the start to the trained weights"
            candidates[name] = FallbackWeights(partial(self._interpolate, share), share)
        if self._tries_filter and can_filter:
            for strength, weights in filtered_weights(self._context, self._start.values).items():
                name = f"the trained ones, filtered at λ = {strength:.3g}"
                candidates[name] = FallbackWeights(partial(self._load_filtered, weights), 1)
        complete = [path for path in checkpoints if path.is_dir() and fault(path) is None]  # Some were rotated out.
        for path in self._backend.ranks.gather(complete)[0][-_MOST_CHECKPOINTS:]:
            progress = int(path.name.rpartition("-")[2]) / max(step, 1)
            candidates[f"those of {path.name}"] = FallbackWeights(partial(self._backend.load_weights, path), progress)
        return candidates

    def _load_filtered(self, weights: Weights) -> None:
        self._interpolate(1.0)
        for name, parameter in named_weights(self._backend.model):
            if name in weights:
                set_whole(parameter, weights[name])

    def _task_loss(self, progress: float) -> float:
        """Return the model's mean loss on a sample of the new rows.

        Under DPO and the like a row has no loss of its own, so the share of training that is undone stands in.
        """
        backend, ranks, mixer = self._backend, self._backend.ranks, self._context.mixer
        if backend.keeps_own_batches:
            return 1 - progress
        new = mixer.sources[NEW]
        encoder = backend.encoder()
        make_candidate = CandidateMaker([CollatorFeatures(new.collator, backend.model)], encoder, 1, mixer.seed)
        local_rows = list(enumerate(new.sample()))[ranks.index :: ranks.count]
        runner = backend.runner(backend.model, encoder, self._monitor.config.retention_batch_size)
        with backend.engine.autocast():
            local_losses = mean_losses(runner, [make_candidate(Draw(NEW, index), row) for index, row in local_rows])
        backend.engine.drop_prefetched()
        losses = [loss for loss in ranks.interleave(local_losses) if loss is not None]
        return sum(losses) / len(losses)


def missed_budgets(report: Report) -> dict[str, SliceResult]:
    """Return the slices that fail or are inconclusive. Other weights cannot help one that is not judged."""
    return {
        name: result for name, result in results_by_budget_name(report).items() if result.verdict not in (None, "pass")
    }


def _describe_misses(report: Report) -> str:
    misses = [
        f"{name} {number(result.drop, result.unit, signed=True)} ({result.verdict})"
        for name, result in missed_budgets(report).items()
    ]
    return f"Training ended without passing: {', '.join(misses)}."


def _target_costs(before: Report, after: Report) -> list[str]:
    """Describe, for each target slice, the share of its gain that the new weights lack."""
    costs = []
    for name, trained in before.slices.items():
        if trained.is_target:
            now = after.slices[name]
            share = f"{1 - now.drop / trained.drop:.0%} of the task's gain" if trained.drop < 0 else "no gain"
            scores = f"{number(trained.score, trained.unit)} to {number(now.score, now.unit)}"
            costs.append(f"{share} on {name} ({scores})")
    return costs
