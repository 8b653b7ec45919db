"""The per-token loss that evaluation and selection share. It never holds a whole batch's logits."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from replay_trainer.data.formats import inner_model
from replay_trainer.scoped import attributes

# Tokens by vocabulary entries in one tile of logits: within the cache on a CPU, large enough to fill a GPU.
_CPU_TILE, _ACCELERATOR_TILE = (512, 1024), (2048, 16384)


class Targets(NamedTuple):
    """For each labelled token: its row in the batch, the position that predicts it, and its id."""

    rows: torch.Tensor
    positions: torch.Tensor
    ids: torch.Tensor


class TokenScores(NamedTuple):
    loss: torch.Tensor
    is_top: torch.Tensor


def tiled_scores(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, ids: torch.Tensor
) -> TokenScores:
    """Cross-entropy of `hidden @ weight.T + bias`, one tile of logits at a time."""
    height, width = _CPU_TILE if hidden.device.type == "cpu" else _ACCELERATOR_TILE
    losses, tops = [], []
    for states, wanted in zip(hidden.split(height), ids[:, None].split(height), strict=True):
        peaks, sums, picks = [], [], []
        offset = wanted % width
        for start in range(0, len(weight), width):
            part = slice(start, start + width)
            logits = torch.nn.functional.linear(states, weight[part], None if bias is None else bias[part]).float()
            picks.append(logits.gather(1, offset.clamp(max=logits.shape[1] - 1)))
            peaks.append(logits.amax(1, keepdim=True))
            sums.append(logits.sub_(peaks[-1]).exp_().sum(1, keepdim=True))
        peak, picked = torch.cat(peaks, 1), torch.cat(picks, 1).gather(1, wanted // width)[:, 0]
        losses.append((peak + torch.cat(sums, 1).log()).logsumexp(1) - picked)
        tops.append(picked >= peak.amax(1))
    return TokenScores(torch.cat(losses), torch.cat(tops))


class TokenScorer:
    """Scores chosen tokens of a language model through its own forward, so that every engine's hooks run.

    The output layer is taken over for the call, while ZeRO-3 and FSDP have its weights gathered. That is exact
    only for a plain linear layer whose output is the logits. For any other model `tiles` is false, and the caller
    should pass one row at a time.
    """

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model = model
        self.head = inner_model(model).get_output_embeddings()
        self.tiles = type(self.head) is torch.nn.Linear and "forward" not in vars(self.head)
        if self.tiles:
            self.tiles = self._head_gives_logits(device)

    def __call__(self, inputs: Mapping[str, Any], targets: Targets) -> TokenScores:
        # Prompt tuning puts positions in front, so count from the end.
        positions = targets.positions - inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1]
        if not self.tiles:
            logits = self.model(**inputs, use_cache=False).logits[targets.rows, positions].float()
            picked = logits.gather(1, targets.ids[:, None])[:, 0]
            return TokenScores(logits.logsumexp(1) - picked, picked >= logits.amax(1))
        scores = []

        def score(hidden: torch.Tensor) -> torch.Tensor:
            chosen = hidden[targets.rows.to(hidden.device), positions.to(hidden.device)]
            scores.append(tiled_scores(chosen, self.head.weight, self.head.bias, targets.ids.to(hidden.device)))
            return hidden.new_zeros(len(hidden), 1, len(self.head.weight))

        with attributes(self.head, forward=score):
            self.model(**inputs, use_cache=False)
        return scores[0]

    def _head_gives_logits(self, device: torch.device) -> bool:
        """Try it: some models scale, cap or mask what the layer returns."""
        probes = []

        def probe(hidden: torch.Tensor) -> torch.Tensor:
            ramp = torch.linspace(-50, 50, len(self.head.weight), device=hidden.device).to(hidden.dtype)
            probes.append(ramp.expand(*hidden.shape[:-1], -1))
            return probes[-1].clone()

        ids = torch.ones(1, 2, dtype=torch.long, device=device)
        decoder = {"decoder_input_ids": ids} if inner_model(self.model).config.is_encoder_decoder else {}
        with attributes(self.head, forward=probe):
            logits = self.model(input_ids=ids, attention_mask=ids, **decoder, use_cache=False).logits
        return len(probes) == 1 and torch.equal(logits.float().cpu(), probes[0].float().cpu())
