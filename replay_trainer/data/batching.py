"""Splits each optimizer step's rows among ranks and micro-batches, and collates them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from typing import NamedTuple, Protocol, TypedDict, cast

import torch
from torch.utils.data import DataLoader, Dataset

from replay_trainer.data.columns import Row
from replay_trainer.data.mixing import NEW, Draw, MixingPlan
from replay_trainer.data.model_kinds import IGNORED
from replay_trainer.data.rows import Indexed
from replay_trainer.data.sources import Collator, Inputs, Source, Stream


@dataclass(frozen=True)
class StepShape:
    batch_size: int
    accumulation: int
    ranks: int
    rank: int

    @property
    def rows(self) -> int:
        return self.batch_size * self.accumulation * self.ranks


class PassRows(NamedTuple):
    """The rows that one forward pass should hold. A stream's rows come along, since workers cannot seek in it."""

    draws: list[Draw]
    streamed: dict[Draw, Row]
    filler: bool
    anyones_sources: frozenset[int] = frozenset()  # Of the rows that all ranks train in this same pass.


@dataclass(kw_only=True)
class Batch:
    """The rows of one forward pass.

    Attributes:
        inputs: What the model is given.
        is_replay: For each row, whether it is a replay row.
        weight: The factor on a mean over these rows' labelled tokens, for the step's loss to be the mean over all.
    """

    inputs: Inputs
    is_replay: list[bool]
    weight: float = 0.0


@dataclass(kw_only=True)
class ForwardPass(Batch):
    """A filler has no weight: it keeps this rank in step with the others. `share` is the factor on its own loss.

    One that `is_parents` is the trainer's own batch, and keeps its loss as it is.
    """

    draws: list[Draw]
    tokens: list[int]
    filler: bool = False
    is_parents: bool = False
    anyones_sources: frozenset[int] = frozenset()
    share: float = 0.0

    def pin_memory(self) -> "ForwardPass":
        inputs = {key: value.pin_memory() if torch.is_tensor(value) else value for key, value in self.inputs.items()}
        return replace(self, inputs=inputs)


def rows_of(batch: Inputs) -> int:
    """Images may be more or fewer than the rows, so the text or the labels tell if there are any."""
    values = (batch.get(name) for name in ("input_ids", "labels", *batch))
    return next((len(value) for value in values if isinstance(value, torch.Tensor) and value.ndim), 1)


def labelled_positions(batch: Inputs, causal: bool) -> torch.Tensor:
    """A mask of the outputs that have a label: by row and position, or by row where labels are not per token."""
    labels = batch.get("shift_labels", batch["labels"])
    if labels.is_floating_point():
        return torch.ones(len(labels), dtype=torch.bool)
    labelled = labels != IGNORED
    if causal and labels.ndim > 1 and "shift_labels" not in batch:
        return torch.nn.functional.pad(labelled[:, 1:], (0, 1))
    return labelled


def labelled_tokens(batch: Inputs, rows: Sequence[object], causal: bool) -> list[int]:
    """How many terms each row adds to the loss: its labelled tokens, or one where labels are not per token."""
    labels = batch.get("shift_labels", batch.get("labels"))
    if not isinstance(labels, torch.Tensor) or labels.ndim == 0 or labels.is_floating_point():
        return [1] * len(rows)
    counted = labels.reshape(len(labels), -1) != IGNORED
    if causal and labels.ndim > 1 and "shift_labels" not in batch:
        counted[:, 0] = False
    if len(counted) == len(rows):
        return counted.sum(1).tolist()
    if len(counted) == 1:  # Padding-free: the rows lie end to end.
        lengths = [len(row["input_ids"]) for row in cast(Sequence[Row], rows)]
        return [int(span.sum()) for span in counted[0, : sum(lengths)].split(lengths)]
    raise ValueError(f"The collator made {len(counted)} rows of labels from {len(rows)} rows; replay needs one each.")


class Batcher(Dataset):
    """Turns a step's draws into micro-batches, each a list of passes.

    Sources share a pass when they share a group. `groups` gives each source's, as the index of its first member. If
    `aligns`, the ranks also take the same group at the same time, since only some may run a sharded vision tower.
    """

    def __init__(self, sources: Sequence[Source], groups: Sequence[int], causal: bool, aligns: bool = False) -> None:
        self.groups, self.causal, self.aligns = groups, causal, aligns
        self.collators: list[Collator] = [source.collator for source in sources]
        self.rows = [None if source.size is None else cast(Indexed, source.rows) for source in sources]
        self._streams = [source.rows if isinstance(source.rows, Stream) else None for source in sources]

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_streams": None}  # Streams stay in the main process.

    def streamed(self, draws: Sequence[Draw]) -> dict[Draw, Row]:
        """Read the rows that come from streams. Going back in a stream means reading it again."""
        return {draw: stream[draw.row] for draw in draws if (stream := self._streams[draw.source])}

    def row(self, draw: Draw, streamed: dict[Draw, Row]) -> Row:
        rows = self.rows[draw.source]
        return streamed[draw] if rows is None else rows[draw.row]

    def split_step(
        self, draws: Sequence[Draw], shape: StepShape, streamed: dict[Draw, Row]
    ) -> Iterator[list[PassRows]]:
        """This rank's micro-batches. Every rank gets equally many, each with equally many passes."""
        draws = sorted(draws, key=lambda draw: self.groups[draw.source])
        width = shape.batch_size * shape.ranks
        for start in range(0, len(draws), width):
            window = draws[start : start + width]
            shared = [self.groups[draw.source] for draw in window if self.aligns]
            micro_batches = [self._by_group(window[rank :: shape.ranks], shared) for rank in range(shape.ranks)]
            orders = []
            for together in zip_longest(*micro_batches, fillvalue=[]):
                own = together[shape.rank] or (max(together) if self.aligns else window)[:1]
                rows = {draw: streamed[draw] for draw in own if draw in streamed}
                sources = frozenset(draw.source for micro_batch_orders in together for draw in micro_batch_orders)
                orders.append(PassRows(own, rows, not together[shape.rank], sources))
            yield orders

    def _by_group(self, draws: Sequence[Draw], groups: Sequence[int]) -> list[list[Draw]]:
        grouped: dict[int, list[Draw]] = {group: [] for group in groups}
        for draw in draws:
            grouped.setdefault(self.groups[draw.source], []).append(draw)
        return list(grouped.values())

    def __getitem__(self, orders: list[PassRows]) -> list[ForwardPass]:
        return [self._collate(order) for order in orders]

    def _collate(self, order: PassRows) -> ForwardPass:
        rows = [self.row(draw, order.streamed) for draw in order.draws]
        inputs = self.collators[order.draws[0].source](rows)
        tokens = labelled_tokens(inputs, rows, self.causal)
        is_replay = [draw.source != NEW for draw in order.draws]
        return ForwardPass(
            inputs=inputs,
            is_replay=is_replay,
            draws=order.draws,
            tokens=tokens,
            filler=order.filler,
            anyones_sources=order.anyones_sources,
        )


class StepSampler:
    """This rank's orders for one epoch of a plan."""

    def __init__(self, plan: MixingPlan, batcher: Batcher, shape: StepShape, drop_last: bool) -> None:
        self.plan, self.batcher, self.shape = plan, batcher, shape
        self.epoch = self.skipped = 0
        self.size: int | None = plan.epoch_size
        if self.size is not None and drop_last:
            self.size -= self.size % shape.rows
            if not self.size:
                raise ValueError(f"dataloader_drop_last leaves no step: an epoch has fewer than {shape.rows} rows.")

    def __len__(self) -> int:
        if self.size is None:
            raise TypeError("A stream has no length.")
        return math.ceil(self.size / (self.shape.batch_size * self.shape.ranks))

    def __iter__(self) -> Iterator[list[PassRows]]:
        first_row = self.skipped // self.shape.accumulation * self.shape.rows
        draws = islice(self.plan.draws(self.epoch), first_row, self.size)
        while step := list(islice(draws, self.shape.rows)):
            yield from self.batcher.split_step(step, self.shape, self.batcher.streamed(step))


def _unchanged(item: object) -> object:
    return item


class LoaderOptions(TypedDict):
    num_workers: int
    pin_memory: bool
    persistent_workers: bool
    prefetch_factor: int | None
    multiprocessing_context: str | None


class EpochSampler(Protocol):
    """`size` is an epoch's rows, and `skipped` the micro-batches that a resume passes over."""

    epoch: int
    skipped: int
    size: int | None
    shape: StepShape

    def __iter__(self) -> Iterator[object]: ...


class MixedLoader(DataLoader):
    """What `reader` makes of a sampler's orders. It is already split by rank, so Accelerate must not prepare it."""

    sampler: EpochSampler
    generator: torch.Generator

    def __init__(self, reader: Dataset, sampler: EpochSampler, seed: int, options: LoaderOptions) -> None:
        # Workers' seeds come from a generator of our own, so that starting an epoch leaves training's RNG alone.
        super().__init__(
            reader,
            batch_size=None,
            sampler=sampler,
            collate_fn=_unchanged,
            generator=torch.Generator(),
            **options,
        )
        self.seed, self._resume_at = seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.sampler.epoch, self.sampler.skipped, self._resume_at = epoch, self._resume_at, 0
        self.generator.manual_seed(hash((self.seed, epoch, self.sampler.shape.rank)))

    def skip(self, batches: int) -> "MixedLoader":
        """Start the next epoch so many micro-batches in."""
        self._resume_at = batches
        return self
