"""`SentenceTransformerTrainer`, whose losses compare each row with the others of its batch."""

from replay_trainer.adapters.transformers import TransformersAdapter
from replay_trainer.data.columns import Row
from replay_trainer.data.rows import RowSet
from replay_trainer.data.sources import Collator, Inputs


class EmbeddingsAdapter(TransformersAdapter):
    has_logits = False
    needed_attributes = (*TransformersAdapter.needed_attributes, "loss")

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

        def in_order(rows: list[Row]) -> Inputs:
            return collate([{name: row[name] for name in (order if row.keys() == set(order) else row)} for row in rows])

        return in_order
