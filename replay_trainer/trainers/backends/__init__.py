"""One backend for each family of trainers. No other package knows a private name of transformers or TRL."""

import sys

from replay_trainer.trainers.backends.axolotl import AxolotlBackend
from replay_trainer.trainers.backends.embeddings import EmbeddingsBackend
from replay_trainer.trainers.backends.preference import DPOBackend, GRPOBackend, KTOBackend
from replay_trainer.trainers.backends.reward import RewardBackend
from replay_trainer.trainers.backends.sft import SFTBackend
from replay_trainer.trainers.backends.transformers import TransformersBackend

# Keyed by the trainer's module and class name, so that a library that the user does not use is never imported.
_FAMILIES: dict[tuple[str, str], type[TransformersBackend]] = {
    ("trl.trainer.sft_trainer", "SFTTrainer"): SFTBackend,
    ("trl.trainer.dpo_trainer", "DPOTrainer"): DPOBackend,
    ("trl.trainer.kto_trainer", "KTOTrainer"): KTOBackend,
    ("trl.trainer.grpo_trainer", "GRPOTrainer"): GRPOBackend,
    ("trl.trainer.rloo_trainer", "RLOOTrainer"): GRPOBackend,
    ("trl.trainer.reward_trainer", "RewardTrainer"): RewardBackend,
    ("sentence_transformers", "SentenceTransformerTrainer"): EmbeddingsBackend,
    ("axolotl.core.trainers.base", "AxolotlTrainer"): AxolotlBackend,
}


def backend_for(trainer_class: type) -> type[TransformersBackend]:
    """Return the backend class for the library that a trainer class derives from."""
    for (module, name), backend in _FAMILIES.items():
        if issubclass(trainer_class, getattr(sys.modules.get(module), name, ())):
            return backend
    return TransformersBackend
