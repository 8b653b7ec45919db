"""Trainers whose loss uses the same tiles as the package's scoring.

With the stock loss, most of a small model's step is spent on its logits, and scoring would look cheaper beside
training than it is.
"""

import torch

from replay_trainer import ReplayTrainer, RoDTrainer
from replay_trainer.data.model_kinds import inner_model

HEIGHT, WIDTH = 512, 1024


class TiledLoss(torch.autograd.Function):
    """Summed cross-entropy. `tiles` keeps each tile's exponentials from the forward pass for the backward one."""

    @staticmethod
    def forward(ctx, hidden, weight, ids, tiles):
        shifts, totals = [], []
        for row, states in enumerate(hidden.split(HEIGHT)):
            peaks, sums = [], []
            for column, part in enumerate(weight.split(WIDTH)):
                if (row, column) not in tiles:
                    tiles[row, column] = hidden.new_empty(HEIGHT, len(part))
                tile = torch.mm(states, part.T, out=tiles[row, column][: len(states)])
                peaks.append(tile.amax(1, keepdim=True))
                sums.append(tile.sub_(peaks[-1]).exp_().sum(1, keepdim=True))
            peak = torch.cat(peaks, 1)
            totals.append((peak + torch.cat(sums, 1).log()).logsumexp(1, keepdim=True))
            shifts.append(peak - totals[-1])
        ctx.save_for_backward(hidden, weight, ids, torch.cat(shifts).exp())
        ctx.tiles = tiles
        return torch.cat(totals).sum() - (hidden * weight[ids]).sum()

    @staticmethod
    def backward(ctx, grad):
        hidden, weight, ids, scales = ctx.saved_tensors
        to_hidden, to_weight = -weight[ids], torch.zeros_like(weight).index_add_(0, ids, -hidden)
        rows = zip(hidden.split(HEIGHT), to_hidden.split(HEIGHT), scales.split(HEIGHT), strict=True)
        for row, (states, to_states, scale) in enumerate(rows):
            for column, (part, to_part) in enumerate(zip(weight.split(WIDTH), to_weight.split(WIDTH), strict=True)):
                chances = ctx.tiles[row, column][: len(states)].mul_(scale[:, column, None])
                to_states.addmm_(chances, part)
                if ctx.needs_input_grad[1]:
                    to_part.addmm_(chances.T, states)
        return to_hidden.mul_(grad), to_weight.mul_(grad), None, None


class Tiled:
    """For one process, in float32, on rows that are padded on the right if at all."""

    loss_is_scaled_for_ga = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels, tiles = inputs["labels"][:, 1:], vars(self).setdefault("tiles", {})
        model = inner_model(model)
        hidden = model.base_model(inputs["input_ids"][:, :-1], use_cache=False).last_hidden_state[labels >= 0]
        return TiledLoss.apply(hidden, model.get_output_embeddings().weight, labels[labels >= 0], tiles) / len(hidden)


class TiledReplayTrainer(Tiled, ReplayTrainer):
    pass


class TiledRoDTrainer(Tiled, RoDTrainer):
    pass
