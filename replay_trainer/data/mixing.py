"""The order in which new and replay rows are trained. It depends on the seed, not on batch sizes or ranks."""

import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import count
from typing import NamedTuple

import numpy as np

from replay_trainer.config.values import NumbersByName

NEW = 0


class Draw(NamedTuple):
    """Identifies one row of one source."""

    source: int  # NEW, or 1 plus the replay source's position.
    row: int  # An index or, for a stream, how many rows came before.


def source_shares(sizes: dict[str, int | None], weights: NumbersByName) -> list[float]:
    """Return each source's share of the replay rows.

    Args:
        sizes: The number of rows in each source, or None for a stream.
        weights: A weight for each source. Without them, shares follow the sizes, or are equal if there is a stream.
    """
    values: Sequence[float]
    if isinstance(weights, Mapping):
        if unknown := [name for name in weights if name not in sizes]:
            hint = " A stream is one source: pass a dict of streams to name several." if None in sizes.values() else ""
            raise ValueError(f"replay_source_weights names {unknown}, but the sources are {list(sizes)}.{hint}")
        if missing := [name for name in sizes if name not in weights]:
            raise ValueError(
                f"replay_source_weights has no weight for {missing}. Give each one; 0 leaves a source out."
            )
        values = [weights[name] for name in sizes]
    else:
        known = [size for size in sizes.values() if size is not None]
        values = known if len(known) == len(sizes) else [1] * len(sizes)
    return [value / sum(values) for value in values]


class ReplayCycle:
    """An endless order of replay rows: sources take turns by share, and each is reshuffled when it runs out."""

    def __init__(self, sizes: Sequence[int | None], shares: Sequence[float], seed: int) -> None:
        self.sizes = sizes
        self.shares = shares
        self.seed = seed
        self._shuffles: dict[int, tuple[int, np.ndarray]] = {}

    def draws(self, start: int = 0) -> Iterator[Draw]:
        """Yield the draws from position `start` on."""
        # A source's n-th turn is due at (n + 0.5) / share. Skip in one go the turns that are due well before `start`.
        time = start - len(self.shares) - 1
        turns = {source: max(0, math.floor(time * share + 0.5)) for source, share in enumerate(self.shares) if share}
        due = [((turn + 0.5) / self.shares[source], source, turn) for source, turn in turns.items()]
        heapq.heapify(due)
        for position in count(sum(turns.values())):
            _, source, turn = due[0]
            heapq.heapreplace(due, ((turn + 1.5) / self.shares[source], source, turn + 1))
            if position >= start:
                yield Draw(source + 1, self.row(source, turn))

    def row(self, source: int, turn: int) -> int:
        """Return the index of the row that a source gives on its `turn`-th draw."""
        size = self.sizes[source]
        if size is None:
            return turn
        epoch, offset = divmod(turn, size)
        if source not in self._shuffles or self._shuffles[source][0] != epoch:
            self._shuffles[source] = epoch, np.random.default_rng([self.seed, source, epoch]).permutation(size)
        return int(self._shuffles[source][1][offset])


class MixingPlan:
    """Interleaves new and replay rows. An epoch has every new row once, with replay rows spread evenly among them.

    Args:
        new_size: The number of new rows, or None for a stream, which has one endless epoch.
        new_order: Returns the indices of the new rows for an epoch, in order.
        replay: The order of the replay rows, which continues from one epoch to the next.
        ratio: The fraction of all rows that are replay rows.
    """

    def __init__(
        self, new_size: int | None, new_order: Callable[[int], Iterator[int]], replay: ReplayCycle, ratio: float
    ) -> None:
        self.new_order = new_order
        self.replay = replay
        if new_size is None:
            self._replay_rows, self._rows = Fraction(ratio).limit_denominator().as_integer_ratio()
        else:
            self._replay_rows = max(int(ratio > 0), round(new_size * ratio / (1 - ratio)))
            self._rows = new_size + self._replay_rows
        self.epoch_size = None if new_size is None else self._rows

    def draws(self, epoch: int) -> Iterator[Draw]:
        """Yield the draws of one epoch."""
        new = self.new_order(epoch)
        replay = self.replay.draws(epoch * self._replay_rows)
        replayed = 0
        for position in count(1) if self.epoch_size is None else range(1, self._rows + 1):
            # In integers: position * (the share of replay rows) >= replayed + 0.5.
            if 2 * position * self._replay_rows >= (2 * replayed + 1) * self._rows:
                replayed += 1
                yield next(replay)
            else:
                yield Draw(NEW, next(new))
