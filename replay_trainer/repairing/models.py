"""Loads the base and the tuned model of a repair, and the repaired one, which is kept as a folder."""

import copy
import os
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import cast

import peft
import torch

from replay_trainer.data.model_kinds import has_checkpointing_on, inner_model, model_kind, turn_checkpointing_on
from replay_trainer.data.templates import template_time, tokenizer_at
from replay_trainer.data.tokenizing import Encoder, Processor
from replay_trainer.distributed import Ranks, is_sharded, named_weights, uncompiled
from replay_trainer.distributed.copies import readers
from replay_trainer.distributed.engine import keep_trainable
from replay_trainer.distributed.launched import launcher_manages_weights
from replay_trainer.evaluate import compatibility
from replay_trainer.files import PathLike
from replay_trainer.inference.runner import Runner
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

# These LoRA initializations rewrite the weights beneath the adapter, so a smaller B·A is no nearer to the base.
_REWRITING_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga")
_SAMPLED_VALUES = 2**18


class RepairModels:
    """The base and the tuned model, and the means to load runnable copies of them and of candidates.

    Args:
        tokenizer: The user's `processing_class`, if any.
        loading: The dtype and device to run models with.
        work: A folder for weights that are offloaded to disk.
        batch_size, ranks: For `runner`.

    Attributes:
        base_source, tuned_source: The models as the user gave them, in memory or stored.
        base, tuned: The models, to read and never to change. Stored ones are memory-mapped from their files.
        base_weights: Readers of the base model's weights, by the tuned model's names.
        tuned_weights: Readers of the tuned weights that a repair may change.
        change_sizes: The root mean square of the change to each of those that the tune changed.
        is_resized: Whether the base was resized to the tuned model's vocabulary.
    """

    def __init__(
        self,
        base: FoundModel,
        tuned: FoundModel,
        tokenizer: Processor | PathLike | None,
        loading: Loading,
        work: Path,
        batch_size: int,
        ranks: Ranks,
    ) -> None:
        self.ranks = ranks
        self._batch_size = batch_size
        self.base_source = base
        self.tuned_source = tuned
        self.loading = loading
        self.notices: list[str] = []
        self._given_tokenizer = tokenizer
        self._trust_remote_code = any(
            isinstance(source, StoredModel) and source.location.trust_remote_code for source in (base, tuned)
        )
        self.base_tokenizer, self.tuned_tokenizer = self._load_tokenizers()

        if isinstance(tuned, StoredModel) and isinstance(base, StoredModel):
            self._put_adapter_on_base(base, tuned)
        self.tuned = _memory_mapped(tuned, work / "tuned") if isinstance(tuned, StoredModel) else uncompiled(tuned)
        keep_trainable(self.tuned)
        if isinstance(base, StoredModel) and not base.is_adapter:
            base_model = _memory_mapped(base, work / "base")
        else:
            base_model = plain_base(base, tuned)
        base_model = language_model_of(base_model, self.tuned)
        keep_trainable(base_model)
        _check_can_repair("base", base_model)
        _check_can_repair("tuned", self.tuned)

        self.base_weights = base_weights(base_model, self.tuned, "base")
        self.is_resized = vocab_size_of(base_model) != vocab_size_of(self.tuned)
        self.base = with_vocabulary(base_model, vocab_size_of(self.tuned))
        self.is_adapter = isinstance(self.tuned, peft.PeftModel)
        self.is_quantized = bool(loading["bits"]) or _is_quantized(self.tuned)
        if (self.is_quantized or _is_quantized(base_model)) and not (self.is_adapter and self.is_quantized):
            raise ValueError(
                "Quantized weights cannot be repaired, but an adapter on them can. Give the adapter, or both models in "
                "a float dtype."
            )
        self.tuned_weights = {name: read for name, read in readers(self.tuned).items() if self._may_change(name)}
        sizes = {name: self._change_size(name) for name in self.tuned_weights}
        self.change_sizes = {name: size for name, size in sizes.items() if size}
        if not self.change_sizes:
            raise ValueError("base and tuned have the same weights, so there is nothing to repair. Check both names.")

    def _put_adapter_on_base(self, base: StoredModel, tuned: StoredModel) -> None:
        """Move an adapter to the base if either's model is quantized, since the base must then be beneath it."""
        is_quantized = tuned.is_quantized or base.is_quantized or self.loading["bits"]
        if tuned.is_adapter and is_quantized and not tuned.weights.is_same(base.weights):
            tuned.weights, tuned.config = base.weights, base.config
            self.notices.append("The adapter names another model, and was repaired and scored on the base instead.")

    def _load_tokenizers(self) -> tuple[Processor | None, Processor | None]:
        """Return the tokenizers that encode rows for the base and for the tuned model."""
        base, tuned, trust = self.base_source, self.tuned_source, self._trust_remote_code
        stored_with_base = compatibility.own_tokenizer(base, trust)
        stored_with_tuned = compatibility.own_tokenizer(tuned, trust)
        check_same_vocabulary(stored_with_base, stored_with_tuned, "base")
        for_base, for_tuned = compatibility.tokenizers(base, tuned, self._given_tokenizer, None, trust, False)[0]
        if (
            self._given_tokenizer is None
            and stored_with_base is not None
            and len(vocabulary(stored_with_base)) < len(vocabulary(stored_with_tuned))
        ):  # The tuned model's chat template may use added tokens, which the base does not know.
            for_base = tokenizer_at(stored_with_base, template_time(stored_with_base))
        return for_base, for_tuned

    def adapter_notices(self, was_filtered: bool) -> Iterator[str]:
        """Yield a sentence for the report on each part of an adapter that the repair could not handle."""
        peft_configs = getattr(self.tuned, "peft_config", {}).values()
        if was_filtered and any(getattr(config, "target_parameters", None) for config in peft_configs):
            yield "The adapter's target_parameters, such as experts, were not filtered. A merged model's would be."
        if self.can_filter and not self.is_resized and self._frozen_weights_differ():
            yield "The model beneath the adapter is not the base, and was left so. To repair both, merge them first."

    def _frozen_weights_differ(self) -> bool:
        """Return whether the weights beneath the adapter differ from the base model's by more than rounding."""
        read_tuned = readers(self.tuned)
        return any(
            not torch.allclose(read_tuned[name]().cpu().float(), read_base().cpu().float(), rtol=0.01)
            for name, read_base in self.base_weights.items()
            if name not in self.tuned_weights
        )

    def save_tokenizer(self, folder: Path) -> None:
        """Save the tokenizer as it was given or stored. Those that encode rows have a fixed date in their template."""
        tokenizer = self._given_tokenizer
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = Location(os.fspath(tokenizer), None, self._trust_remote_code).tokenizer()
        for source in (self.tuned_source, self.base_source):
            if not tokenizer:
                stored = source if isinstance(source, StoredModel) else self.location_of(source)
                tokenizer = stored.tokenizer()
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)

    def location_of(self, source: FoundModel) -> Location:
        """Return where a model is stored, or was loaded from. The name is empty for one that was made in memory."""
        if isinstance(source, StoredModel):
            return source.location
        return Location(getattr(inner_model(source), "name_or_path", ""), None, self._trust_remote_code)

    def _may_change(self, name: str) -> bool:
        """Return whether a repair may change this weight: any of a whole model's, and only an adapter's own."""
        return not self.is_adapter or name not in self.base_weights or ".modules_to_save." in name

    def _change_size(self, name: str) -> float:
        """Return the root mean square of a weight's change, from its first values. It is 0 only if none changed."""
        after = self.tuned_weights[name]().cpu()
        if not after.isfinite().all():
            raise ValueError(f"tuned's weight {name} is not finite. Repair an earlier checkpoint.")
        if name in self.base_weights:
            before = self.base_weights[name]().cpu()
        elif is_random_factor(name):  # Its starting value is not known.
            return 0.0
        else:
            before = torch.zeros_like(after)
        if after.equal(before.to(after.dtype)):
            return 0.0
        change = after.flatten()[:_SAMPLED_VALUES].float() - before.flatten()[:_SAMPLED_VALUES].float()
        return float(change.square().mean().sqrt()) or 1e-30

    @property
    def typical_change(self) -> float:
        """The median of `change_sizes`. For LoRA only the B factors count, since they began at zero."""
        lora_b_sizes = [size for name, size in self.change_sizes.items() if is_zero_factor(name)]
        return median(lora_b_sizes or self.change_sizes.values())

    @property
    def can_filter(self) -> bool:
        """Whether the tuned model is a whole model or a plain LoRA adapter, and is stored in a float dtype."""
        if _is_quantized(self.tuned):
            return False
        if not isinstance(self.tuned, peft.PeftModel):
            return True
        config = self.tuned.active_peft_config
        return isinstance(config, peft.LoraConfig) and not str(config.init_lora_weights).startswith(_REWRITING_INITS)

    def runner(self, model: torch.nn.Module) -> Runner:
        """Return a runner that scores tokenized rows with one of the loaded models, on all the ranks."""
        return Runner(model, Encoder.for_model(model, None), self._batch_size, self.ranks)

    def load_base(self) -> torch.nn.Module:
        """Return the base model on the repair's device. A model that the user passed is not moved."""
        if isinstance(self.base_source, StoredModel):
            loaded = language_model_of(self.base_source.load(**self.loading | {"merge": True}), self.tuned)
            return with_vocabulary(loaded, vocab_size_of(self.tuned))
        return self._to_device(shared_memory_copy(self.base), self.loading["dtype"], self.loading["device"])

    def teacher_for(self, model: torch.nn.Module) -> torch.nn.Module:
        """Return the `base_model` for a trainer of `model`. A quantized one is the model beneath the adapter."""
        return inner_model(model) if self.is_quantized else self.base

    def load_candidate(self, folder: Path | None, to_train: bool = False) -> torch.nn.Module:
        """Return the candidate in `folder`, or with None the tuned model, on the repair's device.

        With `to_train`, the weights that the tune trained are copies that require gradients. They are float32, unless
        DeepSpeed or FSDP will keep float32 copies of its own.
        """
        dtype, device = self.loading["dtype"], self.loading["device"]
        engine_casts = to_train and launcher_manages_weights() and dtype != torch.float32
        if to_train:  # Never float16, whose gradients would need a loss scale.
            is_half = dtype != torch.float32 and (self.is_adapter or engine_casts)
            dtype = torch.bfloat16 if is_half else torch.float32
        if to_train and launcher_manages_weights() and not self.is_quantized:
            device = "cpu"
        if isinstance(self.tuned_source, StoredModel) or (folder and not self.is_adapter):
            model = self.stored_candidate(folder).load(dtype, device, merge=False, bits=self.loading["bits"])
        else:
            model = self._to_device(shared_memory_copy(self.tuned), dtype, device)
            for name, parameter in named_weights(model):
                if name in self.tuned_weights and (to_train or self.is_adapter):  # Leave the user's tensors alone.
                    parameter.data = self.tuned_weights[name]().to(parameter.device, parameter.dtype, copy=True)
            if folder:
                adapter_weights = peft.load_peft_weights(str(folder), "cpu")
                peft.set_peft_model_state_dict(model, adapter_weights, str(model.active_adapter))
        trainable = self.tuned_weights if self.is_adapter else self.change_sizes
        for name, parameter in named_weights(model):
            trains = to_train and name in trainable
            if trains and parameter.is_meta:
                raise ValueError("The model is offloaded, so it cannot train. Set distill_steps=0 to only filter it.")
            if trains:
                parameter.data = parameter.data.to(torch.bfloat16 if engine_casts else torch.float32)
            parameter.requires_grad_(trains)
        if to_train and has_checkpointing_on(self.tuned):
            turn_checkpointing_on(model)
        return model.eval()

    def stored_candidate(self, folder: Path | None) -> StoredModel:
        """Return the candidate in `folder`, or with None the tuned model, without loading it."""
        tuned = cast(StoredModel, self.tuned_source)
        if folder is None:
            return tuned
        location = Location(str(folder), None, self._trust_remote_code)
        if not self.is_adapter:
            return StoredModel("output_dir", location)
        candidate = copy.copy(tuned)  # It goes on the same model as the tuned adapter does.
        candidate.location = location
        return candidate

    @staticmethod
    def _to_device(model: torch.nn.Module, dtype: object, device: str | None) -> torch.nn.Module:
        """Cast and move the model, unless it is quantized or split over devices. LoRA's weights stay in float32."""
        if device == "auto" or len(getattr(model, "hf_device_map", None) or ()) > 1 or _is_quantized(model):
            return model
        if isinstance(dtype, torch.dtype):
            for name, parameter in model.named_parameters():
                parameter.data = parameter.data.to(torch.float32 if "lora_" in name else dtype)
        return model.to(device)


def _is_quantized(model: torch.nn.Module) -> bool:
    return bool(getattr(inner_model(model), "is_quantized", False))


def _memory_mapped(stored: StoredModel, offload_folder: Path) -> torch.nn.Module:
    """Load a model on the CPU in its stored dtype, so that its weights are mapped from their files.

    Loading stacks a checkpoint's experts, which would put them all in memory, so they are offloaded to disk.
    """
    model_class = stored.model_class({})[0]
    if not stored.is_adapter and hasattr(model_class, "_from_config"):
        with torch.device("meta"):
            skeleton = model_class._from_config(copy.deepcopy(stored.config))
        device_map = _experts_on_disk(skeleton, "")
        if "disk" in device_map.values():
            return stored.load("auto", device_map, merge=False, offload_folder=str(offload_folder))
    return stored.load("auto", "cpu", merge=False)


def _experts_on_disk(module: torch.nn.Module, path: str) -> dict[str, str]:
    """Return a `device_map` for the module at `path`, with stacked experts on disk and the rest on the CPU."""
    if not any(parameter.ndim == 3 for parameter in module.parameters()):
        return {path: "cpu"}
    if [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
        return {path: "disk" if "expert" in path else "cpu"}
    device_map: dict[str, str] = {}
    for name, child in module.named_children():
        device_map |= _experts_on_disk(child, f"{path}.{name}".lstrip("."))
    return device_map


def _check_can_repair(name: str, model: torch.nn.Module) -> None:
    if model_kind(model) == "other":
        raise ValueError(
            f"repair is for models that write text, and {name} is a {type(inner_model(model)).__name__}. Train it "
            "further with ReplayTrainer and base_model, or use interpolate."
        )
    if is_sharded(model):
        raise ValueError(f"{name} is sharded already. Save it, or its adapter, and give the folder.")
