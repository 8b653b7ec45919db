"""Rows that stand for what the model knew: for replay, or to estimate importance from."""

from collections.abc import Callable
from typing import Any

from replay_trainer.config import ReplayConfig, has_penalty, records_importance
from replay_trainer.data.layouts import standard_row
from replay_trainer.data.loading import Part, check_distinct, is_stream, load_parts, rewritten
from replay_trainer.data.plan import source_shares
from replay_trainer.trainers.own_rows import without_self


class OldRows:
    """Read before any model loads. `own_source` names the part that the model is still to write, which comes last."""

    def __init__(self, data: Any, argument: str, weights: Any) -> None:
        rest, self.own_source = without_self(data)
        name = "replay" if argument == "replay_dataset" else argument
        self.given = [] if rest is None else load_parts(rest, argument, "source", name)
        parts = self.given + ([Part(self.own_source, [{}], "the model's own rows")] if self.own_source else [])
        if data is not None:
            check_distinct(parts, argument)
        shares = source_shares({p.name: None if is_stream(p.rows) else len(p.rows) for p in parts}, weights)
        self.used = [part.name for part, share in zip(parts, shares, strict=True) if share]
        self.weights = weights

    def standardized(self, trainer: Any, as_new: Callable[[Any], Any]) -> list[Part]:
        chat = bool(getattr(trainer.processing_class, "chat_template", None))
        return [rewritten(part, lambda row: standard_row(as_new(row), chat)) for part in self.given]


def needs_estimate(config: ReplayConfig, has_rows: bool) -> bool:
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
