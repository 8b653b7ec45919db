"""`replay_dataset="self"` in a trainer: how many rows to write, and with what model."""

import math
import os
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from replay_trainer.config import ReplayConfig
from replay_trainer.data.loading import is_collection
from replay_trainer.data.overlap import OverlapIndex
from replay_trainer.data.rows import Part, is_stream
from replay_trainer.distributed import training_ranks
from replay_trainer.distributed.copies import precision, ready_to_score
from replay_trainer.files import PRIVATE_FOLDER, json_lines, write_atomically
from replay_trainer.methods.self_replay import Writer
from replay_trainer.scoring.generation import end_tokens
from replay_trainer.scoring.sampling import Sampler, sample_cache
from replay_trainer.scoring.weights import settings_digest, start_digest
from replay_trainer.trainers.mixing import data_seed, run_encoder

SELF = "self"
_FEWEST_ROWS, _MOST_ROWS = 64, 4096


def without_self(data: Any) -> tuple[Any, str | None]:
    """The rest of a `replay_dataset`, and the name of the source that the model is to write, if it has one."""

    def is_self(entry: Any) -> bool:
        return isinstance(entry, str) and entry.strip().lower() == SELF and not os.path.isfile(entry)

    if isinstance(data, Mapping) and (names := [name for name, entry in data.items() if is_self(entry)]):
        if len(names) > 1:
            raise ValueError(f"replay_dataset has 'self' under {names}. Name it once.")
        return {name: entry for name, entry in data.items() if name != names[0]} or None, str(names[0])
    if is_collection(data) and any(map(is_self, data)):
        return [entry for entry in data if not is_self(entry)] or None, SELF
    return (None, SELF) if is_self(data) else (data, None)


def rows_to_write(trainer: Any, ratio: float) -> int:
    """As many as the run will draw, within limits."""
    args, new = trainer.args, trainer.train_dataset
    if args.max_steps > 0 or new is None or is_stream(new):
        rows = args.max_steps * args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    else:
        rows = args.num_train_epochs * len(new) / (1 - ratio)
    return min(max(math.ceil(rows * ratio), _FEWEST_ROWS), _MOST_ROWS)


def written_part(
    trainer: Any, name: str, config: ReplayConfig, prompts: Any, wanted: int, held_out: OverlapIndex | None
) -> Part:
    args, model, ranks = trainer.args, trainer.model, training_ranks(trainer.accelerator)
    encoder, folder = run_encoder(trainer), Path(args.output_dir, PRIVATE_FOLDER)
    writer = Writer(encoder, config, prompts, data_seed(args))
    weights, decoding = (
        [start_digest(model), precision(trainer)],
        [end_tokens(model, encoder.tokenizer), encoder.tokenizer.get_vocab()],
    )
    cache = sample_cache(folder, args.should_save).within([*weights, settings_digest(model), decoding], weights)
    with ExitStack() as stack, trainer.accelerator.autocast():
        sampler = Sampler(lambda: stack.enter_context(ready_to_score(model, trainer)), encoder, config, ranks, cache)
        rows = writer.write(wanted, sampler, held_out, ranks.index == 0 and not args.disable_tqdm)
    if args.should_save:
        write_atomically(folder / "self_replay.jsonl", json_lines(rows))
    if len(rows) < wanted and ranks.index == 0:
        warnings.warn(f"The model wrote {len(rows)} of {wanted} rows. Dropped: {dict(writer.dropped)}.", stacklevel=2)
    return Part(name, rows, "the model's own rows")
