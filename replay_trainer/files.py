"""Atomic writes, and JSON files that carry their format's name and version."""

import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]

# Trainer never uploads a name that starts with an underscore, so users' text and helper models go here.
PRIVATE_FOLDER = "_replay"


def write_atomically(path: PathLike, content: str | bytes) -> None:
    """Leave either the old file or the whole new one, whenever the process dies."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"_{target.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def stored_json(kind: str, version: int, content: dict[str, Any]) -> str:
    stored = {"format": f"replay_trainer.{kind}", "version": version, **content}
    return json.dumps(stored, indent=1, ensure_ascii=False) + "\n"


def read_stored(path: PathLike, kind: str, version: int) -> dict[str, Any]:
    """Read what `stored_json` made, refusing other files and formats newer than `version`."""
    try:
        stored = json.loads(Path(path).read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is damaged or is not JSON: {error}") from None
    if not isinstance(stored, dict) or stored.pop("format", None) != f"replay_trainer.{kind}":
        raise ValueError(f"{path} is not a replay_trainer {kind} file.")
    found = stored.pop("version", None)
    if not isinstance(found, int) or found > version:
        raise ValueError(f"{path} has format version {found}; this release reads {version}. Upgrade replay_trainer.")
    return stored


def digest(value: Any) -> str:
    """A hash of JSON-like data, which may hold arrays and tensors."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_array_digest).encode()).hexdigest()[:32]


def _array_digest(value: Any) -> str:
    value = value.detach().cpu().double().numpy() if hasattr(value, "detach") else value
    return hashlib.sha256(value.tobytes()).hexdigest() if hasattr(value, "tobytes") else str(value)
