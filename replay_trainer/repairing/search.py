"""Makes the candidates and chooses among them. Each is kept with its figures, so an interrupted search goes on."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TypeVar, cast

import torch
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from replay_trainer.cache import Cache
from replay_trainer.config.weights import (
    FIRST_TOKEN_FACTOR,
    REPAIR_WITH_OLD_DATA,
    REPAIR_WITH_SELF_REPLAY,
    ReplayWeights,
)
from replay_trainer.distributed import input_device, named_weights
from replay_trainer.distributed.copies import free_memory
from replay_trainer.inference.prefix_tree import tree_width
from replay_trainer.methods.budget.fallback import LEAST_KEPT
from replay_trainer.methods.filtering import FILTER_ROWS, filtered_parts
from replay_trainer.methods.filtering.streaming import Streamed
from replay_trainer.repairing.batches import RowBatcher
from replay_trainer.repairing.models import RepairModels
from replay_trainer.repairing.rows import Split
from replay_trainer.repairing.saving import writing
from replay_trainer.repairing.scores import CandidateScores, GainScale, measure
from replay_trainer.repairing.training import (
    DistillationBatch,
    LossTerm,
    distillation_steps,
    train,
    with_teacher_outputs,
)
from replay_trainer.scoped import evaluating

Step = TypeVar("Step")
STEPS, NEW_ROWS, OLD_ROWS = 48, 8, 4
STRENGTHS, FURTHER_STRENGTHS = (1 / 16, 1 / 4, 1.0), (1 / 64, 4.0, 16.0)
TUNED_SHARE = 0.5  # Of the loss on new rows, which is the KL from the tuned model. Its labels' is the rest.
RATE = 0.12  # Of the tune's typical change, so that it follows the tune's own rate, which is not known.
_MOST_ROUNDS = 3


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """`strengths` may be only 0, for no filter. A step has `old_rows`, and they are not real if the base wrote all."""

    strengths: Sequence[float]
    steps: int
    old_rows: int
    learning_rate: float
    keep_gain: float
    has_real_rows: bool
    shows_progress: bool


class Search:
    """`passes` says whether a model will keep the budget, if there is one."""

    def __init__(
        self,
        models: RepairModels,
        rows: tuple[Split, Split],
        plan: SearchSettings,
        work: Path,
        passes: Callable[[torch.nn.Module], bool] | None,
    ) -> None:
        self.models, (self.new, self.old), self.plan = models, rows, plan
        self._work, self._passes, self._figures = work, passes, Cache[dict[str, object]](work, "repair")
        self.candidates: dict[str, CandidateScores] = {}
        self._verdicts: dict[str, bool] = {}
        self._old_lessons: list[list[DistillationBatch]] = []

    def begin(self, base: torch.nn.Module) -> None:
        """All that needs the base model, so that no two models are ever loaded together."""
        with evaluating(base):
            width = tree_width(base, input_device(base)) if self.models.takes_trees else None
        self._packer = RowBatcher(self.models.tuned, width)
        new, old = (self._packer.passes(side.validation) for side in (self.new, self.old))
        self._validation = new, old if self.plan.has_real_rows else with_teacher_outputs([old], base)[0]
        self._base = self._measured("base", 0, 0, lambda: base)
        if self.plan.steps:
            self._old_lessons = distillation_steps(
                self.old.train, self.plan.steps, self.plan.old_rows, self._packer, base
            )

    def saved(self, name: str) -> Path:
        """Its folder. The tuned model gets one too, in case it is the best."""
        if not (self._work / name).exists():
            with writing(self.models, self._work / name) as parts:
                for _, block in groupby(self.models.end.items(), lambda pair: re.findall(r"\d+", pair[0])[:1]):
                    parts.add({key: read() for key, read in block})
        return self._work / name

    def _folder(self, name: str) -> Path | None:
        return None if name == "tuned" else self._work / name

    def run(self) -> str:
        """The name of the best candidate, which may be `tuned`."""
        self._add("tuned", 0, 0)
        self.scale, plan = GainScale(self._base, self.candidates["tuned"]), self.plan
        if self._passes and self._verdict("tuned"):
            return "tuned"
        self._filter([strength for strength in plan.strengths if strength])
        starts = sorted(self.candidates, key=lambda name: self.candidates[name].strength)[bool(plan.strengths[0]) :]
        gentle = [name for name in starts if self.scale.kept(self.candidates[name]) >= plan.keep_gain]
        place = max(len(gentle) - 1, 0)
        weights = REPAIR_WITH_OLD_DATA if plan.has_real_rows else REPAIR_WITH_SELF_REPLAY
        for _ in range(_MOST_ROUNDS if plan.steps else 0):
            trained = self._train(starts[place], weights)
            is_settled = self._passes or any(self.scale.keeps(one, plan.keep_gain) for one in trained)
            if is_settled and (best := self._best()):
                return best
            way = 1 if self._passes else -1  # Over the budget, or short of the gain.
            place = min(max(place + way, 0), len(starts) - 1)
            weights = ReplayWeights(weights.label * 3.0**way, weights.kl * 3.0**way)
        return self._best() or self._least_forgetting()

    def _least_forgetting(self) -> str:
        found = {name: one for name, one in self.candidates.items() if self.scale.keeps(one, self.plan.keep_gain)}
        return min(found, key=lambda name: found[name].old_loss, default="tuned")

    def _best(self) -> str | None:
        if self._passes is None:
            return self._least_forgetting()
        least = float("inf")
        kept = {name: self.scale.kept(one) for name, one in self.candidates.items()}
        for name in sorted((name for name in kept if kept[name] >= LEAST_KEPT), key=lambda name: -kept[name]):
            if self.candidates[name].old_loss < least:  # Else one that forgets less has failed already.
                least = self.candidates[name].old_loss
                if self._verdict(name):
                    return name
        return None

    def _verdict(self, name: str) -> bool:
        assert self._passes is not None
        if name not in self._verdicts:
            self._verdicts[name] = self._passes(self.models.ready(self._folder(name)))
            free_memory()
        return self._verdicts[name]

    def _add(self, name: str, strength: float, steps: int) -> None:
        """Measured as it was saved, which may be in half precision."""
        self.candidates[name] = self._measured(name, strength, steps, lambda: self.models.ready(self._folder(name)))

    def _measured(
        self, name: str, strength: float, steps: int, model: Callable[[], torch.nn.Module]
    ) -> CandidateScores:
        if stored := self._figures.get(name):
            return CandidateScores(**stored)  # type: ignore[arg-type]
        found = CandidateScores(strength, steps, *measure(model(), *self._validation))
        self._figures.put(name, asdict(found))
        return found

    def _filter(self, strengths: Sequence[float]) -> None:
        models, names = self.models, {strength: f"filter_{strength!r}" for strength in strengths}
        if missing := [strength for strength, name in names.items() if not (self._work / name).exists()]:
            device = torch.device(_one_device(models.loading["device"]))
            base, tuned = (
                Streamed(model, self._packer.unpadded(rows.train[:FILTER_ROWS]), device)
                for model, rows in ((models.base, self.old), (models.tuned, self.new))
            )
            with ExitStack() as stack:
                files = {one: stack.enter_context(writing(models, self._work / names[one])) for one in missing}
                parts = filtered_parts(base, tuned, models.start, models.end, missing)
                for strength, weights in self._bar(parts, "Filtering", len(missing) * len(base)):
                    files[strength].add(weights)
            del base, tuned
        for strength, name in names.items():
            self._add(name, strength, 0)

    def _train(self, start: str, weights: ReplayWeights) -> list[CandidateScores]:
        plan, strength = self.plan, self.candidates[start].strength
        names = {
            step: f"trained_{strength!r}_{weights.kl:.3g}_{step}" for step in (plan.steps // 2, plan.steps) if step
        }
        if not all((self._work / name).exists() for name in names.values()):
            sides = [
                LossTerm(self._new_lessons, 1 - TUNED_SHARE, TUNED_SHARE),
                LossTerm(self._old_lessons, weights.label, weights.kl, FIRST_TOKEN_FACTOR),
            ]
            model = self.models.ready(self._folder(start), to_train=True)
            if strength and not self.models.is_adapter:
                _freeze_embeddings(model)
            for step in self._bar(train(model, sides, plan.steps, plan.learning_rate), "Distilling", plan.steps):
                if step in names and not (self._work / names[step]).exists():
                    with writing(self.models, self._work / names[step]) as parts:
                        parts.add({name: value for name, value in named_weights(model) if name in self.models.end})
            del model
            free_memory()
        for step, name in names.items():
            self._add(name, strength, step)
        return [self.candidates[name] for name in names.values()]

    @cached_property
    def _new_lessons(self) -> list[list[DistillationBatch]]:
        return distillation_steps(self.new.train, self.plan.steps, NEW_ROWS, self._packer, self.models.ready(None))

    def _bar(self, steps: Iterable[Step], title: str, total: int) -> Iterable[Step]:
        return tqdm(steps, title, total, leave=False, disable=not self.plan.shows_progress)


def _freeze_embeddings(model: torch.nn.Module) -> None:
    """The filter has set them, and their gradient is costly. They train only if nothing else would."""
    ends = cast(PreTrainedModel, model).get_input_embeddings(), cast(PreTrainedModel, model).get_output_embeddings()
    weights = {one for end in ends if end is not None for one in end.parameters()}
    if any(one.requires_grad and one not in weights for one in model.parameters()):
        for one in weights:
            one.requires_grad_(False)


def _one_device(device: str | None) -> str:
    return ("cuda" if torch.cuda.is_available() else "cpu") if device in (None, "auto") else str(device)
