"""Scores a base model and then each tuned model, keeping only one of them loaded at a time."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import torch
from huggingface_hub.constants import HF_HOME
from peft import PeftModel

from replay_trainer.config import DEFAULT_MAX_NEW_TOKENS
from replay_trainer.config.values import Budgeted, budgets_by_name, check_number, check_scope
from replay_trainer.data.loading import load_parts, load_unsplit_parts
from replay_trainer.data.media import has_media
from replay_trainer.data.model_kinds import inner_model
from replay_trainer.data.rows import can_be_read_twice, each_row
from replay_trainer.data.tokenizing import Encoder, Processor
from replay_trainer.distributed import Ranks
from replay_trainer.distributed.copies import free_memory
from replay_trainer.evaluate import compatibility
from replay_trainer.evaluate.budgets import Budgets
from replay_trainer.evaluate.compatibility import Side
from replay_trainer.evaluate.generation_config import StoppingSettings, generation_faults, lost_stop_settings
from replay_trainer.evaluate.item_maker import ItemMaker
from replay_trainer.evaluate.item_results import item_results
from replay_trainer.evaluate.pairing import check_base_scores, paired_report, suite_budgets
from replay_trainer.evaluate.provenance import provenance
from replay_trainer.evaluate.served_items import describe_server, served_name, served_suite
from replay_trainer.evaluate.slices import load_slices, suite_of
from replay_trainer.evaluate.standard_suite import DEFAULT_SUITE
from replay_trainer.evaluate.suite import Scores, Suite
from replay_trainer.evaluate.training_format import training_format
from replay_trainer.files import PathLike, digest
from replay_trainer.inference.base_scores import cached_answers
from replay_trainer.inference.endpoint import Endpoint, is_url
from replay_trainer.inference.features import ColumnFeatures
from replay_trainer.inference.requests import Prompt
from replay_trainer.inference.runner import Runner
from replay_trainer.inference.server import Server
from replay_trainer.models.checksums import base_weights_checksum, non_finite_weights
from replay_trainer.models.lineage import with_vocabulary
from replay_trainer.models.loading import (
    StoredModel,
    bits_to_load,
    cached_commit,
    check_adapter_base,
    describe,
    find_model,
    loading_options,
)
from replay_trainer.models.settings import ModelSettings
from replay_trainer.privacy import public_name
from replay_trainer.report.card import REPORT_FILE
from replay_trainer.report.findings import IDENTICAL_WEIGHTS_NOTICE, LocalFacts, Provenance, non_finite_weights_fault
from replay_trainer.report.report import Report

Model = torch.nn.Module | PathLike | Endpoint
LoadedModel = torch.nn.Module | Server


@dataclass(frozen=True)
class _ScoredModel:
    """One model's scores and settings.

    `stopping`, the weights' `checksum` and the names of the `non_finite` weights are not known for a served model.
    """

    scores: dict[str, Scores]
    settings: ModelSettings
    stopping: StoppingSettings | None = None
    checksum: list[str] | None = None
    non_finite: Sequence[str] = ()


@dataclass
class _Pair:
    """A tuned model, and the items for it and for the base model.

    The base model's items can depend on the tuned model, because the base may use its tokenizer or chat template.
    """

    tuned: Side
    tokenizers: list[Processor | None]
    tokenizer_notice: str | None
    base_suite: Suite
    budgets: Budgets
    tuned_suite: Suite | None = None


@dataclass(kw_only=True)
class ComparisonJob:
    """Runs a comparison. The fields are the arguments of `compare`, except that `tuned` is a list.

    A tuned model that cannot be scored gets no report, and `errors` holds the cause under its index in `tuned`.
    The error is raised only if every tuned model has failed.
    """

    base: Model
    tuned: list[Model]
    retention_dataset: object
    processing_class: Processor | None
    max_drop: Budgeted
    scope: str | None
    train_data: object
    replay_data: object
    dtype: str | torch.dtype | None
    device: str | None
    load_in_4bit: bool
    load_in_8bit: bool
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
        check_scope(self.scope)
        self._started = time.perf_counter()
        self.slices = load_slices(DEFAULT_SUITE if self.retention_dataset is None else self.retention_dataset)
        self.train_parts = [] if self.train_data is None else load_unsplit_parts(self.train_data, "train_data")
        self.replay_parts = (
            [] if self.replay_data is None else load_parts(self.replay_data, "replay_data", "source", "replay")
        )
        self.base_side = self._find("base", self.base, self.base_revision)
        self.errors: dict[int, str] = {}
        self.tuned_sides: dict[int, Side] = {}
        for index, model in enumerate(self.tuned):
            # A name that is not a folder may be a typo, so its error is raised now and not after all the scoring.
            is_folder = isinstance(model, str | os.PathLike) and os.path.isdir(model)
            with self._recording_errors(index) if is_folder else nullcontext():
                self.tuned_sides[index] = self._find("tuned", model, self.tuned_revision, self.base_side)
        sides = [self.base_side, *self.tuned_sides.values()]
        local = [side for side in sides if not isinstance(side, Server)]
        self._has_server = len(local) < len(sides)
        check_adapter_base(self.adapter_base, local)
        if self._has_server and self.chat_template:
            raise ValueError(
                "A server uses its own chat template, so chat_template cannot be applied. Give it to the server."
            )
        self._tools_notice: str | None = None
        self._leave_out_refused_tools([side for side in sides if isinstance(side, Server)])
        bits = bits_to_load(self.load_in_4bit, self.load_in_8bit)
        self.loading = loading_options(local, self.dtype, self.device, self.merge_adapter, bits)

    def _leave_out_refused_tools(self, servers: list[Server]) -> None:
        """Drop the standard suite's slice of tool calls if a server takes no tools, as some do not by default."""
        with_tools = [one for one in self.slices if suite_of(one.data) and one.data.rows[0]["task_item"].tools]
        if not with_tools:
            return
        question = with_tools[0].data.rows[0]["task_item"]
        prompt = Prompt(question.messages, 1, (), {"tools": list(question.tools)})
        if not all(server.accepts(prompt) for server in servers):
            self.slices = [one for one in self.slices if all(one is not other for other in with_tools)]
            self._tools_notice = "The server refuses requests that offer tools, so tool calls were not measured."

    @contextmanager
    def _recording_errors(self, index: int) -> Iterator[None]:
        """Record an exception as the error of one tuned model. Re-raise it if no model is left."""
        try:
            yield
        except Exception as error:
            self.errors[index] = str(error) or type(error).__name__
            if len(self.errors) == len(self.tuned):
                raise

    def _find(self, argument: str, model: Model, revision: str | None, base: object = None) -> Side:
        """Resolve a model argument to a server, a stored model or a model in memory, without loading weights."""
        if not (isinstance(model, Endpoint) or is_url(model)):
            return find_model(argument, model, revision, self.trust_remote_code, base, self.adapter_base)
        if revision is not None:
            raise ValueError(f"{argument}_revision is for a Hub id, but {argument} is a served model.")
        return Server(model if isinstance(model, Endpoint) else Endpoint(str(model)))

    def reports(self) -> dict[int, Report]:
        """Return the report of each tuned model that could be scored, by its index in `tuned`."""
        pairs, bases = self._score_base()
        parts = [(part, None) for part in self.train_parts + self.replay_parts]
        overlap = next(iter(pairs.values())).base_suite.overlap(parts) if parts else None
        reports = {}
        for index, pair in pairs.items():
            with self._recording_errors(index):
                reports[index] = replace(self._report(pair, bases[index]), overlap=overlap)
        return reports

    def _score_base(self) -> tuple[dict[int, _Pair], dict[int, _ScoredModel]]:
        """Return each tuned model's pair, and the base model's scores for that pair, both by index.

        The base model is scored once for each distinct set of items, which is usually once.
        """
        for_media = any(has_media(row) for loaded in self.slices for row in loaded.data.rows)
        tokenizers = {}
        for index, tuned in self.tuned_sides.items():
            with self._recording_errors(index):
                tokenizers[index] = compatibility.tokenizers(
                    self.base_side, tuned, self.processing_class, self.chat_template, self.trust_remote_code, for_media
                )
        pairs = {}
        bases = {}
        by_items: dict[str | None, _ScoredModel] = {}
        with self._loaded(self.base_side) as model:
            for index, (both, notice) in tokenizers.items():
                with self._recording_errors(index):
                    pairs[index] = self._make_pair(model, self.tuned_sides[index], both, notice)
            for index, pair in pairs.items():
                key = digest(pair.base_suite.fingerprints()) if len(pairs) > 1 else None
                if key not in by_items:
                    by_items[key] = self._score(
                        "base", self.base_side, _with_added_tokens(model, pair), pair.base_suite
                    )
                    check_base_scores(by_items[key].scores)
                bases[index] = by_items[key]
            del model  # Lets `_loaded` free the weights on exit.
        return pairs, bases

    def _report(self, pair: _Pair, base: _ScoredModel) -> Report:
        tuned = self._score_tuned(pair, base)
        assert pair.tuned_suite is not None
        notices = [*pair.base_suite.notices(), pair.tokenizer_notice, *self._notices(pair, base, tuned)]
        faults = generation_faults(base.stopping, tuned.stopping, pair.tuned_suite.following(base.scores))
        if lost := lost_stop_settings(base.stopping, tuned.stopping):
            faults.append(f"The token that ends a turn is not among the tuned model's {' or '.join(lost)}. Add it.")
        if tuned.non_finite:
            faults.append(non_finite_weights_fault(tuned.non_finite))
        sources = [part.name for part in self.replay_parts] if self.train_parts or self.replay_parts else None
        settings = {"base": base.settings, "tuned": tuned.settings}
        return replace(
            paired_report(pair.base_suite, base.scores, tuned.scores, pair.budgets, sources),
            settings=settings,
            notices=[notice for notice in notices if notice],
            faults=faults,
            provenance=self._provenance(pair, settings),
            items=item_results(pair.base_suite, base.scores, tuned.scores),
            local=self._local_facts(pair),
        )

    def _local_facts(self, pair: _Pair) -> LocalFacts:
        def argument(side: Side) -> str | None:
            if isinstance(side, Server):
                return f"URL#{served_name(side)}"  # A URL may hold a key.
            return side.location.name if isinstance(side, StoredModel) else None

        files = self.train_data if isinstance(self.train_data, list | tuple) else [self.train_data]
        return LocalFacts(
            base=argument(self.base_side),
            tuned=argument(pair.tuned),
            train_data=[os.fspath(file) for file in files if isinstance(file, str | os.PathLike)],
            scope=self.scope,
            repair_flags=self._repair_flags(pair),
            scoring_seconds=time.perf_counter() - self._started,
        )

    def _repair_flags(self, pair: _Pair) -> list[str]:
        paths = {"--adapter-base": self.adapter_base, "--tokenizer": self.processing_class}
        flags = [
            word
            for flag, path in paths.items()
            if isinstance(path, str | os.PathLike)
            for word in (flag, os.fspath(path))
        ]
        if self.load_in_4bit and isinstance(pair.tuned, StoredModel) and pair.tuned.is_adapter:
            flags.append("--load-in-4bit")
        return [*flags, "--trust-remote-code"] if self.trust_remote_code else flags

    @contextmanager
    def _loaded(self, source: Side) -> Iterator[LoadedModel]:
        """Yield the model, ready to score. A stored model is loaded, and its memory is freed afterwards."""
        if isinstance(source, StoredModel):
            yield source.load(**self.loading)
            free_memory()
            return
        # `get_peft_model(base)` injects the adapter into `base` itself, so disable it while the base is scored.
        wrappers = [cast(PeftModel, side) for side in self.tuned_sides.values() if hasattr(side, "disable_adapter")]
        wrapper = next((peft for peft in wrappers if source is self.base_side and source is inner_model(peft)), None)
        with nullcontext() if wrapper is None else wrapper.disable_adapter():
            yield source

    def _make_suite(self, model: LoadedModel, tokenizer: Processor | None, like: Suite | None = None) -> Suite:
        """Return a model's items. `like` is the base model's suite, if these are the tuned model's."""
        if isinstance(model, Server):
            max_length = like.encoder.max_length if like else self.max_length
            return served_suite(
                model, self.slices, tokenizer, max_length, self.max_new_tokens, scope=self.scope, like=like
            )
        encoder = Encoder.for_model(model, tokenizer, self.max_length)
        maker = ItemMaker(encoder, ColumnFeatures(model), self.max_new_tokens, is_beside_server=self._has_server)
        return Suite(self.slices, maker, self.scope, like)

    def _make_pair(
        self, base: LoadedModel, tuned: Side, tokenizers: list[Processor | None], tokenizer_notice: str | None
    ) -> _Pair:
        """Build both models' items, under the base model's length limit.

        If the base is served and the tuned model is local, the tuned model's items are built once it is loaded.
        """
        suite = self._make_suite(base, tokenizers[0])
        tables = [each_row(part.rows) for part in self.train_parts if can_be_read_twice(part.rows)]
        suite.training_format = training_format(suite, tables)
        pair = _Pair(tuned, tokenizers, tokenizer_notice, suite, suite_budgets(self.max_drop, suite))
        if isinstance(tuned, Server):
            pair.tuned_suite = self._make_suite(tuned, tokenizers[1], suite)
        elif not isinstance(base, Server):
            pair.tuned_suite = suite if tokenizers[1] is tokenizers[0] else self._make_suite(base, tokenizers[1], suite)
        if pair.tuned_suite:
            compatibility.check_same_tokens(pair.base_suite, pair.tuned_suite)
        return pair

    def _score_tuned(self, pair: _Pair, base: _ScoredModel) -> _ScoredModel:
        with self._loaded(pair.tuned) as model:
            if pair.tuned_suite is None:
                pair.tuned_suite = self._make_suite(model, pair.tokenizers[1], pair.base_suite)
                compatibility.check_same_tokens(pair.base_suite, pair.tuned_suite)
            if not isinstance(model, Server):
                compatibility.check_same_task(pair.base_suite.encoder, Encoder.for_model(model, pair.tokenizers[1]))
            tuned = self._score("tuned", pair.tuned, model, pair.tuned_suite.following(base.scores))
            del model
        if lost_stop_settings(base.stopping, tuned.stopping):
            # The model may emit the end-of-turn token, but generation would not stop there.
            for scores in tuned.scores.values():
                scores.endings = [[turns, 0, 0] for turns, *_ in scores.endings]
        return tuned

    def _score(self, side: str, source: Side, model: LoadedModel, suite: Suite) -> _ScoredModel:
        """Score one model on a suite. `side` is "base" or "tuned", and `source` is where `model` came from."""
        title = f"Scoring the {side} model" if self.progress else None
        if isinstance(model, Server):
            scores = suite.judge(model.answer(suite.requests, suite.encoder, title))
            return _ScoredModel(scores, describe_server(model, suite, self.max_new_tokens))
        compatibility.check_vocabulary(side, model, suite)
        runner = Runner(model, suite.encoder, self.batch_size, Ranks())
        settings = describe(model, suite.encoder, self.batch_size, self.max_new_tokens)
        if side == "base" and self.cache and isinstance(source, StoredModel):
            folder = Path(HF_HOME, "replay_trainer") if self.cache is True else Path(self.cache)
            answers = cached_answers(folder, runner, suite.requests, {**settings, "model": None}, title)
        else:
            answers = runner.answer(suite.requests, title, suite.drafts)
        if isinstance(source, StoredModel):
            settings = source.with_origin(settings, self.merge_adapter)
        elif side == "base":
            settings["revision"] = cached_commit(model)
        stopping = StoppingSettings.of(model, suite.encoder)
        non_finite = non_finite_weights(model, Ranks())
        return _ScoredModel(suite.judge(answers), settings, stopping, base_weights_checksum(model), non_finite)

    def _notices(self, pair: _Pair, base: _ScoredModel, tuned: _ScoredModel) -> Iterator[str | None]:
        yield pair.tuned.notice if isinstance(pair.tuned, StoredModel) else None
        yield self._tools_notice
        if self.base_side is pair.tuned:
            yield "Both sides are one object. Training changes a model in place, so pass the base model by name."
        elif base.checksum is not None and base.checksum == tuned.checksum:
            yield IDENTICAL_WEIGHTS_NOTICE
        servers = [side for side in (self.base_side, pair.tuned) if isinstance(side, Server)]
        before, after = dict(base.settings), dict(tuned.settings)
        differing = [key for key in ("dtype", "quantization", "chat_template") if before[key] != after[key]]
        if servers:
            yield "A server's quantization, chat template and sampling settings are part of the drop."
        elif differing:
            yield f"The two sides differ in {' and '.join(differing)}, which is part of the drop."
        if not all(server.dialect.takes_template_options for server in servers):
            yield "The server refused the items' chat_template_kwargs, so they were not sent."

    def _provenance(self, pair: _Pair, settings: dict[str, ModelSettings]) -> Provenance:
        """Return the provenance, with the training seed and learning rate if the tuned model has a saved report.

        Other tools keep those in a pickle, which is not read.
        """
        tokenizer, template = self.processing_class, self.chat_template
        flags = {
            "merge-adapter": self.merge_adapter,
            "load-in-4bit": self.load_in_4bit,
            "load-in-8bit": self.load_in_8bit,
            "adapter-base": self.adapter_base is not None and public_name(os.fspath(self.adapter_base)),
            "tokenizer": isinstance(tokenizer, str | os.PathLike) and public_name(os.fspath(tokenizer)),
            "chat-template": template and (public_name(template) if os.path.isfile(template) else "template.jinja"),
            "max-new-tokens": self.max_new_tokens != DEFAULT_MAX_NEW_TOKENS and self.max_new_tokens,
            "max-length": self.max_length,
        }
        record = provenance(pair.base_suite, settings, self.max_drop, flags)
        with suppress(OSError, ValueError):
            if isinstance(pair.tuned, StoredModel):
                earlier = Report.load(Path(pair.tuned.location.name, REPORT_FILE)).provenance
                if earlier:
                    record["seed"] = earlier["seed"]
                    record["learning_rate"] = earlier["learning_rate"]
        return record


def _with_added_tokens(base: LoadedModel, pair: _Pair) -> LoadedModel:
    """Return the base model, with a larger vocabulary if the tuned model's chat template uses added tokens."""
    if isinstance(base, Server) or not (
        pair.tokenizer_notice and compatibility.exceeds_vocabulary(base, pair.base_suite)
    ):
        return base
    return with_vocabulary(base, len(pair.base_suite.encoder.tokenizer))
