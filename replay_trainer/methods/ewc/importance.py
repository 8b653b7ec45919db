"""Importance for each weight, as a file that knows which model it belongs to."""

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
# Twice the rounding of bfloat16, so that a model is still itself in another dtype.
_SAME_WEIGHTS = 2**-7


def weight_samples(model: torch.nn.Module) -> dict[str, list[float]]:
    """A few values of each parameter. All ranks call it together."""
    samples = {}
    for name, _, whole in whole_weights(model):
        if whole.is_floating_point() and whole.numel() and not (whole.is_meta or is_random_factor(name)):
            flat = whole.reshape(-1)
            samples[name] = flat[:: -(-len(flat) // _SAMPLED_VALUES)].float().nan_to_num().tolist()
    return samples


@dataclass
class Importance:
    """`samples` are `weight_samples` of the model that it was measured at. All ranks call each method together."""

    kind: str
    values: ShardedTensorDict
    samples: dict[str, list[float]]
    checksum: str | None = None  # Of the file that it was loaded from.

    def check_values(self, origin: str, remedy: str) -> None:
        with self.values.ranks.together():
            for name, values in self.values.parts.items():
                if not (values.isfinite().all() and (values >= 0).all()):
                    raise ValueError(f"{origin} is negative or not finite for {name}. {remedy}")

    def save(self, path: PathLike) -> None:
        about, values = {"kind": self.kind, "samples": self.samples}, self.values
        shapes = {name: blank.shape for name, blank in values.blanks.items()}
        write_sharded(path, "importance", FORMAT_VERSION, about, shapes, iter(values.values()), values.ranks)

    @classmethod
    def load(cls, path: PathLike, ranks: Ranks) -> "Importance":
        if not ranks.gather(os.path.isfile(path))[0]:
            raise ValueError(f"ewc_importance_file: there is no file {path}. trainer.save_importance(path) writes one.")
        values, about = read_sharded(path, "importance", FORMAT_VERSION, ranks)
        found = cls(about["kind"], values, about["samples"], about["checksum"])
        found.check_values(f"The importance in {path}", "Estimate it again.")
        return found

    def grow(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """To a classifier that has gained classes, whose weights have no importance."""
        changed = [name for name, blank in self.values.blanks.items() if blank.shape != shapes.get(name)]
        for name in changed:
            values = self.values[name]
            self.values[name] = torch.cat([values, values.new_zeros(shapes[name][0] - len(values), *values.shape[1:])])
        heads = tuple(name.rsplit(".", 1)[0].split(".modules_to_save")[0] for name in changed)
        self.samples = {name: values for name, values in self.samples.items() if not name.startswith(heads)}
        self.checksum = digest({name: array_digest(values.numpy()) for name, values in self.values.items()})

    def check_fits(
        self, path: PathLike, kind: str, shapes: Mapping[str, Sequence[int]], samples: Mapping[str, list[float]]
    ) -> None:
        """`shapes` are those of the trainable parameters."""
        if self.kind != kind:
            raise ValueError(f"{path} holds {self.kind!r} importance. Set ewc_importance={self.kind!r}.")
        other = f"{path} holds importance for another model"
        for name, shape in shapes.items():
            if name not in self.values or tuple(self.values.blanks[name].shape) != tuple(shape):
                raise ValueError(
                    f"{other}, or another adapter: it has no {name} of shape {list(shape)}. Estimate it for this one."
                )
        for name in (name for name in samples if name in self.samples):
            ours, theirs = torch.tensor(samples[name]), torch.tensor(self.samples[name])
            if ours.shape != theirs.shape or (ours - theirs).norm() > _SAME_WEIGHTS * theirs.norm() + 1e-6:
                raise ValueError(
                    f"{other}: the weights of {name} differ. Start from the model that it was measured at, or estimate "
                    "it for this one."
                )
