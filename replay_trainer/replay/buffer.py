"""A bounded sample of the rows that a model was trained on."""

import json
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from replay_trainer.config.sequence import BUFFER_POLICIES
from replay_trainer.config.values import check_number
from replay_trainer.data.columns import Fields, Row
from replay_trainer.data.rows import Indexed
from replay_trainer.files import Json, PathLike, read_arrays, write_arrays

FORMAT_VERSION = 1
DEFAULT_TASK = "stream"
# For each labelled token: the top-k token ids, their log-probabilities, and the log-probability of all other tokens.
Outputs = tuple[np.ndarray, np.ndarray, np.ndarray]
_OUTPUT_NAMES = ("ids", "log_probs", "rest")
# Losses that differ by less than this may swap order when the batch shape changes.
_LOSS_NOISE = 1e-4


@dataclass(eq=False)
class Entry:
    """A row in the buffer. `forgetting` is its latest loss minus its lowest earlier loss."""

    row: Row
    task: str
    lowest_loss: float | None = None
    forgetting: float | None = None
    outputs: Outputs | None = None

    def record(self, loss: float | None) -> None:
        if loss is not None and np.isfinite(loss):
            self.forgetting = None if self.lowest_loss is None else loss - self.lowest_loss
            self.lowest_loss = loss if self.lowest_loss is None else min(loss, self.lowest_loss)

    def is_more_forgotten(self, other: "Entry") -> bool:
        """Return whether this row is clearly more forgotten than `other`. False unless both were measured."""
        if self.forgetting is None or other.forgetting is None:
            return False
        return self.forgetting > other.forgetting + _LOSS_NOISE


class BufferRows:
    """A dataset of buffer entries. `has_outputs` is true if every entry has stored top-k outputs."""

    def __init__(self, entries: Sequence[Entry], has_outputs: bool) -> None:
        self.entries = entries
        self.has_outputs = has_outputs

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Row:
        return dict(self.entries[index].row)

    def select(self, indices: Iterable[int]) -> "BufferRows":
        return BufferRows([self.entries[index] for index in indices], self.has_outputs)


def has_outputs(rows: object) -> bool:
    return isinstance(rows, BufferRows) and rows.has_outputs


class ReplayBuffer:
    """Keeps at most `size` of the rows that it is offered, without knowing how many will come.

    Passed as a trainer's `replay_dataset`, the buffer is both replayed and filled during the run. To replay it without
    filling it, pass `by_task()`.

    Args:
        size: The most rows kept.
        policy: `"reservoir"` gives every row the same chance. `"balanced"` gives every task the same room.
            `"prioritised"` favours the rows whose loss has risen most.
        top_k: How many of the model's likeliest outputs to store for each labelled token when a row enters the buffer.
            `replay_kl_weight` then distils from the stored outputs, which is Dark Experience Replay.
        seed: The same seed and rows give the same buffer.
    """

    def __init__(self, size: int, policy: str = "reservoir", *, top_k: int | None = None, seed: int = 0) -> None:
        check_number("The buffer's size", size, minimum=1, whole=True)
        check_number("seed", seed, whole=True)
        if top_k is not None:
            check_number("top_k", top_k, minimum=1, whole=True)
        if policy not in BUFFER_POLICIES:
            raise ValueError(f"The buffer's policy must be one of {list(BUFFER_POLICIES)}, not {policy!r}.")
        self.size = int(size)
        self.policy = policy
        self.top_k = None if top_k is None else int(top_k)
        self.seed = int(seed)
        self._entries: list[Entry] = []
        self._seen: Counter[str] = Counter()
        self._slots: dict[str, list[int]] = {}
        self._random = random.Random(self.seed)

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def seen(self) -> int:
        """The number of rows offered so far, whether or not they were kept."""
        return self._seen.total()

    @property
    def rows(self) -> list[Fields]:
        """Copies of the rows that are in the buffer now."""
        return [dict(entry.row) for entry in self._entries]

    def by_task(self) -> dict[str, BufferRows]:
        """Return a dataset for each task, to pass as `replay_dataset`. Rows added later do not change them."""
        tasks = {task: [self._entries[slot] for slot in slots] for task, slots in self._slots.items() if slots}
        return {task: BufferRows(entries, all(entry.outputs for entry in entries)) for task, entries in tasks.items()}

    def add(self, rows: Iterable[Row], task: str | None = None) -> None:
        """Offer each row of a dataset or a stream to the buffer.

        Args:
            rows: The rows. Those that are kept are copied.
            task: The name of their task. Defaults to each row's `task` column, or `"stream"` without one.
        """
        if isinstance(rows, str | Path | Mapping):
            raise TypeError("add takes a dataset or a list of rows. Open a file with load_rows; put one row in a list.")
        for row in rows:
            self._offer(task_of(row, DEFAULT_TASK) if task is None else str(task), [row], 0)

    def record_losses(self, losses: Sequence[float | None]) -> None:
        """Record the model's current loss on each of `rows`, for the `"prioritised"` policy.

        A row's forgetting is this loss minus its lowest earlier loss. Give None for a row that was not scored.
        """
        if len(losses) != len(self):
            raise ValueError(f"Give one loss, or None, for each of the {len(self)} rows, not {len(losses)}.")
        for entry, loss in zip(self._entries, losses, strict=True):
            entry.record(None if loss is None else float(loss))

    def _offer(self, task: str, rows: Indexed, index: int) -> Entry | None:
        """Offer `rows[index]`, and return its entry if it is kept. A row that is not kept is never read."""
        self._seen[task] += 1
        slot = len(self) if len(self) < self.size else self._slot_to_evict(task)
        if slot is None:
            return None
        entry = Entry(storable(rows[index]), task)
        if slot < len(self):
            self._slots[self._entries[slot].task].remove(slot)
        self._entries[slot : slot + 1] = [entry]
        self._slots.setdefault(task, []).append(slot)
        return entry

    def _slot_to_evict(self, task: str) -> int | None:
        """Return the slot of a full buffer that a new row of `task` replaces, or None to discard the row."""
        randrange = self._random.randrange
        if self.policy == "balanced":
            task_slots = self._slots.get(task, [])
            largest_size = max(map(len, self._slots.values()))
            # Once a task has lost a row it no longer grows, or its later rows would be the likelier ones.
            if len(task_slots) == self._seen[task] - 1 and len(task_slots) < largest_size:
                largest = self._random.choice([slots for slots in self._slots.values() if len(slots) == largest_size])
                return self._random.choice(largest)
            position = randrange(self._seen[task])
            return task_slots[position] if position < len(task_slots) else None
        slot = randrange(self.seen)
        if slot >= self.size:
            return None
        if self.policy == "prioritised":
            rival = randrange(self.size)
            return rival if self._entries[slot].is_more_forgotten(self._entries[rival]) else slot
        return slot

    def _draw(self, count: int, seed: str) -> list[int]:
        """Return `count` slots to replay. A slot repeats only if the buffer is too small or is prioritised."""
        rng = random.Random(seed)
        entries = self._entries
        slots = rng.sample(range(len(self)), min(count, len(self)))
        slots = [slots[index % len(slots)] for index in range(count)] if slots else []
        if self.policy != "prioritised":
            return slots
        pairs = [(slot, rng.randrange(len(self))) for slot in slots]
        return [rival if entries[rival].is_more_forgotten(entries[slot]) else slot for slot, rival in pairs]

    def _settings(self) -> dict[str, Json]:
        return {"size": self.size, "policy": self.policy, "top_k": self.top_k, "seed": self.seed}

    def save(self, path: PathLike) -> None:
        """Write the buffer to one file. The file contains the training rows, so keep it as private as they are."""
        entries = [{**vars(entry), "outputs": None} for entry in self._entries]
        state = {"entries": entries, "seen": self._seen, "slots": self._slots, "random": self._random.getstate()}
        arrays = {"state": np.frombuffer(json.dumps(state).encode(), np.uint8)}
        for slot, entry in enumerate(self._entries):
            arrays |= {f"{slot}/{name}": part for name, part in zip(_OUTPUT_NAMES, entry.outputs or (), strict=False)}
        write_arrays(Path(path).expanduser(), "buffer", FORMAT_VERSION, arrays, self._settings())

    @classmethod
    def load(cls, path: PathLike) -> "ReplayBuffer":
        """Read a buffer that `save` wrote. It continues exactly as the saved buffer would have."""
        arrays, settings = read_arrays(Path(path).expanduser(), "buffer", FORMAT_VERSION)
        buffer = cls(settings["size"], settings["policy"], top_k=settings["top_k"], seed=settings["seed"])
        state = json.loads(arrays["state"].tobytes())
        for slot, stored in enumerate(state["entries"]):
            outputs = tuple(arrays[f"{slot}/{name}"] for name in _OUTPUT_NAMES) if f"{slot}/ids" in arrays else None
            buffer._entries.append(Entry(**{**stored, "outputs": outputs}))
        version, internal_state, gauss_next = state["random"]
        buffer._random.setstate((version, tuple(internal_state), gauss_next))
        buffer._seen = Counter(state["seen"])
        buffer._slots = state["slots"]
        return buffer


def task_of(row: Row, default: str) -> str:
    """Return the row's `task` column, or `default` if it has none."""
    return str(row["task"]) if isinstance(row, Mapping) and row.get("task") is not None else default


def storable(row: Row) -> Fields:
    """Return a copy of the row as it will read after saving: arrays and tensors become lists."""

    def as_list(value: object) -> object:
        if not hasattr(value, "tolist"):
            raise ValueError(f"A stored row may hold text, numbers and arrays, not {type(value).__name__}. Convert it.")
        return value.tolist()

    if not isinstance(row, Mapping):
        raise ValueError(f"A stored row must be a dict of columns, not {type(row).__name__}.")
    return json.loads(json.dumps(dict(row), default=as_list))
