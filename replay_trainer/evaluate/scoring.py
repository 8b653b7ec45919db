"""Scores a base model and then each tuned one, with one of them loaded at a time."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import torch
from huggingface_hub.constants import HF_HOME
from peft import PeftModel

from replay_trainer.config import DEFAULT_MAX_NEW_TOKENS
from replay_trainer.config.values import Budgeted, budgets_by_name, check_number
from replay_trainer.data.loading import load_parts, whole_parts
from replay_trainer.data.media import has_media
from replay_trainer.data.model_kinds import inner_model
from replay_trainer.data.tokenizing import Encoder, Processor
from replay_trainer.distributed import Ranks
from replay_trainer.distributed.copies import free_memory
from replay_trainer.evaluate import compatibility
from replay_trainer.evaluate.budgets import Budgets
from replay_trainer.evaluate.compatibility import Side
from replay_trainer.evaluate.generation_config import StoppingSettings, generation_faults, lost_settings
from replay_trainer.evaluate.item_maker import ItemMaker
from replay_trainer.evaluate.pairing import check_base_scores, paired_report, suite_budgets
from replay_trainer.evaluate.provenance import provenance
from replay_trainer.evaluate.served_items import describe_server, served_suite
from replay_trainer.evaluate.slices import load_slices
from replay_trainer.evaluate.suite import Scores, Suite
from replay_trainer.files import PathLike, digest
from replay_trainer.inference.base_scores import cached_answers
from replay_trainer.inference.endpoint import Endpoint, is_url
from replay_trainer.inference.features import AsStored
from replay_trainer.inference.runner import Runner
from replay_trainer.inference.server import Server
from replay_trainer.models.checksums import non_finite_weights, plain_checksum
from replay_trainer.models.lineage import with_vocabulary
from replay_trainer.models.loading import (
    StoredModel,
    cached_commit,
    check_adapter_base,
    describe,
    find_model,
    loading_options,
)
from replay_trainer.models.settings import ModelSettings
from replay_trainer.privacy import public_name
from replay_trainer.report.card import REPORT_FILE
from replay_trainer.report.findings import UNCHANGED, Provenance, weights_fault
from replay_trainer.report.report import Report

Model = torch.nn.Module | PathLike | Endpoint
Opened = torch.nn.Module | Server


@dataclass(frozen=True)
class _Scored:
    """The last three are not known of a served model. `checksum` is of the weights."""

    scores: dict[str, Scores]
    settings: ModelSettings
    ends: StoppingSettings | None = None
    checksum: list[str] | None = None
    non_finite: Sequence[str] = ()


@dataclass
class _Pair:
    """A tuned model and the base. The base's items can depend on it, by what they borrow."""

    tuned: Side
    tokenizers: list[Processor | None]
    borrowing: str | None
    base_suite: Suite
    budgets: Budgets
    tuned_suite: Suite | None = None


@dataclass(kw_only=True)
class ComparisonJob:
    """The arguments of `compare`, but that there are several `tuned`.

    One that cannot be scored costs only its own report, unless none is left. `errors` has the cause, by its place.
    """

    base: Model
    tuned: list[Model]
    retention_dataset: object
    processing_class: Processor | None
    max_drop: Budgeted
    train_data: object
    replay_data: object
    dtype: str | torch.dtype | None
    device: str | None
    base_revision: str | None
    tuned_revision: str | None
    merge_adapter: bool
    adapter_base: PathLike | None
    chat_template: str | None
    max_new_tokens: int
    max_length: int | None
    batch_size: int
    cache: bool | PathLike
    trust_remote_code: bool
    progress: bool

    def __post_init__(self) -> None:
        for name in ("batch_size", "max_new_tokens", "max_length"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), minimum=1, whole=True)
        self.max_drop = budgets_by_name("max_drop", self.max_drop)
        self.slices = load_slices(self.retention_dataset)
        self.trained = [] if self.train_data is None else whole_parts(self.train_data, "train_data")
        self.replayed = (
            [] if self.replay_data is None else load_parts(self.replay_data, "replay_data", "source", "replay")
        )
        self.first = self._find("base", self.base, self.base_revision)
        self.errors: dict[int, str] = {}
        self.others: dict[int, Side] = {}
        for place, model in enumerate(self.tuned):
            # A name that is no folder may be a typing error, which should not wait for the other models.
            is_folder = isinstance(model, str | os.PathLike) and os.path.isdir(model)
            with self._noting_errors(place) if is_folder else nullcontext():
                self.others[place] = self._find("tuned", model, self.tuned_revision, self.first)
        local = [side for side in (self.first, *self.others.values()) if not isinstance(side, Server)]
        self.has_server = len(local) <= len(self.others)
        check_adapter_base(self.adapter_base, local)
        if self.has_server and self.chat_template:
            raise ValueError(
                "A server uses its own chat template, so chat_template cannot hold. Give it to the server."
            )
        self.loading = loading_options(local, self.dtype, self.device, self.merge_adapter)

    @contextmanager
    def _noting_errors(self, place: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.errors[place] = str(error) or type(error).__name__
            if len(self.errors) == len(self.tuned):
                raise

    def _find(self, argument: str, model: Model, revision: str | None, base: object = None) -> Side:
        if not (isinstance(model, Endpoint) or is_url(model)):
            return find_model(argument, model, revision, self.trust_remote_code, base, self.adapter_base)
        if revision is not None:
            raise ValueError(f"{argument}_revision is for a Hub id, but {argument} is a served model.")
        return Server(model if isinstance(model, Endpoint) else Endpoint(str(model)))

    def reports(self) -> dict[int, Report]:
        """By each tuned model's place."""
        pairs, bases = self._score_base()
        parts = [(part, None) for part in self.trained + self.replayed]
        overlap = next(iter(pairs.values())).base_suite.overlap(parts) if parts else None
        reports = {}
        for place, pair in pairs.items():
            with self._noting_errors(place):
                reports[place] = replace(self._report(pair, bases[place]), overlap=overlap)
        return reports

    def _score_base(self) -> tuple[dict[int, _Pair], dict[int, _Scored]]:
        """Once for each distinct set of items, which is usually once."""
        for_media = any(has_media(row) for found in self.slices for row in found.data.rows)
        given = self.processing_class, self.chat_template, self.trust_remote_code, for_media
        tokenizers, pairs, bases, by_items = {}, {}, {}, {}
        for place, tuned in self.others.items():
            with self._noting_errors(place):
                tokenizers[place] = compatibility.tokenizers(self.first, tuned, *given)
        with self._opened(self.first) as model:
            for place, own in tokenizers.items():
                with self._noting_errors(place):
                    pairs[place] = self._pair(model, self.others[place], *own)
            for place, pair in pairs.items():
                key = len(pairs) > 1 and digest(pair.base_suite.fingerprints())
                if key not in by_items:
                    by_items[key] = self._score("base", self.first, _able_to_read(model, pair), pair.base_suite)
                    check_base_scores(by_items[key].scores)
                bases[place] = by_items[key]
            del model
        return pairs, bases

    def _report(self, pair: _Pair, base: _Scored) -> Report:
        tuned = self._score_tuned(pair, base)
        assert pair.tuned_suite is not None
        notices = [*pair.base_suite.notices(), pair.borrowing, *self._notices(pair, base, tuned)]
        faults = generation_faults(base.ends, tuned.ends, pair.tuned_suite.following(base.scores))
        faults += [weights_fault(tuned.non_finite)] if tuned.non_finite else []
        sources = [part.name for part in self.replayed] if self.trained or self.replayed else None
        settings = {"base": base.settings, "tuned": tuned.settings}
        return replace(
            paired_report(pair.base_suite, base.scores, tuned.scores, pair.budgets, sources),
            settings=settings,
            notices=[notice for notice in notices if notice],
            faults=faults,
            provenance=self._provenance(pair, settings),
        )

    @contextmanager
    def _opened(self, source: Side) -> Iterator[Opened]:
        if isinstance(source, StoredModel):
            yield source.load(**self.loading)
            free_memory()
            return
        # `get_peft_model(base)` puts the adapter inside `base` itself.
        wrappers = [cast(PeftModel, side) for side in self.others.values() if hasattr(side, "disable_adapter")]
        wrapper = next((one for one in wrappers if source is self.first is inner_model(one)), None)
        with nullcontext() if wrapper is None else wrapper.disable_adapter():
            yield source

    def _suite(self, model: Opened, tokenizer: Processor | None) -> Suite:
        if isinstance(model, Server):
            return served_suite(model, self.slices, tokenizer, self.max_length, self.max_new_tokens)
        encoder = Encoder.for_model(model, tokenizer, self.max_length)
        return Suite(
            self.slices, ItemMaker(encoder, AsStored(model), self.max_new_tokens, gives_openings=not self.has_server)
        )

    def _pair(self, base: Opened, tuned: Side, tokenizers: list[Processor | None], borrowing: str | None) -> _Pair:
        """The tuned model's items have the base model's limits. If that is served, they wait for their own model."""
        suite = self._suite(base, tokenizers[0])
        pair = _Pair(tuned, tokenizers, borrowing, suite, suite_budgets(self.max_drop, suite))
        if isinstance(tuned, Server):
            limit = pair.base_suite.encoder.max_length
            pair.tuned_suite = served_suite(tuned, self.slices, tokenizers[1], limit, self.max_new_tokens)
        elif not isinstance(base, Server):
            pair.tuned_suite = pair.base_suite if tokenizers[1] is tokenizers[0] else self._suite(base, tokenizers[1])
        if pair.tuned_suite:
            compatibility.check_same_tokens(pair.base_suite, pair.tuned_suite)
        return pair

    def _score_tuned(self, pair: _Pair, base: _Scored) -> _Scored:
        with self._opened(pair.tuned) as model:
            if pair.tuned_suite is None:
                pair.tuned_suite = self._suite(model, pair.tokenizers[1])
                compatibility.check_same_tokens(pair.base_suite, pair.tuned_suite)
            if not isinstance(model, Server):
                compatibility.check_same_task(pair.base_suite.encoder, Encoder.for_model(model, pair.tokenizers[1]))
            tuned = self._score("tuned", pair.tuned, model, pair.tuned_suite.following(base.scores))
            del model
        if lost_settings(base.ends, tuned.ends):  # It may write the token, but whatever runs it goes on generating.
            for scores in tuned.scores.values():
                scores.endings = [[turns, 0, 0] for turns, *_ in scores.endings]
        return tuned

    def _score(self, side: str, source: Side, model: Opened, suite: Suite) -> _Scored:
        title = f"Scoring the {side} model" if self.progress else None
        if isinstance(model, Server):
            scores = suite.judge(model.answer(suite.requests, suite.encoder, title))
            return _Scored(scores, describe_server(model, suite, self.max_new_tokens))
        compatibility.check_vocabulary(side, model, suite)
        runner = Runner(model, suite.encoder, self.batch_size, Ranks())
        settings = describe(model, suite.encoder, self.batch_size, self.max_new_tokens)
        if side == "base" and self.cache and isinstance(source, StoredModel):
            folder = Path(HF_HOME, "replay_trainer") if self.cache is True else Path(self.cache)
            answers = cached_answers(folder, runner, suite.requests, {**settings, "model": None}, title)
        else:
            answers = runner.answer(suite.requests, title)
        if isinstance(source, StoredModel):
            settings = source.with_origin(settings, self.merge_adapter)
        elif side == "base":
            settings["revision"] = cached_commit(model)
        ends, non_finite = StoppingSettings.of(model, suite.encoder), non_finite_weights(model, Ranks())
        return _Scored(suite.judge(answers), settings, ends, plain_checksum(model), non_finite)

    def _notices(self, pair: _Pair, base: _Scored, tuned: _Scored) -> Iterator[str | None]:
        yield pair.tuned.notice if isinstance(pair.tuned, StoredModel) else None
        if lost := lost_settings(base.ends, tuned.ends):
            yield f"The token that ends a turn is not among the tuned model's {' or '.join(lost)}. Add it."
        if self.first is pair.tuned:
            yield "Both sides are one object. Training changes a model in place, so pass the base model by name."
        elif base.checksum is not None and base.checksum == tuned.checksum:
            yield UNCHANGED
        servers = [side for side in (self.first, pair.tuned) if isinstance(side, Server)]
        before, after = dict(base.settings), dict(tuned.settings)
        differing = [key for key in ("dtype", "quantization", "chat_template") if before[key] != after[key]]
        if servers:
            yield "A server's quantization, chat template and sampling settings are part of the drop."
        elif differing:
            yield f"The two sides differ in {' and '.join(differing)}, which is part of the drop."
        if not all(server.dialect.takes_template_options for server in servers):
            yield "The server refused the items' chat_template_kwargs, so they were not sent."

    def _provenance(self, pair: _Pair, settings: dict[str, ModelSettings]) -> Provenance:
        """With the seed and the rate of a model that we trained. Other tools keep theirs in a pickle."""
        tokenizer, template = self.processing_class, self.chat_template
        flags = {
            "merge-adapter": self.merge_adapter,
            "adapter-base": self.adapter_base is not None and public_name(os.fspath(self.adapter_base)),
            "tokenizer": isinstance(tokenizer, str | os.PathLike) and public_name(os.fspath(tokenizer)),
            "chat-template": template and (public_name(template) if os.path.isfile(template) else "template.jinja"),
            "max-new-tokens": self.max_new_tokens != DEFAULT_MAX_NEW_TOKENS and self.max_new_tokens,
            "max-length": self.max_length,
        }
        found = provenance(pair.base_suite, settings, self.max_drop, flags)
        with suppress(OSError, ValueError):
            path = isinstance(pair.tuned, StoredModel) and Path(pair.tuned.location.name, REPORT_FILE)
            if path and (earlier := Report.load(path).provenance):
                found["seed"], found["learning_rate"] = earlier["seed"], earlier["learning_rate"]
        return found


def _able_to_read(base: Opened, pair: _Pair) -> Opened:
    """A base that has borrowed the tuned model's chat template also needs the tokens that were added for it."""
    if isinstance(base, Server) or not (pair.borrowing and compatibility.lacks_tokens(base, pair.base_suite)):
        return base
    return with_vocabulary(base, len(pair.base_suite.encoder.tokenizer))
