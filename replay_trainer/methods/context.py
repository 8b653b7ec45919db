"""What a method may touch."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import TrainerState, TrainingArguments

from replay_trainer.cache import Cache
from replay_trainer.data.mixing import NEW
from replay_trainer.data.model_kinds import inner_model
from replay_trainer.data.rows import can_be_read_twice
from replay_trainer.data.sources import Inputs, Source
from replay_trainer.data.tokenizing import Processor
from replay_trainer.distributed.shards import OptimizerShards, Shard
from replay_trainer.distributed.snapshots import Replica
from replay_trainer.evaluate.generation_config import StoppingSettings
from replay_trainer.replay.fixed import FixedReplay
from replay_trainer.replay.sources import ReplayRows, sampled_rows
from replay_trainer.scoped import evaluating, patched, private_rng
from replay_trainer.training.backend import TrainerBackend
from replay_trainer.training.monitor import RetentionMonitor
from replay_trainer.training.policy import BatchPolicy
from replay_trainer.training.state import RunState
from replay_trainer.training.teacher import Teacher


class Context:
    """Given to a method's hooks. With several ranks, all of them must make the same calls in the same order."""

    def __init__(self, backend: TrainerBackend, rows: ReplayRows) -> None:
        self._backend, self._rows, self._teacher = backend, rows, Teacher(backend.engine)
        self._starting: torch.nn.Module | None = None  # Under `model_init`, before the trainer has it.
        self._policy: BatchPolicy | None = None
        self._shards: OptimizerShards | None = None
        self._is_begun = False

    @property
    def model(self) -> torch.nn.Module:
        """The user's model, without DDP's or DeepSpeed's wrapper."""
        return self._backend.model if self._starting is None else self._starting

    @property
    def tokenizer(self) -> Processor | None:
        return self._backend.tokenizer

    @property
    def args(self) -> TrainingArguments:
        return self._backend.args

    @property
    def state(self) -> TrainerState:
        """The trainer's, with `global_step` and `max_steps`."""
        return self._backend.trainer.state

    @property
    def engine(self) -> str:
        """`single`, `ddp`, `zero1`, `zero2`, `zero3` or `fsdp2`."""
        return self._backend.engine.name

    @property
    def shards(self) -> list[Shard]:
        """This rank's part of each trainable parameter, from `setup` on."""
        return list(self._optimizer_shards("The method").by_name.values())

    def _optimizer_shards(self, user: str) -> OptimizerShards:
        if not self._is_begun:
            raise RuntimeError("There are no shards before `setup`, since the engine does not hold the model yet.")
        self._shards = self._shards or self._backend.engine.shards(user)
        return self._shards

    def write_shards(self) -> None:
        """Give the model the shards' weights, after changing them anywhere but in `before_update` or `after_update`."""
        self._backend.engine.write_shards()

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Over all the ranks."""
        return self._backend.ranks.sum(values)

    def batches(self, source: Literal["new", "replay"], rows: int = 256) -> Iterator[Inputs]:
        """Model inputs for about so many rows, one row each, on the device. Every rank gets the same."""
        if source not in ("new", "replay"):
            raise ValueError(f"source must be 'new' or 'replay', not {source!r}.")
        self._backend.check_rows_stand_alone("context.batches", "Read the rows in the method")
        if source == "new":
            self._backend.check_mixes_rows("context.batches('new')", "Ask for 'replay' rows")
        sources, shares = ([self._new_source], [1.0]) if source == "new" else self._rows.replay_sources(rows)
        if not sources:
            raise ValueError("There are no replay rows. Add 'replay_rows' to the method's `needs`, to refuse early.")
        for index, row in sampled_rows(sources, shares, rows, self._backend.data_seed):
            with private_rng(self._backend.data_seed, index, row):
                inputs = sources[index].collator([sources[index].row(row)])
            yield self._backend.on_device(inputs)

    @property
    def _new_source(self) -> Source:
        if isinstance(self._policy, FixedReplay):
            return self._policy.sources[NEW]
        if not can_be_read_twice(self._backend.trainer.train_dataset):
            raise ValueError(
                "Reading train_dataset's rows would use up its stream. Make it a datasets.IterableDataset."
            )
        with private_rng(self._backend.data_seed):
            return self._backend.new_source()

    def teacher(self) -> AbstractContextManager[torch.nn.Module]:
        """`with context.teacher() as model:` runs `base_model`, or else the starting model, without gradient."""
        return self._teacher.running()

    @contextmanager
    def whole_model(self) -> Iterator[torch.nn.Module]:
        """Within `on_start`: the model, unsharded and without dropout, to take gradients of under any engine."""
        if self._is_begun and self._backend.engine.takes_weights:
            raise RuntimeError("The engine has the model by now. Call whole_model in `on_start`.")
        with Replica(self.model, self._backend.engine).of(self.model) as whole, evaluating(whole), torch.enable_grad():
            yield whole

    def cache(self, name: str) -> Cache[Any]:
        """`get(key)` and `put(key, value)` keep JSON, or a dict of NumPy arrays, in `output_dir` between runs."""
        return Cache[Any](self._backend.private_folder / "cache", may_write=self.args.should_save).within(name)

    def log(self, figures: dict[str, float]) -> None:
        """To wherever the trainer logs."""
        self._backend.log({name: float(value) for name, value in figures.items()})


class RunContext(Context):
    """What the package's own methods may touch besides.

    `is_new_start` is false in a further `train()` of the same model. `resumed` is the state in `checkpoint`.
    """

    def __init__(self, backend: TrainerBackend, rows: ReplayRows, monitor: RetentionMonitor | None) -> None:
        super().__init__(backend, rows)
        self.backend, self.rows, self.monitor, self.ranks = backend, rows, monitor, backend.ranks
        self.starting_model = self._teacher
        self.is_new_start = True
        self.checkpoint: Path | None = None
        self.resumed: RunState = {}
        self.checkpoints: list[Path] = []  # Those that this run has written.
        self.notices: list[str] = []

    @property
    def base_model(self) -> torch.nn.Module:
        """Until training begins: the user's `base_model`, or else the starting model. A further run has neither."""
        return self.backend.base.of(self.model, self.backend.engine) if self.is_new_start else self.model

    def check_base(self) -> None:
        self.backend.base.check_tokenizer(self.tokenizer)
        base = None if self.base_model is None else inner_model(self.base_model)
        if self.monitor and base is not None and hasattr(base, "generation_config"):
            with patched(base, generation_config=self.backend.base.generation_config or base.generation_config):
                self.monitor.base_ends = StoppingSettings.of(base, self.monitor.suite.encoder)
        if self.base_model is not self.model:
            self.notices.append(
                "Training was held close to base_model, and not to the model that it started from. That can undo an "
                "earlier tune whose rows were not trained on or replayed."
            )
            if self.ranks.index == 0:
                warnings.warn(
                    "The model is pulled back towards base_model, which undoes an earlier tune unless its rows are in "
                    "train_dataset or replay_dataset. To keep what the starting model has learned, drop base_model.",
                    stacklevel=2,
                )

    @property
    def policy(self) -> BatchPolicy | None:
        return self._policy

    @policy.setter
    def policy(self, policy: BatchPolicy | None) -> None:
        self._policy = policy

    @property
    def replay(self) -> FixedReplay:
        """The policy, for a method that has asked for one that knows its rows."""
        assert isinstance(self._policy, FixedReplay)
        return self._policy

    @property
    def new_sources(self) -> Sequence[Source]:
        return [self._new_source]

    def optimizer_shards(self, user: str) -> OptimizerShards:
        return self._optimizer_shards(user)

    @contextmanager
    def starting_with(self, model: torch.nn.Module) -> Iterator[None]:
        self._starting, self._is_begun = model, False
        try:
            yield
        finally:
            self._starting = None

    def begin(self) -> None:
        """The engine holds the model, perhaps with a new optimizer."""
        self._shards, self._is_begun = None, True
        self._teacher.begin()

    @property
    def is_a_checkpoint(self) -> bool:
        """Whether the model in hand is itself one of the resumed run's checkpoints, and so not where that started."""
        origin = Path(getattr(inner_model(self.model), "name_or_path", "")).resolve()
        is_beside = self.checkpoint is not None and origin.parent == self.checkpoint.resolve().parent
        return is_beside and origin.name.startswith("checkpoint-")

    def check_is_start(self, role: str) -> None:
        """For a role, such as the teacher's, that the checkpoint leaves to the model in hand."""
        if self.is_a_checkpoint and not self.backend.base.is_given:
            raise ValueError(f"The {role} must be the starting model, but this one is itself a checkpoint. Pass that.")

    def identify_teacher(self) -> str:
        """The digest of its weights."""
        if not self.resumed.get("start"):
            self.check_is_start("teacher")
        return self._teacher.identify(self.base_model, self.resumed.get("start"))

    def take_teacher(self, stack: ExitStack) -> None:
        self.identify_teacher()
        self._teacher.take(self.base_model, stack, self.backend.reference_model, self.backend.base.differs)
