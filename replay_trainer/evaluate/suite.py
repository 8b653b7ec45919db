"""The one harness: the trainers and `compare` both score a model through a `Suite`."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, pairwise
from typing import TypeVar

from replay_trainer.data.columns import Row, is_blank
from replay_trainer.data.overlap import Overlap, OverlapIndex
from replay_trainer.data.rows import Part, each_row, naming
from replay_trainer.data.sources import Truncation
from replay_trainer.data.standardizing import IgnoredColumns, without_undesirable
from replay_trainer.data.turns import truth
from replay_trainer.evaluate.bootstrap import CorpusDrop
from replay_trainer.evaluate.item import Item
from replay_trainer.evaluate.item_maker import ItemMaker
from replay_trainer.evaluate.lm_eval_tasks import TaskItem
from replay_trainer.evaluate.slices import Slice, suite_of
from replay_trainer.evaluate.standard_suite import is_standard
from replay_trainer.evaluate.statistics import Drop, PairedDrop
from replay_trainer.files import digest, list_digest
from replay_trainer.inference.requests import Answer, Decoding, Generation, Prompt, Request
from replay_trainer.report.findings import Overlaps
from replay_trainer.scoped import private_rng

COUPLED_ROWS = 8
Value = TypeVar("Value")


@dataclass
class Scores:
    """One model on one slice. The slice's score is sum(values) / sum(weights).

    `endings` has each item's turns that should end, how many the model ended, and the sum of its chances of doing so.
    `references` are the base model's answers that drift is measured from. `failures` name, by item, what a server did
    in place of answering, and `incomplete` why an answer of its counts as wrong.
    """

    values: list[float]
    weights: list[int]
    cut_short: int
    outputs: list[str] = field(default_factory=list)
    endings: list[list[float]] = field(default_factory=list)
    references: list[Answer] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)
    incomplete: dict[int, str] = field(default_factory=dict)

    def only(self, indices: list[int]) -> "Scores":
        def kept(column: list[Value]) -> list[Value]:
            return [column[at] for at in indices]

        return Scores(kept(self.values), kept(self.weights), self.cut_short, kept(self.outputs), kept(self.endings))


class EncodedSlice:
    """A slice's rows as items for one model's tokenizer."""

    def __init__(self, settings: Slice, maker: ItemMaker) -> None:
        part: Part = settings.data
        self.name, self.settings, self.suite = part.name, settings, suite_of(part)
        self.truncation = Truncation(f"the slice {part.name!r}", maker.encoder.max_length)
        self.items: list[Item] = []
        self.rows: list[Row] = []
        self._places: list[str] = []
        ignored = IgnoredColumns(part.origin)
        part = without_undesirable(part, lambda row: maker.laid_out(row, settings))
        rows = list(each_row(part.rows))
        self.all_rows = rows if maker.couples_rows else None  # Beside `rows`, which then has each batch's first.
        for index, end in pairwise(_bounds(len(rows), maker.couples_rows, part.origin)):
            with naming(part.where(index)):
                row = rows[index]
                item = (
                    maker.of_batch(rows[index:end], settings)
                    if maker.couples_rows
                    else maker.make(row, settings, ignored)
                )
                if self.items and item.kind != self.items[0].kind:
                    metrics = f"{self.items[0].metric!r} and {item.metric!r}"
                    raise ValueError(f"the slice {part.name!r} mixes {metrics}, which share no unit. Make two slices.")
            self.truncation.count(item.truncated, bool(item.requests))
            if item.requests:
                self.items.append(item)
                self.rows.append(row)
                self._places.append(part.where(index))
        if not self.items:
            raise ValueError(f"The slice {part.name!r} ({part.origin}) has no labelled tokens, so it cannot be scored.")
        metrics_used = {item.metric for item in self.items}
        self.unit = self.items[0].unit
        self._is_ratio = bool(self.items[0].weigh) and self.unit != "drift"
        if self._is_ratio and not any(item.expected for item in self.items):
            raise ValueError(f"The slice {part.name!r} ({part.origin}) has no entities, so it has no F1.")
        self.metric = metrics_used.pop() if len(metrics_used) == 1 else "accuracy"
        self.is_target = settings.target or self._is_marked_target()
        self.documents = self._column("document")

    def only(self, indices: list[int]) -> "EncodedSlice":
        part = copy.copy(self)
        for name in ("keys", "rows_digest"):
            vars(part).pop(name, None)
        for name in ("items", "rows", "documents", "_places"):
            setattr(part, name, [getattr(self, name)[index] for index in indices])
        return part

    def following(self, base: Scores) -> "EncodedSlice":
        """As any model but the base is asked it."""
        if not base.references:
            return self
        later = copy.copy(self)
        pairs = zip(self.items, base.references, strict=True)
        later.items = [item.following(reference) for item, reference in pairs if item.following]
        return later

    def _column(self, name: str) -> list[object]:
        values = (row.get(name) if isinstance(row, Mapping) else None for row in self.rows)
        return [None if is_blank(value) else value for value in values]

    def _is_marked_target(self) -> bool:
        """A blank beside a mark is refused: one stray cell would otherwise exempt the whole slice from its budget."""
        marks = self._column("is_target")
        readings = [False if mark is None else truth(mark) for mark in marks]
        for place, mark, reading in zip(self._places, marks, readings, strict=True):
            if reading is None or reading != readings[0]:
                raise ValueError(
                    f"{place}: 'is_target' must be true or false for all of the slice {self.name!r}, but is "
                    f"{'blank' if mark is None else repr(mark)} here. Give the target's rows a slice of their own."
                )
        return bool(readings[0])

    @cached_property
    def keys(self) -> list[str]:
        """The same for items that ask the same of the model."""
        return [digest([vars(request) for request in item.requests]) for item in self.items]

    @cached_property
    def rows_digest(self) -> str:
        """The same for any model. An lm-eval task's items count by their prompts."""

        def content(row: Row) -> object:
            if not isinstance(row, Mapping):
                return row
            kept = {key: value for key, value in row.items() if not (value is None or isinstance(value, TaskItem))}
            return {str(key): value for key, value in kept.items() if key != "slice"}

        return list_digest(map(content, self.all_rows or self.rows))

    @property
    def generates(self) -> bool:
        return all(isinstance(item.requests[0], Generation | Decoding | Prompt) for item in self.items)

    def paired(self, base: Scores, tuned: Scores) -> Drop:
        if self._is_ratio:
            columns = (base.values, base.weights, tuned.values, tuned.weights)
            return CorpusDrop.of(columns, self.unit, self.documents, self.keys)
        return PairedDrop.of(base.values, tuned.values, base.weights, self.unit, self.documents, self.keys)

    def judge(self, answers: Iterable[Answer]) -> Scores:
        """Takes this slice's answers from the front of an iterator."""
        scores = Scores([], [], 0)
        for item, place in zip(self.items, self._places, strict=True):
            own, after = list(islice(answers, len(item.requests))), list(islice(answers, len(item.ending)))
            if failure := next((answer["failure"] for answer in own + after if "failure" in answer), None):
                scores.failures[len(scores.values)] = failure
                scores.values.append(0)
                scores.weights.append(0)
                scores.outputs.append("")
                scores.endings.append([0, 0, 0])
                continue
            if cause := next((answer["incomplete"] for answer in own if "incomplete" in answer), None):
                scores.incomplete[len(scores.values)] = cause
            if any(answer.get("nan") or math.isnan(answer.get("loss", 0)) for answer in own):
                scores.values.append(math.nan)
            elif cause and self.unit == "accuracy":  # An error rate counts the missing words itself.
                scores.values.append(0.0)
            else:
                with naming(place):
                    scores.values.append(float(item.judge(own)))
            tokens = sum(answer["tokens"] for answer in own) if self.unit == "loss" else 1
            scores.weights.append(item.weigh(own) if item.weigh else tokens)
            scores.outputs.append(item.show(own))
            scores.references += own if item.following else []
            scores.cut_short += item.must_end and any(answer.get("cut") for answer in own)
            endings = [_ending(answer) for answer in own + after] if item.must_end else [[0, 0, 0]]
            scores.endings.append([sum(counts) for counts in zip(*endings, strict=True)])
        return scores


def _bounds(rows: int, are_coupled: bool, origin: str) -> list[int]:
    """Of each item's rows. Coupled ones go in batches of one size, but that a last row alone joins the one before."""
    if are_coupled and rows < 2:
        raise ValueError(f"{origin} has one row, but the loss compares a batch's rows with each other. Add some.")
    return [*(range(0, rows - 1, COUPLED_ROWS) if are_coupled else range(rows)), rows]


def _ending(answer: Answer) -> list[float]:
    if "cut" in answer:
        return [1, int(not answer["cut"]), int(not answer["cut"])]
    return answer.get("ending") or [0, 0, 0]


class Suite:
    def __init__(self, slices: list[Slice], maker: ItemMaker) -> None:
        self.encoder, self.gives_openings = maker.encoder, maker.gives_openings
        with private_rng(0):  # A collator may mask tokens at random.
            self.slices = {own.data.name: EncodedSlice(own, maker) for own in slices if maker.can_ask(own)}
        self._left_out = [own.data.name for own in slices if own.data.name not in self.slices]

    def notices(self) -> list[str]:
        found = [ready.truncation.notice() for ready in self.slices.values()]
        if self._left_out:
            found.append(f"These slices need a chat template, and were left out: {', '.join(self._left_out)}.")
        if not self.gives_openings and any(is_standard(ready.suite) for ready in self.slices.values()):
            found.append(
                "A server cannot be given an answer's opening, so both models wrote whole answers to the standard "
                "suite. Such scores differ from those of two local models."
            )
        return [notice for notice in found if notice]

    def following(self, base: Mapping[str, Scores]) -> "Suite":
        later = copy.copy(self)
        later.slices = {name: ready.following(base[name]) for name, ready in self.slices.items()}
        return later

    @property
    def requests(self) -> list[Request]:
        items = (item for ready in self.slices.values() for item in ready.items)
        return [request for item in items for request in item.requests + item.ending]

    def judge(self, answers: list[Answer]) -> dict[str, Scores]:
        remaining = iter(answers)
        with private_rng(0):
            return {name: ready.judge(remaining) for name, ready in self.slices.items()}

    def fingerprints(self) -> dict[str, str]:
        """Changes when a slice's scores would no longer pair with earlier ones."""
        return {
            name: digest([[item.metric, item.expected, *map(vars, item.requests)] for item in ready.items])
            for name, ready in self.slices.items()
        }

    def index(self, rows: Mapping[str, list[Row]] | None = None) -> OverlapIndex:
        tokenizer = getattr(self.encoder.processing_class, "tokenizer", self.encoder.processing_class)
        return OverlapIndex((rows or self._rows).values(), tokenizer)

    @property
    def _rows(self) -> dict[str, list[Row]]:
        return {name: ready.all_rows or ready.rows for name, ready in self.slices.items()}

    def overlap(
        self, parts: Iterable[tuple[Part, int | None]], unprepared: Mapping[str, list[Row]] | None = None
    ) -> Overlaps:
        """How many of each slice's items stand in `parts`, each given with the most rows to read of it.

        `unprepared` stands for the slices that a trainer has templated or packed.
        """
        items = self._rows | dict(unprepared or {})
        index, found, complete = self.index(items), Overlap(), True
        for part, most_rows in parts:
            rows = iter(each_row(part.rows))
            with private_rng(0):
                index.search(islice(rows, most_rows), found)
                complete &= part.is_whole and next(rows, None) is None
        counts, start = {}, 0
        for name, held in items.items():
            own = set(range(start, start := start + len(held)))
            counts[name] = {"exact": len(own & found.exact), "near": len(own & found.near)}
        return {"rows_checked": found.rows, "complete": complete, "slices": counts}
