"""TRL's DPO, KTO and GRPO trainers. They keep their batches and loss, and replay rows get a language model's."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, cast

import torch
from transformers import Trainer

from replay_trainer.data.columns import Row
from replay_trainer.data.layouts import standard_row
from replay_trainer.data.preferences import preference_table
from replay_trainer.data.rows import Part, RowSet, Table, map_rows
from replay_trainer.data.sources import Collator, Inputs, Source
from replay_trainer.data.tokenizing import PaddingCollator
from replay_trainer.inference.features import ColumnFeatures, FeatureMaker
from replay_trainer.scoped import patched
from replay_trainer.trainers.backends.transformers import TransformersBackend
from replay_trainer.versions import check_versions


class PreferenceBackend(TransformersBackend):
    is_for_trl = always_keeps_own_batches = True
    scores_eval_rows = False
    takes_labels = False  # Whether a row may be one answer with a label, and not a pair.
    needed_attributes = (*TransformersBackend.needed_attributes, "ref_model")

    def __init__(self, trainer: Trainer, hooks: type) -> None:
        check_versions("trl")
        super().__init__(trainer, hooks)
        self._given: list[tuple[object, Table]] = []  # Each prepared dataset, and what it was.

    def prepare_dataset(self, *args: Any, **kwargs: Any) -> Table:
        if args and self.fix_template_date:  # An option is on.
            rows, tokenizer, *others = args
            has_template = bool(getattr(tokenizer, "chat_template", None))
            argument = f"{others[-1]}_dataset" if others and isinstance(others[-1], str) else "train_dataset"
            args = (preference_table(rows, argument, has_template, self.takes_labels), *args[1:])
        prepared = super().prepare_dataset(*args, **kwargs)
        self._given += [(prepared, args[0])] if args and not hasattr(self.trainer, "accelerator") else []
        return prepared

    def attach(self) -> None:
        """`precompute_ref_log_probs` has replaced the prepared datasets by now, in the order that they were made."""
        held_out = self.trainer.eval_dataset
        now = [self.trainer.train_dataset, *(held_out.values() if isinstance(held_out, Mapping) else [held_out])]
        self._given = [(prepared, given) for prepared, (_, given) in zip(now, self._given, strict=False)]
        super().attach()

    def _as_given(self, rows: RowSet | None) -> RowSet | None:
        return next((given for prepared, given in self._given if prepared is rows), rows)

    @property
    def given_new_rows(self) -> RowSet | None:
        return self._as_given(self.trainer.train_dataset)

    def _trimmed(self, rows: RowSet) -> RowSet:
        return rows

    def collator(self) -> Collator:
        return PaddingCollator(self.encoder().tokenizer.pad_token_id or 0)

    def replay_source(self, part: Part, max_length: int | None) -> Source:
        limits = (getattr(self.args, "max_length", None), self.encoder().max_length)
        return super().replay_source(part, max_length or min(filter(None, limits), default=None))

    def collated_rows(self) -> Callable[[Row], bool]:
        return lambda row: False

    def feature_maker(self) -> FeatureMaker:
        return ColumnFeatures(self.model)

    def on_device(self, inputs: Inputs) -> Inputs:
        return Trainer._prepare_inputs(self.trainer, dict(inputs))

    @property
    def reference_model(self) -> torch.nn.Module | None:
        found = None if getattr(self.args, "sync_ref_model", False) else vars(self.trainer)["ref_model"]
        return getattr(found, "module", found)  # Within DeepSpeed's engine.

    @property
    def _rows_loss(self) -> Callable[..., object]:
        return lambda model, inputs, **_: model(**inputs, use_cache=False).loss

    def _rows_step(self, model: torch.nn.Module, inputs: dict[str, Any], count: torch.Tensor | None) -> torch.Tensor:
        return Trainer.training_step(self.trainer, model, inputs, count)

    def _within_a_pass(self) -> AbstractContextManager[None]:
        """GRPO's own would generate."""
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
        """The share of pairs whose better answer is the likelier. DPO often makes both less likely."""
        return map_rows(Part("eval", cast(RowSet, self._as_given(rows)), "eval_dataset"), _as_a_choice).rows


def _as_a_choice(row: Row) -> Row:
    is_chat = not isinstance(row.get("chosen"), str)  # TRL trains on text as it stands.
    pairs = ({**row, "chosen": row.get(one), "rejected": row.get(other)} for one, other in _ORDERS)
    sides = [standard_row(pair, is_chat) for pair in pairs]
    if not all("completion" in side for side in sides):
        raise ValueError("a pair needs a 'prompt', or two conversations, to be scored.")
    answers = [side["completion"] for side in sides]
    if all(isinstance(one, list) and len(one) == 1 and not one[0].get("tool_calls") for one in answers):
        answers = [turns[0]["content"] for turns in answers]
    return {**sides[0], "choices": answers, "answer": 0}


_ORDERS = (("chosen", "rejected"), ("rejected", "chosen"))


class GRPOBackend(PreferenceBackend):
    def rows_in(self, inputs: Inputs) -> int:
        """Completions. What its loader gives is the prompts of a whole round of generation."""
        return self.micro_batch_size
