"""Saves and loads the importance of each weight, with samples that identify the model it was measured on."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from replay_trainer.distributed import Ranks
from replay_trainer.distributed.copies import whole_weights
from replay_trainer.distributed.sharded_tensors import ShardedTensorDict, read_sharded, write_sharded
from replay_trainer.files import PathLike, array_digest, digest
from replay_trainer.models.checksums import is_random_factor

FORMAT_VERSION = 1
_SAMPLED_VALUES = 32
# Twice the rounding of bfloat16, so that the same model in another dtype still matches.
_WEIGHT_TOLERANCE = 2**-7


def weight_samples(model: torch.nn.Module) -> dict[str, list[float]]:
    """Return a few evenly spaced values of each parameter. All ranks call it together."""
    samples = {}
    for name, _, weight in whole_weights(model):
        if weight.is_floating_point() and weight.numel() and not (weight.is_meta or is_random_factor(name)):
            flat = weight.reshape(-1)
            stride = math.ceil(len(flat) / _SAMPLED_VALUES)
            samples[name] = flat[::stride].float().nan_to_num().tolist()
    return samples


@dataclass
class Importance:
    """The importance of each trainable weight. All ranks call each method together.

    Attributes:
        kind: "fisher", "mas" or "si".
        values: The importance, by parameter name.
        samples: The `weight_samples` of the model that it was measured on.
        checksum: That of the file that it was loaded from, if any.
    """

    kind: str
    values: ShardedTensorDict
    samples: dict[str, list[float]]
    checksum: str | None = None

    def check_values(self, origin: str, remedy: str) -> None:
        """Raise if a value is negative or not finite. The message begins with `origin` and ends with `remedy`."""
        with self.values.ranks.together():
            for name, values in self.values.parts.items():
                if not (values.isfinite().all() and (values >= 0).all()):
                    raise ValueError(f"{origin} is negative or not finite for {name}. {remedy}")

    def save(self, path: PathLike) -> None:
        metadata = {"kind": self.kind, "samples": self.samples}
        values = self.values
        shapes = {name: blank.shape for name, blank in values.blanks.items()}
        write_sharded(path, "importance", FORMAT_VERSION, metadata, shapes, iter(values.values()), values.ranks)

    @classmethod
    def load(cls, path: PathLike, ranks: Ranks) -> "Importance":
        if not ranks.gather(os.path.isfile(path))[0]:
            raise ValueError(f"ewc_importance_file: there is no file {path}. trainer.save_importance(path) writes one.")
        values, metadata = read_sharded(path, "importance", FORMAT_VERSION, ranks)
        importance = cls(metadata["kind"], values, metadata["samples"], metadata["checksum"])
        importance.check_values(f"The importance in {path}", "Estimate it again.")
        return importance

    def pad_new_classes(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Fit the importance to a classifier that has gained classes, whose weights get an importance of 0."""
        changed = [name for name, blank in self.values.blanks.items() if blank.shape != shapes.get(name)]
        for name in changed:
            values = self.values[name]
            padding = values.new_zeros(shapes[name][0] - len(values), *values.shape[1:])
            self.values[name] = torch.cat([values, padding])
        heads = tuple(name.rsplit(".", 1)[0].split(".modules_to_save")[0] for name in changed)
        self.samples = {name: values for name, values in self.samples.items() if not name.startswith(heads)}
        self.checksum = digest({name: array_digest(values.numpy()) for name, values in self.values.items()})

    def check_fits(
        self, path: PathLike, kind: str, shapes: Mapping[str, Sequence[int]], samples: Mapping[str, list[float]]
    ) -> None:
        """Raise unless this is `kind` importance for the model with these trainable `shapes` and weight `samples`."""
        if self.kind != kind:
            raise ValueError(f"{path} holds {self.kind!r} importance. Set ewc_importance={self.kind!r}.")
        mismatch = f"{path} holds importance for another model"
        for name, shape in shapes.items():
            if name not in self.values or tuple(self.values.blanks[name].shape) != tuple(shape):
                raise ValueError(
                    f"{mismatch}, or another adapter: it has no {name} of shape {list(shape)}. Estimate it for this "
                    "one."
                )
        for name in samples:
            if name not in self.samples:
                continue
            current, stored = torch.tensor(samples[name]), torch.tensor(self.samples[name])
            if current.shape != stored.shape or (current - stored).norm() > _WEIGHT_TOLERANCE * stored.norm() + 1e-6:
                raise ValueError(
                    f"{mismatch}: the weights of {name} differ. Start from the model that it was measured at, or "
                    "estimate it for this one."
                )
