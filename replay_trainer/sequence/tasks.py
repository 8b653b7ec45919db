"""`Task`, and the loading, checking and storing of a task's rows."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import cast

import datasets

from replay_trainer.data.columns import Row
from replay_trainer.data.layouts import standard_row
from replay_trainer.data.loading import open_part
from replay_trainer.data.rows import (
    Part,
    as_dataset,
    check_rows,
    each_row,
    first_row,
    is_stream,
    locate_errors,
    map_rows,
    underlying,
)
from replay_trainer.data.sources import Source
from replay_trainer.data.standardizing import part_to_trl_format
from replay_trainer.data.tokenizing import is_raw, raw_format
from replay_trainer.evaluate.slices import Slice, is_from_lm_eval, load_slices
from replay_trainer.evaluate.standard_suite import is_standard
from replay_trainer.files import Json, read_stored, stored_json, write_atomically
from replay_trainer.replay.buffer import storable

TEST_VERSION = 1
MAX_CLASSES = _CHECKED_ROWS = 100_000


@dataclass(frozen=True)
class Task:
    """One task of a sequence.

    Args:
        name: Also its folder's name: up to 64 letters, digits, spaces, `-`, `_` and `.`.
        train: A dataset, a list of rows, a path or a Hub id. It may be None once the task is trained.
        test: The rows that it is scored on, given likewise, or a `Slice` that names the metric.
        validation: The trainer's `eval_dataset` for this task.
    """

    name: str
    train: object
    test: object
    _: KW_ONLY
    validation: object = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and re.fullmatch(r"[^\W_]([\w .-]{0,62}\w)?", self.name)):
            raise ValueError(
                f"A task's name is also its folder's, so {self.name!r:.80} cannot be one. Use up to 64 letters, "
                "digits, spaces, '-', '_' and '.', with a letter or digit at each end."
            )
        if self.test is None:
            raise ValueError(f"The task {self.name!r} has no test rows, so it cannot be scored. Pass some.")


@dataclass(frozen=True)
class ReadTask:
    """A `Task` whose data has been loaded and checked."""

    name: str
    train: Part | None
    test: Slice
    validation: Part | None

    @cached_property
    def fingerprint(self) -> Json:
        """The fingerprint of the training rows."""
        if self.train is None:
            return None
        part = part_to_trl_format(self.train)
        rows = as_dataset(part) if isinstance(underlying(part.rows), datasets.Dataset) else part.rows
        return Source(self.name, rows, None).fingerprint  # type: ignore[arg-type]

    def labels(self) -> list[str | int]:
        """Return the classes in the training rows, sorted. A string of digits is a class's index."""
        assert self.train is not None
        rows = self.train.rows
        labels = set()
        if isinstance(rows, datasets.Dataset):
            rows = rows.select_columns([name for name in ("label", "labels") if name in rows.column_names])
        for index, row in enumerate(each_row(rows)):
            with locate_errors(self.train.where(index)):
                labels.add(_label(row))
        if len({type(label) for label in labels}) > 1:
            raise ValueError(f"{self.train.origin} has both names and numbers as labels. Use one or the other.")
        return sorted(labels)


def _label(row: Row) -> str | int:
    label = next((row[key] for key in ("label", "labels") if row.get(key) is not None), None)
    if label is not None and hasattr(label, "tolist"):
        label = label.tolist()
    if isinstance(label, str) and (digits := label.strip().removesuffix(".0")).lstrip("-").isdecimal():
        label = int(digits)
    if isinstance(label, str) and label.strip():
        return label
    if isinstance(label, int) and 0 <= label < MAX_CLASSES:
        return int(label)
    raise ValueError(
        f"the 'label' must be a class's name, or its index below {MAX_CLASSES:,}, not {label!r:.40}. For several "
        "labels in a row, set the model's problem_type."
    )


def read_tasks(tasks: Sequence[Task]) -> list[ReadTask]:
    """Load and check every task's data, so that bad input fails before the first task is trained."""
    if not isinstance(tasks, list | tuple) or not all(isinstance(task, Task) for task in tasks):
        raise TypeError("tasks must be a list of Task(name, train, test).")
    if not tasks:
        raise ValueError("tasks is empty. Give at least one Task.")
    names = [task.name.casefold() for task in tasks]
    for index, task in enumerate(tasks):
        if names[index] in names[:index]:
            raise ValueError(f"Two tasks are named {task.name!r}, letter case aside. Give each its own name.")
    return [ReadTask(task.name, _rows(task, "train"), _test(task), _rows(task, "validation")) for task in tasks]


def _rows(task: Task, split: str) -> Part | None:
    if (data := getattr(task, split)) is None:
        return None
    where = f"The {split} data of the task {task.name!r}"
    part = open_part(data, where, task.name, "source" if split == "train" else "slice")
    if is_stream(part.rows):
        raise ValueError(f"{where} is a stream, and a task must end. Take a sample, or see ReplayBuffer for streams.")
    part = _with_label_names(part)
    standardized = map_rows(part, lambda row: standard_row(row, answers=True))
    if _needs_text(first_row(standardized)):  # Its trainer would find a bad row only after the earlier tasks.
        check_rows(standardized, raw_format, _CHECKED_ROWS)
    return part


def _needs_text(row: Row) -> bool:
    """Return whether a row is untokenized, or has an answer but no input."""
    answers = ("label", "labels", "completion")
    return is_raw(row) or (isinstance(row, Mapping) and all(key in answers or row[key] is None for key in row))


def _test(task: Task) -> Slice:
    settings = task.test if isinstance(task.test, Slice) else Slice(task.test)
    where = f"The test data of the task {task.name!r}"
    if not (is_from_lm_eval(settings.data) or is_standard(settings.data)):
        settings = replace(settings, data=_with_label_names(open_part(settings.data, where, task.name, "slice")))
    slices = load_slices({task.name: replace(settings, target=True)}, where)
    if len(slices) > 1:
        raise ValueError(f"{where} has {len(slices)} slices, and a task has one score. Pass one of them.")
    return slices[0]


def _with_label_names(part: Part) -> Part:
    """Replace `ClassLabel` indices with names. Each dataset counts from 0, so only names tell tasks' classes apart."""
    for column, feature in (getattr(part.rows, "features", None) or {}).items():
        if column in ("label", "labels") and isinstance(feature, datasets.ClassLabel) and not is_stream(part.rows):
            table = cast(datasets.Dataset, part.rows)
            names = [feature.names[index] if (index or 0) >= 0 else None for index in table[column]]
            return replace(part, rows=table.remove_columns(column).add_column(column, names))
    return part


def with_label_ids(part: Part, label_id: Callable[[object], object]) -> Part:
    """Replace label names with class indices, for rows that go to the user's collator as they are."""

    def numbered(row: Row) -> Row:
        columns = [key for key in ("label", "labels") if isinstance(row, Mapping) and isinstance(row.get(key), str)]
        return {**row, columns[0]: label_id(row[columns[0]])} if columns else row

    if isinstance(part.rows, datasets.Dataset):
        for column in (key for key in ("label", "labels") if isinstance(part.rows[0].get(key), str)):
            ids = [label_id(name) for name in part.rows[column]]
            return replace(part, rows=part.rows.remove_columns(column).add_column(column, ids))
    first = first_row(part)
    return map_rows(part, numbered) if isinstance(part.rows, Sequence) or numbered(first) is not first else part


def save_test(test: Slice, path: Path) -> None:
    """Store a test slice, so that later calls need not name the task. A slice that JSON cannot hold is skipped."""
    settings = {field.name: getattr(test, field.name) for field in fields(test) if field.name != "data"}
    try:
        stored = {"settings": storable(settings), "rows": [storable(row) for row in test.data.rows]}
    except ValueError:
        return
    write_atomically(path, stored_json("task", TEST_VERSION, stored))


def load_test(name: str, path: Path) -> Slice:
    if not path.exists():
        raise ValueError(
            f"The test rows of the task {name!r} are not in {path}: rows or a metric that JSON cannot hold are not "
            f"kept. Put Task({name!r}, None, test) among the tasks."
        )
    stored = read_stored(path, "task", TEST_VERSION)
    return Slice(Part(name, stored["rows"], str(path)), **stored["settings"])
