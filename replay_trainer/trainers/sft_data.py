"""Replay rows prepared by TRL as it prepares the new ones, except that each source keeps its own format."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import datasets
import numpy as np

from replay_trainer.data.formats import IGNORED, naming, raw_format
from replay_trainer.data.loading import Part, as_dataset, each_row, first_row, is_stream
from replay_trainer.data.sources import Truncation
from replay_trainer.scoped import attributes
from replay_trainer.trainers import upstream

_COLUMNS = {"text": ["text"], "messages": ["messages"], "prompt": ["prompt", "completion"]}
_TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")


def changed(args: Any, **values: Any) -> Any:
    args = copy.copy(args)
    vars(args).update(values)
    return args


def as_new_rows(trainer: Any, new_rows: Any) -> Callable[[Any], Any]:
    """Rewrites a row that has the new data's columns as TRL would: by `formatting_func` or `dataset_text_field`."""
    if new_rows is None:
        return lambda row: row
    formatting_func, field = upstream.sft_formatting_func(trainer), trainer.args.dataset_text_field
    columns = next(iter(new_rows)).keys() - {"source", "slice"}
    applies = "input_ids" not in columns and (formatting_func is not None or (field != "text" and field in columns))

    def rewrite(row: Any) -> Any:
        if not (applies and isinstance(row, Mapping) and "metric" not in row and columns <= row.keys()):
            return row
        text = formatting_func(row) if formatting_func else row[field]
        return {"text": text, **{key: row[key] for key in ("document", "is_target") if key in row}}

    return rewrite


def prepare_replay(trainer: Any, part: Part, max_length: int | None) -> Any:
    first, args = first_row(part), changed(trainer.args, dataset_text_field="text")
    columns = [column for column, value in first.items() if value is not None]
    if "input_ids" not in columns:
        columns = _COLUMNS[_one_format(part)] + [column for column in _TEMPLATE_COLUMNS if _has(part, column)]
    if isinstance(part.rows, list):
        part = replace(part, rows=[{column: row.get(column) for column in columns} for row in part.rows])
    rows = as_dataset(part).select_columns(columns)
    args = changed(args, max_length=max_length or args.max_length)
    # TRL infers this from the new data's first row, and would then train on another format's prompts.
    with attributes(trainer, completion_only_loss=args.completion_only_loss is not False):
        return upstream.sft_prepare(trainer, rows, args, f"replay source {part.name!r}")


def _has(part: Part, column: str) -> bool:
    return any(column in row for row in (part.rows if isinstance(part.rows, list) else [first_row(part)]))


def _one_format(part: Part) -> str:
    formats = set()
    for index, row in enumerate([first_row(part)] if is_stream(part.rows) else each_row(part.rows)):
        with naming(part.where(index)):
            found = raw_format(row)
            formats.add((found, type(row[found])))
            if len(formats) > 1:
                raise ValueError(f"the source {part.name!r} changes format here. Give each format its own source.")
    return formats.pop()[0]


def prepare_counting(prepare: Callable[..., Any], rows: Any, args: Any, packing: bool, truncation: Truncation) -> Any:
    """TRL's preparation in two stages, to count between them what it is about to cut or drop without a word.

    `prepare` takes the rows, the arguments, whether to pack, and whether the rows are still to be formatted.
    """
    rows = prepare(rows, changed(args, max_length=None, shuffle_dataset=False), False, True)
    limit = None if packing and args.packing_strategy != "bfd" else args.max_length
    kept = slice(-limit, None) if limit and not packing and args.truncation_mode == "keep_end" else slice(limit)

    def count(labels: Any) -> bool:
        labelled = bool((np.asarray(labels[kept])[1:] != IGNORED).any())
        truncation.count(limit is not None and len(labels) > limit, labelled)
        return True

    if isinstance(rows, datasets.Dataset):
        for batch in rows.select_columns(["labels"]).with_format("numpy").iter(1000):
            for labels in batch["labels"]:
                count(labels)
        if truncation.rows == truncation.unlabelled:
            raise ValueError(f"No row of {truncation.name} has labelled tokens within max_length={args.max_length}.")
    else:
        rows = rows.filter(count, input_columns=["labels"])
    return prepare(rows, args, packing, False)
