"""What kind a model is, and what it takes."""

import inspect
from typing import Literal, cast

import torch
from transformers import (
    PreTrainedConfig,
    PreTrainedModel,
)

from replay_trainer.distributed import uncompiled

IGNORED = -100
ModelKind = Literal["causal", "seq2seq", "other"]


def inner_model(model: torch.nn.Module) -> PreTrainedModel:
    """The model inside `torch.compile` and PEFT."""
    model = uncompiled(model)
    return cast(PreTrainedModel, getattr(model, "get_base_model", lambda: model)())


def text_config(model: torch.nn.Module) -> PreTrainedConfig | None:
    """The settings of its language model, if it has any."""
    config = getattr(inner_model(model), "config", None)
    return config.get_text_config() if config is not None and hasattr(config, "get_text_config") else config


def model_kind(model: torch.nn.Module) -> ModelKind:
    inner = inner_model(model)
    if not (hasattr(inner, "can_generate") and inner.can_generate()):
        return "other"
    return "seq2seq" if inner.config.is_encoder_decoder else "causal"


def model_inputs(model: torch.nn.Module) -> set[str]:
    """The names that the model's forward declares."""
    parameters = inspect.signature(type(inner_model(model)).forward).parameters
    return {name for name, found in parameters.items() if found.kind != found.VAR_KEYWORD} - {"self"}


def is_contrastive(model: torch.nn.Module) -> bool:
    """As CLIP is: it has no labels, and finds a loss among a batch's rows when asked to."""
    return "return_loss" in (inputs := model_inputs(model)) and "labels" not in inputs


def is_regression(model: torch.nn.Module) -> bool:
    config = getattr(inner_model(model), "config", None)
    return getattr(config, "problem_type", "") == "regression" or getattr(config, "num_labels", 0) == 1


def sums_its_loss(model: torch.nn.Module) -> bool:
    """Others take the mean over the labels."""
    inner = inner_model(model)
    return "CTC" in type(inner).__name__ and getattr(inner.config, "ctc_loss_reduction", None) == "sum"


def decoder_ids(model: torch.nn.Module, labels: torch.Tensor) -> torch.Tensor:
    inner = inner_model(model)
    if prepare := getattr(inner, "prepare_decoder_input_ids_from_labels", None):
        return prepare(labels=labels)
    start = torch.full_like(labels[:, :1], inner.config.decoder_start_token_id)
    return torch.cat([start, labels[:, :-1].clamp(min=0)], dim=1)
