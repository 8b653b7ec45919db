"""The backend for `SentenceTransformerTrainer`, whose losses compare each row with the others in its batch."""

from replay_trainer.data.columns import SETTING_COLUMNS, Fields, Row
from replay_trainer.data.rows import RowSet
from replay_trainer.data.sources import Collator
from replay_trainer.trainers.backends.transformers import TransformersBackend


class EmbeddingsBackend(TransformersBackend):
    has_logits = False
    needed_attributes = (*TransformersBackend.needed_attributes, "loss")

    def attach(self) -> None:
        if isinstance(self.trainer.loss, dict):  # type: ignore[attr-defined]
            raise ValueError("With a dict of losses there is no one loss for replay and retention rows. Give one loss.")
        super().attach()

    @property
    def couples_rows(self) -> bool:
        return True

    def _without_unused_columns(self, rows: RowSet) -> RowSet:
        return rows

    def collator(self) -> Collator:
        """Return the trainer's collator, with each row's columns put in the order of `train_dataset`.

        The collator takes a column's role from its position, and a replay file may order the same columns differently.
        """
        collate = self.trainer.data_collator
        column_names = getattr(self.trainer.train_dataset, "column_names", None)
        order = column_names if isinstance(column_names, list) else []

        def in_order(row: Row) -> Fields:
            columns = [name for name in row if name in order or name not in SETTING_COLUMNS]
            if not (order and set(order) <= set(columns)):
                return {name: row[name] for name in columns}
            if unknown := [name for name in columns if name not in order and not name.startswith("negative")]:
                raise ValueError(f"the columns {unknown}, which train_dataset lacks, would be embedded too. Drop them.")
            return {name: row[name] for name in dict.fromkeys([*order, *columns])}

        return lambda rows: collate(list(map(in_order, rows)))
