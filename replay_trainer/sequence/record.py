"""The stored record of a sequence's progress. A task counts as trained once it is written here."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NotRequired, TypedDict

from replay_trainer.files import PRIVATE_FOLDER, Json, read_stored, stored_json, write_atomically
from replay_trainer.training.state import MethodState, RetentionState

RECORD_FILE, FORMAT_VERSION = f"{PRIVATE_FOLDER}/sequence.json", 3


class StartingAdapter(TypedDict):
    """The adapter that a sequence starts from. `weights` hashes its tensors, and `head` has its head's size."""

    name: str
    weights: str
    head: dict[str, int]


# `name` is what cards and adapters call the model. A model given in memory has a hash in `weights`, and is saved.
Start = TypedDict(
    "Start", {"name": str, "weights": str | None, "class": str, "dtype": str, "adapter": NotRequired[StartingAdapter]}
)


@dataclass
class TrainedTask:
    """The result of one task.

    Attributes:
        rows: The fingerprint of the training rows.
        test: The fingerprint of the test slice.
        labels: A classifier's labels after this task.
        scores: The score of this task's model on every task.
        items: The score of this task's model on each of its own test items.
        methods: The state that each method which is carried between tasks was left in.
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
    """A sequence's progress.

    Attributes:
        start: How to load the starting model.
        carried: The settings that must stay the same when a later call adds tasks.
        base: The starting model's score on each task.
        retention: The starting model's scores on each retention item.
    """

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
