"""Decides when a run is measured, and builds its report, logs and card."""

import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import cast

from transformers.trainer_utils import HubStrategy

from replay_trainer.files import Json
from replay_trainer.methods.context import Context
from replay_trainer.models.checksums import non_finite_weights
from replay_trainer.models.settings import WITH_ADAPTER
from replay_trainer.replay.added import AddedReplay
from replay_trainer.report.display import verdict_line
from replay_trainer.report.findings import AutoChoices, LocalFacts, Training, non_finite_weights_fault
from replay_trainer.report.report import Report, pending
from replay_trainer.report.text import one_line
from replay_trainer.run.cards import PRIVATE_PAGE, Cards
from replay_trainer.run.plan import RunPlan
from replay_trainer.training.best_model import best_model_metric
from replay_trainer.training.checkpoints import TRAINED_WEIGHTS_FOLDER
from replay_trainer.training.monitor import RetentionMonitor


class Reporter:
    """Measures and reports on one run. All ranks must call the methods that measure together.

    Attributes:
        push_needs_verdict: Whether weights may be pushed only once they are judged against the budget.
        amend: Applied to each report. A sequence sets it to add its tasks' scores.
    """

    def __init__(self, context: Context, plan: RunPlan) -> None:
        args, config = context.args, plan.config
        self.push_needs_verdict = config.max_drop is not None and not config.push_on_budget_miss
        if self.push_needs_verdict and args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints"):
            raise ValueError(
                f"hub_strategy={HubStrategy(args.hub_strategy).value!r} uploads weights before they are judged by "
                "max_drop. Set hub_strategy='end', or push_on_budget_miss=True to upload them whatever the verdict."
            )
        if self.push_needs_verdict and args.push_to_hub and args.hub_strategy != "end" and context.ranks.index == 0:
            warnings.warn("With max_drop, only the final model is pushed, once it has a verdict.", stacklevel=2)
        self.context = context
        self.config = config
        self.monitor = context.monitor
        self.is_on = plan.is_on or plan.options.auto_choices is not None
        self._plan = plan
        self._user_methods = {
            name: method for name, method in plan.methods.items() if method not in plan.config_methods
        }
        self._best_model_metric = best_model_metric(args, self.monitor.suite if self.monitor else None)
        self.amend: Callable[[Report], Report] = lambda report: report
        self.cards = Cards(context.backend, self.is_on)
        self._is_training = self._has_returned = self._has_begun = False
        self._non_finite: list[str] = []
        self._training_seconds: float | None = None

    @contextmanager
    def training(self) -> Iterator[None]:
        self._is_training, self._has_returned, self._has_begun = True, False, False
        self.cards.begin()
        self.context.overhead.seconds = 0.0
        started = time.perf_counter() - self._scoring_seconds
        try:
            yield
        finally:
            self._is_training = False
            self._training_seconds = time.perf_counter() - self._scoring_seconds - started
        self._has_returned = True

    @property
    def _scoring_seconds(self) -> float:
        return self.monitor.seconds if self.monitor else 0.0

    def _overhead_line(self) -> str | None:
        """Return what protection added to the run's time, if its passes could be timed apart from the task's."""
        context = self.context
        if not (isinstance(context.policy, AddedReplay) and context.overhead.seconds and self._training_seconds):
            return None
        writing, replaying = context.rows.writing_seconds, context.overhead.seconds
        task = max(self._training_seconds - replaying, 1e-9)
        line = f"The new rows took {task:,.0f} s. Protection added {(writing + replaying) / task:.0%}: "
        line += f"{writing:,.0f} s to write replay rows, and " if writing else ""
        line += f"{replaying:,.0f} s to train on replay rows."
        return f"{line} Checks took {self._scoring_seconds:,.0f} s." if self.monitor else line

    def conclude(self) -> None:
        """After training, print the overhead, write the HTML page and print the verdict."""
        if self.context.ranks.index == 0 and (line := self._overhead_line()):
            print(line, flush=True)
        if self.monitor and self.context.ranks.index == 0 and (report := self.report()).slices:
            page = self.context.backend.output_dir / PRIVATE_PAGE
            report.save_html(page)
            if report.verdict:
                print(f"{one_line(verdict_line(report))} Every answer is in {page}.", flush=True)

    def on_train_begin(self) -> None:
        """Score the base model. Only now has the engine cast and sharded the weights that training starts from."""
        if self.monitor and self.monitor.base is None:
            self.monitor.score_base()
            if self.context.backend.base.differs:  # Record the drop that the run starts with.
                self.monitor.start_again()
        elif self.monitor and self.context.state.global_step == 0:
            self.monitor.start_again()

    def on_methods_ready(self) -> None:
        self._has_begun = True
        self._summaries()  # A summary that cannot be stored should fail now, not after training.
        if self.cards.is_stale:
            self.write_card(self.context.backend.output_dir)

    def on_step_end(self) -> None:
        if self.monitor and self.monitor.is_due(self.context.state.global_step, self.context.state.max_steps):
            self._measure_during_training(self.monitor)

    def on_evaluate(self) -> None:
        if (
            self.monitor
            and self._is_training
            and self.config.retention_steps is None
            and self.context.state.global_step
        ):
            self._measure_during_training(self.monitor)

    def _measure_during_training(self, monitor: RetentionMonitor) -> None:
        """Measure retention for the history, and only warn if that fails, since one point is not worth the run.

        The final weights are measured again, and that must succeed.
        """
        state = self.context.state
        try:
            monitor.measure(state.global_step)
        except BaseException as error:
            if not (isinstance(error, Exception) and monitor.ranks_agree):
                if state.global_step >= state.max_steps:
                    self._rescue_weights(error)
                raise
            notice = f"Retention could not be measured at step {state.global_step}, and training goes on: {error!r}"
            warnings.warn(notice, stacklevel=2)

    def measure(self) -> None:
        """Check and score the current weights."""
        state = self.context.state
        is_best = self.context.args.load_best_model_at_end and state.best_model_checkpoint and self._has_returned
        if self.is_on and self._has_begun:
            self.check_weights()
        if self.monitor:
            step = state.best_global_step if is_best and state.best_global_step else state.global_step
            self.monitor.measure(step)

    def check_weights(self) -> None:
        self._non_finite = non_finite_weights(self.context.model, self.context.ranks)

    def may_push_checkpoint(self) -> bool:
        """Return whether a checkpoint may be pushed. With a budget it may not, since it has no verdict."""
        if self.config.push_on_budget_miss:
            return True
        if self.push_needs_verdict:
            return False
        self.check_weights()
        return not self._non_finite

    def has_failed(self) -> bool:
        """Return whether the last measured weights failed. This is always False on ranks other than the first."""
        return self.context.ranks.index == 0 and self.report().verdict == "fail"

    def reason_not_to_push(self) -> str | None:
        """Return why the last measured weights must not be pushed, or None if they may be."""
        if not self.is_on or self.config.push_on_budget_miss:
            return None
        report = self.report()
        if report.verdict == "fail":
            return verdict_line(report)
        if self.push_needs_verdict and report.verdict is None:
            return "The model has no verdict on its budget yet."
        return None

    @contextmanager
    def rescuing_weights(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._rescue_weights(error)
            raise

    def _rescue_weights(self, error: BaseException) -> None:
        """Save the trained weights, since `error` will stop the script before it does, and say where in a note.

        A budget fallback saves them itself and adds its own note, so they are not saved twice.
        """
        if self.can_save() and not any(TRAINED_WEIGHTS_FOLDER in note for note in getattr(error, "__notes__", ())):
            folder = self.context.backend.output_dir / TRAINED_WEIGHTS_FOLDER
            self.context.backend.save_weights(folder)
            error.add_note(
                f"Training ended, but measuring it or a last hook failed. The trained weights are in {folder}."
            )

    def can_save(self) -> bool:
        """Return whether saving is safe after a failed measurement. A sharded save needs all ranks to take part."""
        return not self.monitor or self.monitor.ranks_agree or not self.context.backend.engine.manages_weights

    def best_model_metrics(self, prefix: str) -> dict[str, float]:
        """Return the retention metric that `metric_for_best_model` names, to add to an evaluation's metrics.

        With several eval datasets, only the first one's `prefix` gets it.
        """
        eval_dataset = self.context.backend.trainer.eval_dataset
        is_first = prefix == "eval" or (isinstance(eval_dataset, dict) and prefix == f"eval_{next(iter(eval_dataset))}")
        if not (self._best_model_metric and self.monitor and self.monitor.base and is_first):
            return {}
        self.measure()
        return {f"eval_{self._best_model_metric}": self.monitor.figures[self._best_model_metric]}

    def truncation_notices(self) -> list[str]:
        return [notice for truncation in self.context.backend.truncations if (notice := truncation.notice())]

    def _counts(self) -> dict[str, float]:
        return self.context.policy.trained() if self.context.policy else {}

    def logs(self) -> dict[str, float]:
        """Return the metrics to add whenever the trainer logs its loss."""
        logs = {f"replay/{name}": value for name, value in self._counts().items()}
        if self.context.policy:
            logs |= self.context.policy.logs()
        return logs | {name: float(value) for name, value in self.context.metrics.items()}

    def _summaries(self) -> dict[str, dict[str, Json]]:
        """Return the summary of each of the user's methods, which is empty before the method's `setup`."""
        return {
            name: cast(dict[str, Json], _to_json(method.summary(), f"{name}.summary()")) if self._has_begun else {}
            for name, method in self._user_methods.items()
        }

    def _settings(self) -> dict[str, Json]:
        context = self.context
        settings: dict[str, Json] = context.policy.settings() if context.policy else {"replay_ratio": 0.0}
        for method in self._plan.config_methods:  # Their summaries name config fields, so they join the others.
            settings |= method.summary()
        date = (context.backend.template_time or "").partition("T")[0]
        extra = {
            "date in the chat template": date,
            "self_replay_rows": context.rows.written,
            "lora_rank": self.config.lora_rank,
        }
        return settings | {name: value for name, value in extra.items() if value}

    def report(self) -> Report:
        """Build the report from the last measurement, without measuring again."""
        state, policy = self.context.state, self.context.policy
        step = self.monitor.step if self.monitor else state.global_step
        is_pending = self._is_training and (step < state.max_steps or self.context.args.load_best_model_at_end)
        has_stopped = not self._is_training and state.global_step < state.max_steps
        report = self.monitor.report() if self.monitor else Report(slices={})
        training: Training = {
            "step": step,
            "max_steps": state.max_steps,
            "unfinished": is_pending or has_stopped,
            "pending": False,
            "settings": self._settings(),
            "trained": self._counts(),
        }
        if has_stopped:
            training["stopped"] = {"step": state.global_step, "by_error": not self._has_returned}
        if self._plan.options.auto_choices:
            training["auto"] = cast(AutoChoices, _to_json(self._plan.options.auto_choices, "replay_config"))
        if self._user_methods:
            training["methods"] = self._summaries()
        notices = self.context.notices + self.truncation_notices() + report.notices
        if policy:
            policy.describe(training)
        for method in self._plan.methods.values():
            method.on_report(training, notices)
        if self._best_model_metric:
            notices.append(
                f"Checkpoints were compared by {self._best_model_metric}, on these same items, which flatters them."
            )
        if step != state.global_step and self._has_returned and report.slices:
            notices.append(f"These are the weights of the best checkpoint, from step {step} of {state.global_step}.")
        faults = report.faults + ([non_finite_weights_fault(self._non_finite)] if self._non_finite else [])
        local = LocalFacts(
            base=self._base_name(report),
            tuned=str(self.context.backend.output_dir),
            scope=self.config.scope,
            scoring_seconds=self._scoring_seconds,
            training_seconds=self._training_seconds,
        )
        report = self.amend(replace(report, training=training, notices=notices, faults=faults, local=local))
        return pending(report) if is_pending else report

    def _base_name(self, report: Report) -> str | None:
        """Return what loads the model that was protected. For an adapter, `name_or_path` is the model beneath it."""
        backend, settings = self.context.backend, report.settings.get("base")
        if settings and (settings["model"] or "").endswith(WITH_ADAPTER):
            return backend.origins[0].name if backend.origins and not backend.base.is_given else None
        return getattr(self.context.base_model, "name_or_path", None)

    def write_card(self, folder: Path) -> None:
        if self.is_on and self.context.ranks.index == 0:
            self.cards.write(self.report(), folder, self.config.publish_examples)


def _to_json(value: object, where: str) -> Json:
    """Return a value as a stored report will read it back. `where` names the value in errors."""
    if hasattr(value, "tolist"):  # A tensor or an array.
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _to_json(entry, f"{where}[{key!r}]") for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(entry, where) for entry in value]
    if not (value is None or isinstance(value, str | int | float)):
        raise TypeError(f"{where} is a {type(value).__name__}, which a report cannot hold. Give text or numbers.")
    return None if isinstance(value, float) and not math.isfinite(value) else value
