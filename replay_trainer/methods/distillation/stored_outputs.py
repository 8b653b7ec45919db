"""A teacher's likeliest tokens that were kept beforehand: in files for a run's rows, or in a buffer beside its own."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import cast

import numpy as np
import torch
from safetensors import safe_open
from tqdm.auto import tqdm

from replay_trainer.cache import Arrays, Cache
from replay_trainer.data.batching import ForwardPass, PassRows
from replay_trainer.data.mixing import Draw
from replay_trainer.data.sources import Source
from replay_trainer.inference.logits import TopTokens
from replay_trainer.inference.outputs import OutputReader
from replay_trainer.models.checksums import settings_digest
from replay_trainer.replay.buffer import BufferRows, Outputs
from replay_trainer.replay.fixed import FixedReplay
from replay_trainer.scoped import evaluating

_ROWS_IN_A_FILE = 128


class StoredOutputs:
    """The likeliest tokens for every row that the run will draw, in files that are named for what they depend on."""

    def __init__(
        self, model: torch.nn.Module, policy: FixedReplay, draws: list[Draw], count: int, weights: str
    ) -> None:
        self.policy, self.count = policy, count
        self._places: dict[Draw, tuple[Path, slice, int]] = {}
        self._reader: OutputReader | None = None
        backend, ranks, batcher = policy.backend, policy.ranks, policy.batcher()
        folder, settings = backend.private_folder / "teacher", settings_digest(model)
        cache: Cache[Arrays] = Cache(folder, "teacher", may_write=backend.args.local_process_index == 0)
        hidden = not backend.shows_progress
        bar = tqdm(desc="Storing the teacher's outputs", total=len(draws), unit=" rows", disable=hidden, leave=False)
        with ExitStack() as stack, bar:
            for start in range(0, len(draws), _ROWS_IN_A_FILE):
                chunk = draws[start : start + _ROWS_IN_A_FILE]
                streamed = batcher.streamed(chunk)
                # One row to a pass, so that what is stored does not depend on the batch's shape.
                rows = batcher[[PassRows([draw], streamed, False) for draw in chunk]]
                key = [weights, backend.engine.precision, count, [dict(row.inputs) for row in rows], settings]
                arrays = cache.get(key)
                if any(ranks.gather(arrays is None)) or arrays is None:
                    cache.put(key, arrays := self._computed(rows, model, stack))
                    backend.engine.wait_for_all()
                for row, (first, end) in zip(rows, pairwise(arrays["ends"].tolist()), strict=True):
                    self._places[row.draws[0]] = cache.path(key), slice(first, end), row.tokens[0]
                bar.update(len(chunk))
        self._reader = None

    def _computed(self, rows: list[ForwardPass], model: torch.nn.Module, stack: ExitStack) -> Arrays:
        backend, ranks = self.policy.backend, self.policy.ranks
        if self._reader is None:
            ready = stack.enter_context(backend.engine.ready_to_score(model))
            self._reader = OutputReader(ready, backend.on_device(rows[0].inputs))
        reader = self._reader

        def top(row: ForwardPass) -> Outputs:
            return reader.top_tokens(backend.on_device(row.inputs), self.count).arrays()

        with evaluating(reader.model), backend.engine.autocast():
            tops = ranks.map(top, rows)
        arrays = dict(zip(TopTokens._fields, map(np.concatenate, zip(*tops, strict=True)), strict=True))
        return arrays | {"ends": np.cumsum([0, *(len(ids) for ids, *_ in tops)])}

    def outputs(self, batch: ForwardPass) -> TopTokens:
        rows = []
        for draw, tokens in zip(batch.draws, batch.tokens, strict=True):
            path, span, stored = self._places.get(draw, (Path(), None, None))
            if stored != tokens:
                raise RuntimeError(
                    f"Row {draw.row} of {self.policy.sources[draw.source].name!r} has no stored outputs: the rows or "
                    "the length of the run have changed. Make a new trainer, or drop teacher_top_k."
                )
            with safe_open(path, "pt") as file:
                rows.append([file.get_slice(name)[span] for name in TopTokens._fields])
        return TopTokens(*(torch.cat(column).to(self.policy.backend.args.device) for column in zip(*rows, strict=True)))


def buffered_outputs(batch: ForwardPass, sources: Sequence[Source], device: torch.device) -> TopTokens:
    """Of a pass whose rows all come from buffers."""
    rows = []
    for draw, tokens in zip(batch.draws, batch.tokens, strict=True):
        outputs = cast(BufferRows, sources[draw.source].rows).entries[draw.row].outputs
        if outputs is None or (len(outputs[0]) != tokens and not batch.inputs["labels"].is_floating_point()):
            raise RuntimeError(
                f"The outputs stored for a row of {sources[draw.source].name!r} do not fit its labels. Replay a buffer "
                "with the collator that filled it, and add no rows of your own to one that has top_k."
            )
        rows.append(outputs)
    # Rows from before a classifier grew have fewer outcomes. Naming one twice changes nothing.
    width = max(ids.shape[1] for ids, *_ in rows)
    wide = [[np.pad(part, [(0, 0), (0, width - part.shape[1])], "edge") for part in row[:2]] + [row[2]] for row in rows]
    return TopTokens(*(torch.from_numpy(np.concatenate(parts)).to(device) for parts in zip(*wide, strict=True)))
