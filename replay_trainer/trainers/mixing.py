"""A trainer's new data and replay sources, checked and joined into one loader."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import datasets
import numpy as np
import torch

from replay_trainer.config import ReplayConfig
from replay_trainer.data.batching import Batcher, MixedLoader, Pass, StepSampler, StepShape, labelled_tokens
from replay_trainer.data.buffer import BufferRows, has_outputs
from replay_trainer.data.formats import Encoder, inner_model, is_raw, model_kind
from replay_trainer.data.plan import NEW, Draw, MixingPlan, ReplayCycle, source_shares
from replay_trainer.data.rows import Part, first_row, is_stream, underlying
from replay_trainer.data.sources import MOST_PREPARED_ROWS, Source, Truncation, shuffled_stream, tokenized_source
from replay_trainer.data.templates import tokenizer_at
from replay_trainer.distributed import training_ranks
from replay_trainer.methods.replay import Ledger, ReplayLoss, tally, token_share_warning
from replay_trainer.scoped import private_rng
from replay_trainer.trainers import sft_data, upstream

_OPTIONAL_INPUTS = {"attention_mask", "token_type_ids", "position_ids", "decoder_input_ids"}


@contextmanager
def bars_only_if_slow(parts: Sequence[Part]) -> Iterator[None]:
    """Each source would otherwise leave four finished progress bars on the screen."""
    hide = datasets.is_progress_bar_enabled() and sum(len(p.rows) for p in parts if not is_stream(p.rows)) < 5000
    if hide:
        datasets.disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            datasets.enable_progress_bars()


def data_seed(args: Any) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def run_encoder(trainer: Any, max_length: int | None = None) -> Encoder:
    """For raw rows. Its chat template writes the run's date."""
    tokenizer = tokenizer_at(trainer.processing_class, trainer._replay.template_time)
    return Encoder.for_model(trainer.model, tokenizer, max_length)


def collated_columns(trainer: Any) -> Callable[[Any], bool]:
    """Tells the rows that have the new data's columns, where those are for the user's own collator to tokenize."""
    rows = trainer.train_dataset
    if rows is None or upstream.sft_prepares_rows(trainer) or trainer.args.remove_unused_columns:
        return lambda row: False
    first = dict.fromkeys(getattr(rows, "column_names", None) or ()) if is_stream(rows) or not len(rows) else rows[0]
    columns = first.keys() - {"source", "slice"} if isinstance(first, Mapping) else set()
    return lambda row: (
        bool(columns) and "input_ids" not in columns and isinstance(row, Mapping) and columns <= row.keys()
    )


def replay_source(trainer: Any, part: Part, max_length: int | None, truncations: list[Truncation]) -> Source:
    is_large = (
        isinstance(underlying(part.rows), Sequence | datasets.Dataset)
        and not is_stream(part.rows)
        and len(part.rows) > MOST_PREPARED_ROWS
    )
    if is_large and (upstream.sft_prepares_rows(trainer) or is_raw(first_row(part))):
        source = replay_source(trainer, shuffled_stream(part, data_seed(trainer.args)), max_length, truncations)
        source.corpus_size = len(part.rows)
        return source
    collator = upstream.trimming_collator(trainer)
    if isinstance(part.rows, BufferRows) and not is_raw(first_row(part)):  # A trainer has prepared them before.
        return Source(part.name, part.rows, collator)
    name = f"replay source {part.name!r}"
    if upstream.sft_prepares_rows(trainer):
        args = sft_data.changed(trainer.args, max_length=max_length or trainer.args.max_length)
        preparer = sft_data.Preparer(
            trainer, trainer.processing_class, args, args.packing, name, trainer._replay.template_time
        )
        truncations.append(Truncation(name, args.max_length))
        return Source(part.name, upstream.trimmed(trainer, preparer.replayed(part, truncations[-1])), collator)
    encoder = run_encoder(trainer, max_length)
    if not is_raw(first_row(part)):
        try:
            part = replace(part, rows=upstream.trimmed(trainer, part.rows))
        except ValueError:
            wanted = "'text', 'messages', 'prompt' with 'completion', or the model's inputs"
            raise ValueError(f"{part.origin} needs {wanted}; it has {part.rows.column_names}.") from None
    truncations.append(Truncation(name, encoder.max_length))
    return tokenized_source(part, inner_model(trainer.model), encoder, collator, truncations[-1])


def new_source(trainer: Any) -> Source:
    if trainer.train_dataset is None:
        raise ValueError("replay_dataset is mixed into train_dataset, which is missing. Pass one.")
    rows = upstream.trimmed(trainer, trainer.train_dataset)
    return Source("train_dataset", rows, upstream.trimming_collator(trainer))


class Mixer:
    """Decides which rows each step trains, and with what weight. `sources[NEW]` is the new data."""

    def __init__(
        self,
        trainer: Any,
        replay: Sequence[Source],
        config: ReplayConfig,
        ratio: float | None,
        new: Source | None = None,
    ) -> None:
        """`new` is the trainer's `new_source`, if that has been made: a stream may be readable only once."""
        args = trainer.args
        if not args.dataloader_in_order:
            raise ValueError("Replay keeps the ranks in step by the order of batches. Set dataloader_in_order=True.")
        self.trainer, self.ratio, self.ranks = trainer, ratio, training_ranks(trainer.accelerator)
        self.seed = data_seed(args)
        self.loss = ReplayLoss(
            weight=1.0 if config.replay_weight is None else config.replay_weight,
            separate=config.replay_loss_mean == "separate",
            replay_kl=config.replay_kl_weight or 0.0 if replay else 0.0,
            new_kl=config.lwf_weight,
        )
        self.step_tokens: list[int] = []
        self.causal = model_kind(trainer.model) == "causal"
        self.shares = source_shares({source.name: source.known_size for source in replay}, config.replay_source_weights)
        self.sources = list(replay)
        self.ledger = Ledger(len(replay) + 1)
        self._new_rows: Any = object()
        self._collator = trainer.data_collator
        self.check(new)

    def check(self, new: Source | None = None) -> None:
        """Try the collators before training does. Runs again if the user replaces `train_dataset` or its collator."""
        trainer = self.trainer
        if self._new_rows is trainer.train_dataset and self._collator is trainer.data_collator:
            return
        replay = self.sources[len(self.sources) - len(self.shares) :]
        for source in replay:
            if _bare(source.collator) is self._collator:
                source.collator = upstream.trimming_collator(trainer)
        self._collator = trainer.data_collator
        with private_rng(self.seed):
            new = new or new_source(trainer)
            if new.size is None and trainer.args.max_steps <= 0:
                raise ValueError("train_dataset is a stream, which has no epochs. Set max_steps.")
            if new.size is not None:
                upstream.row_sampler(trainer)
            self.sources, self._new_rows = [new, *replay], trainer.train_dataset
            samples = [source.sample() for source in self.sources]
            batches = [_collated(source, rows[:2]) for source, rows in zip(self.sources, samples, strict=True)]
            for source, batch in zip(replay, batches[1:], strict=True):
                self._check_inputs(source, batch, batches[NEW])
            self.groups = self._groups(samples)
            self._check_tokens([self._mean_tokens(*pair) for pair in zip(self.sources, samples, strict=True)])

    def _check_inputs(self, source: Source, batch: Mapping[str, Any], new: Mapping[str, Any]) -> None:
        main = getattr(inner_model(self.trainer.model), "main_input_name", None)
        needed = {main, "labels", *self.trainer.label_names} if main else new.keys() - _OPTIONAL_INPUTS
        if missing := sorted(key for key in needed if new.get(key) is not None and batch.get(key) is None):
            raise ValueError(
                f"The replay source {source.name!r} lacks {missing}, which train_dataset's batches have. Give its "
                "rows those columns, or make them raw 'text', 'messages', or 'prompt' with 'completion'."
            )

    def _groups(self, samples: list[list[Any]]) -> list[int]:
        """Sources share a forward pass if they have one weight, one set of columns, and collate together."""

        def can_join(first: int, second: int) -> bool:
            if first == NEW and not self.loss.treats_rows_alike:
                return False
            if self.loss.replay_kl and has_outputs(self.sources[first].rows) != has_outputs(self.sources[second].rows):
                return False
            collators = [_bare(self.sources[index].collator) for index in (first, second)]
            columns = [self._columns(index, samples[index][0]) for index in (first, second)]
            if collators[0] != collators[1] or columns[0] != columns[1]:
                return False
            try:
                self.sources[first].collator(samples[first][:2] + samples[second][:2])
            except (ValueError, RuntimeError, TypeError):  # Such as rows padded to two different lengths.
                return False
            return True

        groups: list[int] = []
        for index in range(len(samples)):
            groups.append(next((first for first in dict.fromkeys(groups) if can_join(first, index)), index))
        return groups

    def _columns(self, index: int, row: Any) -> set[str] | None:
        kept = getattr(self.sources[index].collator, "signature_columns", None)
        return {key for key in row if kept is None or key in kept} if isinstance(row, Mapping) else None

    def _mean_tokens(self, source: Source, rows: list[Any]) -> float:
        pairs = [rows[start : start + 2] for start in range(0, len(rows), 2)]
        return sum(sum(labelled_tokens(_collated(source, pair), pair, self.causal)) for pair in pairs) / len(rows)

    def _check_tokens(self, means: list[float]) -> None:
        for source, mean in zip(self.sources, means, strict=True):
            if not mean:
                raise ValueError(
                    f"{source.name!r} has no labelled tokens in the rows sampled from it. Check its labels."
                )
        notice = self.ratio and token_share_warning(self.ratio, means[NEW], float(np.dot(self.shares, means[1:])))
        if notice and not self.loss.separate and self.ranks.index == 0:
            warnings.warn(notice, stacklevel=2)

    @property
    def shape(self) -> StepShape:
        accumulation = self.trainer.args.gradient_accumulation_steps
        return StepShape(upstream.micro_batch_size(self.trainer), accumulation, self.ranks.count, self.ranks.index)

    @property
    def is_half_precision(self) -> bool:
        args, halves = self.trainer.args, (torch.bfloat16, torch.float16)
        return args.bf16 or args.fp16 or any(found.dtype in halves for found in self.trainer.model.parameters())

    def _sampler(self) -> StepSampler:
        self.check()
        plan = MixingPlan(self.new_size(), self.new_order, self.cycle(), self.ratio or 0)
        return StepSampler(plan, self.training_batcher(), self.shape, self.trainer.args.dataloader_drop_last)

    def loader(self) -> MixedLoader:
        sampler = self._sampler()
        return MixedLoader(sampler.batcher, sampler, self.seed, **self.loader_options())

    def drawn_rows(self) -> list[Draw]:
        """Each row that the run will draw, once, in the order that streams give them."""
        sampler, args, rows = self._sampler(), self.trainer.args, self.shape.rows
        in_an_epoch = args.max_steps if sampler.size is None else math.ceil(sampler.size / rows)
        steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * in_an_epoch)
        draws: dict[Draw, None] = {}
        for epoch, done in enumerate(range(0, steps, in_an_epoch)):
            most = min((steps - done) * rows, sampler.size or steps * rows)
            draws |= dict.fromkeys(islice(sampler.plan.draws(epoch), most))
        return list(draws)

    def loader_options(self) -> dict[str, Any]:
        names = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "multiprocessing_context")
        return {name: getattr(self.trainer.args, f"dataloader_{name}") for name in names}

    def batcher(self) -> Batcher:
        return Batcher(self.sources, self.groups, self.causal)

    def training_batcher(self) -> Batcher:
        return self.batcher()

    def cycle(self) -> ReplayCycle:
        return ReplayCycle([source.size for source in self.sources[1:]], self.shares, self.seed)

    def new_size(self) -> int | None:
        return self.sources[NEW].size and len(upstream.row_sampler(self.trainer))

    def new_order(self, epoch: int) -> Iterator[int]:
        if self.sources[NEW].size is None:
            return iter(range(2**62))
        with private_rng(self.seed, epoch):
            return map(int, np.fromiter(upstream.row_sampler(self.trainer), np.int64))

    def micro_batches(self, batches: Iterator[Any], count: int) -> list[list[Pass]]:
        return list(islice(batches, count))

    def next_step(self, batches: Iterator[Any], count: int) -> tuple[list[list[tuple[Pass, float]]], int]:
        """Each pass with the factor on its mean loss, and the step's labelled tokens over all ranks."""
        micro_batches = self.micro_batches(batches, count)
        counts = self.ranks.sum(tally([batch for passes in micro_batches for batch in passes], len(self.sources)))
        self.ledger.counts += counts
        tokens = self.step_tokens = counts[1].tolist()
        # Every engine averages the ranks' gradients, and the shares are meant to add up.
        weighted = [
            [(batch, self.loss.share(batch, tokens) * self.ranks.count) for batch in passes] for passes in micro_batches
        ]
        return weighted, sum(tokens)

    def end_step(self) -> None:
        """For a mixer that changes as it is trained on."""

    def trained(self) -> dict[str, float]:
        sizes = [source.size or source.rows.first_lap_size or source.corpus_size for source in self.sources[1:]]
        return self.ledger.summary(sizes)

    def settings(self) -> dict[str, Any]:
        return {
            "replay_ratio": self.ratio,
            "replay_source_weights": {
                source.name: share for source, share in zip(self.sources[1:], self.shares, strict=True)
            },
            "replay_weight": self.loss.weight,
            "replay_loss_mean": "separate" if self.loss.separate else "pooled",
            **({"replay_kl_weight": self.loss.replay_kl} if self.loss.replay_kl else {}),
            **({"lwf_weight": self.loss.new_kl} if self.loss.new_kl else {}),
        }

    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with its checkpoint to go on from the same row."""
        self.check()
        found = {**self.settings(), "the seed": self.seed, "the order of the sources": [s.name for s in self.sources]}
        if not self.trainer.args.auto_find_batch_size:
            found["the rows in a step"] = self.shape.rows
        return found | {f"the rows of {source.name}": source.fingerprint for source in self.sources}


def _bare(collator: Any) -> Any:
    """Without the wrapper that removes unused columns."""
    return getattr(collator, "data_collator", collator)


def _collated(source: Source, rows: list[Any]) -> Mapping[str, Any]:
    try:
        return source.collator(rows)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        columns = f", which have the columns {list(rows[0])}" if isinstance(rows[0], Mapping) else ""
        raise ValueError(f"The data collator failed on rows of {source.name!r}{columns}: {error!r}") from error
