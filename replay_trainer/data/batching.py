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
    """The per-device batch size, gradient accumulation steps, number of ranks, and this process's rank."""

    batch_size: int
    accumulation: int
    ranks: int
    rank: int

    @property
    def rows(self) -> int:
        """The number of rows in one optimizer step, over all ranks."""
        return self.batch_size * self.accumulation * self.ranks


class PassRows(NamedTuple):
    """The rows to collate for one forward pass.

    Attributes:
        draws: The source and index of each row.
        streamed: The rows that come from streams, read in advance because dataloader workers cannot seek in a stream.
        filler: Whether the pass has zero weight, and runs only to keep this rank in step with the others.
        all_ranks_sources: The sources of the rows that any rank trains on in this same pass.
    """

    draws: list[Draw]
    streamed: dict[Draw, Row]
    filler: bool
    all_ranks_sources: frozenset[int] = frozenset()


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
    """A collated batch, with what the trainer needs to weight its loss.

    Attributes:
        draws: The source and index of each row.
        tokens: The number of labelled tokens in each row.
        filler: Whether the pass has zero weight, and runs only to keep this rank in step with the others.
        from_parent_loader: Whether the batch comes from the parent trainer, so that its loss is not scaled.
        all_ranks_sources: The sources of the rows that any rank trains on in this same pass.
        share: The factor on this pass's loss.
    """

    draws: list[Draw]
    tokens: list[int]
    filler: bool = False
    from_parent_loader: bool = False
    all_ranks_sources: frozenset[int] = frozenset()
    share: float = 0.0

    def pin_memory(self) -> "ForwardPass":
        inputs = {key: value.pin_memory() if torch.is_tensor(value) else value for key, value in self.inputs.items()}
        return replace(self, inputs=inputs)


def batch_size_of(batch: Inputs) -> int:
    """Return the batch size. Text and labels are tried first, since a row may have any number of images."""
    values = (batch.get(name) for name in ("input_ids", "labels", *batch))
    return next((len(value) for value in values if isinstance(value, torch.Tensor) and value.ndim), 1)


def labelled_positions(batch: Inputs, causal: bool) -> torch.Tensor:
    """Return a mask of the outputs that have a label: per row and position, or per row if labels are not per token."""
    labels = batch.get("shift_labels", batch["labels"])
    if labels.is_floating_point():
        return torch.ones(len(labels), dtype=torch.bool)
    labelled = labels != IGNORED
    if causal and labels.ndim > 1 and "shift_labels" not in batch:
        return torch.nn.functional.pad(labelled[:, 1:], (0, 1))
    return labelled


def true_indices(mask: torch.Tensor, count: int | None) -> torch.Tensor:
    """Return the flat indices at which a mask is true. Given their `count`, the host need not wait for the device."""
    if count is None or mask.device.type == "cpu":
        return mask.flatten().nonzero()[:, 0]
    return mask.flatten().to(torch.uint8).argsort(descending=True, stable=True)[:count]


def labelled_tokens(batch: Inputs, rows: Sequence[object], causal: bool) -> list[int]:
    """Return how many loss terms each row has: its labelled tokens, or one if labels are not per token."""
    labels = batch.get("shift_labels", batch.get("labels"))
    if not isinstance(labels, torch.Tensor) or labels.ndim == 0 or labels.is_floating_point():
        return [1] * len(rows)
    counted = labels.reshape(len(labels), -1) != IGNORED
    if causal and labels.ndim > 1 and "shift_labels" not in batch:
        counted[:, 0] = False
    if len(counted) == len(rows):
        return counted.sum(1).tolist()
    if len(counted) == 1:  # Padding-free: the rows are concatenated.
        lengths = [len(row["input_ids"]) for row in cast(Sequence[Row], rows)]
        return [int(span.sum()) for span in counted[0, : sum(lengths)].split(lengths)]
    raise ValueError(f"The collator made {len(counted)} rows of labels from {len(rows)} rows; replay needs one each.")


class Batcher(Dataset):
    """Turns a step's draws into micro-batches, each a list of forward passes.

    Args:
        sources: The new data, followed by the replay sources.
        groups: For each source, the index of the first source in its group. Only sources of one group share a pass.
        causal: Whether the model shifts its labels by one position.
        aligns: Make all ranks run the same group at the same time. Otherwise only some ranks might run a sharded
            vision tower.
    """

    def __init__(self, sources: Sequence[Source], groups: Sequence[int], causal: bool, aligns: bool = False) -> None:
        self.groups = groups
        self.causal = causal
        self.aligns = aligns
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
        """Yield this rank's micro-batches. All ranks get the same number of micro-batches, and of passes in each."""
        draws = sorted(draws, key=lambda draw: self.groups[draw.source])
        width = shape.batch_size * shape.ranks
        for start in range(0, len(draws), width):
            window = draws[start : start + width]
            shared_groups = [self.groups[draw.source] for draw in window] if self.aligns else []
            micro_batches = [self._by_group(window[rank :: shape.ranks], shared_groups) for rank in range(shape.ranks)]
            passes = []
            for draws_by_rank in zip_longest(*micro_batches, fillvalue=[]):
                pass_draws = draws_by_rank[shape.rank]
                is_filler = not pass_draws
                if is_filler:  # Borrow one row, from the group that the other ranks run if they must be aligned.
                    pass_draws = max(draws_by_rank)[:1] if self.aligns else window[:1]
                rows = {draw: streamed[draw] for draw in pass_draws if draw in streamed}
                sources = frozenset(draw.source for rank_draws in draws_by_rank for draw in rank_draws)
                passes.append(PassRows(pass_draws, rows, is_filler, sources))
            yield passes

    def _by_group(self, draws: Sequence[Draw], groups: Sequence[int]) -> list[list[Draw]]:
        """Split draws by group. Those in `groups` come first, and get a list even if it is empty."""
        grouped: dict[int, list[Draw]] = {group: [] for group in groups}
        for draw in draws:
            grouped.setdefault(self.groups[draw.source], []).append(draw)
        return list(grouped.values())

    def __getitem__(self, micro_batch: list[PassRows]) -> list[ForwardPass]:
        return [self._collate(pass_rows) for pass_rows in micro_batch]

    def _collate(self, pass_rows: PassRows) -> ForwardPass:
        rows = [self.row(draw, pass_rows.streamed) for draw in pass_rows.draws]
        inputs = self.collators[pass_rows.draws[0].source](rows)
        tokens = labelled_tokens(inputs, rows, self.causal)
        is_replay = [draw.source != NEW for draw in pass_rows.draws]
        return ForwardPass(
            inputs=inputs,
            is_replay=is_replay,
            draws=pass_rows.draws,
            tokens=tokens,
            filler=pass_rows.filler,
            all_ranks_sources=pass_rows.all_ranks_sources,
        )


class StepSampler:
    """Yields this rank's micro-batches, not yet collated, for one epoch of a `MixingPlan`."""

    def __init__(self, plan: MixingPlan, batcher: Batcher, shape: StepShape, drop_last: bool) -> None:
        self.plan = plan
        self.batcher = batcher
        self.shape = shape
        self.epoch = 0
        self.skipped = 0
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
    """The sampler of a `MixedLoader`.

    Attributes:
        skipped: The number of micro-batches to skip at the start of the epoch, on a resume.
        size: The number of rows in an epoch, or None for a stream.
    """

    epoch: int
    skipped: int
    size: int | None
    shape: StepShape

    def __iter__(self) -> Iterator[object]: ...


class MixedLoader(DataLoader):
    """Yields `reader[item]` for each item of the sampler. It is split by rank, so Accelerate must not prepare it."""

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
        self.seed = seed
        self._resume_at = 0

    def set_epoch(self, epoch: int) -> None:
        self.sampler.epoch = epoch
        self.sampler.skipped = self._resume_at
        self._resume_at = 0
        self.generator.manual_seed(hash((self.seed, epoch, self.sampler.shape.rank)))

    def skip(self, batches: int) -> "MixedLoader":
        """Skip the first `batches` micro-batches of the next epoch."""
        self._resume_at = batches
        return self
