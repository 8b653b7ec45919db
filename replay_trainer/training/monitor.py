"""Retention during a run: the starting model's scores, measurements along the way, and the latest report."""

import copy
import math
import time
import warnings
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch

from replay_trainer.config import DEFAULT_MAX_NEW_TOKENS
from replay_trainer.config.replay import ReplaySettings
from replay_trainer.data.columns import Row
from replay_trainer.data.overlap import searchable_rows
from replay_trainer.data.rows import (
    Part,
    can_be_read_twice,
    each_row,
    map_rows,
)
from replay_trainer.distributed import Ranks, is_sharded
from replay_trainer.evaluate.budgets import Budgets
from replay_trainer.evaluate.generation_config import StoppingSettings, generation_faults, lost_stop_settings
from replay_trainer.evaluate.item_maker import ItemMaker
from replay_trainer.evaluate.item_results import item_results
from replay_trainer.evaluate.pairing import budget_limits, check_base_scores, from_start, paired_report, suite_budgets
from replay_trainer.evaluate.provenance import provenance
from replay_trainer.evaluate.slices import Slice, is_built_in, load_slices
from replay_trainer.evaluate.suite import EncodedSlice, Scores, Suite
from replay_trainer.evaluate.training_format import training_format
from replay_trainer.files import PRIVATE_FOLDER, read_stored, stored_json, write_atomically
from replay_trainer.inference.requests import Answer, Forward
from replay_trainer.models.checksums import weights_checksum
from replay_trainer.models.loading import cached_commit, describe
from replay_trainer.models.settings import ModelSettings
from replay_trainer.report.findings import IDENTICAL_WEIGHTS_NOTICE, ItemResult, Measurement, Provenance
from replay_trainer.report.report import Report
from replay_trainer.scoped import private_rng
from replay_trainer.training.backend import TrainerBackend
from replay_trainer.training.best_model import figures
from replay_trainer.training.state import (
    RetentionState,
    StoredBaseScores,
    StoredScores,
    restore_scores,
    serialize_scores,
)

TARGET_ROWS = 512
_OUTPUTS_FILE = Path(PRIVATE_FOLDER, "base_outputs.json")
_OUTPUTS_VERSION = 1


def item_maker(backend: TrainerBackend) -> ItemMaker:
    """Return an `ItemMaker` that encodes held-out rows with the trainer's tokenizer and collator."""
    collator = backend.collator() if backend.couples_rows else None
    return ItemMaker(
        backend.encoder(), backend.feature_maker(), DEFAULT_MAX_NEW_TOKENS, backend.collator_reads_row(), collator
    )


def suite_for_trainer(
    slices: list[Slice], maker: ItemMaker, backend: TrainerBackend, scope: str | None = None
) -> Suite:
    """Return a suite of the slices. Rows without an explicit metric are formatted as the training rows are."""
    as_new = backend.row_formatter()
    formatted = [
        slice_ if slice_.metric or is_built_in(slice_.data) else replace(slice_, data=map_rows(slice_.data, as_new))
        for slice_ in slices
    ]
    return Suite(formatted, maker, scope)


def answers(
    backend: TrainerBackend, model: torch.nn.Module, suite: Suite, size: int, title: str, ranks: Ranks
) -> list[Answer]:
    """Run the suite's requests through the model in batches of `size`, with a progress bar named `title`."""
    if model is backend.model and callable(optimizer_eval := getattr(backend.trainer.optimizer, "eval", None)):
        optimizer_eval()  # Schedule-free optimizers keep two sets of weights.
    with backend.engine.autocast():
        runner = backend.runner(model, suite.encoder, size, ranks)
        results = runner.answer(suite.requests, None if backend.args.disable_tqdm else title, suite.drafts)
    backend.engine.drop_prefetched()
    return results


class RetentionMonitor:
    """Scores the retention slices before and during training, and builds the report.

    All ranks call each method together, except `report`.
    """

    def __init__(self, backend: TrainerBackend, slices: list[Slice], config: ReplaySettings) -> None:
        self.backend = backend
        self.config = config
        self.ranks = backend.ranks
        self.notices: list[str] = []
        self.maker = maker = item_maker(backend)
        self.suite = suite_for_trainer(load_slices(slices), maker, backend, config.scope)
        self._checked_rows = object()
        self._unprepared: dict[str, list[Row]] = {}
        if not any(encoded.is_target for encoded in self.suite.slices.values()):
            self._add_targets(maker)
        self.budgets = suite_budgets(config.max_drop, self.suite)
        self.notices += self.suite.notices()
        self.base_stopping_settings: StoppingSettings | None = None
        self.seconds = 0.0  # Spent on scoring.
        self.ranks_agree = True  # False after an error that the other ranks may know nothing of.
        self.forget()

    def check_overlap(self, replayed: list[Part]) -> None:
        """Warn if retention items are also in the training or replay rows.

        The check runs again only if a script has replaced the trainer's `train_dataset`.
        """
        if self._checked_rows is self.backend.trainer.train_dataset:
            return
        self.replayed = [part.name for part in replayed]
        self._checked_rows = self.backend.trainer.train_dataset
        new = self.backend.original_train_rows
        as_new = self.backend.row_formatter()
        tables = new.values() if isinstance(new, Mapping) else [new]
        trained = [Part("train_dataset", rows, "train_dataset") for rows in tables if rows is not None]
        samples = (each_row(searchable_rows(part, as_new)[0].rows) for part in trained)
        self.suite.training_format = training_format(self.suite, samples)
        parts = [searchable_rows(part, as_new) for part in trained] + [searchable_rows(part) for part in replayed]
        self.overlap = self.suite.overlap(parts, self._unprepared)
        shared = [name for name, counts in self.overlap["slices"].items() if any(counts.values())]
        notices = [notice for notice in self.notices if notice not in self.suite.left_out_notices()]
        if shared:
            notices.append(f"Items of {shared} also stand in the training or replay data.")
        if self.ranks.index == 0:
            for notice in notices:
                warnings.warn(notice, stacklevel=2)

    def _add_targets(self, maker: ItemMaker) -> None:
        """Add `eval_dataset` as the target slice, which shows what training gained."""
        eval_dataset = self.backend.trainer.eval_dataset
        named = (
            {f"eval_{key}": rows for key, rows in eval_dataset.items()}
            if isinstance(eval_dataset, Mapping)
            else {"eval": eval_dataset}
        )
        for name, held_out in named.items():
            rows = None if held_out is None else self.backend.target_rows(held_out)
            if rows is None or name in self.suite.slices or not can_be_read_twice(rows):
                continue
            try:
                with private_rng(0):
                    (target,) = load_slices({name: Slice(rows, target=True, limit=TARGET_ROWS)}, "eval_dataset")
                    encoded = EncodedSlice(target, maker)
                request = encoded.items[0].requests[0]
                label_names = self.backend.trainer.label_names
                labels = {"labels", *label_names}
                if isinstance(request, Forward) and label_names and not labels & request.features.keys():
                    raise ValueError(f"eval_dataset has none of the labels {sorted(labels)}.")
                self.suite.slices[name] = encoded
                if (raw := self.backend.original_eval_rows(rows)) is not rows:
                    self._unprepared[name] = list(map(self.backend.row_formatter(), islice(each_row(raw), TARGET_ROWS)))
            except ValueError as error:
                warnings.warn(f"The report will show no target score: {error}", stacklevel=2)

    def forget(self) -> None:
        """Clear all scores and the history."""
        self.base: dict[str, Scores] | None = None
        self.start: dict[str, Scores] | None = None  # The starting model's, where that is not the base.
        self.tuned: dict[str, Scores] | None = None
        self._base_checksum: list[int] | None = None
        self._is_unchanged = False
        self._items: list[ItemResult] | None = None
        self.settings: dict[str, ModelSettings] = {}
        self.history: list[Measurement] = []
        self.figures: dict[str, float] = {}
        self.step = 0
        self._last_measured: tuple[int, list[int]] | None = None

    def score(
        self, suite: Suite, title: str, ranks: Ranks | None = None, model: torch.nn.Module | None = None
    ) -> dict[str, Scores]:
        """Return the scores of `model`, by default the training model, on each slice of `suite`."""
        ranks = ranks or self.ranks
        self.ranks_agree = ranks.count == 1
        model = self.backend.model if model is None else model
        started = time.perf_counter()
        results = answers(self.backend, model, suite, self.config.retention_batch_size, title, ranks)
        self.seconds += time.perf_counter() - started
        self.ranks_agree = True
        with ranks.together():
            return suite.judge(results)

    def _score_side(self, side: str, ranks: Ranks, model: torch.nn.Module) -> dict[str, Scores]:
        """Score the model as the `"base"` or `"tuned"` side of the report, and record its settings."""
        size = self.config.retention_batch_size
        with self.backend.engine.autocast():
            self.settings[side] = describe(model, self.suite.encoder, size, DEFAULT_MAX_NEW_TOKENS)
        suite = self.suite.following(self.base) if side == "tuned" and self.base else self.suite
        return self.score(suite, f"Retention ({side} model)", ranks, model)

    def base_model(self) -> AbstractContextManager[torch.nn.Module]:
        """Return a context manager that gives the base model, ready to score."""
        base = self.backend.base_model
        return nullcontext(base) if base is self.backend.model else self.backend.engine.ready_to_score(base)

    def score_base(self, ranks: Ranks | None = None, model: torch.nn.Module | None = None) -> None:
        """Score the base model, or `model` in its place, and save its outputs in the private folder."""
        with self.base_model() if model is None else nullcontext(model) as base_model:
            self.base = self._score_side("base", ranks or self.ranks, base_model)
            self.settings["base"]["revision"] = cached_commit(base_model)
            self._base_checksum = weights_checksum(base_model) if base_model is self.backend.model else None
        check_base_scores(self.base)
        self.history = [{"step": 0, "drops": dict.fromkeys(self.base, 0.0)}]
        if self.backend.args.should_save:
            outputs = {
                "slices": self.suite.fingerprints(),
                "outputs": {name: scores.outputs for name, scores in self.base.items()},
            }
            write_atomically(
                self.backend.output_dir / _OUTPUTS_FILE, stored_json("base_outputs", _OUTPUTS_VERSION, outputs)
            )

    def measure(self, step: int) -> None:
        """Score the current weights and log the figures, unless they were already scored at this step."""
        weights = step, weights_checksum(self.backend.model)
        changed = weights != self._last_measured
        # Unsharded weights are the same everywhere, and asking the others would hang a script that saves on one rank.
        ranks = self.ranks if is_sharded(self.backend.model) else Ranks()
        if self.base is None or not any(ranks.gather(changed)):
            return
        self._is_unchanged = step > 0 and all(ranks.gather(weights[1] == self._base_checksum))
        self.tuned = self._items = self._last_measured = None  # If this fails, the last figures are of other weights.
        self.tuned = self._score_side("tuned", self.ranks, self.backend.model)
        self.step = step
        self._last_measured = weights
        self.settings["tuned"]["model"] = self.backend.output_dir.resolve().name
        report = paired_report(self.suite, self.base, self.tuned, Budgets(), None)
        if not self.history or step > self.history[-1]["step"]:
            drops = {
                name: result.drop if math.isfinite(result.drop) else None for name, result in report.slices.items()
            }
            self.history.append({"step": step, "drops": drops})
        self.figures = figures(report)
        self.backend.log(self.figures)

    def start_again(self) -> None:
        """Restart the history at step 0, for a run that does not start at the base, such as a second `train()`."""
        self.history = []
        self._last_measured = None
        self.measure(0)
        self.start = self.tuned

    def limits(self) -> dict[str, float]:
        """Return each budget that the model could exceed, in its slice's unit, by its name in `max_drop`."""
        assert self.base is not None
        return budget_limits(self.suite, self.base, self.budgets)

    def is_due(self, step: int, max_steps: int) -> bool:
        """Return whether the slices should be scored at this step."""
        every = self.config.retention_steps
        if every is None:
            every = 0.25 if self.backend.args.eval_strategy == "no" else 0
        return step >= max_steps or is_multiple(step, every, max_steps)

    def report(self) -> Report:
        if self.base is None or self.tuned is None:
            return Report(slices={})
        report = paired_report(self.suite, self.base, self.tuned, self.budgets, self.replayed)
        settings = {side: values.copy() for side, values in self.settings.items()}
        return replace(
            report,
            provenance=self._provenance() if "base" in settings else None,
            settings=settings,
            overlap=self.overlap,
            history=list(self.history),
            notices=self.notices + ([IDENTICAL_WEIGHTS_NOTICE] if self._is_unchanged else []),
            faults=self._generation_faults(),
            items=self._item_results(self.base, self.tuned),
            from_start=from_start(self.suite, self.base, self.start, self.tuned, self.budgets) if self.start else {},
        )

    def _item_results(self, base: dict[str, Scores], tuned: dict[str, Scores]) -> list[ItemResult]:
        """Return the results on each item. They are built once for each measurement, since there may be many."""
        if self._items is None:
            self._items = item_results(self.suite, base, tuned)
        return self._items

    def _generation_faults(self) -> list[str]:
        if self.base_stopping_settings is None or self.base is None:
            return []
        ends = StoppingSettings.of(self.backend.model, self.suite.encoder)
        faults = generation_faults(self.base_stopping_settings, ends, self.suite.following(self.base))
        if lost := lost_stop_settings(self.base_stopping_settings, ends):
            faults.append(f"The token that ends a turn is no longer among its {' or '.join(lost)}. Add it.")
        return faults

    def _provenance(self) -> Provenance:
        args = self.backend.args
        limit = self.suite.encoder.max_length
        flags = {"max-length": limit != self.suite.encoder.context and limit}
        record = provenance(self.suite, self.settings, self.config.max_drop, flags)
        return record | {"seed": args.seed, "learning_rate": args.learning_rate}

    def stored(self, scores: Mapping[str, Scores] | None) -> dict[str, StoredScores]:
        return serialize_scores(scores or {}, self.backend.output_dir if self.backend.args.should_save else None)

    def state_dict(self) -> RetentionState:
        return {
            "slices": self.suite.fingerprints(),
            "base": self.stored(self.base),
            "start": self.stored(self.start),
            "settings": self.settings.get("base"),
            "history": self.history,
        }

    def base_scores_for(
        self, suite: Suite, stored: StoredBaseScores, run_folder: Path, has_base_model: bool
    ) -> dict[str, Scores]:
        """Return a checkpoint's base scores for the slices of `suite`, as far as they can be had.

        The standard suite's items may have changed with a release. Given the base model, those are scored again.
        """
        fingerprints = suite.fingerprints()
        same = [name for name in fingerprints if fingerprints[name] == stored["slices"].get(name)]
        scores = restore_scores({name: stored["base"][name] for name in same}, suite, run_folder)
        changed = copy.copy(suite)
        changed.slices = {name: items for name, items in suite.slices.items() if name not in same and items.suite}
        if changed.slices and has_base_model:
            with self.base_model() as model:
                scores |= self.score(changed, "Retention (base model)", Ranks(), model)
        return {name: scores[name] for name in fingerprints if name in scores}

    def leave_out_suite(self, names: Collection[str]) -> None:
        """Go on without those of these slices that are the standard suite's, since they have no base scores."""
        left_out = [name for name in names if self.suite.slices[name].suite]
        for name in left_out:
            del self.suite.slices[name]
        if left_out:
            self.budgets = suite_budgets(self.config.max_drop, self.suite)
            self.notices.append(
                "The checkpoint has no base scores for this standard suite, so it was left out. To run it, use "
                "`replay-trainer compare`."
            )
            warnings.warn(self.notices[-1], stacklevel=2)

    def load_state_dict(self, state: RetentionState, run_folder: Path, has_base_model: bool) -> None:
        fingerprints = self.suite.fingerprints()
        start = state.get("start")
        base = self.base_scores_for(self.suite, state, run_folder, has_base_model and not start)
        if self.config.max_drop is None:
            self.leave_out_suite(fingerprints.keys() - base.keys())
            fingerprints = self.suite.fingerprints()
        if missing := sorted(fingerprints.keys() - base.keys()):
            raise ValueError(
                f"The retention slices {missing} are not the checkpoint's, so they have no base scores. Restore them."
            )
        self.forget()
        self.base = base
        if start:
            self.start = restore_scores({name: start[name] for name in fingerprints}, self.suite, run_folder)
        self.settings = {"base": state["settings"]} if state["settings"] else {}
        if all(state["slices"].get(name) == fingerprints[name] for name in fingerprints):
            self.history = state["history"]
        else:  # The earlier measurements were of other items.
            self.history = [{"step": 0, "drops": dict.fromkeys(fingerprints, 0.0)}]
        if (run_folder / _OUTPUTS_FILE).exists():
            stored = read_stored(run_folder / _OUTPUTS_FILE, "base_outputs", _OUTPUTS_VERSION)
            for name, scores in self.base.items():
                if stored["slices"].get(name) == fingerprints[name] and not scores.references:
                    scores.outputs = stored["outputs"][name]


def is_multiple(step: int, every: float, max_steps: int) -> bool:
    """Return whether `step` is a multiple of `every`, which is in steps or, below 1, a fraction of the run."""
    return every > 0 and step % math.ceil(every * max_steps if every < 1 else every) == 0
