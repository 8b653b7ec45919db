"""Distillation's settings. `replay_kl_weight` and `lwf_weight`, which turn it on, are with the other loss weights."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from replay_trainer.config.sequence import SequenceSettings
from replay_trainer.config.settings import REPLAY, setting
from replay_trainer.methods.settings import MethodSettings

if TYPE_CHECKING:
    from replay_trainer.methods.base import Method
    from replay_trainer.methods.context import TaskStart


@dataclass(kw_only=True)
class DistillationSettings(MethodSettings):
    order = 10

    first_token_weight: float | None = setting(
        None,
        "A factor on the KL at a replay row's first labelled token, which sets the answer's format. Defaults to 1.",
        needs=REPLAY,
        fallback=1.0,
    )
    teacher_top_k: int | None = setting(
        None, "Store the starting model's so many likeliest tokens beforehand, and keep no copy of it."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_numbers("first_token_weight")
        self.check_numbers("teacher_top_k", minimum=1, whole=True)

    def make_methods(self, has_replay: bool) -> list["Method"]:
        from replay_trainer.methods.distillation.method import Distillation

        if not self.replay_kl_weight and self.auto is False:  # Or else the KL weight may still be chosen.
            self.check_unused(["first_token_weight"], "without distillation. Set replay_kl_weight, or drop it.")
            if not self.lwf_weight:
                self.check_unused(["teacher_top_k"], "without distillation. Set replay_kl_weight or lwf_weight.")
        methods = super().make_methods(has_replay)
        if self.lwf_weight or (self.replay_kl_weight and has_replay and self.replay_ratio != 0):
            methods.append(Distillation(self.teacher_top_k, self.value_of("first_token_weight")))
        return methods

    def check_sequence(self, sequence: SequenceSettings, has_replay_dataset: bool) -> None:
        super().check_sequence(sequence, has_replay_dataset)
        if sequence.buffer_top_k and not (has_replay_dataset or self.lwf_weight):
            self.check_unused(["teacher_top_k"], "where the buffer stores its own outputs. Drop it.")

    def changes_for_task(self, task: "TaskStart") -> dict[str, Any]:
        if task.will_grow and self.teacher_top_k:
            raise ValueError("teacher_top_k cannot follow a classifier whose labels grow. Drop it.")
        changes = super().changes_for_task(task)
        changes["lwf_weight"] = 0.0 if task.protects_nothing else self.lwf_weight
        if not (task.has_replay or changes["lwf_weight"]):
            changes["teacher_top_k"] = None
        return changes
