"""One model's losses on disk, by a hash of each row's tokens and labels. Files are only ever added, whole."""

import logging
import uuid
from pathlib import Path

import numpy as np

from replay_trainer.files import read_arrays, write_arrays

FORMAT_VERSION = 1
logger = logging.getLogger(__name__)


class LossCache:
    """`model_key` must change with anything but the row that a loss depends on."""

    def __init__(self, folder: Path, model_key: str) -> None:
        self.folder, self.model_key = folder / "losses" / model_key, model_key

    def read(self) -> dict[int, float]:
        losses: dict[int, float] = {}
        for path in sorted(self.folder.glob("*.safetensors")):
            try:
                arrays, about = read_arrays(path, "losses", FORMAT_VERSION)
            except (OSError, ValueError) as error:
                logger.warning("These reference losses will be computed again: %s", error)
                continue
            if about["model"] == self.model_key:
                losses.update(zip(arrays["keys"].tolist(), arrays["losses"].tolist(), strict=True))
        return losses

    def add(self, losses: dict[int, float]) -> None:
        arrays = {"keys": np.array(list(losses), np.int64), "losses": np.array(list(losses.values()), np.float64)}
        path = self.folder / f"{uuid.uuid4().hex}.safetensors"
        write_arrays(path, "losses", FORMAT_VERSION, arrays, {"model": self.model_key})
