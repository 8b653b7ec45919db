"""Trains one model through the tasks, in one folder. Each baseline has a runner of its own."""

import time
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments, set_seed

from replay_trainer.data.rows import as_dataset, first_row
from replay_trainer.data.sources import Truncation, tokenized_source
from replay_trainer.data.standardizing import part_to_trl_format, standardize_part, training_layout
from replay_trainer.data.templates import tokenizer_at
from replay_trainer.data.tokenizing import Encoder, is_raw
from replay_trainer.distributed import Ranks
from replay_trainer.distributed.copies import free_memory
from replay_trainer.evaluate.slices import Slice
from replay_trainer.files import PRIVATE_FOLDER, remove_folder
from replay_trainer.methods.base import Method, overrides
from replay_trainer.methods.context import TaskStart
from replay_trainer.replay.buffer import ReplayBuffer
from replay_trainer.replay.buffer_policy import BUFFER_FILE, BufferFiller
from replay_trainer.run.resuming import save_methods
from replay_trainer.run.template_clock import pin_template_time
from replay_trainer.sequence.labels import grow, is_classifier, labels_of, with_labels
from replay_trainer.sequence.models import SequenceModels
from replay_trainer.sequence.record import Record, TrainedTask
from replay_trainer.sequence.scoring import Scorer
from replay_trainer.sequence.settings import SequenceOptions, TaskSetup
from replay_trainer.sequence.tasks import ReadTask, with_label_ids
from replay_trainer.trainers.backends import backend_for
from replay_trainer.trainers.mixin import ReplayMixin
from replay_trainer.training import checkpoints
from replay_trainer.training.state import check_same_engine, load_method


class SequenceRunner:
    """Sets up each task from the results of the earlier ones.

    All ranks must call each method together, and must share the folder.
    """

    def __init__(
        self,
        folder: Path,
        record: Record,
        options: SequenceOptions,
        models: SequenceModels,
        args: TrainingArguments,
        ranks: Ranks,
    ) -> None:
        self.folder = folder
        self.record = record
        self.options = options
        self.models = models
        self.args = args
        self.ranks = ranks

    @property
    def _folders(self) -> list[Path]:
        return [self.folder / name for name in self.record.names]

    def starting_model(self, args: TrainingArguments | None = None) -> torch.nn.Module:
        """Load the model that the next task starts from. With `args`, an adapter is trainable."""
        if self.record.tasks and not self.options.sequence.adapter_per_task:
            return self.models.after(self.record.tasks[-1], self._folders[-1], args)
        return self.models.first(args)

    def begin(self, task: ReadTask, tests: dict[str, Slice], tasks: list[ReadTask]) -> "TaskRun":
        """Load a task's model and make its trainer, without training.

        Args:
            task: The task to train next.
            tests: Every task's test slice, by name.
            tasks: The tasks still to be trained, for the labels that they will add to a classifier.
        """
        args = replace(self.args, output_dir=str(self.folder / task.name))
        set_seed(args.seed)
        done = self.record.tasks
        model = self.starting_model(args)
        start = TaskStart(name=task.name, model=model, args=args, earlier=self._folders)
        labels = all_labels = None
        if is_classifier(model):
            known = (done[-1].labels if done else labels_of(model)) or []
            labels = all_labels = with_labels(known, task.labels(), is_untrained=not (done or self.models.adapter))
            for later in tasks:
                all_labels = with_labels(all_labels, later.labels(), is_untrained=False)
            start.will_grow = all_labels != labels
            adds_classes = bool(done) and labels != known and not self.options.sequence.adapter_per_task
            start.known_classes = len(known) if adds_classes else None
            grow(model, labels)
        buffer = self._buffer(args.seed)
        setup = self.options.for_task(start, buffer)
        trainer = self._trainer(task, start, setup)
        backend = trainer._replay.backend
        filler = None if buffer is None else BufferFiller(backend, buffer, backend.train_source())
        scorer = Scorer(backend, tests, all_labels, trainer.replay_config.retention_batch_size)
        return TaskRun(self, task, trainer, scorer, labels, filler, setup.methods)

    def _trainer(self, task: ReadTask, start: TaskStart, setup: TaskSetup) -> ReplayMixin:
        """Give the methods their state from the last task, call their `on_task_start`, and make the trainer."""
        states = self.record.tasks[-1].methods if self.record.tasks else {}
        state_folder = (start.earlier or [self.folder])[-1] / PRIVATE_FOLDER
        for name, method in setup.methods.items():
            start.earlier_state = (
                load_method(states[name], name, state_folder, None, self.ranks) if name in states else None
            )
            method.on_task_start(start)
        kwargs: dict[str, Any] = dict(setup.options)
        if kwargs.get("processing_class") is None:
            kwargs["processing_class"] = self.models.tokenizer(self._folders)
        date = pin_template_time(kwargs["processing_class"], start.args, None, self.models.root / PRIVATE_FOLDER)
        encoder = Encoder.for_model(start.model, tokenizer_at(kwargs["processing_class"], date))
        truncations = _add_rows(task, backend_for(setup.trainer_class).tokenizes_rows, start, encoder, kwargs)
        trainer = setup.trainer_class(model=start.model, args=start.args, **kwargs)
        trainer._replay.backend.truncations += truncations
        trainer._replay.backend.origins = self.models.adapter_origins
        for name, state in states.items():
            check_same_engine(state, name, state_folder, trainer._replay.backend.engine.name, self.ranks)
        return trainer

    def _buffer(self, seed: int) -> ReplayBuffer | None:
        """Return the buffer that the last task left, a new one for the first task, or None if there is no buffer."""
        config = self.options.sequence
        if not config.buffer_size:
            return None
        if self.record.tasks:
            return ReplayBuffer.load(self._folders[-1] / BUFFER_FILE)
        return ReplayBuffer(config.buffer_size, config.buffer_policy, top_k=config.buffer_top_k, seed=seed)

    def has_checkpoint(self, name: str) -> bool:
        is_complete = any(checkpoints.fault(path) is None for path in (self.folder / name).glob("checkpoint-*"))
        return self.ranks.gather(is_complete)[0]

    def forget_last_task(self) -> None:
        folder = self.folder / self.record.tasks.pop().name
        self.save()
        with self.ranks.together():
            if self.ranks.index == 0:
                remove_folder(folder)

    def save(self) -> None:
        with self.ranks.together():
            if self.ranks.index == 0:
                self.record.save(self.folder)


def _add_rows(
    task: ReadTask, is_tokenized_later: bool, start: TaskStart, encoder: Encoder, options: dict[str, Any]
) -> list[Truncation]:
    """Put the task's datasets in `options`, the trainer's arguments, and return the training rows' truncation counts.

    TRL tokenizes raw rows itself. For other trainers that is done here, as it is for replay rows.
    """
    collator = options.get("data_collator")
    truncations = []
    is_collated = collator is not None and not start.args.remove_unused_columns  # It may read any columns.
    for argument, original in {"train_dataset": task.train, "eval_dataset": task.validation}.items():
        if original is None:
            continue
        trl_part = part_to_trl_format(original, encoder.has_chat_template)
        part = trl_part if is_collated or is_tokenized_later else standardize_part(original, training_layout(encoder))
        if is_tokenized_later:
            options[argument] = as_dataset(part)
        elif is_raw(first_row(part)):
            truncations.append(Truncation(f"the task {task.name!r}", encoder.max_length))
            source = tokenized_source(part, start.model, encoder, collator, truncations[-1])  # type: ignore[arg-type]
            options[argument] = source.rows
            options["data_collator"] = collator or source.collator
        else:
            options[argument] = with_label_ids(part, encoder.label_id).rows
    return truncations[:1]


class TaskRun:
    """The training and scoring of one task by one runner."""

    def __init__(
        self,
        runner: SequenceRunner,
        task: ReadTask,
        trainer: ReplayMixin,
        scorer: Scorer,
        labels: list[str] | None,
        filler: BufferFiller | None,
        carried_methods: dict[str, Method],
    ) -> None:
        self.runner = runner
        self.task = task
        self.trainer = trainer
        self.scorer = scorer
        self.run = trainer._replay
        self._labels = labels
        self._filler = filler
        self._carried_methods = carried_methods

    def score_earlier_models(self, with_start: bool) -> None:
        """Score the last task's model, and with `with_start` the starting model, on tasks that they have no score on.

        At first those are all the tasks, and later the ones that were added since.
        """
        runner = self.runner
        record = runner.record
        names = list(self.scorer.suite.slices)
        if with_start and (missing := [name for name in names if name not in record.base]):
            record.base |= self.scorer.means(self.scorer.score(missing, runner.models.first()))
        if record.tasks:
            last = record.tasks[-1]
            if missing := [name for name in names if name not in last.scores]:
                model = runner.models.after(last, runner.folder / last.name)
                last.scores |= self.scorer.means(self.scorer.score(missing, model))
        runner.save()
        monitor = self.run.context.monitor
        if monitor and any(overrides(method, "on_task_start") for method in self.run.plan.options.methods):
            # The user's methods may have changed the trainer's model, and scoring that as the base would hide damage.
            with self.run.backend.engine.ready_to_score(runner.starting_model()) as ready:
                monitor.score_base(model=ready)

    def train(self) -> TrainedTask:
        """Train the task, from its last complete checkpoint if any, and score it. `finish` saves the result."""
        trainer, runner, folder = self.trainer, self.runner, self.run.backend.output_dir
        start = time.perf_counter()
        resumes = runner.has_checkpoint(self.task.name)
        if resumes and runner.ranks.index == 0:
            warnings.warn(
                f"The task {self.task.name!r} resumes from its checkpoint, at the learning rate stored there. "
                f"To start it afresh, delete {folder}.",
                stacklevel=2,
            )
        trainer.train(resumes)
        if self._filler:
            self._filler.add_task(self.task.name)
            with runner.ranks.together():
                if runner.ranks.index == 0:
                    self._filler.buffer.save(folder / BUFFER_FILE)
        seconds = time.perf_counter() - start
        # With an adapter for each task, an earlier task is scored with its own adapter.
        with_own_adapter = {task.name: task for task in runner.record.tasks if runner.options.sequence.adapter_per_task}
        self.scores = self.scorer.score([name for name in self.scorer.suite.slices if name not in with_own_adapter])
        for name, earlier in with_own_adapter.items():
            self.scores |= self.scorer.score([name], runner.models.after(earlier, runner.folder / name))
        name = self.task.name
        means = self.scorer.means(self.scores)
        test = self.scorer.fingerprints[name]
        states = save_methods(folder / PRIVATE_FOLDER, self._carried_methods, self.run.backend)
        return TrainedTask(
            name, self.task.fingerprint, test, self._labels, seconds, means, self.scores[name].values, states
        )

    def finish(self, trained: TrainedTask) -> None:
        """Save the model and then the record, so that a failure in between leaves the earlier tasks as they were."""
        self.trainer.save_model()
        self.run.backend.engine.wait_for_all()
        self.runner.record.tasks.append(trained)
        self.runner.save()
        self.release()

    def release(self) -> None:
        """Free the trainer and its model. This object cannot be used afterwards."""
        self.run.backend.release()
        vars(self).clear()
        free_memory()
