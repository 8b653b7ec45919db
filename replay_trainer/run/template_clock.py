"""A chat template that writes today's date keeps the day on which the run began, so that its rows never change."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from transformers import TrainingArguments

from replay_trainer.data.templates import template_time
from replay_trainer.data.tokenizing import Processor
from replay_trainer.distributed import ranks_of
from replay_trainer.files import PRIVATE_FOLDER, read_stored, stored_json, write_atomically
from replay_trainer.training.state import read_state

CLOCK_FILE, FORMAT_VERSION = "clock.json", 1


def run_time(
    tokenizer: Processor | None, args: TrainingArguments, known: str | None, shared: Path | None
) -> str | None:
    """None if the template has no clock. `shared` is a folder that several runs have in common. All ranks call it."""
    if (now := template_time(tokenizer)) is None:
        return None
    folders, ranks = [Path(args.output_dir or "", PRIVATE_FOLDER), *([shared] if shared else [])], ranks_of(args)
    time = ranks.gather(known or next(filter(None, _stored_times(args, folders)), now))[0]
    with ranks.together():
        for place, folder in enumerate(folders) if args.should_save else ():
            if place == 0 or not (folder / CLOCK_FILE).exists():
                write_atomically(folder / CLOCK_FILE, stored_json("clock", FORMAT_VERSION, {"time": time}))
    return time


def _stored_times(args: TrainingArguments, folders: list[Path]) -> Iterator[str | None]:
    """What must match comes first. A file that cannot be read is refused later, by whatever needs it."""
    named = [Path(args.resume_from_checkpoint)] if isinstance(args.resume_from_checkpoint, str) else []
    for checkpoint in named + sorted(folders[0].parent.glob("checkpoint-*"), key=lambda path: -path.stat().st_mtime):
        with suppress(OSError, ValueError):
            yield read_state(checkpoint).get("template_time")
    for folder in folders:
        with suppress(OSError, ValueError):
            yield read_stored(folder / CLOCK_FILE, "clock", FORMAT_VERSION)["time"]
