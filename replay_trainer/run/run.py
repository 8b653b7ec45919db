"""Calls the methods' hooks in order, and keeps the checkpoint's state. It knows no method by name."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from transformers import TrainerCallback, TrainingArguments

from replay_trainer.config import ReplayConfig, check_data_is_given
from replay_trainer.config.sections import ANY_ROWS, RETENTION
from replay_trainer.data.batching import ForwardPass
from replay_trainer.data.tokenizing import Processor
from replay_trainer.distributed import reshard
from replay_trainer.files import Json, PathLike
from replay_trainer.methods.base import Method, check_can_run, needs_of, overrides
from replay_trainer.methods.built_in import BuiltIn
from replay_trainer.methods.context import RunContext
from replay_trainer.models.changed_base import keep_changed_base
from replay_trainer.models.checksums import weights_checksum
from replay_trainer.replay.added import AddedReplay
from replay_trainer.replay.fixed import FixedReplay
from replay_trainer.replay.sources import ReplayRows
from replay_trainer.run import migrations, resuming
from replay_trainer.run.options import Options, built_in_for, by_name, plan_for
from replay_trainer.run.reporting import Reporter
from replay_trainer.run.template_clock import run_time
from replay_trainer.run.update_hooks import UpdateHooks
from replay_trainer.scoped import patched, private_rng
from replay_trainer.training.backend import TrainerBackend
from replay_trainer.training.base_model import BaseModel
from replay_trainer.training.checkpoints import resume_error
from replay_trainer.training.monitor import RetentionMonitor
from replay_trainer.training.policy import BatchPolicy, OwnLoaderPolicy, TrainerLoaderPolicy
from replay_trainer.training.state import (
    MethodState,
    RunState,
    TrainedCountsState,
    as_tree,
    load_method,
    read_state,
    save_method,
    write_state,
)
from replay_trainer.training.weighting import TrainedCounts


def _loss_of(method: Method, compute: Callable[[], torch.Tensor], batch: ForwardPass) -> torch.Tensor:
    if not isinstance(loss := method.around_loss(compute, batch), torch.Tensor):
        raise TypeError(f"{method.name}.around_loss must return the loss, not {loss!r:.40}.")
    return loss


class Run(TrainerCallback):
    """Made before the parent trainer is, so that bad input fails before a model loads; `attach` completes it."""

    def __init__(self, backend: TrainerBackend, options: Options) -> None:
        self.backend, self._options, backend.wants_whole_batches = backend, options, options.config.whole_batches
        self._given = options
        self._is_task = options.planned is not None  # All of a sequence's tasks train alike, with options or without.
        self.is_on = options.chooser is not None or self._configure(options) or self._is_task
        if options.base_model is not None and not self.is_on:
            raise ValueError("base_model has no effect without replay_dataset, retention_dataset or a method.")
        backend.base = BaseModel(options.base_model)
        backend.fix_template_date = self.fix_template_date if self.is_on else None
        self.policy: BatchPolicy | None = None
        self.pending: deque[list[ForwardPass]] = deque()
        self.is_training = self._has_backward = False
        self._whole: list[Method] = []
        self._around: list[Method] = []
        self._updates: UpdateHooks | None = None
        self._stored: dict[str, MethodState] = {}
        self._ledger: TrainedCountsState | None = None
        self._base_notice: str | None = None

    def _configure(self, options: Options) -> bool:
        """Returns whether any option is on."""
        is_measured = options.retention_dataset is not None
        has_data = is_measured or options.replay_dataset is not None
        check_data_is_given(options.config, {RETENTION: is_measured, ANY_ROWS: has_data})
        self.rows = ReplayRows(options.config, options.replay_dataset, options.retention_dataset or ())
        plan = plan_for(options.config, options.replay_dataset)
        self._options, self.config, self._built_in = options, plan.config, built_in_for(options, plan)
        self.methods = by_name([*self._built_in, *options.methods])
        for method in self.methods.values():
            if isinstance(method, BuiltIn):
                method.read()
            if options.choice:
                options.choice.check(method)
            if "replay_rows" in needs_of(method) and not plan.has_replay:
                raise ValueError(f'{method.name} needs replay rows. Pass a replay_dataset, or "self" if you have none.')
        return has_data or bool(self.methods)

    @classmethod
    def plain(cls, backend: TrainerBackend) -> "Run":
        """For a trainer that is made already. It batches and weighs the new rows as replay does, and no more."""
        run = cls(backend, Options(ReplayConfig()))
        run.attach()
        run.use(FixedReplay(backend, [], run.config, 0.0))
        backend.trainer.add_callback(run)
        return run

    def fix_template_date(self, tokenizer: Processor | None, args: TrainingArguments) -> None:
        """Before any row is tokenized."""
        choice = self._options.choice
        known, shared = (choice.template_time, choice.shared_folder) if choice else (None, None)
        self.backend.template_time = self.backend.template_time or run_time(tokenizer, args, known, shared)

    def attach(self) -> None:
        backend = self.backend
        if self.is_on:
            backend.attach()
            with backend.ranks.together():
                if backend.args.should_save:
                    self._base_notice = keep_changed_base(backend.model, backend.output_dir)
        self._set_up()
        if self.is_on:
            backend.trainer.add_callback(self)

    def _set_up(self) -> None:
        """Make the slices, the replay rows and their policy."""
        backend, counted = self.backend, len(self.backend.truncations)
        if self.is_on:
            if chooser := self._options.chooser:
                self._configure(chooser.choose(self._options, backend))
            for method in self.methods.values():
                check_can_run(method, backend.engine, backend.args)
                if overrides(method, "on_start") and not isinstance(method, BuiltIn):
                    backend.engine.check_start_is_everywhere(f"{method.name}.on_start")
            self.fix_template_date(backend.tokenizer, backend.args)
        with private_rng(backend.args.seed):
            data = self._options.retention_dataset
            monitor = None if data is None else RetentionMonitor(backend, data, self.config)
            self.context = RunContext(backend, self.rows, monitor)
            self.reporter = Reporter(self.context, self.config, self.methods, self.is_on, self._options.chosen)
            if not self.is_on:
                return
            self.context.check_base()
            self.context.notices += [self._base_notice] if self._base_notice else []
            self.rows.attach(backend, monitor.suite if monitor else None)
            for own in self._built_in:
                own.take_rows(self.context)
            self.rows.prepare()
        self.use(self._choose_policy())
        for own in self._built_in:
            own.prepare(self.context)
        for notice in self.reporter.truncation_notices() if backend.ranks.index == 0 else ():
            warnings.warn(notice, stacklevel=2)
        self._check_overlap()
        self._truncations = backend.truncations[counted:]

    def _keep_choices_of(self, state: RunState) -> None:
        """Set the run up again, if the checkpoint's run chose other settings for what the user left open."""
        if not (choices := resuming.earlier_choices(state, self._identity(), self._given, self.rows.own_source)):
            return
        own = set(map(id, self._truncations))
        self.backend.truncations = [one for one in self.backend.truncations if id(one) not in own]
        self._options = replace(self._given, config=replace(self._given.config, **choices))
        if not self._options.chooser:
            self._configure(self._options)
        self._set_up()

    def use(self, policy: BatchPolicy | None) -> None:
        self.policy = self.context.policy = policy

    def _choose_policy(self) -> BatchPolicy | None:
        if self._options.choice or self._is_task:
            self.backend.check_mixes_rows("RoD, a ReplayBuffer or a sequence of tasks", "Use a fixed replay_dataset")
        if self._options.choice:
            return self._options.choice.make(self.context, self.config)
        if self.backend.keeps_own_batches and (self.rows.sources or self.methods):
            return AddedReplay(self.backend, self.rows.sources, self.config, self.rows.ratio)
        if self.rows.sources or self._is_task or any(own.chooses_rows for own in self._built_in):
            return FixedReplay(self.backend, self.rows.sources, self.config, self.rows.ratio)
        return TrainerLoaderPolicy(self.backend) if self.methods else None

    def _check_overlap(self) -> None:
        if self.context.monitor:
            with private_rng(self.backend.args.seed):
                self.context.monitor.check_overlap([p for p in self.rows.parts if p.name in self.rows.replayed])

    # Before the first step

    def prepare(self, checkpoint: Path | None) -> None:
        """Before the parent's `train`, and so before it loads the checkpoint's weights."""
        state = migrations.with_public_sources(read_state(checkpoint), self.rows.renamed) if checkpoint else {}
        if checkpoint and state:
            if self._given.config.auto:
                resuming.check_holdout(state, self.context, checkpoint)
            self._keep_choices_of(state)
        context, monitor = self.context, self.context.monitor
        context.checkpoint, context.resumed = checkpoint, state
        context.checkpoints, self._stored, self._ledger = [checkpoint] if checkpoint else [], {}, None
        if monitor and self.backend.trainer.model_init is not None:
            monitor.forget()
        self._check_overlap()
        with private_rng(self.backend.data_seed):  # What is found in a cache must not change the run's dropout.
            if self.policy:
                self.policy.on_start()
            if checkpoint:
                self._check_resume(checkpoint, context.resumed)
            if self.policy:
                self.policy.resume(checkpoint, context.resumed, self._ledger is not None)

    def check_had_no_methods(self, checkpoint: PathLike | None) -> None:
        """With no option on, the trainer is its parent, which would drop the user's methods without a word."""
        stored = read_state(Path(checkpoint)).get("methods", {}) if checkpoint else {}
        if checkpoint and stored.keys() - {kind.title for kind in self._options.kinds}:
            raise resume_error(Path(checkpoint), [f"the methods, from {list(stored)} to []"])

    def _check_resume(self, checkpoint: Path, state: RunState) -> None:
        resuming.check_settings(state, self.backend, checkpoint)
        self._stored = resuming.method_states(state, self.methods, self._options.kinds, checkpoint)
        if isinstance(self.policy, TrainerLoaderPolicy) and migrations.ordered_rows_itself(state):
            notice = f"{checkpoint} had another order of rows, so the rest of this epoch may repeat or skip some."
            warnings.warn(notice, stacklevel=2)
        chooses_rows, may_change = isinstance(self.policy, OwnLoaderPolicy), self.backend.args.ignore_data_skip
        self._ledger = resuming.ledger(state, self._identity(), chooses_rows, may_change, checkpoint)
        if self.context.monitor:
            resuming.restore_scores(self.context.monitor, self.context, checkpoint)

    def _identity(self) -> dict[str, Json]:
        found: dict[str, Json] = self.policy.identity() if self.policy else {"replay_ratio": 0.0}
        return found | {key: value for own in self._built_in for key, value in own.identity().items()}

    @contextmanager
    def training(self) -> Iterator[None]:
        """Around the parent's `train`, which with a `model_init` makes its own starting model."""
        with ExitStack() as self._helpers, patched(self, is_training=True), self.reporter.training():
            if self.backend.trainer.model_init is None:
                self.start_from(self.backend.model)
            yield

    def start_from(self, model: torch.nn.Module) -> None:
        context = self.context
        if self.backend.trainer.model_init is not None:
            context.is_new_start = True
            context.starting_model.forget()
            self.backend.base.forget()
            self.backend.engine.adopt(model)
        with context.starting_with(model), private_rng(0):
            if any("teacher" in needs_of(method) for method in self.methods.values()):
                context.take_teacher(self._helpers)
            for name, method in self.methods.items():
                if isinstance(method, BuiltIn):
                    method.resume(self._stored_state(name))
                    method.on_start(context)
                elif overrides(method, "on_start"):
                    self._start_unchanged(method, model)
        context.is_new_start = False

    def _start_unchanged(self, method: Method, model: torch.nn.Module) -> None:
        """The base scores are taken later, and would hide whatever damage it did."""
        before = weights_checksum(model)
        method.on_start(self.context)
        if any(self.context.ranks.gather(weights_checksum(model) != before)):
            raise RuntimeError(f"{method.name} changed the starting model's weights in on_start. Do that in setup.")

    def on_train_begin(self, *_: object, **__: object) -> None:
        context, backend = self.context, self.backend
        self.pending.clear()
        is_watched = any(overrides(method, "around_loss") for method in self._options.methods)
        backend.begin(may_use_fast_path=not is_watched)
        context.begin()
        if self.policy:
            self.policy.ledger = TrainedCounts(self.policy.ledger.sources, self._ledger)
            self.policy.on_train_begin()
        self.reporter.on_train_begin()
        for name, method in self.methods.items():
            with private_rng(backend.args.seed):
                method.setup(context)
            if (state := self._stored_state(name)) is not None:
                method.load_state_dict(state)
            if not isinstance(method, BuiltIn):  # What cannot be saved should fail now, not at the first checkpoint.
                as_tree(method.state_dict(), f"{name}.state_dict()", {})
        backend.base.release()
        reshard(backend.model)  # A setup may have run it.
        updating = [method for method in self.methods.values() if overrides(method, "before_update", "after_update")]
        shards = context.optimizer_shards(updating[0].name) if updating else None
        self._updates = UpdateHooks(updating, shards, self._helpers) if shards else None
        self._whole = [method for method in self.methods.values() if overrides(method, "after_backward")]
        self._around = [method for method in self.methods.values() if overrides(method, "around_loss")]
        self.reporter.on_methods_ready()

    def _stored_state(self, name: str) -> dict[str, object] | None:
        checkpoint, engine = self.context.checkpoint, self.backend.engine
        if checkpoint is None or name not in self._stored:
            return None
        return load_method(self._stored[name], name, checkpoint, engine.name, engine.ranks)

    # A step

    def on_step_begin(self, *_: object, **__: object) -> None:
        for method in self.methods.values():
            method.on_step_begin()

    def around_loss(self, compute: Callable[[], torch.Tensor], batch: ForwardPass) -> torch.Tensor:
        for method in reversed(self._around):
            compute = partial(_loss_of, method, compute, batch)
        return compute()

    def after_backward(self) -> None:
        """After the step's last backward pass."""
        self._has_backward = True
        if self._whole:
            with self.backend.engine.unscaled_gradients():
                for method in self._whole:
                    method.after_backward()

    def on_step_end(self, *_: object, **__: object) -> None:
        if self.pending or (self._whole and not self._has_backward):
            raise RuntimeError("These options act in training_step, so an override must call super().training_step.")
        self._has_backward = False
        if self._updates:
            self._updates.end_step(self.backend.engine.step_was_skipped)
        if self.policy:
            self.policy.on_step_end()
        for method in self.methods.values():
            method.on_step_end()
        self.reporter.on_step_end()

    def on_evaluate(self, *_: object, **__: object) -> None:
        self.reporter.on_evaluate()

    # Checkpoints, and the end

    def save_state(self, checkpoint: Path) -> None:
        context, monitor = self.context, self.context.monitor
        state: RunState = {
            "mixing": None,
            "retention": monitor.state_dict() if monitor else None,
            "start": context.starting_model.digest,
            "base_model": self.backend.base.digest,
            "template_time": self.backend.template_time,
            "learning_rate": self.backend.args.learning_rate,
            "self_replay_rows": self.rows.to_write,
            "methods": self.save_methods(checkpoint, self.methods),
        }
        if self.policy:
            state["mixing"] = {"identity": self._identity(), "ledger": self.policy.ledger.state_dict()}
            self.policy.save(checkpoint, state)
        for own in self._built_in:
            own.save(checkpoint)
        with context.ranks.together():
            if self.backend.args.should_save:
                write_state(checkpoint, state)

    def save_methods(self, folder: Path, methods: dict[str, Method]) -> dict[str, MethodState]:
        engine, should_save = self.backend.engine, self.backend.args.should_save
        return {name: save_method(one.state_dict(), name, folder, engine, should_save) for name, one in methods.items()}

    def on_save(self, *_: object, **__: object) -> None:
        self.context.checkpoints.append(self.backend.output_dir / f"checkpoint-{self.context.state.global_step}")

    def finish(self) -> None:
        """Measure the weights that training left. What the methods keep for later runs does not depend on that."""
        try:
            with self.reporter.rescuing_weights():
                self.reporter.measure()
        except BaseException:
            if self.context.monitor and self.context.monitor.ranks_agree:
                self._end()
            raise
        with self.reporter.rescuing_weights():
            self._end()
            self.reporter.measure()

    def _end(self) -> None:
        for method in self.methods.values():
            method.on_train_end()
        if self.policy:
            self.policy.on_train_end()
