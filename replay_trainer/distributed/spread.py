"""A value for each of a model's weights, kept or stored without any rank holding them all."""

import json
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
    getattr(torch, dtype): name
    for dtype, name in zip(
        ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"),
        ("F64", "F32", "F16", "BF16", "I64", "I32", "I16", "I8", "U8", "BOOL"),
        strict=True,
    )
}


class Spread(MutableMapping[str, torch.Tensor]):
    """Each rank keeps an equal part of every tensor, on its CPU. All ranks set and get one together.

    What is set is the first rank's value. `blanks` have the tensors' shapes and dtypes, and no memory.
    """

    def __init__(self, ranks: Ranks, values: Iterable[tuple[str, torch.Tensor]] = ()) -> None:
        self.ranks = ranks
        self.parts: dict[str, torch.Tensor] = {}
        self.blanks: dict[str, torch.Tensor] = {}
        self.update(values)

    def __setitem__(self, name: str, whole: torch.Tensor) -> None:
        flat, size = self.ranks.from_first(whole).reshape(-1), -(-whole.numel() // self.ranks.count)
        own = flat[self.ranks.index * size :][:size]
        self.parts[name], self.blanks[name] = torch.zeros(size, dtype=whole.dtype), whole.detach().to("meta")
        self.parts[name][: len(own)] = own

    def __getitem__(self, name: str) -> torch.Tensor:
        flat, blank = self.parts[name], self.blanks[name]
        if self.ranks.count > 1 and blank.numel():
            own = flat.view(torch.uint8).to(self.ranks.device)
            dist.all_gather(list(flat := own.new_empty(self.ranks.count, len(own))), own)
            flat = flat.cpu().view(-1).view(blank.dtype)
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
    """One tensor at a time, which the library cannot. `about` is asked before and after, and must keep its length."""
    header: dict[str, object] = {}
    end = 0
    for name, blank in blanks.items():
        span = [end, end := end + blank.nbytes]
        header[name] = {"dtype": _SAFETENSORS_NAMES[blank.dtype], "shape": list(blank.shape), "data_offsets": span}

    def opening() -> bytes:
        text = json.dumps({"__metadata__": about(), **header}).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    with atomic_file(path) as file:
        file.write(opening())
        for blank, whole in zip(blanks.values(), values, strict=True):
            flat = whole.to("cpu", blank.dtype).reshape(blank.numel()).contiguous()
            file.write(flat.view(torch.uint8).numpy().data if len(flat) else b"")
        file.seek(0)
        file.write(opening())


def write_together(
    ranks: Ranks, writes: bool, values: Iterator[torch.Tensor], write: Callable[[Iterator[torch.Tensor]], None]
) -> None:
    """All ranks take part in making each value, even after the one that writes has failed."""
    with ranks.together():
        try:
            if writes:
                write(values)
        finally:
            deque(values, 0)


def write_spread(
    path: PathLike,
    kind: str,
    version: int,
    about: Mapping[str, object],
    shapes: Mapping[str, torch.Size],
    values: Iterator[torch.Tensor],
    ranks: Ranks,
) -> None:
    """The file that `write_arrays` would make, in float32."""
    digests: dict[str, str] = {}

    def hashed(wholes: Iterator[torch.Tensor]) -> Iterator[torch.Tensor]:
        for name, whole in zip(shapes, wholes, strict=True):
            digests[name] = array_digest(whole.float().numpy())
            yield whole

    def metadata() -> dict[str, str]:
        return {"replay_trainer": stored_json(kind, version, {**about, "checksum": digest(digests)})}

    blanks = {name: torch.empty(shape, dtype=torch.float32, device="meta") for name, shape in shapes.items()}
    write_together(ranks, ranks.index == 0, values, lambda own: write_safetensors(path, blanks, hashed(own), metadata))


def read_spread(path: PathLike, kind: str, version: int, ranks: Ranks) -> tuple[Spread, dict[str, Any]]:
    """Of float32 arrays. Only the first rank needs the file."""
    about: dict[str, Any] = {}
    shapes, digests, values = {}, {}, Spread(ranks)
    with ranks.together():
        if ranks.index == 0:
            with opened_arrays(path, kind, version) as (file, about):
                shapes = {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
    about, shapes = ranks.gather((about, shapes))[0]
    for name, shape in shapes.items():
        whole = torch.empty(shape, dtype=torch.float32, device="meta")
        with ranks.together():
            if ranks.index == 0:
                with opened_arrays(path, kind) as (file, _):  # Closing it lets go of the pages that were read.
                    digests[name] = array_digest(array := file.get_tensor(name))
                whole = torch.from_numpy(array).float()
        values[name] = whole
    check_checksum(path, about, ranks.gather(digests)[0])
    return values, about
