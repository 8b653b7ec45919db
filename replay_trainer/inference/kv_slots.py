"""A KV cache with one slot for each row that is being generated, and the attention function that reads it.

A forward pass takes the new tokens of all rows as one flat sequence, without padding. Keys and values are written in
place, where transformers' own cache is copied at every step. So a row can join, leave, or take several tokens at once.
"""

import math
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from replay_trainer.data.model_kinds import text_config
from replay_trainer.inference.prefix_tree import can_pack_rows, probe_tolerance
from replay_trainer.scoped import patched

_IMPLEMENTATION = "replay_trainer_slots"
_CPU_CALL_COST = 128  # On a CPU, a call to attention costs about as much as reading this many cached tokens.
# On a CPU a long prompt attends in blocks of this many tokens, which skips most of the masked half of the scores.
_CPU_BLOCK = 128
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")


@dataclass(frozen=True)
class Chunk:
    """One row's new tokens in a forward pass.

    Attributes:
        slot: The row's slot.
        start: The position of the first new token.
        ids: The new tokens.
        logits: For how many of the last tokens the logits are wanted.
        source: Another slot to copy the first `start` tokens from, if the row has just joined and shares its prefix.
    """

    slot: int
    start: int
    ids: list[int]
    logits: int = 1
    source: int | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


class SlotCache:
    """Runs a causal language model on chunks, and keeps their keys and values.

    Attributes:
        has_seen_window: Whether any layer has passed its sliding window to the attention function.
    """

    def __init__(self, model: torch.nn.Module, device: torch.device, slots: int) -> None:
        self._model = model
        self._device = device
        self._slots = slots
        self._layers: list[list[torch.Tensor]] = []  # Keys and values, each of shape (slot, head, position, channel).
        self.has_seen_window = False

    def forward(self, chunks: Sequence[Chunk]) -> torch.Tensor:
        """Return the logits that the chunks ask for, in their order, with the shape (token, vocabulary)."""
        self._pass = _Pass(chunks, self._device)
        self._next_layer = 0
        reset = _ACTIVE_CACHE.set(self)
        try:
            with patched(text_config(self._model), _attn_implementation_internal=_IMPLEMENTATION):
                return self._model(**self._pass.inputs, use_cache=False).logits[0]
        finally:
            _ACTIVE_CACHE.reset(reset)

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        """Store the next layer's keys and values, and return its output, of shape (1, token, head, channel)."""
        self.has_seen_window |= window is not None
        query = query.to(value.dtype)  # Under autocast, rotary embeddings may have widened it.
        keys, values = self._store(key.to(value.dtype), value)
        output = value.new_empty(query.shape[2], query.shape[1], value.shape[3])
        if self._pass.batched:
            output[self._pass.batched_offsets.to(output.device)] = self._pass.attend_batched(
                query, keys, values, scale, window
            )
        for chunk, offset in self._pass.separate:
            tokens = slice(offset, offset + len(chunk.ids))
            output[tokens] = self._pass.attend_one(chunk, query[:, :, tokens], keys, values, scale, window)
        return output[None]

    def _store(self, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
        if self._next_layer == len(self._layers):
            self._layers.append([new.new_zeros(self._slots, new.shape[1], 0, new.shape[3]) for new in (key, value)])
        layer = self._layers[self._next_layer]
        self._next_layer += 1
        slots, positions = (index.to(key.device) for index in (self._pass.slots, self._pass.positions))
        for index, new in enumerate((key, value)):
            capacity = layer[index].shape[2]
            if capacity < self._pass.longest:
                added = max(self._pass.longest - capacity, capacity // 4) + 32
                layer[index] = torch.nn.functional.pad(layer[index], (0, 0, 0, added))
            stored = layer[index]
            stored[slots, :, positions] = new[0].transpose(0, 1)
            for chunk in self._pass.copies:
                stored[chunk.slot, :, : chunk.start] = stored[chunk.source, :, : chunk.start]
        return layer


class _Pass:
    """The inputs and indices of one forward pass, which all layers share.

    Attributes:
        batched: The chunks of one token that attend together, padded to the longest.
        separate: The other chunks, or blocks of them, each with its offset in the flat sequence.
    """

    def __init__(self, chunks: Sequence[Chunk], device: torch.device) -> None:
        self._device = device
        offsets = list(accumulate((len(chunk.ids) for chunk in chunks), initial=0))
        self.longest = max(chunk.end for chunk in chunks)
        self.copies = [chunk for chunk in chunks if chunk.source is not None]
        self.slots = self._tensor([chunk.slot for chunk in chunks for _ in chunk.ids])
        self.positions = self._tensor([position for chunk in chunks for position in range(chunk.start, chunk.end)])
        wanted = [
            index for chunk, end in zip(chunks, offsets[1:], strict=True) for index in range(end - chunk.logits, end)
        ]
        self.inputs = {
            "input_ids": self._tensor([token for chunk in chunks for token in chunk.ids])[None],
            "position_ids": self.positions[None],
            "logits_to_keep": self._tensor(wanted),
        }

        placed = list(zip(chunks, offsets, strict=False))
        self.batched = [chunk for chunk in chunks if len(chunk.ids) == 1]
        if self.batched and device.type == "cpu":
            padded_size = (1 + max(chunk.slot for chunk in self.batched)) * max(chunk.end for chunk in self.batched)
            if padded_size > sum(chunk.end + _CPU_CALL_COST for chunk in self.batched):
                self.batched = []
        block = _CPU_BLOCK if device.type == "cpu" else self.longest
        self.separate = [
            (Chunk(chunk.slot, chunk.start + first, chunk.ids[first : first + block]), offset + first)
            for chunk, offset in placed
            if len(chunk.ids) > 1 or not self.batched
            for first in range(0, len(chunk.ids), block)
        ]
        self._masks: dict[tuple[int, int, int | None], torch.Tensor] = {}
        self.batched_offsets = self._tensor([offset for chunk, offset in placed if len(chunk.ids) == 1])

    def _tensor(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)

    @cached_property
    def _distances(self) -> torch.Tensor:
        """How far each cached position is behind its slot's new token, with the shape (slot, 1, 1, position)."""
        starts = [0] * (1 + max(chunk.slot for chunk in self.batched))
        for chunk in self.batched:
            starts[chunk.slot] = chunk.start
        return self._tensor(starts)[:, None, None, None] - torch.arange(1 + max(starts), device=self._device)

    def attend_batched(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        """Return the output for the batched chunks. Other slots get a query of zeros, whose output is dropped."""
        mask = _visible(self._distances, window).to(query.device)
        rows, length = len(mask), mask.shape[3]
        offsets = self.batched_offsets.to(query.device)
        slots = self.slots.to(query.device)[offsets]
        _, heads, _, channels = query.shape
        by_slot = query.new_zeros(rows, heads, channels)
        by_slot[slots] = query[0].transpose(0, 1)[offsets]
        # Heads that share a key are treated as a sequence of queries, so that the cache need not be repeated.
        grouped = by_slot.view(rows, keys.shape[1], -1, channels)
        is_mostly_full = 2 * length > keys.shape[2]
        if query.device.type == "cpu" and query.dtype == torch.bfloat16 and is_mostly_full:
            output = _attend_by_products(grouped, keys[:rows], values[:rows], mask, scale)
        else:
            keys, values = keys[:rows, :, :length], values[:rows, :, :length]
            output = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        return output.reshape(rows, heads, -1)[slots]

    def attend_one(
        self,
        chunk: Chunk,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        """Return the output for one chunk, of shape (token, head, channel)."""
        first = 0 if window is None else max(chunk.start - window + 1, 0)
        keys = keys[chunk.slot : chunk.slot + 1, :, first : chunk.end]
        values = values[chunk.slot : chunk.slot + 1, :, first : chunk.end]
        _, heads, tokens, channels = query.shape
        mask = None
        if tokens > 1:
            if (chunk.start, tokens, window) not in self._masks:
                positions = torch.arange(first, chunk.end, device=self._device)
                self._masks[chunk.start, tokens, window] = _visible(positions[-tokens:, None] - positions, window)
            mask = self._masks[chunk.start, tokens, window].to(query.device).repeat(heads // keys.shape[1], 1)
        grouped = query.reshape(1, keys.shape[1], -1, channels)
        output = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        return output.reshape(heads, tokens, -1).transpose(0, 1)


def _visible(distances: torch.Tensor, window: int | None) -> torch.Tensor:
    return distances >= 0 if window is None else (distances >= 0) & (distances < window)


def _attend_by_products(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, scale: float | None
) -> torch.Tensor:
    """Attend with two matrix products, which on a CPU take half of SDPA's time for a few queries in bfloat16.

    `keys` and `values` have the cache's whole capacity, since a slice of it would be copied. `mask` may be shorter.
    """
    scores = (keys @ query.transpose(2, 3)).transpose(2, 3).float()
    scores *= query.shape[3] ** -0.5 if scale is None else scale
    mask = torch.nn.functional.pad(mask, (0, keys.shape[2] - mask.shape[3]))
    return scores.masked_fill_(~mask, -torch.inf).softmax(3).to(values.dtype) @ values


_ACTIVE_CACHE: ContextVar[SlotCache] = ContextVar("active_cache")


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None or any(options.get(name) is not None for name in _UNSUPPORTED):
        raise NotImplementedError("This model's attention is not plain scaled dot-product attention.")
    return _ACTIVE_CACHE.get().attend(query, key, value, options.get("scaling"), options.get("sliding_window")), None


AttentionInterface.register(_IMPLEMENTATION, _attention)


def longest_slot(model: torch.nn.Module, device: torch.device) -> float:
    """Return the most tokens that a row may have in a `SlotCache`, which is 0 if the model cannot use one.

    This runs a probe: a row must get the same logits beside another row as it does alone.
    """
    config = text_config(model)
    if not can_pack_rows(model) or not hasattr(config, "_attn_implementation_internal"):
        return 0
    generator = torch.Generator().manual_seed(0)
    other, row = torch.randint(getattr(config, "vocab_size", 2), (2, 8), generator=generator).tolist()
    cache = SlotCache(model, device, 2)
    try:
        both = model(input_ids=torch.tensor([other + row], device=device), use_cache=False).logits[0, -4:].float()
        alone = model(input_ids=torch.tensor([row], device=device), use_cache=False).logits[0, -4:].float()
        first = cache.forward([Chunk(0, 0, other[:7]), Chunk(1, 0, row[:7], logits=3)])[1:]
        last = cache.forward([Chunk(0, 7, other[7:]), Chunk(1, 7, row[7:])])[1:]
        error = (torch.cat([first, last]).float() - alone).norm()
    except Exception:  # Each architecture rejects these inputs with a different exception.
        return 0
    if not error <= probe_tolerance(model, device) * (both - alone).norm() or not cache._layers:
        return 0
    # The probe is too short to show a window that the attention function is not told of.
    window = None if cache.has_seen_window else getattr(config, "sliding_window", None)
    return min(window or math.inf, getattr(config, "attention_chunk_size", None) or math.inf)
