"""`ReplayMixin` adds replay, continual-learning methods and a retention report to a `Trainer` subclass."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from huggingface_hub import CommitInfo
from transformers import TrainingArguments, set_seed
from transformers.trainer_utils import EvalLoopOutput, TrainOutput, get_last_checkpoint

from replay_trainer.evaluate.slices import load_slices
from replay_trainer.files import PathLike
from replay_trainer.methods.base import Method, check_methods
from replay_trainer.methods.config import ReplayConfig, RoDConfig
from replay_trainer.methods.context import TaskStart
from replay_trainer.models.lora import NewAdapter
from replay_trainer.replay.buffer import ReplayBuffer
from replay_trainer.replay.buffer_policy import BufferPolicyFactory
from replay_trainer.replay.sources import PolicyFactory
from replay_trainer.report.report import Report
from replay_trainer.run import resuming
from replay_trainer.run.plan import Options
from replay_trainer.run.run import Run
from replay_trainer.scoped import private_rng
from replay_trainer.trainers.backends import backend_for
from replay_trainer.trainers.hooks import StepHooks
from replay_trainer.trainers.parent_arguments import (
    ParentArguments,
    hold_out,
    load_named_adapter,
    without_loading_settings,
)
from replay_trainer.training import checkpoints

Mixed = TypeVar("Mixed", bound=type)


def init_arguments(scope: Mapping[str, object]) -> dict[str, Any]:
    """Return an `__init__`'s arguments from its `locals()`, to pass them on without listing them twice."""
    return {name: value for name, value in scope.items() if name not in ("self", "__class__")}


def with_parent_signature(cls: Mixed) -> Mixed:
    """Give a class its parent trainer's signature plus `ReplayMixin`'s arguments, for `help()`.

    This is for parents whose arguments differ between versions, and so cannot be spelled out.
    """
    mixin_parameters, parent_parameters = (inspect.signature(base).parameters for base in cls.__bases__)
    added = [parameter for parameter in mixin_parameters.values() if parameter.kind == parameter.KEYWORD_ONLY]
    if "peft_config" not in parent_parameters:
        added.append(inspect.Parameter("peft_config", inspect.Parameter.KEYWORD_ONLY, default=None))
    cls.__signature__ = inspect.Signature([*parent_parameters.values(), *added])  # type: ignore[attr-defined]
    return cls


class ReplayMixin(StepHooks):
    """Adds replay and a retention report to the trainer that follows it: `class Mine(ReplayMixin, Seq2SeqTrainer)`.

    With none of its arguments, it chooses how to protect the model. With `ReplayConfig(replay_ratio=0)` it trains as
    its parent does, bit for bit.

    Args:
        replay_dataset: Rows to mix into training: a dataset, a path, a Hub id, or a dict of those by source name.
        retention_dataset: Held-out rows to measure forgetting on, given likewise; also `"standard"` or a `Slice`.
            By default a language model is checked on the standard suite. False turns that off.
        replay_config: The settings.
        methods: `Method` objects of your own, which run after those that the settings ask for.
        base_model: The model before an earlier tune, or its folder or Hub id. It replaces the starting model as the
            distillation teacher, the penalty's anchor, the generator of self-replay rows and the report's baseline.
            Training then undoes the earlier tune, unless that tune's rows are trained on or replayed.
        peft_config: A PEFT adapter to add to the model.
    """

    _config_class: type[ReplayConfig] = ReplayConfig
    # A sequence sets these two, in a subclass that it makes for each task.
    _task: TaskStart | None = None
    _task_methods: Sequence[Method] = ()

    def __init__(
        self,
        *args: Any,
        replay_dataset: object = None,
        retention_dataset: object = None,
        replay_config: ReplayConfig | None = None,
        methods: Sequence[Method] | None = None,
        base_model: torch.nn.Module | PathLike | None = None,
        **kwargs: Any,
    ) -> None:
        self.replay_config = self._checked_config(replay_config)
        methods = check_methods(methods)
        # Chosen settings would pull the model back to a `base_model`, which may be meant only for the report.
        says_how = bool(methods) or base_model is not None or isinstance(replay_dataset, ReplayBuffer)
        config = self.replay_config.with_auto_decided(says_how)
        with private_rng(0):
            has_data = retention_dataset is not None and retention_dataset is not False
            slices = load_slices(retention_dataset) if has_data else None
        options = Options(
            config=config,
            replay_dataset=replay_dataset,
            retention_dataset=slices,
            # A sequence has its own tasks to report on.
            may_add_suite=retention_dataset is not False and (self._task is None or bool(config.auto)),
            methods=methods,
            base_model=base_model,
            policy_factory=self._make_policy_factory(replay_dataset, kwargs),
            task=self._task,
            task_methods=self._task_methods,
            is_default=bool(config.auto) and self.replay_config.auto is None,
        )
        backend = backend_for(type(self))(self, StepHooks)
        self._replay = Run(backend, options)
        self._replay_lora = NewAdapter(config.lora_rank, kwargs.pop("peft_config", None))

        mro = type(self).__mro__
        arguments = ParentArguments(mro[mro.index(ReplayMixin) + 1 :], list(args), kwargs)
        if config.holdout_rows:
            hold_out(arguments, config.holdout_rows)
        if self._replay.is_on and backend.is_for_trl:
            backend.origins = load_named_adapter(arguments)
        if self._replay_lora.is_wanted:
            self._add_lora(arguments)
        with without_loading_settings(arguments) if backend.origins else nullcontext():
            super().__init__(*arguments.positional, **kwargs)

        self._replay.attach()

    @classmethod
    def _checked_config(cls, config: ReplayConfig | None) -> ReplayConfig:
        """Return the config or a default one, and raise if it has the wrong class for this trainer.

        A `RoDConfig` is a `ReplayConfig` too, but any trainer other than RoD's would ignore its extra settings.
        """
        wanted = cls._config_class
        config = wanted() if config is None else config
        if not isinstance(config, wanted) or isinstance(config, RoDConfig) != (wanted is RoDConfig):
            raise TypeError(f"{cls.__name__}'s replay_config is a {wanted.__name__}, not a {type(config).__name__}.")
        return config

    def _make_policy_factory(self, replay_dataset: object, kwargs: dict[str, object]) -> PolicyFactory | None:
        if isinstance(replay_dataset, ReplayBuffer):
            return BufferPolicyFactory(replay_dataset, self.replay_config)
        return None

    def _add_lora(self, arguments: ParentArguments) -> None:
        """Pass the LoRA config to the parent if it takes a `peft_config`, and otherwise wrap the model here."""
        model: Any = arguments["model"]
        optimizers: Any = arguments["optimizers"]
        if optimizers and optimizers[0] is not None:
            raise ValueError("An optimizer made beforehand would miss the new adapter. Use optimizer_cls_and_kwargs.")
        if self._replay_backend.is_for_trl or "peft_config" in inspect.signature(super().__init__).parameters:
            arguments["peft_config"] = self._replay_lora.config_for(model or "")
        elif model is not None:
            training_args = cast(TrainingArguments | None, arguments["args"])
            set_seed((training_args or TrainingArguments).seed)  # Every rank must draw the same adapter.
            arguments["model"] = self._replay_lora.add_to(model, training_args)

    def call_model_init(self, trial: Any = None) -> torch.nn.Module:
        model = super().call_model_init(trial)
        if self._replay_lora.is_wanted:
            model = self._replay_lora.add_to(model, self.args)
        if self._replay.is_training:
            self._replay.start_from(model)
        return model

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs.update(self._replay.reporter.logs())
        super().log(logs, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """Evaluate as the parent does, and add the retention metric that `metric_for_best_model` names, if any."""
        # Measuring logs, which flushes TRL's running means, so it must come before the parent's loop.
        retention_metrics = self._replay.reporter.best_model_metrics(kwargs.get("metric_key_prefix", "eval"))
        output = super().evaluation_loop(*args, **kwargs)
        if output.metrics is not None:
            output.metrics.update(retention_metrics)
        return output

    def train(self, resume_from_checkpoint: PathLike | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train as the parent does, and then measure retention on the final weights."""
        run = self._replay
        if run.is_on:
            checkpoint = checkpoints.resolve_checkpoint(run.backend, resume_from_checkpoint)
            run.prepare(checkpoint)
            resume_from_checkpoint = checkpoint and str(checkpoint)
        elif resume_from_checkpoint is True:
            resuming.check_had_no_methods(get_last_checkpoint(run.backend.output_dir))
        elif resume_from_checkpoint:
            resuming.check_had_no_methods(resume_from_checkpoint)
        with run.training():
            result = super().train(resume_from_checkpoint, *args, **kwargs)  # type: ignore[arg-type]
        run.finish()
        return result

    @property
    def has_retention_report(self) -> bool:
        """Whether the run has slices to report on: the user's, or the standard suite."""
        return self._replay.reporter.monitor is not None

    @property
    def exit_code(self) -> int:
        """An exit code for a script, after training: 0 for a pass or no budget, 1 for a failure, 3 if inconclusive."""
        return self._replay.reporter.report().exit_code

    def retention_report(self) -> Report:
        """Return the drop on each slice, from the starting model to the final or last saved weights."""
        reporter = self._replay.reporter
        if reporter.monitor is None:
            raise ValueError("There is no retention report without retention_dataset. Pass one to the trainer.")
        if self.args.world_size == 1:  # With more ranks, a call from one alone would hang.
            reporter.measure()
        if reporter.monitor.tuned is None:
            raise ValueError("There is no retention report yet. Call train() first.")
        return reporter.report()

    def save_importance(self, path: PathLike) -> None:
        """Write the penalty's importance to a file, for `ewc_importance_file`. All ranks must call this.

        Before `train`, this estimates it. After `train`, SI's and online EWC's include the task that was just trained.
        """
        for method in self._replay.methods.values():
            if save := getattr(method, "save_importance", None):
                return save(path)
        raise ValueError("There is no importance without a penalty. Set ewc_lambda, ewc_pull or ewc_gamma.")

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save as the parent does, with the retention section in the folder's card."""
        run = self._replay
        if _internal_call and output_dir is not None:
            if run.is_on and run.is_training:  # A checkpoint.
                run.save(Path(output_dir))
            super().save_model(output_dir, _internal_call)
            if run.is_on and run.is_training:
                run.reporter.cards.add_licence(Path(output_dir))
            return
        folder = Path(output_dir or run.backend.output_dir)
        self._measure_or_rescue(folder)
        run.reporter.cards.before_saving(folder, run.is_on, has_failed=run.is_on and run.reporter.has_failed())
        super().save_model(output_dir, _internal_call)
        run.reporter.write_card(folder)

    def _measure_or_rescue(self, folder: Path) -> None:
        """Measure retention. If that fails, save the weights to `folder` before raising, so that they are not lost."""
        reporter = self._replay.reporter
        try:
            reporter.measure()
        except BaseException as error:
            if reporter.can_save():
                reporter.cards.before_saving(folder, has_report=False)
                super().save_model(str(folder), _internal_call=True)
                error.add_note(f"The weights are saved in {folder}, with no report, and were not pushed.")
            raise

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write the parent's card, and add the retention section."""
        super().create_model_card(*args, **kwargs)
        self._replay.reporter.write_card(self._replay.backend.output_dir)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> CommitInfo | None:  # type: ignore[override]
        """Push as the parent does. A model that failed is only saved, with a warning, unless `push_on_budget_miss`."""
        run = self._replay
        self._measure_or_rescue(run.backend.output_dir)
        if cause := run.reporter.reason_not_to_push():
            self.save_model(_internal_call=True)  # As the parent's push would have.
            warnings.warn(
                f"Nothing was pushed. {cause} The model is saved in {run.backend.output_dir}. To push it anyway, set "
                "push_on_budget_miss=True.",
                stacklevel=2,
            )
            return None
        return super().push_to_hub(*args, **kwargs)
