"""`auto=True`: turns the switch into ordinary settings and data, which repeat the run without it."""

from collections.abc import Mapping
from dataclasses import fields, replace

from replay_trainer.config import ReplayConfig, RoDConfig
from replay_trainer.data.loading import check_distinct
from replay_trainer.data.rows import Part
from replay_trainer.evaluate.slices import load_slices
from replay_trainer.files import Json
from replay_trainer.replay.buffer import ReplayBuffer
from replay_trainer.replay.sources import SELF, ReplayData, public_names
from replay_trainer.report.findings import AutoChoices
from replay_trainer.run.auto.facts import RunFacts
from replay_trainer.run.auto.rule import AutoRule
from replay_trainer.run.options import Options, SettingsChooser
from replay_trainer.training.backend import TrainerBackend

_PRIVATE = ("self_replay_prompts", "ewc_dataset", "ewc_importance_file", "reference_cache_dir")


class Auto(SettingsChooser):
    """Made before any model loads. It reads the user's data then, and only then."""

    def __init__(self, options: Options) -> None:
        data = options.replay_dataset
        self.buffer = data if isinstance(data, ReplayBuffer) else None
        self.slices = options.retention_dataset or []
        public = public_names(options.config, self.slices)
        self.given = ReplayData(None if self.buffer is not None else data, "replay_dataset", public=public)

    def choose(self, options: Options, backend: TrainerBackend) -> Options:
        rule = AutoRule(options, RunFacts(backend), self.given, self.slices)
        config = replace(options.config, auto=False, **rule.settings)
        sources: dict[str, object] = {part.name: part for part in self.given.parts}
        if rule.own_source:
            check_distinct([*self.given.parts, Part(rule.own_source, [{}], "the model's own rows")], "replay_dataset")
            sources[rule.own_source] = SELF
        chosen: AutoChoices = {
            "reasons": rule.reasons,
            "config": _set_fields(config),
            "own_source": rule.own_source,
            "suite": rule.suite,
        }
        if backend.ranks.index == 0:
            print("\n- ".join(["replay_trainer's auto=True chose:", *rule.reasons]), flush=True)
        return replace(
            options,
            config=config,
            replay_dataset=(sources or None) if self.buffer is None else self.buffer,
            retention_dataset=[*self.slices, *load_slices(rule.suite)] if rule.suite else self.slices or None,
            chosen=chosen,
        )

    def to_keep(self, config: ReplayConfig, earlier: Mapping[str, Json]) -> dict[str, Json]:
        names = ["replay_ratio"] * (not isinstance(config, RoDConfig)) + ["keep_budget"] * (config.max_drop is not None)
        return {name: earlier[name] for name in names if name in earlier}


def _set_fields(config: ReplayConfig) -> dict[str, object]:
    """Without those that hold rows or name a place on this machine, which a card must not publish."""
    found = {one.name: getattr(config, one.name) for one in fields(config) if config._is_set(one.name)}
    return {name: value for name, value in found.items() if name not in _PRIVATE}
