"""Finding, loading and describing a model and its tokenizer, from a folder, a Hub id or memory."""

import os
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import torch
import transformers
from huggingface_hub import constants
from transformers.models.auto.configuration_auto import AutoConfig
from transformers.utils import is_bitsandbytes_available

from replay_trainer.data.model_kinds import inner_model, model_kind
from replay_trainer.data.tokenizing import Encoder, Processor
from replay_trainer.distributed import input_device
from replay_trainer.files import PathLike, digest
from replay_trainer.models import stored_adapters
from replay_trainer.models.checksums import has_active_adapter
from replay_trainer.models.location import ADAPTER_CONFIG, Location
from replay_trainer.models.settings import WITH_ADAPTER, ModelSettings
from replay_trainer.privacy import public_name

# PEFT's task types that add a head, and the suffix of the matching model classes' names.
HEAD_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
# The Hub's task names, keyed by a substring of the model's class name.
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
    """A saved model or adapter that has been located and validated, so that a wrong name fails early, but not loaded.

    Args:
        argument: The user's name for this model, for error messages.
        location: The folder or Hub id of the model or adapter.
        base: The model that this one is compared with.
        adapter_base: The model to load an adapter on, instead of the one that its config names.

    Attributes:
        weights: Where the full weights are: `location` itself, or an adapter's base model.
        notice: A message for the report, if an adapter names no model or another one than `base`.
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
            self._resolve_adapter_base(argument, base, adapter_base)
        self.config = _read_config(argument, self.weights)
        if "group_size" in (getattr(self.config, "quantization", None) or {}):
            raise ValueError(
                f"{argument}: {self.weights.name} is quantized by MLX. Serve it, and give the server's URL."
            )

    def _resolve_adapter_base(self, argument: str, base: object, adapter_base: PathLike | None) -> None:
        """Set `weights` to the model that the adapter is to be loaded on."""
        adapter = self.location
        trust_remote_code = adapter.trust_remote_code
        config = stored_adapters.read_config(argument, adapter)
        self._task = config.task_type or ""
        named = Location(config.base_model_name_or_path or "", config.revision, trust_remote_code)
        stored_adapters.check_no_full_weights(argument, adapter, named)
        if isinstance(base, StoredModel):
            base_location = base.weights
        else:
            base_location = Location(getattr(base, "name_or_path", "") or "", None, trust_remote_code)
        if adapter_base is not None:
            named = Location(os.path.expanduser(adapter_base), None, trust_remote_code)
            named.check("adapter_base")
        elif not named.name and isinstance(base, StoredModel):
            self.notice = "The adapter names no model, so it was applied to the base model."
            named = base_location
        is_on_base = bool(base_location.name) and named.is_same(base_location)
        self.weights = base_location if is_on_base and named.revision is None else named
        if adapter_base is None:
            stored_adapters.check_named_model(argument, adapter, self.weights, is_confirmed=is_on_base)
        if base_location.name and not is_on_base:
            self.notice = f"The adapter was applied to {public_name(named.name)}, and not to the base model."

    @property
    def is_quantized(self) -> bool:
        return bool(getattr(self.config, "quantization_config", None))

    def tokenizer(self, for_media: bool = False) -> Processor | None:
        """Load the tokenizer or processor. An adapter that has none uses its base model's."""
        tokenizer = self.location.tokenizer(for_media)
        if tokenizer is None and self.is_adapter:
            return self.weights.tokenizer(for_media)
        return tokenizer

    def with_origin(self, settings: ModelSettings, merge: bool) -> ModelSettings:
        """Return `settings` with the name, commit and adapter state, which `describe` cannot see in a loaded model."""
        commit = self.location.commit(ADAPTER_CONFIG if self.is_adapter else "config.json")
        adapter = _merge_state(merge) if self.is_adapter else None
        if self.weights.gguf_file:
            settings = settings | {"quantization": "GGUF"}
        return settings | {"model": public_name(self.location.name), "revision": commit, "adapter": adapter}

    def load(
        self,
        dtype: torch.dtype | str | None,
        device: str | dict[str, str] | None,
        merge: bool,
        bits: int | None = None,
        is_trainable: bool = False,
        **options: Any,
    ) -> torch.nn.Module:
        """Load the model and any adapter, which is merged if `merge` is set. `options` go to `from_pretrained`.

        With `bits`, bitsandbytes quantizes a model that is not quantized yet.
        """
        if bits and not (self.is_quantized or self.weights.gguf_file):
            options["quantization_config"] = _bitsandbytes_config(bits, dtype)
        if self.weights.gguf_file and hasattr(transformers, "GgufConfig"):  # It would fetch kernels from the Hub.
            options["quantization_config"] = transformers.GgufConfig(dequantize=True)
        shapes = stored_adapters.saved_shapes(self.location) if self.is_adapter else {}
        cls, head = self.model_class(shapes)
        load: Callable[..., Any] = cls.from_pretrained  # Its annotation leaves out the loading info.
        model, loading_info = load(
            self.weights.folder,
            dtype=dtype,
            device_map=device,
            output_loading_info=True,
            **head,
            **self.weights.options | options,
        )
        if missing := sorted(set(loading_info["missing_keys"]) - shapes.keys()):
            raise ValueError(f"{self.weights.name} lacks weights, which would be random: {missing[:5]}.")
        if unmerged := sorted(name for name in loading_info["unexpected_keys"] if "lora_" in name):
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
        """Return the class to load, and extra arguments for its `from_pretrained`.

        An adapter may add a head that its base model lacks. Only the shape of that head in `saved`, the adapter's
        tensor shapes, then gives the number of labels.
        """
        name = (self.config.architectures or [""])[0]
        suffix = HEAD_CLASSES.get(self._task)
        if suffix and not name.endswith(suffix):
            heads = ("classifier.weight", "classifier.out_proj.weight", "score.weight")
            label_counts = [saved[head][0] for head in heads if head in saved]
            head_options = {"num_labels": label_counts[0]} if label_counts else {}
            return getattr(transformers, f"AutoModel{suffix}"), head_options
        fallback = "AutoModelForSeq2SeqLM" if self.config.is_encoder_decoder else "AutoModelForCausalLM"
        return getattr(transformers, name, None) or getattr(transformers, fallback), {}


def _read_config(argument: str, location: Location) -> transformers.PreTrainedConfig:
    try:
        return AutoConfig.from_pretrained(location.folder, **location.options)
    except (OSError, ValueError, KeyError, IndexError, struct.error) as error:
        if location.gguf_file:
            raise ValueError(
                f"{argument}: transformers cannot read the GGUF file {location.gguf_file}: {error!r}. Serve it, "
                "as with llama.cpp's llama-server, and give the server's URL."
            ) from None
        hint = " To use a GGUF file, download it and give its path." if "gguf" in location.name.lower() else ""
        raise ValueError(f"{argument}: cannot open {location.name} as a model or an adapter.{hint} {error}") from None


def _bitsandbytes_config(bits: int, dtype: torch.dtype | str | None) -> transformers.BitsAndBytesConfig:
    """Return the config for 8 bits, or for 4 as QLoRA has it."""
    if bits == 8:
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    compute_dtype = dtype if isinstance(dtype, torch.dtype) else torch.bfloat16
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute_dtype
    )


def bits_to_load(load_in_4bit: bool, load_in_8bit: bool) -> int | None:
    if load_in_4bit and load_in_8bit:
        raise ValueError("load_in_4bit and load_in_8bit rule each other out. Give one of them.")
    return 4 if load_in_4bit else 8 if load_in_8bit else None


FoundModel = StoredModel | torch.nn.Module


def find_model(
    argument: str,
    model: object,
    revision: str | None,
    trust_remote_code: bool,
    base: object = None,
    adapter_base: PathLike | None = None,
) -> FoundModel:
    """Return a `StoredModel` for a folder or Hub id. A model in memory is returned unchanged."""
    if isinstance(model, str | os.PathLike):
        location = Location(os.path.expanduser(model), revision, trust_remote_code)
        return StoredModel(argument, location, base, adapter_base)
    if not isinstance(model, FoundModel):
        raise TypeError(f"{argument} must be a model, a folder or a Hub id, not {type(model).__name__}.")
    if revision is not None:
        raise ValueError(f"{argument}_revision is for a Hub id, but {argument} is a model in memory.")
    return model


def _has_stored_adapter(models: Sequence[object]) -> bool:
    return any(isinstance(model, StoredModel) and model.is_adapter for model in models)


def check_adapter_base(adapter_base: PathLike | None, sides: Sequence[object]) -> None:
    """Raise if `adapter_base` is given, but none of the models in `sides` is a saved adapter."""
    if adapter_base is not None and not _has_stored_adapter(sides):
        raise ValueError("adapter_base needs the folder or Hub id of an adapter, and no model is one. Drop it.")


class Loading(TypedDict):
    """Keyword arguments for `StoredModel.load`."""

    dtype: torch.dtype | str | None
    device: str | None
    merge: bool
    bits: int | None


def loading_options(
    sides: Sequence[FoundModel],
    dtype: torch.dtype | str | None,
    device: str | None,
    merge: bool,
    bits: int | None = None,
) -> Loading:
    """Validate the user's loading options for the models in `sides`, and fill in the defaults.

    The device and dtype default to those of a model in memory, or else to bfloat16 on a GPU and float32 on the CPU.
    """
    in_memory = [side for side in sides if not isinstance(side, StoredModel)]
    if len(in_memory) == len(sides) and (dtype or device):
        raise ValueError("dtype and device are for models that are loaded here. Move or cast those in memory yourself.")
    if bits and len(in_memory) == len(sides):
        raise ValueError(
            f"load_in_{bits}bit is for models that are loaded here. Give a folder or a Hub id, or drop it."
        )
    if bits and not is_bitsandbytes_available():
        raise ImportError(f"load_in_{bits}bit needs bitsandbytes. Run `pip install bitsandbytes`.")
    if merge and not _has_stored_adapter(sides):
        raise ValueError("merge_adapter needs the folder or Hub id of an adapter, and no model is one.")
    if isinstance(dtype, str):
        dtype = getattr(torch, dtype, dtype)
        if not isinstance(dtype, torch.dtype) and dtype != "auto":
            raise ValueError(f"dtype must be float32, bfloat16, float16 or auto, not {dtype!r}.")

    if not device and in_memory:
        device = str(input_device(in_memory[0]))
    elif not device:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(0, device="cpu" if device == "auto" else device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"The device {device!r} cannot be used: {error}") from None

    if in_memory:
        default_dtype = next(in_memory[0].parameters()).dtype
    else:
        default_dtype = torch.float32 if device == "cpu" else torch.bfloat16
    return {"dtype": dtype or default_dtype, "device": device, "merge": merge, "bits": bits}


def cached_commit(model: torch.nn.Module) -> str | None:
    """Return the Hub commit that a model in memory was loaded from, or None if it is unknown.

    If the config does not record the commit, it is taken from the Hub's cache, provided that the cache holds only one
    version of the weights.
    """
    inner = inner_model(model)
    name = getattr(inner, "name_or_path", "")
    if known := getattr(getattr(inner, "config", None), "_commit_hash", None):
        return known
    if not name or os.path.exists(name):
        return None
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots").glob("*")
    weight_files = {}
    for folder in snapshots:
        files = frozenset(path.resolve() for path in folder.iterdir() if path.suffix in (".safetensors", ".bin"))
        if files:
            weight_files[folder] = files
    if len(set(weight_files.values())) != 1:
        return None
    return max(weight_files, key=os.path.getmtime).name


def origins(model: FoundModel) -> list[Location]:
    """Return the folders or Hub ids that a model was loaded from.

    A name that is neither a folder nor in the Hub's cache is left out, so that it is never looked up online.
    """
    if isinstance(model, StoredModel):
        return [model.location, model.weights] if model.is_adapter else [model.location]
    name = getattr(inner_model(model), "name_or_path", "")
    return [Location(name, None, False)] if os.path.isdir(name) or cached_commit(model) else []


def describe(model: torch.nn.Module, encoder: Encoder, batch_size: int, max_new_tokens: int) -> ModelSettings:
    """Return the settings that affect the model's scores, apart from its weights and the items."""
    inner = inner_model(model)
    device = input_device(model).type
    first_parameter = next(model.parameters())
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), first_parameter.dtype)
    quantization: Any = getattr(getattr(inner, "config", None), "quantization_config", None)
    if hasattr(quantization, "to_dict"):
        quantization = quantization.to_dict()
    template = getattr(encoder.processing_class, "chat_template", None)
    merged = any(getattr(module, "merged", False) for module in model.modules())
    task = {"causal": "text-generation", "seq2seq": "text2text-generation"}.get(model_kind(model))
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    name = public_name(getattr(inner, "name_or_path", "")) or type(inner).__name__
    return {
        "model": name + WITH_ADAPTER if has_active_adapter(model) else name,
        "revision": None,
        "task": next((name for part, name in _TASKS.items() if part in type(inner).__name__), task or "other"),
        "dtype": (f"{dtype}, autocast to {autocast}" if autocast else str(dtype)).replace("torch.", ""),
        "device": device,
        "quantization": quantization and _quantization(quantization),
        "adapter": _merge_state(merged) if getattr(model, "peft_config", None) else None,
        "chat_template": template and f"sha256 {digest(template)[:12]}",
        "generation": task and f"greedy, {max_new_tokens} new tokens unless the slice says otherwise",
        "max_length": encoder.max_length,
        "batch_size": batch_size,
    }


def _merge_state(is_merged: bool) -> str:
    return "merged" if is_merged else "not merged"


def _quantization(settings: Mapping[str, object]) -> str:
    """Return a description of a quantization config, such as "bitsandbytes, 4 bits"."""
    method = settings.get("quant_method", "unknown")
    name = getattr(method, "value", method)
    bits = settings.get("bits")
    if not bits and settings.get("load_in_4bit"):
        bits = 4
    elif not bits and settings.get("load_in_8bit"):
        bits = 8
    return f"{name}, {bits} bits" if bits else f"{name}"
