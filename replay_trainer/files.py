"""Atomic writes, hashes, and JSON and safetensors files that carry their format's name and version."""

import hashlib
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

if TYPE_CHECKING:
    import numpy as np

Json: TypeAlias = "Mapping[str, Json] | Sequence[Json] | str | int | float | None"
PathLike = str | os.PathLike[str]

# Trainer never uploads a name that starts with an underscore, so users' text and helper models go here.
PRIVATE_FOLDER = "_replay"


def _temporary_path(target: Path) -> Path:
    return target.with_name(f"_{target.name}.{uuid.uuid4().hex}.partial")


@contextmanager
def atomic_file(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` once the block succeeds. A crash never leaves a partial file there."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = _temporary_path(target)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: PathLike, content: str | bytes) -> None:
    with atomic_file(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def stored_json(kind: str, version: int, content: Mapping[str, object]) -> str:
    """Return `content` as JSON text, tagged with its format's name and version."""
    stored = {"format": f"replay_trainer.{kind}", "version": version, **content}
    return json.dumps(stored, indent=1, ensure_ascii=False) + "\n"


def json_lines(rows: Iterable[object]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def read_stored(path: PathLike, kind: str, version: int) -> dict[str, Any]:
    """Read what `stored_json` made, refusing other files and formats newer than `version`."""
    return _parse_stored(Path(path).read_bytes(), path, kind, version)


def _parse_stored(text: str | bytes, path: PathLike, kind: str, version: int) -> dict[str, Any]:
    try:
        stored = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{path} is damaged or is not JSON: {error}") from None
    if not isinstance(stored, dict) or stored.pop("format", None) != f"replay_trainer.{kind}":
        raise ValueError(f"{path} is not a replay_trainer {kind} file.")
    stored_version = stored.pop("version", None)
    if not isinstance(stored_version, int) or stored_version > version:
        raise ValueError(
            f"{path} has format version {stored_version}; this release reads {version}. Upgrade replay_trainer."
        )
    return stored


def null_if_not_finite(value: object) -> object:
    """Return JSON-like data with None in place of NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: null_if_not_finite(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [null_if_not_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def digest(value: object) -> str:
    """Return a hash of JSON-like data, which may contain arrays and tensors."""
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()[:32]


def list_digest(entries: Iterable[object]) -> str:
    """Return `digest(list(entries))` without building the list."""
    hasher = hashlib.sha256(b"[")
    for index, entry in enumerate(entries):
        if index:
            hasher.update(b", ")
        hasher.update(canonical_json(entry).encode())
    hasher.update(b"]")
    return hasher.hexdigest()[:32]


def canonical_json(value: object, sort_keys: bool = True) -> str:
    """Return JSON text for hashing, in which each array is replaced by its hash."""
    return json.dumps(value, sort_keys=sort_keys, default=array_digest)


def array_digest(value: object) -> str:
    """Return a hash of an array or tensor, or `str(value)` for anything else."""
    value = value.detach().cpu().double().numpy() if hasattr(value, "detach") else value
    return hashlib.sha256(value.tobytes()).hexdigest() if hasattr(value, "tobytes") else str(value)


@contextmanager
def atomic_folder(path: PathLike) -> Iterator[Path]:
    """Yield a temporary folder to fill, which is renamed to `path` once the block succeeds."""
    target = Path(path).resolve()
    partial = _temporary_path(target)
    partial.mkdir(parents=True)
    try:
        yield partial
        partial.replace(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Rename a folder and then delete it, so that a half-deleted folder is never left at `path`."""
    with suppress(FileNotFoundError):  # Another node may have removed it already.
        shutil.rmtree(path.replace(_temporary_path(path)), ignore_errors=True)


def write_arrays(
    path: PathLike, kind: str, version: int, arrays: "dict[str, np.ndarray]", about: Mapping[str, object]
) -> None:
    """Write NumPy arrays as safetensors, with the metadata `about` and a checksum."""
    from safetensors.numpy import save

    header = stored_json(kind, version, {**about, "checksum": digest(arrays)})
    write_atomically(path, save(arrays, {"replay_trainer": header}))


@contextmanager
def opened_arrays(path: PathLike, kind: str, version: int | None = None) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Open a `write_arrays` file, and yield its (untyped) `safe_open` handle and its metadata.

    Without a `version`, the format is not checked and the metadata is empty.
    """
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            header = (file.metadata() or {}).get("replay_trainer", "{}")
            yield file, {} if version is None else _parse_stored(header, path, kind, version)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a replay_trainer {kind} file: {error}") from None


def check_checksum(path: PathLike, about: Mapping[str, object], arrays: Mapping[str, object]) -> None:
    """Raise unless the checksum in `about` matches `arrays`. Each array may be given as its `array_digest`."""
    if about.get("checksum") != digest(arrays):
        raise ValueError(f"{path} is damaged: its checksum does not match.")


def read_arrays(path: PathLike, kind: str, version: int) -> "tuple[dict[str, np.ndarray], dict[str, Any]]":
    """Return the arrays and the metadata of a `write_arrays` file, after verifying its checksum."""
    with opened_arrays(path, kind, version) as (file, about):
        arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
    check_checksum(path, about, arrays)
    return arrays, about
