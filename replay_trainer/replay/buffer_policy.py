"""Training with a `ReplayBuffer`: storing its rows' losses and outputs, and filling it during a run."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

from replay_trainer.config.replay import ReplaySettings
from replay_trainer.config.settings import OLD_ROWS
from replay_trainer.data.batching import Batcher, MixedLoader, PassRows, StepShape
from replay_trainer.data.columns import Row
from replay_trainer.data.mixing import NEW, Draw
from replay_trainer.data.rows import Indexed
from replay_trainer.data.sources import Inputs, Source, check_rows_deterministic
from replay_trainer.data.tokenizing import is_raw
from replay_trainer.distributed import reshard
from replay_trainer.files import PRIVATE_FOLDER, Json, digest
from replay_trainer.inference.features import CollatorFeatures
from replay_trainer.inference.outputs import OutputReader
from replay_trainer.replay.buffer import BufferRows, Entry, ReplayBuffer, storable, task_of
from replay_trainer.replay.candidates import CandidateMaker, mean_losses
from replay_trainer.replay.fixed import FixedReplay
from replay_trainer.replay.sources import PolicyFactory, ReplayRows
from replay_trainer.scoped import evaluating, private_rng
from replay_trainer.training.backend import TrainerBackend
from replay_trainer.training.policy import MicroBatches
from replay_trainer.training.state import RunState

BUFFER_FILE = f"{PRIVATE_FOLDER}/buffer.safetensors"
_BUFFER_SOURCE = NEW + 1


class BufferFiller:
    """Fills a buffer with a trainer's new rows, as they go to its collator. All ranks call each method together."""

    def __init__(self, backend: TrainerBackend, buffer: ReplayBuffer, new: Source) -> None:
        self.backend = backend
        self.ranks = backend.ranks
        self.buffer = buffer
        self.new = new
        self.sample: list[Row] = [storable(row) for row in new.sample()]
        self._reader: OutputReader | None = None
        if buffer.top_k:
            check_rows_deterministic([new], "top_k")
            if "labels" not in new.collator(self.sample[:1]):
                raise ValueError("A buffer stores outputs at labelled positions, but the rows have no 'labels'.")

    def add_task(self, task: str) -> None:
        """Offer all the new rows to the buffer, after they have been trained on."""
        self.record_losses(self.buffer._entries)
        for index in range(self.new.size or 0):
            self.buffer._offer(task, cast(Indexed, self.new.rows), index)
        self.measure_kept([entry for entry in self.buffer._entries if entry.task == task])

    def measure_kept(self, kept: Sequence[Entry]) -> None:
        """Record the losses and top-k outputs of newly kept entries, if the buffer uses them."""
        self.record_losses(kept)
        if self.buffer.top_k and kept:
            self._store_outputs(kept, self.buffer.top_k)

    def record_losses(self, entries: Sequence[Entry]) -> None:
        """Score the entries with the current model. Only a prioritised buffer needs this."""
        if self.buffer.policy != "prioritised" or not entries:
            return
        backend = self.backend
        ranks = self.ranks
        encoder = backend.encoder()
        make_candidate = CandidateMaker(
            [CollatorFeatures(self.new.collator, backend.model)], encoder, 1, self.buffer.seed
        )
        candidates = [make_candidate(Draw(NEW, 0), dict(entry.row)) for entry in entries[ranks.index :: ranks.count]]
        runner = backend.runner(backend.model, encoder, backend.micro_batch_size)
        with backend.engine.autocast():
            losses = ranks.interleave(mean_losses(runner, candidates))
        for entry, loss in zip(entries, losses, strict=True):
            entry.record(loss)

    def _store_outputs(self, entries: Sequence[Entry], count: int) -> None:
        backend = self.backend

        def inputs(entry: Entry) -> Inputs:
            return backend.on_device(self.new.collator([dict(entry.row)]))

        with private_rng(0), evaluating(backend.model), backend.engine.autocast():
            reader = self._reader or OutputReader(backend.model, inputs(entries[0]))
            self._reader = reader
            tops = self.ranks.map(lambda entry: reader.top_tokens(inputs(entry), count).arrays(), entries)
        reshard(backend.model)
        for entry, top in zip(entries, tops, strict=True):
            entry.outputs = top


class _LiveRows(BufferRows):
    """The rows of a buffer that is still filling.

    The buffer may be empty before training, so indexing returns a sample of the new rows for the checks that run then.
    `entries` are the buffer's real entries.
    """

    def __init__(self, filler: BufferFiller) -> None:
        self.filler = filler
        self.has_outputs = bool(filler.buffer.top_k)

    @property
    def entries(self) -> list[Entry]:  # type: ignore[override]
        return self.filler.buffer._entries

    def __len__(self) -> int:
        return len(self.filler.sample)

    def __getitem__(self, index: int) -> Row:
        return dict(self.filler.sample[index])


class _LiveBatcher(Batcher):
    """Fills the mixing plan's replay positions with rows from the buffer as it is at the current step."""

    def __init__(self, policy: "BufferReplay") -> None:
        super().__init__(policy.sources, policy.groups, policy.causal, policy.batcher().aligns)
        self.policy = policy

    def streamed(self, draws: Sequence[Draw]) -> dict[Draw, Row]:
        return super().streamed([draw for draw in draws if draw.source == NEW] or [Draw(NEW, 0)])

    def row(self, draw: Draw, streamed: dict[Draw, Row]) -> Row:
        return super().row(draw, streamed) if draw.source == NEW else dict(self.policy.buffer._entries[draw.row].row)

    def split_step(
        self, draws: Sequence[Draw], shape: StepShape, streamed: dict[Draw, Row]
    ) -> Iterator[list[PassRows]]:
        policy = self.policy
        new = [draw for draw in draws if draw.source == NEW]
        slots = policy.buffer._draw(len(draws) - len(new), f"{policy.seed} {policy.backend.trainer.state.global_step}")
        policy.step_rows = [self.row(draw, streamed) for draw in new]
        policy.step_slots = slots
        micro_batches = list(super().split_step(new + [Draw(_BUFFER_SOURCE, slot) for slot in slots], shape, streamed))
        # An empty buffer leaves a step short, and Trainer decides when to step by counting micro-batches.
        filler = [PassRows(new[:1] or [Draw(NEW, 0)], streamed, filler=True)]
        expected = math.ceil(len(draws) / (shape.batch_size * shape.ranks))
        return iter(micro_batches + [filler] * (expected - len(micro_batches)))


class BufferReplay(FixedReplay):
    """Replays from a buffer, and offers it each new row after the step that first trains it."""

    def __init__(self, backend: TrainerBackend, buffer: ReplayBuffer, config: ReplaySettings, ratio: float) -> None:
        if backend.args.dataloader_num_workers:
            raise ValueError("Loader workers cannot read a ReplayBuffer as it fills. Set dataloader_num_workers=0.")
        with private_rng(0):
            new = backend.train_source()
            self.filler = BufferFiller(backend, buffer, new)
        self.buffer = buffer
        if any(is_raw(entry.row) for entry in buffer._entries) and not is_raw(self.filler.sample[0]):
            raise ValueError(
                "The buffer holds raw text, and the trainer would add tokenized rows to it. To replay it as it is, "
                "pass buffer.by_task()."
            )
        self._initial_digest = digest([buffer._settings(), buffer.seen, buffer.rows])
        self.step_rows: list[Row] = []
        self.step_slots: list[int] = []
        super().__init__(backend, [Source("buffer", _LiveRows(self.filler), new.collator)], config, ratio, new)

    def loader(self) -> MixedLoader:
        loader = super().loader()
        self._sampler_in_use = loader.sampler
        return loader

    def training_batcher(self) -> Batcher:
        return _LiveBatcher(self)

    def micro_batches(self, batches: Iterator[object], count: int) -> MicroBatches:
        micro_batches = super().micro_batches(batches, count)
        self.filler.record_losses([self.buffer._entries[slot] for slot in dict.fromkeys(self.step_slots)])
        return micro_batches

    def on_step_end(self) -> None:
        if self._sampler_in_use.epoch == 0:
            name = self.backend.output_dir.resolve().name
            offered = [self.buffer._offer(task_of(row, name), [row], 0) for row in self.step_rows]
            self.filler.measure_kept([entry for entry in offered if entry])

    def trained(self) -> dict[str, float]:
        return self.ledger.summary([None])

    def settings(self) -> dict[str, Json]:
        buffer_settings = {
            f"buffer_{name}": value for name, value in self.buffer._settings().items() if value and name != "seed"
        }
        return super().settings() | buffer_settings

    def identity(self) -> dict[str, Json]:
        return super().identity() | {"the buffer at the start": self._initial_digest}

    def save(self, checkpoint: Path, state: RunState) -> None:
        """Save the buffer outside the checkpoint, which may be pushed. Delete the buffers of deleted checkpoints."""
        path = _state_path(checkpoint)
        self._write(path)
        if not self.backend.args.should_save:
            return
        for other in path.parent.glob("checkpoint-*"):
            if not checkpoint.with_name(other.stem).exists():
                other.unlink(missing_ok=True)

    def on_train_end(self) -> None:
        self._write(self.backend.output_dir / BUFFER_FILE)

    def _write(self, path: Path) -> None:
        with self.ranks.together():
            if self.backend.args.should_save:
                self.buffer.save(path)

    def resume(self, checkpoint: Path | None, state: RunState, is_same_run: bool) -> None:
        if checkpoint and is_same_run:
            with self.ranks.together():
                path = _state_path(checkpoint)
                if not path.is_file():
                    raise ValueError(f"Cannot resume from {checkpoint}: its buffer, {path}, is missing. Restore it.")
                vars(self.buffer).update(vars(ReplayBuffer.load(path)))


def _state_path(checkpoint: Path) -> Path:
    folder = checkpoint.resolve()
    return folder.parent / PRIVATE_FOLDER / "buffers" / f"{folder.name}.safetensors"


def fixed_rows_error(name: str) -> ValueError:
    """Return the error for a feature, `name`, that cannot work with a buffer that is still filling."""
    return ValueError(
        f"{name} needs its rows beforehand, but a ReplayBuffer changes during the run. Pass buffer.by_task()."
    )


class BufferPolicyFactory(PolicyFactory):
    def __init__(self, buffer: ReplayBuffer, config: ReplaySettings) -> None:
        self.buffer = buffer
        if config.replay_source_weights:
            raise fixed_rows_error("replay_source_weights")
        if config.replay_max_length and not config.tagged(OLD_ROWS):
            raise fixed_rows_error("replay_max_length")

    def make(self, backend: TrainerBackend, rows: ReplayRows, config: ReplaySettings) -> BufferReplay:
        return BufferReplay(backend, self.buffer, config, rows.ratio)
