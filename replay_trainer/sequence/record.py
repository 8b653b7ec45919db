"""What a folder holds of a sequence. A task counts as trained once it is written here."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NotRequired, TypedDict

from replay_trainer.files import PRIVATE_FOLDER, Json, read_stored, stored_json, write_atomically
from replay_trainer.training.state import MethodState, RetentionState

RECORD_FILE, FORMAT_VERSION = f"{PRIVATE_FOLDER}/sequence.json", 3


class StartingAdapter(TypedDict):
    """`weights` is a hash of the adapter's tensors, and `head` has the size of a head that it brings."""

    name: str
    weights: str
    head: dict[str, int]


# `name` is what cards and adapters call the model. One from memory has `weights`, and is kept in the folder.
Start = TypedDict(
    "Start", {"name": str, "weights": str | None, "class": str, "dtype": str, "adapter": NotRequired[StartingAdapter]}
)


@dataclass
class TrainedTask:
    """`scores` are this task's model's on every task, and `items` its own task's scores item by item.

    `methods` has the state that each of the user's was left in.
    """

    name: str
    rows: Json
    test: str
    labels: list[str] | None
    seconds: float
    scores: dict[str, float]
    items: list[float]
    methods: dict[str, MethodState] = field(default_factory=dict)


@dataclass
class Record:
    """`start` says how to load the starting model, `base` has its scores, and `retention` those on each item."""

    start: Start
    carried: dict[str, Json]
    tasks: list[TrainedTask] = field(default_factory=list)
    base: dict[str, float] = field(default_factory=dict)
    retention: RetentionState | None = None

    @property
    def names(self) -> list[str]:
        return [task.name for task in self.tasks]

    def save(self, folder: Path) -> None:
        write_atomically(folder / RECORD_FILE, stored_json("sequence", FORMAT_VERSION, asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> "Record | None":
        if not (folder / RECORD_FILE).exists():
            return None
        stored = read_stored(folder / RECORD_FILE, "sequence", FORMAT_VERSION)
        stored["tasks"] = [TrainedTask(**task) for task in stored["tasks"]]
        return cls(**stored)
