"""HAT's settings."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from replay_trainer.config.settings import ADAPTER_PER_TASK, setting
from replay_trainer.methods.settings import SequenceMethodSettings

if TYPE_CHECKING:
    from replay_trainer.methods.base import Method


@dataclass(kw_only=True)
class HATSettings(SequenceMethodSettings):
    hat: bool = setting(
        False,
        "Hard Attention to the Task: each task takes and gates some units of one adapter.",
        tags=[ADAPTER_PER_TASK],
    )
    hat_rank: int = setting(16, "That adapter's units in each linear layer, for all the tasks together.")
    hat_sparsity: float = setting(0.75, "HAT's c: the weight of the loss on taking free units.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_numbers("hat_rank", minimum=1, whole=True)
        self.check_numbers("hat_sparsity")
        if not self.hat:
            self.check_unused(["hat_rank", "hat_sparsity"], "without hat=True. Set that, or drop it.")

    def make_methods(self) -> list["Method"]:
        from replay_trainer.methods.hat.method import HAT

        methods = super().make_methods()
        if self.hat:
            methods.append(HAT(self.hat_rank, self.hat_sparsity))
        return methods

    def fixed_in_sequence(self) -> dict[str, Any]:
        return super().fixed_in_sequence() | {"hat_rank": self.hat_rank if self.hat else None}
