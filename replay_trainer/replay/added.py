"""Replay beside a trainer that keeps its own batches and loss, as in DPO, RL or a contrastive tune."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice

from replay_trainer.config.replay import ReplaySettings
from replay_trainer.data.batching import ForwardPass, PassRows
from replay_trainer.data.mixing import NEW, Draw, ReplayCycle
from replay_trainer.data.rows import size_of
from replay_trainer.data.sources import Inputs, Source
from replay_trainer.files import Json
from replay_trainer.replay.fixed import FixedReplay, collated, has_media_inputs
from replay_trainer.scoped import private_rng
from replay_trainer.training.backend import TrainerBackend
from replay_trainer.training.policy import MicroBatches
from replay_trainer.training.weighting import ReplayLoss


@dataclass
class AddedLoss(ReplayLoss):
    """The parent's loss has no tokens to pool with. So pooled, a replay row counts as much as one of the parent's."""

    rows_for_one: float = 0.0  # This step's replay rows, over the parent's.

    @property
    def treats_rows_alike(self) -> bool:
        return False

    def _divisor(self, source: int, step_tokens: Sequence[int]) -> float:
        return 0 if source == NEW else sum(step_tokens) / (1 if self.separate else self.rows_for_one or 1)


class AddedReplay(FixedReplay):
    """A step's replay rows depend on its number alone. `sources[NEW]` is only there to tell if the new data changed."""

    loss: AddedLoss

    def __init__(self, backend: TrainerBackend, replay: Sequence[Source], config: ReplaySettings, ratio: float) -> None:
        if config.lwf_weight:
            backend.check_mixes_rows("lwf_weight", "Use replay_kl_weight, with replay_dataset='self' if need be")
        super().__init__(backend, replay, config, ratio)
        if backend.couples_rows and replay:
            if small := [source.name for source in replay if source.size == 1]:
                raise ValueError(f"The loss couples a batch's rows, but {small} have only one row. Join the sources.")
            if backend.micro_batch_size < 2:
                raise ValueError("The loss couples a batch's rows. Set per_device_train_batch_size to at least 2.")

    def check(self, new: Source | None = None) -> None:
        backend, rows = self.backend, self.backend.given_new_rows
        if self._new_rows is backend.trainer.train_dataset:
            return
        self.loss = AddedLoss(**vars(self.loss))
        replay = self.sources[len(self.sources) - len(self.shares) :]
        known = rows if rows is not None and size_of(rows) and not isinstance(rows, Mapping) else [{}]
        self.sources = [Source("train_dataset", known, backend.collator()), *replay]
        self._new_rows = backend.trainer.train_dataset
        with private_rng(self.seed):
            samples = [source.sample() for source in replay]
            batches = [collated(source, sample[:2]) for source, sample in zip(replay, samples, strict=True)]
            self._check_media(replay, samples, batches)
            self._aligns = len(set(map(has_media_inputs, batches))) > 1
            for source, sample in zip(replay, samples, strict=True):
                self._check_labelled(source, self._mean_tokens(source, sample[:16]))
            self.groups = self._groups([[], *samples])

    def _added_before(self, step: int) -> int:
        """Replay rows or, where they are coupled, each rank's batches of them. A fraction carries over."""
        ratio = Fraction(self.ratio or 0).limit_denominator()
        own = self.shape.accumulation if self.backend.couples_rows else self.shape.rows
        return math.floor(step * own * ratio / (1 - ratio) + Fraction(1, 2))

    def _draws(self, first_step: int, steps: int) -> list[Draw]:
        start, end = self._added_before(first_step), self._added_before(first_step + steps)
        return list(islice(self.cycle().draws(start), end - start)) if end > start else []

    def drawn_rows(self) -> list[Draw]:
        return list(dict.fromkeys(self._draws(0, self.backend.planned_steps())))

    def _whole_batches(self, step: int) -> list[list[Draw]]:
        """Every rank's in turn. One holds a single source's rows, and never the same row twice."""
        start, end = (self._added_before(at) * self.ranks.count for at in (step, step + 1))
        cycle, batches = self.cycle(), []
        turns = ReplayCycle([None] * len(self.shares), self.shares, self.seed).draws(start)
        for source, turn in islice(turns, end - start):
            size = self.sources[source].size
            rows = min(self.shape.batch_size, size or self.shape.batch_size)
            lap, place = (0, turn) if size is None else divmod(turn, size // rows)
            first = lap * (size or 0) + place * rows
            batches.append([Draw(source, cycle.row(source - 1, at)) for at in range(first, first + rows)])
        return batches

    def _replay_passes(self, step: int) -> list[ForwardPass]:
        batcher, shape = self.batcher(), self.shape
        if self.backend.couples_rows:
            batches = self._whole_batches(step)
            draws, sources = [draw for batch in batches for draw in batch], frozenset(range(1, len(self.sources)))
            orders = [
                PassRows(own, batcher.streamed(own), False, sources) for own in batches[shape.rank :: shape.ranks]
            ]
        else:
            draws = self._draws(step, 1)
            orders = [
                order
                for micro_batch_orders in batcher.split_step(draws, shape, batcher.streamed(draws))
                for order in micro_batch_orders
            ]
        self.loss.rows_for_one = len(draws) / shape.rows
        with private_rng(self.seed, step, shape.rank):
            return batcher[orders]

    def passes(self, batches: Sequence[Inputs]) -> MicroBatches:
        """The parent's micro-batches, the first of them with the step's replay."""
        found = []
        for inputs in batches:
            rows = self.backend.rows_in(inputs)
            draws = [Draw(NEW, row) for row in range(rows)]
            found.append(
                [
                    ForwardPass(
                        inputs=inputs, is_replay=[False] * rows, draws=draws, tokens=[0] * rows, from_parent_loader=True
                    )
                ]
            )
        if found and self.ratio:
            found[0] += self._replay_passes(self.backend.trainer.state.global_step)
        return found

    def weigh(self, micro_batches: MicroBatches) -> int:
        """A method's own term is shared between the two kinds of pass by their rows."""
        tokens, parents = super().weigh(micro_batches), 1 / (1 + self.loss.rows_for_one)
        for batch in (batch for own in micro_batches for batch in own):
            batch.weight = parents if batch.from_parent_loader else batch.weight * (1 - parents)
        return tokens

    def trained(self) -> dict[str, float]:
        return {name: value for name, value in super().trained().items() if name != "token_share"}

    def identity(self) -> dict[str, Json]:
        return super().identity() | {"replay beside the trainer's batches": True}


def fixed_replay(
    backend: TrainerBackend, replay: Sequence[Source], config: ReplaySettings, ratio: float, new: Source | None = None
) -> FixedReplay:
    if backend.keeps_own_batches:
        return AddedReplay(backend, replay, config, ratio)
    return FixedReplay(backend, replay, config, ratio, new)
