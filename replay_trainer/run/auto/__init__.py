"""Automatic protection: chooses ordinary settings and data, which reproduce the run when given without `auto`."""

from dataclasses import fields, replace

from replay_trainer.config.settings import PRIVATE
from replay_trainer.data.loading import check_distinct
from replay_trainer.data.rows import Part
from replay_trainer.methods.config import ReplayConfig, RoDConfig
from replay_trainer.replay.buffer import ReplayBuffer
from replay_trainer.replay.sources import SELF, ReplayData, public_names
from replay_trainer.report.findings import AutoChoices
from replay_trainer.run.auto.rule import AutoRule
from replay_trainer.run.default_suite import with_suite
from replay_trainer.run.facts import RunFacts
from replay_trainer.run.plan import Options


class Auto:
    """Completes a run's options. It reads the user's data once, as it is made, which is before any model loads."""

    def __init__(self, options: Options) -> None:
        data = options.replay_dataset
        self.buffer = data if isinstance(data, ReplayBuffer) else None
        self.slices = options.retention_dataset or []
        public = public_names(options.config, self.slices)
        self.given = ReplayData(None if self.buffer is not None else data, "replay_dataset", public=public)

    def choose(self, options: Options, facts: RunFacts) -> Options:
        """Return `options` with `auto` replaced by the settings and data that it stands for."""
        rule = AutoRule(options, facts, self.given, self.slices)
        config = replace(options.config, auto=False, **rule.settings)
        sources: dict[str, object] = {part.name: part for part in self.given.parts}
        if rule.self_replay_name:
            check_distinct(
                [*self.given.parts, Part(rule.self_replay_name, [{}], "the model's own rows")], "replay_dataset"
            )
            sources[rule.self_replay_name] = SELF
        chosen: AutoChoices = {
            "reasons": rule.reasons,
            "config": _set_fields(config),
            "own_source": rule.self_replay_name,
            "suite": rule.suite,
        }
        replay_dataset = (sources or None) if self.buffer is None else self.buffer
        return with_suite(
            replace(options, config=config, replay_dataset=replay_dataset, auto_choices=chosen), rule.suite
        )


def without_steering(options: Options) -> Options:
    """Return options under which `max_drop` only judges the run, and so needs no items to be set aside."""
    return replace(options, config=replace(options.config, keep_budget=False))


def kept_on_resume(config: ReplayConfig) -> list[str]:
    """Return the chosen settings that a resumed run takes from its checkpoint.

    They depend on the run's length or its device, or an earlier release chose other values for them.
    """
    if not config.auto:
        return []
    names = ["replay_mode", "step_scale", "first_token_weight", "replay_kl_weight", "max_drift"]
    if not isinstance(config, RoDConfig):
        names.append("replay_ratio")
    if config.max_drop is not None:
        names.append("keep_budget")
    return names


def _set_fields(config: ReplayConfig) -> dict[str, object]:
    """Return the fields that are set, without those that a card must not publish."""
    names = [field.name for field in fields(config) if config.is_set(field.name)]
    return {name: getattr(config, name) for name in names if name not in config.tagged(PRIVATE)}
