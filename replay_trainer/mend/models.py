"""The two models of a repair, and the candidates between them, which are kept as folders."""

import copy
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any, cast

import peft
import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel, core_model_loading

from replay_trainer.data.formats import Processor
from replay_trainer.data.model_kinds import inner_model, model_kind
from replay_trainer.distributed import is_sharded, named_weights, uncompiled
from replay_trainer.distributed.copies import copy_with, readers
from replay_trainer.evaluate import sides
from replay_trainer.evaluate.models import FoundModel, Loading, Location, StoredModel
from replay_trainer.evaluate.relatives import base_weights, check_same_vocabulary, plain_base, vocabulary_of
from replay_trainer.files import PathLike, whole_folder
from replay_trainer.methods.filtering import Weights
from replay_trainer.scoring.weights import is_random_factor, is_zero_factor
from replay_trainer.versions import check_has

# These begin by rewriting the model beneath the adapter, so a smaller product is no nearer to the base.
_REWRITING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga")
_SAMPLED_VALUES = 2**18


class Models:
    """`base` and `tuned` are for reading. Stored ones are mapped from their files, so they take no memory of their own.

    `start` reads the base's weights, and `end` those of the tune that a repair may change, both by the tune's names.
    """

    def __init__(
        self, base: FoundModel, tuned: FoundModel, tokenizer: Processor | PathLike | None, loading: Loading, work: Path
    ) -> None:
        self.given, self.loading, self.notices = (base, tuned), loading, list[str]()
        self._trust = any(isinstance(side, StoredModel) and side.location.trust_remote_code for side in self.given)
        first, second = sides.tokenizers(base, tuned, None, None, self._trust, False)[0]
        check_same_vocabulary(first, second, "base")
        given = tokenizer is not None and sides.tokenizers(base, tuned, tokenizer, None, self._trust, False)[0]
        self.tokenizers = given or [first, second]
        if isinstance(tuned, StoredModel) and isinstance(base, StoredModel) and _is_on_quantized(tuned):
            tuned.weights, tuned.config = base.weights, base.config
            self.notices.append("The adapter names a quantized model, and was repaired and scored on the base instead.")
        self.tuned = _mapped(tuned, work / "tuned") if isinstance(tuned, StoredModel) else uncompiled(tuned)
        plain = _mapped(base, work / "base") if _has_no_adapter(base) else plain_base(base, tuned)
        for name, model in {"base": plain, "tuned": self.tuned}.items():
            _check_kind(name, model)
        self.start = base_weights(plain, self.tuned, "base")
        self.is_resized = vocabulary_of(plain) != vocabulary_of(self.tuned)
        self.base = self._resized(plain)
        self.is_adapter = isinstance(self.tuned, peft.PeftModel)
        self.end = {name: read for name, read in readers(self.tuned).items() if self._is_repairs(name)}
        self.changes = {name: size for name in self.end if (size := self._change(name))}
        if not self.changes:
            raise ValueError("base and tuned have the same weights, so there is nothing to repair. Check both names.")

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

    def _resized(self, base: torch.nn.Module) -> torch.nn.Module:
        """To the tune's vocabulary."""
        if not self.is_resized:
            return base
        resized = _aliased(base)
        cast(PreTrainedModel, resized).resize_token_embeddings(vocabulary_of(self.tuned), mean_resizing=False)
        weights, before = base_weights(base, resized, "base"), dict(named_weights(base))
        for name, parameter in named_weights(resized):
            if parameter.shape != before[name].shape:
                parameter.data = weights[name]()
        return resized

    def ready_base(self) -> torch.nn.Module:
        """To run. The caller's stays where it is."""
        if isinstance(self.given[0], StoredModel):
            return self._resized(self.given[0].load(**self.loading | {"merge": True}))
        return self._placed(_aliased(self.base), self.loading["dtype"])

    def ready(self, folder: Path | None, to_train: bool = False) -> torch.nn.Module:
        """The candidate in that folder, or the tuned model. What trains is in float32, and is a copy."""
        tuned = self.given[1]
        dtype = torch.float32 if to_train and not self.is_adapter else self.loading["dtype"]
        if isinstance(tuned, StoredModel) or (folder and not self.is_adapter):
            model = self.stored(folder).load(dtype, self.loading["device"], merge=False)
        else:
            model = self._placed(_aliased(self.tuned), dtype)
            for name, parameter in named_weights(model):
                if name in self.end and (to_train or self.is_adapter):
                    parameter.data = self.end[name]().to(parameter.device, torch.float32, copy=True)
            if folder:
                peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(folder), "cpu"), _active(model))
        for name, parameter in named_weights(model):
            trains = to_train and (name in self.changes or (self.is_adapter and name in self.end))
            if trains and parameter.is_meta:
                raise ValueError("The model is offloaded, so it cannot train. Set distill_steps=0 to only filter it.")
            if trains:
                parameter.data = parameter.data.float()
            parameter.requires_grad_(trains)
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
        for parameter in () if is_spread or not isinstance(dtype, torch.dtype) else model.parameters():
            parameter.data = parameter.data.to(cast(torch.dtype, dtype))
        return model if is_spread else model.to(self.loading["device"])

    @contextmanager
    def writing(self, folder: Path) -> Iterator["Parts"]:
        """A candidate, which is whole or not there. It must be given every weight of `end`."""
        with whole_folder(folder) as partial:
            yield (parts := Parts(self, partial))
            parts.finish()


class Parts:
    """A model is written a file to a part, under the names of its own checkpoints. An adapter is small."""

    def __init__(self, models: Models, folder: Path) -> None:
        self._models, self._model, self._folder = models, models.tuned, folder
        self._adapter: Weights = {}
        self._files: list[list[str]] = []
        self._size = 0

    def add(self, weights: Weights) -> None:
        dtypes = {name: parameter.dtype for name, parameter in named_weights(self._model)}
        weights = {name: value.detach().to("cpu", dtypes.get(name)) for name, value in weights.items()}
        if self._models.is_adapter:
            self._adapter |= weights
        elif weights:
            check_has(core_model_loading, "revert_weight_conversion")
            weights = core_model_loading.revert_weight_conversion(inner_model(self._model), weights)
            own = {name: value.contiguous() if value._base is None else _own(value) for name, value in weights.items()}
            save_file(own, self._folder / f"{len(self._files)}.safetensors", {"format": "pt"})
            self._files.append(list(own))
            self._size += sum(value.nbytes for value in own.values())

    def finish(self) -> None:
        model, folder = cast(Any, self._model), self._folder
        if self._models.is_adapter:
            model.save_pretrained(folder, state_dict=model.state_dict() | self._adapter)
            return
        stored = model.state_dict().keys()
        self.add({name: value for name, value in model.named_buffers() if name in stored})
        places: dict[str, str] = {}
        for index, names in enumerate(self._files):
            file = f"model-{index + 1:05}-of-{len(self._files):05}.safetensors"
            os.replace(folder / f"{index}.safetensors", folder / file)
            places |= dict.fromkeys(names, file)
        listing = {"metadata": {"total_size": self._size}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2))
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], model.dtype
        config.save_pretrained(folder)
        model.generation_config.to_json_file(folder / "generation_config.json")


def _own(view: torch.Tensor) -> torch.Tensor:
    return view.clone(memory_format=torch.contiguous_format)


def _active(model: torch.nn.Module) -> str:
    return str(cast(peft.PeftModel, model).active_adapter)


def _aliased(model: torch.nn.Module) -> torch.nn.Module:
    """Other modules and parameters, in the same memory."""
    return copy_with(model, {id(one): torch.nn.Parameter(one.detach(), False) for one in model.parameters()})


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
