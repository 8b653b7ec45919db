"""The settings of every sequence of tasks: its replay buffer and its baselines."""

from dataclasses import dataclass
from numbers import Real

from replay_trainer.config.settings import ADAPTER_PER_TASK, Settings, setting

BUFFER_POLICIES = ("reservoir", "balanced", "prioritised")


@dataclass(kw_only=True)
class SequenceSettings(Settings):
    """The part of `SequenceConfig` that belongs to no method."""

    buffer_size: int | None = setting(
        None,
        "Rows kept of the earlier tasks, to replay or to project on. Defaults to 0, or 512 under auto.",
        fallback=0,
    )
    buffer_policy: str = setting("balanced", "'balanced' by task, 'reservoir', or 'prioritised' by forgetting.")
    buffer_top_k: int | None = setting(None, "Store so many outputs for each token, for replay_kl_weight: DER.")
    buffer_share: float = setting(0.5, "The buffer's share of the replayed rows, where there is a replay_dataset too.")
    plain_baseline: bool = setting(False, "Also train the tasks with no protection, and report that beside.")
    isolated_baseline: bool = setting(False, "Also train each task alone, for FWT against isolation.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_numbers("buffer_size", whole=True)
        self.check_numbers("buffer_top_k", minimum=1, whole=True)
        if self.buffer_policy not in BUFFER_POLICIES:
            raise ValueError(f"buffer_policy must be one of {list(BUFFER_POLICIES)}, not {self.buffer_policy!r}.")
        if not (isinstance(self.buffer_share, Real) and 0 < self.buffer_share < 1):
            raise ValueError(f"buffer_share must be above 0 and below 1, not {self.buffer_share!r}.")
        if not self.buffer_size:
            names = ("buffer_policy", "buffer_top_k", "buffer_share")
            self.check_unused(names, "without buffer_size. Set that, or drop it.")
        per_task = self.tagged(ADAPTER_PER_TASK)
        if len(per_task) > 1:
            raise ValueError(f"{' and '.join(per_task)} each give a task its own model. Choose one.")
        if per_task:
            self.check_unused(["buffer_size"], f"with {per_task[0]}, where earlier tasks never change. Drop it.")

    @property
    def adapter_per_task(self) -> str | None:
        """The name of the setting, if any, that gives each task its own adapter on the frozen starting model."""
        return next(iter(self.tagged(ADAPTER_PER_TASK)), None)
