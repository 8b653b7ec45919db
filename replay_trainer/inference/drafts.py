"""What one forward pass tells of a given answer: whether the model would write it, how likely it is, or its drift."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

from replay_trainer.data.model_kinds import IGNORED
from replay_trainer.data.tokenizing import padded
from replay_trainer.inference.likelihood import Result, TokenScorer, summaries
from replay_trainer.inference.logits import Logits, TopTokens
from replay_trainer.inference.prefix_tree import PrefixTree
from replay_trainer.inference.requests import Answer, Divergence, Draft, Likelihood, Top, top_of, top_tensors
from replay_trainer.inference.tiled_loss import kl_per_token, tiled_loss

TOP_TOKENS = 32


@dataclass(frozen=True)
class DraftScorer:
    scorer: TokenScorer
    device: torch.device
    in_tree: bool = False

    def _at_ends(self, rows: Sequence[list[int]], counts: Sequence[int], work: Callable[[Logits], Result]) -> Result:
        """`work` gets the logits of each row's last so many positions."""
        if self.in_tree:
            tree = PrefixTree(rows)
            inputs = tree.inputs(self.scorer.model, self.device)
            places = [(0, at) for path, count in zip(tree.paths, counts, strict=True) for at in path[-count:]]
        else:
            inputs = {"input_ids": padded(rows, 0).to(self.device)}
            places = [(n, len(row) - back) for n, row in enumerate(rows) for back in range(counts[n], 0, -1)]
        owners, positions = torch.tensor(places, device=self.device).T
        return self.scorer.with_logits(inputs, owners, positions, work)

    def drafts(self, requests: Sequence[Draft]) -> list[Answer]:
        def likeliest(logits: Logits) -> list[int]:
            """-1 where the logits are NaN."""
            tops = [tile.max(1) for tile in logits.tiles()]
            return torch.cat([ids.masked_fill(values.isnan(), -1) for values, ids in tops]).tolist()

        counts = [len(request.input_ids) - request.start + 1 for request in requests]
        tokens = self._at_ends([request.input_ids for request in requests], counts, likeliest)
        answers: list[Answer] = []
        for request, own in zip(requests, _slices(counts), strict=True):
            pairs = enumerate(zip(tokens[own], request.input_ids[request.start :], strict=False), 1)
            made = tokens[own][: next((count for count, (said, drafted) in pairs if said != drafted), None)]
            answers.append({"predictions": [], "nan": True} if -1 in made else {"predictions": made})
        return answers

    def likelihoods(self, requests: Sequence[Likelihood], end_of_turn: int | None) -> list[Answer]:
        """Of rows whose labelled tokens are their last."""
        labels = [[label for label in request.labels[1:] if label != IGNORED] for request in requests]
        counts, ids = list(map(len, labels)), torch.tensor([label for own in labels for label in own])
        rows = [request.input_ids[:-1] for request in requests]
        scores = self._at_ends(rows, counts, lambda logits: tiled_loss(logits, ids))
        return summaries(scores, ids, counts, end_of_turn)

    def tops(self, rows: Sequence[list[int]], counts: Sequence[int]) -> list[Top | None]:
        """None where the logits are NaN."""
        top = self._at_ends(rows, counts, lambda logits: TopTokens.of(logits, TOP_TOKENS))
        ids, log_probs = top.ids.cpu(), top.log_probs.float().clamp(-1e4).cpu()
        rest = top.rest.clamp(-1e4).tolist()  # JSON has no infinity.
        return [
            None if log_probs[own].isnan().any() else top_of(ids[own].numpy(), log_probs[own].numpy(), rest[own])
            for own in _slices(counts)
        ]

    def divergences(self, requests: Sequence[Divergence]) -> list[Answer]:
        top = TopTokens(*map(torch.cat, zip(*(top_tensors(one.top) for one in requests), strict=True)))

        def divergence(logits: Logits) -> torch.Tensor:
            return kl_per_token(logits, top).clamp(min=0).cpu().double()

        counts = [len(request.top["rest"]) for request in requests]
        found = self._at_ends([request.input_ids for request in requests], counts, divergence)
        return [{"loss": float(own.sum()), "tokens": len(own)} for own in found.split(counts)]


def _slices(counts: Sequence[int]) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise(accumulate(counts, initial=0))]
