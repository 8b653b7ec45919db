"""One repair, from the user's arguments to a model and its card."""

import math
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
from replay_trainer.evaluate.slices import Slice, is_target, load_slices
from replay_trainer.evaluate.standard_suite import DEFAULT_SUITE, SUITE_MAX_LENGTH
from replay_trainer.files import PathLike
from replay_trainer.inference.features import ColumnFeatures
from replay_trainer.methods.filtering import FILTER_ROWS
from replay_trainer.models.checksums import parameters_digest
from replay_trainer.models.loading import StoredModel, check_adapter_base, find_model, loading_options
from replay_trainer.repairing import reporting
from replay_trainer.repairing.budget import BudgetCheck
from replay_trainer.repairing.models import RepairModels
from replay_trainer.repairing.rows import RowSampler, Split, SplitSize, TokenizedRow
from replay_trainer.repairing.saving import OutputFolder
from replay_trainer.repairing.search import FURTHER_STRENGTHS, STRENGTHS, Search, SearchSettings
from replay_trainer.repairing.training import NEW_ROWS, OLD_ROWS, TrainingSettings
from replay_trainer.replay.self_replay.given_prompts import first_exchanges
from replay_trainer.replay.self_replay.sampling import Sampler, sample_cache
from replay_trainer.replay.self_replay.writer import SelfReplayWriter, generated_row_length
from replay_trainer.replay.sources import ReplayData
from replay_trainer.report.findings import Overlaps
from replay_trainer.report.report import Report

_NEW_VALIDATION = SplitSize(rows=96, tokens=5000)
_OLD_VALIDATION = SplitSize(rows=24, tokens=2500)
_NEW_REPORTED = SplitSize(rows=256)
_OLD_REPORTED = SplitSize(rows=64)
_NO_ROWS = SplitSize(rows=0)
_DEFAULT_MAX_LENGTH = 2048
_DEFAULT_STEPS = 48
_MOST_SELF_REPLAY_ROWS = 4096
# The default learning rate is this times the tune's typical change to a weight, so it follows the tune's own rate.
_RELATIVE_RATE = 0.12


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
        self.steps = _DEFAULT_STEPS if self.distill_steps is None else self.distill_steps
        base = find_model("base", self.base, None, self.trust_remote_code, None, self.adapter_base)
        tuned = find_model("tuned", self.tuned, None, self.trust_remote_code, base, self.adapter_base)
        check_adapter_base(self.adapter_base, [base, tuned])
        self.base_source = base
        self.tuned_source = tuned
        self.folder = OutputFolder(self.output_dir, {"base": base, "tuned": tuned})
        self.new_parts = load_unsplit_parts(self.new_data, "new_data")
        self.replay_data = ReplayData("self" if self.replay_dataset is None else self.replay_dataset, "replay_dataset")
        self.slices = [] if self.retention_dataset is None else load_slices(self.retention_dataset)
        self.loading = loading_options([base, tuned], self.dtype, self.device, merge=False)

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
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise ValueError("A repair runs in one process. For several GPUs, start it plainly with device='auto'.")

    def run(self) -> Report:
        """Choose a candidate, score it, save it with its card, and return its report."""
        started = time.perf_counter()
        offload_folder = self.folder.work / "offloaded"
        try:
            self.models = RepairModels(
                self.base_source, self.tuned_source, self.processing_class, self.loading, offload_folder
            )
            search = self._prepare_search()
            free_memory()
            chosen = search.run()
            candidate = search.folder_of(chosen)
            self.models.save_tokenizer(candidate)
            seconds = round(time.perf_counter() - started)
            reports = self._compare(search, candidate)
            report = reporting.repair_report(reports, search, chosen, self.folder.path, seconds)
            report = replace(report, overlap=self.overlap, notices=[*self._notices(), *report.notices])
            self.folder.deliver(candidate, report)
        finally:
            self.folder.clean_up()
        return report

    def _prepare_search(self) -> Search:
        """Gather the rows and slices, and score the base model, which is loaded only until this returns."""
        models = self.models
        settings = self._search_settings()
        model_max_length = Encoder.for_model(models.tuned, None).max_length or _DEFAULT_MAX_LENGTH
        max_length = self.max_length or min(model_max_length, _DEFAULT_MAX_LENGTH)
        self.old_encoder = Encoder.for_model(models.tuned, models.base_tokenizer, max_length)
        new_encoder = Encoder.for_model(models.tuned, models.tuned_tokenizer, max_length)
        self.row_sampler = RowSampler(ColumnFeatures(models.tuned), self.seed)
        new = self._new_rows(new_encoder)

        fits_suite = (new_encoder.context or SUITE_MAX_LENGTH) >= SUITE_MAX_LENGTH
        if self.retention_dataset is None and new_encoder.has_chat_template and fits_suite:
            # A loss alone can miss that the model answers unrelated questions in the training format.
            self.slices = load_slices(DEFAULT_SUITE)
        self.reports_replay_rows = not self.slices
        budget_check = self._budget_check(self.slices) if self.slices else None

        digests = [parameters_digest(models.base), parameters_digest(models.tuned)]
        base = models.load_base()
        old = self._old_rows(base, digests[0], new.training_rows, budget_check)
        budget_check = budget_check or self._budget_check(reporting.replay_slices(old.reported))
        self.slices = budget_check.reported
        self.overlap = self._overlap(budget_check, old)

        settings_key = asdict(settings) | {"shows_progress": None}
        key = [digests, new.train, new.validation, old.train, old.validation, settings_key, str(self.loading)]
        work = self.folder.candidates_folder(key)
        if any(row.source == f"{self.replay_data.self_replay_name}/near" for row in old.training_rows):
            settings = replace(settings, training=replace(settings.training, old_rows=2 * OLD_ROWS))
        search = Search(models, (new, old), settings, work, budget_check.passes if budget_check.budgets else None)
        search.score_base(base)
        if budget_check.budgets:
            budget_check.score_base(base)
        return search

    def _budget_check(self, slices: list[Slice]) -> BudgetCheck:
        encoder = Encoder.for_model(self.models.tuned, self.models.tuned_tokenizer)
        maker = ItemMaker(encoder, ColumnFeatures(self.models.tuned), DEFAULT_MAX_NEW_TOKENS)
        return BudgetCheck(slices, maker, self.max_drop, self.batch_size)

    def _overlap(self, budget_check: BudgetCheck, old: Split) -> Overlaps:
        """Find reported items among the training rows. All new rows count, since the tune has seen them all."""
        old_rows = Part("old", [*old.train, *old.validation], "replay_dataset")
        return budget_check.full_suite.overlap([*map(searchable_rows, self.new_parts), (old_rows, None)])

    def _search_settings(self) -> SearchSettings:
        strengths: tuple[float, ...] = STRENGTHS
        if self.max_drop is not None or not self.steps:
            strengths += FURTHER_STRENGTHS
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
            has_real_rows=bool(self.replay_data.parts),
            shows_progress=self.progress,
        )

    def _new_rows(self, encoder: Encoder) -> Split:
        """Sample `new_data`. Some rows are held out as the report's target, unless a slice is marked as one."""
        reported = _NO_ROWS if any(map(is_target, self.slices)) else _NEW_REPORTED
        count = max(self.steps * NEW_ROWS, FILTER_ROWS) + _NEW_VALIDATION.rows + reported.rows
        rows = self.row_sampler.sample(self.new_parts, encoder, count)
        return Split.of(rows, _NEW_VALIDATION, reported, "new_data")

    def _old_rows(
        self, base: torch.nn.Module, base_digest: str, new_rows: list[TokenizedRow], budget_check: BudgetCheck | None
    ) -> Split:
        """Read or write the rows that stand for what the base knew. Without other slices, some are reported on."""
        reported = _OLD_REPORTED if self.reports_replay_rows else _NO_ROWS
        count = max(self.steps * OLD_ROWS, FILTER_ROWS) + _OLD_VALIDATION.rows + reported.rows
        parts = list(self.replay_data.parts)
        if name := self.replay_data.self_replay_name:
            if self.old_encoder.kind == "seq2seq":
                raise ValueError("A sequence-to-sequence model cannot write its own inputs. Pass a replay_dataset.")
            cache = sample_cache(self.folder.work, True).within([base_digest, str(self.loading)])
            sampler = Sampler(lambda: base, self.old_encoder, SelfReplaySettings(), Ranks(), cache)
            rows_to_write = math.ceil(count / (len(parts) + 1))
            if parts:  # Twice an even share, since the given sources may run short.
                rows_to_write *= 2
            rows_to_write = min(rows_to_write, _MOST_SELF_REPLAY_ROWS)
            writers = self._self_replay_writers(name, new_rows)
            count *= len(writers)
            for source, writer in writers.items():
                items_to_avoid = budget_check.full_suite.index() if budget_check else None
                written = writer.write(rows_to_write, sampler, items_to_avoid, self.progress)
                parts.append(Part(source, written, "the base model's own rows"))
        rows = self.row_sampler.sample(parts, self.old_encoder, count)
        return Split.of(rows, _OLD_VALIDATION, reported, "replay_dataset")

    def _self_replay_writers(self, name: str, new_rows: list[TokenizedRow]) -> dict[str, SelfReplayWriter]:
        """Return the writers of the base model's own rows, by the name of their source.

        The training format spreads first to prompts that resemble the training prompts, and to answers that begin
        as the training answers do. So a chat model writes rows of both kinds.
        """
        answer_length = median(sum(label >= 0 for label in row.tokens["labels"]) for row in new_rows)
        config = SelfReplaySettings(self_replay_length=generated_row_length(answer_length))
        writer = SelfReplayWriter(self.old_encoder, config, None, self.seed)
        exchanges = first_exchanges(row.row for row in new_rows) if self.old_encoder.has_chat_template else None
        if not exchanges:
            return {name: writer}
        return {name: writer.with_task_prefixes(exchanges), f"{name}/near": writer.near(exchanges)}

    def _compare(self, search: Search, candidate: Path) -> dict[str, Report]:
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
        targets = reporting.target_slices(search.new.reported, search.scale.has_exact_answers, self.slices)
        ranking = compare_all(
            base,
            compared,
            self.slices + targets,
            processing_class=models.tuned_tokenizer if models.is_resized else self.processing_class,
            max_drop=self.max_drop,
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
        yield from self.models.notices
        yield from filter(None, (truncation.notice() for truncation in self.row_sampler.truncations))
        yield from self.models.adapter_notices()
        if self.models.is_resized:
            yield "The base was resized to the tuned model's vocabulary, and scored with its tokenizer and template."
        if self.reports_replay_rows:
            yield "The slices are held-out replay rows, and say nothing of what those leave out. Give retention items."
