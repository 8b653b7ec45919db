"""The package's disk cache. Each entry is one file, written atomically. A damaged entry counts as a miss."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar, cast

import numpy as np

from replay_trainer.files import digest, read_arrays, read_stored, stored_json, write_arrays, write_atomically

Value = TypeVar("Value")
Arrays = dict[str, np.ndarray]
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cache(Generic[Value]):
    """A folder of cached values. A value is JSON data or a dict of NumPy arrays.

    A key must include everything that its value depends on.

    Attributes:
        folder: Where the entries are stored.
        kind: The name of the files' format.
        version: The version of that format.
        field: The key under which a JSON file stores its value.
        may_write: If False, `put` does nothing.
    """

    folder: Path
    kind: str = "cache"
    version: int = 1
    field: str = "value"
    may_write: bool = True

    def within(self, key: object) -> "Cache[Value]":
        """Return the cache of the entries that depend on `key`, which is a subfolder."""
        return replace(self, folder=self.folder / digest(key))

    def path(self, key: object, suffix: str = ".safetensors") -> Path:
        return self.folder / f"{digest(key)}{suffix}"

    def get(self, key: object) -> Value | None:
        for suffix in (".json", ".safetensors"):
            if self.path(key, suffix).exists():
                return self._read(self.path(key, suffix))
        return None

    def values(self) -> Iterator[Value]:
        """Yield every readable entry."""
        for path in sorted(self.folder.glob("*.*")):
            if path.suffix in (".json", ".safetensors"):
                value = self._read(path)
                if value is not None:
                    yield value

    def put(self, key: object, value: Value) -> None:
        """Store a value. If the folder cannot be written, only log a warning."""
        if not self.may_write:
            return
        try:
            if isinstance(value, Mapping) and any(isinstance(entry, np.ndarray) for entry in value.values()):
                write_arrays(self.path(key), self.kind, self.version, dict(value), {})
            else:
                content = {"checksum": digest(value), self.field: value}
                write_atomically(self.path(key, ".json"), stored_json(self.kind, self.version, content))
        except OSError as error:
            logger.warning("Nothing was added to the cache of %s: %s", self.kind, error)

    def add(self, value: Value) -> None:
        """Store a value keyed by its own content, for entries that are only read through `values`."""
        self.put(value, value)

    def _read(self, path: Path) -> Value | None:
        try:
            if path.suffix == ".safetensors":
                return cast(Value, read_arrays(path, self.kind, self.version)[0])
            stored = read_stored(path, self.kind, self.version)
            if stored.get("checksum", path.stem) != digest(stored[self.field]):
                raise ValueError(f"{path} is damaged: its checksum does not match.")
            return stored[self.field]
        except (OSError, ValueError, KeyError) as error:
            logger.warning("A cache entry will be computed again: %s", error)
            return None
