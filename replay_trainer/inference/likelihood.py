"""Scores the labelled tokens of tokenized rows in one forward pass, without ever holding a batch's whole logits."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeVar

import torch

from replay_trainer.data.model_kinds import IGNORED, decoder_ids, model_kind, text_config
from replay_trainer.data.tokenizing import padded
from replay_trainer.inference.logits import Logits, TopTokens
from replay_trainer.inference.output_layer import find_output_layer, intercept
from replay_trainer.inference.prefix_tree import PrefixTree
from replay_trainer.inference.requests import Answer, Divergence, Likelihood, TopK, pack_top, top_tensors
from replay_trainer.inference.tiled_loss import TokenLosses, kl_per_token, tiled_loss

_MOST_WHOLE_LOGITS = 2**27
_LOWEST_LOG_PROB = -1e4  # Answers are JSON, which has no infinity.
Result = TypeVar("Result")


def summary(loss: torch.Tensor, is_top: torch.Tensor, ids: torch.Tensor, end_of_turn: int | None) -> Answer:
    """Return the answer to one `Likelihood` request, given the values at each of its labelled tokens."""
    answer: Answer = {"loss": float(loss.sum()), "tokens": len(loss), "greedy": bool(is_top.all())}
    if end_of_turn is not None:
        ends = ids == end_of_turn
        if ends.any():
            answer["ending"] = [int(ends.sum()), int(is_top[ends].sum()), float((-loss[ends]).exp().sum())]
    return answer


def summaries(scores: TokenLosses, ids: torch.Tensor, counts: list[int], end_of_turn: int | None) -> list[Answer]:
    """Return the answers to several `Likelihood` requests, which have `counts` labelled tokens."""
    columns = (column.split(counts) for column in (scores.cross_entropy.cpu().double(), scores.is_top.cpu(), ids))
    return [summary(loss, is_top, own_ids, end_of_turn) for loss, is_top, own_ids in zip(*columns, strict=True)]


class _Batch(NamedTuple):
    """Model inputs, and for each labelled token the batch row and the position that predict it, and its id."""

    inputs: dict[str, torch.Tensor]
    rows: torch.Tensor
    positions: torch.Tensor
    ids: torch.Tensor
    counts: list[int]  # The labelled tokens of each request.

    def spans(self) -> list[slice]:
        return [slice(*bounds) for bounds in pairwise(accumulate(self.counts, initial=0))]


class TokenScorer:
    """Runs a language model through its own `forward`, so that every engine's hooks run.

    With `in_tree`, a method packs its rows into one `PrefixTree`, and else it pads them.

    Attributes:
        most_tokens: The limit on a batch's tokens, for a model whose output layer cannot be intercepted.
    """

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        self.model = model
        self.device = device
        self._is_causal = model_kind(model) != "seq2seq"
        ids = torch.ones(1, 2, dtype=torch.long, device=device)
        decoder = {} if self._is_causal else {"decoder_input_ids": ids}
        self.layer = find_output_layer(model, {"input_ids": ids, "attention_mask": ids, **decoder, "use_cache": False})
        vocab_size = getattr(text_config(model), "vocab_size", _MOST_WHOLE_LOGITS)
        self.most_tokens = None if self.layer else _MOST_WHOLE_LOGITS // vocab_size

    def likelihoods(self, requests: Sequence[Likelihood], end_of_turn: int | None, in_tree: bool) -> list[Answer]:
        batch = self._batch(requests, in_tree)
        scores = self._with_logits(batch, partial(tiled_loss, labels=batch.ids))
        return summaries(scores, batch.ids, batch.counts, end_of_turn)

    def top_k(self, requests: Sequence[TopK], in_tree: bool) -> list[Answer]:
        batch = self._batch(requests, in_tree)
        top = self._with_logits(batch, partial(TopTokens.of, count=requests[0].k))
        ids = top.ids.cpu()
        log_probs = top.log_probs.float().clamp(_LOWEST_LOG_PROB).cpu()
        rest = top.rest.clamp(_LOWEST_LOG_PROB).tolist()
        answers: list[Answer] = []
        for span, count in zip(batch.spans(), batch.counts, strict=True):
            if log_probs[span].isnan().any():
                answers.append({"tokens": count, "nan": True})
            else:
                answers.append(
                    {"tokens": count, "top": pack_top(ids[span].numpy(), log_probs[span].numpy(), rest[span])}
                )
        return answers

    def divergences(self, requests: Sequence[Divergence], in_tree: bool) -> list[Answer]:
        batch = self._batch(requests, in_tree)
        ids, log_probs, rest = zip(*(top_tensors(request.top) for request in requests), strict=True)
        teacher = TopTokens(torch.cat(ids), torch.cat(log_probs), torch.cat(rest))
        kl = self._with_logits(batch, partial(kl_per_token, teacher=teacher)).clamp(min=0).cpu().double()
        return [
            {"loss": float(row_kl.sum()), "tokens": len(row_kl), "kl": row_kl.round(decimals=3).tolist()}
            for row_kl in kl.split(batch.counts)
        ]

    def _batch(self, requests: Sequence[Likelihood], in_tree: bool) -> _Batch:
        shift = 1 if self._is_causal else 0
        labels = padded([request.labels[shift:] for request in requests], IGNORED)
        owners, positions = (labels != IGNORED).nonzero(as_tuple=True)
        ids = labels[owners, positions]
        counts = owners.bincount(minlength=len(requests)).tolist()
        if not self._is_causal:
            inputs = {
                "input_ids": padded([request.input_ids for request in requests], 0),
                "attention_mask": padded([[1] * len(request.input_ids) for request in requests], 0),
                "decoder_input_ids": decoder_ids(self.model, labels),
            }
            return _Batch(inputs, owners, positions, ids, counts)
        contexts = [request.input_ids[:-1] for request in requests]
        if in_tree:
            tree = PrefixTree(contexts)
            nodes = padded(tree.paths, 0)[owners, positions]
            return _Batch(tree.inputs(self.model, self.device), torch.zeros_like(owners), nodes, ids, counts)
        row_of: dict[tuple[int, ...], int] = {}  # Requests with the same context share a row.
        rows = torch.tensor([row_of.setdefault(tuple(context), len(row_of)) for context in contexts])
        # Padding on the right comes after every real token, so a causal model needs no mask.
        return _Batch({"input_ids": padded(list(row_of), 0)}, rows[owners], positions, ids, counts)

    def _with_logits(self, batch: _Batch, work: Callable[[Logits], Result]) -> Result:
        """Run the batch, and return `work` applied to the logits that predict its labels."""
        inputs = {name: value.to(self.device) for name, value in batch.inputs.items()}
        # Prompt tuning puts positions in front, so count from the end.
        positions = batch.positions - inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1]

        def at_labels(states: torch.Tensor) -> torch.Tensor:
            return states[batch.rows.to(states.device), positions.to(states.device)]

        layer = self.layer
        if layer is None:
            return work(Logits(at_labels(self.model(**inputs, use_cache=False).logits)))
        # The work is done within the layer's call, while ZeRO-3 and FSDP2 have its weights gathered.
        with intercept(layer.linear, lambda hidden: work(layer.logits(at_labels(hidden)))) as results:
            self.model(**inputs, use_cache=False)
        return results[0]
