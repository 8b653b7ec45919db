"""A folder or Hub id that holds a model or an adapter, and the files there."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers.models.auto.processing_auto import AutoProcessor
from transformers.models.auto.tokenization_auto import AutoTokenizer
from transformers.utils import cached_file

from replay_trainer.data.tokenizing import Processor

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class Location:
    """A folder or Hub id that holds a whole model or an adapter."""

    name: str
    revision: str | None
    trust_remote_code: bool

    @property
    def gguf_file(self) -> Path | None:
        """The GGUF file that `name` is, or the only one in a folder without other weights."""
        path = Path(self.name)
        if path.suffix.lower() == ".gguf":
            return path
        files = sorted(path.glob("*.gguf")) if self.name else []
        if not files or self.has(ADAPTER_CONFIG) or self.weight_files():
            return None
        if len(files) > 1:
            raise ValueError(f"{self.name} holds several GGUF files. Name one, such as {files[0]}.")
        return files[0]

    @property
    def folder(self) -> str:
        """The first argument for `from_pretrained`."""
        return str(self.gguf_file.parent) if self.gguf_file else self.name

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments for `from_pretrained`."""
        options = {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
        return options | {"gguf_file": self.gguf_file.name} if self.gguf_file else options

    def is_same(self, other: "Location") -> bool:
        return os.path.realpath(self.name) == os.path.realpath(other.name)

    def has(self, file: str) -> bool:
        if os.path.isdir(self.name):
            return os.path.isfile(os.path.join(self.name, file))
        if self.name.lower().endswith(".gguf"):
            return False
        try:
            return cached_file(self.name, file, revision=self.revision) is not None
        except OSError:
            return False

    def check(self, argument: str) -> None:
        """Raise for a missing folder, or ambiguous or damaged weight files. Errors name `argument`."""
        path = Path(self.name)
        if self.gguf_file:
            if not self.gguf_file.is_file():
                raise FileNotFoundError(f"{argument}: there is no GGUF file {self.name}. Download it first.")
            return
        if not path.is_dir() and (path.exists() or self.name.startswith(("/", ".", "~"))):
            raise FileNotFoundError(f"{argument}: there is no folder {self.name}.")
        if path.is_dir() and self.revision:
            raise ValueError(f"{argument}: {self.name} is a folder, which has no revisions.")
        if (path / "model.safetensors").exists() and (path / "model.safetensors.index.json").exists():
            raise ValueError(
                f"{argument}: {self.name} holds both model.safetensors and an index of shards, and tools differ on "
                "which they load. Move the older weights to another folder."
            )
        for file in path.glob("*model*.safetensors"):
            try:
                safe_open(file, "pt")
            except SafetensorError as error:
                raise ValueError(f"{argument}: {file} is damaged or cut short ({error}). Save it again.") from None

    def weight_files(self) -> list[str]:
        """Return which of the weight files that `from_pretrained` looks for exist here."""
        return list(filter(self.has, _WEIGHT_FILES))

    def copy_companions(self, folder: Path) -> None:
        """Copy the processor files and custom code, which saving a model and its tokenizer omits, into `folder`."""
        for file in filter(self.has, (*_PROCESSOR_FILES, "video_preprocessor_config.json", "chat_template.json")):
            shutil.copyfile(str(cached_file(self.name, file, revision=self.revision)), folder / file)
        if self.trust_remote_code:
            for path in Path(self.name).glob("*.py"):
                shutil.copyfile(path, folder / path.name)

    def commit(self, file: str) -> str | None:
        """Return the Hub commit that `file` comes from, or None for a local folder."""
        if os.path.exists(self.name):
            return None
        # The Hub's cache keeps each commit's files in a folder named after the commit.
        return Path(str(cached_file(self.name, file, revision=self.revision))).parent.name

    def tokenizer(self, for_media: bool = False) -> Processor | None:
        """Load the tokenizer or processor. Return None if there is none, where AutoTokenizer would make an empty one.

        A processor may need extra libraries, so it is loaded only `for_media`, or if only it has the chat template.
        """
        if not self.name:
            return None
        tokenizer = None
        if self.gguf_file or any(map(self.has, _TOKENIZER_FILES)):
            tokenizer = AutoTokenizer.from_pretrained(self.folder, **self.options)
        lacks_template = tokenizer is not None and not tokenizer.chat_template
        needs_processor = for_media or (lacks_template and self.has("chat_template.json"))
        if needs_processor and any(map(self.has, _PROCESSOR_FILES)):
            return AutoProcessor.from_pretrained(self.name, **self.options)
        return tokenizer
