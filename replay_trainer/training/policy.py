"""What chooses each step's rows, and weighs them."""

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
from replay_trainer.training.weighting import ReplayLoss, TrainedCounts, tally

MicroBatches = list[list[ForwardPass]]


class BatchPolicy:
    """All ranks call each method together, except those that describe it."""

    def __init__(self, backend: TrainerBackend, sources: int, loss: ReplayLoss) -> None:
        self.backend, self.ranks, self.loss = backend, backend.ranks, loss
        self.causal = model_kind(backend.model) == "causal"
        self.ledger = TrainedCounts(sources)
        self.step_tokens: list[int] = []

    def weigh(self, micro_batches: MicroBatches) -> int:
        """Give each pass its part in the step's loss. Returns the step's labelled tokens over all ranks."""
        passes = [batch for own in micro_batches for batch in own]
        counts = self.ranks.sum(tally(passes, self.ledger.sources))
        self.ledger.counts += counts
        tokens = self.step_tokens = counts[1].tolist()
        for batch in passes:  # Every engine averages the ranks' gradients, and the shares are meant to add up.
            batch.share = self.loss.share(batch, tokens) * self.ranks.count
            batch.weight = (not batch.filler) * sum(batch.tokens) / max(sum(tokens), 1) * self.ranks.count
        return sum(tokens)

    def on_start(self) -> None:
        """Before a checkpoint is looked at. The trainer's model is the starting one."""

    def resume(self, checkpoint: Path | None, state: RunState, is_same_run: bool) -> None:
        """Once the checkpoint, if there is one, has been found to fit. Its weights are not loaded yet."""

    def on_train_begin(self) -> None:
        pass

    def on_step_end(self) -> None:
        pass

    def on_train_end(self) -> None:
        pass

    def save(self, checkpoint: Path, state: RunState) -> None:
        """Its own files, and its own entries of the state."""

    def identity(self) -> dict[str, Json]:
        """What a resumed run must share with its checkpoint to go on from the same row."""
        return {"replay_ratio": 0.0}

    def settings(self) -> dict[str, Json]:
        return {"replay_ratio": 0.0, "replay_source_weights": {}}

    def trained(self) -> dict[str, float]:
        return self.ledger.summary([])

    def logs(self) -> dict[str, float]:
        return {}

    def describe(self, training: Training) -> None:
        """Add whatever else the report should hold."""


class TrainerLoaderPolicy(BatchPolicy):
    """The trainer's loader as it is, for methods that add no rows. Its batches are weighed as any others are."""

    def __init__(self, backend: TrainerBackend) -> None:
        super().__init__(backend, 1, ReplayLoss())
        self._rows: object = None
        self._fingerprint: Json = None

    def identity(self) -> dict[str, Json]:
        """A stream is left unread, since it may give its rows only once."""
        backend, args, rows = self.backend, self.backend.args, self.backend.trainer.train_dataset
        if rows is not self._rows:
            self._rows, self._fingerprint = rows, backend.new_source().fingerprint if size_of(rows) else None
        found = super().identity() | {"the seed": backend.data_seed, "the rows of train_dataset": self._fingerprint}
        step = backend.micro_batch_size * args.gradient_accumulation_steps * self.ranks.count
        return found | ({} if args.auto_find_batch_size else {"the rows in a step": step})

    def passes(self, batches: Sequence[Inputs]) -> MicroBatches:
        return [[self._pass(inputs)] for inputs in batches]

    def _pass(self, inputs: Inputs) -> ForwardPass:
        tensors = [value for value in inputs.values() if isinstance(value, torch.Tensor) and value.ndim]
        rows = len(tensors[0]) if tensors else 1
        if rows == 1 and (positions := inputs.get("position_ids")) is not None:  # The rows may lie end to end.
            rows = max(int((positions == 0).sum()), 1)
        has_labels = isinstance(inputs.get("labels"), torch.Tensor) and inputs["labels"].ndim
        tokens = int(labelled_positions(inputs, self.causal).sum()) if has_labels else rows
        draws = [Draw(NEW, row) for row in range(rows)]
        return ForwardPass(inputs=inputs, is_replay=[False] * rows, draws=draws, tokens=[tokens] + [0] * (rows - 1))


class OwnLoaderPolicy(BatchPolicy, ABC):
    """A policy with a loader of its own. Sources that have the same entry in `groups` can share a pass."""

    groups: list[int]

    @abstractmethod
    def loader(self) -> MixedLoader: ...

    @abstractmethod
    def micro_batches(self, batches: Iterator[object], count: int) -> MicroBatches:
        """The next step's, from what its loader gives."""
