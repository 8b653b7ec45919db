"""`transformers.Trainer` with replay. The arguments are spelled out for `help()` and for editors."""

from collections.abc import Callable, Sequence

import torch
from peft import PeftConfig
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import EvalPrediction, Seq2SeqTrainer, Trainer, TrainerCallback, TrainingArguments

from replay_trainer.data.rows import RowSet
from replay_trainer.data.sources import Collator
from replay_trainer.data.tokenizing import Processor
from replay_trainer.files import PathLike
from replay_trainer.methods.base import Method
from replay_trainer.methods.config import ReplayConfig
from replay_trainer.trainers.mixin import ReplayMixin, init_arguments, with_parent_signature


class ReplayTrainer(ReplayMixin, Trainer):
    """A `transformers.Trainer` that mixes in replay data, and reports what the model forgot.

    It takes all of `Trainer`'s arguments, and with no others it trains bit for bit as `Trainer` does.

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

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: Collator | None = None,
        train_dataset: RowSet | None = None,
        eval_dataset: RowSet | dict[str, RowSet] | None = None,
        processing_class: Processor | None = None,
        model_init: Callable[..., torch.nn.Module] | None = None,
        compute_loss_func: Callable[..., torch.Tensor] | None = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, LRScheduler | None] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[Optimizer], dict[str, object]] | None = None,
        preprocess_logits_for_metrics: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
        *,
        replay_dataset: object = None,
        retention_dataset: object = None,
        replay_config: ReplayConfig | None = None,
        peft_config: PeftConfig | None = None,
        methods: Sequence[Method] | None = None,
        base_model: torch.nn.Module | PathLike | None = None,
    ) -> None:
        super().__init__(**init_arguments(locals()))


@with_parent_signature
class ReplaySeq2SeqTrainer(ReplayMixin, Seq2SeqTrainer):
    """A `transformers.Seq2SeqTrainer` with the arguments of `ReplayTrainer` too, for translation and speech."""
