"""Loading and tokenizing replay sources: the rows that the user gave, and the rows that the model generates."""

import math
import os
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path

import numpy as np
import torch

from replay_trainer.config.replay import DEFAULT_REPLAY_RATIO, ReplaySettings
from replay_trainer.config.settings import OLD_ROWS, REPLAY, REPLAY_OR_EWC_DATASET, SELF_REPLAY
from replay_trainer.config.values import NumbersByName
from replay_trainer.data.columns import Fields, Row
from replay_trainer.data.layouts import to_trl_format
from replay_trainer.data.loading import check_distinct, is_collection, load_parts, with_public_names
from replay_trainer.data.mixing import source_shares
from replay_trainer.data.overlap import OverlapIndex
from replay_trainer.data.processing import MediaCollator
from replay_trainer.data.rows import Part, size_of, without_progress_bars
from replay_trainer.data.sources import Source, Stream
from replay_trainer.data.standardizing import standardize_part, training_layout
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.evaluate.slices import Slice
from replay_trainer.evaluate.suite import Suite
from replay_trainer.files import json_lines, write_atomically
from replay_trainer.inference.generation import end_tokens
from replay_trainer.models.checksums import parameters_digest, settings_digest
from replay_trainer.models.lora import AdapterSwitch, has_fresh_adapter
from replay_trainer.replay.buffer import ReplayBuffer
from replay_trainer.replay.self_replay.given_prompts import load_prompts, training_exchanges
from replay_trainer.replay.self_replay.sampling import Sampler, sample_cache
from replay_trainer.replay.self_replay.writer import SelfReplayWriter
from replay_trainer.scoped import private_rng
from replay_trainer.training.backend import TrainerBackend
from replay_trainer.training.policy import BatchPolicy

SELF = "self"
WRITTEN_ROWS_FILE = "self_replay.jsonl"
_MIN_GENERATED_ROWS = 64
_MAX_GENERATED_ROWS = 4096
_HELD_OUT_ROWS = 16
_FEWEST_ROWS_FOR_BARS = 5000
_OWN_ROWS = "the model's own rows"


def split_self_source(data: object) -> tuple[object, str | None]:
    """Split `"self"` out of a `replay_dataset`.

    Returns:
        The remaining data or None, and the name of the self-replay source or None.
    """

    def is_self(entry: object) -> bool:
        return isinstance(entry, str) and entry.strip().lower() == SELF and not os.path.isfile(entry)

    if isinstance(data, Mapping) and (names := [name for name, entry in data.items() if is_self(entry)]):
        if len(names) > 1:
            raise ValueError(f"replay_dataset has 'self' under {names}. Name it once.")
        return {name: entry for name, entry in data.items() if name != names[0]} or None, str(names[0])
    if is_collection(data) and any(map(is_self, data)):
        return [entry for entry in data if not is_self(entry)] or None, SELF
    return (None, SELF) if is_self(data) else (data, None)


def data_given(config: ReplaySettings, replay_dataset: object, ignored: Container[str] = ()) -> dict[str, bool]:
    """Return, for each kind of data that a setting may need, whether there is any.

    Args:
        ignored: Names of settings that hold old rows, and that should count as not set.
    """
    old_rows = [getattr(config, name) for name in config.tagged(OLD_ROWS) if name not in ignored]
    return {
        REPLAY: replay_dataset is not None,
        REPLAY_OR_EWC_DATASET: replay_dataset is not None or bool(old_rows),
        SELF_REPLAY: any(split_self_source(data)[1] for data in (replay_dataset, *old_rows)),
    }


def public_names(config: ReplaySettings, slices: Sequence[Slice]) -> list[str]:
    """Return the names that the user gave to sources or slices, and so expects to see in the model card."""
    weights = config.replay_source_weights
    return [*(weights if isinstance(weights, Mapping) else ()), *(slice_.data.name for slice_ in slices)]


class ReplayData:
    """The data of one argument, such as `replay_dataset`, read before any model loads.

    Args:
        argument: The argument's name, for error messages.
        public: The values of a `source` column that may be used as source names.

    Attributes:
        self_replay_name: The name of the self-replay source, which is generated later, or None.
        used: The names of the sources whose share is above 0.
    """

    def __init__(self, data: object, argument: str, weights: NumbersByName = None, public: Iterable[str] = ()) -> None:
        rest, self.self_replay_name = split_self_source(data)
        name = "replay" if argument == "replay_dataset" else argument
        self.parts = [] if rest is None else with_public_names(load_parts(rest, argument, "source", name), public)
        parts = self.parts + ([Part(self.self_replay_name, [{}], _OWN_ROWS)] if self.self_replay_name else [])
        if data is not None:
            check_distinct(parts, argument)
        shares = source_shares({part.name: size_of(part.rows) for part in parts}, weights)
        self.used = [part.name for part, share in zip(parts, shares, strict=True) if share]
        self.weights = weights


class ReplayRows:
    """A run's replay data through its three stages: read, `attach` to a trainer, and `prepare`.

    Attributes:
        parts, sources: The rows mixed into training, before and after tokenizing. Both are empty at a ratio of 0, where
            a method can still get the rows from `replay_sources`.
        prompts: The user's `self_replay_prompts`, once read, or None.
        writing_seconds: The time that the model took to write its rows.
    """

    def __init__(self, config: ReplaySettings, replay_dataset: object, slices: Sequence[Slice]) -> None:
        config.check_data(data_given(config, replay_dataset))
        self.is_given = replay_dataset is not None
        self.source_weights = config.replay_source_weights
        self._config = config
        is_buffer = isinstance(replay_dataset, ReplayBuffer)
        data = None if is_buffer else replay_dataset
        self._given = ReplayData(data, "replay_dataset", self.source_weights, public_names(config, slices))
        self.self_replay_name = self._given.self_replay_name
        self.renamed = {part.cell: part.name for part in self._given.parts if part.cell and part.cell != part.name}
        self.prompts = None if config.self_replay_prompts is None else load_prompts(config.self_replay_prompts)
        self.ratio = DEFAULT_REPLAY_RATIO if config.replay_ratio is None else float(config.replay_ratio)
        if not (is_buffer or self._given.used):
            self.ratio = 0.0
        self.replayed = self._given.used if self.ratio else []
        self.parts: list[Part] = []
        self.sources: list[Source] = []
        self.to_write: int | None = None  # Self-replay rows to generate. `written` is less if some were unusable.
        self.written: int | None = None
        self.held_out: Source | None = None  # Self-replay rows that are never trained on.
        self.writing_seconds = 0.0
        self._generated: list[Fields] = []
        self._unmixed: dict[int, tuple[list[Source], list[float]]] = {}

    def attach(self, backend: TrainerBackend, held_out: Suite | None) -> None:
        """Convert the given rows to the trainer's format.

        Args:
            held_out: The retention suite, whose items the generated rows must not resemble.
        """
        self._backend = backend
        self._retention_suite = held_out
        self.parts = self._standardize(self._given) if self.ratio else []

    def prepare(self, holds_out_rows: bool, written: list[Fields] | None = None) -> None:
        """Generate the self-replay rows, and tokenize all the sources.

        Args:
            holds_out_rows: Whether to set some generated rows aside in `held_out`, to measure drift on.
            written: The rows that the model wrote before the run was interrupted, to use in place of new ones.
        """
        if self.ratio and (name := self._given.self_replay_name):
            if holds_out_rows:
                held_out_count = min(_HELD_OUT_ROWS, self._config.self_replay_rows or _HELD_OUT_ROWS)
                share = _share_of(name, self._given.weights)
                minimum = held_out_count
                if pack_length := self._backend.pack_length:  # Each draw is then a pack of several rows.
                    share *= max(pack_length / self._config.value_of("self_replay_length"), 1)
            else:
                held_out_count = 0
                share = 1.0
                minimum = _MIN_GENERATED_ROWS
            self.to_write = self._config.self_replay_rows or self.drawn_rows(self.ratio, share, minimum)
            self._generated = written or self._generate(self.to_write, held_out_count)
            generated = Part(name, self._generated, _OWN_ROWS)
            if held_out_count:
                generated, held_out = _split_off(generated, held_out_count)
                (self.held_out,) = self._tokenize([held_out])
            self.parts.append(generated)
            self.written = size_of(generated.rows)
        self.sources = self._tokenize(self.parts)
        for source in self.sources:
            source.is_self_generated = source.name == self._given.self_replay_name

    def replay_sources(self, to_write: int) -> tuple[list[Source], list[float]]:
        """Return the replay sources and their shares, whether or not they are mixed into training.

        Args:
            to_write: About how many self-replay rows to generate, if the sources are not mixed in.
        """
        if self.ratio:
            return self.sources, _shares(self.sources, self._given.weights)
        if to_write not in self._unmixed:
            self._unmixed[to_write] = self.sources_of(self._given, to_write)
        return self._unmixed[to_write]

    def sources_of(self, given: ReplayData, to_write: int) -> tuple[list[Source], list[float]]:
        """Return the tokenized sources of `given` and their shares, with about `to_write` rows for `"self"`."""
        with private_rng(self._backend.args.seed):
            name = given.self_replay_name
            generated = [Part(name, self._generate(to_write), _OWN_ROWS)] if name else []
            sources = self._tokenize(self._standardize(given) + generated)
        return sources, _shares(sources, given.weights)

    def drawn_rows(self, ratio: float, share: float = 1.0, fewest: int = _MIN_GENERATED_ROWS) -> int:
        """Return how many rows to generate: `share` of the replay rows that the run would draw at `ratio`.

        The result is at least `fewest`, and at most `_MAX_GENERATED_ROWS`.
        """
        args = self._backend.args
        new = self._backend.trainer.train_dataset
        rows_per_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        if self._backend.keeps_own_batches:
            rows = self._backend.planned_steps() * rows_per_step / (1 - ratio)
        elif args.max_steps > 0 or new is None or (size := size_of(new)) is None:
            rows = args.max_steps * rows_per_step / (1 - ratio if self._config.replay_mode == "added" else 1)
        else:
            rows = args.num_train_epochs * size / (1 - ratio)
        return min(max(math.ceil(rows * ratio * share), fewest), _MAX_GENERATED_ROWS)

    def _standardize(self, given: ReplayData) -> list[Part]:
        if not given.parts:
            return []
        encoder = self._backend.encoder()
        is_collated = self._backend.collator_reads_row()
        as_new = self._backend.row_formatter()
        standard = training_layout(encoder)

        def standardize_row(row: Row) -> Row:
            return to_trl_format(row, encoder.has_chat_template) if is_collated(row) else standard(as_new(row))

        keep_columns = self._backend.couples_rows  # The user's collator reads these columns, whatever their names.
        is_media_part = MediaCollator(encoder).handles_part
        return [
            part if keep_columns or is_media_part(part) else standardize_part(part, standardize_row)
            for part in given.parts
        ]

    def _tokenize(self, parts: Sequence[Part]) -> list[Source]:
        is_small = sum(size_of(part.rows) or 0 for part in parts) < _FEWEST_ROWS_FOR_BARS
        with without_progress_bars() if is_small else nullcontext():  # Each source would leave four on the screen.
            return [self._backend.replay_source(part, self._config.replay_max_length) for part in parts]

    def _writers(self, encoder: Encoder, wanted: int) -> list[tuple[SelfReplayWriter, int]]:
        """Return the self-replay writers, each with its number of the `wanted` rows."""
        config = self._config
        writer = SelfReplayWriter(encoder, config, self.prompts, self._backend.data_seed, config.scope)
        near_count = math.floor(wanted * config.value_of("self_replay_near"))
        if not near_count:
            return [(writer, wanted)]
        exchanges = training_exchanges(self._backend.original_train_rows) if encoder.kind == "causal" else []
        if not exchanges:
            raise ValueError("self_replay_near needs prompts as text in train_dataset, and a causal model. Drop it.")
        loss_weight = config.replay_weight if config.self_replay_weight is None else config.self_replay_weight
        broad = writer.with_task_prefixes(exchanges) if loss_weight == 0 and self.ratio else writer
        return [(broad, wanted - near_count), (writer.near(exchanges), near_count)]

    def _generate(self, count: int, extra: int = 0) -> list[Fields]:
        """Generate `self_replay_rows` rows, or `count` if that is unset, and `extra` more."""
        backend = self._backend
        wanted = (self._config.self_replay_rows or count) + extra
        model = backend.base_model
        engine = backend.engine
        started = time.perf_counter()
        encoder = backend.encoder()
        limits = (self._config.replay_max_length or backend.max_length, encoder.max_length)
        encoder = backend.encoder(min(filter(None, limits), default=None))
        writers = self._writers(encoder, wanted)
        weights = [parameters_digest(model), engine.precision]
        decoding = [end_tokens(model, encoder.tokenizer), encoder.tokenizer.get_vocab()]
        cache = sample_cache(backend.private_folder, backend.args.should_save)
        cache = cache.within([*weights, settings_digest(model), decoding])
        held_out: OverlapIndex | None = self._retention_suite.index() if self._retention_suite else None
        stack = ExitStack()

        def load_model() -> torch.nn.Module:
            is_adapter_idle = has_fresh_adapter(model)  # It would add only zeros, and nearly double the time.
            writer = stack.enter_context(engine.ready_to_score(model))
            if is_adapter_idle:
                stack.enter_context(AdapterSwitch(writer).off())
            return writer

        with stack, engine.autocast():
            sampler = Sampler(load_model, encoder, self._config, backend.ranks, cache)
            rows = [
                row for writer, size in writers for row in writer.write(size, sampler, held_out, backend.shows_progress)
            ]
        self.writing_seconds += time.perf_counter() - started
        self._generated = rows
        if not any(backend.output_dir.glob("checkpoint-*")):  # Or else a resumed run may still need the earlier rows.
            self.save_written()
        if len(rows) < wanted and backend.ranks.index == 0:
            warnings.warn(
                f"The model wrote {len(rows)} of {wanted} rows. Dropped: {dict(writers[0][0].dropped)}.", stacklevel=2
            )
        return rows

    def save_written(self) -> None:
        """Save the rows that the model wrote, if any, for the user to read and for a resumed run."""
        if self._generated and self._backend.args.should_save:
            write_atomically(self._backend.private_folder / WRITTEN_ROWS_FILE, json_lines(self._generated))


class PolicyFactory(ABC):
    """Makes a batch policy other than fixed replay. It exists before any model loads, to refuse bad input early.

    Attributes:
        template_time: The date that a chat template must write, if the policy's rows were chosen on another day.
        shared_folder: A folder that the policy has in common with other runs.
    """

    template_time: str | None = None
    shared_folder: Path | None = None

    @abstractmethod
    def make(self, backend: TrainerBackend, rows: ReplayRows, config: ReplaySettings) -> BatchPolicy: ...


def _share_of(name: str, weights: NumbersByName) -> float:
    return weights[name] / sum(weights.values()) if isinstance(weights, Mapping) else 1.0


def _split_off(part: Part, count: int) -> tuple[Part, Part]:
    """Return the part without `count` evenly spaced rows, and those rows. At most half are split off."""
    size = size_of(part.rows) or 0
    if size < 2:
        raise ValueError("max_drift holds out some of the model's own rows, and it wrote only one. Drop max_drift.")
    chosen = np.linspace(0, size - 1, min(count, size // 2)).astype(int)
    return part.only(np.setdiff1d(np.arange(size), chosen)), part.only(chosen)


def _shares(sources: Sequence[Source], weights: NumbersByName) -> list[float]:
    return source_shares({source.name: source.known_size for source in sources}, weights) if sources else []


def sampled_rows(sources: Sequence[Source], shares: Sequence[float], count: int, seed: int) -> list[tuple[int, int]]:
    """Return each source's share of `count` rows, as (source index, row index) pairs.

    No row is repeated. A stream gives its first rows.
    """
    rows = []
    for index, (source, share) in enumerate(zip(sources, shares, strict=True)):
        size = wanted = math.ceil(round(share * count, 6))
        if isinstance(source.rows, Stream):
            source.rows[wanted]  # Finds the end of a short stream.
            size = min(source.rows.first_epoch_size or wanted, wanted)
        available = source.size or size
        chosen = np.random.default_rng([seed, index]).choice(available, min(wanted, available), replace=False)
        rows += [(index, int(row)) for row in np.sort(chosen)]
    return rows
