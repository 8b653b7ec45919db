"""Items to steer on, which the final report never uses."""

import math

import numpy as np

from replay_trainer.data.rows import Part, size_of
from replay_trainer.evaluate.statistics import PER_TOKEN, PairedDrop
from replay_trainer.evaluate.suite import COUPLED_ROWS, ReadySlice

FEWEST_DOCUMENTS, MOST_DOCUMENTS = 8, 64
_SLICE_SHARE, _SOURCE_SHARE = 1 / 3, 0.1


def held_out_rows(part: Part) -> tuple[Part, Part] | None:
    """The rows to steer on and those left to replay, unless the source is a stream or too small to spare any."""
    size = size_of(part.rows) or 0
    held = min(int(_SOURCE_SHARE * size), MOST_DOCUMENTS)
    if held < 2 * FEWEST_DOCUMENTS:
        return None
    order = np.random.default_rng(0).permutation(size)
    return part.only(np.sort(order[:held])), part.only(np.sort(order[held:]))


def documents_of(ready: ReadySlice) -> list[list[int]]:
    members: dict[int | str, list[int]] = {}
    for index, document in enumerate(ready.documents):
        members.setdefault(index if document is None else str(document), []).append(index)
    return list(members.values())


def split_slice(ready: ReadySlice, budget: float, user: str = "keep_budget steers") -> tuple[ReadySlice, ReadySlice]:
    """The items to steer on and those to report. A document stays on one side."""
    documents = documents_of(ready)
    held = min(int(_SLICE_SHARE * len(documents)), MOST_DOCUMENTS)
    to_pass = _items_to_pass(ready.unit, budget)
    if to_pass is None:
        raise ValueError(f"No number of items shows a drop of at most {budget:g} on {ready.name!r}. Raise max_drop.")
    needed = max(3 * FEWEST_DOCUMENTS, min(math.ceil(1.5 * to_pass), to_pass + MOST_DOCUMENTS))
    if len(documents) < needed:
        things = f"batches of {COUPLED_ROWS} rows" if ready.all_rows else "items"
        things = things if len(documents) == len(ready.items) else "documents"
        raise ValueError(
            f"{user} on part of the slice {ready.name!r} and reports on the rest. At a budget of "
            f"{budget:g} that needs {needed:,} {things}, and it has {len(documents):,}. Add some, or leave the slice "
            "out of max_drop."
        )
    order = np.random.default_rng(0).permutation(len(documents))
    steering, reported = (sorted(i for at in side for i in documents[at]) for side in (order[:held], order[held:]))
    return ready.only(steering), ready.only(reported)


def _items_to_pass(unit: str, budget: float) -> int | None:
    """The fewest whose interval is within the budget when none of them changes."""
    return PairedDrop.of([0, 0], [0, 0], [1, 1], "loss" if unit in PER_TOKEN else "accuracy").items_to_decide(budget)
