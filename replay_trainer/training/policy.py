"""Batch policies, which choose each step's rows and weigh its forward passes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from replay_trainer.data.batching import ForwardPass, MixedLoader, labelled_positions
from replay_trainer.data.mixing import NEW, Draw
from replay_trainer.data.model_kinds import model_kind
from replay_trainer.data.rows import size_of
from replay_trainer.data.sources import Inputs
from replay_trainer.files import Json
from replay_trainer.report.findings import Training
from replay_trainer.training.backend import TrainerBackend
from replay_trainer.training.state import RunState
from replay_trainer.training.weighting import ReplayLoss, TrainedCounts, count_by_source

MicroBatches = list[list[ForwardPass]]


class BatchPolicy:
    """The base of all batch policies. All ranks call each method together, except those that only report.

    Attributes:
        ledger: The rows and tokens trained so far, by source.
        step_tokens: The current step's labelled tokens by source, over all ranks.
        has_own_loader: Whether the policy replaces the trainer's loader.
        groups: For each source, the first source that it can share a pass with. None if rows must stay in their passes.
    """

    has_own_loader = False
    groups: list[int] | None = None

    def __init__(self, backend: TrainerBackend, sources: int, loss: ReplayLoss) -> None:
        self.backend = backend
        self.ranks = backend.ranks
        self.loss = loss
        self.causal = model_kind(backend.model) == "causal"
        self.ledger = TrainedCounts(sources)
        self.step_tokens: list[int] = []

    def weigh(self, micro_batches: MicroBatches) -> int:
        """Set each pass's `share` and `weight` in the step's loss. Return the step's labelled tokens on all ranks."""
        passes = [batch for micro_batch in micro_batches for batch in micro_batch]
        counts = self.ranks.sum(count_by_source(passes, self.ledger.sources))
        self.ledger.counts += counts
        tokens = self.step_tokens = counts[1].tolist()
        for batch in passes:  # Every engine averages the ranks' gradients, and the shares are meant to add up.
            batch.share = self.loss.share(batch, tokens) * self.ranks.count
            batch.weight = 0.0 if batch.filler else sum(batch.tokens) / max(sum(tokens), 1) * self.ranks.count
        return sum(tokens)

    def on_start(self) -> None:
        """Called before any checkpoint is read, while the trainer still has the starting model."""

    def resume(self, checkpoint: Path | None, state: RunState, is_same_run: bool) -> None:
        """Called after the checkpoint, if any, has passed its checks, and before its weights are loaded."""

    def on_train_begin(self) -> None:
        pass

    def on_step_end(self) -> None:
        pass

    def on_train_end(self) -> None:
        pass

    def save(self, checkpoint: Path, state: RunState) -> None:
        """Write the policy's files for a checkpoint, and add its entries to `state`."""

    def identity(self) -> dict[str, Json]:
        """Return what a resumed run must share with its checkpoint to continue from the same row."""
        return {"replay_ratio": 0.0}

    def settings(self) -> dict[str, Json]:
        """Return the settings that the report shows."""
        return {"replay_ratio": 0.0, "replay_source_weights": {}}

    def trained(self) -> dict[str, float]:
        """Return a summary of the rows trained so far."""
        return self.ledger.summary([])

    def logs(self) -> dict[str, float]:
        return {}

    def describe(self, training: Training) -> None:
        """Add the policy's own entries to the report's `training` section."""


class TrainerLoaderPolicy(BatchPolicy):
    """Uses the trainer's own loader, for methods that add no rows. Its batches are weighed as usual."""

    def __init__(self, backend: TrainerBackend) -> None:
        super().__init__(backend, 1, ReplayLoss())
        self._rows: object = None
        self._fingerprint: Json = None

    def identity(self) -> dict[str, Json]:
        """Return the identity. A stream has no fingerprint, since it may give its rows only once."""
        backend = self.backend
        rows = backend.trainer.train_dataset
        if rows is not self._rows:
            self._fingerprint = backend.train_source().fingerprint if size_of(rows) else None
            self._rows = rows
        identity = super().identity() | {"the seed": backend.data_seed, "the rows of train_dataset": self._fingerprint}
        if not backend.args.auto_find_batch_size:
            accumulation = backend.args.gradient_accumulation_steps
            identity["the rows in a step"] = backend.micro_batch_size * accumulation * self.ranks.count
        return identity

    def passes(self, batches: Sequence[Inputs]) -> MicroBatches:
        return [[pass_of_new_rows(inputs, self.causal)] for inputs in batches]


def pass_of_new_rows(inputs: Inputs, is_causal: bool) -> ForwardPass:
    """Return a batch from the trainer's own loader as a pass, with its rows and labelled tokens counted."""
    tensors = [value for value in inputs.values() if isinstance(value, torch.Tensor) and value.ndim]
    rows = len(tensors[0]) if tensors else 1
    if rows == 1 and (positions := inputs.get("position_ids")) is not None:  # The rows may be packed.
        rows = max(int((positions == 0).sum()), 1)
    tokens = [1] * rows
    if isinstance(inputs.get("labels"), torch.Tensor) and inputs["labels"].ndim:
        labelled = labelled_positions(inputs, is_causal)
        tokens = labelled.reshape(len(labelled), -1).sum(1).tolist()
        if len(tokens) != rows:
            tokens = [sum(tokens)] + [0] * (rows - 1)
    draws = [Draw(NEW, row) for row in range(rows)]
    return ForwardPass(inputs=inputs, is_replay=[False] * rows, draws=draws, tokens=tokens)


class OwnLoaderPolicy(BatchPolicy, ABC):
    """A policy that can make a loader of its own."""

    has_own_loader = True
    groups: list[int]

    @abstractmethod
    def loader(self) -> MixedLoader: ...

    @abstractmethod
    def micro_batches(self, batches: Iterator[object], count: int) -> MicroBatches:
        """Return the next step's `count` micro-batches, reading from an iterator over `loader()`."""
