"""The starting model, for distillation: with its adapter off, as a frozen copy, or as stored outputs."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from tqdm.auto import tqdm

from replay_trainer.cache import Arrays, Cache
from replay_trainer.data.batching import Order, Pass
from replay_trainer.data.plan import Draw
from replay_trainer.data.sources import Source
from replay_trainer.distributed.copies import has_engine, never_run, precision, ready_to_score, whole_copy
from replay_trainer.files import PRIVATE_FOLDER, digest
from replay_trainer.methods.distillation import TopTokens
from replay_trainer.methods.lora import adapter_off, has_fresh_adapter
from replay_trainer.scoped import evaluating, private_rng
from replay_trainer.scoring.logits import Logits
from replay_trainer.scoring.outputs import Batch, OutputReader
from replay_trainer.scoring.weights import settings_digest
from replay_trainer.trainers import upstream
from replay_trainer.trainers.mixing import Mixer

_ROWS_IN_A_FILE = 128


class LiveTeacher:
    """A fresh adapter is switched off to teach. Any other model is copied, sharing the weights that are frozen."""

    def __init__(self, model: Any, trainer: Any) -> None:
        self.trainer, self._is_copy = trainer, not has_fresh_adapter(model)
        self.name = "a frozen copy" if self._is_copy else "the model with its adapter off"
        shares = not has_engine(trainer)
        self._kept = whole_copy(model, share_frozen=shares).requires_grad_(False) if self._is_copy else model

    @contextmanager
    def ready(self) -> Iterator[None]:
        """For one run of training."""
        self._reader: OutputReader | None = None
        with ready_to_score(self._kept, self.trainer) if self._is_copy else nullcontext(self._kept) as self._model:
            yield
        self._model = self._reader = None

    def outputs(self, batch: Pass, inputs: Batch) -> Logits | TopTokens:
        with evaluating(self._model), nullcontext() if self._is_copy else adapter_off(self._model):
            if self._reader is None:
                with never_run(self.trainer.model) if self._is_copy else nullcontext():
                    self._reader = OutputReader(self._model, inputs)
                    return self._reader.read(inputs)
            return self._reader.read(inputs)


class StoredOutputs:
    """The likeliest tokens for every row that the run will draw, in files that are named for what they depend on."""

    def __init__(self, model: Any, mixer: Mixer, draws: list[Draw], count: int, weights: str) -> None:
        self.name, self.mixer, self.count = f"its top {count} outputs, stored", mixer, count
        self._places: dict[Draw, tuple[Path, slice, int]] = {}
        self._reader: OutputReader | None = None
        trainer, ranks, batcher = mixer.trainer, mixer.ranks, mixer.batcher()
        folder, settings = Path(trainer.args.output_dir, PRIVATE_FOLDER, "teacher"), settings_digest(model)
        cache: Cache[Arrays] = Cache(folder, "teacher", may_write=trainer.args.local_process_index == 0)
        hidden = ranks.index > 0 or trainer.args.disable_tqdm
        bar = tqdm(desc="Storing the teacher's outputs", total=len(draws), unit=" rows", disable=hidden, leave=False)
        with ExitStack() as stack, bar:
            for start in range(0, len(draws), _ROWS_IN_A_FILE):
                chunk = draws[start : start + _ROWS_IN_A_FILE]
                streamed = batcher.streamed(chunk)
                # One row to a pass, so that what is stored does not depend on the batch's shape.
                rows = batcher[[Order([draw], streamed, False) for draw in chunk]]
                key = [weights, precision(trainer), count, [dict(row.inputs) for row in rows]]
                arrays = cache.get([*key, settings], formerly=key)
                if any(ranks.gather(arrays is None)) or arrays is None:
                    cache.put([*key, settings], arrays := self._computed(rows, model, stack))
                    trainer.accelerator.wait_for_everyone()
                for row, (first, end) in zip(rows, pairwise(arrays["ends"].tolist()), strict=True):
                    self._places[row.draws[0]] = cache.path([*key, settings]), slice(first, end), row.tokens[0]
                bar.update(len(chunk))
        self._reader = None

    def _computed(self, rows: list[Pass], model: Any, stack: ExitStack) -> Arrays:
        trainer, ranks = self.mixer.trainer, self.mixer.ranks
        if self._reader is None:
            ready = stack.enter_context(ready_to_score(model, trainer))
            self._reader = OutputReader(ready, upstream.on_device(trainer, rows[0].inputs))
        reader = self._reader

        def top(row: Pass) -> Any:
            return TopTokens.of(reader.read(upstream.on_device(trainer, row.inputs)), self.count).arrays()

        with evaluating(reader.model), trainer.accelerator.autocast():
            tops = ranks.map(top, rows)
        arrays = dict(zip(TopTokens._fields, map(np.concatenate, zip(*tops, strict=True)), strict=True))
        return arrays | {"ends": np.cumsum([0, *(len(ids) for ids, *_ in tops)])}

    def outputs(self, batch: Pass, inputs: Batch) -> Logits | TopTokens:
        rows = []
        for draw, tokens in zip(batch.draws, batch.tokens, strict=True):
            path, span, stored = self._places.get(draw, (Path(), None, None))
            if stored != tokens:
                raise RuntimeError(
                    f"Row {draw.row} of {self.mixer.sources[draw.source].name!r} has no stored outputs: the rows or "
                    "the length of the run have changed. Make a new trainer, or drop teacher_top_k."
                )
            with safe_open(path, "pt") as file:
                rows.append([file.get_slice(name)[span] for name in TopTokens._fields])
        return TopTokens(*(torch.cat(column).to(self.mixer.trainer.args.device) for column in zip(*rows, strict=True)))


def check_rows_repeat(sources: list[Source], setting: str) -> None:
    """Stored outputs belong to one reading of a row."""
    for source in sources:
        readings: list[Mapping[str, Any]] = []
        for seed in range(2):
            with private_rng(seed):
                readings.append(dict(source.collator(source.sample()[:8])))
        if digest(readings[0]) != digest(readings[1]):
            raise ValueError(
                f"{setting} stores each row's outputs once, but the rows of {source.name!r} are masked or "
                f"augmented at random. Drop {setting}."
            )
