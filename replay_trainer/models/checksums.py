"""Telling one set of weights from another."""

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

_INCIDENTAL = re.compile(r"_name_or_path|architectures|transformers_version|use_cache|dtype|(bos|eos|pad)_token_id")


def weights_digest(model: torch.nn.Module) -> str:
    """A hash of a model's weights and configuration, for keys of caches. Under ZeRO-3 all ranks must call this."""
    found = hashlib.sha256()
    parameters = dict(model.named_parameters(remove_duplicate=False))
    others = ((name, value) for name, value in model.state_dict().items() if name not in parameters)
    for name, tensor in chain(((name, whole) for name, _, whole in whole_weights(model)), others):
        if torch.is_tensor(tensor):
            _add_tensor(found, name, tensor)
    if hasattr(getattr(model, "config", None), "to_json_string"):
        found.update(cast(PreTrainedConfig, model.config).to_json_string().encode())
    for adapter in getattr(model, "peft_config", {}).values():
        found.update(repr(_adapter_settings(adapter)).encode())
    return found.hexdigest()[:32]


def start_digest(model: torch.nn.Module) -> str:
    """A hash of the parameters alone, which a resumed run can match after an upgrade or with its adapter made anew."""
    found = hashlib.sha256()
    for name, _, whole in whole_weights(model):
        if not is_random_factor(name):
            _add_tensor(found, name, whole)
    return found.hexdigest()[:32]


def settings_digest(model: torch.nn.Module) -> str:
    """A hash of what its outputs depend on beside its parameters, without what training or saving it changes."""
    settings = lasting_settings(getattr(model, "config", None))
    return digest([settings, [_adapter_settings(adapter) for adapter in getattr(model, "peft_config", {}).values()]])


def lasting_settings(config: object) -> object:
    return _lasting(config.to_dict()) if hasattr(config, "to_dict") else None


def _lasting(settings: object) -> object:
    if not isinstance(settings, dict):
        return settings
    return {str(key): _lasting(value) for key, value in settings.items() if not _INCIDENTAL.fullmatch(str(key))}


def _adapter_settings(adapter: PeftConfig) -> dict[str, object]:
    return {key: sorted(value) if isinstance(value, set) else value for key, value in adapter.to_dict().items()}


def is_random_factor(name: str) -> bool:
    """Whether this is the factor of a LoRA product that starts at random. The other starts at zero."""
    return "lora_A" in name or "lora_embedding_B" in name


def is_zero_factor(name: str) -> bool:
    return "lora_B" in name or "lora_embedding_A" in name


def _add_tensor(found: "hashlib._Hash", name: str, tensor: torch.Tensor) -> None:
    found.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
    found.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)


def weights_checksum(model: torch.nn.Module) -> list[int]:
    """A sum of the bit patterns of each local shard: cheap, exact, and enough to notice that weights have moved."""
    return [int(_bits(shard).sum(dtype=torch.int32)) for shard in local_weights(model) if not shard.is_meta]


def _bits(shard: torch.Tensor) -> torch.Tensor:
    return shard.reshape(-1).view({1: torch.uint8, 2: torch.int16}.get(shard.element_size(), torch.int32))


def has_active_adapter(model: torch.nn.Module) -> bool:
    """Whether a PEFT adapter may change its outputs. One that is off does not, nor does a fresh LoRA adapter."""
    configs = getattr(model, "peft_config", {}).values()
    if not configs or any(getattr(module, "disable_adapters", None) is True for module in model.modules()):
        return False
    if not all(isinstance(config, LoraConfig) for config in configs):
        return True
    weights = readers(model)
    for name, read in weights.items():
        original = weights.get(re.sub(r"\.modules_to_save\.[^.]+", ".original_module", name), read)
        if (is_zero_factor(name) and read().any()) or (original is not read and not read().equal(original())):
            return True
    return False


def plain_checksum(model: torch.nn.Module) -> list[str] | None:
    """Equal for two models whose weights are, a fresh adapter aside. None if that cannot be told.

    It hashes each weight's sums by row and by column, which is far quicker than hashing the weight.
    """
    if has_active_adapter(model) or any(parameter.is_meta for parameter in model.parameters()):
        return None
    found = []
    for (name, _), shard in zip(named_weights(model), local_weights(model), strict=True):
        if "lora_" not in name and ".modules_to_save." not in name:
            bits = _bits(shard).reshape(len(shard) if shard.ndim and shard.numel() else 1, -1)
            found.append(digest([bits.sum(side, dtype=torch.int32) for side in (0, 1)]))
    return sorted(found)


def non_finite_weights(model: torch.nn.Module, ranks: Ranks) -> list[str]:
    """The names of the parameters that hold NaN or infinity. If the model is sharded, all ranks must call this."""
    shards = zip(named_weights(model), local_weights(model), strict=True)
    names = [name for (name, _), shard in shards if not _is_finite(name, shard)]
    if not is_sharded(model):
        return names
    # A shard's padding may hold anything.
    suspects, whole = sorted({name for own in ranks.gather(names) for name in own}), readers(model)
    return [name for name in suspects if not _is_finite(name, whole[name]())]


def _is_finite(name: str, values: torch.Tensor) -> bool:
    if values.is_meta or not values.numel() or not values.is_floating_point() or values.element_size() < 2:
        return True
    low, high = values.detach().aminmax()
    may_mask = name.endswith("bias")  # Minus infinity there rules a token out.
    return bool(high < torch.inf and (may_mask or low > -torch.inf))
