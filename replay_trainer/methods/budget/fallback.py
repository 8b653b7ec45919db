"""When steering was not enough: the best checkpoint or interpolation towards the start that holds the budget."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypedDict

import torch

from replay_trainer.data.mixing import NEW, Draw
from replay_trainer.distributed import named_weights
from replay_trainer.distributed.copies import set_whole
from replay_trainer.distributed.snapshots import Snapshot
from replay_trainer.distributed.spread import Spread
from replay_trainer.inference.features import ThroughCollator
from replay_trainer.methods.budget.steering import Steering
from replay_trainer.methods.filtering import Weights
from replay_trainer.models.checksums import is_random_factor
from replay_trainer.models.lora import has_fresh_adapter
from replay_trainer.replay.candidates import CandidateMaker, mean_losses
from replay_trainer.replay.fixed import FixedReplay
from replay_trainer.report.findings import SliceResult, judged
from replay_trainer.report.report import Report
from replay_trainer.report.text import number
from replay_trainer.training.checkpoints import TRAINED_FOLDER, fault

_INTERPOLATIONS = (0.98, 0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)
_MOST_CHECKPOINTS = 5
# Weights that keep less than this share of the fall in the new rows' loss are not worth having.
LEAST_KEPT = 0.25


class FallbackWeights(NamedTuple):
    """`loss` is on a sample of the new rows or, where those have none of their own, the share of training undone."""

    name: str
    load: Callable[[], None]
    loss: float


class Outcome(TypedDict):
    """`weights` is None if the trained ones stay. `looks` counts the candidates scored on the report's items."""

    weights: str | None
    kept: float
    looks: int
    notice: str


class Fallback:
    """Made from the starting model. All ranks call each method together."""

    def __init__(self, model: torch.nn.Module, policy: FixedReplay, steering: Steering) -> None:
        self.policy, self.backend, self.steering, self.monitor = policy, policy.backend, steering, steering.monitor
        # With one factor held, a LoRA product moves in a straight line, as whole weights do.
        is_held = is_random_factor if has_fresh_adapter(model) else lambda name: False
        self.filtered: Callable[[Spread], Mapping[float, Weights]] | None = None  # Further candidates, from the start.
        self.start = Snapshot(model, policy.ranks)
        for name in list(filter(is_held, self.start.values)):
            del self.start.values[name]

    def run(self, step: int, checkpoints: list[Path]) -> Outcome:
        """Leave the best weights that pass in the model, or else the trained ones. Returns what the report says."""
        model, before = self.backend.model, self.monitor.report()
        self.backend.save_weights(self.backend.output_dir / TRAINED_FOLDER)
        self.backend.engine.wait_for_all()
        blend = partial(Snapshot(model, self.policy.ranks).restore, self.backend.engine, self.start)
        try:
            return self._search(step, checkpoints, before, blend)
        except BaseException as error:
            # An interrupt reaches every rank. After another error, the others may not be there to take part.
            if self.policy.ranks.count == 1 or isinstance(error, KeyboardInterrupt):
                blend(1.0)
            error.add_note(f"The trained weights are in {self.backend.output_dir / TRAINED_FOLDER}.")
            raise

    def _search(self, step: int, checkpoints: list[Path], before: Report, blend: Callable[[float], None]) -> Outcome:
        trained_loss = self._new_loss(1)
        # Steering's items may be harder than the report's, which should not hold a good candidate back.
        excess = {name: top - judged(before)[name].high for name, top in self.steering.tops().items()}
        limits = {
            name: self.monitor.limits()[name] + (more if 0 < more < math.inf else 0) for name, more in excess.items()
        }
        filtered = self.filtered(self.start.values) if self.filtered and math.isfinite(trained_loss) else {}
        blend(0.0)
        start_loss = self._new_loss(0)

        def kept(loss: float) -> float:
            gain = start_loss - (trained_loss if math.isfinite(trained_loss) else loss)
            return (start_loss - loss) / gain if gain > 0 else 0.0

        offers = [
            (f"{w:.0%} of the way from the start to the trained weights", partial(blend, w), w) for w in _INTERPOLATIONS
        ]
        for strength, weights in filtered.items():
            offers.append((f"the trained ones, filtered at λ = {strength:.3g}", partial(self._load, blend, weights), 0))
        whole = [path for path in checkpoints if path.is_dir() and fault(path) is None]  # Some were rotated out.
        saved = self.policy.ranks.gather(whole)[0]
        for path in saved[-_MOST_CHECKPOINTS:]:
            done = int(path.name.rpartition("-")[2]) / max(step, 1) if self.backend.keeps_own_batches else 0
            offers.append((f"those of {path.name}", partial(self.backend.load_weights, path), done))
        candidates = []
        for name, load, done in offers:
            load()
            candidates.append(FallbackWeights(name, load, self._new_loss(done)))
        looks = 0
        for found in sorted((one for one in candidates if kept(one.loss) >= LEAST_KEPT), key=lambda one: one.loss):
            found.load()
            if not all(top <= limits[name] for name, top in self.steering.tops().items()):
                continue
            looks += 1
            self.monitor.measure(step)
            if not misses(after := self.monitor.report()):
                costs = _target_costs(before, after)
                if not self.backend.keeps_own_batches:
                    losses = f"{trained_loss:.3f} to {found.loss:.3f}"
                    costs.insert(0, f"{1 - kept(found.loss):.0%} of the task's gain in loss on new rows ({losses})")
                unmeasured = f"{1 - kept(found.loss):.0%} of the training, at a cost to the task that was not measured"
                cost = f"That gave up {', and '.join(costs) or unmeasured}. "
                notice = (
                    f"{_miss(before)} These weights are {found.name}. {cost}The steering items screened them, and they "
                    f"are candidate {looks} to be scored on the table's items. The trained weights are in "
                    f"{TRAINED_FOLDER}."
                )
                return {"weights": found.name, "kept": kept(found.loss), "looks": looks, "notice": notice}
        blend(1.0)
        self.monitor.measure(step)
        notice = (
            f"{_miss(before)} No checkpoint or interpolation both passes and keeps {LEAST_KEPT:.0%} of what was "
            "learned, so these are the trained weights. Raise replay_ratio or max_drop, or add retention items."
        )
        return {"weights": None, "kept": 1.0, "looks": looks, "notice": notice}

    def _load(self, blend: Callable[[float], None], weights: Weights) -> None:
        blend(1.0)
        for name, parameter in named_weights(self.backend.model):
            if name in weights:
                set_whole(parameter, weights[name])

    def _new_loss(self, done: float) -> float:
        if self.backend.keeps_own_batches:
            return 1 - done
        backend, ranks, new = self.backend, self.policy.ranks, self.policy.sources[NEW]
        encoder = backend.encoder()
        make = CandidateMaker([ThroughCollator(new.collator, backend.model)], encoder, 1, self.policy.seed)
        own = [make(Draw(NEW, at), row) for at, row in list(enumerate(new.sample()))[ranks.index :: ranks.count]]
        size = self.monitor.config.retention_batch_size
        with backend.engine.autocast():
            found = mean_losses(backend.runner(backend.model, encoder, size), own)
        backend.engine.drop_prefetched()
        losses = [loss for loss in ranks.interleave(found) if loss is not None]
        return sum(losses) / len(losses)


def misses(report: Report) -> dict[str, SliceResult]:
    """What other weights might mend. A slice that cannot be judged stays so."""
    return {name: found for name, found in judged(report).items() if found.verdict not in (None, "pass")}


def _miss(report: Report) -> str:
    missed = [
        f"{name} {number(one.drop, one.unit, signed=True)} ({one.verdict})" for name, one in misses(report).items()
    ]
    return f"Training ended without passing: {', '.join(missed)}."


def _target_costs(before: Report, after: Report) -> list[str]:
    """For each target, the share of its gain that the new weights lack, and its two scores."""
    costs = []
    for name, trained in before.slices.items():
        if trained.is_target:
            now = after.slices[name]
            share = f"{1 - now.drop / trained.drop:.0%} of the task's gain" if trained.drop < 0 else "no gain"
            scores = f"{number(trained.score, trained.unit)} to {number(now.score, now.unit)}"
            costs.append(f"{share} on {name} ({scores})")
    return costs
