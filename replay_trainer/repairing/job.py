"""One repair, from the user's arguments to a model and its card."""

import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch
from tqdm.auto import tqdm

from replay_trainer.config import DEFAULT_MAX_NEW_TOKENS
from replay_trainer.config.replay import SelfReplaySettings
from replay_trainer.config.values import Budgeted, budgets_by_name, check_number, check_scope
from replay_trainer.config.weights import REPAIR_WITH_OLD_DATA, REPAIR_WITH_SELF_REPLAY
from replay_trainer.data.loading import load_unsplit_parts
from replay_trainer.data.overlap import searchable_rows
from replay_trainer.data.rows import Part
from replay_trainer.data.tokenizing import Encoder, Processor
from replay_trainer.distributed import Ranks
from replay_trainer.distributed.copies import free_memory
from replay_trainer.distributed.launched import launched_ranks, loading_whole_models
from replay_trainer.evaluate.comparison import compare_all
from replay_trainer.evaluate.item_maker import ItemMaker
from replay_trainer.evaluate.slices import Slice, is_target, load_slices
from replay_trainer.evaluate.standard_suite import DEFAULT_SUITE, SUITE_MAX_LENGTH
from replay_trainer.files import Json, PathLike
from replay_trainer.inference.features import ColumnFeatures
from replay_trainer.methods.filtering import FILTER_ROWS
from replay_trainer.models.checksums import parameters_digest
from replay_trainer.models.loading import StoredModel, bits_to_load, check_adapter_base, find_model, loading_options
from replay_trainer.repairing import reporting
from replay_trainer.repairing.budget import BudgetCheck
from replay_trainer.repairing.filtering import Filter
from replay_trainer.repairing.models import RepairModels
from replay_trainer.repairing.progress import Progress
from replay_trainer.repairing.rounds import Rounds, Schedule, is_done
from replay_trainer.repairing.rows import RowSampler, Split, SplitSize
from replay_trainer.repairing.saving import OutputFolder, save_weights
from replay_trainer.repairing.scores import Validator
from replay_trainer.repairing.self_replay import SelfReplayPlan
from replay_trainer.repairing.training import (
    NEW_ROWS,
    OLD_ROWS,
    TrainingSettings,
    new_rows_per_step,
    train,
    with_outputs,
)
from replay_trainer.replay.buffer import Entry
from replay_trainer.replay.self_replay.sampling import Sampler, sample_cache
from replay_trainer.replay.sources import ReplayData
from replay_trainer.report.findings import Overlaps
from replay_trainer.report.report import Report

_NEW_VALIDATION = SplitSize(rows=96, tokens=5000)
_OLD_VALIDATION = SplitSize(rows=24, tokens=2500)
_NEW_REPORTED = SplitSize(rows=256)
_OLD_REPORTED = SplitSize(rows=64)
_NO_ROWS = SplitSize(rows=0)
_DEFAULT_MAX_LENGTH = 2048
_MOST_ROWS_WITH_OUTPUTS = 384  # Of the new rows, unless distill_steps asks for more. Each takes a pass of the tune.
_FEWEST_OLD_ROWS, _MOST_OLD_ROWS = 128, 4096
_NEAR_PER_GENERAL_ROW = 2
# The default learning rate is this times the tune's typical change to a weight, so it follows the tune's own rate.
_RELATIVE_RATE, _RELATIVE_RATE_AFTER_FILTER = 0.12, 0.05
_DEFAULT_STRENGTH = 0.1


@dataclass(kw_only=True)
class RepairJob:
    """Holds the arguments of `repair`, and runs it. Making one checks all that it can without loading a model."""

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
    scope: str | None
    max_length: int | None
    batch_size: int
    dtype: str | torch.dtype | None
    device: str | None
    load_in_4bit: bool
    seed: int
    trust_remote_code: bool
    progress: bool

    def __post_init__(self) -> None:
        self._check_numbers()
        self.max_drop = budgets_by_name("max_drop", self.max_drop)
        check_scope(self.scope)
        self.schedule = None if self.distill_steps == 0 else Schedule.of(self.distill_steps)
        self.ranks = launched_ranks()
        if self.ranks.count > 1 and self.device:
            raise ValueError("With several processes each has its own device. Drop device, or start only one.")
        base = find_model("base", self.base, None, self.trust_remote_code, None, self.adapter_base)
        tuned = find_model("tuned", self.tuned, None, self.trust_remote_code, base, self.adapter_base)
        check_adapter_base(self.adapter_base, [base, tuned])
        if any(isinstance(model, StoredModel) and model.weights.gguf_file for model in (base, tuned)):
            raise ValueError(
                "A GGUF file cannot be repaired. Repair the model that it was made from, and convert that."
            )
        self.base_source = base
        self.tuned_source = tuned
        self.folder = OutputFolder(self.output_dir, {"base": base, "tuned": tuned})
        self.new_parts = load_unsplit_parts(self.new_data, "new_data")
        self.replay_data = ReplayData("self" if self.replay_dataset is None else self.replay_dataset, "replay_dataset")
        self.slices = [] if self.retention_dataset is None else load_slices(self.retention_dataset)
        bits = bits_to_load(self.load_in_4bit, load_in_8bit=False)
        self.loading = loading_options([base, tuned], self.dtype, self.device, merge=False, bits=bits)
        if self.ranks.device:
            self.loading["device"] = "cpu" if self.ranks.device.type == "cpu" else str(self.ranks.device)
        self.ranks.gather(None)  # No rank may write to the folder before all have checked it.

    def _check_numbers(self) -> None:
        for name, minimum in {"distill_steps": 0, "seed": 0, "batch_size": 1, "max_length": 2}.items():
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), minimum=minimum, whole=True)
        for name in ("filter_strength", "learning_rate", "keep_gain"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name))
        if not 0 < self.keep_gain <= 1:
            raise ValueError(f"keep_gain is a share of the tune's gain, above 0 and at most 1, not {self.keep_gain}.")
        if self.distill_steps == 0 and self.filter_strength == 0:
            raise ValueError("With distill_steps=0 and filter_strength=0 there is nothing to do. Drop one.")
        if self.learning_rate == 0 or (self.distill_steps == 0 and self.learning_rate):
            raise ValueError("learning_rate must be above 0, and has no effect with distill_steps=0. Drop it.")

    def run(self) -> Report:
        """Repair the model, score it, save it with its card, and return its report."""
        started = time.perf_counter()
        try:
            with loading_whole_models():
                self._prepare()
                if not self.progress_so_far.is_finished:
                    self._improve()
                    self.progress_so_far.finish()
            free_memory()
            report = None
            with self.ranks.together(), loading_whole_models():
                if self.ranks.index == 0:
                    report = self._deliver(round(time.perf_counter() - started))
        finally:
            if self.ranks.index == 0:
                self.folder.clean_up()
        return cast(Report, self.ranks.gather(report)[0])

    @property
    def _shows_progress(self) -> bool:
        return self.progress and self.ranks.index == 0

    def _prepare(self) -> None:
        """Gather the rows and slices, and score the base and the tuned model, one after the other."""
        offload_folder = self.folder.work / "offloaded" / str(self.ranks.index)
        models = self.models = RepairModels(
            self.base_source,
            self.tuned_source,
            self.processing_class,
            self.loading,
            offload_folder,
            self.batch_size,
            self.ranks,
        )
        if not models.can_filter and (self.filter_strength or not self.schedule):
            raise ValueError(
                "Only a whole model or a plain LoRA adapter can be filtered, in a float dtype. Merge this adapter, or "
                "leave filter_strength and distill_steps unset, to repair it by training alone."
            )
        model_max_length = Encoder.for_model(models.tuned, None).max_length or _DEFAULT_MAX_LENGTH
        max_length = self.max_length or min(model_max_length, _DEFAULT_MAX_LENGTH)
        self.old_encoder = Encoder.for_model(models.tuned, models.base_tokenizer, max_length)
        self.new_encoder = Encoder.for_model(models.tuned, models.tuned_tokenizer, max_length)
        self.row_sampler = RowSampler(ColumnFeatures(models.tuned), self.seed)
        self.new = self._new_rows()

        fits_suite = (self.new_encoder.context or SUITE_MAX_LENGTH) >= SUITE_MAX_LENGTH
        if self.retention_dataset is None and self.new_encoder.has_chat_template and fits_suite:
            # A loss alone can miss that the model answers unrelated questions in the training format.
            self.slices = load_slices(DEFAULT_SUITE)
        self.reports_replay_rows = not self.slices

        self._start_from_base()
        free_memory()
        tuned = models.runner(models.load_candidate(None))
        self.progress_so_far.start(tuned)
        rows = self.new.train[: self._new_row_count]
        self.new_entries = [Entry(row, "new") for row in rows]
        # A few hundred labels cannot hold up a classifier of many classes. The tuned model's own probabilities can.
        if self.schedule and self.progress_so_far.scale.has_exact_answers and not self.progress_so_far.is_finished:
            self.new_entries = with_outputs(
                tuned, rows if self.distill_steps else rows[:_MOST_ROWS_WITH_OUTPUTS], self._shows_progress
            )

    def _start_from_base(self) -> None:
        """Do all that needs the base model, which is loaded only until this returns."""
        models = self.models
        digests = [parameters_digest(models.base), parameters_digest(models.tuned)]
        base = models.load_base()
        self.plan = self.ranks.gather(SelfReplayPlan(base, self.new_encoder, self.new.training_rows, self.scope))[0]
        if self.plan.scope and self._shows_progress:
            print(f"scope={self.plan.scope!r}, {self.plan.reason}.", file=sys.stderr)
        budget_check = self._budget_check(self.slices) if self.slices else None
        self.old = self._old_rows(base, digests[0], budget_check)
        budget_check = budget_check or self._budget_check(reporting.replay_slices(self.old.reported))
        self.slices = budget_check.reported
        self.overlap = self._overlap(budget_check, self.old)

        rows = [self.new.train, self.new.validation, self.old.train, self.old.validation]
        settings = [self.distill_steps, self.filter_strength, self.learning_rate, self.keep_gain, self.seed]
        budgets = [self.max_drop, budget_check.full_suite.fingerprints()] if budget_check.budgets else None
        self.work = self.folder.candidates_folder(
            [digests, rows, settings, budgets, self.loading["dtype"], self.loading["bits"]], self.ranks
        )
        runner = models.runner(base)
        validator = Validator(runner, self.new.validation, self.old.validation, not self.replay_data.parts)
        budget = budget_check if budget_check.budgets else None
        self.progress_so_far = Progress(validator, runner, budget, self.keep_gain, self.work, self.ranks)

    def _improve(self) -> None:
        """Filter, train, or both, as the arguments ask."""
        models, progress = self.models, self.progress_so_far
        free_memory()
        weight_filter = Filter(
            models=models,
            new=self.new,
            old=self.old,
            progress=progress,
            scratch=self.work / "_filtered",
            ranks=self.ranks,
            shows_progress=self._shows_progress,
        )
        if self.schedule is None and self.filter_strength:
            weight_filter.add(self.filter_strength)
        elif self.schedule is None:
            weight_filter.search()
        elif not (progress.candidates[-1].steps and is_done(progress, self.schedule)):
            if self._strength:
                model = weight_filter.start_for_training(self._strength)
            else:
                model = models.load_candidate(progress.best_folder, to_train=True)
            self._train(model, self.schedule)

    @property
    def _learning_rate(self) -> float:
        relative = _RELATIVE_RATE_AFTER_FILTER if self._strength else _RELATIVE_RATE
        return self.learning_rate or relative * self.models.typical_change

    @property
    def _strength(self) -> float:
        """The λ of the filter before training, or 0. It repays its time only on a narrow task with exact answers."""
        if self.filter_strength is not None:
            return self.filter_strength
        return (
            _DEFAULT_STRENGTH
            if self.models.can_filter and self.progress_so_far.scale.has_exact_answers and self.plan.scope == "task"
            else 0
        )

    def _train(self, model: torch.nn.Module, schedule: Schedule) -> None:
        has_short_rows = any(row.source == self._near_source for row in self.old.training_rows)
        settings = TrainingSettings(
            steps=schedule.ends[-1],
            new_rows=new_rows_per_step(self.new.train),
            old_rows=2 * OLD_ROWS if has_short_rows else OLD_ROWS,
            weights=REPAIR_WITH_OLD_DATA if self.replay_data.parts else REPAIR_WITH_SELF_REPLAY,
            learning_rate=self._learning_rate,
            is_half_precision=self.loading["dtype"] != torch.float32,
            seed=self.seed,
        )
        taken = self.progress_so_far.candidates[-1].steps
        with tqdm(
            desc="Repairing", total=settings.steps, initial=taken, leave=False, disable=not self._shows_progress
        ) as bar:
            rounds = Rounds(self.models, self.progress_so_far, schedule, self._strength, bar.update)
            rows = self.new_entries, self.old.train
            train(model, self.models.teacher_for(model), rows, settings, rounds, self.work, self.ranks)

    def _deliver(self, seconds: int) -> Report:
        """Score the best candidate, and move it to the output folder with its card."""
        progress = self.progress_so_far
        folder = progress.folder_of(progress.chosen)
        if not folder.exists():
            save_weights(self.models, {}, folder, Ranks())
        self.models.save_tokenizer(folder)
        report = reporting.repair_report(self._compare(folder), progress, self.folder.path, self._settings(seconds))
        report = replace(report, overlap=self.overlap, notices=[*self._notices(), *report.notices])
        self.folder.deliver(folder, report)
        return report

    def _settings(self, seconds: int) -> dict[str, Json]:
        """Return what the card says of the repair."""
        settings: dict[str, Json] = {
            "new rows to learn from": len(self.new.train),
            "old rows to learn from": len(self.old.train),
            "old rows are": "replay data" if self.replay_data.parts else "the base model's own",
            "validation rows": f"{len(self.new.validation)} new and {len(self.old.validation)} old",
        }
        if self.plan.scope:
            settings["scope"] = self.plan.scope
        if self.schedule:
            settings["learning rate"] = self._learning_rate
        return settings | {"seconds, before this report": seconds}

    def _budget_check(self, slices: list[Slice]) -> BudgetCheck:
        encoder = Encoder.for_model(self.models.tuned, self.models.tuned_tokenizer)
        maker = ItemMaker(encoder, ColumnFeatures(self.models.tuned), DEFAULT_MAX_NEW_TOKENS)
        return BudgetCheck(slices, maker, self.max_drop, self.batch_size, self.plan.scope)

    def _overlap(self, budget_check: BudgetCheck, old: Split) -> Overlaps:
        """Find reported items among the training rows. All new rows count, since the tune has seen them all."""
        old_rows = Part("old", [*old.train, *old.validation], "replay_dataset")
        return budget_check.full_suite.overlap([*map(searchable_rows, self.new_parts), (old_rows, None)])

    @property
    def _new_row_count(self) -> int:
        """How many new rows it learns from, at most."""
        return max(self.schedule.ends[-1] * NEW_ROWS if self.schedule else 0, FILTER_ROWS)

    def _new_rows(self) -> Split:
        """Sample `new_data`. Some rows are held out as the report's target, unless a slice is marked as one."""
        reported = _NO_ROWS if any(map(is_target, self.slices)) else _NEW_REPORTED
        count = self._new_row_count + _NEW_VALIDATION.rows + reported.rows
        rows = self.row_sampler.sample(self.new_parts, self.new_encoder, count)
        return Split.of(rows, _NEW_VALIDATION, reported, "new_data")

    @property
    def _near_source(self) -> str:
        return f"{self.replay_data.self_replay_name}/near"

    def _old_rows(self, base: torch.nn.Module, base_digest: str, budget_check: BudgetCheck | None) -> Split:
        """Read or write the rows that stand for what the base knew. Without other slices, some are reported on."""
        reported = _OLD_REPORTED if self.reports_replay_rows else _NO_ROWS
        held_out = _OLD_VALIDATION.rows + reported.rows
        steps = self.schedule.ends[-1] if self.schedule else 0
        count = max(steps * OLD_ROWS, _FEWEST_OLD_ROWS) + held_out
        parts = list(self.replay_data.parts)
        if name := self.replay_data.self_replay_name:
            cache = sample_cache(self.folder.work, self.ranks.index == 0).within([base_digest, str(self.loading)])
            sampler = Sampler(lambda: base, self.old_encoder, SelfReplaySettings(), self.ranks, cache)
            items_to_avoid = budget_check.full_suite.index() if budget_check else None
            # Writing a row costs more than training on it, so by default each serves several times.
            wanted = min(max((self.distill_steps or 0) * OLD_ROWS // 2, _FEWEST_OLD_ROWS), _MOST_OLD_ROWS) + held_out
            general, near = self.plan.writers(self.old_encoder, self.seed)
            sources = [(name, general, wanted), (self._near_source, near, _NEAR_PER_GENERAL_ROW * wanted)]
            for source, writer, size in sources:
                if writer:
                    written = writer.write(size, sampler, items_to_avoid, self._shows_progress)
                    parts.append(Part(source, written, "the base model's own rows"))
            count += _NEAR_PER_GENERAL_ROW * wanted if near else 0
        rows = self.row_sampler.sample(parts, self.old_encoder, count)
        return Split.of(rows, _OLD_VALIDATION, reported, "replay_dataset")

    def _compare(self, candidate: Path) -> dict[str, Report]:
        """Score the tuned and the repaired model against the base, and return their reports."""
        models = self.models
        is_stored = isinstance(self.tuned_source, StoredModel) or not models.is_adapter
        compared: dict[str, Any] = {
            "tuned": self.tuned_source,
            "repaired": models.stored_candidate(candidate) if is_stored else models.load_candidate(candidate),
        }
        # A base that lacks the tune's added tokens is resized, so that both can read the same rows.
        base: Any = models.load_base() if models.is_resized else self.base_source
        needs_loading = not all(isinstance(model, torch.nn.Module) for model in (base, *compared.values()))
        targets = reporting.target_slices(self.new.reported, self.progress_so_far.scale.has_exact_answers, self.slices)
        ranking = compare_all(
            base,
            compared,
            self.slices + targets,
            processing_class=models.tuned_tokenizer if models.is_resized else self.processing_class,
            max_drop=self.max_drop,
            scope=self.plan.scope,
            train_data=[row.row for row in self.new.training_rows],
            load_in_4bit=self.load_in_4bit,
            dtype=self.loading["dtype"] if needs_loading else None,
            device=self.loading["device"] if needs_loading else None,
            batch_size=self.batch_size,
            trust_remote_code=self.trust_remote_code,
            progress=self.progress,
        )
        for name, error in ranking.errors.items():
            raise ValueError(f"The {name} model could not be scored: {error}")
        return ranking.reports

    def _notices(self) -> Iterator[str]:
        if self.new.reported:
            yield "The repair held out the target's rows, but the tune may have trained on them."
        yield from self.models.notices
        yield from filter(None, (truncation.notice() for truncation in self.row_sampler.truncations))
        yield from self.models.adapter_notices(was_filtered=bool(self._strength) or not self.schedule)
        if self.models.is_resized:
            yield "The base was resized to the tuned model's vocabulary, and scored with its tokenizer and template."
        if self.reports_replay_rows:
            yield "The slices are held-out replay rows, and say nothing of what those leave out. Give retention items."
