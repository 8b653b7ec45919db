"""Turns a trainer's arguments into a run's methods, replay rows, retention slices and batch policy."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from replay_trainer.config.settings import REPLAY_OR_RETENTION, RETENTION
from replay_trainer.data.columns import Fields
from replay_trainer.data.model_kinds import inner_model
from replay_trainer.data.rows import is_stream
from replay_trainer.evaluate.generation_config import StoppingSettings
from replay_trainer.evaluate.slices import Slice
from replay_trainer.evaluate.validation import ValidationItems
from replay_trainer.methods.base import Method, by_name, check_can_run, needs_of, overrides
from replay_trainer.methods.config import ReplayConfig
from replay_trainer.methods.context import Context, TaskStart
from replay_trainer.replay.added import AddedReplay
from replay_trainer.replay.buffer import ReplayBuffer
from replay_trainer.replay.buffer_policy import fixed_rows_error
from replay_trainer.replay.fixed import FixedReplay
from replay_trainer.replay.sources import PolicyFactory, ReplayRows, split_self_source
from replay_trainer.report.findings import AutoChoices
from replay_trainer.scoped import patched, private_rng
from replay_trainer.training.backend import TrainerBackend
from replay_trainer.training.monitor import RetentionMonitor
from replay_trainer.training.policy import BatchPolicy, TrainerLoaderPolicy


@dataclass(frozen=True)
class Options:
    """The arguments that a trainer was given, beside its parent's.

    Attributes:
        may_add_suite: Whether the standard suite is still to be added, if the run has no retention data and it fits.
        policy_factory: Makes the batch policy for RoD or a live buffer.
        task: In a sequence, the task.
        task_methods: The built-in methods that act between tasks. The sequence makes these, not the run.
        is_default: Whether `config.auto` is on only because the user said nothing about how to protect the model.
        written_rows: The self-replay rows of the run that is resumed, to use in place of new ones.
        auto_choices: What `auto` chose, once it has completed these options.
    """

    config: ReplayConfig
    replay_dataset: object = None
    retention_dataset: list[Slice] | None = None
    may_add_suite: bool = False
    methods: Sequence[Method] = ()
    base_model: object = None
    policy_factory: PolicyFactory | None = None
    task: TaskStart | None = None
    task_methods: Sequence[Method] = ()
    is_default: bool = False
    written_rows: list[Fields] | None = None
    auto_choices: AutoChoices | None = None


class RunPlan:
    """A run's methods and rows. `__init__` reads and checks the data without a model, and `build` does the rest.

    Attributes:
        config: The user's config, with the default loss weights filled in.
        methods: All the methods by name, in the order that their hooks run.
        config_methods: The methods that config fields turned on, as opposed to those passed as `methods`.
        has_protection: Whether it trains differently from the parent trainer.
        is_on: Whether the run does anything that the parent trainer would not.
    """

    def __init__(self, options: Options, rows: ReplayRows | None = None) -> None:
        self.options = options
        has_replay = options.replay_dataset is not None
        has_retention = options.retention_dataset is not None
        may_report = has_retention or options.may_add_suite
        options.config.check_data({RETENTION: may_report, REPLAY_OR_RETENTION: has_replay or may_report})
        self.rows = rows or ReplayRows(options.config, options.replay_dataset, options.retention_dataset or ())
        self.config = options.config.with_default_weights(split_self_source(options.replay_dataset)[1] is not None)

        made = self.config.make_methods(has_replay)
        if options.task:
            made = [method for method in made if not overrides(method, "on_task_start")]
        self.config_methods = [*made, *options.task_methods]
        self.methods = by_name([*self.config_methods, *options.methods])
        for method in self.methods.values():
            self._check_has_data(method)
        # All of a sequence's tasks train alike, with options or without.
        self.has_protection = has_replay or bool(self.methods) or options.task is not None
        self.is_on = self.has_protection or has_retention

    def _check_has_data(self, method: Method) -> None:
        needs, replay_dataset = needs_of(method), self.options.replay_dataset
        if "replay_rows" in needs and replay_dataset is None:
            raise ValueError(f'{method.name} needs replay rows. Pass a replay_dataset, or "self" if you have none.')
        if needs & {"replay_rows", "validation_items"} and isinstance(replay_dataset, ReplayBuffer):
            raise fixed_rows_error(method.name)
        if "held_out_rows" in needs and not (self.rows.self_replay_name and self.rows.ratio):
            raise ValueError(f'{method.name} needs held-out self-replay rows. Pass replay_dataset="self".')
        if "validation_items" in needs and self.config.max_drop is None:
            raise ValueError(f"{method.name} needs validation items. Pass a retention_dataset, and set max_drop.")

    def first_needing(self, need: str) -> Method | None:
        """Return the first method that has `need` among its needs, or None."""
        return next((method for method in self.methods.values() if need in needs_of(method)), None)

    def make_context(self, backend: TrainerBackend) -> Context:
        """Check the methods against the engine, tokenize the retention slices, and return the methods' context."""
        for method in self.methods.values():
            check_can_run(method, backend.engine, backend.args)
        for method in self.options.methods:
            if overrides(method, "on_start"):
                backend.engine.check_loaded_on_all_ranks(f"{method.name}.on_start")
        slices = self.options.retention_dataset
        monitor = None if slices is None else RetentionMonitor(backend, slices, self.config)
        return Context(backend, self.rows, monitor, self.options.task)

    def build(self, context: Context) -> None:
        """Generate and tokenize the replay rows, choose the batch policy, and give each method the context."""
        with private_rng(context.args.seed):
            _check_base_model(
                context,
                trains_against_it=bool(self.methods or self.rows.self_replay_name or self.options.policy_factory),
            )
            self.rows.attach(context.backend, context.monitor.suite if context.monitor else None)
            # Before the model writes any rows, so that a slice that is too small to split fails at once.
            self._take_validation_items(context)
            if self.options.auto_choices and context.ranks.index == 0:
                title = "replay_trainer chose how to protect this run. To train without that, set replay_ratio=0."
                print("\n- ".join([title, *self.options.auto_choices["reasons"]]), flush=True)
            self.rows.prepare(self.first_needing("held_out_rows") is not None, self.options.written_rows)
        context.policy = self._batch_policy(context.backend)
        for method in self.methods.values():
            method.on_init(context)

    def _take_validation_items(self, context: Context) -> None:
        """If a method needs validation items, split them off from the replay rows or the report's slices."""
        method, monitor = self.first_needing("validation_items"), context.monitor
        if method is None or monitor is None:
            return
        sources = [] if context.backend.couples_rows else self.rows.parts  # Coupled rows are scored in whole batches.
        items = ValidationItems(monitor.suite, monitor.maker, monitor.budgets, sources, f"{method.name} steers")
        self.rows.parts = items.replay or self.rows.parts
        monitor.suite.slices.update(items.reported)
        context.validation_items = items

    def _batch_policy(self, backend: TrainerBackend) -> BatchPolicy | None:
        """Return the policy that chooses each step's rows, or None to leave the trainer's batches alone."""
        rows = self.rows
        factory = self.options.policy_factory
        is_task = self.options.task is not None
        if factory or is_task:
            backend.check_mixes_rows("RoD, a ReplayBuffer or a sequence of tasks", "Use a fixed replay_dataset")
        is_added = self.config.replay_mode == "added"
        if is_added and factory:
            raise ValueError("RoD and a ReplayBuffer choose each batch's rows, so replay_mode cannot be 'added'.")
        if self.config.replay_mode == "mixed":
            backend.check_mixes_rows("replay_mode='mixed'", "Drop it")
        if factory:
            return factory.make(backend, rows, self.config)
        if (backend.keeps_own_batches and (rows.sources or self.methods)) or (is_added and rows.sources):
            return AddedReplay(backend, rows.sources, self.config, rows.ratio)
        # The mixer keeps a sample of a stream, which the trainer's loader would use up.
        rereads_stream = self.first_needing("new_rows") and is_stream(backend.trainer.train_dataset)
        if rows.sources or is_task or rereads_stream or self.first_needing("mixer"):
            return FixedReplay(backend, rows.sources, self.config, rows.ratio)
        return TrainerLoaderPolicy(backend) if self.methods else None


def _check_base_model(context: Context, trains_against_it: bool) -> None:
    """Refuse a `base_model` with another vocabulary, note how it stops generating, and warn that it undoes a tune."""
    base, monitor = context.backend.base, context.monitor
    base.check_tokenizer(context.tokenizer)
    model = None if context.base_model is None else inner_model(context.base_model)
    if monitor and model is not None and hasattr(model, "generation_config"):
        with patched(model, generation_config=base.generation_config or model.generation_config):
            monitor.base_stopping_settings = StoppingSettings.of(model, monitor.suite.encoder)
    if context.base_model is context.model or not trains_against_it:
        return
    context.notices.append(
        "Training was held close to base_model, and not to the model that it started from. That can undo an "
        "earlier tune whose rows were not trained on or replayed."
    )
    if context.ranks.index == 0:
        warnings.warn(
            "The model is pulled back towards base_model, which undoes an earlier tune unless its rows are in "
            "train_dataset or replay_dataset. To keep what the starting model has learned, drop base_model.",
            stacklevel=2,
        )
