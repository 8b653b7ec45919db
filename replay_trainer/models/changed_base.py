"""An adapter is saved without the model beneath it, which it only names. This keeps that name true."""

import json
import warnings
from pathlib import Path

import peft
import torch
from safetensors import safe_open
from transformers.utils import cached_file

from replay_trainer.data.model_kinds import inner_model
from replay_trainer.distributed.copies import whole_copy
from replay_trainer.files import PRIVATE_FOLDER, whole_folder
from replay_trainer.models.checksums import start_digest
from replay_trainer.models.lineage import without_adapter
from replay_trainer.models.loading import cached_commit, origins
from replay_trainer.models.location import Location

_COMPARED_ROWS = 4  # Of each matrix. A merge or a fine-tune changes them all.


def keep_changed_base(model: torch.nn.Module, output_dir: Path) -> str | None:
    """Save the model beneath an adapter if it is no longer the one that the adapter names, as after a merge.

    The adapter then names the saved copy. Returns a notice for the report, or None if nothing had changed.
    """
    if not isinstance(model, peft.PeftModel) or not _differs_from_its_files(model):
        return None
    base = without_adapter(whole_copy(model, share_frozen=True))
    name = f"{PRIVATE_FOLDER}/start-{start_digest(base)[:8]}"
    if not (output_dir / name).exists():
        with whole_folder(output_dir / name) as partial:
            inner_model(base).save_pretrained(partial)
    for config in model.peft_config.values():
        config.base_model_name_or_path, config.revision = str((output_dir / name).resolve()), None
    notice = (
        f"The starting weights were changed after loading, as by a merge, so the adapter is for a copy of them in "
        f"{name}. That is never uploaded: to publish the model, merge the adapter into it."
    )
    warnings.warn(notice, stacklevel=2)
    return notice


def _differs_from_its_files(model: peft.PeftModel) -> bool:
    """Only weights that are stored under the same name and shape can be compared."""
    inner, config = inner_model(model), model.active_peft_config
    rewrites_base = (
        isinstance(getattr(config, "init_lora_weights", True), str) and config.init_lora_weights != "gaussian"
    )
    if rewrites_base or getattr(inner, "is_quantized", False):  # PEFT repeats PiSSA's change, and the like, on loading.
        return False
    weights = {name.replace(".base_layer", ""): value for name, value in inner.named_parameters() if not value.is_meta}
    for path in (path for origin in origins(model) for path in _safetensors_files(origin, cached_commit(model))):
        with safe_open(path, "pt") as file:
            for name in weights.keys() & set(file.keys()):
                stored, loaded = file.get_slice(name), weights[name]
                is_comparable = (
                    loaded.ndim == 2 and list(loaded.shape) == stored.get_shape() and not loaded.requires_grad
                )
                if is_comparable and not _is_same_but_for_dtype(stored[:_COMPARED_ROWS], loaded[:_COMPARED_ROWS].cpu()):
                    return True
    return False


def _safetensors_files(origin: Location, commit: str | None) -> list[str]:
    def local(file: str) -> str | None:
        options = {"local_files_only": True, "_raise_exceptions_for_connection_errors": False}
        return cached_file(origin.name, file, revision=commit, _raise_exceptions_for_missing_entries=False, **options)

    if whole := local("model.safetensors"):
        return [whole]
    index = local("model.safetensors.index.json")
    shards = set(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else set()
    return [path for shard in sorted(shards) if (path := local(shard))]


def _is_same_but_for_dtype(stored: torch.Tensor, loaded: torch.Tensor) -> bool:
    dtypes = (loaded.dtype, torch.bfloat16, torch.float16)
    return any(stored.to(dtype).to(loaded.dtype).equal(loaded) for dtype in dtypes)
