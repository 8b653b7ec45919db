"""The backend for `trl.SFTTrainer`, which tokenizes rows itself and has its own loss."""

import copy
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, cast

import torch
from transformers import Trainer, TrainingArguments

from replay_trainer.data.batching import ForwardPass, labelled_tokens
from replay_trainer.data.columns import Row
from replay_trainer.data.model_kinds import inner_model
from replay_trainer.data.rows import Part, RowSet, Table, each_row, first_row
from replay_trainer.data.sources import Source, Truncation
from replay_trainer.data.tokenizing import PaddingCollator, is_raw
from replay_trainer.replay.fixed import collated
from replay_trainer.scoped import patched
from replay_trainer.trainers.backends.sft_rows import SFTRowPreparer
from replay_trainer.trainers.backends.transformers import TransformersBackend, copy_args
from replay_trainer.training.fused_loss import FusedLoss
from replay_trainer.versions import check_has, check_versions

if TYPE_CHECKING:
    from trl import SFTConfig, SFTTrainer


class SFTBackend(TransformersBackend):
    trainer: "SFTTrainer"
    tokenizes_rows = is_for_trl = True
    needed_methods = (*TransformersBackend.needed_methods, "_prepare_dataset")
    needed_attributes = (
        *TransformersBackend.needed_attributes,
        *("_skip_prepare_dataset", "_formatting_func", "_metrics", "_total_train_tokens", "completion_only_loss"),
        "aux_loss_enabled",
    )

    _raw_rows: RowSet | None = None
    _prepared_rows: RowSet | None = None
    _eval_datasets: tuple[tuple[RowSet, RowSet], ...] = ()  # Pairs of a prepared eval dataset and its original.

    @property
    def args(self) -> "SFTConfig":
        return cast("SFTConfig", self.trainer.args)

    def attach(self) -> None:
        check_versions("trl")
        module = sys.modules["trl.trainer.sft_trainer"]
        if not hasattr(module, "_patch_chunked_ce_lm_head"):
            check_has(module, "add_fused_lm_head")
        super().attach()

    def prepare_dataset(self, *args: Any, **kwargs: Any) -> Table:
        """Prepare a dataset as TRL does, and count the training rows that truncation cuts or leaves out."""
        if len(args) != 6:
            return super().prepare_dataset(*args, **kwargs)
        rows, tokenizer, settings, packing, formatting_func, name = args
        is_trained = name == "train" and self._raw_rows is None
        if is_trained:
            self._raw_rows = rows
        if self.fix_template_date is None:  # No option is on.
            return super().prepare_dataset(*args, **kwargs)
        self.fix_template_date(tokenizer, settings)
        truncation = None
        if is_trained:
            truncation = Truncation("train_dataset", settings.max_length)
            self.truncations.append(truncation)
        preparer = SFTRowPreparer(
            self.trainer, super().prepare_dataset, tokenizer, settings, packing, name, self.template_time
        )
        prepared = preparer.prepare_trainer_dataset(rows, formatting_func, truncation)
        if is_trained:
            self._prepared_rows = prepared
        elif "args" not in vars(self.trainer):  # Still within the trainer's `__init__`.
            self._eval_datasets += ((prepared, rows),)
        return prepared

    def original_eval_rows(self, rows: RowSet) -> RowSet:
        return next((raw for prepared, raw in self._eval_datasets if prepared is rows), rows)

    @property
    def pack_length(self) -> int | None:
        return self.args.max_length if self.args.packing else None

    @property
    def original_train_rows(self) -> RowSet | None:
        """The training rows before TRL prepared them, unless a script has replaced `train_dataset` since."""
        return self._raw_rows if self.trainer.train_dataset is self._prepared_rows else self.trainer.train_dataset

    @property
    def _prepares_rows(self) -> bool:
        return not self.trainer._skip_prepare_dataset

    def _tokenized(self, part: Part, title: str, max_length: int | None) -> Source:
        if not self._prepares_rows:
            return super()._tokenized(part, title, max_length)
        args = copy_args(self.args, max_length=max_length or self.args.max_length)
        preparer = SFTRowPreparer(
            self.trainer, super().prepare_dataset, self.tokenizer, args, args.packing, title, self.template_time
        )
        self.truncations.append(Truncation(title, args.max_length))
        source = Source(
            part.name,
            self._without_unused_columns(preparer.prepare_replay_source(part, self.truncations[-1])),
            self.collator(),
        )
        if is_raw(first_row(part)) and not self._has_trl_collator and _loses_labels(source):
            source.collator = PaddingCollator(self.encoder().tokenizer.pad_token_id or 0)
        return source

    def row_formatter(self) -> Callable[[Row], Row]:
        """Return a function that turns a row with the training rows' columns into text, as TRL would.

        It uses `formatting_func` or `dataset_text_field`, and leaves other rows as they are.
        """
        if self._raw_rows is None:
            return super().row_formatter()
        formatting_func, field = self.trainer._formatting_func, self.args.dataset_text_field
        columns = next(iter(each_row(self._raw_rows))).keys() - {"source", "slice"}
        applies = "input_ids" not in columns and (formatting_func is not None or (field != "text" and field in columns))

        def rewrite(row: Row) -> Row:
            if not (applies and isinstance(row, Mapping) and "metric" not in row and columns <= row.keys()):
                return row
            text = formatting_func(cast(dict[str, object], row)) if formatting_func else row[field]
            return {"text": text, **{key: row[key] for key in ("document", "is_target") if key in row}}

        return rewrite

    @property
    def _has_stock_loss(self) -> bool:
        is_plain = self.args.loss_type in (None, "nll", "chunked_nll") and not self.trainer.aux_loss_enabled
        return is_plain and super()._has_stock_loss

    def fused_loss_for(self, batch: ForwardPass) -> FusedLoss | None:
        """On an accelerator, new rows keep TRL's own kernel, which never holds the whole logits either."""
        return self.fused_loss if self.args.device.type == "cpu" or all(batch.is_replay) else None

    def _compute_fused_loss(
        self, fused: FusedLoss, model: torch.nn.Module, inputs: dict[str, Any], batch: ForwardPass
    ) -> torch.Tensor:
        """Compute the fused loss, and record the metrics that TRL's `compute_loss` would have logged."""
        loss = super()._compute_fused_loss(fused, model, inputs | {"use_cache": False}, batch)
        if self.args.device.type != "cpu":  # These are replay rows, and reading their metrics would stall the device.
            return loss
        trainer = self.trainer
        losses = fused.last_losses
        assert losses is not None
        mask = inputs.get("attention_mask")
        input_tokens = inputs["input_ids"].numel() if mask is None else int(mask.sum())
        totals = [float(losses.entropy.sum()), float(losses.is_top.sum()), sum(batch.tokens), input_tokens]
        entropy, correct, labelled, tokens = map(sum, zip(*self.ranks.gather(totals), strict=True))
        trainer._total_train_tokens += tokens
        logs = trainer._metrics["train"]
        logs["entropy"].append(entropy / max(labelled, 1))
        logs["mean_token_accuracy"].append(correct / max(labelled, 1))
        logs["num_tokens"] = [trainer._total_train_tokens]
        return loss

    def _pass_patches(self) -> AbstractContextManager[None]:
        """Make TRL's loss skip the output layer for prompts and padding on a CPU, as it does on a GPU."""
        utilities = sys.modules["trl.trainer.utils"]
        if self.args.device.type != "cpu" or not hasattr(utilities, "_use_triton"):
            return nullcontext()
        return patched(utilities, _use_triton=lambda device: True)

    def unlogged_pass(self, batch: ForwardPass) -> None:
        """Run a forward and backward pass that is left out of TRL's token count and running means."""
        with patched(self.trainer, _metrics={"train": defaultdict(list)}, _total_train_tokens=0):
            super().unlogged_pass(batch)

    def _copy_trainer(self, model: torch.nn.Module, args: TrainingArguments) -> Trainer:
        helper = cast("SFTTrainer", super()._copy_trainer(model, args))
        module = sys.modules["trl.trainer.sft_trainer"]  # TRL patches the model for its loss, which a copy has lost.
        if hasattr(module, "add_fused_lm_head"):
            module.add_fused_lm_head(inner_model(model), outputs=("log_probs", "entropy", "is_top1"))
        elif self.args.loss_type == "chunked_nll":  # Before TRL 1.15.
            module._patch_chunked_ce_lm_head(inner_model(model), module._CHUNKED_LM_HEAD_CHUNK_SIZE, helper._is_vlm)
        helper._metrics = copy.deepcopy(self.trainer._metrics)
        return helper


def _loses_labels(source: Source) -> bool:
    """Return whether the collator leaves most rows with no label, as one does that looks for a response template."""
    rows = source.sample()[:32]
    masked = sum(not sum(labelled_tokens(collated(source, [row]), [row], True)) for row in rows)
    return 2 * masked > len(rows)
