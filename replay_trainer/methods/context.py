"""What a method's hooks are given: the `Context` of a run, and the `TaskStart` of a sequence's task."""

import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import TrainerState, TrainingArguments
from transformers.trainer_utils import has_length

from replay_trainer.cache import Cache
from replay_trainer.data.mixing import NEW
from replay_trainer.data.model_kinds import inner_model
from replay_trainer.data.rows import can_be_read_twice
from replay_trainer.data.sources import Inputs, Source
from replay_trainer.data.tokenizing import Processor
from replay_trainer.distributed import is_sharded
from replay_trainer.distributed.shards import OptimizerShards, Shard
from replay_trainer.distributed.snapshots import Replica
from replay_trainer.evaluate.validation import ValidationItems
from replay_trainer.replay.buffer_policy import BufferReplay, fixed_rows_error
from replay_trainer.replay.fixed import FixedReplay
from replay_trainer.replay.sources import ReplayRows, sampled_rows
from replay_trainer.scoped import evaluating, private_rng
from replay_trainer.training.backend import TrainerBackend
from replay_trainer.training.monitor import RetentionMonitor
from replay_trainer.training.overhead import Overhead
from replay_trainer.training.policy import BatchPolicy
from replay_trainer.training.state import MethodState, RunState, load_method
from replay_trainer.training.teacher import Teacher


@dataclass(kw_only=True)
class TaskStart:
    """A task of a sequence, before its trainer is made.

    Attributes:
        name: The task's name.
        model: The model that it will train. A method may put another in its place.
        args: Its training arguments.
        earlier: The folders of the tasks before it, in order.
        earlier_state: The method's own `state_dict` at the end of the previous task, or None.
        has_replay: Whether the task has replay rows.
        protects_nothing: Whether it is the first task, and nothing was named to protect from the start.
        known_classes: How many classes a classifier had, if it has gained some for this task.
        will_grow: Whether a classifier will gain classes in a later task.
    """

    name: str
    model: torch.nn.Module
    args: TrainingArguments
    earlier: list[Path]
    earlier_state: Mapping[str, Any] | None = None
    has_replay: bool = False
    protects_nothing: bool = False
    known_classes: int | None = None
    will_grow: bool = False


class Context:
    """The run, as its methods see it. With several ranks, all of them must make the same calls in the same order.

    Attributes:
        metrics: Numbers that a method puts here join each of the trainer's logs of the loss.
        notices: Sentences that a method puts here go into the report.
        task: In a sequence, the task that is being trained.
        is_new_start: False in a second `train()` of the same model, which keeps the first one's teacher.
        checkpoint: The checkpoint that the run resumes from, if any.
        saved_checkpoints: That one, and those that this run has written.
        ranks: This process's `index`, their `count`, and the collectives `gather` and `sum`.
        backend: The trainer, behind an interface that is the same for all its classes and versions.
        rows: The replay sources, and the means to tokenize or write more.
        monitor: Scores the retention slices, if the run has any.
        overhead: Times the work that protection adds to the steps.
        validation_items: Items like those of the slices that have a budget. The report does not use them.
    """

    def __init__(
        self, backend: TrainerBackend, rows: ReplayRows, monitor: RetentionMonitor | None, task: TaskStart | None
    ) -> None:
        self.backend = backend
        self.ranks = backend.ranks
        self.rows = rows
        self.monitor = monitor
        self.task = task
        self.metrics: dict[str, float] = {}
        self.notices: list[str] = []
        self.validation_items: ValidationItems | None = None
        self.overhead = Overhead(backend)
        self.is_new_start = True
        self.checkpoint: Path | None = None
        self.saved_checkpoints: list[Path] = []

        # The run sets these as it goes.
        self.policy: BatchPolicy | None = None
        self.starting_model = Teacher(backend.engine)
        self.resumed: RunState = {}
        self._resumed_methods: dict[int, tuple[str, MethodState]] = {}  # By each method's `id`.
        self._new_model: torch.nn.Module | None = None  # One that `model_init` has made, until the trainer has it.
        self._has_begun = False
        self._shards: OptimizerShards | None = None

    # The trainer

    @property
    def model(self) -> torch.nn.Module:
        """The user's model, without DDP's or DeepSpeed's wrapper."""
        return self.backend.model if self._new_model is None else self._new_model

    @property
    def tokenizer(self) -> Processor | None:
        return self.backend.tokenizer

    @property
    def args(self) -> TrainingArguments:
        return self.backend.args

    @property
    def state(self) -> TrainerState:
        """The trainer's state, with `global_step` and `max_steps`."""
        return self.backend.trainer.state

    @property
    def steps_per_epoch(self) -> int | None:
        """Optimizer steps in an epoch, from `setup` on. It is None for a stream."""
        loader = self.backend.trainer.callback_handler.train_dataloader
        return math.ceil(len(loader) / self.args.gradient_accumulation_steps) if has_length(loader) else None

    def log(self, figures: dict[str, float]) -> None:
        """Log now, to wherever the trainer logs."""
        self.backend.log({name: float(value) for name, value in figures.items()})

    def cache(self, name: str) -> Cache[Any]:
        """Return a cache in `output_dir`. Its `get(key)` and `put(key, value)` keep JSON, or a dict of NumPy arrays."""
        return Cache[Any](self.backend.private_folder / "cache", may_write=self.args.should_save).within(name)

    # The weights

    @property
    def engine(self) -> str:
        """`single`, `ddp`, `zero1`, `zero2`, `zero3` or `fsdp2`."""
        return self.backend.engine.name

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Return the sum over all the ranks."""
        return self.ranks.sum(values)

    @property
    def shards(self) -> list[Shard]:
        """This rank's part of each trainable parameter, from `setup` on."""
        return list(self.optimizer_shards("The method").by_name.values())

    def optimizer_shards(self, method_name: str) -> OptimizerShards:
        """Return the shards by name, with the parameters' whole `shapes` and the `optimizers` that step them."""
        if not self._has_begun:
            raise RuntimeError("There are no shards before `setup`, since the engine does not hold the model yet.")
        if self._shards is None:
            self._shards = self.backend.engine.shards(method_name)
        return self._shards

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        """The optimizers that step the weights, inside any engine's wrappers, from `setup` on."""
        return self.backend.engine.stepping_optimizers()

    def write_shards(self) -> None:
        """Give the model the shards' weights, after changing them anywhere but in `before_update` or `after_update`."""
        self.backend.engine.write_shards()

    @contextmanager
    def whole_model(self) -> Iterator[torch.nn.Module]:
        """In `on_start`, yield the model unsharded and without dropout, to take gradients of under any engine."""
        if self._has_begun and self.backend.engine.manages_weights:
            raise RuntimeError("The engine has the model by now. Call whole_model in `on_start`.")
        with Replica(self.model, self.backend.engine).of(self.model) as whole, evaluating(whole), torch.enable_grad():
            yield whole

    # The model that the run protects

    def teacher(self) -> AbstractContextManager[torch.nn.Module]:
        """`with context.teacher() as model:` runs `base_model`, or else the starting model, without gradient."""
        return self.starting_model.running()

    @property
    def base_model(self) -> torch.nn.Module:
        """The user's `base_model`, or else the starting model. It is there until `setup`, if `is_new_start`."""
        return self.backend.base.of(self.model, self.backend.engine) if self.is_new_start else self.model

    def base_model_digest(self) -> str:
        """In `on_start`, return a hash of `base_model`. Raise if the resumed run started from other weights."""
        if not self.resumed.get("start"):
            self.check_is_starting_model("teacher")
        return self.starting_model.identify(self.base_model, self.resumed.get("start"))

    @property
    def model_is_checkpoint(self) -> bool:
        """Whether the trainer was given one of the resumed run's checkpoints, and not the model that it began with."""
        origin = Path(getattr(inner_model(self.model), "name_or_path", "")).resolve()
        is_in_run_folder = self.checkpoint is not None and origin.parent == self.checkpoint.resolve().parent
        return is_in_run_folder and origin.name.startswith("checkpoint-")

    @property
    def can_score_base_model(self) -> bool:
        """Whether, in a resumed run and before the checkpoint is loaded, one rank alone can run the base model."""
        return self.backend.base.differs or not (is_sharded(self.model) or self.model_is_checkpoint)

    def check_is_starting_model(self, role: str) -> None:
        """Raise if the model is a checkpoint, and so cannot serve in a `role` such as "teacher"."""
        if self.model_is_checkpoint and not self.backend.base.is_given:
            raise ValueError(f"The {role} must be the starting model, but this one is itself a checkpoint. Pass that.")

    def resumed_state(self, method: object) -> dict[str, Any] | None:
        """Return the method's `state_dict` from the checkpoint, or None. This is for `on_start`, which runs early."""
        if self.checkpoint is None or id(method) not in self._resumed_methods:
            return None
        name, stored = self._resumed_methods[id(method)]
        return load_method(stored, name, self.checkpoint, self.engine, self.ranks)

    # The rows

    def batches(self, source: Literal["new", "replay"], rows: int = 256) -> Iterator[Inputs]:
        """Yield model inputs for about so many rows, one row at a time, on the device. Every rank gets the same."""
        if source not in ("new", "replay"):
            raise ValueError(f"source must be 'new' or 'replay', not {source!r}.")
        self.backend.check_rows_stand_alone("context.batches", "Read the rows in the method")
        if source == "new":
            self.backend.check_mixes_rows("context.batches('new')", "Ask for 'replay' rows")
            sources, shares = [self.new_rows], [1.0]
        else:
            sources, shares = self.rows.replay_sources(rows)
        if not sources:
            raise ValueError("There are no replay rows. Add 'replay_rows' to the method's `needs`, to refuse early.")
        for index, row in sampled_rows(sources, shares, rows, self.backend.data_seed):
            with private_rng(self.backend.data_seed, index, row):
                inputs = sources[index].collator([sources[index].row(row)])
            yield self.backend.on_device(inputs)

    @property
    def new_rows(self) -> Source:
        """`train_dataset`, with its collator."""
        if isinstance(self.policy, FixedReplay) and self.policy.has_own_loader:
            return self.policy.sources[NEW]
        if not can_be_read_twice(self.backend.trainer.train_dataset):
            raise ValueError(
                "Reading train_dataset's rows would use up its stream. Make it a datasets.IterableDataset."
            )
        with private_rng(self.backend.data_seed):
            return self.backend.train_source()

    @property
    def held_out_rows(self) -> Source:
        """A few self-replay rows that are never trained on."""
        if self.rows.held_out is None:
            raise RuntimeError("Rows are held out only with self-replay, for a method that needs 'held_out_rows'.")
        return self.rows.held_out

    @property
    def mixer(self) -> FixedReplay:
        """Draws each step's rows from its `sources`, and has their `loss` weights."""
        if not isinstance(self.policy, FixedReplay):
            raise RuntimeError("The trainer's own loader draws the rows. Add 'mixer' to the method's `needs`.")
        return self.policy

    def check_rows_are_fixed(self, purpose: str) -> None:
        """Raise if the replay rows are a `ReplayBuffer`, which changes during the run."""
        if isinstance(self.policy, BufferReplay):
            raise fixed_rows_error(purpose)

    # For the run, and not for methods

    def _resume(self, checkpoint: Path | None, state: RunState) -> None:
        self.checkpoint = checkpoint
        self.saved_checkpoints = [checkpoint] if checkpoint else []
        self.resumed = state
        self._resumed_methods = {}

    @contextmanager
    def _starting_with(self, model: torch.nn.Module) -> Iterator[None]:
        self._new_model = model
        self._has_begun = False
        self.metrics.clear()
        try:
            yield
        finally:
            self._new_model = None

    def _begin(self) -> None:
        """Note that the engine holds the model, perhaps with a new optimizer."""
        self._shards = None
        self._has_begun = True
        self.starting_model.begin()
