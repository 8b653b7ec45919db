"""The backend for `trl.RewardTrainer`. Replay and retention rows are pairs, which get the trainer's own loss."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, cast

import datasets
import torch

from replay_trainer.data.columns import Row
from replay_trainer.data.preferences import preference_table
from replay_trainer.data.rows import Part, RowSet, each_row, is_stream, without_progress_bars
from replay_trainer.data.sources import Collator, Inputs, Source
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.distributed import Ranks
from replay_trainer.inference.features import CollatorFeatures, FeatureMaker
from replay_trainer.inference.runner import Runner
from replay_trainer.scoped import patched
from replay_trainer.trainers.backends.transformers import TransformersBackend
from replay_trainer.versions import check_versions


class RewardBackend(TransformersBackend):
    is_for_trl = True
    has_logits = compares_rows = False
    needed_methods = (*TransformersBackend.needed_methods, "_prepare_dataset")
    needed_attributes = (*TransformersBackend.needed_attributes, "_metrics", "_total_train_tokens")

    def attach(self) -> None:
        check_versions("trl")
        super().attach()

    def begin(self, may_use_fast_path: bool, may_join_passes: bool) -> None:
        """A reward model has no language-modelling head, and so no fast path."""

    @property
    def couples_rows(self) -> bool:
        """A batch has all the chosen answers and then all the rejected ones, so it cannot be split by row."""
        return True

    def rows_in(self, inputs: Inputs) -> int:
        return len(inputs["input_ids"]) // 2

    def _without_unused_columns(self, rows: RowSet) -> RowSet:
        return rows

    def _tokenized_pairs(self, rows: RowSet, argument: str) -> datasets.Dataset:
        table = (
            rows if isinstance(rows, datasets.Dataset) else datasets.Dataset.from_list(list(map(dict, each_row(rows))))
        )
        if not any({f"chosen{end}", f"rejected{end}"} <= set(table.column_names) for end in ("", "_ids")):
            raise ValueError(f"{argument} needs pairs, with 'chosen' and 'rejected'. It has {table.column_names}.")
        pairs = preference_table(table, argument, self.encoder().has_chat_template, takes_labels=False)
        with without_progress_bars():
            prepared = cast(datasets.Dataset, self.prepare_dataset(pairs, self.tokenizer, self.args, argument))
        if not len(prepared):
            raise ValueError(f"Every pair of {argument} is longer than max_length. Raise that, or give shorter pairs.")
        return prepared

    def replay_source(self, part: Part, max_length: int | None) -> Source:
        if is_stream(part.rows) or max_length:
            raise ValueError("A reward model replays a table of whole pairs. Drop streaming and replay_max_length.")
        return Source(part.name, self._tokenized_pairs(part.rows, part.origin), self.collator())

    def collator(self) -> Collator:
        """Return the trainer's collator, which then also takes pairs that are not tokenized yet."""

        def collate(rows: list[Row]) -> Inputs:
            is_tokenized = "chosen_ids" in rows[0]
            pairs = rows if is_tokenized else self._tokenized_pairs(rows, "a slice")
            return self.trainer.data_collator([dict(pair) for pair in pairs])

        return collate

    def feature_maker(self) -> FeatureMaker:
        return CollatorFeatures(self.collator(), self.model)

    def _unlogged_loss(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Return the trainer's loss, and leave its logged accuracy and margins to the new pairs."""
        with patched(self.trainer, _metrics=defaultdict(lambda: defaultdict(list)), _total_train_tokens=0):
            return type(self.trainer).compute_loss(self.trainer, *args, **kwargs)  # type: ignore[return-value]

    @property
    def _pass_compute_loss(self) -> Callable[..., object]:
        return self._unlogged_loss

    def runner(self, model: torch.nn.Module, encoder: Encoder, batch_size: int, ranks: Ranks | None = None) -> Runner:
        return Runner(model, encoder, batch_size, ranks or self.ranks, None, self._unlogged_loss)
