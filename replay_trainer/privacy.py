"""Keeps users' text and local paths out of what may be uploaded."""

import os
import re
from pathlib import Path

from replay_trainer.files import PRIVATE_FOLDER, PathLike

_HUB_ID = re.compile(r"[\w-][\w.-]*/[\w.-]+")
# Matches the directory part of a path that starts with `/`, `~`, `.`, `..` or a drive letter.
_FOLDERS = re.compile(r"(?<![\w:/.\\-])(?:~|\.\.?|[A-Za-z]:)?(?:[/\\][^\s/\\'\"]+)*[/\\](?=[^\s/\\])")
_URL = re.compile(r"https?://[^\s'\"]+", re.IGNORECASE)
_MODEL_FILES = ("*model*.safetensors", "*model*.bin", PRIVATE_FOLDER, "checkpoint-*")
# These mark only their own folder, since a GGUF file or a card often lies above unrelated work.
_PUBLISHED_FILES = ("*.gguf", "retention/report.json")


def is_local(name: str) -> bool:
    """Return whether a model name is a local path with a directory part, rather than a Hub id."""
    return bool(re.search(r"[/\\]", name)) and (os.path.exists(name) or not _HUB_ID.fullmatch(name))


def public_name(name: str) -> str | None:
    """Return a model name that is safe to publish: a Hub id unchanged, or the last component of a path."""
    if is_local(name) or os.path.exists(name):
        name = Path(name).resolve().name
    return name or None


def without_locations(message: str) -> str:
    """Return the message with URLs masked and the directory part of each path removed."""
    return _FOLDERS.sub("", _URL.sub("[URL]", message))


def may_quote(path: PathLike, asked: bool | None) -> bool:
    """Return whether the file at `path` may quote retention items.

    The user's choice, `asked`, comes first. Otherwise it may, unless it is in a model's folder and could be uploaded.
    """
    if asked is not None:
        return asked
    folders = Path(path).resolve().parents
    if any(any(folders[0].glob(pattern)) for pattern in _PUBLISHED_FILES):
        return False
    for folder in folders:
        if folder.name == PRIVATE_FOLDER:
            return True
        if any(any(folder.glob(pattern)) for pattern in _MODEL_FILES):
            return False
    return True
