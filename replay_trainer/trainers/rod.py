"""The Replay on Demand trainer for `transformers.Trainer`, and the hooks that it shares with the one for TRL."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from peft import PeftConfig
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import EvalPrediction, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import TrainOutput

from replay_trainer.data.rows import RowSet
from replay_trainer.data.sources import Collator
from replay_trainer.data.tokenizing import Processor
from replay_trainer.files import PathLike
from replay_trainer.methods.base import Method
from replay_trainer.methods.config import ReplayConfig, RoDConfig
from replay_trainer.replay.rod.on_demand import ReplayOnDemand, RoDPolicyFactory
from replay_trainer.scoped import patched
from replay_trainer.trainers.mixin import ReplayMixin, init_arguments


class RoDMixin(ReplayMixin):
    """The hooks that `RoDTrainer` and `RoDSFTTrainer` share."""

    _config_class: type[ReplayConfig] = RoDConfig

    def _make_policy_factory(self, replay_dataset: object, kwargs: dict[str, object]) -> RoDPolicyFactory | None:
        """Return RoD's policy factory, or None for a sequence's task that has no replay rows to choose from."""
        reference = kwargs.pop("reference_model", None)
        if not isinstance(self.replay_config, RoDConfig):  # The sequence gave this task a plain `ReplayConfig`.
            return None
        return RoDPolicyFactory(self.replay_config, replay_dataset, reference)

    def train(
        self, resume_from_checkpoint: PathLike | bool | None = None, trial: object = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        """Train the specialist if there is no reference, score the references, and then train with selection."""
        if trial is not None:
            raise ValueError("RoD's references belong to one starting model, so make a new trainer for each trial.")
        policy = self._replay.policy
        steps = {"max_steps": policy.total_steps()} if isinstance(policy, ReplayOnDemand) and policy.curriculum else {}
        with patched(self.args, **steps):
            return super().train(resume_from_checkpoint, trial, *args, **kwargs)


class RoDTrainer(RoDMixin, Trainer):
    """A `transformers.Trainer` with Replay on Demand: each step trains the least learned or most forgotten rows.

    It takes all of `Trainer`'s arguments.

    Args:
        replay_dataset: The replay candidates: a dataset, a path, a Hub id, or a dict of those by source name.
        retention_dataset: Held-out rows to measure forgetting on, given likewise; also `"standard"` or a `Slice`.
            By default a language model is checked on the standard suite. False turns that off.
        replay_config: The settings.
        methods: `Method` objects of your own, which run after those that the settings ask for.
        base_model: The model before an earlier tune, or its folder or Hub id. It replaces the starting model as the
            distillation teacher, the penalty's anchor, the generator of self-replay rows and the report's baseline.
            Training then undoes the earlier tune, unless that tune's rows are trained on or replayed.
        reference_model: A model tuned on the new data, or the folder or Hub id of one or of an adapter. It may be
            smaller, but must have the same tokenizer. Without one, `train` first trains such a specialist.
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
        replay_config: RoDConfig | None = None,
        reference_model: torch.nn.Module | PathLike | None = None,
        peft_config: PeftConfig | None = None,
        methods: Sequence[Method] | None = None,
        base_model: torch.nn.Module | PathLike | None = None,
    ) -> None:
        super().__init__(**init_arguments(locals()))
