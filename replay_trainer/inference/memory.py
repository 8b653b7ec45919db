"""Fits generation and scoring into a device's memory: by what is free, and by backing off when that runs out."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from replay_trainer.data.model_kinds import text_config
from replay_trainer.distributed.copies import free_memory

Item = TypeVar("Item")
Result = TypeVar("Result")
_CACHE_SHARE = 0.5  # Of the free memory. The cache grows by copying a layer, and activations need room too.
_LOGIT_BYTES = 16  # Sampling holds a few float32 copies of a row's logits.
SHORTER_ROWS = "Lower max_length or max_new_tokens, or in a trainer replay_max_length or self_replay_length"


def free_bytes(device: torch.device) -> int | None:
    """Return the memory that a GPU has free, with what PyTorch has cached, or None for another device."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def bytes_per_generated_row(model: torch.nn.Module, tokens: int) -> int:
    """Return the size of one row's keys, values and logits, or 0 if the config does not tell."""
    config = text_config(model)
    heads = getattr(config, "num_attention_heads", 0)
    if not heads:
        return 0
    channels = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // heads
    per_layer = 2 * (getattr(config, "num_key_value_heads", None) or heads) * channels
    element = next((weight.element_size() for weight in model.parameters() if weight.is_floating_point()), 4)
    cache = tokens * getattr(config, "num_hidden_layers", 0) * per_layer * element
    return cache + _LOGIT_BYTES * getattr(config, "vocab_size", 0)


def rows_that_fit(model: torch.nn.Module, device: torch.device, tokens: int, most: int) -> int:
    """Return how many rows of so many tokens to generate at once, from 1 to `most`."""
    free, per_row = free_bytes(device), bytes_per_generated_row(model, tokens)
    if free is None or not per_row:
        return most
    return max(min(int(_CACHE_SHARE * free) // per_row, most), 1)


def does_not_fit(error: BaseException, what: str, remedy: str) -> torch.OutOfMemoryError:
    """Return an error that says what did not fit. It keeps the device's own words, which Accelerate looks for."""
    return torch.OutOfMemoryError(f"{what} does not fit in memory. {remedy}.\n{error}")


def in_parts_that_fit(
    work: Callable[[list[Item]], list[Result]], items: Sequence[Item], tokens_of: Callable[[Item], int]
) -> list[Result]:
    """Return `work(items)`. Each time that memory runs out, it takes half as many of the remaining items at once."""
    results: list[Result] = []
    size = len(items)
    while len(results) < len(items):
        part = list(items[len(results) :][:size])
        try:
            results += work(part)
            continue
        except torch.OutOfMemoryError as error:
            if len(part) == 1:
                tokens = tokens_of(part[0])
                raise does_not_fit(error, f"A row of {tokens:,} tokens" if tokens else "A row", SHORTER_ROWS) from error
        free_memory()  # Only outside the handler, whose traceback holds the tensors.
        size = len(part) // 2
    return results
