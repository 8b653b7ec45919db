"""Pins the date that a chat template writes to the day on which the run began, so that rows never change."""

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


def pin_template_time(
    tokenizer: Processor | None, args: TrainingArguments, known: str | None, shared: Path | None
) -> str | None:
    """Choose and store the time that the chat template is to write. All ranks must call this together.

    Args:
        tokenizer: The tokenizer or processor with the chat template.
        args: The run's arguments, for its `output_dir` and checkpoints.
        known: A time that must be used, if there is one.
        shared: A folder that several runs have in common, so that they all use the same time.

    Returns:
        The time, or None if the template writes no date.
    """
    if (now := template_time(tokenizer)) is None:
        return None
    ranks = ranks_of(args)
    folders = [Path(args.output_dir or "", PRIVATE_FOLDER)]
    if shared:
        folders.append(shared)
    time = known or next(filter(None, _stored_times(args, folders)), now)
    time = ranks.gather(time)[0]
    with ranks.together():
        if args.should_save:
            for index, folder in enumerate(folders):
                if index == 0 or not (folder / CLOCK_FILE).exists():  # The shared folder keeps its first time.
                    write_atomically(folder / CLOCK_FILE, stored_json("clock", FORMAT_VERSION, {"time": time}))
    return time


def _stored_times(args: TrainingArguments, folders: list[Path]) -> Iterator[str | None]:
    """Yield the times that earlier runs stored. Those of checkpoints come first, since a resume must match them.

    A file that cannot be read is skipped here. Whatever needs it raises later.
    """
    named = [Path(args.resume_from_checkpoint)] if isinstance(args.resume_from_checkpoint, str) else []
    for checkpoint in named + sorted(folders[0].parent.glob("checkpoint-*"), key=lambda path: -path.stat().st_mtime):
        with suppress(OSError, ValueError):
            yield read_state(checkpoint).get("template_time")
    for folder in folders:
        with suppress(OSError, ValueError):
            yield read_stored(folder / CLOCK_FILE, "clock", FORMAT_VERSION)["time"]
