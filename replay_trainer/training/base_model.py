"""The `base_model` argument: the model that a run protects, when that is not the model it starts from."""

import copy
import os
from collections.abc import Callable

import torch

from replay_trainer.data.model_kinds import inner_model
from replay_trainer.distributed import named_weights, uncompiled
from replay_trainer.distributed.copies import copy_with, lazy_copy, readers, whole_copy
from replay_trainer.distributed.engine import Engine
from replay_trainer.models.checksums import is_random_factor, is_zero_factor, parameters_digest
from replay_trainer.models.lineage import (
    base_weights,
    check_same_vocabulary,
    plain_base,
    vocab_size_of,
    with_vocabulary,
)
from replay_trainer.models.loading import StoredModel, cached_commit, find_model


class BaseModel:
    """Builds a stand-in for `base_model`: the training model with the base's weights and any LoRA adapter reset.

    The stand-in has the parameter names, shapes and precision of the training model. All ranks call `of` together.

    Attributes:
        differs: Whether the base's weights differ from the training model's.
        differs_where_frozen: Whether any frozen weight differs.
    """

    def __init__(self, given: object = None) -> None:
        self._given = None if given is None else find_model("base_model", given, None, False)
        self.is_given = given is not None
        self.generation_config: object = None  # The base's, once it has been loaded.
        self.forget()

    def forget(self) -> None:
        """Clear the stand-in and the comparison, so that the next `of` repeats them."""
        self.digest: str | None = None
        self.differs = self.differs_where_frozen = False
        self._stand_in: torch.nn.Module | None = None

    def release(self) -> None:
        """Free the stand-in, once the teacher, the anchor and the base scores have been taken from it."""
        self._stand_in = None

    def check_tokenizer(self, tokenizer: object) -> None:
        """Raise if the trainer's tokenizer lacks the base's vocabulary or a chat template that the base has."""
        if not isinstance(self._given, StoredModel):
            return
        base_tokenizer = self._given.tokenizer()
        check_same_vocabulary(base_tokenizer, tokenizer, "base_model")
        if (
            tokenizer is not None
            and getattr(base_tokenizer, "chat_template", None)
            and not getattr(tokenizer, "chat_template", None)
        ):
            raise ValueError(
                "base_model has a chat template and the trainer's tokenizer has none, so the saved model could not "
                "chat. Set the tokenizer's chat_template, or pass base_model's tokenizer as processing_class."
            )

    def of(self, model: torch.nn.Module, engine: Engine) -> torch.nn.Module:
        """Return the stand-in for `model`, or `model` itself if there is no base or their weights are equal."""
        if self._given is None or (self.digest and not self.differs):
            return model
        if self._stand_in is None:
            self._stand_in = self._make_stand_in(uncompiled(model), engine)
            self.digest = self.digest or parameters_digest(self._stand_in)
        return self._stand_in if self.differs else model

    def _make_stand_in(self, model: torch.nn.Module, engine: Engine) -> torch.nn.Module:
        assert self._given is not None
        base = plain_base(self._given, model, None)
        engine.adopt(base)
        self.generation_config = getattr(base, "generation_config", None)
        model_weights = readers(model)
        weights = base_weights(base, model, "base_model")
        if not all(name in weights or is_random_factor(name) or is_zero_factor(name) for name in model_weights):
            # Only plain LoRA can be reset to change nothing. With any other adapter the base itself must serve.
            self.differs = self.differs_where_frozen = True
            return _in_precision_of(base, model, engine)
        has_same_files = isinstance(self._given, StoredModel) and _is_loaded_from(model, self._given)
        changed = set()
        for name, parameter in named_weights(model):
            if getattr(inner_model(model), "is_quantized", False) and has_same_files and not parameter.requires_grad:
                weights[name] = model_weights[name]  # The same files, which only one side has quantized.
                continue
            weights[name] = weights.get(name) or _fresh_adapter_weight(name, model_weights[name]())
            model_value = model_weights[name]().cpu()
            base_value = weights[name]().cpu()
            if not all(engine.ranks.gather(model_value.equal(base_value.to(model_value.dtype)))):
                if not model_value.is_floating_point():
                    raise ValueError(
                        "A quantized model's base_model must be the model beneath its adapter. Give that one's name, "
                        "or load the model without quantizing it."
                    )
                changed.add(name)
                self.differs = True
                if not parameter.requires_grad:
                    self.differs_where_frozen = True
        if not changed:
            return model
        if engine.shards_weights:
            return _copy_base_metadata(lazy_copy(model, weights, holds_trainable=False), base)
        copies: dict[int, object] = {}
        for name, parameter in named_weights(model):
            if name in changed or parameter.requires_grad or engine.manages_weights:
                device = "cpu" if parameter.is_meta else parameter.device
                value = weights[name]().to(device, parameter.dtype, copy=True)
                copies[id(parameter)] = torch.nn.Parameter(value, parameter.requires_grad)
            else:  # Share the frozen weights that are equal.
                copies[id(parameter)] = parameter
        return _copy_base_metadata(copy_with(model, copies), base)


def _in_precision_of(base: torch.nn.Module, model: torch.nn.Module, engine: Engine) -> torch.nn.Module:
    """Return a frozen copy of the base, with the model's vocabulary and dtype."""
    if engine.shards_weights or getattr(inner_model(model), "is_quantized", False):
        raise ValueError(
            "With a sharded or quantized model, base_model takes only a plain LoRA adapter. Merge this adapter into "
            "the model, and train that or a plain LoRA adapter on it."
        )
    copied = whole_copy(with_vocabulary(base, vocab_size_of(model))).requires_grad_(False)
    dtype = next(weight.dtype for weight in model.parameters() if not weight.requires_grad)
    for weight in copied.parameters():
        weight.data = weight.data.to(dtype)
    return copied


def _is_loaded_from(model: torch.nn.Module, stored: StoredModel) -> bool:
    names = getattr(inner_model(model), "name_or_path", ""), stored.location.name
    return os.path.realpath(names[0]) == os.path.realpath(names[1])


def _fresh_adapter_weight(name: str, value: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Return a reader of a LoRA factor as in a new adapter: the random factor is kept, and the other is 0."""
    return (value.cpu().clone() if is_random_factor(name) else torch.zeros_like(value, device="cpu")).detach


def _copy_base_metadata(stand_in: torch.nn.Module, base: torch.nn.Module) -> torch.nn.Module:
    """Give the stand-in the base's name, buffers and generation config, which fine-tuning may have changed."""
    inner = inner_model(stand_in)
    base_buffers = dict(base.named_buffers())
    for name, buffer in inner.named_buffers():
        if name in base_buffers and base_buffers[name].shape == buffer.shape:
            buffer.data = base_buffers[name].to(buffer, copy=True)
    vars(inner)["name_or_path"] = getattr(base, "name_or_path", "")
    if hasattr(inner, "config"):
        vars(inner.config)["_commit_hash"] = cached_commit(base)
    if hasattr(base, "generation_config"):
        vars(inner)["generation_config"] = copy.deepcopy(base.generation_config)
    return stand_in
