"""A tuned model keeps the licence of the model that it came from."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from transformers.utils import cached_file

from replay_trainer.files import PRIVATE_FOLDER, digest, read_stored, stored_json, write_atomically
from replay_trainer.models.location import Location
from replay_trainer.report.card import edit_metadata, metadata_of
from replay_trainer.report.card_metadata import parsed, without_local_paths

_KEYS = ("license", "license_name", "license_link")
_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "LICENCE", "NOTICE", "NOTICE.txt", "USE_POLICY.md")
_RECORD_FILE, _RECORD_VERSION = f"{PRIVATE_FOLDER}/licence.json", 1


@dataclass(frozen=True)
class Licence:
    """A card's entries on its licence, and the files that hold its terms."""

    metadata: dict[str, object] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def of(cls, models: Iterable[Location]) -> "Licence":
        """Return the first of these models' that names one, with the files of all that do not name another."""
        metadata: dict[str, object] = {}
        files: dict[str, bytes] = {}
        for model in (model for model in models if model.name):
            found = cls._of_one(model)
            metadata = metadata or found.metadata
            if found.metadata.get("license") in (None, metadata.get("license")):
                files = found.files | files
        return cls(metadata, files)

    @classmethod
    def _of_one(cls, model: Location) -> "Licence":
        has_card, card = model.has("README.md"), {}
        with suppress(ValueError):  # A card is its owner's, and may hold anything.
            card = metadata_of(_read(model, "README.md")) if has_card else {}
        link = str(card.get("license_link") or "")
        names = [*_FILES, link] if re.fullmatch(r"(?i)(licen[cs]e|notice|terms|copying)[\w.-]*", link) else _FILES
        present = filter(model.has, names) if has_card or os.path.isdir(model.name) else ()
        return cls({key: card[key] for key in _KEYS if card.get(key)}, {name: _read(model, name) for name in present})

    def add_to(self, folder: Path) -> None:
        """Unless the folder's card names a licence of its own. The local path that PEFT writes there is taken out."""
        readme = folder / "README.md"
        card = readme.read_bytes() if readme.is_file() else b""
        metadata = metadata_of(card)
        is_inherited = metadata.get("license") in (None, self.metadata.get("license"))
        added = {key: value for key, value in self.metadata.items() if is_inherited and not metadata.get(key)}

        def edited(text: str) -> str:
            text = without_local_paths(text)
            if not added:
                return text
            if not added.keys() & metadata.keys() and not text.lstrip().startswith("{"):
                return text + yaml.safe_dump(added, allow_unicode=True)  # Keeps the owner's comments.
            return yaml.safe_dump(parsed(text) | added, sort_keys=False, allow_unicode=True)

        if (changed := edit_metadata(card, edited)) != card:
            write_atomically(readme, changed)
        for name, content in self.files.items() if is_inherited else ():
            if not (folder / name).exists():
                write_atomically(folder / name, content)

    def replace_earlier(self, folder: Path) -> None:
        """Take out of a reused folder what an earlier run inherited from another model, and record this licence."""
        path = folder / _RECORD_FILE
        record: dict[str, Any] = {
            "metadata": self.metadata,
            "files": {name: digest(text.hex()) for name, text in self.files.items()},
        }
        earlier: dict[str, Any] = read_stored(path, "licence", _RECORD_VERSION) if path.exists() else record
        for name, checksum in earlier["files"].items():
            is_stale = name in os.listdir(folder) and record["files"].get(name) != checksum
            if is_stale and digest((folder / name).read_bytes().hex()) == checksum:
                (folder / name).unlink()
        readme = folder / "README.md"
        if earlier["metadata"] != self.metadata and readme.is_file():
            metadata = metadata_of(card := readme.read_bytes())
            kept = {key: value for key, value in metadata.items() if earlier["metadata"].get(key, ()) != value}
            text = yaml.safe_dump(kept, sort_keys=False, allow_unicode=True) if kept else ""
            write_atomically(readme, edit_metadata(card, lambda _: text))
        if path.exists() or self.metadata or self.files:
            write_atomically(path, stored_json("licence", _RECORD_VERSION, record))


def _read(model: Location, file: str) -> bytes:
    return Path(str(cached_file(model.name, file, revision=model.revision))).read_bytes()
