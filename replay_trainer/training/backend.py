"""What a run needs from its trainer: `Trainer`, `SFTTrainer`, `DPOTrainer` and so on.

`trainers/backends` implements it for each, and is the only code that uses their private names.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar, cast

import torch
from torch.utils.data import DataLoader, Dataset
from transformers import Trainer, TrainerCallback, TrainingArguments

from replay_trainer.data.batching import ForwardPass, batch_size_of
from replay_trainer.data.columns import Row
from replay_trainer.data.model_kinds import is_contrastive
from replay_trainer.data.rows import Part, RowSet
from replay_trainer.data.sources import Collator, Inputs, Source, Truncation
from replay_trainer.data.templates import tokenizer_at
from replay_trainer.data.tokenizing import Encoder, Processor
from replay_trainer.distributed import Ranks
from replay_trainer.distributed.engine import Engine
from replay_trainer.files import PRIVATE_FOLDER
from replay_trainer.inference.features import FeatureMaker
from replay_trainer.inference.runner import Runner
from replay_trainer.models.location import Location
from replay_trainer.scoped import evaluating, private_rng
from replay_trainer.training.base_model import BaseModel
from replay_trainer.training.fused_loss import FusedLoss

SUPPORTED_PARENTS = "TRL's SFT, DPO, KTO, GRPO, RLOO and reward trainers"


@dataclass(frozen=True)
class HelperTraining:
    """A job that trains another model, such as RoD's specialist, with the user's loss and optimizer.

    Attributes:
        rate: Returns the factor on the learning rate at a step.
        keep: Called with the trained model while the engine still holds its weights.
    """

    model: torch.nn.Module
    rows: Dataset[Row]
    steps: int
    rate: Callable[[int], float]
    callback: TrainerCallback
    keep: Callable[[torch.nn.Module], None]


class TrainerBackend(ABC):
    """The interface between a run and its trainer.

    A backend is created before the trainer's `__init__` runs, so most trainer attributes are missing at first.
    """

    always_keeps_own_batches: ClassVar[bool] = False
    has_logits: ClassVar[bool] = True
    scores_eval_rows: ClassVar[bool] = True
    compares_rows: ClassVar[bool] = True  # If it couples rows, whether a batch of one row teaches nothing.

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.wants_whole_batches = False  # The user has said that the loss couples rows.
        self.template_time: str | None = None  # The fixed date for chat templates that print the date.
        # Sets `template_time`. None if no option is on.
        self.fix_template_date: Callable[[Processor | None, TrainingArguments], None] | None = None
        self.truncations: list[Truncation] = []
        self.base = BaseModel()
        self.origins: list[Location] = []  # Where a starting adapter came from, which the model does not record.
        self.fused_loss: FusedLoss | None = None  # Known from the first step on.

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.trainer)

    @property
    def model(self) -> torch.nn.Module:
        return self.engine.model

    @property
    def base_model(self) -> torch.nn.Module:
        """The model that the run protects: the user's `base_model`, or else `model`. Valid before training."""
        return self.base.of(self.model, self.engine)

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
        batch_loss = self.trainer.compute_loss if self.couples_rows else None
        return Runner(model, encoder, batch_size, ranks or self.ranks, self.trainer.compute_loss_func, batch_loss)

    def log(self, figures: dict[str, float]) -> None:
        """Log extra figures without disturbing the trainer's own logging."""
        # Logging would cancel the step's own log, and in training mode would make TRL flush its running means.
        due = self.trainer.control.should_log
        with evaluating(self.model):
            self.trainer.log(dict(figures))
        self.trainer.control.should_log = due

    def attach(self) -> None:
        """Finish setting up after the trainer's `__init__`. Called only if an option is on."""
        self.engine.check_data_parallel()
        self.engine.adopt(self.model)

    # Rows

    @property
    def couples_rows(self) -> bool:
        """Whether a row's loss depends on the others of its batch."""
        return self.wants_whole_batches or is_contrastive(self.model)

    @property
    def keeps_own_batches(self) -> bool:
        """Whether replay rows get passes of their own, instead of being mixed into the trainer's batches."""
        return self.always_keeps_own_batches or self.couples_rows

    @property
    @abstractmethod
    def unsupported_parent(self) -> str | None:
        """The name of the parent trainer, if its loss reads columns of its own and would fail on replay rows."""

    def check_mixes_rows(self, user: str, remedy: str) -> None:
        """Raise if the trainer keeps its own batches, for a feature that handles new rows one by one.

        Args:
            user: The name of that feature, for the message.
            remedy: What the message tells the user to do.
        """
        if self.keeps_own_batches:
            cause = "its loss couples a batch's rows" if self.couples_rows else "it keeps its own batches and loss"
            raise ValueError(f"{user} cannot work with this {type(self.trainer).__name__}: {cause}. {remedy}.")

    def check_rows_stand_alone(self, user: str, remedy: str) -> None:
        """Raise if the loss couples a batch's rows. The arguments are those of `check_mixes_rows`."""
        if self.couples_rows:
            self.check_mixes_rows(user, remedy)

    def rows_in(self, inputs: Inputs) -> int:
        """Return the number of rows in one of the trainer's own batches."""
        return batch_size_of(inputs)

    def planned_steps(self) -> int:
        """Return the run's number of optimizer steps, if it uses the trainer's own loader."""
        if self.args.max_steps > 0:
            return self.args.max_steps
        with private_rng(0):
            steps = math.ceil(len(self.parent_dataloader()) / self.args.gradient_accumulation_steps)
        return math.ceil(self.args.num_train_epochs * steps)

    @abstractmethod
    def parent_dataloader(self) -> DataLoader: ...

    def target_rows(self, rows: RowSet) -> RowSet | None:
        """Return an `eval_dataset`'s rows for use as a target slice, or None if they cannot be scored."""
        return rows if self.scores_eval_rows else None

    def original_eval_rows(self, rows: RowSet) -> RowSet:
        """Return an `eval_dataset` as it was before the trainer prepared it."""
        return rows

    @property
    def max_length(self) -> int | None:
        """The most tokens that the trainer keeps of a row, if it has a limit."""
        return getattr(self.args, "max_length", None)

    @property
    def pack_length(self) -> int | None:
        """The length in tokens that rows are packed to, or None without packing."""
        return None

    @property
    @abstractmethod
    def original_train_rows(self) -> RowSet | None:
        """`train_dataset`, before the trainer prepared it."""

    @abstractmethod
    def train_source(self) -> Source: ...

    @abstractmethod
    def replay_source(self, part: Part, max_length: int | None) -> Source:
        """Tokenize a standardized part, and return it as a source that is ready to collate."""

    @abstractmethod
    def collator(self) -> Collator:
        """Return the user's collator, wrapped to receive only the columns that the trainer would give it."""

    @abstractmethod
    def row_formatter(self) -> Callable[[Row], Row]:
        """Return a function that formats a row with the new data's columns as the trainer would."""

    @abstractmethod
    def collator_reads_row(self) -> Callable[[Row], bool]:
        """Return a test for rows that have the new data's columns and that the user's collator reads directly."""

    @abstractmethod
    def feature_maker(self) -> FeatureMaker:
        """Return a function that turns a held-out row that is not raw text into model inputs."""

    @abstractmethod
    def row_order(self) -> Sequence[int]:
        """Return the order of the new rows. It is drawn again each time it is iterated."""

    @property
    @abstractmethod
    def micro_batch_size(self) -> int: ...

    @abstractmethod
    def on_device(self, inputs: Inputs) -> Inputs: ...

    # Training

    @property
    @abstractmethod
    def checkpoints_activations(self) -> bool: ...

    @property
    def reference_model(self) -> torch.nn.Module | None:
        """The trainer's own frozen reference model, if it has one. It may differ from the starting model."""
        return None

    @abstractmethod
    def begin(self, may_use_fast_path: bool, may_join_passes: bool) -> None:
        """Prepare for training, once the engine holds the model.

        Args:
            may_use_fast_path: Whether rows may be grouped by length, and the loss computed without the full logits.
            may_join_passes: Whether replay rows may run within a pass of new rows, where methods do not see them.
        """

    def fused_loss_for(self, batch: ForwardPass) -> FusedLoss | None:
        """Return the fused loss if this pass uses it, in place of the trainer's own."""
        return self.fused_loss

    @abstractmethod
    def unlogged_pass(self, batch: ForwardPass) -> None:
        """Accumulate the gradient of the trainer's loss on a pass, times its share. Call it before a step."""

    @abstractmethod
    def save_weights(self, folder: Path) -> None:
        """Save the weights as a checkpoint does, with no model card and no push."""

    @abstractmethod
    def load_weights(self, checkpoint: Path) -> None: ...

    @abstractmethod
    def recipe(self) -> list[object]:
        """Return the names of the optimizer and the losses that the user gave, for cache keys."""

    @abstractmethod
    def train_helper(self, job: HelperTraining) -> int:
        """Train another model with the user's loss and optimizer. Returns the steps taken."""

    @abstractmethod
    def release(self) -> None:
        """Free what the engine holds."""
