"""What the run asks of a family of trainers. Only the classes in `adapters` know how each answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import cast

import torch
from torch.utils.data import Dataset
from transformers import Trainer, TrainerCallback, TrainingArguments

from replay_trainer.data.batching import Pass
from replay_trainer.data.columns import Row
from replay_trainer.data.formats import Encoder, Processor
from replay_trainer.data.rows import Part, RowSet
from replay_trainer.data.sources import Collator, Inputs, Source, Truncation
from replay_trainer.data.templates import tokenizer_at
from replay_trainer.distributed import Ranks
from replay_trainer.distributed.engine import Engine
from replay_trainer.files import PRIVATE_FOLDER
from replay_trainer.scoped import evaluating
from replay_trainer.scoring.features import FeatureMaker
from replay_trainer.scoring.runner import Runner


@dataclass(frozen=True)
class Lesson:
    """Training for another model. `rate` is the schedule, and `keep` gets the model while the engine still holds it."""

    model: torch.nn.Module
    rows: Dataset[Row]
    steps: int
    rate: Callable[[int], float]
    callback: TrainerCallback
    keep: Callable[[torch.nn.Module], None]


class TrainerAdapter(ABC):
    """Made before the trainer's own `__init__`, so until that ends it may use little of it."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.template_time: str | None = None  # What a chat template that writes the date is to write.
        self.stop_clock: Callable[[Processor | None, TrainingArguments], None] | None = None  # Sets that.
        self.truncations: list[Truncation] = []

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.trainer)

    @property
    def model(self) -> torch.nn.Module:
        return self.engine.model

    @property
    def args(self) -> TrainingArguments:
        return self.trainer.args

    @property
    def ranks(self) -> Ranks:
        return self.engine.ranks

    @property
    def tokenizer(self) -> Processor | None:
        return cast(Processor | None, self.trainer.processing_class)

    @property
    def output_dir(self) -> Path:
        return Path(self.args.output_dir or "")

    @property
    def private_folder(self) -> Path:
        return self.output_dir / PRIVATE_FOLDER

    @property
    def data_seed(self) -> int:
        return self.args.seed if self.args.data_seed is None else self.args.data_seed

    @property
    def shows_progress(self) -> bool:
        return self.ranks.index == 0 and not self.args.disable_tqdm

    def encoder(self, max_length: int | None = None) -> Encoder:
        return Encoder.for_model(self.model, tokenizer_at(self.tokenizer, self.template_time), max_length)

    def runner(self, model: torch.nn.Module, encoder: Encoder, batch_size: int, ranks: Ranks | None = None) -> Runner:
        return Runner(model, encoder, batch_size, ranks or self.ranks, self.trainer.compute_loss_func)

    def log(self, figures: dict[str, float]) -> None:
        """Between the trainer's own logs."""
        # Logging would cancel the step's own log, and in training mode would make TRL flush its running means.
        due = self.trainer.control.should_log
        with evaluating(self.model):
            self.trainer.log(dict(figures))
        self.trainer.control.should_log = due

    def attach(self) -> None:
        """Once the trainer is made, if any option is on."""
        self.engine.check_data_parallel()
        self.engine.adopt(self.model)

    # Rows

    @property
    @abstractmethod
    def given_new_rows(self) -> RowSet | None:
        """`train_dataset`, before the trainer prepared it."""

    @abstractmethod
    def new_source(self) -> Source: ...

    @abstractmethod
    def replay_source(self, part: Part, max_length: int | None) -> Source:
        """A part whose rows are laid out, ready to collate."""

    @abstractmethod
    def collator(self) -> Collator:
        """The user's, given only the columns that the trainer would give it."""

    @abstractmethod
    def as_new_rows(self) -> Callable[[Row], Row]:
        """Rewrites a row that has the new data's columns as the trainer would."""

    @abstractmethod
    def collated_rows(self) -> Callable[[Row], bool]:
        """Tells the rows that have the new data's columns, where those are for the user's own collator to read."""

    @abstractmethod
    def feature_maker(self) -> FeatureMaker:
        """Turns a held-out row that is not raw text into model inputs."""

    @abstractmethod
    def row_order(self) -> Sequence[int]:
        """The new rows' order, which is drawn anew each time it is read."""

    @property
    @abstractmethod
    def micro_batch_size(self) -> int: ...

    @abstractmethod
    def on_device(self, inputs: Inputs) -> Inputs: ...

    # Training

    @property
    @abstractmethod
    def checkpoints_activations(self) -> bool: ...

    def begin(self) -> None:  # noqa: B027
        """Once the engine holds the model."""

    @abstractmethod
    def unlogged_pass(self, batch: Pass) -> None:
        """Before a step, add to the gradients that of the trainer's loss on a pass, times its share."""

    @abstractmethod
    def save_weights(self, folder: Path) -> None:
        """As a checkpoint does: with no card, and no push."""

    @abstractmethod
    def load_weights(self, checkpoint: Path) -> None: ...

    @abstractmethod
    def recipe(self) -> list[object]:
        """The optimizer and the losses that the user gave, by name."""

    @abstractmethod
    def train_twin(self, lesson: Lesson) -> int:
        """Train another model with the user's loss and optimizer. Returns the steps taken."""

    @abstractmethod
    def release(self) -> None:
        """Free what the engine holds."""
