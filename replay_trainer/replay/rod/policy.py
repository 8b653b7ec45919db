"""The policy of Replay on Demand: each step scores a pool of candidates over all ranks, and trains the best."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch

from replay_trainer.data.batching import MixedLoader, PassRows
from replay_trainer.data.columns import Row
from replay_trainer.data.mixing import NEW, Draw
from replay_trainer.data.sources import Source
from replay_trainer.files import Json
from replay_trainer.inference.features import CollatorFeatures
from replay_trainer.inference.runner import Runner
from replay_trainer.replay.candidates import Candidate, CandidateMaker, mean_losses
from replay_trainer.replay.fixed import FixedReplay
from replay_trainer.replay.rod.config import RANKED_SIDES, RoDSettings
from replay_trainer.replay.rod.pools import Pool, PoolPlan, PoolReader, PoolSampler, RecordedPlan, first_pools
from replay_trainer.replay.rod.trace import Step, Trace
from replay_trainer.training.backend import TrainerBackend
from replay_trainer.training.policy import MicroBatches


@dataclass(frozen=True)
class Selection:
    """The rule that picks a step's rows by score: a row's current loss minus its reference loss.

    Attributes:
        ratio: Fixes replay's share, for the ablations. A side whose scores are all 0 is then sampled uniformly.
        preference: A factor on the scores of replay rows.
        noise: A score closer to 0 than this is rounding error, and counts as 0.
        seed: Seeds the random order that breaks ties.
    """

    ratio: float | None
    preference: float
    noise: float
    seed: int

    def choose(self, scores: np.ndarray, is_replay: np.ndarray, keep: int, step: int) -> np.ndarray:
        """Return the sorted positions of the `keep` best rows. A row whose score is not finite is never chosen."""
        priority = np.where(np.abs(scores) < self.noise, 0, np.nan_to_num(scores))
        priority = priority * np.where(is_replay, self.preference, 1)
        tie_breakers = np.random.default_rng([self.seed, step]).permutation(len(scores))
        ranked = np.lexsort((tie_breakers, -priority))
        ranked = ranked[np.isfinite(scores[ranked])]
        if self.ratio is None:
            return np.sort(ranked[:keep])
        # Rounding the running total, not each step's, makes the share right over the run.
        replay_count = math.floor(self.ratio * keep * (step + 1) + 0.5) - math.floor(self.ratio * keep * step + 0.5)
        best_new = ranked[~is_replay[ranked]][: keep - replay_count]
        best_replay = ranked[is_replay[ranked]][:replay_count]
        return np.sort(np.concatenate([best_new, best_replay]))


# How far apart one row's loss can come out in two batches, in nats per token.
_FULL_PRECISION_NOISE = 1e-4
_HALF_PRECISION_NOISE = 1e-2


def _finite_mean(values: np.ndarray) -> float:
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if len(finite) else math.nan


class SelectionPolicy(FixedReplay):
    """Scores each step's candidates and trains on the best, or follows a recorded trace.

    Pairs are indexed by side: 0 for new rows, and 1 for replay rows.

    Attributes:
        is_scored: Whether each side is ranked by score.
        references: For each side, the reference loss of every candidate by its key.
        curriculum: The `selection_trace` to follow, if one was given.
        trace: The choices of this run.
    """

    def __init__(self, backend: TrainerBackend, replay: Sequence[Source], config: RoDSettings) -> None:
        super().__init__(backend, replay, config, config.replay_ratio)
        self.config = config
        self.encoder = backend.encoder()
        self.curriculum = None if config.selection_trace is None else Trace.load(config.selection_trace)
        self.is_scored = (False, False) if self.curriculum else RANKED_SIDES[config.selection]
        self.references: tuple[dict[int, float], dict[int, float]] = ({}, {})
        self.trace = Trace([source.name for source in self.sources], self.shape.rows, self.seed)
        self.trace.template_time = backend.template_time
        # A row that cannot be scored should fail now, not after the specialist has trained.
        self.candidate_maker()(Draw(NEW, 0), self.sources[NEW].row(0))
        if self.curriculum:
            self._check_curriculum(self.curriculum)
        elif (
            config.replay_ratio is not None
            and max(config.replay_ratio, 1 - config.replay_ratio) > config.candidate_multiplier / 2
        ):
            raise ValueError(
                f"replay_ratio={config.replay_ratio} needs more candidates on one side. Set candidate_multiplier=2."
            )

    def candidate_maker(self) -> CandidateMaker:
        features = [CollatorFeatures(source.collator, self.backend.model) for source in self.sources]
        return CandidateMaker(features, self.encoder, self.config.score_fraction, self.seed)

    def runner(self, model: torch.nn.Module) -> Runner:
        return self.backend.runner(model, self.encoder, self.config.scoring_batch_size)

    def plan(self) -> PoolPlan | RecordedPlan:
        if self.curriculum:
            return RecordedPlan(self.curriculum.regrouped(self.shape.rows))
        multiplier = self.config.candidate_multiplier
        drop_last = self.backend.args.dataloader_drop_last
        return PoolPlan(self.new_size(), self.new_order, self.cycle(), self.shape.rows, multiplier, drop_last)

    def total_steps(self) -> int:
        args = self.backend.args
        steps = self.plan().steps or 0
        if args.max_steps > 0:
            return args.max_steps
        return steps if self.curriculum else math.ceil(args.num_train_epochs * steps)

    def drawn_rows(self) -> list[Draw]:
        return list(dict.fromkeys(draw for pool in first_pools(self.plan(), self.total_steps()) for draw in pool.draws))

    def loader(self) -> MixedLoader:
        self.check()
        noise = _HALF_PRECISION_NOISE if self.backend.engine.is_half_precision else _FULL_PRECISION_NOISE
        self._selection = Selection(self.ratio, self.config.replay_preference, noise, self.seed)
        self._batcher = self.batcher()
        self._runner = self.runner(self.backend.model)
        reader = PoolReader(self._batcher, self.candidate_maker(), self.shape)
        # The chosen rows are collated later, in the main process, so there is nothing here to pin.
        options = self.loader_options() | {"pin_memory": False}
        return MixedLoader(reader, PoolSampler(self.plan(), self._batcher, self.shape), self.seed, options)

    def micro_batches(self, batches: Iterator[object], count: int) -> MicroBatches:
        pool, streamed, candidates = cast(tuple[Pool, dict[Draw, Row], list[Candidate]], next(batches))
        step = self.backend.trainer.state.global_step
        shape = self.shape
        local_scores = self._scores(pool.draws[shape.rank :: shape.ranks], candidates)
        row_keys, raw_scores = zip(*self.ranks.interleave(local_scores), strict=True)
        scores = np.array(raw_scores, dtype=float)  # None, for a row without labels, becomes NaN.
        is_replay = np.array([draw.source != NEW for draw in pool.draws])
        not_finite = [
            draw
            for draw, score in zip(pool.draws, raw_scores, strict=True)
            if score is not None and not math.isfinite(score)
        ]
        self._report_not_finite(not_finite, scores)

        chosen = self._selection.choose(scores, is_replay, pool.keep, step)
        draws = [pool.draws[position] for position in chosen]
        new_mean = _finite_mean(scores[~is_replay]) if self.is_scored[0] else math.nan
        replay_mean = _finite_mean(scores[is_replay]) if self.is_scored[1] else math.nan
        keys = [row_keys[position] for position in chosen]
        self.trace.steps.append(Step(draws, keys, int((~is_replay).sum()), (new_mean, replay_mean), len(not_finite)))

        micro_batches = list(self._batcher.split_step(draws, shape, streamed))
        # Trainer decides when to step by counting micro-batches, so a short step is padded with fillers.
        micro_batches += [[PassRows(pool.draws[:1], streamed, filler=True)]] * (count - len(micro_batches))
        return [self._batcher[orders] for orders in micro_batches]

    def _scores(self, draws: list[Draw], candidates: list[Candidate]) -> list[tuple[int, float | None]]:
        """Return each row's key and score. The score is 0 on an unranked side, and None without labels."""
        sides = [int(draw.source != NEW) for draw in draws]
        to_score = [candidate for candidate, side in zip(candidates, sides, strict=True) if self.is_scored[side]]
        with self.backend.engine.autocast():
            losses = iter(mean_losses(self._runner, to_score))
        scores: list[tuple[int, float | None]] = []
        for draw, candidate, side in zip(draws, candidates, sides, strict=True):
            if not self.is_scored[side]:
                scores.append((candidate.row_key, 0.0 if candidate.requests else None))
                continue
            score = next(losses)
            if score is not None:
                if candidate.key not in self.references[side]:
                    raise RuntimeError(
                        f"Row {draw.row} of {self.sources[draw.source].name!r} has no reference loss: it changed since "
                        "they were computed. Make the rows deterministic, and create a new trainer for each run."
                    )
                score -= self.references[side][candidate.key]
            scores.append((candidate.row_key, score))
        return scores

    def _report_not_finite(self, draws: list[Draw], scores: np.ndarray) -> None:
        """Raise if no score is finite. Otherwise warn, once a run, about the first of `draws`."""
        if not draws:
            return
        step = self.backend.trainer.state.global_step + 1
        where = f"row {draws[0].row} of {self.sources[draws[0].source].name!r} at step {step}"
        if not np.isfinite(scores).any():
            raise FloatingPointError(
                f"No candidate has a finite score, from {where}. Training has diverged; lower the learning rate."
            )
        if self.ranks.index == 0 and not any(step.not_finite for step in self.trace.steps):
            warnings.warn(
                f"The score of {where} is not finite. Such rows are not trained; replay/not_finite counts them.",
                stacklevel=2,
            )

    def _check_curriculum(self, trace: Trace) -> None:
        """Raise unless the trace was recorded on these rows and is long enough for this run."""
        path = self.config.selection_trace
        names = [source.name for source in self.sources]
        if len(trace.sources) != len(names):  # Their names may differ. Their rows are checked below.
            raise ValueError(
                f"The trace {path} is from other data: its sources are {trace.sources}, and these are {names}."
            )
        steps = len(trace.regrouped(self.shape.rows))
        if not 0 < self.total_steps() <= steps:
            raise ValueError(
                f"The trace {path} fills {steps} steps of {self.shape.rows} rows. Leave max_steps unset, or lower it."
            )
        recorded = {draw: key for step in trace.steps for draw, key in zip(step.draws, step.row_keys, strict=True)}
        make = self.candidate_maker()
        make.seed = trace.seed
        for draw in sorted(recorded):
            source = self.sources[draw.source]
            if draw.row >= (source.size or math.inf) or make(draw, source.row(draw.row)).row_key != recorded[draw]:
                raise ValueError(
                    f"The trace {path} is from other data: row {draw.row} of {source.name!r} is not the one it chose. "
                    "Use the same rows, tokenizer and length settings."
                )

    def trained(self) -> dict[str, float]:
        return super().trained() | {
            "new_rows_offered": sum(step.offered for step in self.trace.steps),
            "not_finite": sum(step.not_finite for step in self.trace.steps),
        }

    def settings(self) -> dict[str, Json]:
        shared = {name: value for name, value in super().settings().items() if value is not None}
        if self.curriculum:
            return {"selection": "from a trace", **shared}
        names = ("selection", "candidate_multiplier", "replay_preference", "score_fraction")
        return {name: getattr(self.config, name) for name in names} | shared
