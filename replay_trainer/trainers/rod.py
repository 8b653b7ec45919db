"""The Replay on Demand trainer for `transformers.Trainer`, and the hooks that it shares with the one for TRL."""

from collections.abc import Callable
from typing import Any

import torch
from peft import PeftConfig
from transformers import EvalPrediction, Trainer, TrainerCallback, TrainingArguments

from replay_trainer.config import RoDConfig
from replay_trainer.scoped import patched
from replay_trainer.trainers.mixin import ReplayMixin, given
from replay_trainer.trainers.rod_run import RoDRun
from replay_trainer.trainers.selecting import Selector


class RoDMixin(ReplayMixin):
    _config_class = RoDConfig
    replay_config: RoDConfig

    def _make_run(self, replay_dataset: Any, retention_dataset: Any, kwargs: dict[str, Any]) -> RoDRun:
        return RoDRun(self.replay_config, replay_dataset, retention_dataset, kwargs.pop("reference_model", None))

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train the specialist if there is no reference, score the references, and then train with selection."""
        if trial is not None:
            raise ValueError("RoD's references belong to one starting model, so make a new trainer for each trial.")
        mixer = self._replay.mixer
        whole_trace = {"max_steps": mixer.total_steps()} if isinstance(mixer, Selector) and mixer.curriculum else {}
        with patched(self.args, **whole_trace):
            return super().train(resume_from_checkpoint, trial, *args, **kwargs)


class RoDTrainer(RoDMixin, Trainer):
    """A `transformers.Trainer` whose every step trains the rows with the most left to learn, or the most forgotten.

    It takes all of `Trainer`'s arguments.

    Args:
        replay_dataset: The replay candidates: a dataset, a path, a Hub id, or a dict of those by source name.
        retention_dataset: Held-out rows to measure forgetting on, given likewise; also `"smoke"` or a `Slice`.
        replay_config: The settings.
        reference_model: A model tuned on the new data, or the folder or Hub id of one or of an adapter. It may be
            smaller, but must have the same tokenizer. Without one, `train` first trains such a specialist.
        peft_config: A PEFT adapter to add to the model.
    """

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: Callable[..., Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable[..., torch.nn.Module] | None = None,
        compute_loss_func: Callable[..., torch.Tensor] | None = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
        *,
        replay_dataset: Any = None,
        retention_dataset: Any = None,
        replay_config: RoDConfig | None = None,
        reference_model: Any = None,
        peft_config: PeftConfig | None = None,
    ) -> None:
        super().__init__(**given(locals()))
