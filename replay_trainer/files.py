"""Atomic writes, and JSON files that carry their format's name and version."""

import hashlib
import json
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


def _partial(target: Path) -> Path:
    return target.with_name(f"_{target.name}.{uuid.uuid4().hex}.partial")


@contextmanager
def atomic_file(path: PathLike) -> Iterator[BinaryIO]:
    """Leave either the old file or the whole new one, whenever the process dies."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial(target)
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
    found = stored.pop("version", None)
    if not isinstance(found, int) or found > version:
        raise ValueError(f"{path} has format version {found}; this release reads {version}. Upgrade replay_trainer.")
    return stored


def digest(value: object) -> str:
    """A hash of JSON-like data, which may hold arrays and tensors."""
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()[:32]


def list_digest(entries: Iterable[object]) -> str:
    """The `digest` of their list, which is never held."""
    found = hashlib.sha256(b"[")
    for index, entry in enumerate(entries):
        found.update((", " * bool(index) + canonical_json(entry)).encode())
    found.update(b"]")
    return found.hexdigest()[:32]


def canonical_json(value: object, sort_keys: bool = True) -> str:
    return json.dumps(value, sort_keys=sort_keys, default=array_digest)


def array_digest(value: object) -> str:
    value = value.detach().cpu().double().numpy() if hasattr(value, "detach") else value
    return hashlib.sha256(value.tobytes()).hexdigest() if hasattr(value, "tobytes") else str(value)


@contextmanager
def whole_folder(path: PathLike) -> Iterator[Path]:
    """A folder to fill, which gets its name only once it is complete."""
    target = Path(path).resolve()
    partial = _partial(target)
    partial.mkdir(parents=True)
    try:
        yield partial
        partial.replace(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Its name goes at once, so that nothing half deleted is left under it."""
    with suppress(FileNotFoundError):  # Another node may have been first.
        shutil.rmtree(path.replace(_partial(path)), ignore_errors=True)


def write_arrays(
    path: PathLike, kind: str, version: int, arrays: "dict[str, np.ndarray]", about: Mapping[str, object]
) -> None:
    """NumPy arrays as safetensors, with a checksum."""
    from safetensors.numpy import save

    header = stored_json(kind, version, {**about, "checksum": digest(arrays)})
    write_atomically(path, save(arrays, {"replay_trainer": header}))


@contextmanager
def opened_arrays(path: PathLike, kind: str, version: int | None = None) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The file, whose class has no types, and with a `version` what it says of itself."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            header = (file.metadata() or {}).get("replay_trainer", "{}")
            yield file, {} if version is None else _parse_stored(header, path, kind, version)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a replay_trainer {kind} file: {error}") from None


def check_checksum(path: PathLike, about: Mapping[str, object], arrays: Mapping[str, object]) -> None:
    """An array's `array_digest` may stand for it."""
    if about.get("checksum") != digest(arrays):
        raise ValueError(f"{path} is damaged: its checksum does not match.")


def read_arrays(path: PathLike, kind: str, version: int) -> "tuple[dict[str, np.ndarray], dict[str, Any]]":
    with opened_arrays(path, kind, version) as (file, about):
        arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
    check_checksum(path, about, arrays)
    return arrays, about
