"""The backends for TRL's DPO, KTO, GRPO and RLOO trainers.

These trainers keep their own batches and loss. Replay rows take extra passes, with the language-modelling loss.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, cast

import torch
from transformers import Trainer

from replay_trainer.data.batching import ForwardPass
from replay_trainer.data.columns import Row
from replay_trainer.data.layouts import standard_row
from replay_trainer.data.preferences import preference_table
from replay_trainer.data.rows import Part, RowSet, Table, map_rows
from replay_trainer.data.sources import Collator, Inputs, Source
from replay_trainer.data.tokenizing import PaddingCollator
from replay_trainer.inference.features import ColumnFeatures, FeatureMaker
from replay_trainer.scoped import patched
from replay_trainer.trainers.backends.transformers import TransformersBackend, model_loss
from replay_trainer.training.fused_loss import FusedLoss, is_compiled
from replay_trainer.versions import check_versions


class PreferenceBackend(TransformersBackend):
    is_for_trl = always_keeps_own_batches = True
    scores_eval_rows = False
    takes_labels = False  # Whether a row may be one answer with a label, and not a pair.
    needed_attributes = (*TransformersBackend.needed_attributes, "ref_model")

    def __init__(self, trainer: Trainer, hooks: type) -> None:
        check_versions("trl")
        super().__init__(trainer, hooks)
        self._originals: list[tuple[object, Table]] = []  # Pairs of a prepared dataset and its original.

    def prepare_dataset(self, *args: Any, **kwargs: Any) -> Table:
        if args and self.fix_template_date:  # An option is on.
            rows, tokenizer, *others = args
            has_template = bool(getattr(tokenizer, "chat_template", None))
            argument = f"{others[-1]}_dataset" if others and isinstance(others[-1], str) else "train_dataset"
            args = (preference_table(rows, argument, has_template, self.takes_labels), *args[1:])
        prepared = super().prepare_dataset(*args, **kwargs)
        if args and not hasattr(self.trainer, "accelerator"):  # Still within the trainer's `__init__`.
            self._originals.append((prepared, args[0]))
        return prepared

    def attach(self) -> None:
        # `precompute_ref_log_probs` may have replaced the prepared datasets, so pair them up again by their order.
        eval_dataset = self.trainer.eval_dataset
        eval_datasets = eval_dataset.values() if isinstance(eval_dataset, Mapping) else [eval_dataset]
        current = [self.trainer.train_dataset, *eval_datasets]
        self._originals = [
            (prepared, original) for prepared, (_, original) in zip(current, self._originals, strict=False)
        ]
        super().attach()

    def _original_of(self, rows: RowSet | None) -> RowSet | None:
        return next((original for prepared, original in self._originals if prepared is rows), rows)

    @property
    def original_train_rows(self) -> RowSet | None:
        return self._original_of(self.trainer.train_dataset)

    def _without_unused_columns(self, rows: RowSet) -> RowSet:
        return rows

    def collator(self) -> Collator:
        return PaddingCollator(self.encoder().tokenizer.pad_token_id or 0)

    def replay_source(self, part: Part, max_length: int | None) -> Source:
        limits = (self.max_length, self.encoder().max_length)
        return super().replay_source(part, max_length or min(filter(None, limits), default=None))

    def collator_reads_row(self) -> Callable[[Row], bool]:
        return lambda row: False

    def feature_maker(self) -> FeatureMaker:
        return ColumnFeatures(self.model)

    def on_device(self, inputs: Inputs) -> Inputs:
        return Trainer._prepare_inputs(self.trainer, dict(inputs))

    @property
    def reference_model(self) -> torch.nn.Module | None:
        model = None if getattr(self.args, "sync_ref_model", False) else vars(self.trainer)["ref_model"]
        return getattr(model, "module", model)  # Unwrap a DeepSpeed engine.

    @property
    def _has_stock_loss(self) -> bool:
        """Replay passes have the model's own loss, whatever the parent's is."""
        return not (self.args.use_liger_kernel or self.args.torch_compile or is_compiled(self.trainer.model_wrapped))

    def _pass_to_probe(self, step: list[list[ForwardPass]]) -> ForwardPass | None:
        return next((batch for passes in step for batch in passes if not batch.from_parent_loader), None)

    def fused_loss_for(self, batch: ForwardPass) -> FusedLoss | None:
        return None if batch.from_parent_loader else self.fused_loss

    def _compute_fused_loss(
        self, fused: FusedLoss, model: torch.nn.Module, inputs: dict[str, Any], batch: ForwardPass
    ) -> torch.Tensor:
        return fused.loss(partial(model_loss, model, inputs), inputs, batch.share, sum(batch.tokens))

    @property
    def _pass_compute_loss(self) -> Callable[..., object]:
        return model_loss

    def _pass_training_step(
        self, model: torch.nn.Module, inputs: dict[str, Any], count: torch.Tensor | None
    ) -> torch.Tensor:
        return Trainer.training_step(self.trainer, model, inputs, count)

    def _pass_patches(self) -> AbstractContextManager[None]:
        """Use Trainer's `_prepare_inputs` during a replay pass, because GRPO's would generate completions."""
        return patched(self.trainer, _prepare_inputs=partial(Trainer._prepare_inputs, self.trainer))


class KTOBackend(PreferenceBackend):
    takes_labels = True

    def rows_in(self, inputs: Inputs) -> int:
        return len(inputs["label"])


class DPOBackend(PreferenceBackend):
    scores_eval_rows = True

    def rows_in(self, inputs: Inputs) -> int:
        return len(inputs["input_ids"]) // 2

    def target_rows(self, rows: RowSet) -> RowSet | None:
        """Return the pairs as multiple-choice items, which score how often the chosen answer is the likelier.

        The loss would mislead, since DPO often makes both answers less likely.
        """
        return map_rows(Part("eval", cast(RowSet, self._original_of(rows)), "eval_dataset"), _as_multiple_choice).rows


def _as_multiple_choice(row: Row) -> Row:
    is_chat = not isinstance(row.get("chosen"), str)  # TRL trains on text as it stands.
    pairs = [
        {**row, "chosen": row.get("chosen"), "rejected": row.get("rejected")},
        {**row, "chosen": row.get("rejected"), "rejected": row.get("chosen")},
    ]
    sides = [standard_row(pair, is_chat) for pair in pairs]
    if not all("completion" in side for side in sides):
        raise ValueError("a pair needs a 'prompt', or two conversations, to be scored.")
    answers = [side["completion"] for side in sides]
    if all(isinstance(turns, list) and len(turns) == 1 and not turns[0].get("tool_calls") for turns in answers):
        answers = [turns[0]["content"] for turns in answers]
    return {**sides[0], "choices": answers, "answer": 0}


class GRPOBackend(PreferenceBackend):
    """For RLOO too."""

    def rows_in(self, inputs: Inputs) -> int:
        """Return the completions in a micro-batch. `inputs` has the prompts of a whole round of generation."""
        return self.micro_batch_size
