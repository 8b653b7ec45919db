"""Each step's candidates under Replay on Demand: as many replay rows as new ones, whatever the corpora's sizes."""

import math
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import NamedTuple

from torch.utils.data import Dataset

from replay_trainer.data.batching import Batcher, StepShape
from replay_trainer.data.columns import Row
from replay_trainer.data.mixing import NEW, Draw, ReplayCycle
from replay_trainer.replay.candidates import Candidate


class Pool(NamedTuple):
    draws: list[Draw]
    keep: int


class PoolPlan:
    """An epoch offers every new row once. Its last pool may be short, and then keeps fewer rows in proportion."""

    def __init__(
        self,
        new_size: int | None,
        new_order: Callable[[int], Iterator[int]],
        replay: ReplayCycle,
        keep: int,
        multiplier: float,
        drop_last: bool,
    ) -> None:
        self.new_size, self.new_order, self.replay, self.keep = new_size, new_order, replay, keep
        self.side = math.ceil(round(multiplier * keep / 2, 9))
        if new_size and drop_last:
            self.new_size = new_size = new_size - new_size % self.side
            if not new_size:
                raise ValueError(f"dataloader_drop_last leaves no step: an epoch has fewer than {self.side} new rows.")
        self.steps = None if new_size is None else math.ceil(new_size / self.side)

    def pools(self, epoch: int) -> Iterator[Pool]:
        new, replay = self.new_order(epoch), self.replay.draws(epoch * (self.new_size or 0))
        for _ in count() if self.steps is None else range(self.steps):
            offered = [Draw(NEW, row) for row in islice(new, self.side)]
            yield Pool(offered + list(islice(replay, len(offered))), math.ceil(self.keep * len(offered) / self.side))


class RecordedPlan:
    """The rows that another run chose, with nothing left to choose."""

    def __init__(self, steps: list[list[Draw]]) -> None:
        self._steps, self.steps = steps, len(steps)

    def pools(self, epoch: int) -> Iterator[Pool]:
        return (Pool(draws, len(draws)) for draws in self._steps)


def first_pools(plan: PoolPlan | RecordedPlan, steps: int) -> Iterator[Pool]:
    """A whole run's, over as many epochs as that takes."""
    return islice((pool for epoch in count() for pool in plan.pools(epoch)), steps)


class PoolSampler:
    """One pool for each step, with its streamed rows. Trainer counts in micro-batches, so the length does too."""

    def __init__(self, plan: PoolPlan | RecordedPlan, batcher: Batcher, shape: StepShape) -> None:
        self.plan, self.batcher, self.shape = plan, batcher, shape
        self.epoch = self.skipped = 0
        self.size = plan.steps and plan.steps * shape.rows

    def __len__(self) -> int:
        if self.plan.steps is None:
            raise TypeError("A stream has no length.")
        return self.plan.steps * self.shape.accumulation

    def __iter__(self) -> Iterator[tuple[Pool, dict[Draw, Row]]]:
        for pool in islice(self.plan.pools(self.epoch), self.skipped // self.shape.accumulation, None):
            yield pool, self.batcher.streamed(pool.draws)


class PoolReader(Dataset):
    """What dataloader workers do ahead: fetch this rank's share of a pool, and prepare it to be scored."""

    def __init__(self, batcher: Batcher, prepare: Callable[[Draw, Row], Candidate], shape: StepShape) -> None:
        self.batcher, self.prepare, self.shape = batcher, prepare, shape

    def __getitem__(self, order: tuple[Pool, dict[Draw, Row]]) -> tuple[Pool, dict[Draw, Row], list[Candidate]]:
        pool, streamed = order
        own = pool.draws[self.shape.rank :: self.shape.ranks]
        return pool, streamed, [self.prepare(draw, self.batcher.row(draw, streamed)) for draw in own]
