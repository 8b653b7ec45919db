"""One adapter for each family of trainers. No other package knows a private name of transformers or TRL."""

import sys

from replay_trainer.adapters.sft import SFTAdapter
from replay_trainer.adapters.transformers import TransformersAdapter


def adapter_for(trainer_class: type) -> type[TransformersAdapter]:
    module = sys.modules.get("trl.trainer.sft_trainer")  # No need to import TRL for those who do not use it.
    return SFTAdapter if module is not None and issubclass(trainer_class, module.SFTTrainer) else TransformersAdapter
