"""A repair's rows, tokenized and set apart: to learn from, to choose by, and to report on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from typing import cast

import numpy as np

from replay_trainer.data.columns import Row
from replay_trainer.data.rows import Part, each_row, locate_errors, size_of
from replay_trainer.data.sources import Truncation
from replay_trainer.data.standardizing import standardize_part, training_layout
from replay_trainer.data.tokenizing import Encoder, is_raw
from replay_trainer.files import digest
from replay_trainer.inference.features import FeatureMaker, loss_requests
from replay_trainer.inference.requests import Likelihood

FEWEST_ROWS = 16


@dataclass(frozen=True)
class TokenizedRow:
    """A row as it was laid out, and as `input_ids` and `labels`."""

    source: str
    row: Row
    tokens: Row


@dataclass(frozen=True)
class SplitSize:
    """So many rows, or fewer if they come to so many tokens first."""

    rows: int
    tokens: float = float("inf")

    def count(self, rows: Sequence[TokenizedRow], at_most: int) -> int:
        """Of those at the front."""
        totals = np.cumsum([len(one.tokens["input_ids"]) for one in rows[: self.rows]])
        return min(max(int((totals <= self.tokens).sum()), FEWEST_ROWS), self.rows, at_most)


@dataclass
class Split:
    to_learn: list[TokenizedRow]
    validation: list[Row]
    reported: list[TokenizedRow]

    @property
    def train(self) -> list[Row]:
        return [one.tokens for one in self.to_learn]

    @classmethod
    def of(cls, rows: list[TokenizedRow], validation: SplitSize, reported: SplitSize, argument: str) -> "Split":
        """At least half are left to learn from."""
        if len(rows) < FEWEST_ROWS:
            raise ValueError(
                f"{argument} has {len(rows)} distinct rows with labelled tokens, and a repair needs {FEWEST_ROWS}. "
                "Some hundreds are best."
            )
        held_out = validation.count(rows, len(rows) // 4)
        shown = held_out + reported.count(rows[held_out:], len(rows) // 4)
        return cls(rows[shown:], [one.tokens for one in rows[:held_out]], rows[held_out:shown])


@dataclass
class RowSampler:
    """Draws the same rows each time. A row that it has drawn before, for either side, is passed over."""

    features: FeatureMaker
    seed: int
    truncations: list[Truncation] = field(default_factory=list)
    _seen: set[str] = field(default_factory=set)

    def sample(self, parts: Sequence[Part], encoder: Encoder, count: int) -> list[TokenizedRow]:
        """From each part in turn, so that a small source has its say."""
        turns = zip_longest(*(self._rows(part, encoder) for part in parts))
        return list(islice(filter(None, chain.from_iterable(turns)), count))

    def _rows(self, part: Part, encoder: Encoder) -> Iterator[TokenizedRow]:
        part = standardize_part(part, training_layout(encoder))
        self.truncations.append(truncation := Truncation(repr(part.name), encoder.max_length))
        if size := size_of(part.rows):
            part = part.only(np.random.default_rng(self.seed).permutation(size))
        for index, row in enumerate(each_row(part.rows)):
            with locate_errors(part.where(index)):
                encoded = encoder.encode(row, add_eos=True) if is_raw(row) else row
                requests, is_cut = loss_requests(self.features(encoded), encoder)
                if not all(isinstance(request, Likelihood) for request in requests):
                    raise ValueError("a repair takes text, or 'input_ids' with their 'labels', and no other inputs.")
            truncation.count(is_cut, bool(requests))
            for request in cast(list[Likelihood], requests):
                tokens = {"input_ids": request.input_ids, "labels": request.labels}
                if (key := digest(tokens)) not in self._seen:
                    self._seen.add(key)
                    yield TokenizedRow(part.name, row, tokens)
