"""`transformers.Trainer` with replay. The arguments are spelled out for `help()` and for editors."""

from collections.abc import Callable
from typing import Any

import torch
from peft import PeftConfig
from transformers import EvalPrediction, Trainer, TrainerCallback, TrainingArguments

from replay_trainer.config import ReplayConfig
from replay_trainer.trainers.mixin import ReplayMixin, given


class ReplayTrainer(ReplayMixin, Trainer):
    """A `transformers.Trainer` that mixes in replay data, and reports what the model forgot.

    It takes all of `Trainer`'s arguments, and with no others it trains bit for bit as `Trainer` does.

    Args:
        replay_dataset: Rows to mix into training: a dataset, a path, a Hub id, or a dict of those by source name.
        retention_dataset: Held-out rows to measure forgetting on, given likewise; also `"smoke"` or a `Slice`.
        replay_config: The settings.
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
        replay_config: ReplayConfig | None = None,
        peft_config: PeftConfig | None = None,
    ) -> None:
        super().__init__(**given(locals()))
