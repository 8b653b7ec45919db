"""A chat template that writes today's date keeps the day on which the run began, so that its rows never change."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from replay_trainer.config import ReplayConfig
from replay_trainer.data.templates import template_time
from replay_trainer.distributed import Ranks
from replay_trainer.files import PRIVATE_FOLDER, read_stored, stored_json, write_atomically
from replay_trainer.methods.trace import Trace
from replay_trainer.trainers.checkpoints import read_state

CLOCK_FILE, FORMAT_VERSION = "clock.json", 1


def run_time(tokenizer: Any, args: Any, config: ReplayConfig, shared: Path | None = None) -> str | None:
    """None if the template has no clock. `shared` is a folder that several runs have in common. All ranks call it."""
    if (now := template_time(tokenizer)) is None:
        return None
    cache = shared or getattr(config, "reference_cache_dir", None)
    folders = [Path(args.output_dir, PRIVATE_FOLDER), *([Path(cache).expanduser()] if cache else [])]
    ranks = Ranks(args.process_index, args.world_size, args.device)
    time = ranks.gather(next(filter(None, _stored_times(args, config, folders)), now))[0]
    with ranks.together():
        for place, folder in enumerate(folders) if args.should_save else ():
            if place == 0 or not (folder / CLOCK_FILE).exists():
                write_atomically(folder / CLOCK_FILE, stored_json("clock", FORMAT_VERSION, {"time": time}))
    return time


def _stored_times(args: Any, config: ReplayConfig, folders: list[Path]) -> Iterator[str | None]:
    """What must match comes first. A file that cannot be read is refused later, by whatever needs it."""
    named = [Path(args.resume_from_checkpoint)] if isinstance(args.resume_from_checkpoint, str) else []
    with suppress(OSError, ValueError):
        if trace := getattr(config, "selection_trace", None):
            yield Trace.load(trace).template_time
    for checkpoint in named + sorted(
        Path(args.output_dir).glob("checkpoint-*"), key=lambda path: -path.stat().st_mtime
    ):
        with suppress(OSError, ValueError):
            yield read_state(checkpoint).get("template_time")
    for folder in folders:
        with suppress(OSError, ValueError):
            yield read_stored(folder / CLOCK_FILE, "clock", FORMAT_VERSION)["time"]
