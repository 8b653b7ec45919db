"""Saves and loads a sequence's models. Each task loads its model from disk, so that resuming changes nothing."""

import os
import shutil
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from transformers.utils import cached_file

from replay_trainer.data.model_kinds import inner_model
from replay_trainer.data.tokenizing import Processor
from replay_trainer.distributed import Ranks, is_sharded
from replay_trainer.distributed.copies import whole_copy
from replay_trainer.files import PRIVATE_FOLDER, PathLike, atomic_folder, digest, remove_folder
from replay_trainer.models import stored_adapters
from replay_trainer.models.checksums import parameters_digest
from replay_trainer.models.lineage import without_adapter
from replay_trainer.models.loading import StoredModel
from replay_trainer.models.location import ADAPTER_CONFIG, Location
from replay_trainer.sequence.labels import grow, name_labels
from replay_trainer.sequence.record import Record, Start, TrainedTask

START_FOLDER, START_ADAPTER = f"{PRIVATE_FOLDER}/start", f"{PRIVATE_FOLDER}/start_adapter"
_ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin", "generation_config.json")


def describe_start(model: object, loading: dict[str, Any]) -> Start:
    """Return what identifies the starting model and how to load it. `loading` is for `from_pretrained`."""
    if isinstance(model, str | os.PathLike):
        return _describe_stored(_location(model, loading))
    if not isinstance(model, transformers.PreTrainedModel | peft.PeftModel):
        raise TypeError(f"model must be a Hub id, a folder or a PreTrainedModel, not {type(model).__name__}.")
    if getattr(model, "peft_config", None) and not isinstance(model, peft.PeftModel):
        raise ValueError("The model has an adapter, but is no PeftModel. Pass that, or the adapter's folder.")
    plain = _base_model(model)
    if not hasattr(transformers, type(plain).__name__) and "model_class" not in loading:
        raise ValueError(
            f"Each task reloads the model, and transformers has no {type(plain).__name__}. Name it: "
            "model_init_kwargs={'model_class': ...}."
        )
    start: Start = {
        "name": plain.name_or_path or "",
        "weights": parameters_digest(plain),
        "class": type(plain).__name__,
        "dtype": str(plain.dtype).removeprefix("torch."),
    }
    if isinstance(model, peft.PeftModel):
        tensors = peft.get_peft_model_state_dict(model, adapter_name=str(model.active_adapter))
        start["adapter"] = {"name": "", "weights": digest(tensors), "head": {}}
    return start


def _location(model: PathLike, loading: dict[str, Any]) -> Location:
    return Location(_absolute(model), loading.get("revision"), loading.get("trust_remote_code", False))


def _absolute(name: PathLike) -> str:
    folder = os.path.expanduser(name)
    return os.path.abspath(folder) if os.path.isdir(folder) else str(name)


def _describe_stored(location: Location) -> Start:
    stored = StoredModel("model", location)
    if stored.is_adapter and location.revision:
        raise ValueError("A revision would apply to the adapter and to its model alike. Download the adapter first.")
    cls, head = stored.model_class(stored_adapters.saved_shapes(location) if stored.is_adapter else {})
    start: Start = {"name": _absolute(stored.weights.name), "weights": None, "class": cls.__name__, "dtype": "float32"}
    if stored.is_adapter:
        tensors = peft.load_peft_weights(location.name, "cpu")
        start["adapter"] = {"name": location.name, "weights": digest(tensors), "head": head}
    return start


def _base_model(model: transformers.PreTrainedModel | peft.PeftModel) -> transformers.PreTrainedModel:
    """Return the model without its adapter, and leave the user's model unchanged."""
    if not isinstance(model, peft.PeftModel):
        return model
    return inner_model(without_adapter(whole_copy(model, share_frozen=True)))


def is_same_start(first: Start, second: Start) -> bool:
    """Return whether two starts have the same weights, or else name, and the same adapter."""

    def identity(start: Start) -> tuple[str, str | None]:
        return start["weights"] or start["name"], start["adapter"]["weights"] if "adapter" in start else None

    return identity(first) == identity(second)


def save_start(model: object, start: Start, folder: Path, ranks: Ranks) -> None:
    """Copy into `folder` what a later call might not find: a model that was given in memory, and any adapter."""
    in_memory = isinstance(model, transformers.PreTrainedModel | peft.PeftModel)
    whole: Any = whole_copy(model) if in_memory and is_sharded(model) else model  # type: ignore[arg-type, type-var]
    with ranks.together():
        if ranks.index > 0:
            return
        if in_memory:
            remove_folder(folder / START_FOLDER)
            with atomic_folder(folder / START_FOLDER) as partial:
                _base_model(whole).save_pretrained(partial)
        if "adapter" in start:
            remove_folder(folder / START_ADAPTER)
            with atomic_folder(folder / START_ADAPTER) as partial:
                _save_adapter(whole if in_memory else Location(start["adapter"]["name"], None, False), partial)


def _save_adapter(adapter: peft.PeftModel | Location, folder: Path) -> None:
    if isinstance(adapter, Location):
        for file in filter(adapter.has, _ADAPTER_FILES):
            shutil.copyfile(str(cached_file(adapter.name, file)), folder / file)
        return
    name = str(adapter.active_adapter)
    adapter.save_pretrained(str(folder), selected_adapters=[name])
    for path in (folder / name).glob("*"):  # PEFT saves any adapter but "default" in a subfolder.
        path.replace(folder / path.name)


class SequenceModels:
    """Loads the starting model, and the model after each task.

    Args:
        root: The sequence's folder.
        start: The starting model's description.
        loading: Arguments for `from_pretrained`.
    """

    def __init__(self, root: Path, start: Start, loading: dict[str, Any]) -> None:
        self.root = root
        self.start = start
        self.loading = {"dtype": start["dtype"], **loading}
        self.origin = str(root / START_FOLDER) if start["weights"] else start["name"]
        self.adapter = start.get("adapter")
        if self.adapter:
            self.loading |= self.adapter["head"]
        self._class = self.loading.pop("model_class", None) or getattr(transformers, start["class"])

    def _load(self, origin: str) -> transformers.PreTrainedModel:
        loading = {key: value for key, value in self.loading.items() if key != "revision" or origin == self.origin}
        model = self._class.from_pretrained(origin, **loading)
        model.name_or_path = model.config.name_or_path = self.start["name"]
        return model

    def first(self, training_args: transformers.TrainingArguments | None = None) -> torch.nn.Module:
        """Load the starting model. With `training_args`, an adapter is trainable."""
        model = self.without_adapter()
        return _with_adapter(model, self.root / START_ADAPTER, training_args) if self.adapter else model

    def without_adapter(self) -> transformers.PreTrainedModel:
        return self._load(self.origin)

    @property
    def adapter_origins(self) -> list[Location]:
        """Where the starting adapter came from, if it was given by name."""
        name = self.adapter["name"] if self.adapter else ""
        return [Location(name, None, self.loading.get("trust_remote_code", False))] if name else []

    def after(
        self, task: TrainedTask, folder: Path, training_args: transformers.TrainingArguments | None = None
    ) -> torch.nn.Module:
        """Load the model that a task saved in `folder`. With `training_args`, an adapter is trainable."""
        if not folder.is_dir():
            raise FileNotFoundError(f"The model after the task {task.name!r} is missing from {folder}. Restore it.")
        if not (folder / "adapter_config.json").exists():
            return self._load(str(folder))
        model = self.without_adapter()
        if task.labels:
            grow(model, task.labels)
        return _with_adapter(model, folder, training_args)

    def tokenizer(self, folders: list[Path]) -> Processor | None:
        """Load the tokenizer from the last of the trained tasks' `folders`, or else the starting model's."""
        trust_remote_code = self.loading.get("trust_remote_code", False)
        if folders:
            return Location(str(folders[-1]), None, trust_remote_code).tokenizer()
        for location in [
            *self.adapter_origins,
            Location(self.start["name"], self.loading.get("revision"), trust_remote_code),
        ]:
            tokenizer = location.tokenizer()
            if tokenizer is not None:
                return tokenizer
        return None


def _with_adapter(
    model: transformers.PreTrainedModel, folder: Path, training_args: transformers.TrainingArguments | None
) -> peft.PeftModel:
    options = {"is_trainable": training_args is not None, "autocast_adapter_dtype": not is_sharded(model)}
    return stored_adapters.with_adapter(model, Location(str(folder), None, False), **options)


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
        models = SequenceModels(root, record.start, model_init_kwargs)
        self._tasks = record.tasks
        base = models.without_adapter()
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
        """Switch the shared model to a task's column, and return it."""
        if name not in self.names:
            raise ValueError(f"There is no column {name!r}. Choose from {self.names}.")
        index = self.names.index(name)
        self._model.set_adapter(f"column{index}", inference_mode=True)
        if labels := self._tasks[index].labels:
            name_labels(self._model, labels)
        return self._model
