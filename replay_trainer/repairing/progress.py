"""The candidates that a repair has measured, and the best one, which is the only one that it keeps on disk."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from replay_trainer.cache import Cache
from replay_trainer.distributed import Ranks
from replay_trainer.evaluate.validation import LEAST_KEPT
from replay_trainer.files import remove_folder
from replay_trainer.inference.runner import Runner
from replay_trainer.repairing.budget import BudgetCheck
from replay_trainer.repairing.scores import GainScale, Validator

_FINISHED = "finished"


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """The tuned model, or that after a filter or some training, as measured on validation rows.

    Attributes:
        strength, steps: The filter's λ and the steps of training that made it.
        kept: The share of the tune's gain that it keeps.
        forgetting: Its rise in loss on old rows.
        keeps_gain: Whether `kept` reaches `keep_gain`, to within a standard error.
        is_within_budget: Whether it is expected to pass `max_drop`, and keeps enough of the gain to be worth having.
    """

    strength: float
    steps: int
    kept: float
    forgetting: float
    keeps_gain: bool
    is_within_budget: bool

    @property
    def rank(self) -> tuple[int, float]:
        """Higher is better: the most gain within the budget, or else the least forgetting that keeps the gain."""
        if self.is_within_budget:
            return 2, self.kept
        return int(self.keeps_gain), -self.forgetting


class Progress:
    """Measures candidates, and saves each that is the best so far in place of the last. All ranks call it together.

    An interrupted repair goes on from the saved candidate. It never has more than that one and the next on disk.

    Attributes:
        candidates: Those that were measured, in order. The first is the tuned model.
        is_finished: Whether the last candidate has been measured.
    """

    def __init__(
        self, validator: Validator, base: Runner, budget: BudgetCheck | None, keep_gain: float, work: Path, ranks: Ranks
    ) -> None:
        self.has_budget = budget is not None
        self.keep_gain = keep_gain
        self._validator = validator
        self._budget = budget
        self._work = work
        self._ranks = ranks
        self._records = Cache[list[dict[str, Any]]](work, "repair", may_write=ranks.index == 0)
        self._base_scores = validator.score(base, is_base=True)
        if budget:
            budget.score_base(base.model, ranks)

    def start(self, tuned: Runner) -> None:
        """Measure the tuned model, and take up what an interrupted repair had saved."""
        self.scale = GainScale(self._base_scores, self._validator.score(tuned))
        saved = sorted(int(folder.name) for folder in self._work.glob("[0-9]*/"))
        finished = self._records.get(_FINISHED)
        records = finished or (self._records.get(saved[-1]) if saved else None)
        self.candidates = [Candidate(**record) for record in self._ranks.gather(records)[0] or ()]
        self.is_finished = self._ranks.gather(bool(finished))[0]
        if not self.candidates or (self.chosen and not self.folder_of(self.chosen).exists()):
            self.candidates = [self.measure(tuned, 0, 0)]
            self.is_finished = self.candidates[0].is_within_budget
        self._remove_all_but_best()

    def measure(self, model: Runner, strength: float, steps: int) -> Candidate:
        is_tuned = not (strength or steps)
        scores = self.scale.tuned if is_tuned else self._validator.score(model)
        kept = self.scale.kept(scores)
        return Candidate(
            strength=strength,
            steps=steps,
            kept=kept,
            forgetting=self.scale.forgetting(scores),
            keeps_gain=self.scale.kept(scores, is_lenient=True) >= self.keep_gain,
            is_within_budget=bool(
                self._budget and kept >= LEAST_KEPT and self._budget.passes(model.model, self._ranks)
            ),
        )

    @property
    def chosen(self) -> int:
        """The index of the best candidate."""
        return max(range(len(self.candidates)), key=lambda index: self.candidates[index].rank)

    def folder_of(self, index: int) -> Path:
        return self._work / str(index)

    @property
    def best_folder(self) -> Path | None:
        """Where the best candidate is saved, or None while that is the tuned model."""
        return self.folder_of(self.chosen) if self.chosen else None

    def add(self, candidate: Candidate, save: Callable[[Path], object]) -> None:
        """Record a candidate. If it is the best, `save` is called with the folder that it must make."""
        self.candidates.append(candidate)
        if self.chosen == len(self.candidates) - 1:
            self._records.put(self.chosen, list(map(asdict, self.candidates)))
            with self._ranks.together():
                save(self.folder_of(self.chosen))
            self._remove_all_but_best()

    def finish(self) -> None:
        self._records.put(_FINISHED, list(map(asdict, self.candidates)))

    def _remove_all_but_best(self) -> None:
        with self._ranks.together():
            for folder in self._work.glob("*/") if self._ranks.index == 0 else ():
                if folder.name.isdigit() and folder != self.best_folder:
                    remove_folder(folder)
