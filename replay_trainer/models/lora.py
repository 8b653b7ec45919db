"""The adapter that `lora_rank` or `peft_config` asks for, and the model beneath it."""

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
    rank: int | None
    config: peft.PeftConfig | None

    def __post_init__(self) -> None:
        if self.rank is not None and self.config is not None:
            raise ValueError("lora_rank and peft_config each add an adapter. Give one of them.")

    @property
    def is_wanted(self) -> bool:
        return self.rank is not None or self.config is not None

    def config_for(self, model: torch.nn.Module | str) -> peft.PeftConfig:
        """`model` may be a name, which only TRL accepts, and only of a causal language model."""
        if self.rank is None:
            assert self.config is not None
            return self.config
        if getattr(model, "peft_config", None):
            raise ValueError("lora_rank adds an adapter, but the model has one. Drop lora_rank, or merge the adapter.")
        if isinstance(model, torch.nn.Sequential) and hasattr(
            model, "add_adapter"
        ):  # Its loss would hold it unwrapped.
            raise ValueError(f"lora_rank cannot wrap a {type(model).__name__}. Call its add_adapter first.")
        kind = "causal" if isinstance(model, str) else model_kind(model)
        classes = tuple(cls.__name__ for cls in type(model).__mro__)
        # PEFT trains and saves a task's head only when it is told the task.
        heads = (task for task, ending in HEAD_CLASSES.items() if any(name.endswith(ending) for name in classes))
        task = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}.get(kind) or next(heads, None)
        # Its wrapper for a task passes input_ids, which a model that hears or sees cannot take.
        task = task if isinstance(model, str) or "input_ids" in model_inputs(model) else None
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
        config = self.config_for(model)
        if getattr(model, "peft_config", None):
            raise ValueError("peft_config adds an adapter, but the model has one. Drop it, or merge the adapter.")
        # ZeRO-3 gathers a layer's parameters together, and needs them in one dtype.
        return peft.get_peft_model(
            cast(PreTrainedModel, model), config, autocast_adapter_dtype=not is_zero3(training_args)
        )


def has_fresh_adapter(model: torch.nn.Module) -> bool:
    """Whether the model without its adapter is the model as it is now, and will stay so in training."""
    if not isinstance(model, peft.PeftModel) or len(model.peft_config) != 1:
        return False
    config = model.active_peft_config
    if not isinstance(config, peft.LoraConfig) or config.init_lora_weights not in (True, "gaussian"):
        return False
    return all(
        not value.any() if is_zero_factor(name) else is_random_factor(name)
        for name, _, value in whole_weights(model, trained_only=True)
    )


def fresh_factors(model: torch.nn.Module) -> dict[str, str]:
    """The name of each trainable random factor whose partner is still zero, and that partner's."""
    weights, pairs = readers(model), {}
    for name, random in named_weights(model):
        partner = name.replace("lora_A", "lora_B").replace("lora_embedding_B", "lora_embedding_A")
        if is_random_factor(name) and random.requires_grad and partner in weights and not weights[partner]().any():
            pairs[name] = partner
    return pairs


class AdapterSwitch:
    """Turns off the adapter and dropout, by flags that are found once.

    PEFT's own walks every module several times, and afterwards unfreezes whatever the user had frozen.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._flags = [(vars(module), "training", False) for module in model.modules()]
        for module in model.modules():
            if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
                check_has(module, "_disable_adapters")
                self._flags.append((vars(module), "_disable_adapters", True))

    @contextmanager
    def off(self) -> Iterator[None]:
        before = [own.get(name, False) for own, name, _ in self._flags]
        for own, name, value in self._flags:
            own[name] = value
        try:
            yield
        finally:
            for (own, name, _), value in zip(self._flags, before, strict=True):
                own[name] = value
