"""`SentenceTransformerTrainer`, whose losses compare each row with the others of its batch."""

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

    def _trimmed(self, rows: RowSet) -> RowSet:
        return rows

    def collator(self) -> Collator:
        """It takes a column's role from its place, which a file of the same columns need not keep."""
        known, collate = getattr(self.trainer.train_dataset, "column_names", None), self.trainer.data_collator
        order = known if isinstance(known, list) else []

        def in_order(row: Row) -> Fields:
            own = [name for name in row if name in order or name not in SETTING_COLUMNS]
            if not (order and set(order) <= set(own)):
                return {name: row[name] for name in own}
            if unknown := [name for name in own if name not in order and not name.startswith("negative")]:
                raise ValueError(f"the columns {unknown}, which train_dataset lacks, would be embedded too. Drop them.")
            return {name: row[name] for name in dict.fromkeys([*order, *own])}

        return lambda rows: collate(list(map(in_order, rows)))
