"""The one harness: the trainers and `compare` both score a model through a `Suite`."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from replay_trainer.data.formats import naming
from replay_trainer.data.loading import Part, each_row
from replay_trainer.data.overlap import Overlap, OverlapIndex
from replay_trainer.data.sources import Truncation
from replay_trainer.evaluate.items import Item, ItemMaker
from replay_trainer.evaluate.slices import Slice
from replay_trainer.files import digest
from replay_trainer.scoped import private_rng
from replay_trainer.scoring.requests import Answer, Request

_TRUE, _FALSE = ("true", "1", "1.0", "yes"), ("false", "0", "0.0", "no")


@dataclass
class Scores:
    """One model on one slice. The slice's score is sum(values) / sum(weights)."""

    values: list[float]
    weights: list[int]
    cut_short: int
    outputs: list[str] = field(default_factory=list)


class ReadySlice:
    """A slice's rows as items for one model's tokenizer."""

    def __init__(self, settings: Slice, maker: ItemMaker) -> None:
        part: Part = settings.data
        self.name = part.name
        self.truncation = Truncation(f"the slice {part.name!r}", maker.encoder.max_length)
        self.items: list[Item] = []
        self.rows: list[Any] = []
        self._places: list[str] = []
        for index, row in enumerate(part.rows):
            with naming(part.where(index)):
                item = maker.make(row, settings)
                if self.items and (item.metric == "loss") != (self.items[0].metric == "loss"):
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
        self.unit = "loss" if metrics_used == {"loss"} else "accuracy"
        self.metric = metrics_used.pop() if len(metrics_used) == 1 else "accuracy"
        self.is_target = settings.target or self._is_marked_target()
        self.documents = self._column("document")

    def only(self, indices: list[int]) -> "ReadySlice":
        part = copy.copy(self)
        for name in ("items", "rows", "documents", "_places"):
            setattr(part, name, [getattr(self, name)[index] for index in indices])
        return part

    def _column(self, name: str) -> list[Any]:
        return [row.get(name) if isinstance(row, Mapping) else None for row in self.rows]

    def _is_marked_target(self) -> bool:
        marks = {str(mark).strip().lower() for mark in self._column("is_target") if mark is not None}
        if not (marks <= set(_TRUE) or marks <= set(_FALSE)):
            raise ValueError(
                f"'is_target' must be true or false for all of the slice {self.name!r}, not {sorted(marks)}."
            )
        return bool(marks & set(_TRUE))

    def judge(self, answers: Iterable[Answer]) -> Scores:
        """Takes this slice's answers from the front of an iterator."""
        scores = Scores([], [], 0)
        for item, place in zip(self.items, self._places, strict=True):
            own = list(islice(answers, len(item.requests)))
            with naming(place):
                is_nan = any(answer.get("nan") or math.isnan(answer.get("loss", 0)) for answer in own)
                scores.values.append(math.nan if is_nan else float(item.judge(own)))
            scores.weights.append(sum(answer["tokens"] for answer in own) if self.unit == "loss" else 1)
            scores.outputs.append(item.show(own))
            scores.cut_short += any(answer.get("cut") for answer in own)
        return scores


class Suite:
    def __init__(self, slices: list[Slice], maker: ItemMaker) -> None:
        self.encoder = maker.encoder
        with private_rng(0):  # A collator may mask tokens at random.
            self.slices = {ready.name: ready for ready in (ReadySlice(settings, maker) for settings in slices)}

    @property
    def requests(self) -> list[Request]:
        return [request for ready in self.slices.values() for item in ready.items for request in item.requests]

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

    def index(self) -> OverlapIndex:
        tokenizer = getattr(self.encoder.processing_class, "tokenizer", self.encoder.processing_class)
        return OverlapIndex((ready.rows for ready in self.slices.values()), tokenizer)

    def overlap(self, parts: Iterable[tuple[Part, int | None]]) -> dict[str, Any]:
        """How many of each slice's items stand in `parts`, each given with the most rows to read of it."""
        index, found, complete = self.index(), Overlap(), True
        for part, most_rows in parts:
            rows = iter(each_row(part.rows))
            with private_rng(0):
                index.search(islice(rows, most_rows), found)
                complete &= part.is_whole and next(rows, None) is None
        counts, start = {}, 0
        for name, ready in self.slices.items():
            own = set(range(start, start := start + len(ready.items)))
            counts[name] = {"exact": len(own & found.exact), "near": len(own & found.near)}
        return {"rows_checked": found.rows, "complete": complete, "slices": counts}
