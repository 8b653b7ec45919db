"""`trl.SFTTrainer` with replay, fixed or on demand. The arguments are spelled out for `help()` and for editors."""

from collections.abc import Callable
from typing import Any

import torch
from peft import PeftConfig
from transformers import EvalPrediction, TrainerCallback, TrainingArguments
from trl import SFTConfig, SFTTrainer

from replay_trainer.config import ReplayConfig, RoDConfig
from replay_trainer.trainers.mixin import ReplayMixin, given
from replay_trainer.trainers.rod import RoDMixin


class ReplaySFTTrainer(ReplayMixin, SFTTrainer):
    """A `trl.SFTTrainer` that mixes in replay data, and reports what the model forgot.

    It takes all of `SFTTrainer`'s arguments, and with no others it trains bit for bit as `SFTTrainer` does.

    Args:
        replay_dataset: Rows to mix into training: a dataset, a path, a Hub id, or a dict of those by source name.
            Each source is prepared by `SFTConfig`, in its own format.
        retention_dataset: Held-out rows to measure forgetting on, given likewise; also `"smoke"` or a `Slice`.
        replay_config: The settings.
    """

    def __init__(
        self,
        model: str | torch.nn.Module,
        args: SFTConfig | TrainingArguments | None = None,
        data_collator: Callable[..., Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_loss_func: Callable[..., torch.Tensor] | None = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
        quantization_config: Any = None,
        peft_config: PeftConfig | None = None,
        formatting_func: Callable[[dict[str, Any]], str] | None = None,
        *,
        replay_dataset: Any = None,
        retention_dataset: Any = None,
        replay_config: ReplayConfig | None = None,
    ) -> None:
        super().__init__(**given(locals()))


class RoDSFTTrainer(RoDMixin, SFTTrainer):
    """A `trl.SFTTrainer` whose every step trains the rows with the most left to learn, or the most forgotten.

    It takes all of `SFTTrainer`'s arguments, and the others that `RoDTrainer` describes.
    """

    def __init__(
        self,
        model: str | torch.nn.Module,
        args: SFTConfig | TrainingArguments | None = None,
        data_collator: Callable[..., Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_loss_func: Callable[..., torch.Tensor] | None = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
        quantization_config: Any = None,
        peft_config: PeftConfig | None = None,
        formatting_func: Callable[[dict[str, Any]], str] | None = None,
        *,
        replay_dataset: Any = None,
        retention_dataset: Any = None,
        replay_config: RoDConfig | None = None,
        reference_model: Any = None,
    ) -> None:
        super().__init__(**given(locals()))
