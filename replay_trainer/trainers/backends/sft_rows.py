"""Has TRL tokenize replay rows as it does the new rows, except that each source keeps its own format."""

import math
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import datasets
import numpy as np
import pyarrow.compute as pc
from datasets.iterable_dataset import ExamplesIterable
from transformers import PreTrainedTokenizerBase

from replay_trainer.data.arrow import spooled_table
from replay_trainer.data.columns import TEMPLATE_COLUMNS, Fields, Row, is_blank
from replay_trainer.data.layouts import is_undesirable, to_trl_format
from replay_trainer.data.loading import open_part
from replay_trainer.data.message_trees import is_message_tree
from replay_trainer.data.model_kinds import IGNORED
from replay_trainer.data.rows import Part, RowSet, RowStream, Table, each_row, first_row, is_stream, map_rows
from replay_trainer.data.sources import Truncation
from replay_trainer.data.standardizing import standardize_part, training_layout
from replay_trainer.data.templates import template_at, tokenizer_at, with_template
from replay_trainer.data.tokenizing import FORMAT_COLUMNS, Encoder, Processor, adds_bos, raw_format
from replay_trainer.data.turns import Messages, has_untrained_turn, is_trained
from replay_trainer.scoped import patched
from replay_trainer.trainers.backends.transformers import copy_args

if TYPE_CHECKING:
    from trl import SFTConfig, SFTTrainer

Formatter = Callable[[Row], str]
_CONTEXT = "context_spans"  # A temporary column: the token spans of assistant turns that carry no loss.
_COMPARED_ROWS = 1000
_TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks")


@dataclass(frozen=True)
class SFTRowPreparer:
    """Runs TRL's `_prepare_dataset` in two stages: tokenizing, and then truncating or packing.

    Between the stages it counts the rows that TRL is about to cut or leave out silently.

    Attributes:
        prepare: TRL's `_prepare_dataset`.
        name: The dataset's name, such as "train" or "eval".
        time: The date and time that the chat template is to write, if it writes one.
    """

    trainer: "SFTTrainer"
    prepare: Callable[..., Table]
    tokenizer: Processor | None
    args: "SFTConfig"
    packing: bool
    name: str
    time: str | None

    @property
    def _limit(self) -> int | None:
        return None if self.packing and self.args.packing_strategy != "bfd" else self.args.max_length

    @property
    def _keeps_end(self) -> bool:
        return not self.packing and self.args.truncation_mode == "keep_end"

    def _encoder(self) -> Encoder:
        template = self.trainer.chat_template or getattr(self.tokenizer, "chat_template", None)
        return Encoder(with_template(self.tokenizer, template_at(template, self.time)), "causal", self._limit)

    def _call_trl(
        self, rows: Table, args: "SFTConfig", packing: bool, formatting_func: Formatter | None = None
    ) -> Table:
        with patched(self.trainer, chat_template=template_at(self.trainer.chat_template, self.time)):
            tokenizer = tokenizer_at(self.tokenizer, self.time)
            return self.prepare(rows, tokenizer, args, packing, formatting_func, self.name)

    def _tokenized(self, rows: Table, formatting_func: Formatter | None = None, **changes: object) -> Table:
        """Tokenize rows with TRL, without truncating, packing or shuffling. `changes` override the `SFTConfig`."""
        args = copy_args(self.args, max_length=None, shuffle_dataset=False, **changes)
        first = next(iter(rows))
        # Only plain text can get a second BOS token, since the tokenizer adds nothing to a chat.
        is_text = formatting_func is not None or not ({"input_ids", "messages"} & first.keys() or _turns_of(first))
        rows = self._call_trl(rows, args, False, formatting_func)
        return _without_double_bos(rows, self._encoder().tokenizer) if is_text else rows

    def prepare_trainer_dataset(
        self, rows: Table, formatting_func: Formatter | None, truncation: Truncation | None
    ) -> Table:
        """Prepare `train_dataset` or `eval_dataset`. The rows are converted first only if TRL would misread them."""
        if formatting_func is None and self._needs_conversion(rows):
            part = open_part(rows, f"{self.name}_dataset", self.name, "source")
            counts = truncation or Truncation(part.origin, self.args.max_length)
            return self._truncate_or_pack(
                self._convert_and_tokenize(standardize_part(part, training_layout(self._encoder()))), counts
            )
        if formatting_func is None and is_stream(rows) and {"messages", "completion"} & next(iter(rows)).keys():
            marked = rows.filter(_DesirableFilter(self.name)).map(
                self._context_column
            )  # A later row may have an untrained turn.
            rows = self._tokenized(marked).map(_mask_context, remove_columns=[_CONTEXT])
            return self._truncate_or_pack(rows, truncation or Truncation(self.name, self.args.max_length))
        if truncation is None:
            if not adds_bos(self._encoder().tokenizer):
                return self._call_trl(rows, self.args, self.packing, formatting_func)
            return self._call_trl(self._tokenized(rows, formatting_func), self.args, self.packing)
        return self._truncate_or_pack(self._tokenized(rows, formatting_func), truncation)

    def _context_column(self, row: Row) -> Fields:
        turns = row.get("messages") or (row["prompt"] + row["completion"] if "prompt" in row else None)
        return {_CONTEXT: _context_spans(self._encoder(), row, turns)}

    def prepare_replay_source(self, part: Part, truncation: Truncation) -> RowSet:
        rows = self._truncate_or_pack(self._convert_and_tokenize(part), truncation)
        return RowStream(lambda: rows, part.rows, rows) if is_stream(rows) else rows

    def _needs_conversion(self, rows: Table) -> bool:
        """Return whether TRL cannot read these rows, or would misread them."""
        first, standardize = next(iter(rows)), training_layout(self._encoder())
        if "input_ids" in first or (self.args.dataset_text_field != "text" and self.args.dataset_text_field in first):
            return False
        has_text_or_chat = bool({"text", "messages", "conversations"} & first.keys())
        has_prompt_and_completion = {"prompt", "completion"} <= first.keys()
        if is_message_tree(first) or not (has_text_or_chat or has_prompt_and_completion):
            return True
        with suppress(ValueError):  # If we cannot read the rows either, let TRL raise its own error.
            if first.get("chosen") is not None and "chosen" not in standardize(first):
                return True
            if is_stream(rows):  # It may be readable only once.
                return _is_misread(first, standardize)
            table = cast(datasets.Dataset, rows)
            may_mark_untrained = re.search(r"weight|train|loss|mask|label|kto_tag|Json", repr(table.features))
            if may_mark_untrained and any(map(_has_untrained_answer, map(standardize, table))):
                return True
            sample = table.select(range(0, len(table), math.ceil(len(table) / _COMPARED_ROWS)))
            has_no_answers = all(_is_unanswered(standardize(row)) for row in sample)  # Conversion raises for that.
            return has_no_answers or any(_is_misread(row, standardize) for row in sample)
        return False

    def _convert_and_tokenize(self, part: Part) -> Table:
        """Convert a part's rows to TRL's format, and tokenize them.

        TRL gets the rows as a stream with no declared types, so that Arrow cannot change any value.
        """
        ready = map_rows(part, _TRLRowConverter(part.name, self._encoder(), self._keeps_end, first_row(part))).rows
        stream = datasets.IterableDataset(ExamplesIterable(lambda: enumerate(map(dict, each_row(ready))), {}))
        # TRL infers this from the new data's first row, and would then train on another format's prompts.
        with patched(self.trainer, completion_only_loss=self.args.completion_only_loss is not False):
            rows = self._tokenized(stream, dataset_text_field="text")
        unused = (
            [*FORMAT_COLUMNS["messages"], "prompt", "completion", "text"] if self.args.remove_unused_columns else []
        )
        rows = rows.map(_mask_context, remove_columns=[_CONTEXT, *unused])
        return rows if is_stream(part.rows) else spooled_table(rows, part.origin, f"Tokenizing {part.name}")

    def _truncate_or_pack(self, rows: Table, truncation: Truncation) -> Table:
        """Have TRL truncate or pack tokenized rows, and count in `truncation` those that it cuts or leaves out."""
        limit = self._limit
        kept = slice(-limit, None) if limit and self._keeps_end else slice(limit)

        def count(labels: Sequence[int]) -> bool:
            labelled = bool((np.asarray(labels[kept])[1:] != IGNORED).any())
            truncation.count(limit is not None and len(labels) > limit, labelled)
            return True

        if isinstance(rows, datasets.Dataset):
            for batch in rows.select_columns(["labels"]).with_format("numpy").iter(1000):
                for labels in batch["labels"]:
                    count(labels)
            if truncation.rows == truncation.unlabelled:
                raise ValueError(
                    f"No row of {truncation.name} has labelled tokens within max_length={self.args.max_length}."
                )
        else:
            rows = rows.filter(count, input_columns=["labels"])
        return self._call_trl(rows, self.args, self.packing)


def _has_untrained_answer(row: Row) -> bool:
    return is_undesirable(row) or any(has_untrained_turn(row.get(column)) for column in ("messages", "completion"))


def _is_unanswered(row: Row) -> bool:
    turns = row.get("messages")
    return isinstance(turns, list) and not any(turn.get("role") == "assistant" for turn in turns)


def _is_misread(row: Row, standardize: Callable[[Row], Row]) -> bool:
    """Return whether TRL would miss a column that belongs in the conversation, or render its turns wrongly."""
    merged = row.keys() - standardize(row).keys() - {"conversations"}
    return any(not is_blank(row[column]) for column in merged) or _turns_of(to_trl_format(row)) != _turns_of(row)


def _turns_of(row: Row) -> list[object]:
    """Return the role, content and tool calls of each of a row's turns, for comparing two rows."""
    columns = (row[name] for name in ("messages", "prompt", "completion") if isinstance(row.get(name), list))
    return [
        (turn.get("role"), turn.get("content") or "", [call.get("function") for call in turn.get("tool_calls") or ()])
        for turns in columns
        for turn in turns
    ]


def _without_double_bos(rows: Table, tokenizer: PreTrainedTokenizerBase) -> Table:
    """Remove the second BOS token that TRL adds to text which has already been through a chat template."""
    if not adds_bos(tokenizer):
        return rows
    doubled = [tokenizer.bos_token_id] * 2
    if isinstance(rows, datasets.Dataset):
        batches = rows.select_columns(["input_ids"]).with_format("arrow").iter(10_000)
        if not any(doubled in pc.list_slice(batch["input_ids"], 0, 2).to_pylist() for batch in batches):
            return rows

    def trimmed(row: Row) -> Fields:
        start = int(row["input_ids"][:2] == doubled)
        return {name: row[name][start:] for name in _TOKEN_COLUMNS if name in row}

    return rows.map(trimmed)


@dataclass(frozen=True)
class _TRLRowConverter:
    """Rewrites a row with only the columns that TRL reads. Every row must have the format of `first`."""

    source: str
    encoder: Encoder
    keeps_end: bool
    first: Row

    def __call__(self, row: Row) -> Fields:
        if self.first.get("input_ids") is not None:
            return {column: row.get(column) for column, value in self.first.items() if value is not None}
        name = raw_format(row)
        if name != raw_format(self.first) or type(row[name]) is not type(self.first[name]):
            raise ValueError(f"the source {self.source!r} changes format here. Give each format its own source.")
        if name == "segments":
            return replace(self.encoder, max_length=None if self.keeps_end else self.encoder.max_length).encode(row)
        row = self.encoder.clipper(self.keeps_end).row(row)
        fields = {column: row[column] for column in FORMAT_COLUMNS[name] if column not in TEMPLATE_COLUMNS}
        return fields if isinstance(row[name], str) else self._conversation(row, fields)

    def _conversation(self, row: Row, columns: Fields) -> Fields:
        template = self.encoder.template.for_row(row)
        turns = template.complete([turn for column_turns in columns.values() for turn in column_turns])
        fields: Fields = {"messages": turns}
        if "prompt" in columns:
            fields = {"prompt": turns[: len(row["prompt"])], "completion": turns[len(row["prompt"]) :]}
        fields[_CONTEXT] = _context_spans(self.encoder, row, turns)
        if template.options:
            fields["chat_template_kwargs"] = dict(template.options)
        return fields


@dataclass
class _DesirableFilter:
    """Filters out the rows that KTO's `label` marks as undesirable, and warns once."""

    name: str
    has_warned: bool = False

    def __call__(self, row: Row) -> bool:
        if is_undesirable(row) and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"{self.name}_dataset: rows whose label is false, KTO's bad answers, are left out.", stacklevel=2
            )
        return not is_undesirable(row)


def _context_spans(encoder: Encoder, row: Row, turns: Messages | None) -> list[list[int]]:
    """Return the start and end token of each assistant turn that is marked as not to be trained on."""
    if turns is None or not has_untrained_turn(turns):
        return []
    template = encoder.template.for_row(row)
    return [
        [start, end]
        for index, start, end in template.answers(turns, template.ids(turns))
        if not is_trained(turns[index])
    ]


def _mask_context(row: Row) -> Fields:
    """Return a row's labels, with its context spans ignored."""
    labels = list(row["labels"])
    for start, end in row.get(_CONTEXT) or ():
        labels[start:end] = [IGNORED] * len(labels[start:end])
    return {"labels": labels}
