"""The two sides of a comparison: finding, loading and describing a model and its tokenizer."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import peft
import torch
import transformers
from huggingface_hub import constants
from transformers.models.auto.configuration_auto import AutoConfig
from transformers.models.auto.processing_auto import AutoProcessor
from transformers.models.auto.tokenization_auto import AutoTokenizer
from transformers.utils import cached_file

from replay_trainer.data.formats import Encoder, Processor
from replay_trainer.data.model_kinds import inner_model, model_kind
from replay_trainer.distributed import input_device
from replay_trainer.evaluate.findings import ModelSettings
from replay_trainer.files import digest

# PEFT's tasks that have a head of their own, and how such models' class names end.
HEAD_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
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


@dataclass(frozen=True)
class Location:
    """A folder or Hub id that holds a whole model or an adapter."""

    name: str
    revision: str | None
    trust_remote_code: bool

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def has(self, file: str) -> bool:
        if os.path.isdir(self.name):
            return os.path.isfile(os.path.join(self.name, file))
        try:
            return cached_file(self.name, file, revision=self.revision) is not None
        except OSError:
            return False

    def copy_companions(self, folder: Path) -> None:
        """A processor's files, and a folder's own code, which saving a model and its tokenizer leaves out."""
        for file in filter(self.has, (*_PROCESSOR_FILES, "video_preprocessor_config.json", "chat_template.json")):
            shutil.copyfile(str(cached_file(self.name, file, revision=self.revision)), folder / file)
        for path in Path(self.name).glob("*.py") if self.trust_remote_code else ():
            shutil.copyfile(path, folder / path.name)

    def commit(self, file: str) -> str | None:
        """The Hub's cache keeps each commit's files in a folder of that name."""
        return (
            None
            if os.path.isdir(self.name)
            else Path(str(cached_file(self.name, file, revision=self.revision))).parent.name
        )

    def tokenizer(self, for_media: bool = False) -> Processor | None:
        """None if it has none. AutoTokenizer would make an empty one from the model's config.

        A processor may need further libraries, so it is loaded only `for_media`, or if it alone has the chat template.
        """
        found = None
        if self.name and any(map(self.has, _TOKENIZER_FILES)):
            found = AutoTokenizer.from_pretrained(self.name, **self.options)
        is_wanted = for_media or (found is not None and not found.chat_template and self.has("chat_template.json"))
        if self.name and is_wanted and any(map(self.has, _PROCESSOR_FILES)):
            return AutoProcessor.from_pretrained(self.name, **self.options)
        return found


class StoredModel:
    """A model that has been found, so that a wrong name fails early, but not yet loaded."""

    def __init__(self, argument: str, location: Location, base: "StoredModel | None" = None) -> None:
        self.location = self.weights = location
        self.notice: str | None = None
        self._task = ""
        if os.path.isdir(location.name) and location.revision:
            raise ValueError(f"{argument}: {location.name} is a folder, which has no revisions.")
        if not os.path.isdir(location.name) and (
            os.path.exists(location.name) or location.name.startswith(("/", ".", "~"))
        ):
            raise FileNotFoundError(f"{argument}: there is no folder {location.name}.")
        self.is_adapter = location.has("adapter_config.json")
        if self.is_adapter:
            self._find_adapters_base(base)
        try:
            self.config = AutoConfig.from_pretrained(self.weights.name, **self.weights.options)
        except (OSError, ValueError) as error:
            raise ValueError(f"{argument}: cannot open {self.weights.name} as a model or an adapter. {error}") from None

    def _find_adapters_base(self, base: "StoredModel | None") -> None:
        adapter = peft.PeftConfig.from_pretrained(self.location.name, revision=self.location.revision)
        self._task = adapter.task_type or ""
        self.weights = Location(
            adapter.base_model_name_or_path or "", adapter.revision, self.location.trust_remote_code
        )
        if base is not None and self.weights.name == base.weights.name and adapter.revision is None:
            self.weights = base.weights
        elif base is not None and not (self.weights.name and self.weights.has("config.json")):
            self.notice = "The model that the adapter names was not found, so it was applied to the base model."
            self.weights = base.weights

    def tokenizer(self, for_media: bool = False) -> Processor | None:
        own = self.location.tokenizer(for_media)
        return own if own is not None or not self.is_adapter else self.weights.tokenizer(for_media)

    def with_origin(self, settings: ModelSettings, merge: bool) -> ModelSettings:
        """What `describe` cannot see in the loaded model."""
        commit = self.location.commit("adapter_config.json" if self.is_adapter else "config.json")
        adapter = ("merged" if merge else "not merged") if self.is_adapter else None
        return settings | {"model": public_name(self.location.name), "revision": commit, "adapter": adapter}

    def load(
        self, dtype: torch.dtype | str | None, device: str | dict[str, str] | None, merge: bool, **options: str
    ) -> torch.nn.Module:
        saved = (
            peft.load_peft_weights(self.location.name, "cpu", revision=self.location.revision)
            if self.is_adapter
            else {}
        )
        shapes = {
            name.removeprefix("base_model.model.").replace(".base_layer", ""): v.shape for name, v in saved.items()
        }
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
        if not self.is_adapter:
            return model
        embedding = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
        if (shape := shapes.get(f"{embedding}.weight")) and shape[0] != model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(shape[0], mean_resizing=False)  # The adapter was trained with added tokens.
        model = peft.PeftModel.from_pretrained(model, self.location.name, revision=self.location.revision)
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
    argument: str, model: object, revision: str | None, trust_remote_code: bool, base: object = None
) -> FoundModel:
    """A model in memory as it is, and a name as a `StoredModel`."""
    if isinstance(model, str | os.PathLike):
        location = Location(os.path.expanduser(model), revision, trust_remote_code)
        return StoredModel(argument, location, base if isinstance(base, StoredModel) else None)
    if not isinstance(model, FoundModel):
        raise TypeError(f"{argument} must be a model, a folder or a Hub id, not {type(model).__name__}.")
    if revision is not None:
        raise ValueError(f"{argument}_revision is for a Hub id, but {argument} is a model in memory.")
    return model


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


def public_name(name: str) -> str | None:
    """A folder's path is not for the card."""
    return (Path(name).resolve().name if os.path.isabs(name) or os.path.exists(name) else name) or None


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
    return {
        "model": public_name(getattr(inner, "name_or_path", "")) or type(inner).__name__,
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
