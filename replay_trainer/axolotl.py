"""A plugin for Axolotl: `replay_trainer.axolotl.ReplayPlugin`. Its settings go in a `replay_trainer` section."""

from collections.abc import Mapping
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from axolotl.integrations.base import BasePlugin, PluginManager
from pydantic import BaseModel
from transformers import Trainer

from replay_trainer.data.rows import size_of
from replay_trainer.methods.config import ReplayConfig
from replay_trainer.trainers.mixin import ReplayMixin

__all__ = ["ReplayPlugin"]
_DATA_ARGUMENTS = ("replay_dataset", "retention_dataset", "base_model")
_OTHER_TRAINER = "trains with another loss or trainer"
_CHANGED_LATER = "changes the weights after they were measured"
_REFUSED = {
    **dict.fromkeys(("rl", "reward_model", "process_reward_model", "trainer_cls"), _OTHER_TRAINER),
    **dict.fromkeys(("qat", "relora", "llmcompressor"), _CHANGED_LATER),
    "processor_type": "is for images and audio, which Axolotl prepares in its own way",
}


class ReplayArguments(BaseModel):
    """Declares the `replay_trainer` section, since Axolotl discards any key that no plugin declares."""

    replay_trainer: dict[str, Any] | None = None


def _trainer_kwargs(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Return `ReplayMixin`'s arguments from Axolotl's config, and raise for settings that cannot work with it."""
    section = cfg.get("replay_trainer") or {}
    if not isinstance(section, Mapping):
        raise ValueError(f"The replay_trainer section must hold settings, such as scope: task, not {section!r:.60}.")
    causes = {key: cause for key, cause in _REFUSED.items() if cfg.get(key)}
    if (cfg.get("context_parallel_size") or 1) > 1:
        causes["context_parallel_size"] = "splits a row among ranks"
    for key, cause in causes.items():
        raise ValueError(
            f"ReplayPlugin cannot work with {key}, which {cause}. Drop one of them. `replay-trainer compare` can "
            "still measure the saved model."
        )
    settings = section.to_dict() if hasattr(section, "to_dict") else dict(section)
    if "lora_rank" in settings:
        raise ValueError("Axolotl would not save the adapter of replay_trainer.lora_rank. Use its adapter and lora_r.")
    known = [*_DATA_ARGUMENTS, *(field.name for field in fields(ReplayConfig))]
    for key in settings:
        if key not in known:
            matches = get_close_matches(key, known, 1)
            hint = f" Did you mean {matches[0]}?" if matches else ""
            raise ValueError(f"The replay_trainer section has no setting {key!r}.{hint}")
    data = {name: settings.pop(name, None) for name in _DATA_ARGUMENTS}
    return data | {"replay_config": ReplayConfig(**settings)}


class ReplayPlugin(BasePlugin):
    """Gives Axolotl's supervised trainer replay, the methods of `ReplayConfig`, and a retention section in its card."""

    _trainer: ReplayMixin | None = None

    def get_input_args(self) -> str:
        return f"{__name__}.ReplayArguments"

    def register(self, cfg: Mapping[str, Any]) -> None:
        _trainer_kwargs(cfg)

    def pre_model_load(self, cfg: Mapping[str, Any]) -> None:
        """Raise if another plugin supplies a trainer. Axolotl would use the first and silently ignore the rest."""
        for name, plugin in PluginManager.get_instance().plugins.items():
            if plugin is not self and plugin.get_trainer_cls(cfg):
                raise ValueError(f"ReplayPlugin and {name} each bring a trainer. Drop one of them.")

    def get_trainer_cls(self, cfg: Mapping[str, Any]) -> type[Trainer]:
        from axolotl.core.trainers import AxolotlMambaTrainer, AxolotlTrainer

        parent = AxolotlMambaTrainer if cfg.get("model_config_type") == "mamba" else AxolotlTrainer

        def init(trainer: ReplayMixin, *args: Any, **kwargs: Any) -> None:
            ReplayMixin.__init__(trainer, *args, **kwargs, **_trainer_kwargs(cfg))

        return type(f"Replay{parent.__name__}", (ReplayMixin, parent), {"__init__": init})

    def post_trainer_create(self, cfg: Mapping[str, Any], trainer: ReplayMixin) -> None:
        """Undo Axolotl's conversion of epochs to steps, which ignores replay and would leave new rows untrained."""
        self._trainer = trainer
        self._has_printed = False
        policy = trainer._replay.policy
        if policy and policy.has_own_loader and not cfg.get("max_steps") and size_of(trainer.train_dataset):
            trainer.args.max_steps = -1

    def post_train(self, cfg: Mapping[str, Any], model: object) -> None:
        """Print the report on the first call, before Axolotl saves the model, and write the card on the second."""
        if self._trainer is None:
            return
        run = self._trainer._replay
        if self._has_printed:
            run.reporter.write_card(run.backend.output_dir)
            self._trainer = None
        elif run.reporter.monitor:
            self._trainer.accelerator.print(run.reporter.report())
        self._has_printed = True
