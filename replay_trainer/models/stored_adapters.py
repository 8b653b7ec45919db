"""A saved PEFT adapter: which model it belongs on, and loading every one of its tensors there."""

import json
import os
import warnings
from pathlib import Path
from typing import Any, cast

import peft
import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import cached_file

from replay_trainer.models.location import ADAPTER_CONFIG, Location

Shapes = dict[str, torch.Size]
_NAME_THE_MODEL = (
    f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to the model that it was trained on, or give that model as "
    "adapter_base (--adapter-base)."
)


def read_config(argument: str, adapter: Location) -> peft.PeftConfig:
    file = str(cached_file(adapter.name, ADAPTER_CONFIG, revision=adapter.revision))
    try:
        settings = json.loads(Path(file).read_bytes())
        if "peft_type" in settings:
            return peft.PeftConfig.from_pretrained(adapter.name, revision=adapter.revision)
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{argument}: the {ADAPTER_CONFIG} of {adapter.name} cannot be read: {error}") from None
    if settings.keys() & {"lora_parameters", "fine_tune_type", "lora_layers"}:
        raise ValueError(
            f"{argument}: {adapter.name} is an adapter in MLX's format. Merge it with `mlx_lm.fuse --dequantize`, or "
            "serve it and give the server's URL."
        )
    raise ValueError(f"{argument}: {adapter.name} is not a PEFT adapter: its {ADAPTER_CONFIG} has no peft_type.")


def check_stands_alone(argument: str, adapter: Location, model: Location) -> None:
    """Tools differ on what they load from a folder that has whole weights too, unless the adapter is for those."""
    if (whole := adapter.weight_files()) and not model.is_same(adapter):
        raise ValueError(
            f"{argument}: {adapter.name} holds both whole weights ({whole[0]}) and an adapter ({ADAPTER_CONFIG}), so "
            "it is not clear which is the model. Move the files that you will not ship to another folder."
        )


def check_named_model(argument: str, adapter: Location, model: Location, is_confirmed: bool) -> None:
    """`model` is the one that the adapter names. It `is_confirmed` if the user has named it too."""
    if not (model.name and model.has("config.json")):
        raise ValueError(
            f"{argument}: the adapter {adapter.name} was trained on {model.name or 'a model that it does not name'}, "
            f"which cannot be found. {_NAME_THE_MODEL}"
        )
    # An adapter holds no hash of its model, so only the files' times can show that another has taken its place.
    saved = [path.stat().st_mtime for path in Path(adapter.name).glob("adapter_*")]
    weights = [Path(model.name, file) for file in model.weight_files()] if os.path.isdir(model.name) else []
    if saved and not is_confirmed and any(path.stat().st_mtime > max(saved) for path in weights):
        raise ValueError(
            f"{argument}: the weights in {model.name} were written after the adapter {adapter.name} that names them, "
            f"so they may be another model's. {_NAME_THE_MODEL}"
        )


def saved_shapes(adapter: Location) -> Shapes:
    """Of its tensors, by their names in the model beneath it."""
    saved = peft.load_peft_weights(adapter.name, "cpu", revision=adapter.revision)
    return {name.removeprefix("base_model.model.").replace(".base_layer", ""): one.shape for name, one in saved.items()}


def with_adapter(model: PreTrainedModel, adapter: Location, **options: Any) -> peft.PeftModel:
    """`options` go to `PeftModel.from_pretrained`, which would leave a tensor that does not load as it was made."""
    _add_tokens(model, adapter)
    if adapter.has("generation_config.json"):
        model.generation_config = GenerationConfig.from_pretrained(adapter.name, revision=adapter.revision or "main")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*adapter keys")
            wrapped = peft.PeftModel.from_pretrained(model, adapter.name, revision=adapter.revision, **options)
            # Only this call says what it has loaded.
            loaded = wrapped.load_adapter(adapter.name, "default", revision=adapter.revision, **options)
    except torch.OutOfMemoryError:
        raise
    except (KeyError, RuntimeError) as error:
        raise _does_not_load(adapter, str(error)[:300]) from None
    if loaded.missing_keys:
        raise _does_not_load(adapter, f"it lacks {len(loaded.missing_keys)} tensors, such as {loaded.missing_keys[0]}")
    if unused := [name for name in loaded.unexpected_keys if "." in name]:  # A soft prompt is loaded in another way.
        raise _does_not_load(adapter, f"{len(unused)} of its tensors have no place there, such as {unused[0]}")
    return wrapped


def _does_not_load(adapter: Location, cause: str) -> ValueError:
    return ValueError(
        f"The adapter {adapter.name} does not load on its model: {cause}. Check that it names the right model, and "
        "save it again from the model itself, outside any torch.compile or distributed wrapper."
    )


def _add_tokens(model: PreTrainedModel, adapter: Location) -> None:
    """For an adapter that was trained with added tokens. It holds the whole embedding, or just those tokens' rows."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = {module: name for name, module in model.named_modules()}
    known = getattr(embedding, "num_embeddings", None)
    if known is None:
        return
    if shape := saved_shapes(adapter).get(f"{names[embedding]}.weight"):
        if shape[0] != known:
            model.resize_token_embeddings(shape[0], mean_resizing=False)
        return
    config = peft.PeftConfig.from_pretrained(adapter.name, revision=adapter.revision)
    given = getattr(config, "trainable_token_indices", None) or []
    by_layer = given if isinstance(given, dict) else {names[embedding]: given}
    size = 1 + max((token for tokens in by_layer.values() for token in tokens), default=0)
    if size <= known:
        return
    is_tied = head is None or cast(torch.nn.Linear, head).weight is embedding.weight
    for layer in [embedding] if is_tied else [embedding, head]:
        trained = {token for key, tokens in by_layer.items() if names[layer].endswith(key) for token in tokens}
        if not trained.issuperset(range(known, size)):
            raise ValueError(
                f"The adapter {adapter.name} has added tokens, but its trainable_token_indices do not cover their rows "
                f"in {names[layer]}, which would be random. Save it with save_embedding_layers=True."
            )
    model.resize_token_embeddings(size, mean_resizing=False)
