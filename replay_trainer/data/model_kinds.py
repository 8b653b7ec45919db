"""Inspects a model: its kind, its inputs and how it computes its loss."""

import inspect
from typing import Literal, cast

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from replay_trainer.distributed import uncompiled

IGNORED = -100  # The label that the loss ignores.
ModelKind = Literal["causal", "seq2seq", "other"]


def inner_model(model: torch.nn.Module) -> PreTrainedModel:
    """Return the model without its `torch.compile` and PEFT wrappers."""
    model = uncompiled(model)
    return cast(PreTrainedModel, getattr(model, "get_base_model", lambda: model)())


def text_config(model: torch.nn.Module) -> PreTrainedConfig | None:
    """Return the config of the model's text part, or None if the model has no config."""
    config = getattr(inner_model(model), "config", None)
    return config.get_text_config() if config is not None and hasattr(config, "get_text_config") else config


def model_kind(model: torch.nn.Module) -> ModelKind:
    """Return "causal" or "seq2seq" for a model that can generate, and otherwise "other"."""
    inner = inner_model(model)
    if not (hasattr(inner, "can_generate") and inner.can_generate()):
        return "other"
    return "seq2seq" if inner.config.is_encoder_decoder else "causal"


def model_inputs(model: torch.nn.Module) -> set[str]:
    """Return the names of the parameters that the model's `forward` declares."""
    parameters = inspect.signature(type(inner_model(model)).forward).parameters
    return {name for name, parameter in parameters.items() if parameter.kind != parameter.VAR_KEYWORD} - {"self"}


def is_contrastive(model: torch.nn.Module) -> bool:
    """Return whether the model, like CLIP, takes `return_loss` instead of labels and compares a batch's rows."""
    inputs = model_inputs(model)
    return "return_loss" in inputs and "labels" not in inputs


def is_regression(model: torch.nn.Module) -> bool:
    config = getattr(inner_model(model), "config", None)
    return getattr(config, "problem_type", "") == "regression" or getattr(config, "num_labels", 0) == 1


def sums_its_loss(model: torch.nn.Module) -> bool:
    """Return whether the model's loss is a sum, as a CTC model's can be, instead of a mean over the labels."""
    inner = inner_model(model)
    return "CTC" in type(inner).__name__ and getattr(inner.config, "ctc_loss_reduction", None) == "sum"


def decoder_ids(model: torch.nn.Module, labels: torch.Tensor) -> torch.Tensor:
    """Return the `decoder_input_ids` for these labels: the labels shifted right, after the start token."""
    inner = inner_model(model)
    if prepare := getattr(inner, "prepare_decoder_input_ids_from_labels", None):
        return prepare(labels=labels)
    start = torch.full_like(labels[:, :1], inner.config.decoder_start_token_id)
    return torch.cat([start, labels[:, :-1].clamp(min=0)], dim=1)


def _checkpointing_name(model: torch.nn.Module) -> str:
    """transformers 5.23 renamed gradient checkpointing."""
    return "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"


def has_checkpointing_on(model: torch.nn.Module) -> bool:
    return bool(getattr(model, f"is_{_checkpointing_name(model)}_checkpointing", False))


def turn_checkpointing_on(model: torch.nn.Module) -> None:
    """Make a transformers model recompute its activations in the backward pass, if it can."""
    if getattr(model, "supports_gradient_checkpointing", False):
        getattr(model, f"{_checkpointing_name(model)}_checkpointing_enable")({"use_reentrant": False})
