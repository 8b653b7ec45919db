"""Keeps, writes and reads a model-sized set of tensors without any one rank holding them all."""

import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from replay_trainer.distributed import Ranks
from replay_trainer.distributed.copies import Readers
from replay_trainer.files import PathLike, array_digest, atomic_file, check_checksum, digest, opened_arrays, stored_json

_SAFETENSORS_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class ShardedTensorDict(MutableMapping[str, torch.Tensor]):
    """A dict of tensors, each split evenly over the ranks' CPU memory.

    Getting and setting an item are collective. Setting stores rank 0's value.

    Attributes:
        parts: This rank's part of each flattened tensor, padded with zeros.
        blanks: A meta tensor with the shape and dtype of each full tensor.
    """

    def __init__(self, ranks: Ranks, values: Iterable[tuple[str, torch.Tensor]] = ()) -> None:
        self.ranks = ranks
        self.parts: dict[str, torch.Tensor] = {}
        self.blanks: dict[str, torch.Tensor] = {}
        self.update(values)

    def __setitem__(self, name: str, whole: torch.Tensor) -> None:
        flat = self.ranks.from_first(whole).reshape(-1)
        size = math.ceil(whole.numel() / self.ranks.count)
        part = flat[self.ranks.index * size :][:size]
        self.parts[name] = torch.zeros(size, dtype=whole.dtype)
        self.parts[name][: len(part)] = part
        self.blanks[name] = whole.detach().to("meta")

    def __getitem__(self, name: str) -> torch.Tensor:
        flat = self.parts[name]
        blank = self.blanks[name]
        if self.ranks.count > 1 and blank.numel():
            part = flat.view(torch.uint8).to(self.ranks.device)
            gathered = part.new_empty(self.ranks.count, len(part))
            dist.all_gather(list(gathered), part)
            flat = gathered.cpu().view(-1).view(blank.dtype)
        return flat[: blank.numel()].view(blank.shape)

    def __delitem__(self, name: str) -> None:
        del self.parts[name], self.blanks[name]

    def __contains__(self, name: object) -> bool:
        return name in self.parts

    def __iter__(self) -> Iterator[str]:
        return iter(self.parts)

    def __len__(self) -> int:
        return len(self.parts)

    def readers(self) -> Readers:
        return {name: partial(self.__getitem__, name) for name in self}


def write_safetensors(
    path: PathLike, blanks: Mapping[str, torch.Tensor], values: Iterable[torch.Tensor], about: Callable[[], object]
) -> None:
    """Write a safetensors file one tensor at a time, which the safetensors library cannot do.

    Args:
        path: The file to write.
        blanks: Tensors with the names, shapes and dtypes to write.
        values: The tensors' values, in the same order.
        about: Returns the metadata. It is called before and after the values are written, and its JSON must have the
            same length both times.
    """
    header: dict[str, object] = {}
    end = 0
    for name, blank in blanks.items():
        span = [end, end + blank.nbytes]
        end += blank.nbytes
        header[name] = {"dtype": _SAFETENSORS_NAMES[blank.dtype], "shape": list(blank.shape), "data_offsets": span}

    def encode_header() -> bytes:
        text = json.dumps({"__metadata__": about(), **header}).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    with atomic_file(path) as file:
        file.write(encode_header())
        for blank, whole in zip(blanks.values(), values, strict=True):
            flat = whole.to("cpu", blank.dtype).reshape(blank.numel()).contiguous()
            file.write(flat.view(torch.uint8).numpy().data if len(flat) else b"")
        file.seek(0)
        file.write(encode_header())


def write_collectively(
    ranks: Ranks, writes: bool, values: Iterator[torch.Tensor], write: Callable[[Iterator[torch.Tensor]], None]
) -> None:
    """Call `write(values)` on the rank that `writes`, and consume `values` on every rank.

    Producing each value is collective, so the writing rank goes on consuming them even after it has failed.
    """
    with ranks.together():
        try:
            if writes:
                write(values)
        finally:
            deque(values, maxlen=0)  # Exhausts the iterator.


def write_sharded(
    path: PathLike,
    kind: str,
    version: int,
    about: Mapping[str, object],
    shapes: Mapping[str, torch.Size],
    values: Iterator[torch.Tensor],
    ranks: Ranks,
) -> None:
    """Write `values` in float32 from rank 0, in the format of `write_arrays`. Collective."""
    digests: dict[str, str] = {}

    def hashed(wholes: Iterator[torch.Tensor]) -> Iterator[torch.Tensor]:
        for name, whole in zip(shapes, wholes, strict=True):
            digests[name] = array_digest(whole.float().numpy())
            yield whole

    def metadata() -> dict[str, str]:
        return {"replay_trainer": stored_json(kind, version, {**about, "checksum": digest(digests)})}

    blanks = {name: torch.empty(shape, dtype=torch.float32, device="meta") for name, shape in shapes.items()}

    def write(wholes: Iterator[torch.Tensor]) -> None:
        write_safetensors(path, blanks, hashed(wholes), metadata)

    write_collectively(ranks, ranks.index == 0, values, write)


def read_sharded(path: PathLike, kind: str, version: int, ranks: Ranks) -> tuple[ShardedTensorDict, dict[str, Any]]:
    """Return the float32 tensors and the metadata of a `write_sharded` file. Collective; only rank 0 needs the file."""
    about: dict[str, Any] = {}
    shapes = {}
    digests = {}
    values = ShardedTensorDict(ranks)
    with ranks.together():
        if ranks.index == 0:
            with opened_arrays(path, kind, version) as (file, about):
                shapes = {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
    about, shapes = ranks.gather((about, shapes))[0]
    for name, shape in shapes.items():
        whole = torch.empty(shape, dtype=torch.float32, device="meta")
        with ranks.together():
            if ranks.index == 0:
                with opened_arrays(path, kind) as (file, _):  # Reopened each time, to free the mapped pages.
                    array = file.get_tensor(name)
                    digests[name] = array_digest(array)
                whole = torch.from_numpy(array).float()
        values[name] = whole
    check_checksum(path, about, ranks.gather(digests)[0])
    return values, about
