"""`base_model`: the model that a run protects, where that is not the one that it starts from."""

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
    """Gives a stand-in: the model in hand with the base's weights, and any LoRA adapter as if fresh.

    So it has the names, shapes and precision of the model that trains. All ranks call `of` together.
    """

    def __init__(self, given: object = None) -> None:
        self._given = None if given is None else find_model("base_model", given, None, False)
        self.is_given = given is not None
        self.generation_config: object = None  # The base's, once it has been loaded.
        self.forget()

    def forget(self) -> None:
        self.digest: str | None = None
        self.differs = self.differs_where_frozen = False
        self._stand_in: torch.nn.Module | None = None

    def release(self) -> None:
        """Once the teacher, the anchor and the base scores have been taken from it."""
        self._stand_in = None

    def check_tokenizer(self, tokenizer: object) -> None:
        if not isinstance(self._given, StoredModel):
            return
        bases = self._given.tokenizer()
        check_same_vocabulary(bases, tokenizer, "base_model")
        if (
            tokenizer is not None
            and getattr(bases, "chat_template", None)
            and not getattr(tokenizer, "chat_template", None)
        ):
            raise ValueError(
                "base_model has a chat template and the trainer's tokenizer has none, so the saved model could not "
                "chat. Set the tokenizer's chat_template, or pass base_model's tokenizer as processing_class."
            )

    def of(self, model: torch.nn.Module, engine: Engine) -> torch.nn.Module:
        """The model itself, if there is no base or it has the base's weights."""
        if self._given is None or (self.digest and not self.differs):
            return model
        if self._stand_in is None:
            self._stand_in = self._made(uncompiled(model), engine)
            self.digest = self.digest or parameters_digest(self._stand_in)
        return self._stand_in if self.differs else model

    def _made(self, model: torch.nn.Module, engine: Engine) -> torch.nn.Module:
        assert self._given is not None
        engine.adopt(base := plain_base(self._given, model, None))
        self.generation_config = getattr(base, "generation_config", None)
        own, weights = readers(model), base_weights(base, model, "base_model")
        if not all(name in weights or is_random_factor(name) or is_zero_factor(name) for name in own):
            # Only plain LoRA can be reset to change nothing. With any other adapter the base itself must serve.
            self.differs = self.differs_where_frozen = True
            return _in_precision_of(base, model, engine)
        is_beneath = isinstance(self._given, StoredModel) and _is_loaded_from(model, self._given)
        changed = set()
        for name, parameter in named_weights(model):
            if getattr(inner_model(model), "is_quantized", False) and is_beneath and not parameter.requires_grad:
                weights[name] = own[name]  # The same files, which only one side has quantized.
                continue
            weights[name] = weights.get(name) or _as_if_fresh(name, own[name]())
            ours, theirs = own[name]().cpu(), weights[name]().cpu()
            if not all(engine.ranks.gather(ours.equal(theirs.to(ours.dtype)))):
                if not ours.is_floating_point():
                    raise ValueError(
                        "A quantized model's base_model must be the model beneath its adapter. Give that one's name, "
                        "or load the model without quantizing it."
                    )
                changed.add(name)
                self.differs, self.differs_where_frozen = True, self.differs_where_frozen or not parameter.requires_grad
        if not changed:
            return model
        if engine.shards_weights:
            return _as_base(lazy_copy(model, weights, holds_trainable=False), base)
        copies: dict[int, object] = {}
        for name, one in named_weights(model):
            is_own = name in changed or one.requires_grad or engine.takes_weights
            value = weights[name]().to("cpu" if one.is_meta else one.device, one.dtype, copy=True) if is_own else None
            copies[id(one)] = one if value is None else torch.nn.Parameter(value, one.requires_grad)
        return _as_base(copy_with(model, copies), base)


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


def _as_if_fresh(name: str, value: torch.Tensor) -> Callable[[], torch.Tensor]:
    return (value.cpu().clone() if is_random_factor(name) else torch.zeros_like(value, device="cpu")).detach


def _as_base(stand_in: torch.nn.Module, base: torch.nn.Module) -> torch.nn.Module:
    """With the base's name, buffers and end tokens, since a tune may have damaged those too."""
    inner, theirs = inner_model(stand_in), dict(base.named_buffers())
    for name, buffer in inner.named_buffers():
        if name in theirs and theirs[name].shape == buffer.shape:
            buffer.data = theirs[name].to(buffer, copy=True)
    vars(inner)["name_or_path"] = getattr(base, "name_or_path", "")
    if hasattr(inner, "config"):
        vars(inner.config)["_commit_hash"] = cached_commit(base)
    if hasattr(base, "generation_config"):
        vars(inner)["generation_config"] = copy.deepcopy(base.generation_config)
    return stand_in
