"""Hashes and checksums of a model's weights and config, and checks for active adapters and non-finite weights."""

import hashlib
import re
from itertools import chain
from typing import cast

import torch
from peft import LoraConfig, PeftConfig
from transformers import PreTrainedConfig

from replay_trainer.distributed import Ranks, is_sharded, local_weights, named_weights
from replay_trainer.distributed.copies import readers, whole_weights
from replay_trainer.files import digest

# Config keys that training or saving may change without changing the model.
_VOLATILE_KEYS = re.compile(r"_name_or_path|architectures|transformers_version|use_cache|dtype|(bos|eos|pad)_token_id")


def weights_digest(model: torch.nn.Module) -> str:
    """Return a hash of the model's weights and config, for cache keys. Under ZeRO-3 all ranks must call this."""
    hasher = hashlib.sha256()
    parameters = dict(model.named_parameters(remove_duplicate=False))
    weights = ((name, whole) for name, _, whole in whole_weights(model))
    other_state = ((name, value) for name, value in model.state_dict().items() if name not in parameters)
    for name, tensor in chain(weights, other_state):
        if torch.is_tensor(tensor):
            _add_tensor(hasher, name, tensor)
    if hasattr(getattr(model, "config", None), "to_json_string"):
        hasher.update(cast(PreTrainedConfig, model.config).to_json_string().encode())
    for adapter in getattr(model, "peft_config", {}).values():
        hasher.update(repr(_adapter_settings(adapter)).encode())
    return hasher.hexdigest()[:32]


def parameters_digest(model: torch.nn.Module) -> str:
    """Return a hash of the parameters alone, without LoRA's randomly initialized factors.

    A resumed run therefore matches it after a library upgrade, or with a newly initialized adapter.
    """
    hasher = hashlib.sha256()
    for name, _, whole in whole_weights(model):
        if not is_random_factor(name):
            _add_tensor(hasher, name, whole)
    return hasher.hexdigest()[:32]


def settings_digest(model: torch.nn.Module) -> str:
    """Return a hash of the model's and adapters' configs, without the keys that training or saving changes."""
    settings = stable_settings(getattr(model, "config", None))
    return digest([settings, [_adapter_settings(adapter) for adapter in getattr(model, "peft_config", {}).values()]])


def stable_settings(config: object) -> object:
    """Return a model config as a dict without the keys that training or saving changes, or None if there is none."""
    return _without_volatile_keys(config.to_dict()) if hasattr(config, "to_dict") else None


def _without_volatile_keys(settings: object) -> object:
    if not isinstance(settings, dict):
        return settings
    return {
        str(key): _without_volatile_keys(value)
        for key, value in settings.items()
        if not _VOLATILE_KEYS.fullmatch(str(key))
    }


def _adapter_settings(adapter: PeftConfig) -> dict[str, object]:
    return {key: sorted(value) if isinstance(value, set) else value for key, value in adapter.to_dict().items()}


def is_random_factor(name: str) -> bool:
    """Return whether a parameter is the LoRA factor that is initialized randomly."""
    return "lora_A" in name or "lora_embedding_B" in name


def is_zero_factor(name: str) -> bool:
    """Return whether a parameter is the LoRA factor that is initialized to zero."""
    return "lora_B" in name or "lora_embedding_A" in name


def _add_tensor(hasher: "hashlib._Hash", name: str, tensor: torch.Tensor) -> None:
    hasher.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
    hasher.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)


def weights_checksum(model: torch.nn.Module) -> list[int]:
    """Return the sum of each local shard's bit patterns. This is cheap, exact, and shows whether weights changed."""
    return [int(_bits(shard).sum(dtype=torch.int32)) for shard in local_weights(model) if not shard.is_meta]


def _bits(shard: torch.Tensor) -> torch.Tensor:
    """Return a flat integer view of a tensor's memory."""
    return shard.reshape(-1).view({1: torch.uint8, 2: torch.int16}.get(shard.element_size(), torch.int32))


def has_active_adapter(model: torch.nn.Module) -> bool:
    """Return whether a PEFT adapter may change the model's outputs. A disabled or untrained LoRA adapter cannot."""
    configs = getattr(model, "peft_config", {}).values()
    if not configs or any(getattr(module, "disable_adapters", None) is True for module in model.modules()):
        return False
    if not all(isinstance(config, LoraConfig) for config in configs):
        return True
    weights = readers(model)
    for name, read in weights.items():
        if is_zero_factor(name) and read().any():
            return True
        read_original = weights.get(re.sub(r"\.modules_to_save\.[^.]+", ".original_module", name), read)
        if read_original is not read and not read().equal(read_original()):
            return True
    return False


def base_weights_checksum(model: torch.nn.Module) -> list[str] | None:
    """Return a checksum that is equal for models with equal weights, ignoring an untrained adapter.

    It hashes each weight's row and column sums, which is much faster than hashing the weight. Returns None if the model
    has an active adapter or offloaded weights.
    """
    if has_active_adapter(model) or any(parameter.is_meta for parameter in model.parameters()):
        return None
    digests = []
    for (name, _), shard in zip(named_weights(model), local_weights(model), strict=True):
        if "lora_" not in name and ".modules_to_save." not in name:
            rows = len(shard) if shard.ndim and shard.numel() else 1
            bits = _bits(shard).reshape(rows, -1)
            digests.append(digest([bits.sum(dim, dtype=torch.int32) for dim in (0, 1)]))
    return sorted(digests)


def non_finite_weights(model: torch.nn.Module, ranks: Ranks) -> list[str]:
    """Return the names of the parameters that hold NaN or infinity. If the model is sharded, all ranks call this."""
    shards = zip(named_weights(model), local_weights(model), strict=True)
    names = [name for (name, _), shard in shards if not _is_finite(name, shard)]
    if not is_sharded(model):
        return names
    # A shard's padding is uninitialized, so confirm each suspect on the full weight.
    suspects = sorted({name for rank_names in ranks.gather(names) for name in rank_names})
    weights = readers(model)
    return [name for name in suspects if not _is_finite(name, weights[name]())]


def _is_finite(name: str, values: torch.Tensor) -> bool:
    if values.is_meta or not values.numel() or not values.is_floating_point() or values.element_size() < 2:
        return True
    low, high = values.detach().aminmax()
    may_mask = name.endswith("bias")  # A bias may hold -inf on purpose, to forbid a token.
    return bool(high < torch.inf and (may_mask or low > -torch.inf))
