"""A repair's output folder. It holds only unfinished work until the model and its card are both ready."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from replay_trainer.files import PRIVATE_FOLDER, PathLike, digest, remove_folder
from replay_trainer.models.loading import FoundModel, StoredModel, origins
from replay_trainer.report.card import write_model_card
from replay_trainer.report.licence import Licence
from replay_trainer.report.report import Report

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
