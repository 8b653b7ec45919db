"""The models of a sequence. Each task starts from one that is read from disk, so a resumed run is the same run."""

import os
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from replay_trainer.data.formats import Processor
from replay_trainer.distributed import Ranks, is_sharded
from replay_trainer.distributed.copies import whole_copy
from replay_trainer.evaluate.models import Location, StoredModel
from replay_trainer.files import PRIVATE_FOLDER, PathLike, remove_folder, whole_folder
from replay_trainer.scoring.weights import start_digest
from replay_trainer.sequence.classes import grow, name_labels
from replay_trainer.sequence.record import Record, Start, Trained

START_FOLDER = f"{PRIVATE_FOLDER}/start"


def describe_start(model: object, loading: dict[str, Any]) -> Start:
    if isinstance(model, str | os.PathLike):
        name = os.path.abspath(os.path.expanduser(model)) if os.path.isdir(os.path.expanduser(model)) else str(model)
        stored = StoredModel("model", Location(name, loading.get("revision"), loading.get("trust_remote_code", False)))
        if not stored.is_adapter:
            return {"name": name, "weights": None, "class": stored.model_class({})[0].__name__, "dtype": "float32"}
    elif not isinstance(model, transformers.PreTrainedModel | peft.PeftModel):
        raise TypeError(f"model must be a Hub id, a folder or a PreTrainedModel, not {type(model).__name__}.")
    elif not getattr(model, "peft_config", None):
        if not hasattr(transformers, type(model).__name__) and "model_class" not in loading:
            raise ValueError(
                f"Each task reloads the model, and transformers has no {type(model).__name__}. Name it: "
                "model_init_kwargs={'model_class': ...}."
            )
        dtype = str(model.dtype).removeprefix("torch.")
        return {
            "name": model.name_or_path or "",
            "weights": start_digest(model),
            "class": type(model).__name__,
            "dtype": dtype,
        }
    raise ValueError("The model has an adapter. Merge it, or pass its base model with lora_rank or peft_config.")


def keep_start(model: transformers.PreTrainedModel, folder: Path, ranks: Ranks) -> None:
    whole = whole_copy(model) if is_sharded(model) else model
    with ranks.together():
        if ranks.index == 0:
            remove_folder(folder / START_FOLDER)
            with whole_folder(folder / START_FOLDER) as partial:
                whole.save_pretrained(partial)


class Models:
    """`root` is the sequence's folder, and `loading` is for `from_pretrained`."""

    def __init__(self, root: Path, start: Start, loading: dict[str, Any]) -> None:
        self.root = root
        self.start, self.loading = start, {"dtype": start["dtype"], **loading}
        self.origin = str(root / START_FOLDER) if start["weights"] else start["name"]
        self._class = self.loading.pop("model_class", None) or getattr(transformers, start["class"])

    def _load(self, origin: str) -> transformers.PreTrainedModel:
        loading = {key: value for key, value in self.loading.items() if key != "revision" or origin == self.origin}
        model = self._class.from_pretrained(origin, **loading)
        model.name_or_path = model.config.name_or_path = self.start["name"]
        return model

    def first(self) -> transformers.PreTrainedModel:
        return self._load(self.origin)

    def after(
        self, task: Trained, folder: Path, training_args: transformers.TrainingArguments | None = None
    ) -> torch.nn.Module:
        """What a task left in `folder`. With `training_args`, an adapter is trainable."""
        if not folder.is_dir():
            raise FileNotFoundError(f"The model after the task {task.name!r} is missing from {folder}. Restore it.")
        if not (folder / "adapter_config.json").exists():
            return self._load(str(folder))
        model = self.first()
        if task.labels:
            grow(model, task.labels)
        trains, widens = training_args is not None, not is_sharded(model)
        return peft.PeftModel.from_pretrained(model, str(folder), is_trainable=trains, autocast_adapter_dtype=widens)

    def tokenizer(self, folders: list[Path]) -> Processor | None:
        """The last task's, or else the starting model's."""
        trusts = self.loading.get("trust_remote_code", False)
        if folders:
            return Location(str(folders[-1]), None, trusts).tokenizer()
        return Location(self.start["name"], self.loading.get("revision"), trusts).tokenizer()


class Columns:
    """The progressive columns that `train_sequence` left in a folder, on one copy of the starting model.

    Args:
        folder: The sequence's `output_dir`.
        model_init_kwargs: For `from_pretrained`, such as `dtype` and `device_map`.
    """

    def __init__(self, folder: PathLike, **model_init_kwargs: Any) -> None:
        root = Path(folder).expanduser()
        record = Record.load(root)
        if record is None or not (record.carried.get("columns") and record.tasks):
            raise ValueError(f"{root} holds no columns. Give the output_dir of a sequence that had column_rank.")
        models = Models(root, record.start, model_init_kwargs)
        self._tasks, base = record.tasks, models.first()
        for index, task in enumerate(record.tasks):
            if task.labels:
                grow(base, task.labels)
            if index == 0:
                self._model = peft.PeftModel.from_pretrained(base, str(root / task.name), "column0")
            else:
                self._model.load_adapter(str(root / task.name), f"column{index}")

    @property
    def names(self) -> list[str]:
        """The tasks, in the order of training."""
        return [task.name for task in self._tasks]

    def use(self, name: str) -> torch.nn.Module:
        """Switch the one model to a task's column, and return it."""
        if name not in self.names:
            raise ValueError(f"There is no column {name!r}. Choose from {self.names}.")
        index = self.names.index(name)
        self._model.set_adapter(f"column{index}", inference_mode=True)
        if labels := self._tasks[index].labels:
            name_labels(self._model, labels)
        return self._model
