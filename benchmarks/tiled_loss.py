"""Trainers whose loss uses the same tiles as the package's scoring.

With the stock loss, most of a small model's step is spent on its logits, and scoring would look cheaper beside
training than it is.
"""

import torch

from replay_trainer import ReplayTrainer, RoDTrainer
from replay_trainer.data.model_kinds import inner_model

HEIGHT, WIDTH = (2048, 16384) if torch.cuda.is_available() else (512, 1024)


class TiledLoss(torch.autograd.Function):
    """Summed cross-entropy. `tiles` keeps each tile's exponentials from the forward pass for the backward one.

    `weighting` multiplies each token's by its `chance`, as DFT does, or by the model's `entropy` there, as EAFT does.
    """

    @staticmethod
    def forward(ctx, hidden, weight, ids, tiles, weighting):
        shifts, totals, entropies = [], [], []
        for row, states in enumerate(hidden.split(HEIGHT)):
            peaks, sums, means = [], [], []
            for column, part in enumerate(weight.split(WIDTH)):
                if (row, column) not in tiles:
                    tiles[row, column] = hidden.new_empty(HEIGHT, len(part))
                tile = torch.mm(states, part.T, out=tiles[row, column][: len(states)])
                peaks.append(tile.amax(1, keepdim=True))
                logits = tile.clone() if weighting == "entropy" else None
                sums.append(tile.sub_(peaks[-1]).exp_().sum(1, keepdim=True))
                means += [] if logits is None else [logits.mul_(tile).sum(1, keepdim=True)]
            peak = torch.cat(peaks, 1)
            totals.append((peak + torch.cat(sums, 1).log()).logsumexp(1, keepdim=True))
            shifts.append(peak - totals[-1])
            entropies += [totals[-1] - (torch.cat(means, 1) * shifts[-1].exp()).sum(1, keepdim=True)] if means else []
        losses = torch.cat(totals) - (hidden * weight[ids]).sum(1, keepdim=True)
        factors = torch.cat(entropies) if entropies else (-losses).exp() if weighting else torch.ones_like(losses)
        ctx.save_for_backward(hidden, weight, ids, torch.cat(shifts).exp() * factors, factors)
        ctx.tiles = tiles
        return (losses * factors).sum()

    @staticmethod
    def backward(ctx, grad):
        hidden, weight, ids, scales, factors = ctx.saved_tensors
        to_hidden, to_weight = -weight[ids] * factors, torch.zeros_like(weight).index_add_(0, ids, -hidden * factors)
        rows = zip(hidden.split(HEIGHT), to_hidden.split(HEIGHT), scales.split(HEIGHT), strict=True)
        for row, (states, to_states, scale) in enumerate(rows):
            for column, (part, to_part) in enumerate(zip(weight.split(WIDTH), to_weight.split(WIDTH), strict=True)):
                chances = ctx.tiles[row, column][: len(states)].mul_(scale[:, column, None])
                to_states.addmm_(chances, part)
                if ctx.needs_input_grad[1]:
                    to_part.addmm_(chances.T, states)
        return to_hidden.mul_(grad), to_weight.mul_(grad), None, None, None


class Tiled:
    """For one process, in float32, on rows that are padded on the right if at all."""

    loss_is_scaled_for_ga, weighting = False, None

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels, tiles = inputs["labels"][:, 1:], vars(self).setdefault("tiles", {})
        model = inner_model(model)
        hidden = model.base_model(inputs["input_ids"][:, :-1], use_cache=False).last_hidden_state[labels >= 0]
        return TiledLoss.apply(
            hidden, model.get_output_embeddings().weight, labels[labels >= 0], tiles, self.weighting
        ) / len(hidden)


class TiledReplayTrainer(Tiled, ReplayTrainer):
    pass


class TiledRoDTrainer(Tiled, RoDTrainer):
    pass
