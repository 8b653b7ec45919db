"""The per-token loss that evaluation and selection share. It never holds a whole batch's logits."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

import torch

from replay_trainer.data.model_kinds import model_kind, text_config
from replay_trainer.distributed import computing
from replay_trainer.inference.logits import Logits
from replay_trainer.inference.output_layer import find_output_layer
from replay_trainer.inference.requests import Answer
from replay_trainer.inference.tiled_loss import TokenLosses, tiled_loss

_MOST_WHOLE_LOGITS = 2**27
Result = TypeVar("Result")


class Targets(NamedTuple):
    """For each labelled token: its row in the batch, the position that predicts it, and its id."""

    rows: torch.Tensor
    positions: torch.Tensor
    ids: torch.Tensor


def summary(loss: torch.Tensor, is_top: torch.Tensor, ids: torch.Tensor, end_of_turn: int | None) -> Answer:
    """Of one request's labelled tokens."""
    answer: Answer = {"loss": float(loss.sum()), "tokens": len(loss), "greedy": bool(is_top.all())}
    if end_of_turn is not None and (ends := ids == end_of_turn).any():
        answer["ending"] = [int(ends.sum()), int(is_top[ends].sum()), float((-loss[ends]).exp().sum())]
    return answer


def summaries(scores: TokenLosses, ids: torch.Tensor, counts: list[int], end_of_turn: int | None) -> list[Answer]:
    """Of several requests, which have so many labelled tokens each."""
    columns = (column.split(counts) for column in (scores.cross_entropy.cpu().double(), scores.is_top.cpu(), ids))
    return [summary(loss, is_top, own, end_of_turn) for loss, is_top, own in zip(*columns, strict=True)]


class TokenScorer:
    """Scores chosen tokens of a language model through its own forward, so that every engine's hooks run.

    The output layer is taken over for the call, while ZeRO-3 and FSDP have its weights gathered. A model whose logits
    come about otherwise makes them whole, and should be given `most_tokens` at a time.
    """

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        ids = torch.ones(1, 2, dtype=torch.long, device=device)
        decoder = {"decoder_input_ids": ids} if model_kind(model) == "seq2seq" else {}
        self.model = model
        self.layer = find_output_layer(model, {"input_ids": ids, "attention_mask": ids, **decoder, "use_cache": False})
        width = getattr(text_config(model), "vocab_size", _MOST_WHOLE_LOGITS)
        self.most_tokens = None if self.layer else _MOST_WHOLE_LOGITS // width

    def __call__(self, inputs: Mapping[str, torch.Tensor], targets: Targets) -> TokenLosses:
        return self.with_logits(inputs, targets.rows, targets.positions, partial(tiled_loss, labels=targets.ids))

    def with_logits(
        self,
        inputs: Mapping[str, torch.Tensor],
        rows: torch.Tensor,
        positions: torch.Tensor,
        work: Callable[[Logits], Result],
    ) -> Result:
        """What `work` makes of the logits at those places."""
        # Prompt tuning puts positions in front, so count from the end.
        positions = positions - inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1]
        if (layer := self.layer) is None:
            return work(Logits(self.model(**inputs, use_cache=False).logits[rows, positions]))
        results = []

        def take(hidden: torch.Tensor) -> torch.Tensor:
            chosen = hidden[rows.to(hidden.device), positions.to(hidden.device)]
            results.append(work(Logits(chosen, layer.linear.weight, layer.linear.bias, layer.scale, layer.cap)))
            return hidden.new_zeros(len(hidden), 1, layer.linear.out_features)

        with computing(layer.linear, take):
            self.model(**inputs, use_cache=False)
        return results[0]
