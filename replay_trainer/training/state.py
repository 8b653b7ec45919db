"""What a checkpoint holds of a run, and how methods' state and base scores are stored there."""

from collections.abc import Mapping
from pathlib import Path
from typing import NotRequired, TypedDict, cast

import numpy as np
import torch

from replay_trainer.cache import Cache
from replay_trainer.distributed import Ranks, local
from replay_trainer.distributed.engine import Engine
from replay_trainer.evaluate.suite import Scores, Suite
from replay_trainer.evaluate.traits import Traits
from replay_trainer.files import (
    PRIVATE_FOLDER,
    Json,
    digest,
    read_arrays,
    read_stored,
    stored_json,
    write_arrays,
    write_atomically,
)
from replay_trainer.inference.requests import Answer, with_packed_top
from replay_trainer.models.settings import ModelSettings
from replay_trainer.report.findings import Measurement

STATE_FILE = "replay_state.json"
STATE_VERSION = 3
TENSORS_VERSION = 1
# Keys that mark the values that JSON has no type for.
_TENSOR = "replay_trainer.tensor"
_PAIRS = "replay_trainer.pairs"
_TUPLE = "replay_trainer.tuple"


class StoredScores(TypedDict, total=False):
    """`Scores` as stored. Earlier versions lack `traits`, and version 1 `endings`.

    `references` is only a hash, since they quote items.
    """

    values: list[float]
    weights: list[int]
    cut_short: int
    outputs: list[str]
    endings: list[list[float]]
    traits: list[Traits | None]
    references: str


class StoredBaseScores(TypedDict):
    """`slices` has each slice's fingerprint, and `base` the base model's scores on it."""

    slices: dict[str, str]
    base: dict[str, StoredScores]


class RetentionState(StoredBaseScores):
    """`start` has the starting model's scores, where that is not the base."""

    start: NotRequired[dict[str, StoredScores]]
    settings: ModelSettings | None
    history: list[Measurement]


class TrainedCountsState(TypedDict):
    rows: list[int]
    tokens: list[int]


class PolicyState(TypedDict, total=False):
    identity: dict[str, Json]
    ledger: TrainedCountsState


class MethodState(TypedDict):
    """A method's `state_dict` as stored. Its tensors are in separate files.

    Attributes:
        trees: The results of `as_tree`: one for all ranks, or one for each rank if `engine` is set.
        engine: The engine that sharded the state, if any.
    """

    trees: list[Json]
    engine: str | None
    can_change_on_resume: NotRequired[bool]


class RunState(TypedDict, total=False):
    """The contents of `replay_state.json`. Empty for a stock checkpoint. `run/migrations.py` reads old layouts."""

    mixing: PolicyState | None
    retention: RetentionState | None
    start: str | None
    base_model: str | None
    specialist: str | None
    template_time: str | None
    learning_rate: float
    self_replay_rows: int | None
    self_replay_settings: str
    predates_default_protection: bool
    methods: dict[str, MethodState]


def read_state(folder: Path) -> RunState:
    path = folder / STATE_FILE
    return cast(RunState, read_stored(path, "checkpoint", STATE_VERSION)) if path.exists() else {}


def write_state(folder: Path, state: RunState) -> None:
    write_atomically(folder / STATE_FILE, stored_json("checkpoint", STATE_VERSION, state))


def as_tree(value: object, where: str, tensors: dict[str, torch.Tensor] | None = None) -> Json:
    """Return `value` as JSON from which it can be rebuilt exactly.

    Args:
        where: The value's name, for error messages.
        tensors: Receives the tensors, which the JSON refers to by key. If None, a tensor is an error.
    """
    if isinstance(value, torch.Tensor) and tensors is not None:
        key = str(len(tensors))
        tensors[key] = value
        shape = list(local(value).shape)
        dtype = str(value.dtype).removeprefix("torch.")
        return {_TENSOR: key, "shape": shape, "dtype": dtype, "is_on_cpu": value.device.type == "cpu"}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            return {key: as_tree(entry, f"{where}[{key!r}]", tensors) for key, entry in value.items()}
        return {_PAIRS: as_tree([list(pair) for pair in value.items()], where, tensors)}
    if isinstance(value, list | tuple):
        entries = [as_tree(entry, f"{where}[{index}]", tensors) for index, entry in enumerate(value)]
        return {_TUPLE: entries} if isinstance(value, tuple) else entries
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"{where} is a {type(value).__name__}. It may hold only tensors and JSON values. Convert it.")


def _from_tree(tree: Json, arrays: Mapping[str, np.ndarray], device: torch.device | None) -> object:
    if isinstance(tree, list):
        return [_from_tree(entry, arrays, device) for entry in tree]
    if not isinstance(tree, dict):
        return tree
    if _TENSOR in tree:
        data = torch.from_numpy(arrays[tree[_TENSOR]].copy())
        dtype = getattr(torch, tree["dtype"])
        tensor = data.view(dtype).view(tree["shape"]) if len(data) else torch.empty(tree["shape"], dtype=dtype)
        return tensor if tree["is_on_cpu"] else tensor.to(device)
    for mark, make in ((_PAIRS, dict), (_TUPLE, tuple)):
        if mark in tree:
            return make(cast(list[tuple[object, object]], _from_tree(tree[mark], arrays, device)))
    return {key: _from_tree(entry, arrays, device) for key, entry in tree.items()}


def _tensors_file(folder: Path, name: str, rank: int) -> Path:
    return folder / f"method-{''.join(letter if letter.isalnum() else '_' for letter in name)}-{rank}.safetensors"


def save_method(state: object, name: str, folder: Path, engine: Engine, should_save: bool) -> MethodState:
    """Write a method's tensors to `folder`, and return the rest of its state.

    If the engine shards the weights, the ranks' states may differ, so each rank's state is kept.
    """
    tensors: dict[str, torch.Tensor] = {}
    with engine.ranks.together():
        tree = as_tree(state, f"{name}.state_dict()", tensors)
    trees, has_tensors = zip(*engine.ranks.gather((tree, bool(tensors))), strict=True)
    is_by_rank = engine.manages_weights and (any(has_tensors) or any(other != tree for other in trees))
    with engine.ranks.together():
        if tensors and (is_by_rank or should_save):
            # As bytes, since NumPy has no bfloat16.
            arrays = {
                key: local(tensor).cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
                for key, tensor in tensors.items()
            }
            rank = engine.ranks.index if is_by_rank else 0
            write_arrays(_tensors_file(folder, name, rank), "method", TENSORS_VERSION, arrays, {})
    return {"trees": list(trees if is_by_rank else trees[:1]), "engine": engine.name if is_by_rank else None}


def check_same_engine(stored: MethodState, name: str, folder: Path, engine: str | None, ranks: Ranks) -> None:
    """Raise if per-rank state was saved with another engine or rank count. `engine` is None if not yet known."""
    if stored["engine"] and (engine not in (None, stored["engine"]) or len(stored["trees"]) != ranks.count):
        raise ValueError(
            f"{folder} has the state of {name} for each of {len(stored['trees'])} ranks under {stored['engine']}. "
            "Resume with that engine and that many ranks."
        )


def load_method(stored: MethodState, name: str, folder: Path, engine: str | None, ranks: Ranks) -> dict[str, object]:
    """Return this rank's state of a method, as it was given to `save_method`."""
    check_same_engine(stored, name, folder, engine, ranks)
    rank = ranks.index if stored["engine"] else 0
    with ranks.together():
        tree = stored["trees"][rank]
        has_tensors = _TENSOR in str(tree)
        arrays = read_arrays(_tensors_file(folder, name, rank), "method", TENSORS_VERSION)[0] if has_tensors else {}
    return cast(dict[str, object], _from_tree(tree, arrays, ranks.device))


def _reference_cache(run_folder: Path) -> Cache[list[Answer]]:
    return Cache(run_folder / PRIVATE_FOLDER / "drift", "drift", 2, "answers")


def serialize_scores(scores: Mapping[str, Scores], run_folder: Path | None = None) -> dict[str, StoredScores]:
    """Return the scores as a checkpoint stores them. Drift's reference answers go to `run_folder`, if given."""
    stored: dict[str, StoredScores] = {}
    for name, result in scores.items():
        stored[name] = {
            "values": result.values,
            "weights": result.weights,
            "cut_short": result.cut_short,
            "outputs": [],
        }
        stored[name]["endings"] = result.endings
        if any(result.traits):
            stored[name]["traits"] = result.traits
        if result.references:
            key = stored[name]["references"] = digest(result.references)
            if run_folder and not _reference_cache(run_folder).path(key, ".json").exists():
                _reference_cache(run_folder).put(key, result.references)
    return stored


def without_references(stored: StoredScores) -> Scores:
    """Return stored scores as `Scores`, without the reference answers that drift is measured from."""
    return Scores(
        stored["values"],
        stored["weights"],
        stored["cut_short"],
        endings=stored.get("endings", []),
        traits=stored.get("traits", []),
    )


def restore_scores(stored: Mapping[str, StoredScores], suite: Suite, run_folder: Path) -> dict[str, Scores]:
    """Return stored scores as `Scores`, with drift's reference answers read back from `run_folder`."""
    scores = {name: without_references(entry) for name, entry in stored.items()}
    for name, entry in stored.items():
        if "references" not in entry:
            continue
        references = _reference_cache(run_folder).get(entry["references"])
        if references is None:
            raise ValueError(
                f"The slice {name!r} measures drift from the base model's answers, which are no longer in "
                f"{_reference_cache(run_folder).folder}. Restore that folder, or resume without the slice."
            )
        scores[name].references = references = list(map(with_packed_top, references))
        scores[name].outputs = [
            item.show([answer]) for item, answer in zip(suite.slices[name].items, references, strict=True)
        ]
    return scores
