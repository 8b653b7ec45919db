"""Continuous batching: a waiting prompt takes the place of each row that ends.

Greedy rows also check a draft of their next tokens in the same pass, as speculative decoding does. The draft is
another model's answer while this one agrees with it, or the next round of a loop.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice

import torch

from replay_trainer.data.templates import shared_prefix
from replay_trainer.distributed.copies import free_memory
from replay_trainer.inference.kv_slots import Chunk, SlotCache
from replay_trainer.inference.memory import SHORTER_ROWS, does_not_fit, rows_that_fit

# Takes the next-token logits of some rows, their indices, and how many tokens each has. Returns a token for each row.
ChooseTokens = Callable[[torch.Tensor, list[int], list[int]], torch.Tensor]
# Takes a row's index and its new tokens. Returns whether it should stop.
ShouldStop = Callable[[int, list[int]], bool]

_PROMPT_TOKENS_PER_PASS = 2048
_DRAFT_TOKENS_PER_PASS = 512  # Each of these takes a whole row of logits.
_LONGEST_DRAFT = 64
_NGRAM = 4
_SHORTEST_PIECE = 64  # Of a prompt that is too long for one pass.
# After this many tokens of exact repetition, and three full rounds, a loop is assumed to go on to the token limit.
CERTAIN_LOOP = 256


@dataclass
class Completion:
    """A row's new tokens without the end token, the end token if it wrote one, and whether any logits were NaN."""

    ids: list[int] = field(default_factory=list)
    end_token: int | None = None
    has_nan: bool = False


class _Row:
    """A prompt that is being answered.

    Attributes:
        period: The distance at which the latest tokens repeat earlier ones, or 0.
        repeated: How many of the latest tokens do so.
    """

    def __init__(self, index: int, prompt: list[int], draft: list[int]) -> None:
        self.index = index
        self.prompt = prompt
        self.completion = Completion()
        self.period = 0
        self.repeated = 0
        self._draft = draft
        self._ngram_ends: dict[tuple[int, ...], int] = {}

    def append(self, token: int) -> None:
        ids = self.completion.ids
        if self._draft[len(ids) : len(ids) + 1] != [token]:
            self._draft = []
        ids.append(token)
        ngram = tuple(ids[-_NGRAM:])
        if self.period and ids[-1 - self.period] == token:
            self.repeated += 1
        else:
            self.period = len(ids) - self._ngram_ends.get(ngram, len(ids))
            self.repeated = 0
        self._ngram_ends[ngram] = len(ids)

    def draft(self) -> list[int]:
        """Return a guess at the next tokens. It grows as the guesses prove right, so that little work is wasted."""
        ids = self.completion.ids
        if self._draft:
            return self._draft[len(ids) : len(ids) + min(_NGRAM + len(ids) // 2, _LONGEST_DRAFT)]
        if self.repeated < 4 * _NGRAM:
            return []
        return list(islice(cycle(ids[-self.period :]), min(self.repeated // 2, _LONGEST_DRAFT)))

    @property
    def is_stuck(self) -> bool:
        return self.repeated >= max(CERTAIN_LOOP, 3 * self.period)


@dataclass
class ContinuousBatch:
    """Generates for any number of prompts, with at most `slots` of them in the KV cache at a time.

    Attributes:
        limits: The most new tokens for each prompt.
        ends: The tokens that end a row.
        drafts: A guess at each prompt's answer, or nothing. Beyond rounding, it changes only the speed.
        on_finished: Is called once for each row, when it ends.
    """

    model: torch.nn.Module
    device: torch.device
    slots: int
    prompts: Sequence[list[int]]
    limits: Sequence[int]
    ends: Sequence[int]
    choose: ChooseTokens | None
    should_stop: ShouldStop | None
    drafts: Sequence[list[int]]
    on_finished: Callable[[], object]

    def run(self) -> list[Completion]:
        """Return each prompt's completion. If memory is short it uses fewer slots, and then reads prompts in pieces."""
        self._finished: dict[int, Completion] = {}
        longest = max(len(prompt) + limit for prompt, limit in zip(self.prompts, self.limits, strict=True))
        slots = rows_that_fit(self.model, self.device, longest, min(self.slots, len(self.prompts)))
        piece = longest
        while True:
            try:
                self._finish_rows(slots, piece)
                return [self._finished[index] for index in range(len(self.prompts))]
            except torch.OutOfMemoryError as error:
                if slots == 1 and piece <= _SHORTEST_PIECE:
                    (row,) = self._running.values()
                    what = f"A prompt of {len(row.prompt):,} tokens with an answer of up to {self.limits[row.index]:,}"
                    raise does_not_fit(error, what, SHORTER_ROWS) from error
            free_memory()  # Only outside the handler, whose traceback holds the cache.
            slots, piece = (slots // 2, piece) if slots > 1 else (1, piece // 2)

    def _finish_rows(self, slots: int, piece: int) -> None:
        """Generate every unfinished row from its start. With one slot, a pass takes at most `piece` tokens."""
        drafts = self.drafts or [[] for _ in self.prompts]
        pairs = enumerate(zip(self.prompts, drafts, strict=True))
        rows = [_Row(index, *pair) for index, pair in pairs if index not in self._finished]
        # Long answers start first, so that few rows are left running at the end. Neighbours share most of a prefix.
        self._waiting = deque(sorted(rows, key=lambda row: (-self.limits[row.index], row.prompt)))
        self._running: dict[int, _Row] = {}
        self._last_joined: tuple[int, list[int]] = (0, [])
        cache = SlotCache(self.model, self.device, slots)
        while self._running or self._waiting:
            chunks = self._continue_rows() + self._admit_rows(slots)
            while slots == 1 and len(chunks[0].ids) >= piece + chunks[0].logits:
                (chunk,) = chunks
                cache.forward([Chunk(chunk.slot, chunk.start, chunk.ids[:piece])])
                chunks = [replace(chunk, start=chunk.start + piece, ids=chunk.ids[piece:])]
            self._take_tokens(chunks, cache.forward(chunks))

    def _continue_rows(self) -> list[Chunk]:
        chunks = []
        room = 0 if self.choose else _DRAFT_TOKENS_PER_PASS
        for slot, row in self._running.items():
            ids = row.completion.ids
            draft = row.draft()[: min(room, self.limits[row.index] - len(ids) - 1)]
            room -= len(draft)
            chunks.append(Chunk(slot, len(row.prompt) + len(ids) - 1, [ids[-1], *draft], logits=1 + len(draft)))
        return chunks

    def _admit_rows(self, slots: int) -> list[Chunk]:
        """Give free slots to waiting prompts. Each reuses the prefix that it shares with the prompt before it."""
        # The last prompt's slot goes first if it is free, or else it could be overwritten before it is copied.
        free = sorted(set(range(slots)) - self._running.keys(), key=lambda slot: (slot != self._last_joined[0], slot))
        chunks = []
        tokens = 0
        for slot in free:
            if not self._waiting or tokens >= _PROMPT_TOKENS_PER_PASS:
                break
            row = self._running[slot] = self._waiting.popleft()
            source, earlier_prompt = self._last_joined
            shared = min(shared_prefix(earlier_prompt, row.prompt), len(row.prompt) - 1)
            chunks.append(Chunk(slot, shared, row.prompt[shared:], source=source if source != slot else None))
            tokens += len(row.prompt) - shared
            self._last_joined = slot, row.prompt
        return chunks

    def _take_tokens(self, chunks: list[Chunk], logits: torch.Tensor) -> None:
        """Append each row's next token, and as much of its draft as the model agrees with."""
        rows = [self._running[chunk.slot] for chunk in chunks]
        if self.choose:
            chosen = self.choose(logits, [row.index for row in rows], [len(row.completion.ids) for row in rows])
        else:
            chosen = logits.max(1).indices  # On a CPU, `argmax` takes five times as long in bfloat16.
        results = iter(torch.stack([chosen, logits[:, 0].isnan().long()], 1).tolist())  # One device sync for both.
        for chunk, row in zip(chunks, rows, strict=True):
            draft = chunk.ids[len(chunk.ids) - chunk.logits + 1 :]
            is_finished = False
            for (token, is_nan), guess in zip(list(islice(results, chunk.logits)), [*draft, None], strict=True):
                row.completion.has_nan |= bool(is_nan)
                is_finished = self._append(row, token)
                if is_finished or token != guess:
                    break
            while not is_finished and not self.choose and row.is_stuck:
                is_finished = self._append(row, row.completion.ids[-row.period])
            if is_finished:
                self._finished[row.index] = self._running.pop(chunk.slot).completion
                self.on_finished()

    def _append(self, row: _Row, token: int) -> bool:
        """Add a token to the row, and return whether the row is finished."""
        if token in self.ends:
            row.completion.end_token = token
            return True
        row.append(token)
        ids = row.completion.ids
        return bool(self.should_stop and self.should_stop(row.index, ids)) or len(ids) >= self.limits[row.index]
