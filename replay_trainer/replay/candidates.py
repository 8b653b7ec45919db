"""Scoring single training rows. Replay on Demand and a prioritised buffer choose rows by their mean loss."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from replay_trainer.data.columns import Row
from replay_trainer.data.mixing import Draw
from replay_trainer.data.model_kinds import IGNORED
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.files import digest
from replay_trainer.inference.features import FeatureMaker, loss_requests
from replay_trainer.inference.requests import Likelihood, Request
from replay_trainer.inference.runner import Runner
from replay_trainer.scoped import private_rng


class Candidate(NamedTuple):
    """A row that is ready to be scored.

    Attributes:
        key: A hash of the tokens and labels that are scored.
        row_key: A hash of the whole row's tokens and labels.
        requests: What to run through the model. Empty if the row has no labelled tokens.
    """

    key: int
    row_key: int
    requests: list[Request]


class CandidateMaker:
    """Turns rows into candidates.

    Args:
        features: For each source, the function that turns a row into model inputs.
        fraction: The leading share of each row's labelled tokens to score.
    """

    def __init__(self, features: Sequence[FeatureMaker], encoder: Encoder, fraction: float, seed: int) -> None:
        self.features = features
        self.encoder = encoder
        self.fraction = fraction
        self.seed = seed

    def __call__(self, draw: Draw, row: Row) -> Candidate:
        # A collator that masks at random must give the reference model and every later step the same row.
        with private_rng(self.seed, *draw):
            whole, _ = loss_requests(self.features[draw.source](row), self.encoder)
        if self.fraction == 1:
            key = _hash_requests(whole)
            return Candidate(key, key, whole)
        part: list[Request] = [self._first_tokens(request) for request in whole]
        return Candidate(_hash_requests(part), _hash_requests(whole), part)

    def _first_tokens(self, request: Request) -> Likelihood:
        """Return the request cut down to the first `fraction` of its labelled tokens."""
        if not isinstance(request, Likelihood):
            raise ValueError("score_fraction scores part of a row's tokens, so it needs a language model on text.")
        causal = self.encoder.kind == "causal"
        first = 1 if causal else 0  # A causal model never predicts position 0.
        labelled = [position for position, label in enumerate(request.labels) if label != IGNORED and position >= first]
        end = labelled[math.ceil(self.fraction * len(labelled)) - 1] + 1
        return Likelihood(request.input_ids[:end] if causal else request.input_ids, request.labels[:end])


def _hash_requests(requests: list[Request]) -> int:
    return int(digest([vars(request) for request in requests])[:15], 16)  # Fits an int64.


def mean_losses(runner: Runner, candidates: Sequence[Candidate]) -> list[float | None]:
    """Return each candidate's loss per labelled token, or None if it has no labelled tokens."""
    answers = iter(runner.answer_own([request for candidate in candidates for request in candidate.requests]))
    losses: list[float | None] = []
    for candidate in candidates:
        row_answers = list(islice(answers, len(candidate.requests)))
        loss = sum(answer["loss"] for answer in row_answers)
        tokens = sum(answer["tokens"] for answer in row_answers)
        losses.append(loss / tokens if row_answers else None)
    return losses
