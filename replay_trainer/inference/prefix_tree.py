"""Packs rows with common prefixes into one sequence, in which each shared token appears once.

A chat template's opening is often half of a short prompt. The attention mask lets each token attend only to the earlier
tokens of its own row.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from replay_trainer.data.model_kinds import inner_model, text_config
from replay_trainer.data.templates import shared_prefix
from replay_trainer.data.tokenizing import padded

# The most tokens in a tree. Attention is quadratic in that number, so on a CPU a larger tree costs more than it saves.
_CPU_WIDTH = 512
_ACCELERATOR_WIDTH = 2048
LONGEST_ROW = 256
_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention"}


class PrefixTree:
    """A trie of token rows, flattened into one sequence.

    Attributes:
        ids: The token of each node.
        paths: For each row, the indices of its tokens in `ids`.
        attends: A boolean matrix, in which `attends[i, j]` is whether node `j` is node `i` or an ancestor of it.
    """

    def __init__(self, rows: Sequence[Sequence[int]]) -> None:
        nodes: dict[tuple[int, int], int] = {}  # (parent node, token) -> node. A row's first token has the parent -1.
        self.paths: list[list[int]] = []
        for row in rows:
            path = []
            node = -1
            for token in row:
                node = nodes.setdefault((node, token), len(nodes))
                path.append(node)
            self.paths.append(path)
        self.ids = torch.tensor([token for _, token in nodes])
        self.attends = torch.eye(len(nodes), dtype=torch.bool)
        for (parent, _), node in nodes.items():
            if parent >= 0:
                self.attends[node] |= self.attends[parent]

    def inputs(self, model: torch.nn.Module, device: torch.device) -> dict[str, torch.Tensor]:
        return masked_inputs(self.ids.to(device), self.attends.to(device), model)


def _dtype(model: torch.nn.Module) -> torch.dtype:
    return next(parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())


def masked_inputs(ids: torch.Tensor, attends: torch.Tensor, model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return model inputs for a batch of one, with a 4D attention mask and positions derived from `attends`."""
    dtype = _dtype(model)
    mask = torch.zeros(attends.shape, dtype=dtype, device=attends.device).masked_fill_(~attends, torch.finfo(dtype).min)
    return {"input_ids": ids[None], "position_ids": attends.sum(1)[None] - 1, "attention_mask": mask[None, None]}


def tree_batches(rows: Sequence[Sequence[int]], width: int) -> Iterator[list[int]]:
    """Yield batches of row indices, each of whose trees has at most `width` tokens.

    Rows are sorted first, so that each shares its longest prefix with the row before it.
    """
    batch: list[int] = []
    size = 0
    for index in sorted(range(len(rows)), key=lambda index: tuple(rows[index])):
        added = len(rows[index]) - (shared_prefix(rows[batch[-1]], rows[index]) if batch else 0)
        if batch and size + added > width:
            yield batch
            batch = []
            size = 0
            added = len(rows[index])
        batch.append(index)
        size += added
    if batch:
        yield batch


def carries_state(model: torch.nn.Module) -> bool:
    """Return whether a layer mixes tokens outside attention, where a mask cannot keep the rows of a tree apart.

    Such a leak can look like rounding error in `tree_width`'s probe, and still change a score.
    """
    inner = inner_model(model)
    decoder = inner.get_decoder() if hasattr(inner, "get_decoder") else inner
    kinds = getattr(text_config(model), "layer_types", None) or ()
    return (
        # A hybrid architecture calls itself stateful even if this model has only attention layers.
        (bool(getattr(inner, "_is_stateful", False)) and not kinds)
        or not _ATTENTION_LAYERS.issuperset(kinds)
        or any(isinstance(module, torch.nn.Conv1d | torch.nn.RNNBase) for module in decoder.modules())
    )


def can_pack_rows(model: torch.nn.Module) -> bool:
    """Return False if the model is known to mix up rows that are packed into one sequence, whatever a probe shows."""
    adapters = getattr(model, "peft_config", {}).values()
    # Activated LoRA searches the whole sequence for its tokens.
    return not carries_state(model) and not any(getattr(one, "alora_invocation_tokens", None) for one in adapters)


def probe_tolerance(model: torch.nn.Module, device: torch.device) -> float:
    """Return the largest error that counts as rounding, as a share of the error from attending to another row."""
    is_full_precision = _dtype(model) == torch.float32 and not torch.is_autocast_enabled(device.type)
    return 1e-3 if is_full_precision else 0.1


def _probe(model: torch.nn.Module, device: torch.device, width: int, vocab_size: int) -> bool:
    """Return whether a random row gets the same logits in a tree of about `width` tokens as it does alone."""
    tokens = torch.randint(vocab_size, (width,), generator=torch.Generator().manual_seed(0))
    prefix, *branches = tokens[: width // 8 * 8].split(8)
    # Only the last branch starts with a 1, so it shares no node and its eight tokens are the tree's last.
    rows = [[*prefix.tolist(), int(branch is branches[-1]), *branch[1:].tolist()] for branch in branches]
    tree = PrefixTree(rows)

    def last_logits(**inputs: Any) -> torch.Tensor:
        kept = torch.arange(-8, 0, device=device)  # The last branch, where a leak is largest.
        return model(**inputs, logits_to_keep=kept).logits[0].float()

    try:
        alone = last_logits(input_ids=padded(rows[-1:], 0).to(device), use_cache=False)
        unmasked = last_logits(input_ids=tree.ids[None].to(device), use_cache=False)
        masked = last_logits(**tree.inputs(model, device), use_cache=False)
        error = (masked - alone).norm()
        unmasked_error = (unmasked - alone).norm()
    except Exception:  # Each architecture rejects a custom mask with a different exception.
        return False
    return bool(error < probe_tolerance(model, device) * unmasked_error)


def tree_width(model: torch.nn.Module, device: torch.device) -> int | None:
    """Return the most tokens that a tree may have, or None if the model gives different logits for a tree.

    This runs a probe, since recurrence, convolutions, distance biases such as ALiBi, and fused kernels all ignore the
    custom mask or positions.
    """
    config = text_config(model)
    context = getattr(config, "max_position_embeddings", None) or 0
    windows = [getattr(config, name, None) or context for name in ("sliding_window", "attention_chunk_size")]
    width = min(_CPU_WIDTH if device.type == "cpu" else _ACCELERATOR_WIDTH, context, *windows)
    if width < LONGEST_ROW or getattr(config, "_attn_implementation", None) not in ("sdpa", "eager"):
        return None
    if not can_pack_rows(model):
        return None
    return width if _probe(model, device, width, getattr(config, "vocab_size", 2)) else None
