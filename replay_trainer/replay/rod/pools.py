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
    """A step's candidates, and how many of them to train on."""

    draws: list[Draw]
    keep: int


class PoolPlan:
    """Lays out each step's pool, so that an epoch offers every new row once.

    An epoch's last pool may be short, and then keeps proportionally fewer rows.

    Args:
        keep: The rows trained in a full step.
        multiplier: The candidates scored for each row trained.
    """

    def __init__(
        self,
        new_size: int | None,
        new_order: Callable[[int], Iterator[int]],
        replay: ReplayCycle,
        keep: int,
        multiplier: float,
        drop_last: bool,
    ) -> None:
        self.new_order = new_order
        self.replay = replay
        self.keep = keep
        self.rows_per_side = math.ceil(round(multiplier * keep / 2, 9))
        if new_size and drop_last:
            new_size -= new_size % self.rows_per_side
            if not new_size:
                raise ValueError(
                    f"dataloader_drop_last leaves no step: an epoch has fewer than {self.rows_per_side} new rows. "
                    "Set it to False."
                )
        self.new_size = new_size
        self.steps = None if new_size is None else math.ceil(new_size / self.rows_per_side)

    def pools(self, epoch: int) -> Iterator[Pool]:
        new = self.new_order(epoch)
        replay = self.replay.draws(epoch * (self.new_size or 0))
        for _ in count() if self.steps is None else range(self.steps):
            offered = [Draw(NEW, row) for row in islice(new, self.rows_per_side)]
            keep = math.ceil(self.keep * len(offered) / self.rows_per_side)
            yield Pool(offered + list(islice(replay, len(offered))), keep)


class RecordedPlan:
    """Pools that hold exactly the rows another run chose, so that every row is kept."""

    def __init__(self, steps: list[list[Draw]]) -> None:
        self._draws_by_step = steps
        self.steps = len(steps)

    def pools(self, epoch: int) -> Iterator[Pool]:
        return (Pool(draws, len(draws)) for draws in self._draws_by_step)


def first_pools(plan: PoolPlan | RecordedPlan, steps: int) -> Iterator[Pool]:
    """Yield the pools of the first `steps` steps, over as many epochs as that takes."""
    return islice((pool for epoch in count() for pool in plan.pools(epoch)), steps)


class PoolSampler:
    """Yields one pool a step, with its streamed rows. Its length is in micro-batches, which Trainer counts."""

    def __init__(self, plan: PoolPlan | RecordedPlan, batcher: Batcher, shape: StepShape) -> None:
        self.plan = plan
        self.batcher = batcher
        self.shape = shape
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
    """Fetches this rank's share of a pool and prepares it for scoring. Dataloader workers run it ahead."""

    def __init__(self, batcher: Batcher, prepare: Callable[[Draw, Row], Candidate], shape: StepShape) -> None:
        self.batcher = batcher
        self.prepare = prepare
        self.shape = shape

    def __getitem__(self, item: tuple[Pool, dict[Draw, Row]]) -> tuple[Pool, dict[Draw, Row], list[Candidate]]:
        pool, streamed = item
        local_draws = pool.draws[self.shape.rank :: self.shape.ranks]
        return pool, streamed, [self.prepare(draw, self.batcher.row(draw, streamed)) for draw in local_draws]
