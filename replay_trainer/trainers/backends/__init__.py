"""One backend for each family of trainers. No other package knows a private name of transformers or TRL."""

import sys

from replay_trainer.trainers.backends.axolotl import AxolotlBackend
from replay_trainer.trainers.backends.embeddings import EmbeddingsBackend
from replay_trainer.trainers.backends.preference import DPOBackend, GRPOBackend, KTOBackend
from replay_trainer.trainers.backends.sft import SFTBackend
from replay_trainer.trainers.backends.transformers import TransformersBackend

# By the trainer's module and name. There is no need to import a library for those who do not use it.
_FAMILIES: dict[tuple[str, str], type[TransformersBackend]] = {
    ("trl.trainer.sft_trainer", "SFTTrainer"): SFTBackend,
    ("trl.trainer.dpo_trainer", "DPOTrainer"): DPOBackend,
    ("trl.trainer.kto_trainer", "KTOTrainer"): KTOBackend,
    ("trl.trainer.grpo_trainer", "GRPOTrainer"): GRPOBackend,
    ("sentence_transformers", "SentenceTransformerTrainer"): EmbeddingsBackend,
    ("axolotl.core.trainers.base", "AxolotlTrainer"): AxolotlBackend,
}


def backend_for(trainer_class: type) -> type[TransformersBackend]:
    for (module, name), backend in _FAMILIES.items():
        if issubclass(trainer_class, getattr(sys.modules.get(module), name, ())):
            return backend
    return TransformersBackend
