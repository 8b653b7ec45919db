"""`GatedAdapter` loads the result of a sequence that was trained with HAT."""

from pathlib import Path
from typing import Any

import peft
import torch

from replay_trainer.files import PathLike
from replay_trainer.methods.hat.method import LORA_B, SharedAdapter
from replay_trainer.sequence.labels import grow, name_labels
from replay_trainer.sequence.models import SequenceModels
from replay_trainer.sequence.record import Record


class GatedAdapter:
    """The one adapter that `train_sequence` with `hat=True` left in a folder, on the starting model.

    Args:
        folder: The sequence's `output_dir`.
        model_init_kwargs: For `from_pretrained`, such as `dtype` and `device_map`.
    """

    def __init__(self, folder: PathLike, **model_init_kwargs: Any) -> None:
        root = Path(folder).expanduser()
        record = Record.load(root)
        if record is None or not (record.carried.get("hat_rank") and record.tasks):
            raise ValueError(f"{root} holds no gated adapter. Give the output_dir of a sequence that had hat=True.")
        self._labels = {task.name: task.labels for task in record.tasks}
        self._shared = SharedAdapter([root / name for name in record.names])
        base = SequenceModels(root, record.start, model_init_kwargs).without_adapter()
        if labels := record.tasks[-1].labels:
            grow(base, labels)
        self._model = peft.PeftModel.from_pretrained(base, str(root / record.names[-1]))

    @property
    def names(self) -> list[str]:
        """The tasks, in the order of training."""
        return list(self._labels)

    def use(self, name: str) -> torch.nn.Module:
        """Apply a task's gates to the shared model, and return it. `save_pretrained` then writes a plain adapter."""
        if name not in self._labels:
            raise ValueError(f"The model was not trained on a task {name!r}. Choose from {self.names}.")
        shared = self._shared
        opened = {f"{layer}.{LORA_B}.weight": gates for layer, gates in shared.gates[name].items()}
        weights = {key: value * opened.get(key, 1) for key, value in shared.weights.items()} | shared.heads[name]
        for key, parameter in self._model.named_parameters():
            saved = key.replace(".modules_to_save", "").replace(".default", "")
            if saved in weights:
                parameter.data = weights[saved].to(parameter, copy=True)
        if labels := self._labels[name]:
            name_labels(self._model, labels)
        return self._model
