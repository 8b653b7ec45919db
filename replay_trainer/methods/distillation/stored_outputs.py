"""Reads a teacher's precomputed top-k outputs: from files written before training, or from a replay buffer."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, cast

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

_ROWS_PER_FILE = 128


class _RowLocation(NamedTuple):
    """A row's file, the span of its outputs in that file, and its number of labelled tokens."""

    path: Path
    span: slice
    tokens: int


class StoredOutputs:
    """Computes the teacher's top-k outputs for every row that the run will draw, and caches them on disk.

    Args:
        model: The teacher.
        policy: The run's mixer, which collates the rows.
        draws: The rows to store outputs for.
        top_k: How many of the likeliest tokens to store at each position.
        weights_digest: A hash of the teacher's weights, for the cache's keys.
    """

    def __init__(
        self, model: torch.nn.Module, policy: FixedReplay, draws: list[Draw], top_k: int, weights_digest: str
    ) -> None:
        self.policy = policy
        self.top_k = top_k
        self._locations: dict[Draw, _RowLocation] = {}
        self._reader: OutputReader | None = None
        backend = policy.backend
        batcher = policy.batcher()
        settings = settings_digest(model)
        folder = backend.private_folder / "teacher"
        cache: Cache[Arrays] = Cache(folder, "teacher", may_write=backend.args.local_process_index == 0)
        is_quiet = not backend.shows_progress
        bar = tqdm(desc="Storing the teacher's outputs", total=len(draws), unit=" rows", disable=is_quiet, leave=False)
        with ExitStack() as stack, bar:
            for start in range(0, len(draws), _ROWS_PER_FILE):
                chunk = draws[start : start + _ROWS_PER_FILE]
                streamed = batcher.streamed(chunk)
                # One row per pass, so that what is stored does not depend on the batch's shape.
                rows = batcher[[PassRows([draw], streamed, False) for draw in chunk]]
                key = [weights_digest, backend.engine.precision, top_k, [dict(row.inputs) for row in rows], settings]
                arrays = cache.get(key)
                if any(policy.ranks.gather(arrays is None)) or arrays is None:
                    arrays = self._compute(rows, model, stack)
                    cache.put(key, arrays)
                    backend.engine.wait_for_all()
                for row, (first, end) in zip(rows, pairwise(arrays["ends"].tolist()), strict=True):
                    self._locations[row.draws[0]] = _RowLocation(cache.path(key), slice(first, end), row.tokens[0])
                bar.update(len(chunk))
        self._reader = None

    def _compute(self, rows: list[ForwardPass], model: torch.nn.Module, stack: ExitStack) -> Arrays:
        """Return the rows' `TopTokens` fields, concatenated, and under "ends" the boundaries between the rows.

        The model is prepared only at the first cache miss, and stays prepared until `stack` closes.
        """
        backend = self.policy.backend
        if self._reader is None:
            teacher = stack.enter_context(backend.engine.ready_to_score(model))
            self._reader = OutputReader(teacher, backend.on_device(rows[0].inputs))
        reader = self._reader

        def top_tokens(row: ForwardPass) -> Outputs:
            return reader.top_tokens(backend.on_device(row.inputs), self.top_k).arrays()

        with evaluating(reader.model), backend.engine.autocast():
            row_outputs = self.policy.ranks.map(top_tokens, rows)
        columns = zip(*row_outputs, strict=True)
        arrays = {name: np.concatenate(column) for name, column in zip(TopTokens._fields, columns, strict=True)}
        lengths = [len(ids) for ids, *_ in row_outputs]
        return arrays | {"ends": np.cumsum([0, *lengths])}

    def outputs(self, batch: ForwardPass) -> TopTokens:
        """Return the stored outputs of a pass's rows, on the training device."""
        rows = []
        for draw, tokens in zip(batch.draws, batch.tokens, strict=True):
            location = self._locations.get(draw)
            if location is None or location.tokens != tokens:
                raise RuntimeError(
                    f"Row {draw.row} of {self.policy.sources[draw.source].name!r} has no stored outputs: the rows or "
                    "the length of the run have changed. Make a new trainer, or drop teacher_top_k."
                )
            with safe_open(location.path, "pt") as file:
                rows.append([file.get_slice(name)[location.span] for name in TopTokens._fields])
        device = self.policy.backend.args.device
        return TopTokens(*(torch.cat(column).to(device) for column in zip(*rows, strict=True)))


def buffered_outputs(batch: ForwardPass, sources: Sequence[Source], device: torch.device) -> TopTokens:
    """Return the outputs that buffers stored with a pass's rows. All of its rows must come from buffers."""
    rows = []
    for draw, tokens in zip(batch.draws, batch.tokens, strict=True):
        outputs = cast(BufferRows, sources[draw.source].rows).entries[draw.row].outputs
        if outputs is None or (len(outputs[0]) != tokens and not batch.inputs["labels"].is_floating_point()):
            raise RuntimeError(
                f"The outputs stored for a row of {sources[draw.source].name!r} do not fit its labels. Replay a buffer "
                "with the collator that filled it, and add no rows of your own to one that has top_k."
            )
        rows.append(outputs)
    # Rows from before a classifier grew have fewer classes. They repeat their last one, which changes nothing.
    width = max(ids.shape[1] for ids, *_ in rows)

    def pad(array: np.ndarray) -> np.ndarray:
        return np.pad(array, [(0, 0), (0, width - array.shape[1])], "edge")

    padded = [(pad(ids), pad(log_probs), rest) for ids, log_probs, rest in rows]
    return TopTokens(*(torch.from_numpy(np.concatenate(column)).to(device) for column in zip(*padded, strict=True)))
