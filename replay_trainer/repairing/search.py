"""Makes a repair's candidates, and chooses one. Each is saved with its scores, so an interrupted search resumes."""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, cast

import torch
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from replay_trainer.cache import Cache
from replay_trainer.config.weights import REPAIR_WITH_OLD_DATA, REPAIR_WITH_SELF_REPLAY, ReplayWeights
from replay_trainer.distributed import named_weights
from replay_trainer.distributed.copies import free_memory
from replay_trainer.evaluate.validation import best_within_budget
from replay_trainer.methods.filtering import FILTER_ROWS, filtered_blocks, unpadded_batches
from replay_trainer.methods.filtering.streaming import BlockwiseModel
from replay_trainer.repairing.models import RepairModels
from replay_trainer.repairing.rows import Split
from replay_trainer.repairing.saving import writing
from replay_trainer.repairing.scores import CandidateScores, GainScale, Validator
from replay_trainer.repairing.training import NEW_ROWS, TrainingSettings, train, with_outputs
from replay_trainer.replay.buffer import BufferRows

STRENGTHS = (1 / 16, 1 / 4, 1.0)
FURTHER_STRENGTHS = (1 / 64, 4.0, 16.0)  # Also tried where there is a budget, or no training.
_MOST_ROUNDS = 3
_WEIGHT_CHANGE = 3.0  # The factor on the old rows' loss weights from one round of training to the next.
_TUNED = "tuned"


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """What a search tries, and how it chooses.

    Attributes:
        strengths: The filter's values of λ, in rising order. A single 0 means no filter.
        keep_gain: Without a budget, the share of the tune's gain that a candidate must keep.
        has_real_rows: False if the base model wrote all the old rows.
    """

    strengths: Sequence[float]
    training: TrainingSettings
    keep_gain: float
    has_real_rows: bool
    batch_size: int
    shows_progress: bool


class Search:
    """Filters the tuned model, trains it for a few rounds, and chooses among the results.

    A candidate is the tuned model, or that after a filter and perhaps training. Its name is its folder's.

    Args:
        rows: The new and the old rows.
        work: The folder for the candidates.
        passes: Says whether a model will keep the budget, if there is one.
    """

    def __init__(
        self,
        models: RepairModels,
        rows: tuple[Split, Split],
        settings: SearchSettings,
        work: Path,
        passes: Callable[[torch.nn.Module], bool] | None,
    ) -> None:
        self.models = models
        self.new, self.old = rows
        self.settings = settings
        self.candidates: dict[str, CandidateScores] = {}
        self._work = work
        self._passes = passes
        self._saved_scores = Cache[dict[str, Any]](work, "repair")
        self._verdicts: dict[str, bool] = {}

    def score_base(self, base: torch.nn.Module) -> None:
        """Call this before `run`, and then free the base model."""
        measures_drift = not self.settings.has_real_rows
        self._validator = Validator(
            base, self.new.validation, self.old.validation, measures_drift, self.settings.batch_size
        )
        self._base_scores = self._scores("base", 0, 0, lambda: base)

    def run(self) -> str:
        """Return the name of the best candidate, which may be the tuned model."""
        settings = self.settings
        self._add(_TUNED, 0, 0)
        self.scale = GainScale(self._base_scores, self.candidates[_TUNED])
        if self._passes and self._is_within_budget(_TUNED):
            return _TUNED
        starts = self._filter([strength for strength in settings.strengths if strength]) or [_TUNED]

        # Training starts from the strongest filter that keeps the gain.
        keeping = [name for name in starts if self.scale.kept(self.candidates[name]) >= settings.keep_gain]
        start = starts.index(keeping[-1]) if keeping else 0
        weights = REPAIR_WITH_OLD_DATA if settings.has_real_rows else REPAIR_WITH_SELF_REPLAY
        for _ in range(_MOST_ROUNDS if settings.training.steps else 0):
            trained = self._train(starts[start], weights)
            if self._passes:
                if best := self._best_within_budget():
                    return best
                # It forgot too much, so filter more and give the old rows more weight.
                start = min(start + 1, len(starts) - 1)
                factor = _WEIGHT_CHANGE
            else:
                if any(self.scale.keeps(candidate, settings.keep_gain) for candidate in trained):
                    break
                # It lost too much of the gain, so filter less and give the old rows less weight.
                start = max(start - 1, 0)
                factor = 1 / _WEIGHT_CHANGE
            weights = ReplayWeights(weights.label * factor, weights.kl * factor)
        return (self._best_within_budget() if self._passes else None) or self._least_forgetting()

    def _least_forgetting(self) -> str:
        """Return the candidate that forgets least, of those that keep enough of the gain."""
        keep_gain = self.settings.keep_gain
        keeping = [name for name, scores in self.candidates.items() if self.scale.keeps(scores, keep_gain)]
        return min(keeping, key=lambda name: self.candidates[name].old_loss, default=_TUNED)

    def _best_within_budget(self) -> str | None:
        kept = {name: self.scale.kept(candidate) for name, candidate in self.candidates.items()}
        forgetting = {name: candidate.old_loss for name, candidate in self.candidates.items()}
        return best_within_budget(kept, self._is_within_budget, forgetting)

    def _is_within_budget(self, name: str) -> bool:
        assert self._passes is not None
        if name not in self._verdicts:
            self._verdicts[name] = self._passes(self._load(name))
            free_memory()
        return self._verdicts[name]

    def folder_of(self, name: str) -> Path:
        """Return a candidate's folder. The tuned model is written only now, if it is the one chosen."""
        folder = self._work / name
        if not folder.exists():
            with writing(self.models, folder) as writer:
                weights = self.models.tuned_weights
                for _, block in groupby(weights, _block_number):  # A file for each block, to limit memory.
                    writer.add({key: weights[key]() for key in block})
        return folder

    def _load(self, name: str, to_train: bool = False) -> torch.nn.Module:
        return self.models.load_candidate(None if name == _TUNED else self._work / name, to_train)

    def _add(self, name: str, strength: float, steps: int) -> None:
        """Score a candidate as it was saved, which may be in half precision."""
        self.candidates[name] = self._scores(name, strength, steps, lambda: self._load(name))

    def _scores(self, name: str, strength: float, steps: int, load: Callable[[], torch.nn.Module]) -> CandidateScores:
        if saved := self._saved_scores.get(name):
            return CandidateScores(**saved)
        scores = self._validator.score(load(), strength, steps)
        self._saved_scores.put(name, asdict(scores))
        return scores

    def _filter(self, strengths: Sequence[float]) -> list[str]:
        """Add a candidate for each strength, and return their names."""
        models = self.models
        names = {strength: f"filter_{strength!r}" for strength in strengths}
        if missing := [strength for strength, name in names.items() if not (self._work / name).exists()]:
            device = _filter_device(models.loading["device"])
            base = BlockwiseModel(models.base, unpadded_batches(self.old.train[:FILTER_ROWS], models.tuned), device)
            tuned = BlockwiseModel(models.tuned, unpadded_batches(self.new.train[:FILTER_ROWS], models.tuned), device)
            with ExitStack() as stack:
                writers = {
                    strength: stack.enter_context(writing(models, self._work / names[strength])) for strength in missing
                }
                bar = stack.enter_context(self._progress_bar("Filtering", len(missing) * len(base)))
                blocks = filtered_blocks(base, tuned, models.base_weights, models.tuned_weights, missing)
                for strength, weights in blocks:
                    writers[strength].add(weights)
                    bar.update()
            del base, tuned
        for strength, name in names.items():
            self._add(name, strength, 0)
        return list(names.values())

    def _train(self, start: str, weights: ReplayWeights) -> list[CandidateScores]:
        """Train on from a candidate, add the weights halfway and at the end, and return their scores."""
        strength = self.candidates[start].strength
        steps = self.settings.training.steps
        names = {step: f"trained_{strength!r}_{weights.kl:.3g}_{step}" for step in (steps // 2, steps) if step}
        missing = {step: self._work / name for step, name in names.items() if not (self._work / name).exists()}
        if missing:
            self._train_and_save(start, weights, missing)
            free_memory()
        for step, name in names.items():
            self._add(name, strength, step)
        return [self.candidates[name] for name in names.values()]

    def _train_and_save(self, start: str, weights: ReplayWeights, folders: dict[int, Path]) -> None:
        """Train from the candidate `start`, and save the model after each step that `folders` has a path for."""
        models, settings = self.models, self.settings.training
        rows = self._new_rows, self.old.train  # First, so that the tuned model is freed again.
        model = self._load(start, to_train=True)
        if self.candidates[start].strength and not models.is_adapter:
            _freeze_embeddings(model)
        with self._progress_bar("Distilling", settings.steps) as bar:

            def after_step(step: int) -> None:
                bar.update()
                if step in folders:
                    with writing(models, folders[step]) as writer:
                        current = named_weights(model)
                        writer.add({name: value for name, value in current if name in models.tuned_weights})

            train(model, models.base, rows, weights, settings, self._work, after_step)

    @cached_property
    def _new_rows(self) -> BufferRows:
        rows = self.new.train[: self.settings.training.steps * NEW_ROWS]
        return with_outputs(self._load(_TUNED), rows, self.settings.batch_size)

    def _progress_bar(self, title: str, total: int) -> tqdm:
        return tqdm(desc=title, total=total, leave=False, disable=not self.settings.shows_progress)


def _block_number(weight_name: str) -> str | None:
    match = re.search(r"\d+", weight_name)
    return match[0] if match else None


def _freeze_embeddings(model: torch.nn.Module) -> None:
    """Freeze the embeddings, unless nothing else would train. The filter has set them, and their gradient is costly."""
    pretrained = cast(PreTrainedModel, model)
    layers = filter(None, (pretrained.get_input_embeddings(), pretrained.get_output_embeddings()))
    embeddings = {weight for layer in layers for weight in layer.parameters()}
    if any(weight.requires_grad and weight not in embeddings for weight in model.parameters()):
        for weight in embeddings:
            weight.requires_grad_(False)


def _filter_device(device: str | None) -> torch.device:
    if device is None or device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return torch.device(device)
