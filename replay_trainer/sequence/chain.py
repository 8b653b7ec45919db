"""One model's way through the tasks, in one folder. A baseline is a chain of its own."""

import time
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import set_seed

from replay_trainer.data.buffer import ReplayBuffer
from replay_trainer.data.formats import Encoder, is_raw
from replay_trainer.data.rows import as_dataset, first_row
from replay_trainer.data.sources import Truncation, tokenized_source
from replay_trainer.data.standardizing import for_training, respelled_part, training_layout
from replay_trainer.data.templates import tokenizer_at
from replay_trainer.distributed import Ranks, trainable_shapes
from replay_trainer.distributed.copies import free_memory
from replay_trainer.evaluate.slices import Slice
from replay_trainer.files import PRIVATE_FOLDER, remove_folder
from replay_trainer.methods.columns import add_column, fold
from replay_trainer.methods.growing import grow, is_classifier, labels_of, padded_rows, with_labels
from replay_trainer.methods.importance import Importance
from replay_trainer.sequence.carrying import Method
from replay_trainer.sequence.models import Models
from replay_trainer.sequence.record import Record, Trained
from replay_trainer.sequence.scoring import Scorer
from replay_trainer.sequence.tasks import ReadTask, with_label_ids
from replay_trainer.trainers import checkpoints, upstream
from replay_trainer.trainers.buffering import BUFFER_FILE, Keeper
from replay_trainer.trainers.mixing import new_source
from replay_trainer.trainers.penalizing import RECORDED_FILE
from replay_trainer.trainers.template_clock import run_time


class Chain:
    """All ranks call each method together, and share the folder."""

    def __init__(self, folder: Path, record: Record, method: Method, models: Models, args: Any, ranks: Ranks) -> None:
        self.folder, self.record, self.method, self.models = folder, record, method, models
        self.args, self.ranks = args, ranks

    @property
    def _folders(self) -> list[Path]:
        return [self.folder / name for name in self.record.names]

    def begin(self, task: ReadTask, tests: dict[str, Slice], tasks: list[ReadTask]) -> "Turn":
        """Everything short of training. `tasks` are those still to be trained, for the labels that they bring."""
        args = replace(self.args, output_dir=str(self.folder / task.name))
        set_seed(args.seed)
        done, rank = self.record.tasks, self.method.sequence.column_rank
        model = self.models.after(done[-1], self._folders[-1], args) if done and not rank else self.models.first()
        labels = all_labels = known = None
        if is_classifier(model):
            known = done[-1].labels if done else labels_of(model)
            labels = all_labels = with_labels(known or [], task.labels(), is_untrained=not done)
            for later in tasks:
                all_labels = with_labels(all_labels, later.labels(), is_untrained=False)
            if all_labels != labels and self.method.config.teacher_top_k:
                raise ValueError("teacher_top_k cannot follow a classifier whose labels grow. Drop it.")
            grow(model, labels)
        has_grown = bool(done and labels != known)
        importance = self._importance(model, Path(args.output_dir), has_grown)
        if rank:
            model = add_column(model, rank, self._folders, args)
        buffer = self._buffer(args.seed)
        cls, options = self.method.for_task(not done, buffer, importance)
        if options.get("processing_class") is None:
            options["processing_class"] = self.models.tokenizer(self._folders)
        date = run_time(options["processing_class"], args, self.method.config, self.models.root / PRIVATE_FOLDER)
        encoder = Encoder.for_model(model, tokenizer_at(options["processing_class"], date))
        truncations = self._add_rows(task, cls, model, encoder, options, args)
        trainer = cls(model=model, args=args, **options)
        trainer._replay.turn_on()
        trainer._replay.truncations += truncations
        if has_grown and trainer._replay.distiller and not rank:
            trainer._replay.distiller.known_classes = len(known or ())
        keeper = None if buffer is None else Keeper(trainer, buffer, new_source(trainer))
        return Turn(self, task, trainer, Scorer(trainer, tests, all_labels), labels, keeper)

    def _buffer(self, seed: int) -> ReplayBuffer | None:
        config = self.method.sequence
        if not config.buffer_size:
            return None
        if self.record.tasks:
            return ReplayBuffer.load(self._folders[-1] / BUFFER_FILE)
        return ReplayBuffer(config.buffer_size, config.buffer_policy, top_k=config.buffer_top_k, seed=seed)

    def _importance(self, model: Any, folder: Path, has_grown: bool) -> Path | None:
        """The last task's. A new class's weights have none."""
        if not (self.record.tasks and self.method.carries_importance):
            return None
        recorded, grown = self._folders[-1] / RECORDED_FILE, folder / PRIVATE_FOLDER / "earlier_importance.safetensors"
        if not has_grown:
            return recorded
        shapes = trainable_shapes(model)
        with self.ranks.together():
            if self.ranks.index == 0:
                found = Importance.load(recorded)
                changed = [name for name, values in found.values.items() if values.shape != shapes.get(name)]
                found.values |= {name: padded_rows(found.values[name], shapes[name][0]) for name in changed}
                heads = tuple(name.rsplit(".", 1)[0].split(".modules_to_save")[0] for name in changed)
                found.samples = {name: values for name, values in found.samples.items() if not name.startswith(heads)}
                found.save(grown)
        return grown

    def _add_rows(
        self, task: ReadTask, cls: type, model: Any, encoder: Encoder, options: dict[str, Any], args: Any
    ) -> list[Truncation]:
        """TRL tokenizes raw rows itself. For other trainers it is done here, as it is for replay rows."""
        collator, truncations = options.get("data_collator"), []
        is_collated = collator is not None and not args.remove_unused_columns  # It may read any columns.
        for argument, given in {"train_dataset": task.train, "eval_dataset": task.validation}.items():
            if given is None:
                continue
            spelled = respelled_part(given, encoder.has_chat_template)
            part = (
                spelled if is_collated or upstream.is_sft_class(cls) else for_training(given, training_layout(encoder))
            )
            if upstream.is_sft_class(cls):
                options[argument] = as_dataset(part)
            elif is_raw(first_row(part)):
                truncations.append(Truncation(f"the task {task.name!r}", encoder.max_length))
                source = tokenized_source(part, model, encoder, collator, truncations[-1])  # type: ignore[arg-type]
                options[argument], options["data_collator"] = source.rows, collator or source.collator
            else:
                options[argument] = with_label_ids(part, encoder.label_id).rows
        return truncations[:1]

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


class Turn:
    """One task in one chain."""

    def __init__(
        self, chain: Chain, task: ReadTask, trainer: Any, scorer: Scorer, labels: Any, keeper: Keeper | None
    ) -> None:
        self.chain, self.task, self.trainer, self.scorer = chain, task, trainer, scorer
        self._labels, self._keeper = labels, keeper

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

    def train(self) -> Trained:
        """From the task's last whole checkpoint, if it has one. The result is not saved yet."""
        trainer, chain, folder = self.trainer, self.chain, Path(self.trainer.args.output_dir)
        start = time.perf_counter()
        if (resumes := chain.has_checkpoint(self.task.name)) and chain.ranks.index == 0:
            warnings.warn(
                f"The task {self.task.name!r} resumes from its checkpoint, with that one's learning rate. To start it "
                f"afresh, delete {folder}.",
                stacklevel=2,
            )
        trainer.train(resumes)
        if chain.method.sequence.column_rank:
            fold(trainer.model)
        if self._keeper:
            self._keeper.add_task(self.task.name)
            with chain.ranks.together():
                if chain.ranks.index == 0:
                    self._keeper.buffer.save(folder / BUFFER_FILE)
        seconds = time.perf_counter() - start
        own_column = {task.name: task for task in chain.record.tasks if chain.method.sequence.column_rank}
        self.scores = self.scorer.score([name for name in self.scorer.suite.slices if name not in own_column])
        for name, earlier in own_column.items():
            self.scores |= self.scorer.score([name], chain.models.after(earlier, chain.folder / name))
        name, means = self.task.name, self.scorer.means(self.scores)
        test = self.scorer.fingerprints[name]
        return Trained(name, self.task.fingerprint, test, self._labels, seconds, means, self.scores[name].values)

    def finish(self, trained: Trained) -> None:
        """The record is written last, so a failure before it leaves the earlier tasks as they were."""
        self.trainer.save_model()
        self.trainer.accelerator.wait_for_everyone()
        self.chain.record.tasks.append(trained)
        self.chain.save()
        self.release()

    def release(self) -> None:
        upstream.release(self.trainer)
        vars(self).clear()
        free_memory()
