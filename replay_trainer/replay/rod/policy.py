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
    """A score is a row's loss now minus its reference loss. One nearer 0 than `noise` is rounding, and counts as 0.

    Ties go by lot. `ratio` fixes replay's share, for the ablations; a side whose scores are all 0 is then uniform.
    """

    ratio: float | None
    preference: float
    noise: float
    seed: int

    def choose(self, scores: np.ndarray, is_replay: np.ndarray, keep: int, step: int) -> np.ndarray:
        """The positions of the rows to train, in order. A row whose score is not finite is never among them."""
        merit = np.where(np.abs(scores) < self.noise, 0, np.nan_to_num(scores))
        merit = merit * np.where(is_replay, self.preference, 1)
        lots = np.random.default_rng([self.seed, step]).permutation(len(scores))
        ranked = np.lexsort((lots, -merit))
        ranked = ranked[np.isfinite(scores[ranked])]
        if self.ratio is None:
            return np.sort(ranked[:keep])
        # Rounding the running total, not each step's, makes the share right over the run.
        quota = math.floor(self.ratio * keep * (step + 1) + 0.5) - math.floor(self.ratio * keep * step + 0.5)
        return np.sort(np.concatenate([ranked[~is_replay[ranked]][: keep - quota], ranked[is_replay[ranked]][:quota]]))


# How far apart one row's loss can come out in two batches, in nats per token.
_FULL_PRECISION_NOISE, _HALF_PRECISION_NOISE = 1e-4, 1e-2


class Selector(FixedReplay):
    """`references` holds the reference loss of each new, and each replay, candidate by its key."""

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
        multiplier, drop_last = self.config.candidate_multiplier, self.backend.args.dataloader_drop_last
        return PoolPlan(self.new_size(), self.new_order, self.cycle(), self.shape.rows, multiplier, drop_last)

    def total_steps(self) -> int:
        args, steps = self.backend.args, self.plan().steps or 0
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
        # The winners are collated later, in the main process, so there is nothing here to pin.
        options = self.loader_options() | {"pin_memory": False}
        return MixedLoader(reader, PoolSampler(self.plan(), self._batcher, self.shape), self.seed, options)

    def micro_batches(self, batches: Iterator[object], count: int) -> MicroBatches:
        pool, streamed, own = cast(tuple[Pool, dict[Draw, Row], list[Candidate]], next(batches))
        step, shape = self.backend.trainer.state.global_step, self.shape
        found = self._scores(pool.draws[shape.rank :: shape.ranks], own)
        row_keys, raw = zip(*self.ranks.interleave(found), strict=True)
        scores = np.array(raw, dtype=float)  # None, for a row without labels, becomes NaN.
        is_replay = np.array([draw.source != NEW for draw in pool.draws])
        not_finite = [
            draw for draw, score in zip(pool.draws, raw, strict=True) if score is not None and not math.isfinite(score)
        ]
        self._report_not_finite(not_finite, scores)

        chosen = self._selection.choose(scores, is_replay, pool.keep, step)
        draws = [pool.draws[position] for position in chosen]
        sides = [scores[np.isfinite(scores) & (is_replay == side)] for side in (False, True)]
        new, replay = (
            float(side.mean()) if scored and len(side) else math.nan
            for side, scored in zip(sides, self.is_scored, strict=True)
        )
        keys = [row_keys[position] for position in chosen]
        self.trace.steps.append(Step(draws, keys, int((~is_replay).sum()), (new, replay), len(not_finite)))

        micro_batches = list(self._batcher.split_step(draws, shape, streamed))
        # Trainer decides when to step by counting micro-batches, so a short step is made up with fillers.
        micro_batches += [[PassRows(pool.draws[:1], streamed, filler=True)]] * (count - len(micro_batches))
        return [self._batcher[orders] for orders in micro_batches]

    def _scores(self, draws: list[Draw], candidates: list[Candidate]) -> list[tuple[int, float | None]]:
        """Each row's key and score. A side that the rule does not rank scores 0."""
        sides = [int(draw.source != NEW) for draw in draws]
        wanted = [candidate for candidate, side in zip(candidates, sides, strict=True) if self.is_scored[side]]
        with self.backend.engine.autocast():
            losses = iter(mean_losses(self._runner, wanted))
        found = []
        for draw, candidate, side in zip(draws, candidates, sides, strict=True):
            score = next(losses) if self.is_scored[side] else 0.0 if candidate.requests else None
            if self.is_scored[side] and score is not None:
                if candidate.key not in self.references[side]:
                    raise RuntimeError(
                        f"Row {draw.row} of {self.sources[draw.source].name!r} has no reference loss: it changed since "
                        "they were computed. RoD needs rows that read the same each time, and one trainer a run."
                    )
                score -= self.references[side][candidate.key]
            found.append((candidate.row_key, score))
        return found

    def _report_not_finite(self, draws: list[Draw], scores: np.ndarray) -> None:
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
        path, names = self.config.selection_trace, [source.name for source in self.sources]
        if len(trace.sources) != len(names):  # Their names may differ. Their rows are checked below.
            raise ValueError(
                f"The trace {path} is from other data: its sources are {trace.sources}, and these are {names}."
            )
        if not 0 < self.total_steps() <= (steps := len(trace.regrouped(self.shape.rows))):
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
        offered, not_finite = (
            sum(getattr(step, name) for step in self.trace.steps) for name in ("offered", "not_finite")
        )
        return super().trained() | {"new_rows_offered": offered, "not_finite": not_finite}

    def settings(self) -> dict[str, Json]:
        config, shared = self.config, {name: value for name, value in super().settings().items() if value is not None}
        if self.curriculum:
            return {"selection": "from a trace", **shared}
        own = ("selection", "candidate_multiplier", "replay_preference", "score_fraction")
        return {name: getattr(config, name) for name in own} | shared
