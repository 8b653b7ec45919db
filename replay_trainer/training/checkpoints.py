"""Detecting incomplete checkpoints, and keeping earlier checkpoints until the new one is complete."""

import json
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers.trainer_utils import sort_checkpoints

from replay_trainer.files import (
    PRIVATE_FOLDER,
    PathLike,
    digest,
    read_stored,
    remove_folder,
    stored_json,
    write_atomically,
)
from replay_trainer.training.backend import TrainerBackend

MANIFEST_FILE = "replay_manifest.json"
FORMAT_VERSION = 1
_TRAINER_STATE = "trainer_state.json"  # The last file that Trainer writes.
_TRAINER_UNFINISHED = "checkpoint-is-incomplete.txt"  # Exists while Trainer saves on a signal.
TRAINED_WEIGHTS_FOLDER = f"{PRIVATE_FOLDER}/trained"  # For trained weights that the run could not end with.


def _write_manifest(folder: Path, files: dict[str, int] | None) -> None:
    write_atomically(folder / MANIFEST_FILE, stored_json("manifest", FORMAT_VERSION, {"files": files}))


def fault(folder: Path) -> str | None:
    """Return why a checkpoint is incomplete, or None if it is complete.

    A checkpoint from the stock Trainer has no manifest, so only the last file that Trainer writes is checked.
    """
    has_manifest = (folder / MANIFEST_FILE).exists()
    files = read_stored(folder / MANIFEST_FILE, "manifest", FORMAT_VERSION)["files"] if has_manifest else {}
    if files is None or (folder / _TRAINER_UNFINISHED).exists():
        return "writing it was interrupted"
    for name, size in files.items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if not name.endswith((".json", ".md")) and (folder / name).stat().st_size != size:  # People edit those.
            return f"{name} has another size than it was saved with"
    try:
        json.loads((folder / _TRAINER_STATE).read_bytes())
    except (OSError, ValueError):
        return f"{_TRAINER_STATE} is missing or cut short"
    return None


def marks(folders: Iterable[Path]) -> dict[str, str]:
    """Return a hash of each complete checkpoint by folder name, to tell it from another run's of that name."""
    return {
        folder.name: digest([path.read_text("utf-8") for path in sorted(folder.glob("*_state.json"))])
        for folder in folders
        if fault(folder) is None
    }


def unchanged_checkpoints(checkpoint: Path, marked: dict[str, str]) -> list[Path]:
    """Return the checkpoints in `marked`, a result of `marks`, that are still unchanged next to `checkpoint`."""
    current = marks(checkpoint.parent / name for name in marked)
    return [checkpoint.parent / name for name, mark in marked.items() if current.get(name) == mark]


def resolve_checkpoint(backend: TrainerBackend, wanted: PathLike | bool | None) -> Path | None:
    """Resolve `resume_from_checkpoint` to a complete checkpoint. True means the latest complete on every node."""
    if not wanted:
        return None
    ranks = backend.ranks
    root = backend.output_dir
    if wanted is True:
        numbered = (path for path in root.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name))
        folders = sorted(numbered, key=lambda path: -int(path.name.split("-")[1]))
    else:
        folders = [Path(wanted)]
    for folder in ranks.gather(folders)[0]:
        local_cause = None
        with ranks.together():
            if backend.args.should_save:
                local_cause = fault(folder) if folder.is_dir() else "there is no such folder"
        cause = next(filter(None, ranks.gather(local_cause)), None)
        if cause is None:
            return folder
        if wanted is not True:
            raise ValueError(
                f"Cannot resume from {folder}: {cause}. Pass resume_from_checkpoint=True for the last whole checkpoint."
            )
        if ranks.index == 0:
            warnings.warn(f"{folder} is not whole, and is passed over: {cause}.", stacklevel=3)
    raise ValueError(f"No valid checkpoint found in {root}. Train without resume_from_checkpoint to start afresh.")


@contextmanager
def writing(backend: TrainerBackend, folder: Path) -> Iterator[None]:
    """Wrap the writing of a checkpoint. Its manifest marks it incomplete until every rank has left the block."""
    with backend.ranks.together():
        if backend.args.should_save:
            _write_manifest(folder, None)
    yield
    backend.engine.wait_for_all()
    with backend.ranks.together():
        if backend.args.should_save:
            _write_manifest(folder, _sizes(folder))


def _sizes(folder: Path) -> dict[str, int]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.suffix != ".partial")
    kept = (path for path in paths if path.name not in (MANIFEST_FILE, _TRAINER_UNFINISHED))
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in kept}


def rotate(latest: Path, best: str | None, limit: int) -> None:
    """Delete old checkpoints as Trainer does, but incomplete ones first, and never leaving one half deleted."""
    protected = {latest, Path(best or latest)}
    others = [
        Path(path) for path in sort_checkpoints(str(latest.parent), use_mtime=True) if Path(path) not in protected
    ]
    others.sort(key=lambda path: fault(path) is None)
    keep = max(limit - len(protected), 0)
    for path in others[: max(len(others) - keep, 0)]:
        remove_folder(path)


def resume_error(checkpoint: Path, changed: Iterable[str], alternative: str = "") -> ValueError:
    """Return the error for a run that differs from its checkpoint's in the things that `changed` names."""
    return ValueError(
        f"Cannot resume from {checkpoint}, because these changed: {', '.join(changed)}. Restore them{alternative}."
    )
