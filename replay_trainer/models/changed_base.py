"""Keeps a saved adapter's `base_model_name_or_path` correct when its base weights were changed after loading."""

import json
import warnings
from pathlib import Path

import peft
import torch
from safetensors import safe_open
from transformers.utils import cached_file

from replay_trainer.data.model_kinds import inner_model
from replay_trainer.distributed.copies import whole_copy
from replay_trainer.files import PRIVATE_FOLDER, atomic_folder
from replay_trainer.models.checksums import parameters_digest
from replay_trainer.models.lineage import without_adapter
from replay_trainer.models.loading import cached_commit, origins
from replay_trainer.models.location import Location

_COMPARED_ROWS = 4  # A few rows of each matrix are enough, since a merge or a fine-tune changes every row.


def keep_changed_base(model: torch.nn.Module, output_dir: Path) -> str | None:
    """Save an adapter's base model if it differs from the one that the adapter names, as it does after a merge.

    The adapter's config is then pointed at the saved copy. Returns a notice for the report, or None if the base is
    unchanged.
    """
    if not isinstance(model, peft.PeftModel) or not _differs_from_its_files(model):
        return None
    base = without_adapter(whole_copy(model, share_frozen=True))
    name = f"{PRIVATE_FOLDER}/start-{parameters_digest(base)[:8]}"
    if not (output_dir / name).exists():
        with atomic_folder(output_dir / name) as partial:
            inner_model(base).save_pretrained(partial)
    for config in model.peft_config.values():
        config.base_model_name_or_path = str((output_dir / name).resolve())
        config.revision = None
    notice = (
        f"The starting weights were changed after loading, as by a merge, so the adapter is for a copy of them in "
        f"{name}. That copy is never uploaded: to publish the model, merge the adapter into it."
    )
    warnings.warn(notice, stacklevel=2)
    return notice


def _differs_from_its_files(model: peft.PeftModel) -> bool:
    """Return whether the frozen weights differ from the files that they were loaded from.

    Only matrices that are stored under the same name and shape are compared.
    """
    inner = inner_model(model)
    init = getattr(model.active_peft_config, "init_lora_weights", True)
    # Initializations such as PiSSA change the base weights, but PEFT repeats that change when it loads the adapter.
    rewrites_base = isinstance(init, str) and init != "gaussian"
    if rewrites_base or getattr(inner, "is_quantized", False):
        return False
    weights = {name.replace(".base_layer", ""): value for name, value in inner.named_parameters() if not value.is_meta}
    paths = (path for origin in origins(model) for path in _safetensors_files(origin, cached_commit(model)))
    for path in paths:
        with safe_open(path, "pt") as file:
            for name in weights.keys() & set(file.keys()):
                stored = file.get_slice(name)
                loaded = weights[name]
                if loaded.ndim != 2 or list(loaded.shape) != stored.get_shape() or loaded.requires_grad:
                    continue
                if not _equal_up_to_dtype(stored[:_COMPARED_ROWS], loaded[:_COMPARED_ROWS].cpu()):
                    return True
    return False


def _safetensors_files(origin: Location, commit: str | None) -> list[str]:
    """Return the paths of a model's safetensors files that are on disk. Nothing is downloaded."""

    def local_path(file: str) -> str | None:
        options = {"local_files_only": True, "_raise_exceptions_for_connection_errors": False}
        return cached_file(origin.name, file, revision=commit, _raise_exceptions_for_missing_entries=False, **options)

    if single_file := local_path("model.safetensors"):
        return [single_file]
    index = local_path("model.safetensors.index.json")
    shards = set(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else set()
    return [path for shard in sorted(shards) if (path := local_path(shard))]


def _equal_up_to_dtype(stored: torch.Tensor, loaded: torch.Tensor) -> bool:
    dtypes = (loaded.dtype, torch.bfloat16, torch.float16)
    return any(stored.to(dtype).to(loaded.dtype).equal(loaded) for dtype in dtypes)
