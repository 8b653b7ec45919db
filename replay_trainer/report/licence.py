"""Copies the licence of the model that a fine-tune started from into the tuned model's folder."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from replay_trainer.files import PRIVATE_FOLDER, digest, read_stored, stored_json, write_atomically
from replay_trainer.models.location import Location
from replay_trainer.report.card import edit_metadata, metadata_of
from replay_trainer.report.card_metadata import dump_yaml, parse_yaml, without_local_paths

_KEYS = ("license", "license_name", "license_link")
_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "LICENCE", "NOTICE", "NOTICE.txt", "USE_POLICY.md")
_RECORD_FILE = f"{PRIVATE_FOLDER}/licence.json"
_RECORD_VERSION = 1


@dataclass(frozen=True)
class Licence:
    """A model card's licence entries, and the files that hold the licence's terms."""

    metadata: dict[str, object] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def of(cls, models: Iterable[Location]) -> "Licence":
        """Return the licence of the first model that names one.

        Its files are those of every model that does not name a different licence.
        """
        metadata: dict[str, object] = {}
        files: dict[str, bytes] = {}
        for model in (model for model in models if model.name):
            found = cls._of_model(model)
            metadata = metadata or found.metadata
            if found.metadata.get("license") in (None, metadata.get("license")):
                files = found.files | files
        return cls(metadata, files)

    @classmethod
    def _of_model(cls, model: Location) -> "Licence":
        has_card = model.has("README.md")
        card = {}
        if has_card:
            with suppress(ValueError):  # Someone else's card may not be valid YAML.
                card = metadata_of(_read(model, "README.md"))
        names = list(_FILES)
        link = str(card.get("license_link") or "")
        if re.fullmatch(r"(?i)(licen[cs]e|notice|terms|copying)[\w.-]*", link):
            names.append(link)
        files = {}
        if has_card or os.path.isdir(model.name):
            files = {name: _read(model, name) for name in names if model.has(name)}
        return cls({key: card[key] for key in _KEYS if card.get(key)}, files)

    def add_to(self, folder: Path) -> None:
        """Add this licence to a model's folder, unless the card there names a different one.

        Either way, remove the local path that PEFT writes into the card.
        """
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
                return text + dump_yaml(dict(sorted(added.items())))  # Appending keeps the owner's comments.
            return dump_yaml(parse_yaml(text) | added)

        updated = edit_metadata(card, edited)
        if updated != card:
            write_atomically(readme, updated)
        if is_inherited:
            for name, content in self.files.items():
                if not (folder / name).exists():
                    write_atomically(folder / name, content)

    def replace_earlier(self, folder: Path) -> None:
        """Remove the licence that an earlier run in this folder inherited from another model, and record this one."""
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
            card = readme.read_bytes()
            metadata = metadata_of(card)
            kept = {key: value for key, value in metadata.items() if earlier["metadata"].get(key, ()) != value}
            text = dump_yaml(kept) if kept else ""
            write_atomically(readme, edit_metadata(card, lambda _: text))
        if path.exists() or self.metadata or self.files:
            write_atomically(path, stored_json("licence", _RECORD_VERSION, record))


def _read(model: Location, file: str) -> bytes:
    return Path(str(cached_file(model.name, file, revision=model.revision))).read_bytes()
