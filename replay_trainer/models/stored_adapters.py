"""Validating a saved PEFT adapter and its base model, and loading it with a check that every tensor was used."""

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
_BASE_MODEL_ADVICE = (
    f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to the model that it was trained on, or give that model as "
    "adapter_base (--adapter-base)."
)


def read_config(argument: str, adapter: Location) -> peft.PeftConfig:
    """Return the adapter's PEFT config. Raise, naming `argument`, if it is unreadable or in another tool's format."""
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


def check_no_full_weights(argument: str, adapter: Location, model: Location) -> None:
    """Raise if the adapter's folder also holds full weights, unless they are its base `model`.

    Tools differ on which of the two they load from such a folder.
    """
    if (whole := adapter.weight_files()) and not model.is_same(adapter):
        raise ValueError(
            f"{argument}: {adapter.name} holds both whole weights ({whole[0]}) and an adapter ({ADAPTER_CONFIG}), so "
            "it is not clear which is the model. Move the files that you will not ship to another folder."
        )


def check_named_model(argument: str, adapter: Location, model: Location, is_confirmed: bool) -> None:
    """Raise if `model`, which the adapter's config names, is missing or was saved after the adapter.

    The second check is skipped if `is_confirmed`, which means that the user named the same model.
    """
    if not (model.name and model.has("config.json")):
        raise ValueError(
            f"{argument}: the adapter {adapter.name} was trained on {model.name or 'a model that it does not name'}, "
            f"which cannot be found. {_BASE_MODEL_ADVICE}"
        )
    # An adapter stores no hash of its base model, so only modification times can show that the base was replaced.
    saved = [path.stat().st_mtime for path in Path(adapter.name).glob("adapter_*")]
    weights = [Path(model.name, file) for file in model.weight_files()] if os.path.isdir(model.name) else []
    if saved and not is_confirmed and any(path.stat().st_mtime > max(saved) for path in weights):
        raise ValueError(
            f"{argument}: the weights in {model.name} were written after the adapter {adapter.name} that names them, "
            f"so they may be another model's. {_BASE_MODEL_ADVICE}"
        )


def saved_shapes(adapter: Location) -> Shapes:
    """Return the shape of each of the adapter's saved tensors, by its name in the base model."""
    saved = peft.load_peft_weights(adapter.name, "cpu", revision=adapter.revision)
    return {
        name.removeprefix("base_model.model.").replace(".base_layer", ""): tensor.shape
        for name, tensor in saved.items()
    }


def with_adapter(model: PreTrainedModel, adapter: Location, **options: Any) -> peft.PeftModel:
    """Load the adapter onto the model, and raise if any tensor is missing or unused.

    `options` go to `PeftModel.from_pretrained`, which on its own would leave a missing tensor at its initial value.
    """
    _add_tokens(model, adapter)
    if adapter.has("generation_config.json"):
        model.generation_config = GenerationConfig.from_pretrained(adapter.name, revision=adapter.revision or "main")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*adapter keys")
            wrapped = peft.PeftModel.from_pretrained(model, adapter.name, revision=adapter.revision, **options)
            # Load it again, since only `load_adapter` reports missing and unexpected keys.
            loaded = wrapped.load_adapter(adapter.name, "default", revision=adapter.revision, **options)
    except torch.OutOfMemoryError:
        raise
    except (KeyError, RuntimeError) as error:
        raise _load_error(adapter, str(error)[:300]) from None
    if loaded.missing_keys:
        raise _load_error(adapter, f"it lacks {len(loaded.missing_keys)} tensors, such as {loaded.missing_keys[0]}")
    if unused := [name for name in loaded.unexpected_keys if "." in name]:  # A soft prompt is loaded in another way.
        raise _load_error(adapter, f"{len(unused)} of its tensors match no layer, such as {unused[0]}")
    return wrapped


def _load_error(adapter: Location, cause: str) -> ValueError:
    return ValueError(
        f"The adapter {adapter.name} does not load on its model: {cause}. Check that it names the right model, and "
        "save it again from the model itself, outside any torch.compile or distributed wrapper."
    )


def _add_tokens(model: PreTrainedModel, adapter: Location) -> None:
    """Resize the embeddings for an adapter that was trained with added tokens.

    Such an adapter holds either the whole embedding matrix, or only the rows in `trainable_token_indices`.
    """
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    names = {module: name for name, module in model.named_modules()}
    base_size = getattr(embedding, "num_embeddings", None)
    if base_size is None:
        return
    if shape := saved_shapes(adapter).get(f"{names[embedding]}.weight"):
        if shape[0] != base_size:
            model.resize_token_embeddings(shape[0], mean_resizing=False)
        return
    config = peft.PeftConfig.from_pretrained(adapter.name, revision=adapter.revision)
    indices = getattr(config, "trainable_token_indices", None) or []
    by_layer = indices if isinstance(indices, dict) else {names[embedding]: indices}
    size = 1 + max((token for tokens in by_layer.values() for token in tokens), default=0)
    if size <= base_size:
        return
    is_tied = head is None or cast(torch.nn.Linear, head).weight is embedding.weight
    for layer in [embedding] if is_tied else [embedding, head]:
        trained = {token for key, tokens in by_layer.items() if names[layer].endswith(key) for token in tokens}
        if not trained.issuperset(range(base_size, size)):
            raise ValueError(
                f"The adapter {adapter.name} has added tokens, but its trainable_token_indices do not cover their rows "
                f"in {names[layer]}, which would be random. Save it with save_embedding_layers=True."
            )
    model.resize_token_embeddings(size, mean_resizing=False)
