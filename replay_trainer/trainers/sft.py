"""`trl.SFTTrainer` with replay, fixed or on demand. The arguments are spelled out for `help()` and for editors."""

from collections.abc import Callable, Sequence

import torch
from peft import PeftConfig
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import EvalPrediction, TrainerCallback, TrainingArguments
from transformers.utils.quantization_config import QuantizationConfigMixin
from trl import SFTConfig, SFTTrainer

from replay_trainer.data.columns import Row
from replay_trainer.data.rows import RowSet
from replay_trainer.data.sources import Collator
from replay_trainer.data.tokenizing import Processor
from replay_trainer.files import PathLike
from replay_trainer.methods.base import Method
from replay_trainer.methods.config import ReplayConfig, RoDConfig
from replay_trainer.trainers.mixin import ReplayMixin, init_arguments
from replay_trainer.trainers.rod import RoDMixin


class ReplaySFTTrainer(ReplayMixin, SFTTrainer):
    """A `trl.SFTTrainer` that mixes in replay data, and reports what the model forgot.

    It takes all of `SFTTrainer`'s arguments, and with no others it trains bit for bit as `SFTTrainer` does.

    Args:
        replay_dataset: Rows to mix into training: a dataset, a path, a Hub id, or a dict of those by source name.
            Each source is prepared by `SFTConfig`, in its own format.
        retention_dataset: Held-out rows to measure forgetting on, given likewise; also `"standard"` or a `Slice`.
            By default a language model is checked on the standard suite. False turns that off.
        replay_config: The settings.
        methods: `Method` objects of your own, which run after those that the settings ask for.
        base_model: The model before an earlier tune, or its folder or Hub id. It replaces the starting model as the
            distillation teacher, the penalty's anchor, the generator of self-replay rows and the report's baseline.
            Training then undoes the earlier tune, unless that tune's rows are trained on or replayed.
    """

    def __init__(
        self,
        model: str | torch.nn.Module,
        args: SFTConfig | TrainingArguments | None = None,
        data_collator: Collator | None = None,
        train_dataset: RowSet | None = None,
        eval_dataset: RowSet | dict[str, RowSet] | None = None,
        processing_class: Processor | None = None,
        compute_loss_func: Callable[..., torch.Tensor] | None = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, LRScheduler | None] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[Optimizer], dict[str, object]] | None = None,
        preprocess_logits_for_metrics: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
        quantization_config: QuantizationConfigMixin | None = None,
        peft_config: PeftConfig | None = None,
        formatting_func: Callable[[Row], str] | None = None,
        *,
        replay_dataset: object = None,
        retention_dataset: object = None,
        replay_config: ReplayConfig | None = None,
        methods: Sequence[Method] | None = None,
        base_model: torch.nn.Module | PathLike | None = None,
    ) -> None:
        super().__init__(**init_arguments(locals()))


class RoDSFTTrainer(RoDMixin, SFTTrainer):
    """A `trl.SFTTrainer` with Replay on Demand: each step trains the least learned or most forgotten rows.

    It takes all of `SFTTrainer`'s arguments, and the others that `RoDTrainer` describes.
    """

    def __init__(
        self,
        model: str | torch.nn.Module,
        args: SFTConfig | TrainingArguments | None = None,
        data_collator: Collator | None = None,
        train_dataset: RowSet | None = None,
        eval_dataset: RowSet | dict[str, RowSet] | None = None,
        processing_class: Processor | None = None,
        compute_loss_func: Callable[..., torch.Tensor] | None = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, LRScheduler | None] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[Optimizer], dict[str, object]] | None = None,
        preprocess_logits_for_metrics: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
        quantization_config: QuantizationConfigMixin | None = None,
        peft_config: PeftConfig | None = None,
        formatting_func: Callable[[Row], str] | None = None,
        *,
        replay_dataset: object = None,
        retention_dataset: object = None,
        replay_config: RoDConfig | None = None,
        reference_model: torch.nn.Module | PathLike | None = None,
        methods: Sequence[Method] | None = None,
        base_model: torch.nn.Module | PathLike | None = None,
    ) -> None:
        super().__init__(**init_arguments(locals()))
