"""The settings of GEM and A-GEM."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from replay_trainer.config.sequence import SequenceSettings
from replay_trainer.config.settings import REPLAY, setting
from replay_trainer.methods.settings import MethodSettings

if TYPE_CHECKING:
    from replay_trainer.methods.base import Method

_ON_GRADIENT = ["gem", "agem"]
_ON_UPDATE = ["gem_update", "agem_update"]


@dataclass(kw_only=True)
class GEMSettings(MethodSettings):
    order = 40

    gradient_projection: str | None = setting(
        None,
        "Keep each step from raising the loss on replay data: 'gem' on each source, or 'agem' on their mix. Those move "
        "the gradient. 'gem_update' and 'agem_update' move the optimizer's update, as Adam needs.",
        needs=REPLAY,
    )
    projection_rows: int | None = setting(
        None, "Rows in each of those memory gradients. Defaults to a step's rows.", needs=REPLAY
    )
    projection_margin: float | None = setting(
        None,
        "On the update: the least cosine with each memory's descent. Defaults to 0.1 under Adam, and else to 0.",
        needs=REPLAY,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_numbers("projection_rows", minimum=1, whole=True)
        self.check_numbers("projection_margin")
        kinds = _ON_GRADIENT + _ON_UPDATE
        if self.gradient_projection not in (None, *kinds):
            raise ValueError(f"gradient_projection must be one of {kinds}, not {self.gradient_projection!r}.")
        if self.projection_margin is not None and self.gradient_projection not in _ON_UPDATE:
            raise ValueError("projection_margin is for gradient_projection='gem_update' or 'agem_update'. Drop it.")
        if (self.projection_margin or 0) >= 1:
            raise ValueError(f"projection_margin is a cosine, and must be below 1, not {self.projection_margin}.")
        if not self.gradient_projection:
            self.check_unused(["projection_rows"], "without gradient_projection. Set that, or drop it.")

    def make_methods(self, has_replay: bool) -> list["Method"]:
        from replay_trainer.methods.gem.method import GradientGEM, UpdateGEM

        methods = super().make_methods(has_replay)
        if self.gradient_projection in _ON_GRADIENT:
            methods.append(GradientGEM(self.gradient_projection, self.projection_rows))
        if self.gradient_projection in _ON_UPDATE:
            methods.append(UpdateGEM(self.gradient_projection, self.projection_rows, self.projection_margin))
        return methods

    def check_sequence(self, sequence: SequenceSettings, has_replay_dataset: bool) -> None:
        super().check_sequence(sequence, has_replay_dataset)
        if self.gradient_projection in _ON_UPDATE and sequence.adapter_per_task:
            raise ValueError(
                f"gradient_projection={self.gradient_projection!r} would move the weights that "
                f"{sequence.adapter_per_task} keeps frozen. Drop one of the two settings."
            )
