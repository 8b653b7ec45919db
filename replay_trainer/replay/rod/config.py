"""The settings that `RoDConfig` adds to `ReplayConfig`."""

from dataclasses import dataclass

from replay_trainer.config import DEFAULT_BATCH_SIZE
from replay_trainer.config.replay import ReplaySettings
from replay_trainer.config.settings import PRIVATE, setting

# For each selection rule: whether it ranks the new candidates by their scores, and whether it ranks the replay ones.
RANKED_SIDES = {
    "joint": (True, True),
    "each_side": (True, True),
    "within_replay": (False, True),
    "uniform": (False, False),
}
_SCORING = ("replay_preference", "specialist_max_steps", "score_fraction", "reference_cache_dir", "scoring_batch_size")
_UNUSED_BY_ABLATION = {
    "each_side": ("replay_preference",),
    "within_replay": ("replay_preference", "specialist_max_steps"),
    "uniform": _SCORING,
}
_UNUSED_WITH_TRACE = (*_SCORING, "selection", "replay_ratio", "candidate_multiplier", "replay_source_weights", "auto")


@dataclass(kw_only=True)
class RoDSettings(ReplaySettings):
    candidate_multiplier: float = setting(2.0, "Candidates scored for each row trained, half new and half replay.")
    replay_preference: float = setting(1.0, "A factor on replay rows' scores. Above 1 forgets less and learns less.")
    score_fraction: float = setting(1.0, "The share of each row's labelled tokens that is scored. Less is cheaper.")
    selection: str = setting(
        "joint",
        "'joint' is RoD. The ablations fix the share at replay_ratio, and fill it 'uniform'ly, by score "
        "'within_replay', or by score on 'each_side'.",
    )
    selection_trace: str | None = setting(None, "Train the rows that another run chose, in order, with no scoring.")
    specialist_max_steps: int | None = setting(
        None, "The most steps for the specialist, if one is trained. Defaults to three times the run's."
    )
    reference_cache_dir: str | None = setting(
        None, "Where reference losses and the specialist are kept. Defaults to _replay in output_dir.", tags=[PRIVATE]
    )
    scoring_batch_size: int = setting(DEFAULT_BATCH_SIZE, "The most candidates in a forward pass, per device.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_numbers("candidate_multiplier", "replay_preference", "score_fraction")
        self.check_numbers("scoring_batch_size", "specialist_max_steps", minimum=1, whole=True)
        if self.candidate_multiplier <= 1:
            raise ValueError(f"candidate_multiplier must be above 1 to leave a choice: {self.candidate_multiplier}.")
        if not 0 < self.score_fraction <= 1:
            raise ValueError(f"score_fraction must be above 0 and at most 1, not {self.score_fraction}.")
        if self.selection not in RANKED_SIDES:
            raise ValueError(f"selection must be one of {list(RANKED_SIDES)}, not {self.selection!r}.")
        if self.selection != "joint" and not self.replay_ratio:
            raise ValueError(f"selection={self.selection!r} fills a fixed share. Set replay_ratio above 0.")
        if self.selection_trace:
            self.check_unused(_UNUSED_WITH_TRACE, "with a selection_trace. Drop it.")
        elif self.selection == "joint":
            advice = "The scores decide replay's share. To shift it, set replay_preference."
            self.check_unused(["replay_ratio"], f"with selection='joint'. Drop it. {advice}")
        else:
            self.check_unused(_UNUSED_BY_ABLATION[self.selection], f"with selection={self.selection!r}. Drop it.")
