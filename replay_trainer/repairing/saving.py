"""Writes repaired weights in the tuned model's layout and dtypes, and moves them to the output folder."""

import copy
import json
import os
import re
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save_file
from transformers import core_model_loading

from replay_trainer.data.model_kinds import inner_model
from replay_trainer.distributed import Ranks, named_weights
from replay_trainer.distributed.copies import Readers
from replay_trainer.files import PRIVATE_FOLDER, PathLike, atomic_folder, digest, remove_folder
from replay_trainer.methods.filtering import Weights
from replay_trainer.models.loading import FoundModel, StoredModel, origins
from replay_trainer.models.location import Location
from replay_trainer.repairing.models import RepairModels
from replay_trainer.report.card import write_model_card
from replay_trainer.report.licence import Licence
from replay_trainer.report.report import Report
from replay_trainer.versions import check_has

_CONFIGS = ("config.json", "adapter_config.json")


@contextmanager
def writing(models: RepairModels, folder: Path) -> Iterator["ShardWriter"]:
    """Yield a writer for one candidate, which needs all the `tuned_weights`. The folder appears only when complete."""
    with atomic_folder(folder) as partial:
        writer = ShardWriter(models, partial)
        yield writer
        writer.finish()


def save_weights(models: RepairModels, weights: Readers, folder: Path, ranks: Ranks) -> None:
    """Save the `tuned_weights`, taking those that `weights` has from there. All ranks read, and the first writes."""
    blocks = (
        {name: weights.get(name, models.tuned_weights[name])() for name in names}
        for _, names in groupby(models.tuned_weights, _block_number)  # A file for each block, to limit memory.
    )
    try:
        if ranks.index == 0:
            with writing(models, folder) as writer:
                for block in blocks:
                    writer.add(block)
    finally:
        if ranks.count > 1:  # Reading a sharded weight takes every rank, even if the disk is full.
            deque(blocks, maxlen=0)


def _block_number(weight_name: str) -> str | None:
    match = re.search(r"\d+", weight_name)
    return match[0] if match else None


class ShardWriter:
    """Writes a model as a safetensors file for each `add`. An adapter is small, so it is written at `finish`."""

    def __init__(self, models: RepairModels, folder: Path) -> None:
        self._models = models
        self._model = models.tuned
        self._folder = folder
        self._adapter: Weights = {}
        self._files: list[list[str]] = []
        self._size = 0

    def add(self, weights: Weights) -> None:
        """Add weights, by the tuned model's names. They are stored under the names that its checkpoints use."""
        dtypes = {name: parameter.dtype for name, parameter in named_weights(self._model)}
        weights = {name: value.detach().to("cpu", dtypes.get(name)) for name, value in weights.items()}
        if self._models.is_adapter:
            self._adapter |= weights
        elif weights:
            check_has(core_model_loading, "revert_weight_conversion")
            weights = core_model_loading.revert_weight_conversion(inner_model(self._model), weights)
            tensors = {name: _saveable(value) for name, value in weights.items()}
            save_file(tensors, self._folder / f"{len(self._files)}.safetensors", {"format": "pt"})
            self._files.append(list(tensors))
            self._size += sum(value.nbytes for value in tensors.values())

    def finish(self) -> None:
        """Write the rest of what `from_pretrained` needs."""
        origin = self._models.location_of(self._models.tuned_source)
        if self._models.is_adapter:
            self._finish_adapter(origin)
        else:
            self._finish_model(origin)

    def _finish_adapter(self, origin: Location) -> None:
        model, folder = cast(Any, self._model), self._folder
        name = model.active_adapter
        model.save_pretrained(folder, selected_adapters=[name], state_dict=model.state_dict() | self._adapter)
        for path in (folder / name).glob("*"):  # PEFT puts any adapter but the default one in a subfolder.
            path.replace(folder / path.name)
        remove_folder(folder / name)
        if origin.name and origin.has("generation_config.json"):
            model.generation_config.to_json_file(folder / "generation_config.json")

    def _finish_model(self, origin: Location) -> None:
        model, folder = cast(Any, self._model), self._folder
        if origin.name:
            origin.copy_companions(folder)
        persistent = model.state_dict().keys()
        self.add({name: value for name, value in model.named_buffers() if name in persistent})
        weight_map: dict[str, str] = {}
        for index, names in enumerate(self._files):
            file = f"model-{index + 1:05}-of-{len(self._files):05}.safetensors"
            os.replace(folder / f"{index}.safetensors", folder / file)
            weight_map |= dict.fromkeys(names, file)
        listing = {"metadata": {"total_size": self._size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2))
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        config.dtype = model.dtype
        config.save_pretrained(folder)
        model.generation_config.to_json_file(folder / "generation_config.json")


def _saveable(tensor: torch.Tensor) -> torch.Tensor:
    """Return a contiguous tensor that is not a view, since safetensors refuses tensors that share memory."""
    if tensor._base is None:
        return tensor.contiguous()
    return tensor.clone(memory_format=torch.contiguous_format)


class OutputFolder:
    """A repair's `output_dir`. It must be new, empty or left by an interrupted repair, whose files are in `work`.

    Args:
        inputs: The "base" and the "tuned" model, which must not be overwritten.
    """

    def __init__(self, path: PathLike, inputs: Mapping[str, FoundModel]) -> None:
        self.path = Path(path).expanduser()
        self._origins = origins(inputs["tuned"]) + origins(inputs["base"])
        self.work = self.path / PRIVATE_FOLDER / "repair"
        for name, model in inputs.items():
            names = [model.location.name, model.weights.name] if isinstance(model, StoredModel) else []
            if self.path.resolve() in (Path(folder).resolve() for folder in names):
                raise ValueError(f"output_dir is {path}, which is the {name} model's folder. Name a new one.")
        is_unfinished = self.work.is_dir() and not any((self.path / name).exists() for name in _CONFIGS)
        if self.path.exists() and not is_unfinished and (self.path.is_file() or any(self.path.iterdir())):
            raise ValueError(f"output_dir is {path}, which is not empty. Name a new folder, so that nothing is lost.")

    def candidates_folder(self, key: object, ranks: Ranks) -> Path:
        """Return the folder for the candidates that `key` describes. Delete all others, and half-written ones."""
        current = self.work / "candidates" / ranks.gather(digest(key))[0]
        with ranks.together():
            if ranks.index == 0:
                current.mkdir(parents=True, exist_ok=True)
                outdated = [folder for folder in current.parent.iterdir() if folder != current]
                for folder in outdated + list(current.glob("_*/")):
                    remove_folder(folder)
        if not all(ranks.gather(current.is_dir())):
            raise ValueError(f"output_dir is {self.path}, which not every process can see. Use a shared folder.")
        return current

    def deliver(self, candidate: Path, report: Report) -> None:
        """Move a candidate here and write its card. The config moves last, so that nothing loads half a model."""
        moving = candidate.replace(candidate.with_name("_moving"))
        if (moving / "README.md").exists() and not (self.path / "README.md").exists():
            (moving / "README.md").replace(self.path / "README.md")
        write_model_card(report, self.path)
        Licence.of(self._origins).add_to(self.path)
        for file in sorted(moving.iterdir(), key=lambda file: file.name in _CONFIGS):
            if file.name != "README.md":
                os.replace(file, self.path / file.name)
        remove_folder(self.work)

    def clean_up(self) -> None:
        """Remove offloaded weights and empty folders. An empty `output_dir` could be mistaken for a model's."""
        remove_folder(self.work / "offloaded")
        for folder in (self.work, self.work.parent, self.path):
            with suppress(OSError):
                folder.rmdir()
