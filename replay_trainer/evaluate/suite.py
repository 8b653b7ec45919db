"""`Suite`: the evaluation harness through which both the trainers and `compare` score a model."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, pairwise
from statistics import fmean
from typing import TypeVar

from replay_trainer.data.columns import Row, is_blank
from replay_trainer.data.overlap import Overlap, OverlapIndex
from replay_trainer.data.rows import Part, each_row, locate_errors
from replay_trainer.data.sources import Truncation
from replay_trainer.data.standardizing import IgnoredColumns, without_undesirable
from replay_trainer.data.turns import parse_bool
from replay_trainer.evaluate.item import Item
from replay_trainer.evaluate.item_maker import ItemMaker
from replay_trainer.evaluate.lm_eval_tasks import TaskItem
from replay_trainer.evaluate.public_benchmarks import BenchmarkDocument
from replay_trainer.evaluate.slices import Slice, suite_of
from replay_trainer.evaluate.statistics import CorpusDrop, Drop, PairedDrop
from replay_trainer.evaluate.style import FixedStyle
from replay_trainer.evaluate.traits import Traits, plain_form, traits_of
from replay_trainer.files import digest, list_digest
from replay_trainer.inference.requests import Answer, Decoding, Generation, Prompt, Request
from replay_trainer.report.findings import Benchmark, Overlaps
from replay_trainer.scoped import private_rng

COUPLED_BATCH_SIZE = 8
LEAST_MEASURABLE = 10  # The base model's score, in points, below which a slice of the standard suite says nothing.
Value = TypeVar("Value")


@dataclass
class Scores:
    """One model's results on one slice. The slice's score is sum(values) / sum(weights).

    Attributes:
        values, weights: Each item's part of the numerator and of the denominator.
        cut_short: The number of generations that reached the token limit.
        outputs: Each item's answer as text, for the report's examples.
        endings: For each item: the number of turns that should end, how many the model ended, and the sum of its
            probabilities of ending them.
        references: The base model's answers, from which drift is measured.
        failures: By item index, why a server gave no answer.
        incomplete: By item index, why a server's answer counts as wrong.
        traits: For each item that generates, what the health checks need to know of its answer.
        answers: For each item that generates, the model's answer. A checkpoint does not store these.
    """

    values: list[float]
    weights: list[int]
    cut_short: int
    outputs: list[str] = field(default_factory=list)
    endings: list[list[float]] = field(default_factory=list)
    references: list[Answer] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)
    incomplete: dict[int, str] = field(default_factory=dict)
    traits: list[Traits | None] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)

    def only(self, indices: list[int]) -> "Scores":
        """Return the scores of the items at `indices`, without references, failures or incomplete answers."""

        def kept(column: list[Value]) -> list[Value]:
            return [column[index] for index in indices] if column else []

        traits = kept(self.traits)
        cut_short = sum("cut" in one["flags"] for one in traits if one)
        scores = Scores(kept(self.values), kept(self.weights), cut_short, kept(self.outputs), kept(self.endings))
        return replace(scores, traits=traits, answers=kept(self.answers))

    def shown(self, index: int) -> str:
        """Return an item's output for a reader, after its thought if it has one."""
        output = self.outputs[index] if self.outputs else "(not kept)"
        answer = self.answers[index] if self.answers else {}
        if "thought" not in answer or (answer["thought"] and answer["thought"] in output):
            return output
        return f"<think>{answer['thought']}{'</think>' if answer['thought_is_closed'] else ''}{output}"


class EncodedSlice:
    """A slice's rows, encoded as items for one model's tokenizer.

    Attributes:
        suite: The name of the built-in suite that the slice comes from, if any.
        benchmark: The public benchmark that the slice is, if any.
        items: The items that have something to score.
        rows: Each item's row. If the loss couples rows, an item is a batch, and this is the batch's first row.
        all_rows: Every row if the loss couples rows, and otherwise None.
        documents: Each item's `document` column, or None.
    """

    def __init__(self, settings: Slice, maker: ItemMaker) -> None:
        part: Part = settings.data
        self.name = part.name
        self.settings = settings
        self.suite = suite_of(part)
        self.truncation = Truncation(f"the slice {part.name!r}", maker.encoder.max_length)
        self.items: list[Item] = []
        self.rows: list[Row] = []
        self._row_locations: list[str] = []
        ignored = IgnoredColumns(part.origin)
        part = without_undesirable(part, lambda row: maker.laid_out(row, settings))
        rows = list(each_row(part.rows))
        self.all_rows = rows if maker.couples_rows else None
        for index, end in pairwise(_item_bounds(len(rows), maker.couples_rows, part.origin)):
            with locate_errors(part.where(index)):
                row = rows[index]
                if maker.couples_rows:
                    item = maker.make_batch_item(rows[index:end], settings)
                else:
                    item = maker.make(row, settings, ignored)
                if self.items and item.kind != self.items[0].kind:
                    metrics = f"{self.items[0].metric!r} and {item.metric!r}"
                    raise ValueError(f"the slice {part.name!r} mixes {metrics}, which share no unit. Make two slices.")
            self.truncation.count(item.truncated, bool(item.requests))
            if item.requests:
                self.items.append(item)
                self.rows.append(row)
                self._row_locations.append(part.where(index))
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
        first = self._column("task_item")[0]
        self.benchmark: Benchmark | None = first.benchmark.description if isinstance(first, BenchmarkDocument) else None

    def only(self, indices: list[int]) -> "EncodedSlice":
        """Return a copy with only the items at `indices`."""
        part = copy.copy(self)
        for name in ("keys", "rows_digest"):
            vars(part).pop(name, None)  # Clears the cached property.
        for name in ("items", "rows", "documents", "_row_locations"):
            setattr(part, name, [getattr(self, name)[index] for index in indices])
        return part

    def following(self, base: Scores) -> "EncodedSlice":
        """Return the slice to score other models on, given the base model's scores. Only drift items change."""
        if not base.references:
            return self
        updated = copy.copy(self)
        pairs = zip(self.items, base.references, strict=True)
        updated.items = [item.following(reference) for item, reference in pairs if item.following]
        return updated

    def _column(self, name: str) -> list[object]:
        values = (row.get(name) if isinstance(row, Mapping) else None for row in self.rows)
        return [None if is_blank(value) else value for value in values]

    def _is_marked_target(self) -> bool:
        """Return whether the rows' `is_target` column is true, or raise if the rows disagree.

        A blank counts as false, so that one stray cell cannot exempt the whole slice from its budget.
        """
        cells = self._column("is_target")
        flags = [False if cell is None else parse_bool(cell) for cell in cells]
        for location, cell, flag in zip(self._row_locations, cells, flags, strict=True):
            if flag is None or flag != flags[0]:
                raise ValueError(
                    f"{location}: 'is_target' must be true or false for all of the slice {self.name!r}, but is "
                    f"{'blank' if cell is None else repr(cell)} here. Give the target's rows a slice of their own."
                )
        return bool(flags[0])

    @cached_property
    def keys(self) -> list[str]:
        """A hash of each item's requests, which identifies repeated items."""
        return [digest([vars(request) for request in item.requests]) for item in self.items]

    @cached_property
    def rows_digest(self) -> str:
        """A hash of the rows that does not depend on the model. For an lm-eval task it covers the prompts."""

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
        """Return the drop between two models' scores on this slice."""
        if self._is_ratio:
            columns = (base.values, base.weights, tuned.values, tuned.weights)
            return CorpusDrop.of(columns, self.unit, self.documents, self.keys)
        return PairedDrop.of(base.values, tuned.values, base.weights, self.unit, self.documents, self.keys)

    def judge(self, answers: Iterable[Answer], style: FixedStyle | None, seen: dict[str, int]) -> Scores:
        """Return the slice's scores, consuming its answers from the front of the iterator `answers`.

        With a `style`, an answer counts as correct if it is so without that style's greeting or sign-off.
        `seen` numbers the model's distinct answers, across slices.
        """
        scores = Scores([], [], 0)
        references = {plain_form(one) for item in self.items for one in item.expected.split(" | ")}
        for index, (item, location) in enumerate(zip(self.items, self._row_locations, strict=True)):
            item_answers = list(islice(answers, len(item.requests)))
            all_answers = item_answers + list(islice(answers, len(item.ending)))
            failure = next((answer["failure"] for answer in all_answers if "failure" in answer), None)
            if failure:
                scores.failures[index] = failure
                scores.values.append(0)
                scores.weights.append(0)
                scores.outputs.append("")
                scores.endings.append([0, 0, 0])
                scores.traits.append(None)
                scores.answers.append({})
                continue
            incomplete = next((answer["incomplete"] for answer in item_answers if "incomplete" in answer), None)
            if incomplete:
                scores.incomplete[index] = incomplete
            if any(answer.get("nan") or math.isnan(answer.get("loss", 0)) for answer in item_answers):
                scores.values.append(math.nan)
            elif incomplete and self.unit == "accuracy":  # An error rate counts the missing words itself.
                scores.values.append(0.0)
            else:
                with locate_errors(location):
                    scores.values.append(_judge_item(item, item_answers, None if self.is_target else style))
            tokens = sum(answer["tokens"] for answer in item_answers) if self.unit == "loss" else 1
            scores.weights.append(item.weigh(item_answers) if item.weigh else tokens)
            scores.outputs.append(item.show(item_answers))
            is_generated = "text" in item_answers[0]
            is_correct = self.unit == "accuracy" and scores.values[-1] >= 0.5
            traits = traits_of(item, item_answers[0], is_correct, references, seen) if is_generated else None
            scores.traits.append(traits)
            scores.answers.append(item_answers[-1] | item_answers[0] if is_generated else {})
            if item.following:
                scores.references += item_answers
            if item.must_end and any(answer.get("cut") for answer in item_answers):
                scores.cut_short += 1
            endings = [_ending_counts(answer) for answer in all_answers] if item.must_end else [[0, 0, 0]]
            scores.endings.append([sum(counts) for counts in zip(*endings, strict=True)])
        return scores


def _judge_item(item: Item, answers: list[Answer], style: FixedStyle | None) -> float:
    value = float(item.judge(answers))
    if style and item.sees_beneath_style:
        for text in style.removed_from(answers[0]["text"]):
            value = max(value, float(item.judge([answers[0] | {"text": text}])))
    return value


def _item_bounds(rows: int, are_coupled: bool, origin: str) -> list[int]:
    """Return the index of each item's first row, followed by the number of rows.

    Coupled rows go in batches of `COUPLED_BATCH_SIZE`. A single row that is left over joins the last batch.
    """
    if not are_coupled:
        return list(range(rows + 1))
    if rows < 2:
        raise ValueError(f"{origin} has one row, but the loss compares a batch's rows with each other. Add some.")
    return [*range(0, rows - 1, COUPLED_BATCH_SIZE), rows]


def _ending_counts(answer: Answer) -> list[float]:
    """Return one answer's part of `Scores.endings`."""
    if "cut" in answer:
        return [1, int(not answer["cut"]), int(not answer["cut"])]
    return answer.get("ending") or [0, 0, 0]


class Suite:
    """The encoded slices for one model. Run `requests` on the model, and pass its answers to `judge`.

    Args:
        scope: "everywhere" if a new style or language is intended, and so is not damage.
        like: The base model's suite. This one then has the same slices, even those that this model has no template for.

    Attributes:
        training_format: The openings of the training answers, as `traits.format_of` gives them.
        drafts: The base model's answers by prompt, which speed up another model's generation.
    """

    def __init__(
        self, slices: list[Slice], maker: ItemMaker, scope: str | None = None, like: "Suite | None" = None
    ) -> None:
        self.encoder = maker.encoder
        self.is_beside_server = maker.is_beside_server
        self.scope = scope
        self.training_format: frozenset[str] = frozenset()
        self.drafts: dict[tuple[int, ...], list[int]] = {}
        self.slices: dict[str, EncodedSlice] = {}
        self._left_out: dict[str, list[str]] = {}
        with private_rng(0):  # A collator may mask tokens at random.
            for loaded in slices:
                name = loaded.data.name
                if like and name not in like.slices:
                    continue
                if not like and (needed := maker.why_left_out(loaded)):
                    self._left_out.setdefault(needed, []).append(name)
                else:
                    self.slices[name] = EncodedSlice(loaded, maker)

    def notices(self) -> list[str]:
        """Return the report's notices on truncation and on slices that were left out."""
        found = [encoded.truncation.notice() for encoded in self.slices.values()]
        return [*filter(None, found), *self.left_out_notices()]

    def left_out_notices(self) -> list[str]:
        """Return those that name slices which this model cannot take. They are no cause for a warning."""
        left_out = self._left_out.items()
        return [f"These slices need {needed}, and were left out: {', '.join(names)}." for needed, names in left_out]

    def following(self, base: Mapping[str, Scores]) -> "Suite":
        """Return the suite to score other models on, given the base model's scores: with drafts, and drift items."""
        updated = copy.copy(self)
        updated.slices = {name: encoded.following(base[name]) for name, encoded in self.slices.items()}
        updated.drafts = {}
        for name, encoded in self.slices.items():
            for item, answer in zip(encoded.items, base[name].answers, strict=False):
                if isinstance(item.requests[0], Generation) and "predictions" in answer:
                    updated.drafts[tuple(item.requests[0].input_ids)] = answer["predictions"]
        return updated

    def slices_in_mean(self, base: Mapping[str, Scores]) -> list[str]:
        """Return the names of the slices that count in the overall drop.

        The standard suite's count only if the base model scores enough to show a loss. For a chat model, those that use
        likelihoods do not count either, so that the mean is the same for a served model.
        """
        retained = {name: encoded for name, encoded in self.slices.items() if not encoded.is_target}
        built_in = {name: encoded for name, encoded in retained.items() if encoded.suite}
        is_chat = any(item.must_end for encoded in built_in.values() if encoded.generates for item in encoded.items)
        measurable = [
            name
            for name, encoded in built_in.items()
            if fmean(base[name].values) >= LEAST_MEASURABLE / 100 and (encoded.generates or not is_chat)
        ]
        return [name for name in retained if name not in built_in or name in (measurable or built_in)]

    @property
    def items(self) -> list[Item]:
        return [item for encoded in self.slices.values() for item in encoded.items]

    @property
    def requests(self) -> list[Request]:
        return [request for item in self.items for request in item.requests + item.ending]

    def judge(self, answers: list[Answer]) -> dict[str, Scores]:
        """Return each slice's scores, from answers in the order of `requests`."""
        style = None
        if self.scope == "everywhere":
            style = FixedStyle.of([answer["text"] for answer in answers if "text" in answer])
        remaining = iter(answers)
        seen: dict[str, int] = {}
        with private_rng(0):
            return {name: encoded.judge(remaining, style, seen) for name, encoded in self.slices.items()}

    def fingerprints(self) -> dict[str, str]:
        """Return a hash for each slice, which changes when its scores can no longer be paired with earlier ones."""
        return {
            name: digest([[item.metric, item.expected, *map(vars, item.requests)] for item in encoded.items])
            for name, encoded in self.slices.items()
        }

    def index(self, rows: Mapping[str, list[Row]] | None = None) -> OverlapIndex:
        """Return an index for finding duplicates of `rows`, which are by default the suite's own."""
        tokenizer = getattr(self.encoder.processing_class, "tokenizer", self.encoder.processing_class)
        return OverlapIndex((rows or self._rows).values(), tokenizer)

    @property
    def _rows(self) -> dict[str, list[Row]]:
        return {name: encoded.all_rows or encoded.rows for name, encoded in self.slices.items()}

    def overlap(
        self, parts: Iterable[tuple[Part, int | None]], original_eval_rows: Mapping[str, list[Row]] | None = None
    ) -> Overlaps:
        """Return how many of each slice's items have an exact or near duplicate in `parts`.

        Args:
            parts: The data to search, each with the maximum number of rows to read, or None for all.
            original_eval_rows: The original rows of any slices that a trainer has templated or packed, by slice name.
        """
        items = self._rows | dict(original_eval_rows or {})
        index = self.index(items)
        found = Overlap()
        complete = True
        for part, max_rows in parts:
            rows = iter(each_row(part.rows))
            with private_rng(0):
                index.search(islice(rows, max_rows), found)
                complete &= part.is_whole and next(rows, None) is None
        counts = {}
        start = 0
        for name, slice_rows in items.items():
            positions = set(range(start, start + len(slice_rows)))
            counts[name] = {"exact": len(positions & found.exact), "near": len(positions & found.near)}
            start += len(slice_rows)
        return {"rows_checked": found.rows, "complete": complete, "slices": counts}
