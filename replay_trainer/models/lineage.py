"""Matches a tuned model to its base: checks that they share an architecture, and pairs up their weights."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import peft
import torch
from peft.utils import ModulesToSaveWrapper
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import AutoModelForCausalLM

from replay_trainer.data.model_kinds import inner_model, text_config
from replay_trainer.distributed import named_weights, uncompiled, whole_shape
from replay_trainer.distributed.copies import copy_with, readers, whole_copy
from replay_trainer.models.checksums import stable_settings
from replay_trainer.models.loading import FoundModel, StoredModel

Read = Callable[[], torch.Tensor]
# The least fraction of the base's embedding rows that a tuned model must keep. Resizing to the tokenizer drops the
# unused padding rows that many embeddings end with.
_MIN_VOCABULARY_RATIO = 0.98
_MOST_NAMED_WEIGHTS = 3
_PEFT_NAME_PARTS = re.compile(
    r"^base_model\.model\.|\.base_layer|\.original_module|\.token_adapter|\.modules_to_save\.[^.]+"
)
# Config keys that may differ within one architecture, because tools or a long-context fine-tune change them.
_IGNORED_CONFIG_KEYS = re.compile(
    r"vocab_size|.*drop.*|id2label|label2id|problem_type|max_position_embeddings|tie_word_embeddings|_.*|output_.*"
    r"|quantization_config|task_specific_params|router_aux_loss_coef|transformers.js_config|unsloth_.*|.*_version"
    r"|rope_.*|rotary_emb_base|original_max_position_embeddings"
)


def plain_name(name: str) -> str:
    """Return the name that a parameter has in the model without its adapter."""
    return _PEFT_NAME_PARTS.sub("", name)


def without_adapter(model: peft.PeftModel) -> torch.nn.Module:
    """Remove the adapter in place and return the base model, with the original of each of `modules_to_save`.

    PEFT 0.20's `unload` alone would keep the trained copies of those modules.
    """
    for name, module in list(model.named_modules()):
        if isinstance(module, ModulesToSaveWrapper):
            model.set_submodule(name, module.original_module)
    return model.unload()


def plain_base(base: FoundModel, tuned: object, device: str | None = "cpu") -> torch.nn.Module:
    """Return the base model in memory, with any adapter of its own merged.

    Do not modify the result, which may be the caller's own model.
    """
    if isinstance(base, StoredModel):
        return language_model_of(base.load(dtype="auto", device=device, merge=True), tuned)
    if isinstance(tuned, peft.PeftModel) and inner_model(tuned) is base:  # `get_peft_model` modified it in place.
        return without_adapter(whole_copy(tuned, share_frozen=True))
    plain = whole_copy(base).merge_and_unload() if isinstance(base, peft.PeftModel) else uncompiled(base)
    return language_model_of(plain, tuned)


def language_model_of(base: torch.nn.Module, tuned: object) -> torch.nn.Module:
    """Return the base without its vision or audio tower, if `tuned` has none. The result shares the base's weights."""
    config = getattr(base, "config", None)
    text = text_config(base)
    tuned_type = getattr(getattr(tuned, "config", None), "model_type", None)
    if config is None or text is None or config.model_type == tuned_type or text.model_type != tuned_type:
        return base
    source = cast(PreTrainedModel, base)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(text)
    setattr(model, model.base_model_prefix, source.get_decoder())
    model.set_output_embeddings(source.get_output_embeddings())
    model.name_or_path = source.name_or_path
    model.generation_config = source.generation_config
    return model.eval()


def shared_memory_copy(model: torch.nn.Module) -> torch.nn.Module:
    """Return a frozen copy of the model whose parameters share the original's memory."""
    copies: dict[int, object] = {}
    for parameter in model.parameters():
        is_quantized = hasattr(parameter, "quant_state") or not parameter.is_floating_point()
        copies[id(parameter)] = parameter if is_quantized else torch.nn.Parameter(parameter.detach(), False)
    return copy_with(model, copies)


def with_vocabulary(base: torch.nn.Module, tokens: int | None) -> torch.nn.Module:
    """Return the base resized to `tokens` tokens, sharing its other weights. The base itself is unchanged."""
    if tokens == vocab_size_of(base):
        return base
    resized = shared_memory_copy(base)
    cast(PreTrainedModel, resized).resize_token_embeddings(tokens, mean_resizing=False)
    weights = base_weights(base, resized, "base")
    before = dict(named_weights(base))
    for name, parameter in named_weights(resized):
        if parameter.shape != before[name].shape:
            parameter.data = weights[name]()
    return resized


def vocab_size_of(model: torch.nn.Module) -> int | None:
    """Return the vocabulary size in the model's config."""
    return getattr(text_config(model), "vocab_size", None)


def base_weights(base: torch.nn.Module, tuned: torch.nn.Module, argument: str) -> dict[str, Read]:
    """Return, for each parameter of `tuned` outside its adapter, a function that reads the base's value in that shape.

    An added token gets the mean of the base's embedding rows, so that the base never favours it. Raises ValueError,
    naming `argument`, if the architectures differ.
    """
    if any(config.is_prompt_learning for config in getattr(tuned, "peft_config", {}).values()):
        raise ValueError(
            f"{argument} cannot be used with prompt tuning, where the model without its prompt is already the base."
        )
    if any("lora_" in name for name, _ in base.named_parameters()):
        raise ValueError(
            f"{argument} has an adapter in it, as `get_peft_model` modifies a model in place. Give its name, or load "
            "it again."
        )
    _check_settings(base, tuned, argument)
    # A tied weight has several names but only one reader, so the readers are looked up by the parameter's id.
    pairs = zip(named_weights(base), readers(base).values(), strict=True)
    by_id = {id(parameter): (parameter, read) for (_, parameter), read in pairs}
    base_by_name = {name: by_id[id(parameter)] for name, parameter in base.named_parameters(remove_duplicate=False)}
    if differences := _weight_differences(base, tuned):
        raise _architecture_error(argument, differences)

    weights: dict[str, Read] = {}
    for name, parameter in named_weights(tuned):
        if plain_name(name) in base_by_name:
            base_parameter, read = base_by_name[plain_name(name)]
            is_resized = _is_resized(base, whole_shape(base_parameter), whole_shape(parameter))
            weights[name] = partial(_resized, read, whole_shape(parameter)[0]) if is_resized else read
    return weights


def _is_resized(base: torch.nn.Module, base_shape: torch.Size, shape: torch.Size) -> bool:
    """Return whether a weight has a row for each token, and differs from the base's only by a resized vocabulary."""
    if not (len(base_shape) == len(shape) > 0 and base_shape[0] == vocab_size_of(base) and base_shape != shape):
        return False
    return base_shape[1:] == shape[1:] and shape[0] > _MIN_VOCABULARY_RATIO * base_shape[0]


def _weight_differences(base: torch.nn.Module, tuned: torch.nn.Module) -> str:
    """Describe the weights that only one model has, or that differ in shape. The result is empty if all match."""
    before = dict(base.named_parameters(remove_duplicate=False))
    after = {plain_name(name): one for name, one in uncompiled(tuned).named_parameters(remove_duplicate=False)}
    differences = [f"only it has the weight {name}" for name in before if name not in after]
    if not getattr(tuned, "peft_config", None):
        differences += [f"it has no weight {name}" for name in after if name not in before]
    for name in filter(after.__contains__, before):
        base_shape, shape = whole_shape(before[name]), whole_shape(after[name])
        if base_shape != shape and after[name].is_floating_point() and not _is_resized(base, base_shape, shape):
            differences.append(f"its {name} has the shape {list(base_shape)}, not {list(shape)}")
    others = len(differences) - _MOST_NAMED_WEIGHTS
    return "; ".join(differences[:_MOST_NAMED_WEIGHTS] + ([f"and {others:,} more differ"] if others > 0 else []))


def _resized(read: Read, tokens: int) -> torch.Tensor:
    """Read a matrix, and truncate it or pad it with its mean row to `tokens` rows."""
    rows = read()
    mean = rows.mean(0, keepdim=True, dtype=torch.float32).to(rows.dtype)
    return torch.cat([rows[:tokens], mean.expand(max(tokens - len(rows), 0), *rows.shape[1:])])


def _check_settings(base: torch.nn.Module, tuned: torch.nn.Module, argument: str) -> None:
    """Raise if the configs differ in a key that defines the architecture. `model_type` is checked first."""
    configs = [getattr(inner_model(side), "config", None) for side in (base, tuned)]
    before, after = (_flatten(stable_settings(config)) for config in configs)
    for key in sorted(before.keys() & after.keys(), key=lambda key: (key != ("model_type",), key)):
        if before[key] != after[key] and not any(map(_IGNORED_CONFIG_KEYS.fullmatch, key)):
            setting = f"its {'.'.join(key)} is {before[key]!r}, not {after[key]!r}"
            raise _architecture_error(argument, "; ".join(filter(None, [setting, _weight_differences(base, tuned)])))


def _flatten(settings: object, *path: str) -> dict[tuple[str, ...], object]:
    """Flatten nested dicts into one dict, keyed by the path to each value."""
    if not isinstance(settings, dict):
        return {path: list(settings) if isinstance(settings, tuple) else settings}
    return {key: value for name, entry in settings.items() for key, value in _flatten(entry, *path, name).items()}


def _architecture_error(argument: str, cause: str) -> ValueError:
    return ValueError(f"{argument} has another architecture: {cause}. Give the model that this one was tuned from.")


def vocabulary(processor: object) -> dict[str, int]:
    """Return each token's id, or an empty dict if there is no tokenizer."""
    tokenizer: Any = getattr(processor, "tokenizer", processor)
    return tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else {}


def check_same_vocabulary(base: object, tuned: object, argument: str) -> None:
    """Raise unless the tuned tokenizer gives each of the base's tokens the same id. Either tokenizer may be None."""
    base_ids = vocabulary(base)
    tuned_ids = vocabulary(tuned)
    moved = [token for token, token_id in base_ids.items() if tuned_ids.get(token) != token_id]
    if tuned_ids and moved:
        raise ValueError(
            f"{argument} has another vocabulary: {len(moved):,} of its tokens, such as {min(moved)!r}, have other ids "
            "or none. Only added tokens may differ. Give the model that this one was tuned from."
        )
