"""Opens the data that a string names: a file, a glob of files, a dataset folder or a Hub id."""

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

# What the data is for, which decides the default split: training, evaluation, or `load_rows`.
Use = Literal["train", "test", "any"]
Split = TypeVar("Split")
_SUFFIXES = (*TEXT_SUFFIXES, ".parquet")
_STRING_OPTIONS = ("config", "split", "revision")
_HELD_OUT_WORDS = r"test(s|ing|mini|set)?|val|valid(ation)?|dev(elopment)?|eval(uation)?|(hold|held)[\W_]?out"
_HELD_OUT = re.compile(rf"(^|[\W_])({_HELD_OUT_WORDS})($|[\W_\d])", re.IGNORECASE)


def parse_location(location: PathLike) -> tuple[str, dict[str, Any]]:
    """Split `owner/name:config=main,split=test,revision=v1,streaming=true` into the name and its options."""
    text = os.fspath(location)
    match = re.fullmatch(r"(.+?):(\w+=.*|streaming(?:,.*)?)", text)
    if not match or os.path.exists(os.path.expanduser(text)):
        return text, {}
    name, entries = match.groups()
    options: dict[str, Any] = {}
    for entry in entries.split(","):
        key, _, value = entry.strip().partition("=")
        if key == "streaming" and value.lower() in ("", "true", "false"):
            options[key] = value.lower() != "false"
        elif key in _STRING_OPTIONS and value and key not in options:
            options[key] = value
        else:
            raise ValueError(f"{text} should look like {name}:config=C,split=S,revision=R,streaming=true.")
    return name, options


def matching_files(name: str) -> list[Path]:
    """Return the file with that name, or else the files that it matches as a glob."""
    path = Path(name).expanduser()
    matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))
    return [match for match in matches if match.is_file()]


def stem(location: PathLike) -> str:
    """Return a short name for a location: its file stem without wildcards, and its config if it has one."""
    name, options = parse_location(location)
    path = uncompressed_name(Path(name))
    plain = path.stem if path.exists() else re.sub(r"[\W_]*[*?][\W_]*", "-", path.stem).strip("-")
    return "/".join(filter(None, [plain or path.parent.name or "files", options.get("config")]))


def open_location(location: PathLike, argument: str, use: Use, **given: object) -> Part:
    """Open a location as an unnamed part.

    Args:
        location: A path, glob or Hub id, with optional `:key=value` options.
        argument: The name of the user's argument, for errors.
        use: Decides the split if none is named.
        **given: Further options. They must not contradict those in `location`.
    """
    origin = os.fspath(location)
    name, options = parse_location(location)
    for key, value in given.items():
        if value and options.get(key, value) != value:
            raise ValueError(f"{origin} names its {key}, which conflicts with {key}={value!r}. Give one.")
    options = {key: value for key, value in (given | options).items() if value}
    path = Path(name).expanduser()
    files = matching_files(name)
    is_saved = (path / "state.json").exists() or (path / "dataset_dict.json").exists()
    hub_options = sorted(options.keys() - {"split"})
    if (files or is_saved) and hub_options:
        raise ValueError(f"{argument}: {hub_options[0]} is for a Hub id, and {name} is a local path. Drop it.")
    if files:
        loaded: Table | Mapping[str, Part | Table] = {"train": _open_files(files, argument, name)}
    elif is_saved:
        saved = datasets.load_from_disk(str(path))
        loaded = {str(split): rows for split, rows in saved.items()} if isinstance(saved, Mapping) else {"train": saved}
    else:
        loaded = _load_dataset(name, argument, options)
    data = one_split(loaded, origin, use, options.get("split")) if isinstance(loaded, Mapping) else loaded
    if isinstance(data, Part):
        return data
    columns = data.column_names or ()
    renames = {column: column_name(column) for column in columns if column_name(column) not in columns}
    return Part("", data.rename_columns(renames) if renames else data, origin)


def _load_dataset(name: str, argument: str, options: dict[str, Any]) -> Table | Mapping[str, Table]:
    """Load a Hub id or a folder of data files with `datasets.load_dataset`."""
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
    # Line numbers continue from one file to the next. An empty file has the next one's offset, and is replaced by it.
    file_at_offset: dict[int, str] = {}

    def numbered_rows() -> Iterator[tuple[int, dict[str, object]]]:
        last_line = 0
        for file in files:
            offset = last_line
            file_at_offset[offset] = str(file)
            for line, row in read_file(file):
                last_line = offset + line
                yield last_line, row

    rows = FileRows(numbered_rows, origin)
    return Part("", rows, origin, rows.lines, "line", files=list(file_at_offset.items()) if len(files) > 1 else ())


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
    """Return whether a split's name marks it as test or validation data."""
    return bool(_HELD_OUT.search(str(split)))


def one_split(splits: Mapping[str, Split], origin: str, use: Use, wanted: str | None = None) -> Split:
    """Return the `wanted` split, or the default for `use`. A held-out split is trained on only if it is `wanted`."""
    if wanted:
        preferred = [wanted]
    elif use == "test":
        preferred = ["test", "validation"]
    else:
        preferred = ["train"]
    usable = [split for split in splits if not (use == "train" and is_held_out(split))]
    for split in preferred:
        if split in splits:
            unused = [name for name in usable if name != split]
            if use == "train" and not wanted and unused:
                warnings.warn(f"{origin}: of its splits, {split!r} is used and {unused} are not.", stacklevel=2)
            return splits[split]
    if len(usable) == 1 and not wanted:
        return splits[usable[0]]
    raise ValueError(
        f"{origin} has the splits {list(splits)}, but no {preferred[0]!r}. Name one, as in NAME:split=S, or pass it "
        "as a dataset. A file has only the split 'train'."
    )


def training_splits(splits: Mapping[str, Split], origin: str) -> dict[str, Split]:
    """Return the splits of a `DatasetDict` that are not held out, and warn of the others."""
    kept = {name: rows for name, rows in splits.items() if not is_held_out(name)}
    if not kept:
        raise ValueError(f"{origin} has only the held-out splits {list(splits)}. To train on one, pass it alone.")
    if len(kept) < len(splits):
        warnings.warn(f"{origin}: the splits {[n for n in splits if n not in kept]} are held out.", stacklevel=2)
    return kept
