"""Rows that stand for what the model knew: for replay, or to estimate importance from."""

from collections.abc import Callable
from typing import Any

from replay_trainer.config import (
    DEFAULT_REPLAY_RATIO,
    OLD_ROWS,
    SELF_REPLAY,
    ReplayConfig,
    RoDConfig,
    check_data_is_given,
    has_penalty,
    records_importance,
)
from replay_trainer.data.buffer import ReplayBuffer
from replay_trainer.data.layouts import respelled
from replay_trainer.data.loading import check_distinct, load_parts
from replay_trainer.data.plan import source_shares
from replay_trainer.data.rows import Part, is_stream
from replay_trainer.data.sources import Source, Truncation
from replay_trainer.data.standardizing import for_training, training_layout
from replay_trainer.methods.self_replay import load_prompts
from replay_trainer.trainers.mixing import bars_only_if_slow, collated_columns, replay_source, run_encoder
from replay_trainer.trainers.own_rows import rows_to_write, without_self, written_part
from replay_trainer.trainers.tracking import Tracker


class _Given:
    """One argument's parts. `own_source` names the part that the model is still to write, which comes last."""

    def __init__(self, data: Any, argument: str, weights: Any) -> None:
        rest, self.own_source = without_self(data)
        name = "replay" if argument == "replay_dataset" else argument
        self.parts = [] if rest is None else load_parts(rest, argument, "source", name)
        parts = self.parts + ([Part(self.own_source, [{}], "the model's own rows")] if self.own_source else [])
        if data is not None:
            check_distinct(parts, argument)
        shares = source_shares({p.name: None if is_stream(p.rows) else len(p.rows) for p in parts}, weights)
        self.used = [part.name for part, share in zip(parts, shares, strict=True) if share]
        self.weights = weights


class OldRows:
    """Read before any model loads. `attach` gives it the trainer that tokenizes them, or writes them."""

    def __init__(self, config: ReplayConfig, replay_dataset: Any) -> None:
        either = config.ewc_dataset if replay_dataset is None else replay_dataset
        writes = without_self(replay_dataset)[1] or without_self(config.ewc_dataset)[1]
        check_data_is_given(config, replay_dataset=replay_dataset, **{OLD_ROWS: either, SELF_REPLAY: writes})
        self._config, self._estimates = config, _needs_estimate(config, either is not None)
        self.buffer = replay_dataset if isinstance(replay_dataset, ReplayBuffer) else None
        if self.buffer is not None:
            _check_can_fill(config, self._estimates)
            replay_dataset = None
        self._replay = self._memory = _Given(replay_dataset, "replay_dataset", config.replay_source_weights)
        is_idle = config.ewc_dataset is None or not (has_penalty(config) or records_importance(config))
        self._separate = None if is_idle else _Given(config.ewc_dataset, "ewc_dataset", None)
        self._prompts = None if config.self_replay_prompts is None else load_prompts(config.self_replay_prompts)
        self.ratio = DEFAULT_REPLAY_RATIO if config.replay_ratio is None else float(config.replay_ratio)
        # At a ratio of 0 the rows may still give importance, or the memory for a projection.
        if self.buffer is None and not (self._replay.used and self.ratio):
            self._separate = self._separate or (self._replay if self._estimates else None)
            self._replay, self.ratio = _Given(None, "replay_dataset", None), 0.0
        self.replayed, self.own_source = self._replay.used, self._replay.own_source

    def attach(
        self, trainer: Any, as_new: Callable[[Any], Any], tracker: Tracker | None, truncations: list[Truncation]
    ) -> None:
        """`as_new` formats a row that has the new data's columns as training does."""
        self._trainer, self._as_new, self._tracker, self._truncations = trainer, as_new, tracker, truncations

    def given_parts(self, given: _Given | None = None) -> list[Part]:
        encoder, is_collated = run_encoder(self._trainer), collated_columns(self._trainer)
        standard = training_layout(encoder)

        def lay_out(row: Any) -> Any:
            return respelled(row, encoder.has_chat_template) if is_collated(row) else standard(self._as_new(row))

        return [for_training(part, lay_out) for part in (given or self._replay).parts]

    def own_parts(self) -> list[Part]:
        return self._written(self.own_source, rows_to_write(self._trainer, self.ratio))

    def _written(self, name: str | None, drawn: int) -> list[Part]:
        if name is None:
            return []
        held_out, wanted = (
            self._tracker.suite.index() if self._tracker else None,
            self._config.self_replay_rows or drawn,
        )
        return [written_part(self._trainer, name, self._config, self._prompts, wanted, held_out)]

    def sources(self, parts: list[Part]) -> list[Source]:
        with bars_only_if_slow(parts):
            length = self._config.replay_max_length
            return [replay_source(self._trainer, part, length, self._truncations) for part in parts]

    def memory_sources(self, replay: list[Source]) -> list[Source]:
        if self._memory is self._replay:
            return replay
        own = self._written(self._memory.own_source, rows_to_write(self._trainer, DEFAULT_REPLAY_RATIO))
        return self.sources(self.given_parts(self._memory) + own)

    def importance_sources(self, replay: list[Source]) -> tuple[list[Source], list[float]]:
        """And their shares."""
        given, sources = self._separate or self._replay, replay if self._estimates else []
        if self._separate:
            own = self._written(given.own_source, self._config.ewc_rows)
            sources = self.sources(self.given_parts(given) + own)
        sizes = {source.name: source.known_size for source in sources}
        return sources, source_shares(sizes, given.weights) if sources else []


def _check_can_fill(config: ReplayConfig, estimates: bool) -> None:
    """Refuse what needs to know the replay rows before training."""
    fixed = {
        "Replay on Demand": isinstance(config, RoDConfig),
        "Estimating importance": estimates and config.ewc_dataset is None,
        **{name: getattr(config, name) for name in ("gradient_projection", "teacher_top_k", "replay_source_weights")},
        "replay_max_length": config.replay_max_length and config.ewc_dataset is None,
    }
    for name in (name for name, is_set in fixed.items() if is_set):
        raise ValueError(
            f"{name} needs its rows beforehand, but a ReplayBuffer changes during the run. Pass buffer.by_task()."
        )


def _needs_estimate(config: ReplayConfig, has_rows: bool) -> bool:
    """Whether importance is estimated before training. Refuses a penalty that has nothing to estimate it from."""
    if config.ewc_importance not in ("fisher", "mas") or config.ewc_importance_file is not None:
        return False
    if has_penalty(config) and not has_rows:
        first_task = " On the first task of online EWC, set only ewc_gamma." * records_importance(config)
        raise ValueError(
            f"The penalty has nothing to estimate {config.ewc_importance!r} importance from. Set ewc_dataset ('self' "
            f"if you have no old data) or ewc_importance_file, or pass a replay_dataset.{first_task}"
        )
    return has_rows and (has_penalty(config) or records_importance(config))
