"""Telling one set of weights from another."""

import hashlib
import re
from itertools import chain
from typing import cast

import torch
from peft import PeftConfig
from transformers import PreTrainedConfig

from replay_trainer.distributed import local_weights
from replay_trainer.distributed.copies import whole_weights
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
    sums = []
    for shard in local_weights(model):
        if not shard.is_meta:
            bits = shard.reshape(-1).view({1: torch.uint8, 2: torch.int16}.get(shard.element_size(), torch.int32))
            sums.append(int(bits.sum(dtype=torch.int32)))
    return sums
