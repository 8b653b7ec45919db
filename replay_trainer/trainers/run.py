"""All that a trainer's options keep, in one object, so that none of it collides with a subclass's attributes."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from replay_trainer.config import (
    ReplayConfig,
    check_data_is_given,
    has_penalty,
    records_importance,
    with_default_weights,
)
from replay_trainer.data.batching import Pass
from replay_trainer.data.rows import Part
from replay_trainer.data.sources import Truncation
from replay_trainer.distributed import (
    check_data_parallel,
    check_start_is_readable,
    declare_direct_use,
    training_ranks,
)
from replay_trainer.distributed.copies import has_engine
from replay_trainer.evaluate.report import Report, pending
from replay_trainer.methods.replay import Ledger
from replay_trainer.scoped import patched, private_rng
from replay_trainer.trainers import checkpoints, resuming, upstream
from replay_trainer.trainers.best_model import best_model_figure
from replay_trainer.trainers.buffering import BUFFER_FILE, BufferMixer
from replay_trainer.trainers.cards import Cards
from replay_trainer.trainers.distilling import Distiller
from replay_trainer.trainers.mixing import Mixer
from replay_trainer.trainers.old_rows import OldRows
from replay_trainer.trainers.own_rows import without_self
from replay_trainer.trainers.penalizing import Penalizer
from replay_trainer.trainers.projecting import Projector, check_can_project
from replay_trainer.trainers.repair import TRAINED_FOLDER, Repair, misses
from replay_trainer.trainers.sft_data import as_new_rows
from replay_trainer.trainers.steering import Steering
from replay_trainer.trainers.template_clock import run_time
from replay_trainer.trainers.tracking import Tracker, is_multiple


class Run(TrainerCallback):
    """Made before the parent trainer is, so that bad input fails before a model loads; `attach` completes it."""

    def __init__(self, config: ReplayConfig, replay_dataset: Any, retention_dataset: Any) -> None:
        check_data_is_given(config, retention_dataset=retention_dataset)
        self.old_rows, self.retention_dataset = OldRows(config, replay_dataset), retention_dataset
        self.config = config = with_default_weights(config, without_self(replay_dataset)[1] is not None)
        self._is_anchored = has_penalty(config) or records_importance(config)
        has_data = replay_dataset is not None or retention_dataset is not None
        self.is_on = has_data or config.lwf_weight > 0 or self._is_anchored
        self.parts: list[Part] = []
        self.penalizer: Penalizer | None = None
        self.mixer: Mixer | None = None
        self.tracker: Tracker | None = None
        self.distiller: Distiller | None = None
        self.steering: Steering | None = None
        self.projector: Projector | None = None
        self.amend: Callable[[Report], Report] = lambda report: report  # A sequence adds its tasks' scores.
        self._repair: Repair | None = None
        self._checkpoints: list[Path] = []
        self.fallback: dict[str, Any] | None = None
        self.truncations: list[Truncation] = []
        self.raw_new_rows: Any = None
        self.pending: deque[list[tuple[Pass, float]]] = deque()
        self.is_training = self._has_returned = False
        self.cards = Cards()
        self.template_time: str | None = None
        self.figure: str | None = None  # The retention figure that chooses the best model.
        self._checkpoint: str | None = None
        self.resumed: dict[str, Any] = {}
        self._resumed_ledger: dict[str, Any] | None = None

    def stop_clock(self, tokenizer: Any, args: Any) -> None:
        """Before any row is tokenized."""
        self.template_time = self.template_time or run_time(tokenizer, args, self.config)

    def attach(self, trainer: Any) -> None:
        self.trainer, args, config = trainer, trainer.args, self.config
        if not config.push_on_budget_miss and args.push_to_hub and args.hub_strategy != "end":
            raise ValueError(
                f"push_on_budget_miss=False cannot hold with hub_strategy={args.hub_strategy.value!r}, which uploads "
                "weights before there is a verdict. Set hub_strategy='end'."
            )
        if not self.is_on:
            best_model_figure(args, None)
            return
        check_data_parallel(trainer)
        self.stop_clock(trainer.processing_class, args)
        if config.gradient_projection:
            check_can_project(trainer)
        if self._is_anchored or self.old_rows.own_source or config.replay_kl_weight or config.lwf_weight:
            check_start_is_readable(trainer)
        as_new = as_new_rows(trainer, self.raw_new_rows)
        with private_rng(args.seed):
            if self.retention_dataset is not None:
                self.tracker = Tracker(trainer, self.retention_dataset, config, as_new)
            self.figure = best_model_figure(args, self.tracker.suite if self.tracker else None)
            self.old_rows.attach(trainer, as_new, self.tracker, self.truncations)
            self.parts = self.old_rows.given_parts()
            # Steering takes its items before the model writes, so that a slice too small to split fails at once.
            if self.tracker and config.keep_budget:
                self.steering = Steering(self.tracker, self.parts)
                self.parts = self.steering.parts
            self.parts += self.old_rows.own_parts()
            sources = self.old_rows.sources(self.parts)
        with private_rng(args.seed):
            for_importance = self.old_rows.importance_sources(sources)
            memory = self.old_rows.memory_sources(sources) if config.gradient_projection else []
        if sources or memory or config.lwf_weight or self._is_anchored or self.old_rows.buffer is not None:
            self.mixer = self.make_mixer(sources)
            if memory:
                self.projector = Projector(self.mixer, memory, config)
            if self.mixer.loss.replay_kl or self.mixer.loss.new_kl:
                self.distiller = Distiller(self.mixer, config.teacher_top_k)
            if self._is_anchored:
                self.penalizer = Penalizer(self.mixer, config, *for_importance)
        for notice in self._truncation_notices() if trainer.is_world_process_zero() else ():
            warnings.warn(notice, stacklevel=2)
        self._check_overlap(trainer.train_dataset if self.raw_new_rows is None else self.raw_new_rows)
        trainer.add_callback(self)

    def _check_overlap(self, new: Any) -> None:
        if self.tracker:
            with private_rng(self.trainer.args.seed):
                self.tracker.check_overlap(new, [part for part in self.parts if part.name in self.old_rows.replayed])

    def turn_on(self) -> None:
        """Order the rows and weigh the loss as with an option on, so that all of a sequence's tasks train alike."""
        self.mixer = self.mixer or self.make_mixer([])

    def make_mixer(self, sources: list[Any]) -> Mixer:
        if self.old_rows.buffer is not None:
            return BufferMixer(self.trainer, self.old_rows.buffer, self.config, self.old_rows.ratio)
        return Mixer(self.trainer, sources, self.config, self.old_rows.ratio)

    def _truncation_notices(self) -> list[str]:
        return [notice for truncation in self.truncations if (notice := truncation.notice())]

    @contextmanager
    def training(self) -> Iterator[None]:
        """Around the parent's `train`, which with a `model_init` makes its own starting model."""
        self._has_returned = False
        self.cards.begin(self.trainer, self.is_on)
        with ExitStack() as self._helpers, patched(self, is_training=True):
            if self.trainer.model_init is None:
                self.start_from(self.trainer.model)
            yield
        self._has_returned = True

    def start_from(self, model: Any) -> None:
        """Keep what is needed of the starting model, before a checkpoint is loaded into it."""
        if self.distiller:
            with private_rng(0):
                self.distiller.take_teacher(model, self.resumed.get("start"), self._helpers)
        wants_repair = self.config.on_budget_miss == "repair" and (self._repair is None or self.trainer.model_init)
        if self.mixer and self.steering and wants_repair:
            self._repair = Repair(model, self.mixer, self.steering)
        if self.penalizer:
            self.penalizer.start_from(model, self._checkpoint, self.resumed.get("penalty"))

    def finish(self) -> None:
        """Measure the weights that training left, and fall back from them if they do not keep the budget."""
        try:
            self.measure_current_weights()
        except BaseException as error:
            self._rescue_weights(error)
            if self.tracker and self.tracker.ranks_agree:
                self._keep_for_later_runs()
            raise
        if self._repair and self.tracker and misses(self.tracker.report()):
            self.fallback = self._repair.run(self.tracker.step, self._checkpoints)
            if self.trainer.is_world_process_zero():
                warnings.warn(self.fallback["notice"], stacklevel=3)
        self._keep_for_later_runs()

    def _rescue_weights(self, error: BaseException) -> None:
        """The script will not get to save them."""
        if self.can_save():
            upstream.save_weights(self.trainer, folder := str(Path(self.trainer.args.output_dir, TRAINED_FOLDER)))
            error.add_note(f"Training ended, but measuring it failed. The trained weights are in {folder}.")

    def can_save(self) -> bool:
        """After a measurement has failed. An engine saves on all ranks together."""
        return not self.tracker or self.tracker.ranks_agree or not has_engine(self.trainer)

    def _keep_for_later_runs(self) -> None:
        if self.penalizer:
            self.penalizer.finish()
        if isinstance(self.mixer, BufferMixer):
            self.mixer.save(Path(self.trainer.args.output_dir, BUFFER_FILE))

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self.pending.clear()
        if upstream.is_sft(self.trainer):
            declare_direct_use(self.trainer.model, self.trainer.model.get_output_embeddings())
        if self.mixer:
            self.mixer.ledger = Ledger(len(self.mixer.sources))
            if self._resumed_ledger:
                self.mixer.ledger.load_state_dict(self._resumed_ledger)
        if self.projector:
            self.projector.begin(self.resumed.get("projected_steps") or 0)
        if self.penalizer:
            self.penalizer.begin(self._helpers)
        if self.distiller:
            self.distiller.begin(is_resumed=state.global_step > 0)
        # Only now has the engine rounded and sharded the weights that training starts from.
        if self.tracker and self.tracker.base is not None and state.global_step == 0:
            self.tracker.start_again()
            if self.steering:
                self.steering.history = []
        for scorer in (self.tracker, self.steering):
            if scorer and scorer.base is None:
                scorer.score_base()
        self._apply_boosts()
        if self.cards.is_stale:
            self.write_card(args.output_dir)

    def _apply_boosts(self) -> None:
        if self.steering and self.distiller:
            sources = self.distiller.mixer.sources[1:]
            self.distiller.boosts[1:] = self.steering.boosts([source.name for source in sources])

    def on_save(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        """Only this run's checkpoints are fallen back to. The folder may hold an earlier run's."""
        self._checkpoints.append(Path(args.output_dir, f"checkpoint-{state.global_step}"))

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self.penalizer:
            self.penalizer.begin_step()

    def on_step_end(self, args: Any, state: Any, control: Any, *_: Any, **__: Any) -> None:
        if self.pending:
            raise RuntimeError("Replay weighs rows in training_step, so an override must call super().training_step.")
        step, last = state.global_step, state.max_steps
        if self.penalizer:
            self.penalizer.end_step()
        if self.mixer:
            self.mixer.end_step()
        if self.steering and step < last and is_multiple(step, self.config.steering_steps, last):
            self.steering.steer(step, self.old_rows.replayed, self.config.replay_kl_weight or 0)
            self._apply_boosts()
        if self.distiller and (control.should_log or step >= last):
            self.distiller.gather_means()
        if self.tracker and self.tracker.is_due(step, last):
            self._measure_on_the_way(self.tracker, step)

    def on_evaluate(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if self.tracker and self.is_training and self.config.retention_steps is None and state.global_step:
            self._measure_on_the_way(self.tracker, state.global_step)

    def _measure_on_the_way(self, tracker: Tracker, step: int) -> None:
        """A point of the history is not worth the run. The final weights are measured again, and that must succeed."""
        try:
            tracker.measure(step)
        except BaseException as error:
            if not (isinstance(error, Exception) and tracker.ranks_agree):
                if step >= self.trainer.state.max_steps:
                    self._rescue_weights(error)
                raise
            warnings.warn(
                f"Retention could not be measured at step {step}, and training goes on: {error!r}", stacklevel=2
            )

    def figure_for(self, prefix: str) -> dict[str, float]:
        """What an evaluation gains, for `metric_for_best_model`. Of several `eval_dataset`s, the first gains it."""
        given = self.trainer.eval_dataset
        is_first = prefix in ("eval", isinstance(given, dict) and f"eval_{next(iter(given))}")
        if not (self.figure and self.tracker and self.tracker.base and is_first):
            return {}
        self.measure_current_weights()
        return {f"eval_{self.figure}": self.tracker.figures[self.figure]}

    def measure_current_weights(self) -> None:
        state, args = self.trainer.state, self.trainer.args
        is_best = args.load_best_model_at_end and state.best_model_checkpoint and self._has_returned
        if self.tracker:
            self.tracker.measure(state.best_global_step if is_best else state.global_step)

    def report(self) -> Report:
        state, config = self.trainer.state, self.config
        step = self.tracker.step if self.tracker else state.global_step
        is_pending = self.is_training and (step < state.max_steps or self.trainer.args.load_best_model_at_end)
        has_stopped = not self.is_training and state.global_step < state.max_steps
        report = self.tracker.report() if self.tracker else Report(slices={})
        settings: dict[str, Any] = self.mixer.settings() if self.mixer else {"replay_ratio": 0.0}
        if self.distiller and self.distiller.teacher_name:
            settings["teacher"] = self.distiller.teacher_name
        if self.projector:
            settings |= self.projector.settings()
        if self.penalizer:
            settings |= self.penalizer.settings()
        if self.template_time:
            settings["date in the chat template"] = self.template_time.partition("T")[0]
        if self.old_rows.own_source:
            settings["self_replay_rows"] = len(self.parts[-1].rows)
        training = {
            "step": step,
            "max_steps": state.max_steps,
            "unfinished": is_pending or has_stopped,
            "pending": False,
            **({"stopped": {"step": state.global_step, "by_error": not self._has_returned}} if has_stopped else {}),
            "settings": settings | ({"lora_rank": config.lora_rank} if config.lora_rank else {}),
            "trained": self._trained(),
        }
        notices = self._truncation_notices() + report.notices
        if self.penalizer and self.penalizer.notice:
            notices.append(self.penalizer.notice)
        if self.figure:
            notices.append(f"Checkpoints were compared by {self.figure}, on these same items, which flatters them.")
        if self.steering:
            training["steering"] = {"history": list(self.steering.history), "fallback": self.fallback}
            notices.append(self.steering.notice(config.replay_kl_weight or 0))
            notices += [self.fallback["notice"]] if self.fallback else []
        if step != state.global_step and self._has_returned and report.slices:
            notices.append(f"These are the weights of the best checkpoint, from step {step} of {state.global_step}.")
        report = self.amend(replace(report, training=training, notices=notices))
        return pending(report) if is_pending else report

    def _trained(self) -> dict[str, float]:
        projected = {"projected_steps": self.projector.projected_steps} if self.projector else {}
        return (self.mixer.trained() if self.mixer else {}) | projected

    def write_card(self, folder: str) -> None:
        if self.is_on and self.trainer.is_world_process_zero():
            self.cards.write(self.report(), folder, self.trainer.args.output_dir, self.config.publish_examples)

    def logs(self) -> dict[str, float]:
        found = self._trained() | (self.distiller.means if self.distiller else {})
        penalty = {f"ewc/{name}": value for name, value in self.penalizer.logs.items()} if self.penalizer else {}
        return {f"replay/{name}": value for name, value in found.items()} | penalty

    def identity(self) -> dict[str, Any]:
        found = self.mixer.identity() if self.mixer else {"replay_ratio": 0.0}
        found |= self.projector.identity() if self.projector else {}
        steered = self.config.keep_budget
        options = {
            "keep_budget": steered,
            "max_drop": steered and self.config.max_drop,
            "teacher_top_k": self.config.teacher_top_k,
        }
        return found | {name: value for name, value in options.items() if value}

    def state_dict(self) -> dict[str, Any]:
        mixing = self.mixer and {"identity": self.identity(), "ledger": self.mixer.ledger.state_dict()}
        return {
            "mixing": mixing,
            "retention": self.tracker and self.tracker.state_dict(),
            "start": self.distiller and self.distiller.start,
            "steering": self.steering and self.steering.state_dict(),
            "penalty": self.penalizer and self.penalizer.state_dict(),
            "template_time": self.template_time,
            "projected_steps": self.projector and self.projector.projected_steps,
            "fallbacks": self._repair and checkpoints.marks(self._checkpoints),
        }

    def save_state(self, checkpoint: str) -> None:
        if not self.is_on:
            return
        with training_ranks(self.trainer.accelerator).together():
            if self.trainer.args.should_save:
                checkpoints.write_state(Path(checkpoint), self.state_dict())
        if self.penalizer:
            self.penalizer.save_state(checkpoint)
        if isinstance(self.mixer, BufferMixer):
            self.mixer.save_state(checkpoint)

    def prepare(self, checkpoint: str | None) -> None:
        """Before the parent's `train`, and so before it loads the checkpoint's weights."""
        self._resumed_ledger, self.resumed, self.fallback, self._checkpoints = None, {}, None, []
        for scorer in (self.tracker, self.steering):
            if scorer and self.trainer.model_init is not None:
                scorer.forget()
        self._checkpoint = checkpoint
        if self.tracker and self.tracker.checked_rows is not self.trainer.train_dataset:
            self._check_overlap(self.trainer.train_dataset)
        if checkpoint is None:
            return
        state = self.resumed = checkpoints.read_state(folder := Path(checkpoint))
        resuming.check_time(state, self.template_time, checkpoint)
        self._checkpoints = [*checkpoints.still_beside(folder, state.get("fallbacks") or {}), folder]
        resuming.check_penalty(state, self.penalizer.identity() if self.penalizer else {}, checkpoint)
        may_change = self.trainer.args.ignore_data_skip
        self._resumed_ledger = resuming.ledger(state, self.identity(), bool(self.mixer), may_change, checkpoint)
        if isinstance(self.mixer, BufferMixer) and self._resumed_ledger:
            self.mixer.load_state(checkpoint)
        wanted = {
            "teacher": self.distiller and self.distiller.taught and "start",
            "anchor": self.penalizer and "penalty",
        }
        lacking = [role for role, key in wanted.items() if key and not state.get(key)]
        resuming.check_is_start(self.trainer.model, lacking, checkpoint)
        if self.tracker:
            resuming.restore_scores(self.tracker, self.steering, state, checkpoint)
