"""Fixed replay: the new data and the replay sources, checked and joined into one loader."""

import copy
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import cast

import numpy as np

from replay_trainer.config.replay import ReplaySettings
from replay_trainer.data.batching import Batcher, LoaderOptions, MixedLoader, StepSampler, StepShape, labelled_tokens
from replay_trainer.data.columns import Row
from replay_trainer.data.media import MEDIA_INPUTS, check_collator_handles_media, check_media_reaches_model, has_media
from replay_trainer.data.mixing import NEW, Draw, MixingPlan, ReplayCycle, source_shares
from replay_trainer.data.model_kinds import inner_model, model_inputs
from replay_trainer.data.rows import locate_errors
from replay_trainer.data.sources import Inputs, Source, Stream
from replay_trainer.files import Json
from replay_trainer.replay.buffer import has_outputs
from replay_trainer.scoped import private_rng
from replay_trainer.training.backend import TrainerBackend
from replay_trainer.training.policy import MicroBatches, OwnLoaderPolicy
from replay_trainer.training.weighting import ReplayLoss, token_share_warning

_OPTIONAL_INPUTS = {"attention_mask", "token_type_ids", "position_ids", "decoder_input_ids"}


class FixedReplay(OwnLoaderPolicy):
    """Mixes replay rows among the new rows at a fixed ratio, in an order that depends only on the seed.

    Args:
        replay: The replay sources. They follow the new data, `sources[NEW]`, in `sources`.
        ratio: The share of all rows that are replay. None if a subclass chooses the share.
        new: The result of `backend.train_source()`, if it was already called. A stream may be readable only once.
    """

    def __init__(
        self,
        backend: TrainerBackend,
        replay: Sequence[Source],
        config: ReplaySettings,
        ratio: float | None,
        new: Source | None = None,
    ) -> None:
        if self.has_own_loader and not backend.args.dataloader_in_order:
            raise ValueError("Replay needs every rank to read its batches in order. Set dataloader_in_order=True.")
        loss = ReplayLoss(
            weight=1.0 if config.replay_weight is None else config.replay_weight,
            separate=config.replay_loss_mean == "separate",
            replay_kl=(config.replay_kl_weight or 0.0) if replay else 0.0,
            new_kl=config.lwf_weight,
        )
        if config.self_replay_weight is not None:
            self_generated = [index for index, source in enumerate(replay, 1) if source.is_self_generated]
            loss.source_weights = dict.fromkeys(self_generated, config.self_replay_weight)
        super().__init__(backend, len(replay) + 1, loss)
        self.ratio = ratio
        self.seed = backend.data_seed
        self.shares = source_shares({source.name: source.known_size for source in replay}, config.replay_source_weights)
        self.sources = list(replay)
        self._new_rows = object()  # The `train_dataset` that was last checked.
        self._aligns_media = False  # Whether some sources have media inputs and others do not.
        self._collator = backend.trainer.data_collator
        self.check(new)

    def check(self, new: Source | None = None) -> None:
        """Try the collators on sample rows, to fail before training. Reruns if the dataset or collator changes."""
        backend = self.backend
        trainer = self.backend.trainer
        if self._new_rows is trainer.train_dataset and self._collator is trainer.data_collator:
            return
        replay = self.sources[len(self.sources) - len(self.shares) :]
        for source in replay:
            if _unwrap_collator(source.collator) is self._collator:
                source.collator = backend.collator()
        self._collator = trainer.data_collator
        with private_rng(self.seed):
            new = new or backend.train_source()
            if new.size is None and backend.args.max_steps <= 0:
                raise ValueError("train_dataset is a stream, which has no epochs. Set max_steps.")
            if new.size is not None:
                backend.row_order()
            self.sources = [new, *replay]
            self._new_rows = trainer.train_dataset
            samples = [source.sample() for source in self.sources]
            batches = [collated(source, rows[:2]) for source, rows in zip(self.sources, samples, strict=True)]
            for source, batch in zip(replay, batches[1:], strict=True):
                self._check_inputs(source, batch, batches[NEW])
            self._check_media(replay, samples[1:], batches[1:])
            with_media = [has_media_inputs(batch) for batch in batches]
            self._aligns_media = len(set(with_media)) > 1
            for index, rows in enumerate(samples):
                if with_media[index]:  # Media are slow to collate, so keep at most 8 rows.
                    samples[index] = rows[:: math.ceil(len(rows) / 8)]
            self.groups = self._group_sources(samples)
            self._check_tokens([self._mean_tokens(*pair) for pair in zip(self.sources, samples, strict=True)])

    def _check_media(self, replay: Sequence[Source], samples: Sequence[list[Row]], batches: Sequence[Inputs]) -> None:
        for source, rows, batch in zip(replay, samples, batches, strict=True):
            check_media_reaches_model(rows[0], batch, f"The rows of the replay source {source.name!r}")
            with locate_errors(f"the replay source {source.name!r}"):
                check_collator_handles_media(rows[0], batch, model_inputs(self.backend.model))
            # One rank would gather the vision or audio encoder's weights while another skipped it.
            if self.backend.engine.shards_weights and len(set(map(has_media, rows))) > 1:
                raise ValueError(
                    f"The replay source {source.name!r} has rows with images or sounds and rows without, which a "
                    "sharded model cannot train side by side. Give them as two sources."
                )

    def _check_inputs(self, source: Source, batch: Inputs, new: Inputs) -> None:
        """Raise if a replay batch lacks a required model input that the new data's batch has."""
        main = getattr(inner_model(self.backend.model), "main_input_name", None)
        needed = {main, "labels", *self.backend.trainer.label_names} if main else new.keys() - _OPTIONAL_INPUTS
        if missing := sorted(key for key in needed if new.get(key) is not None and batch.get(key) is None):
            raise ValueError(
                f"The replay source {source.name!r} lacks {missing}, which train_dataset's batches have. Give its "
                "rows those columns, or make them raw 'text', 'messages', or 'prompt' with 'completion'."
            )

    def _group_sources(self, samples: list[list[Row]]) -> list[int]:
        """Return, for each source, the index of the first source that it can share a forward pass with.

        Sources can share a pass if they have the same loss weight and columns, and collate together.
        """

        def can_join(first: int, second: int) -> bool:
            if first == NEW and not (self.has_own_loader and self.loss.treats_rows_alike):
                return False
            if self.loss.weight_of(first) != self.loss.weight_of(second):
                return False
            if self.loss.replay_kl and has_outputs(self.sources[first].rows) != has_outputs(self.sources[second].rows):
                return False
            collators = [_unwrap_collator(self.sources[index].collator) for index in (first, second)]
            columns = [self._columns(index, samples[index][0]) for index in (first, second)]
            if collators[0] != collators[1] or columns[0] != columns[1]:
                return False
            try:
                collated(self.sources[first], samples[first][:2] + samples[second][:2])
            except ValueError:  # Such as rows padded to two different lengths.
                return False
            return True

        groups: list[int] = []
        for index in range(len(samples)):
            groups.append(next((first for first in dict.fromkeys(groups) if can_join(first, index)), index))
        return groups

    def _columns(self, index: int, row: Row) -> set[str] | None:
        """Return the row's columns that reach the collator of source `index`."""
        kept = getattr(self.sources[index].collator, "signature_columns", None)
        return {key for key in row if kept is None or key in kept} if isinstance(row, Mapping) else None

    def _mean_tokens(self, source: Source, rows: list[Row]) -> float:
        """Return the mean number of labelled tokens in a row."""
        pairs = [rows[start : start + 2] for start in range(0, len(rows), 2)]
        return sum(sum(labelled_tokens(collated(source, pair), pair, self.causal)) for pair in pairs) / len(rows)

    def _check_labelled(self, source: Source, mean_tokens: float) -> None:
        if not mean_tokens:
            raise ValueError(
                f"{source.name!r} has no labelled tokens in the rows sampled from it. Check its labels, "
                "and that the data collator keeps them."
            )

    def _check_tokens(self, means: list[float]) -> None:
        """Raise if a source has no labelled tokens, and warn if replay and new rows differ greatly in them."""
        for source, mean in zip(self.sources, means, strict=True):
            self._check_labelled(source, mean)
        if not self.ratio:
            return
        notice = token_share_warning(self.ratio, means[NEW], float(np.dot(self.shares, means[1:])))
        if notice and not self.loss.separate and self.ranks.index == 0:
            warnings.warn(notice, stacklevel=2)

    def kl_weights(self) -> dict[str, float]:
        """Return each replay source's KL weight by its name, after any steering."""
        return {source.name: self.loss.kl_weight(index) for index, source in enumerate(self.sources[1:], 1)}

    def scale_kl(self, method_name: str, factors: Mapping[str, float]) -> None:
        """Multiply each replay source's KL weight by its factor. This replaces that method's earlier factors."""
        numbered = enumerate(self.sources[1:], 1)
        self.loss.kl_scales[method_name] = {index: factors.get(source.name, 1.0) for index, source in numbered}

    @property
    def shape(self) -> StepShape:
        accumulation = self.backend.args.gradient_accumulation_steps
        return StepShape(self.backend.micro_batch_size, accumulation, self.ranks.count, self.ranks.index)

    def _sampler(self) -> StepSampler:
        self.check()
        plan = MixingPlan(self.new_size(), self.new_order, self.cycle(), self.ratio or 0)
        return StepSampler(plan, self.training_batcher(), self.shape, self.backend.args.dataloader_drop_last)

    def loader(self) -> MixedLoader:
        sampler = self._sampler()
        return MixedLoader(sampler.batcher, sampler, self.seed, self.loader_options())

    def drawn_rows(self) -> list[Draw]:
        """Return each row that the run will draw, once, in the order of first use, which streams require."""
        sampler = self._sampler()
        args = self.backend.args
        rows_per_step = self.shape.rows
        steps_per_epoch = args.max_steps if sampler.size is None else math.ceil(sampler.size / rows_per_step)
        steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * steps_per_epoch)
        draws: dict[Draw, None] = {}
        for epoch, steps_done in enumerate(range(0, steps, steps_per_epoch)):
            epoch_rows = min((steps - steps_done) * rows_per_step, sampler.size or steps * rows_per_step)
            draws |= dict.fromkeys(islice(sampler.plan.draws(epoch), epoch_rows))
        return list(draws)

    def loader_options(self) -> LoaderOptions:
        return cast(
            LoaderOptions,
            {name: getattr(self.backend.args, f"dataloader_{name}") for name in LoaderOptions.__annotations__},
        )

    def batcher(self) -> Batcher:
        return Batcher(self.sources, self.groups, self.causal, self._aligns_media)

    def training_batcher(self) -> Batcher:
        return self.batcher()

    def cycle(self) -> ReplayCycle:
        return ReplayCycle([source.size for source in self.sources[1:]], self.shares, self.seed)

    def new_size(self) -> int | None:
        """Return the number of new rows in an epoch, or None for a stream."""
        return self.sources[NEW].size and len(self.backend.row_order())

    def new_order(self, epoch: int) -> Iterator[int]:
        """Return the indices of the new rows in that epoch's order. A stream's indices count up without end."""
        if self.sources[NEW].size is None:
            return iter(range(2**62))
        with private_rng(self.seed, epoch):
            return map(int, np.fromiter(self.backend.row_order(), np.int64))

    def micro_batches(self, batches: Iterator[object], count: int) -> MicroBatches:
        return cast(MicroBatches, list(islice(batches, count)))

    def trained(self) -> dict[str, float]:
        sizes = []
        for source in self.sources[1:]:
            stream_size = source.rows.first_epoch_size if isinstance(source.rows, Stream) else None
            sizes.append(source.size or stream_size or source.corpus_size)
        return self.ledger.summary(sizes)

    def settings(self) -> dict[str, Json]:
        names = [source.name for source in self.sources[1:]]
        settings: dict[str, Json] = {
            "replay_ratio": self.ratio,
            "replay_source_weights": dict(zip(names, self.shares, strict=True)),
            "replay_weight": self.loss.weight,
        }
        if self.loss.source_weights:
            settings["self_replay_weight"] = max(self.loss.source_weights.values())
        settings["replay_loss_mean"] = "separate" if self.loss.separate else "pooled"
        if self.loss.replay_kl:
            settings["replay_kl_weight"] = self.loss.replay_kl
        if self.loss.new_kl:
            settings["lwf_weight"] = self.loss.new_kl
        return settings

    def identity(self) -> dict[str, Json]:
        self.check()
        names = [source.name for source in self.sources]
        identity = {**self.settings(), "the seed": self.seed, "the order of the sources": names}
        if not self.backend.args.auto_find_batch_size:
            identity["the rows in a step"] = self.shape.rows
        return identity | {f"the rows of {source.name}": source.fingerprint for source in self.sources}


def has_media_inputs(batch: Inputs) -> bool:
    return any(name in batch for name in MEDIA_INPUTS)


def _unwrap_collator(collator: object) -> object:
    """Return the collator without Trainer's wrapper that removes unused columns."""
    return getattr(collator, "data_collator", collator)


def collated(source: Source, rows: list[Row]) -> Inputs:
    """Collate copies of the rows, since a collator may change them. Any failure names the source."""
    try:
        return source.collator([copy.copy(row) if type(row) is dict else row for row in rows])
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        columns = f", which have the columns {list(rows[0])}" if isinstance(rows[0], Mapping) else ""
        raise ValueError(f"The data collator failed on rows of {source.name!r}{columns}: {error!r}") from error
