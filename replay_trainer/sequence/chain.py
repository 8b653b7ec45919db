"""One model's way through the tasks, in one folder. A baseline is a chain of its own."""

import time
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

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
from replay_trainer.run.template_clock import run_time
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


class TaskChain:
    """All ranks call each method together, and share the folder."""

    def __init__(
        self,
        folder: Path,
        record: Record,
        choices: SequenceOptions,
        models: SequenceModels,
        args: TrainingArguments,
        ranks: Ranks,
    ) -> None:
        self.folder, self.record, self.choices, self.models = folder, record, choices, models
        self.args, self.ranks = args, ranks

    @property
    def _folders(self) -> list[Path]:
        return [self.folder / name for name in self.record.names]

    def begin(self, task: ReadTask, tests: dict[str, Slice], tasks: list[ReadTask]) -> "TaskRun":
        """Everything short of training. `tasks` are those still to be trained, for the labels that they bring."""
        args = replace(self.args, output_dir=str(self.folder / task.name))
        set_seed(args.seed)
        done, stands_alone = self.record.tasks, self.choices.sequence.adapter_per_task
        model = (
            self.models.after(done[-1], self._folders[-1], args)
            if done and not stands_alone
            else self.models.first(args)
        )
        start = TaskStart(name=task.name, model=model, args=args, earlier=self._folders)
        labels = all_labels = None
        if is_classifier(model):
            known = (done[-1].labels if done else labels_of(model)) or []
            labels = all_labels = with_labels(known, task.labels(), is_untrained=not (done or self.models.adapter))
            for later in tasks:
                all_labels = with_labels(all_labels, later.labels(), is_untrained=False)
            start.will_grow = all_labels != labels
            start.known_classes = len(known) if done and labels != known and not stands_alone else None
            grow(model, labels)
        buffer = self._buffer(args.seed)
        setup = self.choices.for_task(start, buffer)
        trainer = self._trainer(task, start, setup)
        backend = trainer._replay.backend
        filler = None if buffer is None else BufferFiller(backend, buffer, backend.new_source())
        scorer = Scorer(backend, tests, all_labels, trainer.replay_config.retention_batch_size)
        return TaskRun(self, task, trainer, scorer, labels, filler, setup.methods)

    def _trainer(self, task: ReadTask, start: TaskStart, setup: TaskSetup) -> ReplayMixin:
        states = self.record.tasks[-1].methods if self.record.tasks else {}
        kept = (start.earlier or [self.folder])[-1] / PRIVATE_FOLDER
        for name, method in setup.methods.items():
            start.earlier_state = load_method(states[name], name, kept, None, self.ranks) if name in states else None
            method.on_task_start(start)
        options: dict[str, Any] = dict(setup.options)
        if options.get("processing_class") is None:
            options["processing_class"] = self.models.tokenizer(self._folders)
        date = run_time(options["processing_class"], start.args, None, self.models.root / PRIVATE_FOLDER)
        encoder = Encoder.for_model(start.model, tokenizer_at(options["processing_class"], date))
        truncations = _add_rows(task, backend_for(setup.trainer_class).tokenizes_rows, start, encoder, options)
        trainer = setup.trainer_class(model=start.model, args=start.args, **options)
        trainer._replay.backend.truncations += truncations
        trainer._replay.backend.origins = self.models.adapter_origins
        for name, state in states.items():
            check_same_engine(state, name, kept, trainer._replay.backend.engine.name, self.ranks)
        return trainer

    def _buffer(self, seed: int) -> ReplayBuffer | None:
        config = self.choices.sequence
        if not config.buffer_size:
            return None
        if self.record.tasks:
            return ReplayBuffer.load(self._folders[-1] / BUFFER_FILE)
        return ReplayBuffer(config.buffer_size, config.buffer_policy, top_k=config.buffer_top_k, seed=seed)

    def has_checkpoint(self, name: str) -> bool:
        found = any(checkpoints.fault(path) is None for path in (self.folder / name).glob("checkpoint-*"))
        return self.ranks.gather(found)[0]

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
    """TRL tokenizes raw rows itself. For other trainers it is done here, as it is for replay rows."""
    collator, truncations = options.get("data_collator"), []
    is_collated = collator is not None and not start.args.remove_unused_columns  # It may read any columns.
    for argument, given in {"train_dataset": task.train, "eval_dataset": task.validation}.items():
        if given is None:
            continue
        spelled = part_to_trl_format(given, encoder.has_chat_template)
        part = spelled if is_collated or is_tokenized_later else standardize_part(given, training_layout(encoder))
        if is_tokenized_later:
            options[argument] = as_dataset(part)
        elif is_raw(first_row(part)):
            truncations.append(Truncation(f"the task {task.name!r}", encoder.max_length))
            source = tokenized_source(part, start.model, encoder, collator, truncations[-1])  # type: ignore[arg-type]
            options[argument], options["data_collator"] = source.rows, collator or source.collator
        else:
            options[argument] = with_label_ids(part, encoder.label_id).rows
    return truncations[:1]


class TaskRun:
    """One task in one chain."""

    def __init__(
        self,
        chain: TaskChain,
        task: ReadTask,
        trainer: ReplayMixin,
        scorer: Scorer,
        labels: list[str] | None,
        filler: BufferFiller | None,
        carried_methods: dict[str, Method],
    ) -> None:
        self.chain, self.task, self.trainer, self.scorer = chain, task, trainer, scorer
        self.run, self._labels, self._filler = trainer._replay, labels, filler
        self._carried_methods = carried_methods

    def score_earlier_models(self, with_start: bool) -> None:
        """On the tasks that they have no score on: at first all, and later those that were added since."""
        chain, record, names = self.chain, self.chain.record, list(self.scorer.suite.slices)
        if with_start and (missing := [name for name in names if name not in record.base]):
            record.base |= self.scorer.means(self.scorer.score(missing, chain.models.first()))
        for last in record.tasks[-1:]:
            if missing := [name for name in names if name not in last.scores]:
                model = chain.models.after(last, chain.folder / last.name)
                last.scores |= self.scorer.means(self.scorer.score(missing, model))
        chain.save()
        users = self.run.plan.options.methods
        if (monitor := self.run.context.monitor) and any(overrides(method, "on_task_start") for method in users):
            # They may have changed the model in hand, which as the base would hide the damage.
            goes_on = record.tasks and not chain.choices.sequence.adapter_per_task
            model = (
                chain.models.after(record.tasks[-1], chain.folder / record.names[-1])
                if goes_on
                else chain.models.first()
            )
            with self.run.backend.engine.ready_to_score(model) as ready:
                monitor.score_base(model=ready)

    def train(self) -> TrainedTask:
        """From the task's last whole checkpoint, if it has one. The result is not saved yet."""
        trainer, chain, folder = self.trainer, self.chain, self.run.backend.output_dir
        start = time.perf_counter()
        if (resumes := chain.has_checkpoint(self.task.name)) and chain.ranks.index == 0:
            warnings.warn(
                f"The task {self.task.name!r} resumes from its checkpoint, with that one's learning rate. To start it "
                f"afresh, delete {folder}.",
                stacklevel=2,
            )
        trainer.train(resumes)
        if self._filler:
            self._filler.add_task(self.task.name)
            with chain.ranks.together():
                if chain.ranks.index == 0:
                    self._filler.buffer.save(folder / BUFFER_FILE)
        seconds = time.perf_counter() - start
        own_model = {task.name: task for task in chain.record.tasks if chain.choices.sequence.adapter_per_task}
        self.scores = self.scorer.score([name for name in self.scorer.suite.slices if name not in own_model])
        for name, earlier in own_model.items():
            self.scores |= self.scorer.score([name], chain.models.after(earlier, chain.folder / name))
        name, means = self.task.name, self.scorer.means(self.scores)
        test = self.scorer.fingerprints[name]
        states = save_methods(folder / PRIVATE_FOLDER, self._carried_methods, self.run.backend)
        return TrainedTask(
            name, self.task.fingerprint, test, self._labels, seconds, means, self.scores[name].values, states
        )

    def finish(self, trained: TrainedTask) -> None:
        """The record is written last, so a failure before it leaves the earlier tasks as they were."""
        self.trainer.save_model()
        self.run.backend.engine.wait_for_all()
        self.chain.record.tasks.append(trained)
        self.chain.save()
        self.release()

    def release(self) -> None:
        self.run.backend.release()
        vars(self).clear()
        free_memory()
