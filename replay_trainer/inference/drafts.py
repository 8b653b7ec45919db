"""Scores a given answer in one forward pass: whether greedy decoding would produce it, its likelihood, or its KL."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

from replay_trainer.data.model_kinds import IGNORED
from replay_trainer.data.templates import shared_prefix
from replay_trainer.data.tokenizing import padded
from replay_trainer.inference.likelihood import Result, TokenScorer, summaries
from replay_trainer.inference.logits import Logits, TopTokens
from replay_trainer.inference.prefix_tree import PrefixTree
from replay_trainer.inference.requests import Answer, Divergence, Draft, Likelihood, Top, pack_top, top_tensors
from replay_trainer.inference.tiled_loss import kl_per_token, tiled_loss

TOP_TOKENS = 32


@dataclass(frozen=True)
class DraftScorer:
    """Scores the last positions of each row. With `in_tree`, a batch is packed into one `PrefixTree`."""

    scorer: TokenScorer
    device: torch.device
    in_tree: bool = False

    def _with_last_logits(
        self, rows: Sequence[list[int]], counts: Sequence[int], work: Callable[[Logits], Result]
    ) -> Result:
        """Run the rows, and return `work` applied to the logits of the last `counts[i]` positions of each row `i`."""
        if self.in_tree:
            tree = PrefixTree(rows)
            inputs = tree.inputs(self.scorer.model, self.device)
            places = [(0, node) for path, count in zip(tree.paths, counts, strict=True) for node in path[-count:]]
        else:
            inputs = {"input_ids": padded(rows, 0).to(self.device)}
            places = [
                (index, position)
                for index, row in enumerate(rows)
                for position in range(len(row) - counts[index], len(row))
            ]
        row_indices, positions = torch.tensor(places, device=self.device).T
        return self.scorer.with_logits(inputs, row_indices, positions, work)

    def drafts(self, requests: Sequence[Draft]) -> list[Answer]:
        """Return the greedy predictions for each draft, up to and including the first that differs from it."""

        def argmax(logits: Logits) -> list[int]:
            """Return the most likely token at each position, or -1 where the logits are NaN."""
            maxima = [tile.max(1) for tile in logits.tiles()]
            return torch.cat([ids.masked_fill(values.isnan(), -1) for values, ids in maxima]).tolist()

        counts = [len(request.input_ids) - request.start + 1 for request in requests]
        tokens = self._with_last_logits([request.input_ids for request in requests], counts, argmax)
        answers: list[Answer] = []
        for request, span in zip(requests, _spans(counts), strict=True):
            predictions = tokens[span]
            matching = shared_prefix(predictions, request.input_ids[request.start :])
            predictions = predictions[: matching + 1]
            answers.append({"predictions": [], "nan": True} if -1 in predictions else {"predictions": predictions})
        return answers

    def likelihoods(self, requests: Sequence[Likelihood], end_of_turn: int | None) -> list[Answer]:
        """Answer `Likelihood` requests whose labelled tokens all come at the end of the row."""
        labels = [[label for label in request.labels[1:] if label != IGNORED] for request in requests]
        counts = [len(row_labels) for row_labels in labels]
        ids = torch.tensor([label for row_labels in labels for label in row_labels])
        rows = [request.input_ids[:-1] for request in requests]
        scores = self._with_last_logits(rows, counts, lambda logits: tiled_loss(logits, ids))
        return summaries(scores, ids, counts, end_of_turn)

    def tops(self, rows: Sequence[list[int]], counts: Sequence[int]) -> list[Top | None]:
        """Return the top tokens at the last `counts[i]` positions of each row `i`, or None if its logits are NaN."""
        top = self._with_last_logits(rows, counts, lambda logits: TopTokens.of(logits, TOP_TOKENS))
        ids = top.ids.cpu()
        log_probs = top.log_probs.float().clamp(-1e4).cpu()
        rest = top.rest.clamp(-1e4).tolist()  # JSON has no infinity.
        return [
            None if log_probs[span].isnan().any() else pack_top(ids[span].numpy(), log_probs[span].numpy(), rest[span])
            for span in _spans(counts)
        ]

    def divergences(self, requests: Sequence[Divergence]) -> list[Answer]:
        """Return each row's summed KL divergence from its stored top tokens."""
        ids, log_probs, rest = zip(*(top_tensors(request.top) for request in requests), strict=True)
        top = TopTokens(torch.cat(ids), torch.cat(log_probs), torch.cat(rest))

        def divergence(logits: Logits) -> torch.Tensor:
            return kl_per_token(logits, top).clamp(min=0).cpu().double()

        counts = [len(request.top["rest"]) for request in requests]
        token_kls = self._with_last_logits([request.input_ids for request in requests], counts, divergence)
        return [{"loss": float(row_kls.sum()), "tokens": len(row_kls)} for row_kls in token_kls.split(counts)]


def _spans(counts: Sequence[int]) -> list[slice]:
    """Return consecutive slices with the given lengths."""
    return [slice(*bounds) for bounds in pairwise(accumulate(counts, initial=0))]
