"""A training row's mean loss, by which Replay on Demand and a prioritised buffer choose rows."""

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
    """`key` is a hash of the tokens and labels that are scored, and `row_key` of the whole row's."""

    key: int
    row_key: int
    requests: list[Request]


class CandidateMaker:
    """`features` has one entry for each source. Only the first `fraction` of a row's labelled tokens is scored."""

    def __init__(self, features: Sequence[FeatureMaker], encoder: Encoder, fraction: float, seed: int) -> None:
        self.features, self.encoder, self.fraction, self.seed = features, encoder, fraction, seed

    def __call__(self, draw: Draw, row: Row) -> Candidate:
        # A collator that masks at random must give the reference model and every later step the same row.
        with private_rng(self.seed, *draw):
            whole, _ = loss_requests(self.features[draw.source](row), self.encoder)
        if self.fraction == 1:
            return Candidate(key := _key(whole), key, whole)
        part: list[Request] = [self._opening(request) for request in whole]
        return Candidate(_key(part), _key(whole), part)

    def _opening(self, request: Request) -> Likelihood:
        if not isinstance(request, Likelihood):
            raise ValueError("score_fraction scores part of a row's tokens, so it needs a language model on text.")
        causal = self.encoder.kind == "causal"
        labelled = [
            position for position, label in enumerate(request.labels) if label != IGNORED and position >= causal
        ]
        end = labelled[math.ceil(self.fraction * len(labelled)) - 1] + 1
        return Likelihood(request.input_ids[:end] if causal else request.input_ids, request.labels[:end])


def _key(requests: list[Request]) -> int:
    return int(digest([vars(request) for request in requests])[:15], 16)  # Fits an int64.


def mean_losses(runner: Runner, candidates: Sequence[Candidate]) -> list[float | None]:
    """None for a row without labelled tokens."""
    answers = iter(runner.answer_own([request for candidate in candidates for request in candidate.requests]))
    found = [list(islice(answers, len(candidate.requests))) for candidate in candidates]
    return [sum(a["loss"] for a in own) / sum(a["tokens"] for a in own) if own else None for own in found]
