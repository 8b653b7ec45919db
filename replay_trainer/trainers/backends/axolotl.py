"""The backend for Axolotl's trainer.

Axolotl packs rows in its sampler. Here the packs are made once, as TRL does, and each pack counts as one row.
"""

from collections.abc import Sequence
from typing import Any, cast

import datasets
from torch.utils.data import Dataset, RandomSampler, SequentialSampler

from replay_trainer.data.columns import Row
from replay_trainer.data.rows import Part
from replay_trainer.data.sources import MAX_PREPARED_ROWS, Source
from replay_trainer.trainers.backends.transformers import TransformersBackend


class Packs(Dataset):
    """A dataset whose items are packs. A pack is a list of rows, which Axolotl's collator concatenates."""

    def __init__(self, rows: datasets.Dataset, bins: list[list[int]], has_masks: bool) -> None:
        self.rows = rows.select_columns(["input_ids", "labels"])
        self.bins = bins
        self.has_masks = has_masks

    def __len__(self) -> int:
        return len(self.bins)

    def __getitem__(self, index: int) -> Row:
        return cast(Row, [self._with_positions(self.rows[int(row)]) for row in self.bins[index]])

    def _with_positions(self, row: Row) -> Row:
        length = len(row["input_ids"])
        fields = {**row, "position_ids": list(range(length))}
        if self.has_masks:
            fields["attention_mask"] = [1] * length
        return fields


class AxolotlBackend(TransformersBackend):
    needed_methods = (*TransformersBackend.needed_methods, "_create_multipack_sampler")
    _new_packs: tuple[object, Packs] | None = None

    @property
    def _axolotl(self) -> Any:
        """The trainer, untyped, because Axolotl is not installed where mypy runs."""
        return self.trainer

    @property
    def _packs_rows(self) -> bool:
        return bool(self._axolotl.args.sample_packing and not self._axolotl.args.pretraining)

    @property
    def max_length(self) -> int | None:
        return self._axolotl.args.max_seq_length

    def _packed(self, rows: object, name: str) -> Packs:
        """Pack tokenized rows with Axolotl's own sampler. `name` is what errors call the rows."""
        if not isinstance(rows, datasets.Dataset) or not {"input_ids", "labels"} <= set(rows.column_names):
            raise ValueError(
                f"With sample_packing, {name} must be raw rows, or a table of input_ids and labels, and no more than "
                f"{MAX_PREPARED_ROWS:,} of them if they are raw. Take a sample, or set sample_packing to false."
            )
        sampler = self._axolotl._create_multipack_sampler(SequentialSampler(rows), rows)
        sampler.drop_last = False
        sampler.set_epoch(0)
        bins = [pack for batch in sampler.generate_batches() for pack in batch]
        return Packs(rows, bins, not self._axolotl.args.sample_packing_drop_attention_mask)

    def train_source(self) -> Source:
        if not self._packs_rows:
            return super().train_source()
        rows = self.trainer.train_dataset
        if self._new_packs is None or self._new_packs[0] is not rows:
            self._new_packs = rows, self._packed(rows, "the new data")
        return Source("train_dataset", self._new_packs[1], self.collator())

    def replay_source(self, part: Part, max_length: int | None) -> Source:
        source = super().replay_source(part, max_length or self.max_length)
        if not self._packs_rows:
            return source
        return Source(part.name, self._packed(source.rows, f"the replay source {part.name!r}"), self.collator())

    def row_order(self) -> Sequence[int]:
        if not self._packs_rows:
            return super().row_order()
        packs = range(self.train_source().size or 0)
        return packs if self._axolotl.args.curriculum_sampling else cast(Sequence[int], RandomSampler(packs))

    @property
    def micro_batch_size(self) -> int:
        """The rows in a micro-batch. By default, Axolotl puts a whole micro-batch in one long pack."""
        return 1 if self._packs_rows and not self._axolotl.args.multipack_real_batches else super().micro_batch_size
