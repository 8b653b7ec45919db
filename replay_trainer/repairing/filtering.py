"""Repair without training: filter the tune's weight change by which rows use it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from tqdm.auto import tqdm

from replay_trainer.distributed import Ranks
from replay_trainer.files import remove_folder
from replay_trainer.methods.filtering import FILTER_ROWS, filtered_blocks, unpadded_batches
from replay_trainer.methods.filtering.streaming import BlockwiseModel
from replay_trainer.repairing.models import RepairModels
from replay_trainer.repairing.progress import Candidate, Progress
from replay_trainer.repairing.rows import Split
from replay_trainer.repairing.saving import writing

STRENGTHS = (1 / 256, 1 / 64, 1 / 16, 1 / 4, 1.0, 4.0, 16.0)


@dataclass(kw_only=True)
class Filter:
    """Makes filtered candidates. The first rank filters, into the folder `scratch`, and all ranks measure."""

    models: RepairModels
    new: Split
    old: Split
    progress: Progress
    scratch: Path
    ranks: Ranks
    shows_progress: bool

    def search(self) -> None:
        """Bisect `STRENGTHS` for the strongest filter that keeps the gain, or the weakest that is within budget."""
        low, high = 0, len(STRENGTHS) - 1
        while low <= high:
            middle = (low + high) // 2
            candidate = self.add(STRENGTHS[middle])
            has_budget = self.progress.has_budget
            should_filter_more = not candidate.is_within_budget if has_budget else candidate.keeps_gain
            low, high = (middle + 1, high) if should_filter_more else (low, middle - 1)

    def add(self, strength: float) -> Candidate:
        """Filter at this strength, unless an interrupted repair already has, and return the measured candidate."""
        with suppress(StopIteration):
            return next(candidate for candidate in self.progress.candidates if candidate.strength == strength)
        self._write(strength)
        return self._record(strength)

    def start_for_training(self, strength: float) -> torch.nn.Module:
        """Filter at this strength, and return the result, ready to train."""
        if self.progress.chosen:
            return self.models.load_candidate(self.progress.best_folder, to_train=True)
        self._write(strength)
        model = self.models.load_candidate(self.scratch, to_train=True)
        self._record(strength)
        return model

    def _record(self, strength: float) -> Candidate:
        candidate = self.progress.measure(self.models.runner(self.models.load_candidate(self.scratch)), strength, 0)
        self.progress.add(candidate, lambda folder: self.ranks.index or self.scratch.replace(folder))
        if self.ranks.index == 0:
            remove_folder(self.scratch)
        return candidate

    def _write(self, strength: float) -> None:
        with self.ranks.together():
            if self.ranks.index == 0:
                self._filter(strength)

    def _filter(self, strength: float) -> None:
        models = self.models
        device = _filter_device(models.loading["device"])
        base = BlockwiseModel(models.base, unpadded_batches(self.old.train[:FILTER_ROWS], models.tuned), device)
        tuned = BlockwiseModel(models.tuned, unpadded_batches(self.new.train[:FILTER_ROWS], models.tuned), device)
        blocks = filtered_blocks(base, tuned, models.base_weights, models.tuned_weights, [strength])
        with writing(models, self.scratch) as writer:
            for _, weights in tqdm(blocks, "Filtering", len(base), leave=False, disable=not self.shows_progress):
                writer.add(weights)


def _filter_device(device: str | None) -> torch.device:
    if device is None or device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return torch.device(device)
