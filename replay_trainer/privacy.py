"""Keeps users' text and local paths out of what may be uploaded."""

import os
import re
from pathlib import Path

from replay_trainer.files import PRIVATE_FOLDER, PathLike

_HUB_ID = re.compile(r"[\w-][\w.-]*/[\w.-]+")
# The folders of a path that begins at the root, at a drive, at the home folder or above the working folder.
_FOLDERS = re.compile(r"(?<![\w:/.\\-])(?:~|\.\.?|[A-Za-z]:)?(?:[/\\][^\s/\\'\"]+)*[/\\](?=[^\s/\\])")
_URL = re.compile(r"https?://[^\s'\"]+", re.IGNORECASE)
_MODEL_FILES = ("*model*.safetensors", "*model*.bin", f"{PRIVATE_FOLDER}", "checkpoint-*")


def is_local(name: str) -> bool:
    """Whether a model's name is a path with folders in it, and not a Hub id."""
    return bool(re.search(r"[/\\]", name)) and (os.path.exists(name) or not _HUB_ID.fullmatch(name))


def public_name(name: str) -> str | None:
    """A Hub id as it is, and a path without its folders."""
    return (Path(name).resolve().name if is_local(name) or os.path.exists(name) else name) or None


def without_locations(message: str) -> str:
    """Without a path's folders, or a server's URL."""
    return _FOLDERS.sub("", _URL.sub("[URL]", message))


def may_quote(path: PathLike, asked: bool | None) -> bool:
    """Whether a file may quote retention items: as the user asked, or else unless it lies in a model's folder."""
    if asked is not None:
        return asked
    for folder in Path(path).resolve().parents:
        if folder.name == PRIVATE_FOLDER:
            return True
        if any(any(folder.glob(pattern)) for pattern in _MODEL_FILES):
            return False
    return True
