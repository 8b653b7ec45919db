"""A replay buffer in training: what it stores beside its rows, and the mixer that fills it during a run."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from replay_trainer.config import ReplayConfig
from replay_trainer.data.batching import Batcher, MixedLoader, Order, Pass, StepShape
from replay_trainer.data.buffer import BufferRows, Entry, ReplayBuffer, storable, task_of
from replay_trainer.data.formats import Encoder, is_raw
from replay_trainer.data.plan import NEW, Draw
from replay_trainer.data.sources import Source
from replay_trainer.distributed import reshard, training_ranks
from replay_trainer.files import PRIVATE_FOLDER, digest
from replay_trainer.methods.distillation import TopTokens
from replay_trainer.scoped import evaluating, private_rng
from replay_trainer.scoring.features import ThroughCollator
from replay_trainer.scoring.outputs import OutputReader
from replay_trainer.scoring.rows import CandidateMaker, mean_losses
from replay_trainer.scoring.runner import Runner
from replay_trainer.trainers import upstream
from replay_trainer.trainers.mixing import Mixer, new_source
from replay_trainer.trainers.teachers import check_rows_repeat

BUFFER_FILE = f"{PRIVATE_FOLDER}/buffer.safetensors"
_BUFFERED = NEW + 1


class Keeper:
    """Fills a buffer with a trainer's new rows, as they go to its collator. All ranks call each method together."""

    def __init__(self, trainer: Any, buffer: ReplayBuffer, new: Source) -> None:
        self.trainer, self.buffer, self.new = trainer, buffer, new
        self.ranks = training_ranks(trainer.accelerator)
        self.sample = [storable(row) for row in new.sample()]
        self._reader: OutputReader | None = None
        if buffer.top_k:
            check_rows_repeat([new], "top_k")
            if "labels" not in new.collator(self.sample[:1]):
                raise ValueError("A buffer stores outputs at labelled positions, but the rows have no 'labels'.")

    def add_task(self, task: str) -> None:
        """All the new rows, once they are trained."""
        self.record_losses(self.buffer._entries)
        for index in range(len(self.new.rows)):
            self.buffer._offer(task, self.new.rows, index)
        self.measure_kept([entry for entry in self.buffer._entries if entry.task == task])

    def measure_kept(self, kept: Sequence[Entry]) -> None:
        self.record_losses(kept)
        if self.buffer.top_k and kept:
            self._store_outputs(kept, self.buffer.top_k)

    def record_losses(self, entries: Sequence[Entry]) -> None:
        if self.buffer.policy != "prioritised" or not entries:
            return
        trainer, ranks = self.trainer, self.ranks
        encoder = Encoder.for_model(trainer.model, trainer.processing_class)
        make = CandidateMaker([ThroughCollator(self.new.collator, trainer.model)], encoder, 1, self.buffer.seed)
        own = [make(Draw(NEW, 0), dict(entry.row)) for entry in entries[ranks.index :: ranks.count]]
        runner = Runner(trainer.model, encoder, upstream.micro_batch_size(trainer), ranks, trainer.compute_loss_func)
        with trainer.accelerator.autocast():
            losses = ranks.interleave(mean_losses(runner, own))
        for entry, loss in zip(entries, losses, strict=True):
            entry.record(loss)

    def _store_outputs(self, entries: Sequence[Entry], count: int) -> None:
        trainer = self.trainer

        def inputs(entry: Entry) -> Any:
            return upstream.on_device(trainer, self.new.collator([dict(entry.row)]))

        with private_rng(0), evaluating(trainer.model), trainer.accelerator.autocast():
            reader = self._reader = self._reader or OutputReader(trainer.model, inputs(entries[0]))
            tops = self.ranks.map(lambda entry: TopTokens.of(reader.read(inputs(entry)), count).arrays(), entries)
        reshard(trainer.model)
        for entry, top in zip(entries, tops, strict=True):
            entry.outputs = top


def stored_outputs(batch: Pass, sources: Sequence[Source], device: torch.device) -> TopTokens:
    """Of a pass whose rows all come from buffers."""
    rows = []
    for draw, tokens in zip(batch.draws, batch.tokens, strict=True):
        outputs = sources[draw.source].rows.entries[draw.row].outputs
        if outputs is None or (len(outputs[0]) != tokens and not batch.inputs["labels"].is_floating_point()):
            raise RuntimeError(
                f"The outputs stored for a row of {sources[draw.source].name!r} do not fit its labels. Replay a buffer "
                "with the collator that filled it, and add no rows of your own to one that has top_k."
            )
        rows.append(outputs)
    # Rows from before a classifier grew have fewer outcomes. Naming one twice changes nothing.
    width = max(ids.shape[1] for ids, *_ in rows)
    wide = [[np.pad(part, [(0, 0), (0, width - part.shape[1])], "edge") for part in row[:2]] + [row[2]] for row in rows]
    return TopTokens(*(torch.from_numpy(np.concatenate(parts)).to(device) for parts in zip(*wide, strict=True)))


class _LiveRows(BufferRows):
    """Reads as a sample of the new rows, for the checks before training, while `entries` are the buffer's own."""

    def __init__(self, keeper: Keeper) -> None:
        self.keeper, self.has_outputs = keeper, bool(keeper.buffer.top_k)

    @property
    def entries(self) -> list[Entry]:  # type: ignore[override]
        return self.keeper.buffer._entries

    def __len__(self) -> int:
        return len(self.keeper.sample)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return dict(self.keeper.sample[index])


class _LiveBatcher(Batcher):
    """Puts rows of the buffer, as it is at that step, in the places that the plan has for replay."""

    def __init__(self, mixer: "BufferMixer") -> None:
        super().__init__(mixer.sources, mixer.groups, mixer.causal)
        self.mixer = mixer

    def streamed(self, draws: Sequence[Draw]) -> dict[Draw, Any]:
        return super().streamed([draw for draw in draws if draw.source == NEW] or [Draw(NEW, 0)])

    def row(self, draw: Draw, streamed: dict[Draw, Any]) -> Any:
        return super().row(draw, streamed) if draw.source == NEW else dict(self.mixer.buffer._entries[draw.row].row)

    def deal(self, draws: Sequence[Draw], shape: StepShape, streamed: dict[Draw, Any]) -> Iterator[list[Order]]:
        mixer, new = self.mixer, [draw for draw in draws if draw.source == NEW]
        slots = mixer.buffer._draw(len(draws) - len(new), f"{mixer.seed} {mixer.trainer.state.global_step}")
        mixer.step_rows = [self.row(draw, streamed) for draw in new]
        mixer.step_slots = slots
        hands = list(super().deal(new + [Draw(_BUFFERED, slot) for slot in slots], shape, streamed))
        # An empty buffer leaves a step short, and Trainer decides when to step by counting micro-batches.
        filler = [Order(new[:1] or [Draw(NEW, 0)], streamed, filler=True)]
        return iter(hands + [filler] * (math.ceil(len(draws) / (shape.batch_size * shape.ranks)) - len(hands)))


class BufferMixer(Mixer):
    """Replays from a buffer, and offers it each new row after the step that first trains it."""

    def __init__(self, trainer: Any, buffer: ReplayBuffer, config: ReplayConfig, ratio: float) -> None:
        if trainer.args.dataloader_num_workers:
            raise ValueError("A buffer that fills during the run is read in the step. Set dataloader_num_workers=0.")
        with private_rng(0):
            new = new_source(trainer)
            self.buffer, self.keeper = buffer, Keeper(trainer, buffer, new)
        if any(is_raw(entry.row) for entry in buffer._entries) and not is_raw(self.keeper.sample[0]):
            raise ValueError(
                "The buffer holds raw text, and the trainer would add tokenized rows to it. To replay it as it is, "
                "pass buffer.by_task()."
            )
        self._start = digest([buffer._settings(), buffer.seen, buffer.rows])
        self.step_rows: list[Any] = []
        self.step_slots: list[int] = []
        super().__init__(trainer, [Source("buffer", _LiveRows(self.keeper), new.collator)], config, ratio, new)

    def loader(self) -> MixedLoader:
        loader = super().loader()
        self._sampler_in_use = loader.sampler
        return loader

    def training_batcher(self) -> Batcher:
        return _LiveBatcher(self)

    def micro_batches(self, batches: Iterator[Any], count: int) -> list[list[Pass]]:
        found = super().micro_batches(batches, count)
        self.keeper.record_losses([self.buffer._entries[slot] for slot in dict.fromkeys(self.step_slots)])
        return found

    def end_step(self) -> None:
        if self._sampler_in_use.epoch == 0:
            name = Path(self.trainer.args.output_dir).resolve().name
            offered = [self.buffer._offer(task_of(row, name), [row], 0) for row in self.step_rows]
            self.keeper.measure_kept([entry for entry in offered if entry])

    def trained(self) -> dict[str, float]:
        return self.ledger.summary([None])

    def settings(self) -> dict[str, Any]:
        own = {f"buffer_{name}": value for name, value in self.buffer._settings().items() if value and name != "seed"}
        return super().settings() | own

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"the buffer at the start": self._start}

    def save_state(self, checkpoint: str) -> None:
        """Beside the checkpoint, which may be pushed. The states of checkpoints that are gone go too."""
        path = _state_path(checkpoint)
        self.save(path)
        for other in path.parent.glob("checkpoint-*") if self.trainer.args.should_save else ():
            if not Path(checkpoint).with_name(other.stem).exists():
                other.unlink(missing_ok=True)

    def save(self, path: Path) -> None:
        with self.ranks.together():
            if self.trainer.args.should_save:
                self.buffer.save(path)

    def load_state(self, checkpoint: str) -> None:
        path = _state_path(checkpoint)
        with self.ranks.together():
            if not path.is_file():
                raise ValueError(f"Cannot resume from {checkpoint}: its buffer, {path}, is missing. Restore it.")
            vars(self.buffer).update(vars(ReplayBuffer.load(path)))


def _state_path(checkpoint: str) -> Path:
    folder = Path(checkpoint).resolve()
    return folder.parent / PRIVATE_FOLDER / "buffers" / f"{folder.name}.safetensors"
