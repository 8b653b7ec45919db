"""Rows that stand for what the model knew: those that the user gave, and those that the model writes."""

import math
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path

import datasets
import numpy as np

from replay_trainer.config.replay import DEFAULT_REPLAY_RATIO, ReplaySettings
from replay_trainer.config.settings import OLD_ROWS, REPLAY, REPLAY_OR_OLD_ROWS, SELF_REPLAY
from replay_trainer.config.values import NumbersByName
from replay_trainer.data.columns import Row
from replay_trainer.data.layouts import standard_row, to_trl_format
from replay_trainer.data.loading import check_distinct, is_collection, load_parts, with_public_names
from replay_trainer.data.media import has_media
from replay_trainer.data.mixing import source_shares
from replay_trainer.data.overlap import OverlapIndex
from replay_trainer.data.processing import MediaCollator
from replay_trainer.data.rows import Part, can_be_read_twice, each_row, select_rows, size_of
from replay_trainer.data.sources import Source, Stream
from replay_trainer.data.standardizing import standardize_part, training_layout
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.evaluate.slices import Slice
from replay_trainer.evaluate.suite import Suite
from replay_trainer.files import json_lines, write_atomically
from replay_trainer.inference.generation import end_tokens
from replay_trainer.models.checksums import parameters_digest, settings_digest
from replay_trainer.replay.buffer import ReplayBuffer
from replay_trainer.replay.sampling import Sampler, sample_cache
from replay_trainer.replay.self_replay import Exchange, SelfReplayWriter, first_exchanges, in_one_format, load_prompts
from replay_trainer.scoped import private_rng
from replay_trainer.training.backend import TrainerBackend
from replay_trainer.training.policy import BatchPolicy

SELF = "self"
_FEWEST_WRITTEN, _MOST_WRITTEN = 64, 4096
_HELD_OUT_ROWS, _NEAR_PROMPTS = 16, 1000


def without_self(data: object) -> tuple[object, str | None]:
    """The rest of a `replay_dataset`, and the name of the source that the model is to write, if it has one."""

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
        REPLAY_OR_OLD_ROWS: replay_dataset is not None or bool(old_rows),
        SELF_REPLAY: any(without_self(data)[1] for data in (replay_dataset, *old_rows)),
    }


def new_exchanges(backend: TrainerBackend, most: int = _NEAR_PROMPTS) -> list[Exchange]:
    """Of a sample of the new rows, if those are text that can be read twice."""
    rows = backend.given_new_rows
    if rows is None or isinstance(rows, Mapping) or not can_be_read_twice(rows):
        return []
    if size := size_of(rows):  # A file may be sorted by subject.
        rows = select_rows(rows, np.unique(np.linspace(0, size - 1, most).astype(int)))
    each = map(_exchanges_in, islice(each_row(rows), most))
    first = next(each, [])  # Without one, the rest are left unread. Images load slowly.
    return first and [*first, *chain.from_iterable(each)]


def _exchanges_in(row: Row) -> list[Exchange]:
    with suppress(ValueError):  # The new rows are the trainer's to read, and to refuse.
        if isinstance(row, Mapping) and not has_media(found := standard_row(row)):
            return first_exchanges([found])
    return []


def public_names(config: ReplaySettings, slices: Sequence[Slice]) -> list[str]:
    """The names that the user has given to sources or slices, and so expects to see in the card."""
    weights = config.replay_source_weights
    return [*(weights if isinstance(weights, Mapping) else ()), *(found.data.name for found in slices)]


class ReplayData:
    """One argument's parts, read before any model loads. `own_source` names one that the model is still to write.

    Only those values of a `source` column that are in `public` become names.
    """

    def __init__(self, data: object, argument: str, weights: NumbersByName = None, public: Iterable[str] = ()) -> None:
        rest, self.own_source = without_self(data)
        name = "replay" if argument == "replay_dataset" else argument
        self.parts = [] if rest is None else with_public_names(load_parts(rest, argument, "source", name), public)
        parts = self.parts + ([Part(self.own_source, [{}], "the model's own rows")] if self.own_source else [])
        if data is not None:
            check_distinct(parts, argument)
        shares = source_shares({part.name: size_of(part.rows) for part in parts}, weights)
        self.used = [part.name for part, share in zip(parts, shares, strict=True) if share]
        self.weights = weights


class ReplayRows:
    """`parts` and `sources` are what is mixed into training. At a ratio of 0 a method may still use the rows."""

    def __init__(self, config: ReplaySettings, replay_dataset: object, slices: Sequence[Slice]) -> None:
        config.check_data(data_given(config, replay_dataset))
        self.is_given = replay_dataset is not None
        self.source_weights = config.replay_source_weights
        self._config, is_buffer = config, isinstance(replay_dataset, ReplayBuffer)
        data, weights = None if is_buffer else replay_dataset, config.replay_source_weights
        self._given = ReplayData(data, "replay_dataset", weights, public_names(config, slices))
        self.own_source = self._given.own_source
        self.renamed = {part.cell: part.name for part in self._given.parts if part.cell and part.cell != part.name}
        self._prompts = None if config.self_replay_prompts is None else load_prompts(config.self_replay_prompts)
        self.ratio = DEFAULT_REPLAY_RATIO if config.replay_ratio is None else float(config.replay_ratio)
        self.ratio *= is_buffer or bool(self._given.used)
        self.replayed = self._given.used if self.ratio else []
        self.parts: list[Part] = []
        self.sources: list[Source] = []
        self.to_write: int | None = None  # Of the model's own rows. `written` is less if some were unusable.
        self.written: int | None = None
        self.held_out: Source | None = None  # Self-replay rows that are never trained on.
        self._unmixed: dict[int, tuple[list[Source], list[float]]] = {}

    def attach(self, backend: TrainerBackend, held_out: Suite | None) -> None:
        """With the trainer that tokenizes the rows, and the items that written ones must not resemble."""
        self._backend, self._held_out = backend, held_out
        self.parts = self._laid_out(self._given) if self.ratio else []

    def prepare(self, holds_out_rows: bool) -> None:
        """Write the self-replay rows, and tokenize all the sources."""
        if self.ratio and (name := self._given.own_source):
            spare = min(_HELD_OUT_ROWS, self._config.self_replay_rows or _HELD_OUT_ROWS) * holds_out_rows
            # Without steering, the count must stay the one that earlier releases' checkpoints were trained on.
            share, fewest = (_share_of(name, self._given.weights), spare) if spare else (1.0, _FEWEST_WRITTEN)
            if spare and (pack := self._backend.pack_length):  # What is drawn is then a pack of them.
                share *= max(pack / self._config.value_of("self_replay_length"), 1)
            self.to_write = self._config.self_replay_rows or self.drawn_rows(self.ratio, share, fewest)
            own = self._write(name, self.to_write, spare)
            if spare:
                own, unseen = _split_off(own, spare)
                (self.held_out,) = self._tokenized([unseen])
            self.parts.append(own)
            self.written = size_of(own.rows)
        self.sources = self._tokenized(self.parts)
        for source in self.sources:
            source.is_self_generated = source.name == self._given.own_source

    def replay_sources(self, to_write: int) -> tuple[list[Source], list[float]]:
        """And their shares, whether or not they are mixed in. If not, the model writes about so many of its own."""
        if self.ratio:
            return self.sources, _shares(self.sources, self._given.weights)
        if to_write not in self._unmixed:
            self._unmixed[to_write] = self.sources_of(self._given, to_write)
        return self._unmixed[to_write]

    def sources_of(self, given: ReplayData, to_write: int) -> tuple[list[Source], list[float]]:
        with private_rng(self._backend.args.seed):
            own = [self._write(given.own_source, to_write)] if given.own_source else []
            sources = self._tokenized(self._laid_out(given) + own)
        return sources, _shares(sources, given.weights)

    def drawn_rows(self, ratio: float, share: float = 1.0, fewest: int = _FEWEST_WRITTEN) -> int:
        """That share of the replay rows that the run would draw at that ratio, within the limits on writing them."""
        args, new = self._backend.args, self._backend.trainer.train_dataset
        if self._backend.keeps_own_batches:
            step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
            rows = self._backend.planned_steps() * step / (1 - ratio)
        elif args.max_steps > 0 or new is None or (size := size_of(new)) is None:
            rows = float(args.max_steps * args.train_batch_size * args.gradient_accumulation_steps * args.world_size)
        else:
            rows = args.num_train_epochs * size / (1 - ratio)
        return min(max(math.ceil(rows * ratio * share), fewest), _MOST_WRITTEN)

    def _laid_out(self, given: ReplayData) -> list[Part]:
        if not given.parts:
            return []
        encoder, is_collated, as_new = (
            self._backend.encoder(),
            self._backend.collated_rows(),
            self._backend.as_new_rows(),
        )
        standard = training_layout(encoder)

        def lay_out(row: Row) -> Row:
            return to_trl_format(row, encoder.has_chat_template) if is_collated(row) else standard(as_new(row))

        as_given = self._backend.couples_rows  # Their columns are for its collator, whatever they are called.
        claims = MediaCollator(encoder).handles_part
        return [part if as_given or claims(part) else standardize_part(part, lay_out) for part in given.parts]

    def _tokenized(self, parts: Sequence[Part]) -> list[Source]:
        with _bars_only_if_slow(parts):
            return [self._backend.replay_source(part, self._config.replay_max_length) for part in parts]

    def _writers(self, encoder: Encoder, wanted: int) -> list[tuple[SelfReplayWriter, int]]:
        """And how many rows each is to write."""
        config = self._config
        writer = SelfReplayWriter(encoder, config, self._prompts, self._backend.data_seed)
        if not (near := math.floor(wanted * config.value_of("self_replay_near"))):
            return [(writer, wanted)]
        if not (encoder.kind == "causal" and (new := new_exchanges(self._backend))):
            raise ValueError("self_replay_near needs prompts as text in train_dataset, and a causal model. Drop it.")
        own_weight = config.replay_weight if config.self_replay_weight is None else config.self_replay_weight
        broad = writer.with_task_prefixes(new) if own_weight == 0 and self.ratio else writer
        return [(broad, wanted - near), (writer.near(new), near)]

    def _write(self, name: str, drawn: int, spare: int = 0) -> Part:
        backend, wanted = self._backend, (self._config.self_replay_rows or drawn) + spare
        model, engine, encoder = backend.base_model, backend.engine, backend.encoder()
        writers = self._writers(encoder, wanted)
        weights = [parameters_digest(model), engine.precision]
        decoding = [end_tokens(model, encoder.tokenizer), encoder.tokenizer.get_vocab()]
        cache = sample_cache(backend.private_folder, backend.args.should_save)
        cache = cache.within([*weights, settings_digest(model), decoding])
        held_out: OverlapIndex | None = self._held_out.index() if self._held_out else None
        with ExitStack() as stack, engine.autocast():
            sampler = Sampler(
                lambda: stack.enter_context(engine.ready_to_score(model)), encoder, self._config, backend.ranks, cache
            )
            rows = [
                row for one, count in writers for row in one.write(count, sampler, held_out, backend.shows_progress)
            ]
        rows = in_one_format(rows, encoder)
        if backend.args.should_save:
            write_atomically(backend.private_folder / "self_replay.jsonl", json_lines(rows))
        if len(rows) < wanted and backend.ranks.index == 0:
            warnings.warn(
                f"The model wrote {len(rows)} of {wanted} rows. Dropped: {dict(writers[0][0].dropped)}.", stacklevel=2
            )
        return Part(name, rows, "the model's own rows")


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
    """The rest, and so many rows spread evenly, but at most half."""
    size = size_of(part.rows) or 0
    if size < 2:
        raise ValueError("max_drift holds out some of the model's own rows, and it wrote only one. Drop max_drift.")
    chosen = np.linspace(0, size - 1, min(count, size // 2)).astype(int)
    return part.only(np.setdiff1d(np.arange(size), chosen)), part.only(chosen)


def _shares(sources: Sequence[Source], weights: NumbersByName) -> list[float]:
    return source_shares({source.name: source.known_size for source in sources}, weights) if sources else []


def sampled_rows(sources: Sequence[Source], shares: Sequence[float], count: int, seed: int) -> list[tuple[int, int]]:
    """Each source's share of `count` rows, as (source, row). No row comes twice, and a stream gives its first."""
    rows = []
    for index, (source, share) in enumerate(zip(sources, shares, strict=True)):
        size = wanted = math.ceil(round(share * count, 6))
        if isinstance(source.rows, Stream):
            source.rows[wanted]  # Finds the end of a short stream.
            size = min(source.rows.first_epoch_size or wanted, wanted)
        chosen = np.random.default_rng([seed, index]).choice(
            source.size or size, min(wanted, source.size or size), replace=False
        )
        rows += [(index, int(row)) for row in np.sort(chosen)]
    return rows


@contextmanager
def _bars_only_if_slow(parts: Sequence[Part]) -> Iterator[None]:
    """Each source would otherwise leave four finished progress bars on the screen."""
    hide = datasets.is_progress_bar_enabled() and sum(size_of(part.rows) or 0 for part in parts) < 5000
    if hide:
        datasets.disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            datasets.enable_progress_bars()
