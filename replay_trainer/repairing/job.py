"""One repair, from the user's arguments to a model and its card."""

import os
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import torch

from replay_trainer.config import DEFAULT_MAX_NEW_TOKENS
from replay_trainer.config.replay import SelfReplaySettings
from replay_trainer.config.values import Budgeted, budgets_by_name, check_number
from replay_trainer.data.loading import load_unsplit_parts
from replay_trainer.data.overlap import searchable_rows
from replay_trainer.data.rows import Part
from replay_trainer.data.tokenizing import Encoder, Processor
from replay_trainer.distributed import Ranks
from replay_trainer.distributed.copies import free_memory
from replay_trainer.evaluate.comparison import compare_all
from replay_trainer.evaluate.item_maker import ItemMaker
from replay_trainer.evaluate.slices import is_target, load_slices
from replay_trainer.evaluate.standard_suite import SUITE_MAX_LENGTH
from replay_trainer.files import PathLike
from replay_trainer.inference.features import ColumnFeatures
from replay_trainer.methods.filtering import FILTER_ROWS
from replay_trainer.models.checksums import parameters_digest
from replay_trainer.models.loading import StoredModel, check_adapter_base, find_model, loading_options
from replay_trainer.repairing import reporting, search
from replay_trainer.repairing.budget import BudgetCheck
from replay_trainer.repairing.models import RepairModels
from replay_trainer.repairing.rows import RowSampler, Split, SplitSize, TokenizedRow
from replay_trainer.repairing.saving import OutputFolder
from replay_trainer.repairing.search import Search, SearchSettings
from replay_trainer.repairing.training import NEW_ROWS, OLD_ROWS, TrainingSettings
from replay_trainer.replay.sampling import Sampler, sample_cache
from replay_trainer.replay.self_replay import SelfReplayWriter, first_exchanges, written_length
from replay_trainer.replay.sources import ReplayData
from replay_trainer.report.findings import Overlaps
from replay_trainer.report.report import Report

DEFAULT_SUITE = "standard:quick"
NEW_VALIDATION, OLD_VALIDATION = SplitSize(96, 5000), SplitSize(24, 2500)
_NEW_REPORTED, _OLD_REPORTED, _NONE = SplitSize(256), SplitSize(64), SplitSize(0)
_LONGEST_ROW, _MOST_WRITTEN = 2048, 4096
_STEPS = 48
# The default learning rate over the tune's typical change to a weight. So it follows the tune's own rate.
_RELATIVE_RATE = 0.12


@dataclass(kw_only=True)
class RepairJob:
    """The arguments of `repair`. Making it refuses all that can be refused without loading a model."""

    base: torch.nn.Module | PathLike
    tuned: torch.nn.Module | PathLike
    new_data: object
    replay_dataset: object
    retention_dataset: object
    max_drop: Budgeted
    output_dir: PathLike
    processing_class: Processor | PathLike | None
    distill_steps: int | None
    adapter_base: PathLike | None
    filter_strength: float | None
    learning_rate: float | None
    keep_gain: float
    max_length: int | None
    batch_size: int
    dtype: str | torch.dtype | None
    device: str | None
    seed: int
    trust_remote_code: bool
    progress: bool

    def __post_init__(self) -> None:
        self._check_numbers()
        self.max_drop = budgets_by_name("max_drop", self.max_drop)
        self.steps = _STEPS if self.distill_steps is None else self.distill_steps
        self.first = find_model("base", self.base, None, self.trust_remote_code, None, self.adapter_base)
        self.second = find_model("tuned", self.tuned, None, self.trust_remote_code, self.first, self.adapter_base)
        check_adapter_base(self.adapter_base, [self.first, self.second])
        self.folder = OutputFolder(self.output_dir, {"base": self.first, "tuned": self.second})
        self.new_parts = load_unsplit_parts(self.new_data, "new_data")
        self.old_rows = ReplayData("self" if self.replay_dataset is None else self.replay_dataset, "replay_dataset")
        self.slices = [] if self.retention_dataset is None else load_slices(self.retention_dataset)
        self.loading = loading_options([self.first, self.second], self.dtype, self.device, merge=False)

    def _check_numbers(self) -> None:
        wholes = {"distill_steps": 0, "seed": 0, "batch_size": 1, "max_length": 2}
        for name in (*wholes, "filter_strength", "learning_rate", "keep_gain"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), minimum=wholes.get(name, 0), whole=name in wholes)
        if not 0 < self.keep_gain <= 1:
            raise ValueError(f"keep_gain is a share of the tune's gain, above 0 and at most 1, not {self.keep_gain}.")
        if self.distill_steps == 0 and self.filter_strength == 0:
            raise ValueError("With distill_steps=0 and filter_strength=0 there is nothing to do. Drop one.")
        if self.learning_rate == 0 or (self.distill_steps == 0 and self.learning_rate):
            raise ValueError("learning_rate must be above 0, and has no effect with distill_steps=0. Drop it.")
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise ValueError("A repair runs in one process. For several GPUs, start it plainly with device='auto'.")

    def run(self) -> Report:
        started, scratch = time.perf_counter(), self.folder.work / "offloaded"
        try:
            self.models = RepairModels(self.first, self.second, self.processing_class, self.loading, scratch)
            found, chosen = self._search()
            candidate = found.folder_of(chosen)
            self.models.save_tokenizer(candidate)
            seconds = round(time.perf_counter() - started)
            report = reporting.repair_report(self._compared(found, candidate), found, chosen, self.folder.path, seconds)
            report = replace(report, overlap=self.overlap, notices=[*self._notices(), *report.notices])
            self.folder.deliver(candidate, report)
        finally:
            self.folder.tidy()
        return report

    def _search(self) -> tuple[Search, str]:
        models, plan = self.models, self._plan()
        limit = self.max_length or min(Encoder.for_model(models.tuned, None).max_length or _LONGEST_ROW, _LONGEST_ROW)
        self.old_encoder, encoder = (Encoder.for_model(models.tuned, own, limit) for own in models.tokenizers)
        self.reader = RowSampler(ColumnFeatures(models.tuned), self.seed)
        shown = _NONE if any(map(is_target, self.slices)) else _NEW_REPORTED
        wanted = max(self.steps * NEW_ROWS, FILTER_ROWS) + NEW_VALIDATION.rows + shown.rows
        new = Split.of(self.reader.sample(self.new_parts, encoder, wanted), NEW_VALIDATION, shown, "new_data")
        maker = ItemMaker(
            Encoder.for_model(models.tuned, models.tokenizers[1]), ColumnFeatures(models.tuned), DEFAULT_MAX_NEW_TOKENS
        )
        if (
            self.retention_dataset is None
            and encoder.has_chat_template
            and (encoder.context or SUITE_MAX_LENGTH) >= SUITE_MAX_LENGTH
        ):
            self.slices = load_slices(DEFAULT_SUITE)  # A loss can miss that a task has taken over.
        has_slices = bool(self.slices)
        screen = BudgetCheck(self.slices, maker, self.max_drop, self.batch_size) if has_slices else None
        weights = [parameters_digest(models.base), parameters_digest(models.tuned)]
        base = models.ready_base()
        old = self._old_rows(base, weights[0], new.to_learn, screen, _NONE if has_slices else _OLD_REPORTED)
        screen = screen or BudgetCheck(reporting.by_source(old.reported), maker, self.max_drop, self.batch_size)
        self.slices, self.is_like_training = screen.reported, not has_slices
        self.overlap = self._overlap(screen, old)
        work = self.folder.work_for(
            [
                weights,
                new.train,
                new.validation,
                old.train,
                old.validation,
                asdict(plan) | {"shows_progress": None},
                str(self.loading),
            ]
        )
        has_near_rows = any(one.source == f"{self.old_rows.own_source}/near" for one in old.to_learn)
        if has_near_rows:
            plan = replace(plan, training=replace(plan.training, old_rows=2 * OLD_ROWS))
        found = Search(models, (new, old), plan, work, screen.passes if screen.budgets else None)
        found.score_base(base)
        if screen.budgets:
            screen.score_base(base)
        del base
        free_memory()
        return found, found.run()

    def _overlap(self, screen: BudgetCheck, old: Split) -> Overlaps:
        """The tune has seen all the new rows, and not just the sample that the repair draws."""
        learned = Part("old", [*old.train, *old.validation], "replay_dataset")
        return screen.whole.overlap([*map(searchable_rows, self.new_parts), (learned, None)])

    def _plan(self) -> SearchSettings:
        strengths: tuple[float, ...] = search.STRENGTHS
        if self.max_drop is not None or not self.steps:
            strengths += search.FURTHER_STRENGTHS
        if not self.models.can_filter and (self.filter_strength or not self.steps):
            raise ValueError(
                "Only a whole model or a plain LoRA adapter can be filtered. Merge this adapter, or leave "
                "filter_strength and distill_steps unset, to repair it by training alone."
            )
        if self.filter_strength is not None or not self.models.can_filter:
            strengths = (float(self.filter_strength or 0),)
        return SearchSettings(
            strengths=sorted(strengths),
            training=TrainingSettings(
                steps=self.steps,
                old_rows=OLD_ROWS,
                learning_rate=self.learning_rate or _RELATIVE_RATE * self.models.typical_change,
                seed=self.seed,
            ),
            batch_size=self.batch_size,
            keep_gain=self.keep_gain,
            has_real_rows=bool(self.old_rows.parts),
            shows_progress=self.progress,
        )

    def _old_rows(
        self, base: torch.nn.Module, weights: str, new: list[TokenizedRow], screen: BudgetCheck | None, shown: SplitSize
    ) -> Split:
        """Read or write the rows that stand for what the base knew.

        The training format spreads first to prompts that resemble the training prompts, and to answers that begin
        as the training answers do. So a chat model writes rows of both kinds.
        """
        wanted = max(self.steps * OLD_ROWS, FILTER_ROWS) + OLD_VALIDATION.rows + shown.rows
        parts = list(self.old_rows.parts)
        if name := self.old_rows.own_source:
            if self.old_encoder.kind == "seq2seq":
                raise ValueError("A sequence-to-sequence model cannot write its own inputs. Pass a replay_dataset.")
            cache = sample_cache(self.folder.work, True).within([weights, str(self.loading)])
            sampler = Sampler(lambda: base, self.old_encoder, SelfReplaySettings(), Ranks(), cache)
            count = min(-(-wanted // (len(parts) + 1)) * (1 + bool(parts)), _MOST_WRITTEN)

            typical = median(sum(label >= 0 for label in one.tokens["labels"]) for one in new)
            config = SelfReplaySettings(self_replay_length=written_length(typical))
            writers = {name: SelfReplayWriter(self.old_encoder, config, None, self.seed)}
            if self.old_encoder.has_chat_template and (exchanges := first_exchanges(one.row for one in new)):
                writers = {
                    name: writers[name].with_task_prefixes(exchanges),
                    f"{name}/near": writers[name].near(exchanges),
                }
                wanted *= 2
            for source, writer in writers.items():
                rows = writer.write(count, sampler, screen.whole.index() if screen else None, self.progress)
                parts.append(Part(source, rows, "the base model's own rows"))
        return Split.of(self.reader.sample(parts, self.old_encoder, wanted), OLD_VALIDATION, shown, "replay_dataset")

    def _compared(self, found: Search, candidate: Path) -> dict[str, Report]:
        """A base that lacks the tune's tokens is given them, so that both can read the same rows."""
        models = self.models
        is_stored = isinstance(self.second, StoredModel) or not models.is_adapter
        pair: dict[str, Any] = {
            "tuned": self.second,
            "repaired": models.stored(candidate) if is_stored else models.ready(candidate),
        }
        base: Any = models.ready_base() if models.is_resized else self.first
        is_loaded = not all(isinstance(side, torch.nn.Module) for side in (base, *pair.values()))
        ranking = compare_all(
            base,
            pair,
            self.slices + reporting.targets(found.new.reported, found.scale.has_exact_answers, self.slices),
            processing_class=models.tokenizers[1] if models.is_resized else self.processing_class,
            max_drop=self.max_drop,
            dtype=self.loading["dtype"] if is_loaded else None,
            device=self.loading["device"] if is_loaded else None,
            batch_size=self.batch_size,
            trust_remote_code=self.trust_remote_code,
            progress=self.progress,
        )
        for name, error in ranking.errors.items():
            raise ValueError(f"The {name} model could not be scored: {error}")
        return ranking.reports

    def _notices(self) -> Iterator[str]:
        yield from self.models.notices
        yield from filter(None, (truncation.notice() for truncation in self.reader.truncations))
        yield from self.models.adapter_notices()
        if self.models.is_resized:
            yield "The base was resized to the tuned model's vocabulary, and scored with its tokenizer and template."
        if self.is_like_training:
            yield "The slices are held-out replay rows, and say nothing of what those leave out. Give retention items."
