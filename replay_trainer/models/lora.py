"""Adding the adapter that `lora_rank` or `peft_config` asks for, and inspecting or disabling an adapter."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from transformers import PreTrainedModel, TrainingArguments

from replay_trainer.data.model_kinds import model_inputs, model_kind
from replay_trainer.distributed import is_zero3, named_weights
from replay_trainer.distributed.copies import readers, whole_weights
from replay_trainer.models.checksums import is_random_factor, is_zero_factor
from replay_trainer.models.loading import HEAD_CLASSES
from replay_trainer.versions import check_has


@dataclass(frozen=True)
class NewAdapter:
    """The user's request for a new adapter: `lora_rank`, `peft_config` or neither."""

    rank: int | None
    config: peft.PeftConfig | None

    def __post_init__(self) -> None:
        if self.rank is not None and self.config is not None:
            raise ValueError("lora_rank and peft_config each add an adapter. Give one of them.")

    @property
    def is_wanted(self) -> bool:
        return self.rank is not None or self.config is not None

    def config_for(self, model: torch.nn.Module | str) -> peft.PeftConfig:
        """Return the PEFT config for a model. A name, which only TRL accepts, is taken to be a causal model's."""
        if self.rank is None:
            assert self.config is not None
            return self.config
        if getattr(model, "peft_config", None):
            raise ValueError("lora_rank adds an adapter, but the model has one. Drop lora_rank, or merge the adapter.")
        # The loss of such a model (a SentenceTransformer) would keep a reference to the unwrapped model.
        if isinstance(model, torch.nn.Sequential) and hasattr(model, "add_adapter"):
            raise ValueError(f"lora_rank cannot wrap a {type(model).__name__}. Call its add_adapter first.")
        kind = "causal" if isinstance(model, str) else model_kind(model)
        classes = tuple(cls.__name__ for cls in type(model).__mro__)
        # PEFT trains and saves a task's head only when it is told the task.
        heads = (task for task, ending in HEAD_CLASSES.items() if any(name.endswith(ending) for name in classes))
        task = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}.get(kind) or next(heads, None)
        if not isinstance(model, str) and "input_ids" not in model_inputs(model):
            task = None  # PEFT's task wrappers pass input_ids, which an audio or vision model does not accept.
        has_other_head = task is None and isinstance(getattr(model, "classifier", None), torch.nn.Module)
        return peft.LoraConfig(
            r=self.rank,
            lora_alpha=2 * self.rank,
            target_modules="all-linear",
            exclude_modules=["classifier", "score", "qa_outputs"] if task in ("TOKEN_CLS", "QUESTION_ANS") else None,
            task_type=task,
            modules_to_save=["classifier"] if has_other_head else None,
        )

    def add_to(self, model: torch.nn.Module, training_args: TrainingArguments | None) -> torch.nn.Module:
        """Return the model wrapped with the new adapter."""
        config = self.config_for(model)
        if getattr(model, "peft_config", None):
            raise ValueError("peft_config adds an adapter, but the model has one. Drop it, or merge the adapter.")
        # ZeRO-3 gathers a layer's parameters together, and needs them in one dtype.
        return peft.get_peft_model(
            cast(PreTrainedModel, model), config, autocast_adapter_dtype=not is_zero3(training_args)
        )


def has_fresh_adapter(model: torch.nn.Module) -> bool:
    """Return whether the model has one untrained LoRA adapter and no other trainable weights.

    If so, disabling the adapter gives the starting model at any point in training.
    """
    if not isinstance(model, peft.PeftModel) or len(model.peft_config) != 1:
        return False
    config = model.active_peft_config
    if not isinstance(config, peft.LoraConfig) or config.init_lora_weights not in (True, "gaussian"):
        return False
    return all(
        not value.any() if is_zero_factor(name) else is_random_factor(name)
        for name, _, value in whole_weights(model, trained_only=True)
    )


def untrained_lora_pairs(model: torch.nn.Module) -> dict[str, str]:
    """Map the name of each trainable, randomly initialized LoRA factor to its partner's, if that is still zero."""
    weights = readers(model)
    pairs = {}
    for name, parameter in named_weights(model):
        partner = name.replace("lora_A", "lora_B").replace("lora_embedding_B", "lora_embedding_A")
        if is_random_factor(name) and parameter.requires_grad and partner in weights and not weights[partner]().any():
            pairs[name] = partner
    return pairs


class AdapterSwitch:
    """Temporarily disables the adapter and dropout, by setting module flags that are collected once.

    PEFT's `disable_adapter` walks every module several times, and afterwards unfreezes weights that the user froze.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._flags = [(vars(module), "training", False) for module in model.modules()]
        for module in model.modules():
            if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
                check_has(module, "_disable_adapters")
                self._flags.append((vars(module), "_disable_adapters", True))

    @contextmanager
    def off(self) -> Iterator[None]:
        before = [attributes.get(name, False) for attributes, name, _ in self._flags]
        for attributes, name, value in self._flags:
            attributes[name] = value
        try:
            yield
        finally:
            for (attributes, name, _), value in zip(self._flags, before, strict=True):
                attributes[name] = value
