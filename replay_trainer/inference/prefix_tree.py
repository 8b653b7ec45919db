"""Runs rows that begin alike as one sequence, in which each shared token stands once.

A chat template's opening is often half of a short prompt. The mask lets a token see only those of its own row.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from replay_trainer.data.model_kinds import inner_model, text_config
from replay_trainer.data.templates import shared_prefix
from replay_trainer.data.tokenizing import padded
from replay_trainer.inference.output_layer import cache_of

# Attention is paid for between all of a tree's tokens, so on a CPU a larger one would cost more than it shares.
_CPU_WIDTH, _ACCELERATOR_WIDTH = 512, 2048
LONGEST_ROW = 256
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


class PrefixTree:
    """`paths` has, for each row, the places of its tokens among `ids`."""

    def __init__(self, rows: Sequence[Sequence[int]]) -> None:
        places: dict[tuple[int, int], int] = {}
        self.paths: list[list[int]] = []
        for row in rows:
            place = -1
            self.paths.append([place := places.setdefault((place, token), len(places)) for token in row])
        self.ids = torch.tensor([token for _, token in places])
        self.sees = torch.eye(len(places), dtype=torch.bool)
        for (parent, _), place in places.items():
            if parent >= 0:
                self.sees[place] |= self.sees[parent]

    def inputs(self, model: torch.nn.Module, device: torch.device) -> dict[str, torch.Tensor]:
        return masked_inputs(self.ids.to(device), self.sees.to(device), model)


def _dtype(model: torch.nn.Module) -> torch.dtype:
    return next(found.dtype for found in model.parameters() if found.is_floating_point())


def masked_inputs(ids: torch.Tensor, sees: torch.Tensor, model: torch.nn.Module) -> dict[str, torch.Tensor]:
    dtype = _dtype(model)
    mask = torch.zeros(sees.shape, dtype=dtype, device=sees.device).masked_fill_(~sees, torch.finfo(dtype).min)
    return {"input_ids": ids[None], "position_ids": sees.sum(1)[None] - 1, "attention_mask": mask[None, None]}


def tree_batches(rows: Sequence[Sequence[int]], width: int) -> Iterator[list[int]]:
    """Yield batches of row indices, each of whose trees has at most `width` tokens.

    In sorted order, a row shares most with the one before.
    """
    batch: list[int] = []
    size = 0
    for index in sorted(range(len(rows)), key=lambda index: tuple(rows[index])):
        added = len(rows[index]) - (shared_prefix(rows[batch[-1]], rows[index]) if batch else 0)
        if batch and size + added > width:
            yield batch
            batch, size, added = [], 0, len(rows[index])
        batch.append(index)
        size += added
    if batch:
        yield batch


def carries_state(model: torch.nn.Module) -> bool:
    """Whether some layer passes a token on to its neighbours outside attention, where no mask can part the rows.

    What leaks so may be as small as rounding in a trial, and still change a score.
    """
    inner = inner_model(model)
    decoder = inner.get_decoder() if hasattr(inner, "get_decoder") else inner
    kinds = getattr(text_config(model), "layer_types", None) or ()
    return (
        bool(getattr(inner, "_is_stateful", False))
        or not _ATTENTION_LAYERS.issuperset(kinds)
        or any(isinstance(module, torch.nn.Conv1d | torch.nn.RNNBase) for module in decoder.modules())
    )


def tree_width(model: torch.nn.Module, device: torch.device) -> int | None:
    """The most tokens of a tree, or None if the model does not take one as it would the rows. It is tried to find out.

    A recurrent layer, a convolution, a bias by distance or a fused kernel all look past the mask or the positions.
    """
    config = text_config(model)
    context = getattr(config, "max_position_embeddings", None) or 0
    windows = [getattr(config, name, None) or context for name in ("sliding_window", "attention_chunk_size")]
    # A sliding layer's cache drops what lies further back in the tree than its window. Generation may double a tree.
    width = min(_CPU_WIDTH if device.type == "cpu" else _ACCELERATOR_WIDTH, min(context, *windows) // 2)
    if width < LONGEST_ROW or getattr(config, "_attn_implementation", None) not in ("sdpa", "eager"):
        return None
    if carries_state(model):
        return None
    if any(getattr(own, "alora_invocation_tokens", None) for own in getattr(model, "peft_config", {}).values()):
        return None  # Such an adapter looks for its tokens in the whole sequence, which no trial would show.
    draws = torch.randint(getattr(config, "vocab_size", 2), (width,), generator=torch.Generator().manual_seed(0))
    start, *ends = draws[: width // 8 * 8].split(8)
    # Only the last row branches off with a 1, so its last eight tokens are the tree's.
    rows = [[*start.tolist(), int(end is ends[-1]), *end[1:].tolist()] for end in ends]
    tree = PrefixTree(rows)

    def last_logits(**inputs: Any) -> torch.Tensor:
        kept = torch.arange(-8, 0, device=device)  # From the branch on, where a leak is largest.
        return model(**inputs, logits_to_keep=kept).logits[0].float()

    try:
        alone = last_logits(input_ids=padded(rows[-1:], 0).to(device), use_cache=False)
        unmasked = last_logits(input_ids=tree.ids[None].to(device), use_cache=False)
        # In two calls, so that its cache is tried too.
        ids, sees = tree.ids.to(device), tree.sees.to(device)
        first = model(**masked_inputs(ids[:-8], sees[:-8, :-8], model), use_cache=True, logits_to_keep=1)
        found = last_logits(**masked_inputs(ids[-8:], sees[-8:], model), **cache_of(first), use_cache=True)
        error, scale = (found - alone).norm(), (unmasked - alone).norm()
    except Exception:  # Each kind of model refuses such a mask in its own way.
        return None
    is_exact = _dtype(model) == torch.float32 and not torch.is_autocast_enabled(device.type)
    return width if error < (1e-3 if is_exact else 0.1) * scale else None
