"""Replay passes that are added to the trainer's own steps, whose rows, number and schedule stay as they are."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, islice
from typing import cast

import datasets
import torch

from replay_trainer.config.replay import ReplaySettings
from replay_trainer.data.batching import Batcher, ForwardPass, PassRows
from replay_trainer.data.mixing import NEW, Draw, ReplayCycle
from replay_trainer.data.rows import RowSet, size_of
from replay_trainer.data.sources import Inputs, Source
from replay_trainer.files import Json
from replay_trainer.replay.fixed import FixedReplay, collated, has_media_inputs
from replay_trainer.scoped import private_rng
from replay_trainer.training.backend import TrainerBackend
from replay_trainer.training.policy import MicroBatches, pass_of_new_rows
from replay_trainer.training.weighting import ReplayLoss

_TOKENS_THAT_ALWAYS_FIT = 512


@dataclass
class AddedLoss(ReplayLoss):
    """Loss weights for replay passes beside a loss that the parent keeps to itself, as in DPO or RL.

    The parent's loss has no token count to pool with, so under the pooled mean one replay row counts as much as one of
    the parent's rows.
    """

    replay_rows_per_new_row: float = 0.0  # In the current step.

    @property
    def treats_rows_alike(self) -> bool:
        return False

    def _divisor(self, source: int, step_tokens: Sequence[int]) -> float:
        if source == NEW:
            return 0
        if self.separate:
            return sum(step_tokens)
        return sum(step_tokens) / (self.replay_rows_per_new_row or 1)


class AddedReplay(FixedReplay):
    """Leaves the trainer's batches as they are, and adds replay passes to each step.

    A step's replay rows depend only on the step number. `sources[NEW]` is never trained from: its fingerprint tells
    whether the new data changed.
    """

    has_own_loader = False

    def __init__(self, backend: TrainerBackend, replay: Sequence[Source], config: ReplaySettings, ratio: float) -> None:
        if config.lwf_weight:
            backend.check_mixes_rows("lwf_weight", "Use replay_kl_weight, with replay_dataset='self' if need be")
            raise ValueError("lwf_weight needs replay_mode='mixed'. Set that, or use replay_kl_weight.")
        super().__init__(backend, replay, config, ratio)
        if backend.couples_rows and backend.compares_rows and replay:
            if small := [source.name for source in replay if source.size == 1]:
                raise ValueError(f"The loss couples a batch's rows, but {small} have only one row. Join the sources.")
            if backend.micro_batch_size < 2:
                raise ValueError("The loss couples a batch's rows. Set per_device_train_batch_size to at least 2.")

    def check(self, new: Source | None = None) -> None:
        backend = self.backend
        if self._new_rows is backend.trainer.train_dataset:
            return
        if backend.keeps_own_batches:
            self.loss = AddedLoss(**vars(self.loss))
        self._longest_new_row = _longest_of_first_rows(backend.trainer.train_dataset)
        replay = self.sources[len(self.sources) - len(self.shares) :]
        new_rows = backend.original_train_rows
        is_table = new_rows is not None and bool(size_of(new_rows)) and not isinstance(new_rows, Mapping)
        with private_rng(self.seed):
            # Other rows cannot be fingerprinted, and get a placeholder.
            new = Source("train_dataset", cast(RowSet, new_rows) if is_table else [{}], backend.collator())
            self.sources = [new, *replay]
            self._new_rows = backend.trainer.train_dataset
            samples = [source.sample() for source in replay]
            batches = [collated(source, sample[:2]) for source, sample in zip(replay, samples, strict=True)]
            given = [pair for pair in zip(replay, batches, strict=True) if not pair[0].is_self_generated]
            if given and is_table and not backend.keeps_own_batches:
                prepared = backend.train_source()
                for source, batch in given:
                    self._check_inputs(source, batch, collated(prepared, [prepared.row(0)]))
            self._check_media(replay, samples, batches)
            self._aligns_media = len(set(map(has_media_inputs, batches))) > 1
            for source, sample in zip(replay, samples, strict=True):
                self._check_labelled(source, self._mean_tokens(source, sample[:16]))
            self.groups = self._group_sources([[], *samples])

    def _added_before(self, step: int) -> int:
        """Return how many replay rows are added before `step`. Fractions carry over to later steps.

        If the loss couples rows, the count is of whole batches on each rank.
        """
        ratio = Fraction(self.ratio or 0).limit_denominator()
        new_per_step = self.shape.accumulation if self.backend.couples_rows else self.shape.rows
        return math.floor(step * new_per_step * ratio / (1 - ratio) + Fraction(1, 2))

    def _draws(self, first_step: int, steps: int) -> list[Draw]:
        start = self._added_before(first_step)
        end = self._added_before(first_step + steps)
        return list(islice(self.cycle().draws(start), end - start)) if end > start else []

    def drawn_rows(self) -> list[Draw]:
        return list(dict.fromkeys(self._draws(0, self.backend.planned_steps())))

    def _coupled_batches(self, step: int) -> list[list[Draw]]:
        """Return a step's replay batches for all ranks, interleaved by rank.

        Each batch holds rows of a single source, and never the same row twice.
        """
        start = self._added_before(step) * self.ranks.count
        end = self._added_before(step + 1) * self.ranks.count
        cycle = self.cycle()
        batch_draws = ReplayCycle([None] * len(self.shares), self.shares, self.seed).draws(start)
        batches = []
        for source, batch_index in islice(batch_draws, end - start):
            size = self.sources[source].size
            rows = min(self.shape.batch_size, size or self.shape.batch_size)
            if size is None:
                first = batch_index * rows
            else:  # Skip each epoch's leftover rows, so that no batch spans two epochs.
                epoch, index_in_epoch = divmod(batch_index, size // rows)
                first = epoch * size + index_in_epoch * rows
            batches.append([Draw(source, cycle.row(source - 1, position)) for position in range(first, first + rows)])
        return batches

    def _passes_that_fit(self, draws: list[Draw], batcher: Batcher) -> Iterator[PassRows]:
        """Yield this rank's passes. The model's own rows can be far longer than the new ones, so fewer share a pass."""
        streamed = batcher.streamed(draws)
        own_rows = {draw: batcher.row(draw, streamed) for draw in draws if self.sources[draw.source].is_self_generated}
        # One of Axolotl's packs is a list of rows, and is no longer than a pack of new rows.
        lengths = dict.fromkeys(draws, 0)
        lengths |= {draw: len(row["input_ids"]) for draw, row in own_rows.items() if isinstance(row, Mapping)}
        draws = sorted(draws, key=lambda draw: -lengths[draw])
        most_tokens = max(self.shape.batch_size * self._longest_new_row, _TOKENS_THAT_ALWAYS_FIT)
        while draws:
            rows = min(max(most_tokens // max(lengths[draws[0]], 1), 1), self.shape.batch_size)
            count = rows * self.shape.ranks
            yield from chain.from_iterable(batcher.split_step(draws[:count], self.shape, streamed))
            draws = draws[count:]

    def _replay_passes(self, step: int) -> list[ForwardPass]:
        batcher = self.batcher()
        shape = self.shape
        if self.backend.couples_rows:
            batches = self._coupled_batches(step)
            draws = [draw for batch in batches for draw in batch]
            sources = frozenset(range(1, len(self.sources)))
            orders = [
                PassRows(batch, batcher.streamed(batch), False, sources) for batch in batches[shape.rank :: shape.ranks]
            ]
        else:
            draws = self._draws(step, 1)
            orders = list(self._passes_that_fit(draws, batcher))
        if isinstance(self.loss, AddedLoss):
            self.loss.replay_rows_per_new_row = len(draws) / shape.rows
        with private_rng(self.seed, step, shape.rank):
            return batcher[orders]

    def passes(self, batches: Sequence[Inputs]) -> MicroBatches:
        """Wrap each of the parent's micro-batches as a pass, and add the step's replay passes to the first."""
        micro_batches = [[self._parent_pass(inputs)] for inputs in batches]
        if micro_batches and self.ratio:
            micro_batches[0] += self._replay_passes(self.backend.trainer.state.global_step)
        return micro_batches

    def _parent_pass(self, inputs: Inputs) -> ForwardPass:
        if not isinstance(self.loss, AddedLoss):
            return pass_of_new_rows(inputs, self.causal)
        rows = self.backend.rows_in(inputs)
        draws = [Draw(NEW, row) for row in range(rows)]
        return ForwardPass(
            inputs=inputs, is_replay=[False] * rows, draws=draws, tokens=[0] * rows, from_parent_loader=True
        )

    def weigh(self, micro_batches: MicroBatches) -> int:
        """Weigh the passes. Beside the parent's own loss, a method's term is split between the sides by row count."""
        tokens = super().weigh(micro_batches)
        if isinstance(self.loss, AddedLoss):
            parent_share = 1 / (1 + self.loss.replay_rows_per_new_row)
            for batch in chain.from_iterable(micro_batches):
                batch.weight = parent_share if batch.from_parent_loader else batch.weight * (1 - parent_share)
        return tokens

    def on_train_begin(self) -> None:
        self._loss_sum: torch.Tensor = torch.zeros((), device=self.backend.args.device)
        self._steps_in_sum = 0
        self._logs: dict[str, float] = {}

    def count_loss(self, loss: torch.Tensor) -> None:
        """Add a replay pass's loss to the next log's."""
        self._loss_sum = self._loss_sum + loss.detach()

    def on_step_end(self) -> None:
        self._steps_in_sum += 1
        trainer = self.backend.trainer
        if self.ratio and (trainer.control.should_log or trainer.state.global_step >= trainer.state.max_steps):
            total = float(self.ranks.sum(self._loss_sum)) / self.ranks.count
            self._logs = {"replay/loss": total / self._steps_in_sum}
            self._loss_sum = torch.zeros_like(self._loss_sum)
            self._steps_in_sum = 0

    def logs(self) -> dict[str, float]:
        """Return `replay/loss`: the part of the logged loss that comes from replay rows."""
        return self._logs

    def trained(self) -> dict[str, float]:
        trained = super().trained()
        if isinstance(self.loss, AddedLoss):
            del trained["token_share"]
        return trained

    def settings(self) -> dict[str, Json]:
        return super().settings() | ({} if self.backend.keeps_own_batches else {"replay_mode": "added"})

    def identity(self) -> dict[str, Json]:
        beside: dict[str, Json] = {"replay beside the trainer's batches": True}
        return super().identity() | (beside if self.backend.keeps_own_batches else {})


def _longest_of_first_rows(rows: object) -> int:
    """Return the most tokens in one of the first rows, or 0 unless they are a tokenized table."""
    if not isinstance(rows, datasets.Dataset) or "input_ids" not in rows.column_names:
        return 0
    return max(map(len, rows.data.column("input_ids").slice(0, 64).to_pylist()), default=0)


def fixed_replay(
    backend: TrainerBackend, replay: Sequence[Source], config: ReplaySettings, ratio: float, new: Source | None = None
) -> FixedReplay:
    """Return the fixed-ratio policy that suits the trainer: replay added to its batches, or mixed into them."""
    if backend.keeps_own_batches:
        return AddedReplay(backend, replay, config, ratio)
    return FixedReplay(backend, replay, config, ratio, new)
