"""The two sides of a comparison: finding, loading and describing a model and its tokenizer."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import torch
import transformers
from huggingface_hub import constants
from transformers.models.auto.configuration_auto import AutoConfig

from replay_trainer.data.model_kinds import inner_model, model_kind
from replay_trainer.data.tokenizing import Encoder, Processor
from replay_trainer.distributed import input_device
from replay_trainer.files import PathLike, digest
from replay_trainer.models import stored_adapters
from replay_trainer.models.checksums import has_active_adapter
from replay_trainer.models.location import ADAPTER_CONFIG, Location
from replay_trainer.models.settings import ModelSettings
from replay_trainer.privacy import public_name

# PEFT's tasks that have a head of their own, and how such models' class names end.
HEAD_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
# The Hub's names for tasks, by a part of the model's class name.
_TASKS = {
    "SequenceClassification": "text-classification",
    "TokenClassification": "token-classification",
    "QuestionAnswering": "question-answering",
    "ImageClassification": "image-classification",
    "AudioClassification": "audio-classification",
    "ForCTC": "automatic-speech-recognition",
    "WhisperForConditionalGeneration": "automatic-speech-recognition",
}


class StoredModel:
    """A model that has been found, so that a wrong name fails early, but not yet loaded.

    An adapter is at `location`, and `weights` is the model beneath it: `adapter_base`, or else the one that it names.
    `base` is the model that it is compared with.
    """

    def __init__(
        self, argument: str, location: Location, base: object = None, adapter_base: PathLike | None = None
    ) -> None:
        self.location = self.weights = location
        self.notice: str | None = None
        self._task = ""
        location.check(argument)
        self.is_adapter = location.has(ADAPTER_CONFIG)
        if self.is_adapter:
            self._find_adapters_model(argument, base, adapter_base)
        try:
            self.config = AutoConfig.from_pretrained(self.weights.name, **self.weights.options)
        except (OSError, ValueError) as error:
            hint = " A model in the GGUF format must be served." * ("gguf" in self.weights.name.lower())
            raise ValueError(
                f"{argument}: cannot open {self.weights.name} as a model or an adapter.{hint} {error}"
            ) from None
        if "group_size" in (getattr(self.config, "quantization", None) or {}):
            raise ValueError(
                f"{argument}: {self.weights.name} is quantized by MLX. Serve it, and give the server's URL."
            )

    def _find_adapters_model(self, argument: str, base: object, adapter_base: PathLike | None) -> None:
        adapter, trusts = self.location, self.location.trust_remote_code
        config = stored_adapters.read_config(argument, adapter)
        self._task = config.task_type or ""
        named = Location(config.base_model_name_or_path or "", config.revision, trusts)
        stored_adapters.check_stands_alone(argument, adapter, named)
        if isinstance(base, StoredModel):
            bases = base.weights
        else:
            bases = Location(getattr(base, "name_or_path", "") or "", None, trusts)
        if adapter_base is not None:
            named = Location(os.path.expanduser(adapter_base), None, trusts)
            named.check("adapter_base")
        elif not named.name and isinstance(base, StoredModel):
            self.notice = "The adapter names no model, so it was applied to the base model."
            named = bases
        is_on_base = bool(bases.name) and named.is_same(bases)
        self.weights = bases if is_on_base and named.revision is None else named
        if adapter_base is None:
            stored_adapters.check_named_model(argument, adapter, self.weights, is_confirmed=is_on_base)
        if bases.name and not is_on_base:
            self.notice = f"The adapter was applied to {public_name(named.name)}, and not to the base model."

    def tokenizer(self, for_media: bool = False) -> Processor | None:
        own = self.location.tokenizer(for_media)
        return own if own is not None or not self.is_adapter else self.weights.tokenizer(for_media)

    def with_origin(self, settings: ModelSettings, merge: bool) -> ModelSettings:
        """What `describe` cannot see in the loaded model."""
        commit = self.location.commit(ADAPTER_CONFIG if self.is_adapter else "config.json")
        adapter = ("merged" if merge else "not merged") if self.is_adapter else None
        return settings | {"model": public_name(self.location.name), "revision": commit, "adapter": adapter}

    def load(
        self,
        dtype: torch.dtype | str | None,
        device: str | dict[str, str] | None,
        merge: bool,
        is_trainable: bool = False,
        **options: Any,
    ) -> torch.nn.Module:
        shapes = stored_adapters.saved_shapes(self.location) if self.is_adapter else {}
        cls, head = self.model_class(shapes)
        load: Callable[..., Any] = cls.from_pretrained  # Its annotation leaves out the loading info.
        model, found = load(
            self.weights.name,
            dtype=dtype,
            device_map=device,
            output_loading_info=True,
            **head,
            **self.weights.options | options,
        )
        if missing := sorted(set(found["missing_keys"]) - shapes.keys()):
            raise ValueError(f"{self.weights.name} lacks weights, which would be random: {missing[:5]}.")
        if unmerged := sorted(name for name in found["unexpected_keys"] if "lora_" in name):
            raise ValueError(
                f"{self.weights.name} holds an adapter's tensors among its weights, such as {unmerged[0]}, and loading "
                "drops them. Merge the adapter with merge_and_unload, and save the model again."
            )
        if not self.is_adapter:
            return model
        model = stored_adapters.with_adapter(model, self.location, is_trainable=is_trainable)
        model.active_peft_config.base_model_name_or_path = self.weights.name  # In case it is saved again.
        return model.merge_and_unload() if merge else model

    def model_class(self, saved: dict[str, torch.Size]) -> tuple[type[transformers.PreTrainedModel], dict[str, int]]:
        """An adapter can bring a head that its model lacks, and then only that head's shape tells its classes."""
        name = (self.config.architectures or [""])[0]
        if (ending := HEAD_CLASSES.get(self._task)) and not name.endswith(ending):
            heads = ("classifier.weight", "classifier.out_proj.weight", "score.weight")
            classes = [saved[head][0] for head in heads if head in saved]
            return getattr(transformers, f"AutoModel{ending}"), {"num_labels": classes[0]} if classes else {}
        fallback = "AutoModelForSeq2SeqLM" if self.config.is_encoder_decoder else "AutoModelForCausalLM"
        return getattr(transformers, name, None) or getattr(transformers, fallback), {}


FoundModel = StoredModel | torch.nn.Module


def find_model(
    argument: str,
    model: object,
    revision: str | None,
    trust_remote_code: bool,
    base: object = None,
    adapter_base: PathLike | None = None,
) -> FoundModel:
    """A model in memory as it is, and a name as a `StoredModel`."""
    if isinstance(model, str | os.PathLike):
        location = Location(os.path.expanduser(model), revision, trust_remote_code)
        return StoredModel(argument, location, base, adapter_base)
    if not isinstance(model, FoundModel):
        raise TypeError(f"{argument} must be a model, a folder or a Hub id, not {type(model).__name__}.")
    if revision is not None:
        raise ValueError(f"{argument}_revision is for a Hub id, but {argument} is a model in memory.")
    return model


def check_adapter_base(adapter_base: PathLike | None, sides: Sequence[object]) -> None:
    if adapter_base is not None and not any(isinstance(side, StoredModel) and side.is_adapter for side in sides):
        raise ValueError("adapter_base needs the folder or Hub id of an adapter, and no model is one. Drop it.")


class Loading(TypedDict):
    dtype: torch.dtype | str | None
    device: str | None
    merge: bool


def loading_options(
    sides: Sequence[FoundModel], dtype: torch.dtype | str | None, device: str | None, merge: bool
) -> Loading:
    in_memory = [side for side in sides if not isinstance(side, StoredModel)]
    if len(in_memory) == len(sides) and (dtype or device):
        raise ValueError("dtype and device are for models that are loaded here. Move or cast those in memory yourself.")
    if merge and not any(isinstance(side, StoredModel) and side.is_adapter for side in sides):
        raise ValueError("merge_adapter needs the folder or Hub id of an adapter, and no model is one.")
    if (
        isinstance(dtype, str)
        and not isinstance(dtype := getattr(torch, dtype, dtype), torch.dtype)
        and dtype != "auto"
    ):
        raise ValueError(f"dtype must be float32, bfloat16, float16 or auto, not {dtype!r}.")
    device = device or (
        str(input_device(in_memory[0])) if in_memory else "cuda" if torch.cuda.is_available() else "cpu"
    )
    try:
        torch.empty(0, device="cpu" if device == "auto" else device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"The device {device!r} cannot be used: {error}") from None
    default = (
        next(in_memory[0].parameters()).dtype if in_memory else torch.float32 if device == "cpu" else torch.bfloat16
    )
    return {"dtype": dtype or default, "device": device, "merge": merge}


def cached_commit(model: torch.nn.Module) -> str | None:
    """A model in memory may not know its commit. The Hub's cache does, if that has only one set of its weights."""
    inner = inner_model(model)
    name = getattr(inner, "name_or_path", "")
    if known := getattr(getattr(inner, "config", None), "_commit_hash", None):
        return known
    if not name or os.path.exists(name):
        return None
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots").glob("*")
    weights = {
        folder: frozenset(path.resolve() for path in folder.iterdir() if path.suffix in (".safetensors", ".bin"))
        for folder in snapshots
    }
    loadable = {folder: own for folder, own in weights.items() if own}
    return max(loadable, key=os.path.getmtime).name if len(set(loadable.values())) == 1 else None


def origins(model: FoundModel) -> list[Location]:
    """The folders or Hub ids that it was loaded from. A name that is neither is left out, so that none is looked up."""
    if isinstance(model, StoredModel):
        return [model.location, model.weights][: 1 + model.is_adapter]
    name = getattr(inner_model(model), "name_or_path", "")
    return [Location(name, None, False)] if os.path.isdir(name) or cached_commit(model) else []


def describe(model: torch.nn.Module, encoder: Encoder, batch_size: int, max_new_tokens: int) -> ModelSettings:
    """What a score depends on, beside the weights and the items."""
    inner = inner_model(model)
    config, parameter, device = getattr(inner, "config", None), next(model.parameters()), input_device(model).type
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), parameter.dtype)
    quantization = getattr(config, "quantization_config", None)
    quantization = quantization.to_dict() if hasattr(quantization, "to_dict") else quantization  # type: ignore[union-attr]
    template = getattr(encoder.processing_class, "chat_template", None)
    merged = any(getattr(module, "merged", False) for module in model.modules())
    task = {"causal": "text-generation", "seq2seq": "text2text-generation"}.get(model_kind(model))
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    name = public_name(getattr(inner, "name_or_path", "")) or type(inner).__name__
    return {
        "model": f"{name} with an adapter" if has_active_adapter(model) else name,
        "revision": None,
        "task": next((name for part, name in _TASKS.items() if part in type(inner).__name__), task or "other"),
        "dtype": (f"{dtype}, autocast to {autocast}" if autocast else str(dtype)).replace("torch.", ""),
        "device": device,
        "quantization": quantization and _quantization(quantization),
        "adapter": ("merged" if merged else "not merged") if getattr(model, "peft_config", None) else None,
        "chat_template": template and f"sha256 {digest(template)[:12]}",
        "generation": task and f"greedy, {max_new_tokens} new tokens unless the slice says otherwise",
        "max_length": encoder.max_length,
        "batch_size": batch_size,
    }


def _quantization(settings: Mapping[str, object]) -> str:
    method = settings.get("quant_method", "unknown")
    bits = settings.get("bits") or (4 if settings.get("load_in_4bit") else 8 if settings.get("load_in_8bit") else None)
    return f"{getattr(method, 'value', method)}{f', {bits} bits' if bits else ''}"
