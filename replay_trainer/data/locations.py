"""Opens what a string names: a file, a glob of files, a dataset folder or a Hub id."""

import glob
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import datasets
from datasets.exceptions import DatasetNotFoundError

from replay_trainer.data.arrow import FileRows
from replay_trainer.data.columns import column_name
from replay_trainer.data.reading import TEXT_SUFFIXES, read_file, uncompressed_name
from replay_trainer.data.rows import Part, Table
from replay_trainer.files import PathLike

# Which split is taken where none is named: for training, for scoring, or for `load_rows`.
Use = Literal["train", "test", "any"]
Split = TypeVar("Split")
_SUFFIXES = (*TEXT_SUFFIXES, ".parquet")
_OPTIONS = ("config", "split", "revision", "streaming")
_HELD_OUT_WORDS = r"test(s|ing|mini|set)?|val|valid(ation)?|dev(elopment)?|eval(uation)?|(hold|held)[\W_]?out"
_HELD_OUT = re.compile(rf"(^|[\W_])({_HELD_OUT_WORDS})($|[\W_\d])", re.IGNORECASE)


def with_options(location: PathLike) -> tuple[str, dict[str, Any]]:
    """`owner/name:config=main,split=test,revision=v1,streaming=true` as the name and its options."""
    text = os.fspath(location)
    found = re.fullmatch(r"(.+?):(\w+=.*|streaming(?:,.*)?)", text)
    if not found or os.path.exists(os.path.expanduser(text)):
        return text, {}
    options: dict[str, Any] = {}
    for key, _, value in (entry.strip().partition("=") for entry in found[2].split(",")):
        if key == "streaming" and value.lower() in ("", "true", "false"):
            options[key] = value.lower() != "false"
        elif key in _OPTIONS[:3] and value and key not in options:
            options[key] = value
        else:
            raise ValueError(f"{text} should look like {found[1]}:config=C,split=S,revision=R,streaming=true.")
    return found[1], options


def matching_files(name: str) -> list[Path]:
    """The file of that name, or else those that it matches as a glob."""
    path = Path(name).expanduser()
    matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))
    return [match for match in matches if match.is_file()]


def stem(location: PathLike) -> str:
    """A name for the data."""
    name, options = with_options(location)
    path = uncompressed_name(Path(name))
    plain = path.stem if path.exists() else re.sub(r"[\W_]*[*?][\W_]*", "-", path.stem).strip("-")
    return "/".join(filter(None, [plain or path.parent.name or "files", options.get("config")]))


def open_location(location: PathLike, argument: str, use: Use, **given: object) -> Part:
    """`given` are options that the location does not name itself."""
    origin, (name, options) = os.fspath(location), with_options(location)
    if twice := [key for key, value in given.items() if value and options.get(key, value) != value]:
        raise ValueError(f"{origin} names its {twice[0]}, and {twice[0]}={given[twice[0]]!r} another. Give one.")
    options = {key: value for key, value in (given | options).items() if value}
    path, files = Path(name).expanduser(), matching_files(name)
    is_saved = (path / "state.json").exists() or (path / "dataset_dict.json").exists()
    if (files or is_saved) and (unused := sorted(options.keys() - {"split"})):
        raise ValueError(f"{argument}: {unused[0]} is for a Hub id, and {name} is read in place. Drop it.")
    if files:
        loaded: Table | Mapping[str, Part | Table] = {"train": _open_files(files, argument, name)}
    elif is_saved:
        saved = datasets.load_from_disk(str(path))
        loaded = {str(split): rows for split, rows in saved.items()} if isinstance(saved, Mapping) else {"train": saved}
    else:
        loaded = _load_dataset(name, argument, options)
    found = one_split(loaded, origin, use, options.get("split")) if isinstance(loaded, Mapping) else loaded
    if isinstance(found, Part):
        return found
    columns = found.column_names or ()
    renames = {column: column_name(column) for column in columns if column_name(column) not in columns}
    return Part("", found.rename_columns(renames) if renames else found, origin)


def _load_dataset(name: str, argument: str, options: dict[str, Any]) -> Table | Mapping[str, Table]:
    path = Path(name).expanduser()
    is_file_name = uncompressed_name(path).suffix.lower() in _SUFFIXES or re.search(r"[*?]", name)
    if not path.is_dir() and (is_file_name or name.startswith(("/", ".", "~")) or name.count("/") != 1):
        raise FileNotFoundError(f"{argument}: there is no file or folder {name}, and a Hub id looks like owner/name.")
    if path.is_dir() and "revision" in options:
        raise ValueError(f"{argument}: {name} is a folder, which has no revisions.")
    keywords = {"name" if key == "config" else key: value for key, value in options.items()}
    try:
        return datasets.load_dataset(str(path) if path.is_dir() else name, **keywords)
    except DatasetNotFoundError as error:
        raise FileNotFoundError(f"{argument}: {name} is not a local path, and: {error}") from None
    except ValueError as error:
        raise ValueError(
            f"{argument}: cannot load {name} with {options or 'no config=C or split=S after a colon'}. {error}"
        ) from None


def _open_files(files: list[Path], argument: str, origin: str) -> Part | Table:
    if all(file.suffix.lower() == ".parquet" for file in files):
        return _open_parquet(files)
    for file in files:
        if uncompressed_name(file).suffix.lower() not in TEXT_SUFFIXES:
            remedy = f"Save it as one of {', '.join(_SUFFIXES)}" if len(files) == 1 else "Match one kind of file"
            raise ValueError(f"{argument}: cannot read {file}. {remedy}.")
    starts: dict[str, int] = {}

    def numbered() -> Iterator[tuple[int, dict[str, object]]]:
        last = 0
        for file in files:
            before = starts[str(file)] = last
            for line, row in read_file(file):
                yield (last := before + line), row

    rows = FileRows(numbered, origin)
    after = {before: file for file, before in starts.items()}  # An empty file makes way for the next.
    return Part("", rows, origin, rows.lines, "line", files=list(after.items()) if len(files) > 1 else ())


def _open_parquet(files: list[Path]) -> datasets.Dataset:
    tables = [datasets.Dataset.from_parquet(glob.escape(str(file))) for file in files]
    try:
        return tables[0] if len(tables) == 1 else datasets.concatenate_datasets(tables)
    except ValueError:
        odd = next(file for file, table in zip(files, tables, strict=True) if table.features != tables[0].features)
        raise ValueError(
            f"The columns of {odd} have other types than those of {files[0]}. Make it a source of its own."
        ) from None


def is_held_out(split: object) -> bool:
    return bool(_HELD_OUT.search(str(split)))


def one_split(splits: Mapping[str, Split], origin: str, use: Use, wanted: str | None = None) -> Split:
    """A split that was held out is never trained on, unless it is asked for by name."""
    preferred = (wanted,) if wanted else ("test", "validation") if use == "test" else ("train",)
    for split in preferred:
        if split in splits:
            if use == "train" and not wanted and (rest := [n for n in splits if n != split and not is_held_out(n)]):
                warnings.warn(f"{origin}: of its splits, {split!r} is used and {rest} are not.", stacklevel=2)
            return splits[split]
    usable = [split for split in splits if not (use == "train" and is_held_out(split))]
    if len(usable) == 1 and not wanted:
        return splits[usable[0]]
    raise ValueError(
        f"{origin} has the splits {list(splits)}, but no {preferred[0]!r}. Name one, as in NAME:split=S, or pass it "
        "as a dataset. A file is one set of rows."
    )


def training_splits(splits: Mapping[str, Split], origin: str) -> dict[str, Split]:
    """Those of a `DatasetDict` that were not held out."""
    kept = {name: rows for name, rows in splits.items() if not is_held_out(name)}
    if not kept:
        raise ValueError(f"{origin} has only the held-out splits {list(splits)}. To train on one, pass it alone.")
    if len(kept) < len(splits):
        warnings.warn(f"{origin}: the splits {[n for n in splits if n not in kept]} are held out.", stacklevel=2)
    return kept
