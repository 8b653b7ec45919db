"""The data half of `TransformersBackend`: prepares and collates replay rows as `Trainer` does its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, cast

import datasets
from torch.utils.data import DataLoader, Dataset
from transformers import Trainer

from replay_trainer.data.columns import Row
from replay_trainer.data.media import MEDIA_COLUMNS, check_media_reaches_model, has_media
from replay_trainer.data.model_kinds import inner_model
from replay_trainer.data.processing import MediaCollator
from replay_trainer.data.rows import Part, RowSet, Table, first_row, size_of, underlying
from replay_trainer.data.sources import (
    MAX_PREPARED_ROWS,
    Collator,
    Inputs,
    Source,
    Truncation,
    processed_source,
    shuffled_stream,
    tokenized_source,
)
from replay_trainer.data.tokenizing import is_raw
from replay_trainer.inference.features import CollatorFeatures, ColumnFeatures, FeatureMaker
from replay_trainer.replay.buffer import BufferRows
from replay_trainer.training.backend import SUPPORTED_PARENTS, TrainerBackend


class TrainerDataBackend(TrainerBackend):
    """Prepares rows for one trainer.

    Args:
        trainer: The trainer, which may not have run its parent's `__init__` yet.
        hooks: The mixin class that overrides Trainer's hooks. Its `super()` is `parent`, the stock trainer.
    """

    is_for_trl: ClassVar[bool] = False  # TRL's trainers add a PEFT adapter themselves, and fuse their losses.

    def __init__(self, trainer: Trainer, hooks: type) -> None:
        super().__init__(trainer)
        self._hooks = hooks

    @property
    def parent(self) -> Trainer:
        return cast(Trainer, super(self._hooks, self.trainer))

    def prepare_dataset(self, *args: Any, **kwargs: Any) -> Table:
        """Call the parent's `_prepare_dataset`, which TRL's trainers run in their `__init__`."""
        return self.parent._prepare_dataset(*args, **kwargs)  # type: ignore[attr-defined]

    @property
    def original_train_rows(self) -> RowSet | None:
        return self.trainer.train_dataset

    def _without_unused_columns(self, rows: RowSet) -> RowSet:
        return self.trainer._remove_unused_columns(rows) if isinstance(rows, datasets.Dataset) else rows

    def collator(self) -> Collator:
        return self.trainer._get_collator_with_removed_columns(self.trainer.data_collator)

    def train_source(self) -> Source:
        """Return `train_dataset` as a source."""
        if self.trainer.train_dataset is None:
            raise ValueError("replay_dataset is mixed into train_dataset, which is missing. Pass one.")
        return Source("train_dataset", self._without_unused_columns(self.trainer.train_dataset), self.collator())

    @property
    def _prepares_rows(self) -> bool:
        """Whether the parent tokenizes rows itself. A subclass for one of TRL's trainers says so."""
        return False

    def replay_source(self, part: Part, max_length: int | None) -> Source:
        """Return replay rows ready to collate: by the processor, by the user's collator, or tokenized here."""
        first = first_row(part)
        media_collator = MediaCollator(self.encoder(max_length))
        check_media_reaches_model(first, media_collator.encoder.inputs or first, f"The rows of {part.origin}")
        needs_processor = media_collator.handles_part(part)
        if needs_processor and not self.collator_reads_row()(first):
            return processed_source(part, media_collator)
        if needs_processor or self.couples_rows:  # Only the user's collator can read these.
            return Source(part.name, part.rows, self.collator())
        size = size_of(part.rows) if isinstance(underlying(part.rows), Sequence | datasets.Dataset) else None
        if (size or 0) > MAX_PREPARED_ROWS and (self._prepares_rows or is_raw(first_row(part))):
            # Too many to tokenize in advance, so they are streamed.
            source = self.replay_source(shuffled_stream(part, self.data_seed), max_length)
            source.corpus_size = size
            return source
        if isinstance(part.rows, BufferRows) and not is_raw(first_row(part)):  # A trainer has prepared them before.
            return Source(part.name, part.rows, self.collator())
        return self._tokenized(part, f"replay source {part.name!r}", max_length)

    def _tokenized(self, part: Part, title: str, max_length: int | None) -> Source:
        encoder = self.encoder(max_length)
        if not is_raw(first_row(part)):
            try:
                part = replace(part, rows=self._without_unused_columns(part.rows))
            except ValueError:
                wanted = "'text', 'messages', 'prompt' with 'completion', or the model's inputs"
                raise ValueError(f"{part.origin} needs {wanted}; it has {list(first_row(part))}.") from None
        else:
            self._check_takes_text(part)
        self.truncations.append(Truncation(title, encoder.max_length))
        return tokenized_source(part, inner_model(self.model), encoder, self.collator(), self.truncations[-1])

    @property
    def unsupported_parent(self) -> str | None:
        owner = next(cls for cls in type(self.trainer).__mro__ if "compute_loss" in vars(cls))
        return owner.__name__ if owner.__module__.startswith("trl.") and not self.is_for_trl else None

    def _check_takes_text(self, part: Part) -> None:
        if parent := self.unsupported_parent:
            raise ValueError(
                f"{parent} is not supported, so {part.origin} cannot be replayed under it. {SUPPORTED_PARENTS} "
                "are. `replay-trainer compare` can measure any trainer's model."
            )

    def parent_dataloader(self) -> DataLoader:
        return self.parent.get_train_dataloader()

    def row_formatter(self) -> Callable[[Row], Row]:
        return lambda row: row

    def collator_reads_row(self) -> Callable[[Row], bool]:
        """Return a test of whether a row has the raw columns that the user's own collator reads."""
        rows = self.trainer.train_dataset
        if rows is None or self._prepares_rows or self.args.remove_unused_columns or self._has_trl_collator:
            return lambda row: False
        is_indexed = size_of(rows) and not isinstance(rows, Mapping)
        first = rows[0] if is_indexed else dict.fromkeys(getattr(rows, "column_names", None) or ())
        # These two columns only name the row's replay source or retention slice.
        columns = first.keys() - {"source", "slice"} if isinstance(first, Mapping) else set()
        is_for_collator = bool(columns) and "input_ids" not in columns
        knows_media = has_media(first) or not columns.isdisjoint(MEDIA_COLUMNS)

        def is_collated(row: Row) -> bool:
            has_columns = is_for_collator and isinstance(row, Mapping) and columns <= row.keys()
            return has_columns and (knows_media or not has_media(row))

        return is_collated

    @property
    def _has_trl_collator(self) -> bool:
        return type(self.trainer.data_collator).__module__.startswith("trl.")

    def feature_maker(self) -> FeatureMaker:
        """Return what turns a held-out row into model inputs."""
        return ColumnFeatures(self.model) if self._has_trl_collator else CollatorFeatures(self.collator(), self.model)

    def row_order(self) -> Sequence[int]:
        sampler = self.trainer._get_train_sampler(cast(Dataset[Row], self.trainer.train_dataset))
        if type(sampler).__name__ == "BatchRebalanceSampler" or hasattr(sampler, "num_replicas"):
            raise ValueError(
                f"Replay splits the rows among the ranks itself, so it cannot use a {type(sampler).__name__}. "
                "Use Trainer's default sampler."
            )
        return range(size_of(self.trainer.train_dataset) or 0) if sampler is None else cast(Sequence[int], sampler)

    @property
    def micro_batch_size(self) -> int:
        accelerator = self.trainer.accelerator
        return self.trainer._train_batch_size // (accelerator.num_processes if accelerator.split_batches else 1)

    def on_device(self, inputs: Inputs) -> Inputs:
        return self.trainer._prepare_inputs(dict(inputs))
