"""Generation that reads a batch's shared opening once, and lets a row go when it ends. `generate` does neither."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from replay_trainer.data.formats import padded
from replay_trainer.data.templates import shared_prefix
from replay_trainer.scoring.output_layer import cache_of

# From the next logits of some rows, their places in the batch, and the step: a token for each.
Choose = Callable[[torch.Tensor, list[int], int], torch.Tensor]


def decoded(
    model: torch.nn.Module,
    contexts: Sequence[list[int]],
    limit: int,
    ends: Sequence[int],
    choose: Choose,
    device: torch.device,
) -> list[list[int]]:
    """For a model that takes a `PrefixTree`, and so allows padding between the opening and the rest."""
    shared = min(min(shared_prefix(contexts[0], row), len(row) - 1) for row in contexts)
    ids = padded([row[shared:] for row in contexts], 0, left=True).to(device)
    mask = padded([[1] * (len(row) - shared) for row in contexts], 0, left=True).to(device)
    cache: dict[str, Any] = {}
    if shared:
        cache = cache_of(
            model(input_ids=padded([contexts[0][:shared]], 0).to(device), use_cache=True, logits_to_keep=1)
        )
        for held in cache.values():
            held.batch_repeat_interleave(len(contexts))
        mask = torch.cat([mask.new_ones(len(mask), shared), mask], 1)
    going, made = list(range(len(contexts))), [list[int]() for _ in contexts]
    for step in range(limit):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        output = model(**inputs, **cache, use_cache=True, logits_to_keep=1)
        tokens, cache = choose(output.logits[:, -1], going, step).tolist(), cache_of(output)
        kept = [at for at, token in enumerate(tokens) if token not in ends]
        if not kept:
            break
        for held in cache.values() if len(kept) < len(going) else ():
            held.batch_select_indices(torch.tensor(kept))
        going, ids = [going[at] for at in kept], ids.new_tensor([[tokens[at]] for at in kept])
        mask = torch.cat([mask[kept], torch.ones_like(ids)], 1)
        for row, at in zip(going, kept, strict=True):
            made[row].append(tokens[at])
    return made
