"""Writes a repair's candidates in the tuned model's own layout and dtypes, and delivers one to the output folder."""

import copy
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save_file
from transformers import core_model_loading

from replay_trainer.data.model_kinds import inner_model
from replay_trainer.distributed import named_weights
from replay_trainer.files import PRIVATE_FOLDER, PathLike, atomic_folder, digest, remove_folder
from replay_trainer.methods.filtering import Weights
from replay_trainer.models.loading import FoundModel, StoredModel, origins
from replay_trainer.repairing.models import RepairModels
from replay_trainer.report.card import write_model_card
from replay_trainer.report.licence import Licence
from replay_trainer.report.report import Report
from replay_trainer.versions import check_has


@contextmanager
def writing(models: RepairModels, folder: Path) -> Iterator["ShardWriter"]:
    """A candidate is whole or not there. It must be given every weight of `models.end`."""
    with atomic_folder(folder) as partial:
        yield (parts := ShardWriter(models, partial))
        parts.finish()


class ShardWriter:
    """A model is written a file to a part, under the names of its own checkpoints. An adapter is small."""

    def __init__(self, models: RepairModels, folder: Path) -> None:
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
            name = model.active_adapter
            model.save_pretrained(folder, selected_adapters=[name], state_dict=model.state_dict() | self._adapter)
            for path in (folder / name).glob("*"):  # Where PEFT puts any but the default one.
                path.replace(folder / path.name)
            remove_folder(folder / name)
            if (home := self._models.home(self._models.given[1])).name and home.has("generation_config.json"):
                model.generation_config.to_json_file(folder / "generation_config.json")
            return
        if (home := self._models.home(self._models.given[1])).name:
            home.copy_companions(folder)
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


_CONFIGS = ("config.json", "adapter_config.json")


class OutputFolder:
    def __init__(self, path: PathLike, inputs: Mapping[str, FoundModel]) -> None:
        self.path = Path(path).expanduser()
        self._origins = origins(inputs["tuned"]) + origins(inputs["base"])
        self.work = self.path / PRIVATE_FOLDER / "repair"
        for name, model in inputs.items():
            names = [model.location.name, model.weights.name] if isinstance(model, StoredModel) else []
            if self.path.resolve() in (Path(found).resolve() for found in names):
                raise ValueError(f"output_dir is {path}, which is the {name} model's folder. Name a new one.")
        is_unfinished = self.work.is_dir() and not any((self.path / name).exists() for name in _CONFIGS)
        if self.path.exists() and not is_unfinished and (self.path.is_file() or any(self.path.iterdir())):
            raise ValueError(f"output_dir is {path}, which is not empty. Name a new folder, so that nothing is lost.")

    def work_for(self, key: object) -> Path:
        """Candidates that other models, rows or settings left there are deleted, and so are half-written ones."""
        own = self.work / "candidates" / digest(key)
        own.mkdir(parents=True, exist_ok=True)
        for folder in [*(found for found in own.parent.iterdir() if found != own), *own.glob("_*/")]:
            remove_folder(folder)
        return own

    def deliver(self, candidate: Path, report: Report) -> None:
        """The config goes last, so that nothing loads the model before it is whole."""
        moving = candidate.replace(candidate.with_name("_moving"))
        if (moving / "README.md").exists() and not (self.path / "README.md").exists():
            (moving / "README.md").replace(self.path / "README.md")
        write_model_card(report, self.path)
        Licence.of(self._origins).add_to(self.path)
        for file in sorted(moving.iterdir(), key=lambda file: file.name in _CONFIGS):
            if file.name != "README.md":
                os.replace(file, self.path / file.name)
        remove_folder(self.work)

    def tidy(self) -> None:
        """Leave no empty folder, which after bad input could be taken for a model's."""
        remove_folder(self.work / "offloaded")
        for folder in (self.work, self.work.parent, self.path):
            with suppress(OSError):
                folder.rmdir()
