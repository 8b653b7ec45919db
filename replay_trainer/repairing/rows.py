"""Samples and tokenizes a repair's rows, and splits them into training, validation and reported rows."""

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
    """A `row` in a standard layout, with the name of its `source`. `tokens` has its `input_ids` and `labels`."""

    source: str
    row: Row
    tokens: Row


@dataclass(frozen=True)
class SplitSize:
    """A limit on held-out rows. The limit on `tokens` never takes them below `FEWEST_ROWS`."""

    rows: int
    tokens: float = float("inf")

    def count(self, rows: Sequence[TokenizedRow], at_most: int) -> int:
        """Return how many rows to take from the front of `rows`."""
        running_tokens = np.cumsum([len(row.tokens["input_ids"]) for row in rows[: self.rows]])
        within_token_limit = int((running_tokens <= self.tokens).sum())
        return min(max(within_token_limit, FEWEST_ROWS), self.rows, at_most)


@dataclass
class Split:
    """The new or the old rows: those to train on, those that choose a candidate, and those for the report."""

    training_rows: list[TokenizedRow]
    validation: list[Row]
    reported: list[TokenizedRow]

    @property
    def train(self) -> list[Row]:
        """The tokens of `training_rows`."""
        return [row.tokens for row in self.training_rows]

    @classmethod
    def of(cls, rows: list[TokenizedRow], validation: SplitSize, reported: SplitSize, argument: str) -> "Split":
        """Split the rows, leaving at least half to train on. `argument` names them in the error."""
        if len(rows) < FEWEST_ROWS:
            raise ValueError(
                f"{argument} has {len(rows)} distinct rows with labelled tokens, and a repair needs {FEWEST_ROWS}. "
                "Some hundreds are best."
            )
        validation_end = validation.count(rows, len(rows) // 4)
        reported_end = validation_end + reported.count(rows[validation_end:], len(rows) // 4)
        return cls(
            training_rows=rows[reported_end:],
            validation=[row.tokens for row in rows[:validation_end]],
            reported=rows[validation_end:reported_end],
        )


@dataclass
class RowSampler:
    """Draws rows in an order that depends only on `seed`. It skips any row that it has drawn before, new or old."""

    features: FeatureMaker
    seed: int
    truncations: list[Truncation] = field(default_factory=list)
    _seen: set[str] = field(default_factory=set)

    def sample(self, parts: Sequence[Part], encoder: Encoder, count: int) -> list[TokenizedRow]:
        """Return up to `count` rows, taken from each part in turn so that small sources are represented."""
        turns = zip_longest(*(self._rows(part, encoder) for part in parts))
        return list(islice(filter(None, chain.from_iterable(turns)), count))

    def _rows(self, part: Part, encoder: Encoder) -> Iterator[TokenizedRow]:
        part = standardize_part(part, training_layout(encoder))
        truncation = Truncation(repr(part.name), encoder.max_length)
        self.truncations.append(truncation)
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
                key = digest(tokens)
                if key not in self._seen:
                    self._seen.add(key)
                    yield TokenizedRow(part.name, row, tokens)
