"""Validation items: they predict whether the report will pass, and the report never uses them.

`keep_budget` steers by them, and `repair` chooses by them.
"""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from replay_trainer.data.rows import Part, size_of
from replay_trainer.evaluate.budgets import Budgets
from replay_trainer.evaluate.item_maker import ItemMaker
from replay_trainer.evaluate.slices import Slice
from replay_trainer.evaluate.standard_suite import validation_split
from replay_trainer.evaluate.statistics import PER_TOKEN, Drop, MeanDrop, PairedDrop
from replay_trainer.evaluate.suite import COUPLED_BATCH_SIZE, EncodedSlice, Scores, Suite
from replay_trainer.scoped import private_rng

FEWEST_DOCUMENTS, MOST_DOCUMENTS = 8, 64
_SHARE_OF_SLICE, _SHARE_OF_SOURCE = 1 / 3, 0.1
LEAST_KEPT = 0.25  # Weights that keep less than this share of a tune's gain are not worth having.


class TooFewItems(ValueError):
    """A slice is too small to spare validation items."""


class Prediction(NamedTuple):
    """A drop on validation items, and how many documents the report has for it."""

    drop: Drop
    reported_documents: int

    @property
    def upper_bound(self) -> float:
        """The top of the report's interval, if its documents behave as the validation items do."""
        return self.drop.interval(self.reported_documents / self.drop.clusters)[1]


class ValidationItems:
    """Finds validation items for each slice that has a budget.

    They are the standard suite's validation split, or else rows of the replay source that has the slice's name, or
    else a part of the slice.

    Args:
        suite: The report's slices. It is left as it is.
        replay: The replay sources that rows may be taken from.
        purpose: Begins the error for a slice that is too small to split, such as "keep_budget steers".

    Attributes:
        suite: The validation slices.
        reported: The slices that are left for the report.
        replay: The replay sources, less any rows that were taken.
        origins: Where each validation slice came from, in words.
    """

    def __init__(self, suite: Suite, maker: ItemMaker, budgets: Budgets, replay: list[Part], purpose: str) -> None:
        self.budgets = budgets
        self.suite = copy.copy(suite)
        self.suite.slices = {}
        self.reported = dict(suite.slices)
        self.replay = list(replay)
        self.origins: dict[str, str] = {}
        for name, whole in suite.slices.items():
            counts_in_overall = not whole.is_target and whole.unit in budgets.overall
            if name in budgets.slices or counts_in_overall:
                self.suite.slices[name], self.origins[name] = self._take_items(name, whole, maker, purpose)
        self._reported_documents = {name: len(_documents(self.reported[name])) for name in self.suite.slices}

    def _take_items(self, name: str, whole: EncodedSlice, maker: ItemMaker, purpose: str) -> tuple[EncodedSlice, str]:
        if whole.suite and (split := validation_split(whole.settings.data)):
            return EncodedSlice(replace(whole.settings, data=split), maker), "the suite's validation items"
        for index, source in enumerate(self.replay):
            is_match = whole.unit == "loss" and source.name.casefold() == name.casefold()
            if is_match and (parts := _split_source(source)):
                held_out, self.replay[index] = parts
                with private_rng(0):
                    items = EncodedSlice(Slice(held_out, metric="loss"), maker)
                items.name = name
                return items, "held-out replay rows"
        budget = self.budgets.slices.get(name)
        items, self.reported[name] = _split_slice(whole, budget.on(100) if budget else math.inf, purpose)
        return items, "items taken out of the slice"

    def predict(self, base: Mapping[str, Scores], tuned: Mapping[str, Scores]) -> dict[str, Prediction]:
        """Return each slice's prediction, and each overall one, by the names that `max_drop` gives them."""
        predictions = {}
        paired = {name: items.paired(base[name], tuned[name]) for name, items in self.suite.slices.items()}
        for name, drop in paired.items():
            predictions[name] = Prediction(drop, self._reported_documents[name])
        for unit in self.budgets.overall:
            names = [name for name in self.suite.slices_in_mean(base) if self.suite.slices[name].unit == unit]
            documents = sum(self._reported_documents[name] for name in names)
            predictions[f"overall_{unit}"] = Prediction(MeanDrop([paired[name] for name in names]), documents)
        return predictions


def best_within_budget(
    kept: Mapping[str, float], passes: Callable[[str], bool], forgetting: Mapping[str, float] | None = None
) -> str | None:
    """Return the name of the candidate weights that keep most of a tune's gain and are within the budget, or None.

    Args:
        kept: The share of the gain that each candidate keeps.
        passes: Scores a candidate, which is costly. The one that is returned was the last to be scored.
        forgetting: A cheap estimate for each candidate. One that forgets more than one that failed is not scored.
    """
    worth_having = [name for name, share in kept.items() if share >= LEAST_KEPT]
    least_that_failed = math.inf
    for name in sorted(worth_having, key=lambda name: -kept[name]):
        if forgetting is not None:
            if not forgetting[name] < least_that_failed:
                continue
            least_that_failed = forgetting[name]
        if passes(name):
            return name
    return None


def _split_source(source: Part) -> tuple[Part, Part] | None:
    """Return the validation rows and those left to replay, unless the source is a stream or too small to spare any."""
    size = size_of(source.rows) or 0
    held_out = min(int(_SHARE_OF_SOURCE * size), MOST_DOCUMENTS)
    if held_out < 2 * FEWEST_DOCUMENTS:
        return None
    order = np.random.default_rng(0).permutation(size)
    return source.only(np.sort(order[:held_out])), source.only(np.sort(order[held_out:]))


def _documents(items: EncodedSlice) -> list[list[int]]:
    """Return the items' indices, grouped by document."""
    groups: dict[int | str, list[int]] = {}
    for index, document in enumerate(items.documents):
        groups.setdefault(index if document is None else str(document), []).append(index)
    return list(groups.values())


def _split_slice(whole: EncodedSlice, budget: float, purpose: str) -> tuple[EncodedSlice, EncodedSlice]:
    """Return the validation items and those left to report. A document stays on one side."""
    documents = _documents(whole)
    unchanged = PairedDrop.of([0, 0], [0, 0], [1, 1], "loss" if whole.unit in PER_TOKEN else "accuracy")
    fewest_to_pass = unchanged.items_to_decide(budget)
    if fewest_to_pass is None:
        raise TooFewItems(f"No number of items shows a drop of at most {budget:g} on {whole.name!r}. Raise max_drop.")
    needed = max(3 * FEWEST_DOCUMENTS, min(math.ceil(1.5 * fewest_to_pass), fewest_to_pass + MOST_DOCUMENTS))
    if len(documents) < needed:
        if len(documents) != len(whole.items):
            things = "documents"
        else:
            things = f"batches of {COUPLED_BATCH_SIZE} rows" if whole.all_rows else "items"
        raise TooFewItems(
            f"{purpose} on part of the slice {whole.name!r} and reports on the rest. At a budget of "
            f"{budget:g} that needs {needed:,} {things}, and it has {len(documents):,}. Add some, or leave the slice "
            "out of max_drop."
        )
    held_out = min(int(_SHARE_OF_SLICE * len(documents)), MOST_DOCUMENTS)
    order = np.random.default_rng(0).permutation(len(documents))
    validation = sorted(index for document in order[:held_out] for index in documents[document])
    reported = sorted(index for document in order[held_out:] for index in documents[document])
    return whole.only(validation), whole.only(reported)
