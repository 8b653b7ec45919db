"""Named slices of held-out rows, and their settings."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import islice
from typing import Any, cast

from replay_trainer.config.values import check_number
from replay_trainer.data.loading import check_distinct, is_collection, load_parts, stem
from replay_trainer.data.processing import with_class_names
from replay_trainer.data.rows import Part, each_row, first_row, is_stream, locate_errors, size_of
from replay_trainer.data.turns import parse_bool
from replay_trainer.evaluate import lm_eval_tasks
from replay_trainer.evaluate.benchmark_layouts import from_benchmark_layout
from replay_trainer.evaluate.public_benchmarks import benchmark_parts, is_benchmark
from replay_trainer.evaluate.standard_suite import is_standard, standard_parts

MAX_ITEMS = 1_000_000
MAX_STREAMED_ITEMS = 100_000


@dataclass(frozen=True)
class Slice:
    """Retention data with settings. Pass it in place of a dataset: alone, in a list, or in a dict by name.

    Args:
        data: A dataset, a list of rows, a path, a Hub id, `"standard"`, `"smoke"`, a public benchmark
            (`"ifeval"`, `"gsm8k"`, `"mmlu"`, `"arc_challenge"`, or `"public"` for all four), or `"lm-eval:TASK"`.
        metric: For rows that name none: a built-in metric's name, `"evaluate:NAME"`, a loaded `evaluate` metric,
            or a function of the generated text and the row that returns a bool or a number from 0 to 1.
        target: Whether this is what the fine-tune is meant to change. It is shown, but is never forgetting.
        limit: Use only the first `limit` rows of each slice.
        max_new_tokens: The longest generation, for rows that give none.
        stop: Strings that end a generation.
        chat: Whether a prompt given as text goes through the chat template. By default it does if the model has
            one, unless the row has a `completion` to continue with.
        metric_key: Which of an `evaluate` metric's or an lm-eval task's results to use.
        metric_range: The worst and the best value of a function or `evaluate` metric, such as `(1, 0)` for an
            error rate. Values beyond them count as the nearest end.
        num_fewshot: For a benchmark or an lm-eval task, the number of worked examples in each prompt.
    """

    data: Any
    _: KW_ONLY
    metric: object = None
    target: bool = False
    limit: int | None = None
    max_new_tokens: int | None = None
    stop: Sequence[str] | None = None
    chat: bool | None = None
    metric_key: str | None = None
    metric_range: tuple[float, float] | None = None
    num_fewshot: int | None = None

    def __post_init__(self) -> None:
        for name in ("limit", "max_new_tokens"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), minimum=1, whole=True)
        if self.num_fewshot is not None:
            check_number("num_fewshot", self.num_fewshot, whole=True)
        if self.stop is not None:
            object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        if self.metric_range is not None and len(set(self.metric_range)) != 2:
            raise ValueError(f"metric_range must be two different numbers, worst and best, not {self.metric_range}.")


def load_slices(data: object, argument: str = "retention_dataset") -> list[Slice]:
    """Return one `Slice` for each slice name in `data`. Each one's `data` is a `Part` whose rows are in a list.

    `argument` is the name of the user's argument, for errors.
    """
    slices = _load(data, argument, "retention")
    taken = {loaded.data.name for loaded in slices if not suite_of(loaded.data)}
    for index, loaded in enumerate(slices):
        if suite := suite_of(loaded.data):
            if loaded.data.name in taken:  # A suite's slice names, such as "math", may clash with the user's.
                slices[index] = replace(loaded, data=replace(loaded.data, name=f"{suite}/{loaded.data.name}"))
            taken.add(loaded.data.name)
    check_distinct([loaded.data for loaded in slices], argument)
    return slices


def is_target(loaded: Slice) -> bool:
    """Return whether a loaded slice is a target, by its settings or by its first row's `is_target` column."""
    first = loaded.data.rows[0]
    return loaded.target or (isinstance(first, Mapping) and bool(parse_bool(first.get("is_target"))))


def suite_of(part: Part) -> str | None:
    """Return the suite's name, such as "standard:quick", if `part` comes from it, and None for the user's data."""
    return part.origin if is_standard(part.origin) and part.unit == "item" else None


def is_built_in(part: Part) -> bool:
    """Return whether a loaded part's prompts are the standard suite's or lm-eval's, and so must stay as they are."""
    first = first_row(part)
    return isinstance(first, Mapping) and "task_item" in first


def is_from_lm_eval(data: object) -> bool:
    """Return whether `data` names a public benchmark or an lm-eval task. A local file of that name comes first."""
    if not isinstance(data, str):
        return False
    return data.startswith(lm_eval_tasks.PREFIX) or (is_benchmark(data) and not os.path.exists(data))


def _load(data: object, argument: str, default_name: str, name: str | None = None) -> list[Slice]:
    """Load `data` recursively. `name` is its key in the user's dict, and `default_name` is the fallback."""
    if isinstance(data, Mapping) and name is None:
        return [loaded for key, entry in data.items() for loaded in _load(entry, argument, default_name, str(key))]
    is_slice_list = isinstance(data, list | tuple) and data and isinstance(data[0], Slice)
    if name is None and (is_collection(data) or is_slice_list):
        slices = []
        for entry in cast(Sequence[object], data):
            entry_name = stem(getattr(entry, "data", entry), default_name)
            slices += _load(entry, argument, entry_name)
        return slices
    settings = data if isinstance(data, Slice) else Slice(data)
    rows = settings.data
    if settings.num_fewshot is not None and not (isinstance(rows, Part) or is_from_lm_eval(rows)):
        raise ValueError("num_fewshot is for a public benchmark or an lm-eval task. Drop it.")
    if isinstance(rows, Part):
        parts = [rows]
    elif is_standard(rows) and not os.path.isfile(rows):
        parts = [replace(part, name=f"{name}/{part.name}") if name else part for part in standard_parts(rows)]
    elif is_benchmark(rows) and not os.path.exists(rows):
        parts = benchmark_parts(rows, name, settings.limit, settings.metric_key, settings.num_fewshot)
    elif isinstance(rows, str) and rows.startswith(lm_eval_tasks.PREFIX):
        parts = lm_eval_tasks.load_tasks(
            rows, name, settings.limit, settings.metric_key, bool(settings.chat), settings.num_fewshot
        )
    else:
        parts = load_parts(rows if name is None else {name: rows}, argument, "slice", default_name)
    parts = [_in_memory(with_class_names(part), settings.limit) for part in parts]
    if settings.metric in (None, "tool_call"):
        parts = list(map(_from_benchmark_layouts, parts))
    return [replace(settings, data=part) for part in parts]


def _from_benchmark_layouts(part: Part) -> Part:
    rows = []
    for index, row in enumerate(each_row(part.rows)):
        with locate_errors(part.where(index)):
            rows.append(from_benchmark_layout(row))
    return replace(part, rows=rows)


def _in_memory(part: Part, limit: int | None) -> Part:
    """Return `part` with its first `limit` rows in a list. Raise if there are none, or too many."""
    max_rows = MAX_STREAMED_ITEMS if is_stream(part.rows) else MAX_ITEMS
    too_many = f"{part.origin} has more than {max_rows:,} rows. Take a sample, or use Slice(data, limit=...)."
    size = size_of(part.rows) or 0
    if min(size, limit or size) > max_rows:
        raise ValueError(too_many)
    # A stream's size is unknown, so read one row beyond the maximum to find out.
    rows = list(islice(each_row(part.rows), min(limit or max_rows + 1, max_rows + 1)))
    if len(rows) > max_rows:
        raise ValueError(too_many)
    if not rows:
        raise ValueError(f"{part.origin} is empty. Give it rows, or leave it out.")
    return replace(part, rows=rows)
