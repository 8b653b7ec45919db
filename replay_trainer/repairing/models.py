"""The two models of a repair, and the candidates between them, which are kept as folders."""

import copy
import os
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import cast

import peft
import torch
from transformers import PreTrainedModel

from replay_trainer.data.model_kinds import inner_model, model_kind
from replay_trainer.data.templates import template_time, tokenizer_at
from replay_trainer.data.tokenizing import Processor
from replay_trainer.distributed import is_sharded, named_weights, uncompiled
from replay_trainer.distributed.copies import readers
from replay_trainer.evaluate import compatibility
from replay_trainer.files import PathLike
from replay_trainer.models.checksums import is_random_factor, is_zero_factor
from replay_trainer.models.lineage import (
    base_weights,
    check_same_vocabulary,
    language_model_of,
    plain_base,
    shared_memory_copy,
    vocab_size_of,
    vocabulary,
    with_vocabulary,
)
from replay_trainer.models.loading import FoundModel, Loading, StoredModel
from replay_trainer.models.location import Location

# These begin by rewriting the model beneath the adapter, so a smaller product is no nearer to the base.
_REWRITING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga")
_SAMPLED_VALUES = 2**18


class RepairModels:
    """`base` and `tuned` are for reading. Stored ones are mapped from their files, so they take no memory of their own.

    `start` reads the base's weights, and `end` those of the tune that a repair may change, both by the tune's names.
    """

    def __init__(
        self, base: FoundModel, tuned: FoundModel, tokenizer: Processor | PathLike | None, loading: Loading, work: Path
    ) -> None:
        self.given, self.loading, self.notices = (base, tuned), loading, list[str]()
        self._trust = any(isinstance(side, StoredModel) and side.location.trust_remote_code for side in self.given)
        first, second = (compatibility.own_tokenizer(side, self._trust) for side in self.given)
        check_same_vocabulary(first, second, "base")
        self.tokenizers = compatibility.tokenizers(base, tuned, tokenizer, None, self._trust, False)[0]
        if tokenizer is None and first is not None and len(vocabulary(first)) < len(vocabulary(second)):
            self.tokenizers[0] = tokenizer_at(first, template_time(first))  # The base cannot chat in added tokens.
        self._tokenizer = tokenizer
        if isinstance(tuned, StoredModel) and isinstance(base, StoredModel) and _is_on_quantized(tuned):
            tuned.weights, tuned.config = base.weights, base.config
            self.notices.append("The adapter names a quantized model, and was repaired and scored on the base instead.")
        self.tuned = _mapped(tuned, work / "tuned") if isinstance(tuned, StoredModel) else uncompiled(tuned)
        plain = _mapped(base, work / "base") if _has_no_adapter(base) else plain_base(base, tuned)
        plain = language_model_of(plain, self.tuned)
        for name, model in {"base": plain, "tuned": self.tuned}.items():
            _check_kind(name, model)
        self.start = base_weights(plain, self.tuned, "base")
        self.is_resized = vocab_size_of(plain) != vocab_size_of(self.tuned)
        self.base = with_vocabulary(plain, vocab_size_of(self.tuned))
        self.is_adapter = isinstance(self.tuned, peft.PeftModel)
        self.end = {name: read for name, read in readers(self.tuned).items() if self._is_repairs(name)}
        self.changes = {name: size for name in self.end if (size := self._change(name))}
        if not self.changes:
            raise ValueError("base and tuned have the same weights, so there is nothing to repair. Check both names.")

    def adapter_notices(self) -> Iterator[str]:
        if not self.can_filter:
            yield "This kind of adapter cannot be filtered, so it was repaired by training alone."
        elif any(getattr(own, "target_parameters", None) for own in getattr(self.tuned, "peft_config", {}).values()):
            yield "The adapter's target_parameters, such as experts, were not filtered. A merged model's would be."
        own = readers(self.tuned)
        beneath = (name for name in self.start if name not in self.end and not self.is_resized and self.can_filter)
        if any(
            not torch.allclose(own[name]().cpu().float(), self.start[name]().cpu().float(), 0.01) for name in beneath
        ):
            yield "The model beneath the adapter is not the base, and was left so. To repair both, merge them first."

    def save_tokenizer(self, folder: Path) -> None:
        """As it was given or stored. The ones that read the rows have a chat template whose date is fixed."""
        if isinstance(found := self._tokenizer, str | os.PathLike):
            found = Location(os.fspath(found), None, self._trust).tokenizer()
        for side in reversed(self.given):
            found = found or (side if isinstance(side, StoredModel) else self.home(side)).tokenizer()
        if found is not None:
            found.save_pretrained(folder)

    def home(self, side: FoundModel) -> Location:
        if isinstance(side, StoredModel):
            return side.location
        return Location(getattr(inner_model(side), "name_or_path", ""), None, self._trust)

    def _is_repairs(self, name: str) -> bool:
        return not self.is_adapter or name not in self.start or ".modules_to_save." in name

    def _change(self, name: str) -> float:
        """Its root mean square. One that is not 0 may be estimated from the first values."""
        after = self.end[name]().cpu()
        before = self.start[name]().cpu() if name in self.start else after if is_random_factor(name) else after * 0
        if not after.isfinite().all():
            raise ValueError(f"tuned's weight {name} is not finite. Repair an earlier checkpoint.")
        if after.equal(before.to(after.dtype)):
            return 0.0
        ours, theirs = (side.flatten()[:_SAMPLED_VALUES].float() for side in (after, before))
        return float((ours - theirs).square().mean().sqrt()) or 1e-30

    @property
    def typical_change(self) -> float:
        """Of a weight that trained. An adapter's own are measured by the factor that began at zero."""
        factors = [size for name, size in self.changes.items() if is_zero_factor(name)]
        return median(factors or self.changes.values())

    @property
    def can_filter(self) -> bool:
        config = self.tuned.active_peft_config if isinstance(self.tuned, peft.PeftModel) else None
        is_plain = isinstance(config, peft.LoraConfig) and not str(config.init_lora_weights).startswith(
            _REWRITING_STARTS
        )
        return config is None or is_plain

    def ready_base(self) -> torch.nn.Module:
        """To run. The caller's stays where it is."""
        if isinstance(self.given[0], StoredModel):
            loaded = language_model_of(self.given[0].load(**self.loading | {"merge": True}), self.tuned)
            return with_vocabulary(loaded, vocab_size_of(self.tuned))
        return self._placed(shared_memory_copy(self.base), self.loading["dtype"])

    def ready(self, folder: Path | None, to_train: bool = False) -> torch.nn.Module:
        """The candidate in that folder, or the tuned model. What trains is in float32, and is a copy."""
        tuned = self.given[1]
        dtype = self.loading["dtype"]
        if to_train:  # Float16's gradients would need a loss scale.
            dtype = torch.bfloat16 if self.is_adapter and dtype != torch.float32 else torch.float32
        if isinstance(tuned, StoredModel) or (folder and not self.is_adapter):
            model = self.stored(folder).load(dtype, self.loading["device"], merge=False)
        else:
            model = self._placed(shared_memory_copy(self.tuned), dtype)
            for name, parameter in named_weights(model):
                if name in self.end and (to_train or self.is_adapter):
                    parameter.data = self.end[name]().to(parameter.device, parameter.dtype, copy=True)
            if folder:
                peft.set_peft_model_state_dict(
                    model, peft.load_peft_weights(str(folder), "cpu"), str(model.active_adapter)
                )
        for name, parameter in named_weights(model):
            trains = to_train and (name in self.changes or (self.is_adapter and name in self.end))
            if trains and parameter.is_meta:
                raise ValueError("The model is offloaded, so it cannot train. Set distill_steps=0 to only filter it.")
            if trains:
                parameter.data = parameter.data.float()
            parameter.requires_grad_(trains)
        if to_train and getattr(self.tuned, "is_gradient_checkpointing", False):
            cast(PreTrainedModel, model).gradient_checkpointing_enable({"use_reentrant": False})
        return model.eval()

    def stored(self, folder: Path | None) -> StoredModel:
        tuned = self.given[1]
        if folder is None:
            return cast(StoredModel, tuned)
        if not self.is_adapter:
            return StoredModel("output_dir", Location(str(folder), None, self._trust))
        found = copy.copy(cast(StoredModel, tuned))
        found.location = Location(str(folder), None, self._trust)
        return found

    def _placed(self, model: torch.nn.Module, dtype: object) -> torch.nn.Module:
        is_spread = self.loading["device"] == "auto" or len(getattr(model, "hf_device_map", None) or ()) > 1
        for name, parameter in () if is_spread or not isinstance(dtype, torch.dtype) else model.named_parameters():
            parameter.data = parameter.data.to(torch.float32 if "lora_" in name else cast(torch.dtype, dtype))
        return model if is_spread else model.to(self.loading["device"])


def _has_no_adapter(model: FoundModel) -> bool:
    return isinstance(model, StoredModel) and not model.is_adapter


def _is_on_quantized(model: StoredModel) -> bool:
    return model.is_adapter and bool(getattr(model.config, "quantization_config", None))


def _mapped(stored: FoundModel, scratch: Path) -> torch.nn.Module:
    """Loading stacks a checkpoint's experts, which would put them all in memory, so they are sent to disk."""
    assert isinstance(stored, StoredModel)
    cls = stored.model_class({})[0]
    if stored.is_adapter or not hasattr(cls, "_from_config"):
        return stored.load("auto", "cpu", merge=False)
    with torch.device("meta"):
        skeleton = cls._from_config(copy.deepcopy(stored.config))

    def places(module: torch.nn.Module, path: str) -> dict[str, str]:
        if not any(one.ndim == 3 for one in module.parameters()):
            return {path: "cpu"}
        if [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
            return {path: "disk" if "expert" in path else "cpu"}
        children = (places(child, f"{path}.{name}".lstrip(".")) for name, child in module.named_children())
        return {name: place for found in children for name, place in found.items()}

    found = places(skeleton, "")
    if "disk" not in found.values():
        return stored.load("auto", "cpu", merge=False)
    return stored.load("auto", found, merge=False, offload_folder=str(scratch))


def _check_kind(name: str, model: torch.nn.Module) -> None:
    if model_kind(model) == "other":
        raise ValueError(
            f"repair is for models that write text, and {name} is a {type(inner_model(model)).__name__}. Train it on "
            "with ReplayTrainer and base_model, or use interpolate."
        )
    if getattr(inner_model(model), "is_quantized", False) or is_sharded(model):
        raise ValueError(
            f"{name} is quantized or sharded. Save it, or its adapter, in a float dtype, and give the folder."
        )
