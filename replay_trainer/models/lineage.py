"""A model and the base that it was tuned from: whether they are one architecture, and which weight stands for which."""

import re
from collections.abc import Callable
from functools import partial
from typing import cast

import peft
import torch
from peft.utils import ModulesToSaveWrapper
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import AutoModelForCausalLM

from replay_trainer.data.model_kinds import inner_model, text_config
from replay_trainer.distributed import named_weights, uncompiled, whole_shape
from replay_trainer.distributed.copies import copy_with, readers, whole_copy
from replay_trainer.models.checksums import lasting_settings
from replay_trainer.models.loading import FoundModel, StoredModel

Read = Callable[[], torch.Tensor]
_UNPADDED = 0.98  # Resizing to the tokenizer drops the unused rows at the end of many embeddings.
_ADAPTERS_PARTS = re.compile(
    r"^base_model\.model\.|\.base_layer|\.original_module|\.token_adapter|\.modules_to_save\.[^.]+"
)
# What tools change in a config, or a tune does for a longer context, without making it another architecture.
_FREE_SETTINGS = re.compile(
    r"vocab_size|.*drop.*|id2label|label2id|problem_type|max_position_embeddings|tie_word_embeddings|_.*|output_.*"
    r"|quantization_config|task_specific_params|router_aux_loss_coef|transformers.js_config|unsloth_.*|.*_version"
    r"|rope_.*|rotary_emb_base|original_max_position_embeddings"
)


def plain_name(name: str) -> str:
    """A parameter's name in the model without its adapter."""
    return _ADAPTERS_PARTS.sub("", name)


def without_adapter(model: peft.PeftModel) -> torch.nn.Module:
    """PEFT 0.20 would leave the trained copy of each of `modules_to_save` in its original's place."""
    for name, module in list(model.named_modules()):
        if isinstance(module, ModulesToSaveWrapper):
            model.set_submodule(name, module.original_module)
    return model.unload()


def plain_base(base: FoundModel, tuned: object, device: str | None = "cpu") -> torch.nn.Module:
    """To read, not to change: it may be the caller's own. An adapter of its own is merged."""
    if isinstance(base, StoredModel):
        return language_model_of(base.load(dtype="auto", device=device, merge=True), tuned)
    if isinstance(tuned, peft.PeftModel) and inner_model(tuned) is base:  # `get_peft_model` has put the adapter in it.
        return without_adapter(whole_copy(tuned, share_frozen=True))
    plain = whole_copy(base).merge_and_unload() if isinstance(base, peft.PeftModel) else uncompiled(base)
    return language_model_of(plain, tuned)


def language_model_of(base: torch.nn.Module, tuned: object) -> torch.nn.Module:
    """The base without its vision or audio tower, if the tune was saved so. It shares the base's weights."""
    whole, text = getattr(base, "config", None), text_config(base)
    wanted = getattr(getattr(tuned, "config", None), "model_type", None)
    if whole is None or text is None or whole.model_type == wanted or text.model_type != wanted:
        return base
    source = cast(PreTrainedModel, base)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(text)
    setattr(model, model.base_model_prefix, source.get_decoder())
    model.set_output_embeddings(source.get_output_embeddings())
    model.name_or_path, model.generation_config = source.name_or_path, source.generation_config
    return model.eval()


def aliased(model: torch.nn.Module) -> torch.nn.Module:
    """Other modules and parameters, in the same memory."""
    return copy_with(model, {id(one): torch.nn.Parameter(one.detach(), False) for one in model.parameters()})


def with_vocabulary(base: torch.nn.Module, tokens: int | None) -> torch.nn.Module:
    """The base with so many tokens. It is left as it was, and shares its other weights with the result."""
    if tokens == vocabulary_of(base):
        return base
    resized = aliased(base)
    cast(PreTrainedModel, resized).resize_token_embeddings(tokens, mean_resizing=False)
    weights, before = base_weights(base, resized, "base"), dict(named_weights(base))
    for name, parameter in named_weights(resized):
        if parameter.shape != before[name].shape:
            parameter.data = weights[name]()
    return resized


def vocabulary_of(model: torch.nn.Module) -> int | None:
    return getattr(text_config(model), "vocab_size", None)


def base_weights(base: torch.nn.Module, tuned: torch.nn.Module, argument: str) -> dict[str, Read]:
    """For each of the tuned model's parameters, its adapter's own aside, what reads the base's value in its shape.

    An added token gets the mean of the base's rows, so that the base never favours it.
    """
    if any(config.is_prompt_learning for config in getattr(tuned, "peft_config", {}).values()):
        raise ValueError(f"{argument} cannot stand beside prompt tuning. Without its prompt, the model is the base.")
    if any("lora_" in name for name, _ in base.named_parameters()):
        raise ValueError(
            f"{argument} has an adapter in it, as `get_peft_model` leaves it. Give its name, or load it anew."
        )
    _check_settings(base, tuned, argument)
    by_identity = {
        id(one): (one, read) for (_, one), read in zip(named_weights(base), readers(base).values(), strict=True)
    }
    theirs = {name: by_identity[id(one)] for name, one in base.named_parameters(remove_duplicate=False)}
    ours = {plain_name(name) for name, _ in uncompiled(tuned).named_parameters(remove_duplicate=False)}
    if lacking := sorted(theirs.keys() - ours):
        raise _unrelated(argument, f"only it has the weight {lacking[0]}")
    found: dict[str, Read] = {}
    for name, parameter in named_weights(tuned):
        if plain_name(name) not in theirs:
            if not getattr(tuned, "peft_config", None):
                raise _unrelated(argument, f"it has no weight {name}")
            continue
        (own, read), shape = theirs[plain_name(name)], whole_shape(parameter)
        before = whole_shape(own)
        is_by_token = len(before) == len(shape) > 0 and before[0] == vocabulary_of(base) and before[1:] == shape[1:]
        if before != shape and parameter.is_floating_point() and not (is_by_token and shape[0] > _UNPADDED * before[0]):
            raise _unrelated(argument, f"its {plain_name(name)} has the shape {list(before)}, not {list(shape)}")
        found[name] = partial(_resized, read, shape[0]) if is_by_token and before != shape else read
    return found


def _resized(read: Read, tokens: int) -> torch.Tensor:
    rows = read()
    mean = rows.mean(0, keepdim=True, dtype=torch.float32).to(rows.dtype)
    return torch.cat([rows[:tokens], mean.expand(max(tokens - len(rows), 0), *rows.shape[1:])])


def _check_settings(base: torch.nn.Module, tuned: torch.nn.Module, argument: str) -> None:
    configs = [getattr(inner_model(side), "config", None) for side in (base, tuned)]
    before, after = (_flat(lasting_settings(config)) for config in configs)
    for key in sorted(before.keys() & after.keys(), key=lambda key: (key != ("model_type",), key)):
        if before[key] != after[key] and not any(map(_FREE_SETTINGS.fullmatch, key)):
            raise _unrelated(argument, f"its {'.'.join(key)} is {before[key]!r}, not {after[key]!r}")


def _flat(settings: object, *path: str) -> dict[tuple[str, ...], object]:
    if not isinstance(settings, dict):
        return {path: list(settings) if isinstance(settings, tuple) else settings}
    return {key: value for name, entry in settings.items() for key, value in _flat(entry, *path, name).items()}


def _unrelated(argument: str, cause: str) -> ValueError:
    return ValueError(f"{argument} has another architecture: {cause}. Give the model that this one was tuned from.")


def vocabulary(processor: object) -> dict[str, int]:
    """Each token's id. It is empty where there is no tokenizer."""
    return getattr(getattr(processor, "tokenizer", processor), "get_vocab", dict[str, int])()


def check_same_vocabulary(base: object, tuned: object, argument: str) -> None:
    """Of two tokenizers, or None. The tuned one may have added tokens."""
    before, after = vocabulary(base), vocabulary(tuned)
    if after and (moved := [token for token, number in before.items() if after.get(token) != number]):
        raise ValueError(
            f"{argument} has another vocabulary: {len(moved):,} of its tokens, such as {min(moved)!r}, have other ids "
            "or none. Only added tokens may differ. Give the model that this one was tuned from."
        )
