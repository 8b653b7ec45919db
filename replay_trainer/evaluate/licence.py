"""A tuned model keeps the licence of the model that it came from."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from transformers.utils import cached_file

from replay_trainer.evaluate.card import edit_metadata, metadata_of
from replay_trainer.evaluate.location import Location
from replay_trainer.evaluate.privacy import is_local
from replay_trainer.files import write_atomically

_KEYS = ("license", "license_name", "license_link")
_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "LICENCE", "NOTICE", "NOTICE.txt", "USE_POLICY.md")


@dataclass(frozen=True)
class Licence:
    """A card's entries on its licence, and the files that hold its terms."""

    metadata: dict[str, object] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def of(cls, models: Iterable[Location]) -> "Licence":
        """That of the first of these models that has one."""
        for model in (model for model in models if model.name):
            has_card, metadata = model.has("README.md"), {}
            with suppress(ValueError):  # A card is its owner's, and may hold anything.
                metadata = metadata_of(_read(model, "README.md")) if has_card else {}
            names = filter(model.has, _FILES) if has_card or os.path.isdir(model.name) else ()
            found = cls({key: metadata[key] for key in _KEYS if metadata.get(key)}, {n: _read(model, n) for n in names})
            if found.metadata or found.files:
                return found
        return cls()

    def add_to(self, folder: Path) -> None:
        """Unless the folder's card names a licence of its own. The local path that PEFT writes there is taken out."""
        readme = folder / "README.md"
        card = readme.read_bytes() if readme.is_file() else b""
        metadata = metadata_of(card)
        is_inherited = metadata.get("license") in (None, self.metadata.get("license"))
        added = {key: value for key, value in self.metadata.items() if is_inherited and not metadata.get(key)}
        public = _without_local_paths(metadata)

        def edited(text: str) -> str:
            if public == metadata and not added.keys() & metadata.keys() and not text.lstrip().startswith("{"):
                return text + yaml.safe_dump(added, allow_unicode=True)  # Keeps the owner's comments.
            return yaml.safe_dump(public | added, sort_keys=False, allow_unicode=True)

        if added or public != metadata:
            write_atomically(readme, edit_metadata(card, edited))
        for name, content in self.files.items() if is_inherited else ():
            if not (folder / name).exists():
                write_atomically(folder / name, content)


def _read(model: Location, file: str) -> bytes:
    return Path(str(cached_file(model.name, file, revision=model.revision))).read_bytes()


def _without_local_paths(metadata: dict[str, object]) -> dict[str, object]:
    def names_a_folder(entry: object) -> bool:
        return isinstance(entry, str) and is_local(entry.removeprefix("base_model:adapter:"))

    public = dict(metadata)
    if names_a_folder(public.get("base_model")):
        del public["base_model"]
    if isinstance(tags := public.get("tags"), list):
        public["tags"] = [tag for tag in tags if not (str(tag).startswith("base_model:") and names_a_folder(tag))]
    return public
