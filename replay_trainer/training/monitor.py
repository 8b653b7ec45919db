"""Retention during a run: the starting model's scores, measurements along the way, and the latest report."""

import copy
import math
import warnings
from collections.abc import Mapping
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
from replay_trainer.evaluate.pairing import budget_limits, check_base_scores, from_start, paired_report, suite_budgets
from replay_trainer.evaluate.provenance import provenance
from replay_trainer.evaluate.slices import Slice, load_slices
from replay_trainer.evaluate.suite import EncodedSlice, Scores, Suite
from replay_trainer.files import PRIVATE_FOLDER, read_stored, stored_json, write_atomically
from replay_trainer.inference.requests import Answer, Forward
from replay_trainer.models.checksums import weights_checksum
from replay_trainer.models.loading import cached_commit, describe
from replay_trainer.models.settings import ModelSettings
from replay_trainer.report.findings import IDENTICAL_WEIGHTS_NOTICE, Measurement, Provenance
from replay_trainer.report.report import Report
from replay_trainer.scoped import private_rng
from replay_trainer.training.backend import TrainerBackend
from replay_trainer.training.best_model import figures
from replay_trainer.training.state import RetentionState, StoredBaseScores, StoredScores, for_checkpoint, restored

TARGET_ROWS = 512
_OUTPUTS_FILE, _OUTPUTS_VERSION = Path(PRIVATE_FOLDER, "base_outputs.json"), 1


def item_maker(backend: TrainerBackend) -> ItemMaker:
    collator = backend.collator() if backend.couples_rows else None
    return ItemMaker(
        backend.encoder(), backend.feature_maker(), DEFAULT_MAX_NEW_TOKENS, backend.collated_rows(), collator
    )


def trainers_suite(slices: list[Slice], maker: ItemMaker, backend: TrainerBackend) -> Suite:
    as_new = backend.as_new_rows()
    return Suite([s if s.metric else replace(s, data=map_rows(s.data, as_new)) for s in slices], maker)


def answers(
    backend: TrainerBackend, model: torch.nn.Module, suite: Suite, size: int, title: str, ranks: Ranks
) -> list[Answer]:
    if model is backend.model and callable(to_evaluate := getattr(backend.trainer.optimizer, "eval", None)):
        to_evaluate()  # Schedule-free optimizers keep two sets of weights.
    with backend.engine.autocast():
        runner = backend.runner(model, suite.encoder, size, ranks)
        found = runner.answer(suite.requests, None if backend.args.disable_tqdm else title)
    backend.engine.drop_prefetched()
    return found


class RetentionMonitor:
    """All ranks call each method together, except `report`."""

    def __init__(self, backend: TrainerBackend, slices: list[Slice], config: ReplaySettings) -> None:
        self.backend, self.config, self.ranks = backend, config, backend.ranks
        self.notices: list[str] = []
        self.maker = maker = item_maker(backend)
        self.suite = trainers_suite(load_slices(slices), maker, backend)
        self._checked_rows = object()
        self._unprepared: dict[str, list[Row]] = {}
        if not any(ready.is_target for ready in self.suite.slices.values()):
            self._add_targets(maker)
        self.budgets = suite_budgets(config.max_drop, self.suite)
        self.notices += self.suite.notices()
        self.base_ends: StoppingSettings | None = None  # The generation config that the model's is compared with.
        self.ranks_agree = True  # False after an error that the other ranks may know nothing of.
        self.forget()

    def check_overlap(self, replayed: list[Part]) -> None:
        """Unless that has been done for the trainer's `train_dataset`, which a script may replace."""
        if self._checked_rows is self.backend.trainer.train_dataset:
            return
        self.replayed, self._checked_rows = [part.name for part in replayed], self.backend.trainer.train_dataset
        new, as_new = self.backend.given_new_rows, self.backend.as_new_rows()
        tables = new.values() if isinstance(new, Mapping) else [] if new is None else [new]
        trained = [searchable_rows(Part("train_dataset", rows, "train_dataset"), as_new) for rows in tables]
        parts = trained + [searchable_rows(part) for part in replayed]
        self.overlap = self.suite.overlap(parts, self._unprepared)
        shared = [name for name, counts in self.overlap["slices"].items() if any(counts.values())]
        flattered = [f"Items of {shared} also stand in the training or replay data."] if shared else []
        for notice in self.notices + flattered if self.ranks.index == 0 else ():
            warnings.warn(notice, stacklevel=2)

    def _add_targets(self, maker: ItemMaker) -> None:
        """With no slice marked as the target, `eval_dataset` shows what was gained."""
        given = self.backend.trainer.eval_dataset
        named = {f"eval_{key}": rows for key, rows in given.items()} if isinstance(given, Mapping) else {"eval": given}
        for name, held_out in named.items():
            rows = None if held_out is None else self.backend.target_rows(held_out)
            if rows is None or name in self.suite.slices or not can_be_read_twice(rows):
                continue
            try:
                with private_rng(0):
                    (found,) = load_slices({name: Slice(rows, target=True, limit=TARGET_ROWS)}, "eval_dataset")
                    ready = EncodedSlice(found, maker)
                request, labels = ready.items[0].requests[0], {"labels", *self.backend.trainer.label_names}
                if (
                    isinstance(request, Forward)
                    and self.backend.trainer.label_names
                    and not labels & request.features.keys()
                ):
                    raise ValueError(f"eval_dataset has none of the labels {sorted(labels)}.")
                self.suite.slices[name] = ready
                if (raw := self.backend.unprepared(rows)) is not rows:
                    self._unprepared[name] = list(map(self.backend.as_new_rows(), islice(each_row(raw), TARGET_ROWS)))
            except ValueError as error:
                warnings.warn(f"The report will show no target score: {error}", stacklevel=2)

    def forget(self) -> None:
        self.base: dict[str, Scores] | None = None
        self.start: dict[str, Scores] | None = None  # The starting model's, where that is not the base.
        self.tuned: dict[str, Scores] | None = None
        self._base_checksum: list[int] | None = None
        self._is_unchanged = False
        self.settings: dict[str, ModelSettings] = {}
        self.history: list[Measurement] = []
        self.figures: dict[str, float] = {}
        self.step = 0
        self._measured: tuple[int, list[int]] | None = None

    def score(
        self, suite: Suite, title: str, ranks: Ranks | None = None, model: torch.nn.Module | None = None
    ) -> dict[str, Scores]:
        ranks = ranks or self.ranks
        self.ranks_agree = ranks.count == 1
        found = answers(
            self.backend,
            self.backend.model if model is None else model,
            suite,
            self.config.retention_batch_size,
            title,
            ranks,
        )
        self.ranks_agree = True
        with ranks.together():
            return suite.judge(found)

    def _score(self, side: str, ranks: Ranks, model: torch.nn.Module) -> dict[str, Scores]:
        size = self.config.retention_batch_size
        with self.backend.engine.autocast():
            self.settings[side] = describe(model, self.suite.encoder, size, DEFAULT_MAX_NEW_TOKENS)
        suite = self.suite.following(self.base) if side == "tuned" and self.base else self.suite
        return self.score(suite, f"Retention ({side} model)", ranks, model)

    def base_model(self) -> AbstractContextManager[torch.nn.Module]:
        """Ready to score."""
        base = self.backend.base_model
        return nullcontext(base) if base is self.backend.model else self.backend.engine.ready_to_score(base)

    def score_base(self, ranks: Ranks | None = None, model: torch.nn.Module | None = None) -> None:
        with self.base_model() if model is None else nullcontext(model) as ready:
            self.base = self._score("base", ranks or self.ranks, ready)
            self.settings["base"]["revision"] = cached_commit(ready)
            self._base_checksum = weights_checksum(ready) if ready is self.backend.model else None
        check_base_scores(self.base)
        self.history = [{"step": 0, "drops": dict.fromkeys(self.base, 0.0)}]
        if self.backend.args.should_save:
            outputs = {"slices": self.suite.fingerprints(), "outputs": {n: s.outputs for n, s in self.base.items()}}
            write_atomically(
                self.backend.output_dir / _OUTPUTS_FILE, stored_json("base_outputs", _OUTPUTS_VERSION, outputs)
            )

    def measure(self, step: int) -> None:
        """Score the weights as they are now, unless that has been done."""
        weights = step, weights_checksum(self.backend.model)
        moved = weights != self._measured
        # Unsharded weights are the same everywhere, and asking the others would hang a script that saves on one rank.
        ranks = self.ranks if is_sharded(self.backend.model) else Ranks()
        if self.base is None or not any(ranks.gather(moved)):
            return
        self._is_unchanged = step > 0 and all(ranks.gather(weights[1] == self._base_checksum))
        self.tuned = self._measured = None  # If this fails, the last figures are of other weights.
        self.tuned, self.step, self._measured = self._score("tuned", self.ranks, self.backend.model), step, weights
        self.settings["tuned"]["model"] = self.backend.output_dir.resolve().name
        report = paired_report(self.suite, self.base, self.tuned, Budgets(), None)
        if not self.history or step > self.history[-1]["step"]:
            drops = {name: found.drop if math.isfinite(found.drop) else None for name, found in report.slices.items()}
            self.history.append({"step": step, "drops": drops})
        self.figures = figures(report)
        self.backend.log(self.figures)

    def start_again(self) -> None:
        """For a run that does not start at the base, such as a further `train()`. The steps count from 0."""
        self.history, self._measured = [], None
        self.measure(0)
        self.start = self.tuned

    def limits(self) -> dict[str, float]:
        assert self.base is not None
        return budget_limits(self.suite, self.base, self.budgets)

    def is_due(self, step: int, max_steps: int) -> bool:
        every = self.config.retention_steps
        if every is None:
            every = 0.25 if self.backend.args.eval_strategy == "no" else 0
        return step >= max_steps or is_multiple(step, every, max_steps)

    def report(self) -> Report:
        if self.base is None or self.tuned is None:
            return Report(slices={})
        report = paired_report(self.suite, self.base, self.tuned, self.budgets, self.replayed)
        settings = {side: found.copy() for side, found in self.settings.items()}
        return replace(
            report,
            provenance=self._provenance() if "base" in settings else None,
            settings=settings,
            overlap=self.overlap,
            history=list(self.history),
            notices=self.notices + [IDENTICAL_WEIGHTS_NOTICE] * self._is_unchanged,
            faults=self._generation_faults(),
            from_start=from_start(self.suite, self.base, self.start, self.tuned, self.budgets) if self.start else {},
        )

    def _generation_faults(self) -> list[str]:
        if self.base_ends is None or self.base is None:
            return []
        ends = StoppingSettings.of(self.backend.model, self.suite.encoder)
        faults = generation_faults(self.base_ends, ends, self.suite.following(self.base))
        if lost := lost_stop_settings(self.base_ends, ends):
            faults.append(f"The token that ends a turn is no longer among its {' or '.join(lost)}. Add it.")
        return faults

    def _provenance(self) -> Provenance:
        args, limit = self.backend.args, self.suite.encoder.max_length
        flags = {"max-length": limit != self.suite.encoder.context and limit}
        found = provenance(self.suite, self.settings, self.config.max_drop, flags)
        return found | {"seed": args.seed, "learning_rate": args.learning_rate}

    def stored(self, scores: Mapping[str, Scores] | None) -> dict[str, StoredScores]:
        return for_checkpoint(scores or {}, self.backend.output_dir if self.backend.args.should_save else None)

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
        now = suite.fingerprints()
        same = [name for name in now if now[name] == stored["slices"].get(name)]
        scores = restored({name: stored["base"][name] for name in same}, suite, run_folder)
        changed = copy.copy(suite)
        changed.slices = {name: items for name, items in suite.slices.items() if name not in same and items.suite}
        if changed.slices and has_base_model:
            with self.base_model() as model:
                scores |= self.score(changed, "Retention (base model)", Ranks(), model)
        return {name: scores[name] for name in now if name in scores}

    def load_state_dict(self, state: RetentionState, run_folder: Path, has_base_model: bool) -> None:
        now, start = self.suite.fingerprints(), state.get("start")
        base = self.base_scores_for(self.suite, state, run_folder, has_base_model and not start)
        if missing := sorted(now.keys() - base.keys()):
            raise ValueError(
                f"The retention slices {missing} are not the checkpoint's, so they have no base scores. Restore them."
            )
        self.forget()
        self.base = base
        if start:
            self.start = restored({name: start[name] for name in now}, self.suite, run_folder)
        self.settings = {"base": state["settings"]} if state["settings"] else {}
        if all(state["slices"].get(name) == now[name] for name in now):
            self.history = state["history"]
        else:  # The earlier measurements were of other items.
            self.history = [{"step": 0, "drops": dict.fromkeys(now, 0.0)}]
        if (run_folder / _OUTPUTS_FILE).exists():
            stored = read_stored(run_folder / _OUTPUTS_FILE, "base_outputs", _OUTPUTS_VERSION)
            for name, scores in self.base.items():
                if stored["slices"].get(name) == now[name] and not scores.references:
                    scores.outputs = stored["outputs"][name]


def is_multiple(step: int, every: float, max_steps: int) -> bool:
    """`every` counts steps or, below 1, is a fraction of the run."""
    return every > 0 and step % math.ceil(every * max_steps if every < 1 else every) == 0
