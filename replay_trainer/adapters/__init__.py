"""One adapter for each family of trainers. No other package knows a private name of transformers or TRL."""

import sys

from replay_trainer.adapters.axolotl import AxolotlAdapter
from replay_trainer.adapters.embeddings import EmbeddingsAdapter
from replay_trainer.adapters.preference import DPOAdapter, GRPOAdapter, KTOAdapter
from replay_trainer.adapters.sft import SFTAdapter
from replay_trainer.adapters.transformers import TransformersAdapter

# By the trainer's module and name. There is no need to import a library for those who do not use it.
_FAMILIES: dict[tuple[str, str], type[TransformersAdapter]] = {
    ("trl.trainer.sft_trainer", "SFTTrainer"): SFTAdapter,
    ("trl.trainer.dpo_trainer", "DPOTrainer"): DPOAdapter,
    ("trl.trainer.kto_trainer", "KTOTrainer"): KTOAdapter,
    ("trl.trainer.grpo_trainer", "GRPOTrainer"): GRPOAdapter,
    ("sentence_transformers", "SentenceTransformerTrainer"): EmbeddingsAdapter,
    ("axolotl.core.trainers.base", "AxolotlTrainer"): AxolotlAdapter,
}


def adapter_for(trainer_class: type) -> type[TransformersAdapter]:
    for (module, name), adapter in _FAMILIES.items():
        if issubclass(trainer_class, getattr(sys.modules.get(module), name, ())):
            return adapter
    return TransformersAdapter
