"""`Run` takes one trainer through training: it calls the methods' hooks in order, and knows no method by name."""

import logging
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from transformers import TrainerCallback, TrainingArguments

from replay_trainer.data.batching import ForwardPass
from replay_trainer.data.tokenizing import Processor
from replay_trainer.distributed import reshard
from replay_trainer.evaluate.validation import TooFewItems
from replay_trainer.methods.base import Method, overrides
from replay_trainer.methods.config import ReplayConfig
from replay_trainer.models.changed_base import keep_changed_base
from replay_trainer.models.checksums import weights_checksum
from replay_trainer.replay.fixed import FixedReplay
from replay_trainer.run import migrations, resuming
from replay_trainer.run.auto import Auto, without_steering
from replay_trainer.run.auto.rule import why_unprotected
from replay_trainer.run.default_suite import can_check_as_it_is, default_suite, with_suite
from replay_trainer.run.facts import RunFacts
from replay_trainer.run.plan import Options, RunPlan
from replay_trainer.run.reporting import Reporter
from replay_trainer.run.template_clock import pin_template_time
from replay_trainer.run.update_hooks import UpdateHooks
from replay_trainer.scoped import patched, private_rng
from replay_trainer.training.backend import SUPPORTED_PARENTS, TrainerBackend
from replay_trainer.training.base_model import BaseModel
from replay_trainer.training.policy import BatchPolicy
from replay_trainer.training.state import RunState, TrainedCountsState, as_tree
from replay_trainer.training.weighting import TrainedCounts

_LOGGER = logging.getLogger("replay_trainer")


class Run(TrainerCallback):
    """The state and hooks of one trainer's run.

    It is made before the parent trainer is, so that bad input fails before a model loads. `attach` completes it.

    Attributes:
        is_on: Whether any option is on, or the standard suite checks the run. Otherwise the trainer is its parent.
        pending: The micro-batches that are left in this step, each as a list of forward passes.
        predates_default_protection: Whether it resumes a run from a release in which nothing was chosen by default.
    """

    def __init__(self, backend: TrainerBackend, options: Options) -> None:
        self.backend = backend
        self._options = options
        self._auto = Auto(options) if options.config.auto else None
        if self._auto is None:  # Or else the plan waits for the model, on which the settings depend.
            self.plan = RunPlan(options)
        self.is_on = self._auto is not None or self.plan.is_on
        backend.base = BaseModel(options.base_model)
        backend.wants_whole_batches = options.config.whole_batches
        backend.fix_template_date = self._fix_template_date if self.is_on else None
        self.pending: deque[list[ForwardPass]] = deque()
        self.is_training = False
        self.predates_default_protection = False
        self._had_backward = False
        self._loss_methods: list[Method] = []
        self._gradient_methods: list[Method] = []
        self._update_hooks: UpdateHooks | None = None
        self._resumed_counts: TrainedCountsState | None = None
        self._changed_base_notice: str | None = None

    @classmethod
    def for_helper(cls, backend: TrainerBackend) -> "Run":
        """Return a run for a copy of a trainer. It batches and weighs the new rows as replay does, and no more."""
        run = cls(backend, Options(ReplayConfig(auto=False)))
        run.attach()
        run.context.policy = FixedReplay(backend, [], run.plan.config, 0.0)
        backend.trainer.add_callback(run)
        return run

    @property
    def methods(self) -> dict[str, Method]:
        return self.plan.methods

    @property
    def policy(self) -> BatchPolicy | None:
        return self.context.policy if hasattr(self, "context") else None  # The parent's `__init__` may ask.

    # As the trainer is made

    def _fix_template_date(self, tokenizer: Processor | None, args: TrainingArguments) -> None:
        """Choose the date that a chat template writes. This must come before any row is tokenized."""
        if self.backend.template_time is None:
            factory = self._options.policy_factory
            known, shared_folder = (factory.template_time, factory.shared_folder) if factory else (None, None)
            self.backend.template_time = pin_template_time(tokenizer, args, known, shared_folder)

    def attach(self) -> None:
        """Complete the run, once the parent trainer has been made."""
        backend = self.backend
        if self._auto and (cause := self._why_unprotected()):
            if backend.args.process_index == 0:
                _LOGGER.warning("Nothing protects the model from forgetting, since %s", cause)
            self._turn_auto_off()
            self.is_on = self.plan.is_on
        if not self.is_on and self._options.may_add_suite and can_check_as_it_is(backend):
            self.is_on = default_suite(self._options, RunFacts(backend)) is not None
        if self._options.base_model is not None and not self.is_on:
            raise ValueError("base_model has no effect without replay_dataset, retention_dataset or a method.")
        if self.is_on:
            backend.attach()
            with backend.ranks.together():
                if backend.args.should_save:
                    self._changed_base_notice = keep_changed_base(backend.model, backend.output_dir)
        self._parent_truncations = list(backend.truncations)
        self._build(self._options)
        if self.is_on:
            backend.trainer.add_callback(self)

    def _why_unprotected(self) -> str | None:
        """Return why automatic protection cannot apply, or None. A set-up is refused if the user asked for more."""
        if self._options.is_default and self._options.replay_dataset is None:
            if parent := self.backend.unsupported_parent:
                return f"replay cannot run under {parent}. It can under {SUPPORTED_PARENTS}."
            try:
                self.backend.engine.check_data_parallel()
            except (ValueError, ImportError) as error:
                return f"replay cannot run here. {error}"
        return why_unprotected(self._options, RunFacts(self.backend))

    def _turn_auto_off(self) -> None:
        self._auto = None
        self._options = replace(self._options, config=replace(self._options.config, auto=False))
        self.plan = RunPlan(self._options)

    @cached_property
    def _facts(self) -> RunFacts:
        return RunFacts(self.backend)

    def _build(self, options: Options) -> None:
        """Make the plan and the context. A run that steers to `max_drop` by default needs no more items for that."""
        try:
            self._build_plan(options)
        except TooFewItems:
            if not options.is_default:
                raise
            self._build_plan(without_steering(options))

    def _build_plan(self, options: Options) -> None:
        backend = self.backend
        backend.truncations = list(self._parent_truncations)
        if self._auto:
            self.plan = RunPlan(self._auto.choose(options, self._facts))
        elif options.may_add_suite:
            completed = with_suite(options, default_suite(options, RunFacts(backend)) if self.is_on else None)
            # The first plan has read the replay data already, which may be a stream that can be read only once.
            self.plan = RunPlan(completed, self.plan.rows if options is self.plan.options else None)
        elif options is not self.plan.options:
            self.plan = RunPlan(options)
        if self.is_on:
            self._fix_template_date(backend.tokenizer, backend.args)
        with private_rng(backend.args.seed):
            self.context = self.plan.make_context(backend)
        self.reporter = Reporter(self.context, self.plan)
        if not self.is_on:
            return
        if self._changed_base_notice:
            self.context.notices.append(self._changed_base_notice)
        self.plan.build(self.context)
        if backend.ranks.index == 0:
            for notice in self.reporter.truncation_notices():
                warnings.warn(notice, stacklevel=2)
        self._check_overlap()

    def _check_overlap(self) -> None:
        rows, monitor = self.plan.rows, self.context.monitor
        if monitor:
            with private_rng(self.backend.args.seed):
                monitor.check_overlap([part for part in rows.parts if part.name in rows.replayed])

    # Before the first step

    def prepare(self, checkpoint: Path | None) -> None:
        """Check and load a checkpoint's state. This comes before the parent's `train` loads its weights."""
        state = resuming.read(checkpoint, self.plan, self.context, self._options.config)
        if checkpoint:
            self._match_checkpoint(checkpoint, state)
        self.plan.rows.save_written()
        context, policy = self.context, self.policy
        context._resume(checkpoint, state)
        if context.monitor and self.backend.trainer.model_init is not None:
            context.monitor.forget()
        self._check_overlap()
        with private_rng(self.backend.data_seed):  # A cache hit or miss must not change the run's dropout.
            if policy:
                policy.on_start()
            self._resumed_counts = resuming.resume(checkpoint, self.plan, context) if checkpoint else None
            if policy:
                policy.resume(checkpoint, state, is_same_run=self._resumed_counts is not None)

    def _match_checkpoint(self, checkpoint: Path, state: RunState) -> None:
        """Build the run again if the checkpoint's run had other values for what the user left open."""
        if self._auto and self._options.is_default and migrations.predates_default_protection(state):
            self.predates_default_protection = True
            self._turn_auto_off()
            self._build(self._options)
        options = self._options
        if earlier := resuming.settings_from_checkpoint(state, self.plan, self.context, options.config):
            options = replace(options, config=replace(options.config, **earlier))
            self._build(options)
        if rows := resuming.written_rows(checkpoint, state, self.plan, self.context, self._options.config):
            self._build(replace(options, written_rows=rows))

    def save(self, checkpoint: Path) -> None:
        """Write the run's state into a checkpoint's folder. All ranks call this together."""
        resuming.save(checkpoint, self.plan, self.context, self._options.config, self.predates_default_protection)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Wrap the parent's `train`. With a `model_init`, that makes the model and calls `start_from` itself."""
        with ExitStack() as self._cleanup, patched(self, is_training=True), self.reporter.training():
            if self.backend.trainer.model_init is None:
                self.start_from(self.backend.model)
            yield

    def start_from(self, model: torch.nn.Module) -> None:
        """Take the teacher, and call `on_start`, while the model has its starting weights."""
        context, backend = self.context, self.backend
        if backend.trainer.model_init is not None:
            context.is_new_start = True
            context.starting_model.forget()
            backend.base.forget()
            backend.engine.adopt(model)
        with context._starting_with(model), private_rng(0):
            if self.plan.first_needing("teacher"):
                context.base_model_digest()
                context.starting_model.take(
                    context.base_model, self._cleanup, backend.reference_model, backend.base.differs
                )
            for method in self.plan.config_methods:
                method.on_start(context)
            for method in self.plan.options.methods:
                if overrides(method, "on_start"):
                    self._call_on_start_checked(method, model)
        context.is_new_start = False

    def _call_on_start_checked(self, method: Method, model: torch.nn.Module) -> None:
        """Refuse a change to the weights: the base scores are taken later, and would hide the damage."""
        before = weights_checksum(model)
        method.on_start(self.context)
        if any(self.context.ranks.gather(weights_checksum(model) != before)):
            raise RuntimeError(f"{method.name} changed the starting model's weights in on_start. Do that in setup.")

    def _overriding(self, *hooks: str) -> list[Method]:
        return [method for method in self.methods.values() if overrides(method, *hooks)]

    def on_train_begin(self, *_: object, **__: object) -> None:
        context, backend = self.context, self.backend
        self.pending.clear()
        self._loss_methods = self._overriding("around_loss")
        self._gradient_methods = self._overriding("after_backward")
        backend.begin(
            may_use_fast_path=not any(method.reads_logits for method in self._loss_methods),
            may_join_passes=all(method in self.plan.config_methods for method in self._loss_methods),
        )
        context._begin()
        if self.policy:
            self.policy.ledger = TrainedCounts(self.policy.ledger.sources, self._resumed_counts)
            self.policy.on_train_begin()
        self.reporter.on_train_begin()
        for name, method in self.methods.items():
            with private_rng(backend.args.seed):
                method.setup(context)
            if (state := context.resumed_state(method)) is not None:
                method.load_state_dict(state)
            # State that cannot be saved should fail now, and not at the first checkpoint.
            as_tree(method.state_dict(), f"{name}.state_dict()", {})
        backend.base.release()
        reshard(backend.model)  # A method's setup may have run it.
        self._update_hooks = None
        if updating := self._overriding("before_update", "after_update"):
            self._update_hooks = UpdateHooks(updating, context.optimizer_shards(updating[0].name), self._cleanup)
        self.reporter.on_methods_ready()

    # A step

    def on_step_begin(self, *_: object, **__: object) -> None:
        for method in self.methods.values():
            method.on_step_begin()

    def around_loss(self, compute: Callable[[], torch.Tensor], batch: ForwardPass) -> torch.Tensor:
        """Return a pass's loss, wrapped by each method's `around_loss`. The first method is outermost."""
        for method in reversed(self._loss_methods):
            compute = partial(_checked_loss, method, compute, batch)
        return compute()

    def after_backward(self) -> None:
        """Called after the step's last backward pass."""
        self._had_backward = True
        if self._gradient_methods:
            with self.backend.engine.unscaled_gradients():
                for method in self._gradient_methods:
                    method.after_backward()

    def on_step_end(self, *_: object, **__: object) -> None:
        if self.pending or (self._gradient_methods and not self._had_backward):
            raise RuntimeError("These options act in training_step, so an override must call super().training_step.")
        self._had_backward = False
        if self._update_hooks:
            self._update_hooks.end_step(self.backend.engine.step_was_skipped)
        if self.policy:
            self.policy.on_step_end()
        for method in self.methods.values():
            method.on_step_end()
        self.reporter.on_step_end()

    def on_evaluate(self, *_: object, **__: object) -> None:
        self.reporter.on_evaluate()

    def on_save(self, *_: object, **__: object) -> None:
        self.context.saved_checkpoints.append(self.backend.output_dir / f"checkpoint-{self.context.state.global_step}")

    # After the last step

    def finish(self) -> None:
        """Measure the trained weights, call `on_train_end`, and measure again if that changed them."""
        try:
            with self.reporter.rescuing_weights():
                self.reporter.measure()
        except BaseException:
            # What the methods save for later runs does not depend on the measurement.
            if self.context.monitor and self.context.monitor.ranks_agree:
                self._call_on_train_end()
            raise
        with self.reporter.rescuing_weights():
            self._call_on_train_end()
            self.reporter.measure()
        self.reporter.conclude()

    def _call_on_train_end(self) -> None:
        for method in self.methods.values():
            method.on_train_end()
        if self.policy:
            self.policy.on_train_end()


def _checked_loss(method: Method, compute: Callable[[], torch.Tensor], batch: ForwardPass) -> torch.Tensor:
    loss = method.around_loss(compute, batch)
    if not isinstance(loss, torch.Tensor):
        raise TypeError(f"{method.name}.around_loss must return the loss, not {loss!r:.40}.")
    return loss
