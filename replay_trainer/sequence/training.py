"""`train_sequence` trains the tasks in order, along with any baselines."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import PreTrainedModel, TrainingArguments

from replay_trainer.distributed import Ranks, ranks_of
from replay_trainer.evaluate.slices import Slice
from replay_trainer.files import PRIVATE_FOLDER, PathLike
from replay_trainer.methods.base import Method, check_can_run, check_methods
from replay_trainer.methods.config import ReplayConfig, RoDConfig, SequenceConfig
from replay_trainer.report.report import Report
from replay_trainer.sequence.models import SequenceModels, describe_start, is_same_start, save_start
from replay_trainer.sequence.record import Record
from replay_trainer.sequence.reporting import report_amender, sequence_result
from replay_trainer.sequence.runner import SequenceRunner, TaskRun
from replay_trainer.sequence.settings import SequenceOptions
from replay_trainer.sequence.tasks import ReadTask, Task, load_test, read_tasks, save_test
from replay_trainer.trainers.mixin import ReplayMixin
from replay_trainer.trainers.rod import RoDTrainer
from replay_trainer.trainers.standard import ReplayTrainer
from replay_trainer.training.backend import TrainerBackend

AUTO_BUFFER_SIZE = 512
_REPORT_FILE, _TEST_FILE = f"{PRIVATE_FOLDER}/report.json", f"{PRIVATE_FOLDER}/test.json"


def train_sequence(
    model: PreTrainedModel | PeftModel | PathLike | None,
    tasks: Sequence[Task],
    args: TrainingArguments,
    *,
    replay_config: ReplayConfig | None = None,
    sequence_config: SequenceConfig | None = None,
    trainer_class: type | None = None,
    replay_dataset: object = None,
    model_init_kwargs: dict[str, Any] | None = None,
    methods: Sequence[Method] | None = None,
    **trainer_kwargs: object,
) -> Report:
    """Train the tasks in order, score all of them after each, and return the last one's report.

    Each task's model and card go in `args.output_dir`, under its name. Tasks that the folder already has are not
    trained again, so the same call resumes, and a call with another task adds it.

    Args:
        model: A Hub id, a folder or a model in memory. If it is a PEFT adapter, the tasks train that further. It
            may be None once the folder has a sequence.
        tasks: In order. Those that the folder has may be left out.
        args: For each task's trainer.
        replay_config: The built-in methods. Its replay settings apply to the buffer.
        sequence_config: The buffer, the columns and the baselines.
        trainer_class: By default, the one for these `args` and this `replay_config`.
        replay_dataset: General rows, to replay in every task beside the buffer.
        model_init_kwargs: For `from_pretrained`. By default `SFTConfig`'s.
        methods: `Method` objects of your own, for every task.
        trainer_kwargs: For each trainer, such as `processing_class`, `data_collator` or `retention_dataset`.

    Returns:
        The last task's report. Its `sequence` has the score on each task after each task.
    """
    if not isinstance(args, TrainingArguments):
        raise TypeError(f"args must be TrainingArguments or an SFTConfig, not {type(args).__name__}.")
    cls = trainer_class or _default_class(args, replay_config)
    if not (isinstance(cls, type) and issubclass(cls, ReplayMixin)):
        raise TypeError("trainer_class must be one of this package's trainers, or a subclass of ReplayMixin.")
    config, sequence = cls._checked_config(replay_config), sequence_config or SequenceConfig()
    root = Path(args.output_dir or "").expanduser()
    methods = check_methods(methods)
    config = config.with_auto_decided(bool(methods) or _says_how(sequence, root))
    if config.auto and sequence.buffer_size is None and not (sequence.adapter_per_task or config.replay_ratio == 0):
        sequence = replace(sequence, buffer_size=AUTO_BUFFER_SIZE)  # Self-replay seldom covers earlier tasks.
    options = SequenceOptions(cls, config, sequence, replay_dataset, methods, trainer_kwargs)
    options.check()
    if args.resume_from_checkpoint:
        raise ValueError("A sequence finds its own checkpoints. Drop resume_from_checkpoint, and make the same call.")
    given = read_tasks(tasks)
    loading = (getattr(args, "model_init_kwargs", None) or {}) | (model_init_kwargs or {})
    loading = {name: value for name, value in loading.items() if value is not None}
    ranks = ranks_of(args)
    # Every task pushes to the one repository.
    changes: dict[str, Any] = {"hub_model_id": args.hub_model_id or root.resolve().name} if args.push_to_hub else {}
    if hasattr(args, "model_init_kwargs"):
        changes["model_init_kwargs"] = None
    args = replace(args, **changes)
    record = _open_record(model, loading, options, root, ranks)
    waiting = _untrained_tasks(given, record, root)
    tests = _test_slices(given, record, root)
    if args.eval_strategy != "no" and (lacking := [task.name for task in waiting if task.validation is None]):
        raise ValueError(f"eval_strategy needs validation rows, which the tasks {lacking} lack. Give them some.")
    main = SequenceRunner(root, record, options, SequenceModels(root, record.start, loading), args, ranks)
    for index, task in enumerate(waiting):
        _train_task(main, task, tests, waiting[index:])
    return Report.load(root / record.names[-1] / _REPORT_FILE)


def _default_class(args: TrainingArguments, config: ReplayConfig | None) -> type[ReplayMixin]:
    if not any(cls.__name__ == "SFTConfig" for cls in type(args).__mro__):
        return RoDTrainer if isinstance(config, RoDConfig) else ReplayTrainer
    from replay_trainer.trainers.sft import ReplaySFTTrainer, RoDSFTTrainer  # TRL is slow to import.

    return RoDSFTTrainer if isinstance(config, RoDConfig) else ReplaySFTTrainer


def _check_engine(backend: TrainerBackend, options: SequenceOptions) -> None:
    """Raise if the engine cannot run the sequence, including the methods that only later tasks turn on."""
    backend.engine.check_saves_whole()
    backend.engine.check_loaded_on_all_ranks("a sequence of tasks")
    for method in options.all_methods:
        check_can_run(method, backend.engine, backend.args)


def _says_how(sequence: SequenceConfig, root: Path) -> bool:
    """Return whether the sequence's settings name a method, or its earlier tasks were trained without a buffer."""
    record = Record.load(root)
    began_without_buffer = bool(record and record.tasks and "buffer_size" not in record.carried)
    return sequence.buffer_size is not None or bool(sequence.adapter_per_task) or began_without_buffer


def _open_record(
    model: PreTrainedModel | PeftModel | PathLike | None,
    loading: dict[str, Any],
    options: SequenceOptions,
    root: Path,
    ranks: Ranks,
) -> Record:
    """Return the folder's record if it matches this call, or a new record if nothing has been trained there."""
    with ranks.together():
        record = Record.load(root)
    if model is None and record is None:
        raise ValueError(f"{root} holds no sequence to go on from. Pass the model to start with.")
    start = record.start if model is None else describe_start(model, loading)  # type: ignore[union-attr]
    carried = options.fixed_settings()
    if "adapter" in start and (options.has_adapter or options.sequence.adapter_per_task):
        setting = options.sequence.adapter_per_task or "lora_rank or peft_config"
        raise ValueError(f"The model has an adapter, which the tasks train further. Drop {setting}, or merge it first.")
    if record and (record.tasks or any(root.glob("*/checkpoint-*"))):
        if not is_same_start(start, record.start):
            raise ValueError(f"{root} holds a sequence from another model. Pass model=None, or another output_dir.")
        if changed := [name for name in carried | record.carried if carried.get(name) != record.carried.get(name)]:
            before = ", ".join(f"{name}={record.carried.get(name)}" for name in changed)
            raise ValueError(f"The sequence in {root} has {before}. Restore that, or use another output_dir.")
        return record
    if model is not None:
        save_start(model, start, root, ranks)
    return Record(start, carried)


def _untrained_tasks(given: list[ReadTask], record: Record, root: Path) -> list[ReadTask]:
    """Return the tasks that are still to be trained, and raise if the others do not match the record."""
    done = {task.name.casefold(): task for task in record.tasks}
    waiting = []
    for task in given:
        if (trained := done.get(task.name.casefold())) is None:
            if task.train is None:
                raise ValueError(f"The task {task.name!r} has no training rows, and {root} does not have it trained.")
            waiting.append(task)
        elif trained.name != task.name or (task.train and task.fingerprint != trained.rows):
            raise ValueError(f"{root} has the task {trained.name!r}, trained on other rows. Give these another name.")
    names = [task.name for task in given]
    if names != [name for name in record.names if name in names] + [task.name for task in waiting]:
        raise ValueError(f"{root} has the tasks {record.names}, in that order. Put new ones after them.")
    return waiting


def _test_slices(given: list[ReadTask], record: Record, root: Path) -> dict[str, Slice]:
    """Return every task's test slice. Those of trained tasks that were not given are loaded from the folder."""
    tests = {task.name: task.test for task in given}
    return {name: tests.get(name) or load_test(name, root / name / _TEST_FILE) for name in record.names} | tests


def _train_task(main: SequenceRunner, task: ReadTask, tests: dict[str, Slice], waiting: list[ReadTask]) -> None:
    """Train one task and its baselines, and save its model and card. The baselines go first, as the card shows them."""
    sequence = main.options.sequence
    if sequence.plain_baseline or sequence.isolated_baseline:
        # Set the task up once and discard it, so that bad input fails before the baselines are trained.
        _begin(main, task, tests, waiting).release()
    plain = _baseline(main, "plain", task, tests, waiting) if sequence.plain_baseline else None
    alone = {}
    if sequence.isolated_baseline:
        for name in [*main.record.names, task.name][1:]:
            isolated = _baseline(main, f"alone/{name}", task if name == task.name else None, {name: tests[name]}, [])
            alone[name] = isolated.tasks[0].scores[name]
    task_run = _begin(main, task, tests, waiting)
    task_run.score_earlier_models(with_start=True)
    trained = task_run.train()
    task_run.run.reporter.amend = report_amender(task_run, sequence_result(task_run, trained, plain, alone))
    with main.ranks.together():
        if main.ranks.index == 0:
            save_test(task.test, main.folder / task.name / _TEST_FILE)
    if not task_run.trainer.args.push_to_hub:  # Pushing creates the card itself.
        task_run.trainer.create_model_card(model_name=task.name)
    task_run.finish(trained)


def _begin(main: SequenceRunner, task: ReadTask, tests: dict[str, Slice], waiting: list[ReadTask]) -> TaskRun:
    """Set a task up, and raise if the engine cannot run it or an earlier task's test slice has changed."""
    task_run = main.begin(task, tests, waiting)
    _check_engine(task_run.run.backend, main.options)
    if changed := [done.name for done in main.record.tasks if done.test != task_run.scorer.fingerprints[done.name]]:
        raise ValueError(f"The test rows or metrics of {changed} have changed, so their scores no longer compare.")
    return task_run


def _baseline(
    main: SequenceRunner, name: str, task: ReadTask | None, tests: dict[str, Slice], waiting: list[ReadTask]
) -> Record:
    """Train `task` in the baseline called `name`, and return the baseline's record. With no task, only load that."""
    folder = main.folder / PRIVATE_FOLDER / name
    with main.ranks.together():
        record = Record.load(folder) or Record(main.record.start, {})
    if task is None:
        return record
    runner = SequenceRunner(
        folder, record, main.options.plain(), main.models, replace(main.args, push_to_hub=False), main.ranks
    )
    # Unless the task resumes, its rows or arguments may have changed since a failure, or it may be another task.
    is_resumed = record.names[-1:] == [task.name] and main.has_checkpoint(task.name)
    if record.tasks and record.names[-1] not in main.record.names and not is_resumed:
        runner.forget_last_task()
    if not is_resumed:
        task_run = runner.begin(task, tests, waiting)
        task_run.score_earlier_models(with_start=False)
        task_run.finish(task_run.train())
    return record
