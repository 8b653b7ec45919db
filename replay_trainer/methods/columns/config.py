"""The setting that turns progressive columns on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from replay_trainer.config.settings import ADAPTER_PER_TASK, setting
from replay_trainer.methods.settings import SequenceMethodSettings

if TYPE_CHECKING:
    from replay_trainer.methods.base import Method


@dataclass(kw_only=True)
class ColumnSettings(SequenceMethodSettings):
    column_rank: int | None = setting(
        None, "Train a new progressive column of this rank for each task.", tags=[ADAPTER_PER_TASK]
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_numbers("column_rank", minimum=1, whole=True)

    def make_methods(self) -> list["Method"]:
        from replay_trainer.methods.columns.method import ProgressiveColumns

        methods = super().make_methods()
        if self.column_rank:
            methods.append(ProgressiveColumns(self.column_rank))
        return methods

    def fixed_in_sequence(self) -> dict[str, Any]:
        return super().fixed_in_sequence() | {"columns": self.column_rank is not None}
