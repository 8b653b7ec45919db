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

STATE_FILE, STATE_VERSION, TENSORS_VERSION = "replay_state.json", 3, 1
_TENSOR, _PAIRS, _TUPLE = "replay_trainer.tensor", "replay_trainer.pairs", "replay_trainer.tuple"


class StoredScores(TypedDict, total=False):
    """The fields of `Scores`. Version 1 has no `endings`. `references` is their hash, since they quote the items."""

    values: list[float]
    weights: list[int]
    cut_short: int
    outputs: list[str]
    endings: list[list[float]]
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
    """One tree for all ranks, or one for each under `engine`. Their tensors are in files of their own."""

    trees: list[Json]
    engine: str | None
    can_change_on_resume: NotRequired[bool]


class RunState(TypedDict, total=False):
    """Empty for a stock checkpoint. `migrations` reads what earlier versions stored otherwise."""

    mixing: PolicyState | None
    retention: RetentionState | None
    start: str | None
    base_model: str | None
    specialist: str | None
    template_time: str | None
    learning_rate: float
    self_replay_rows: int | None
    methods: dict[str, MethodState]


def read_state(folder: Path) -> RunState:
    path = folder / STATE_FILE
    return cast(RunState, read_stored(path, "checkpoint", STATE_VERSION)) if path.exists() else {}


def write_state(folder: Path, state: RunState) -> None:
    write_atomically(folder / STATE_FILE, stored_json("checkpoint", STATE_VERSION, state))


def as_tree(value: object, where: str, tensors: dict[str, torch.Tensor] | None = None) -> Json:
    """JSON that gives `value` back exactly, with its tensors set aside. Without `tensors`, it may have none."""
    if isinstance(value, torch.Tensor) and tensors is not None:
        tensors[key := str(len(tensors))] = value
        shape, dtype = list(local(value).shape), str(value.dtype).removeprefix("torch.")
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
        data, dtype = torch.from_numpy(arrays[tree[_TENSOR]].copy()), getattr(torch, tree["dtype"])
        tensor = data.view(dtype).view(tree["shape"]) if len(data) else torch.empty(tree["shape"], dtype=dtype)
        return tensor if tree["is_on_cpu"] else tensor.to(device)
    for mark, make in ((_PAIRS, dict), (_TUPLE, tuple)):
        if mark in tree:
            return make(cast(list[tuple[object, object]], _from_tree(tree[mark], arrays, device)))
    return {key: _from_tree(entry, arrays, device) for key, entry in tree.items()}


def _tensors_file(folder: Path, name: str, rank: int) -> Path:
    return folder / f"method-{''.join(letter if letter.isalnum() else '_' for letter in name)}-{rank}.safetensors"


def save_method(state: object, name: str, folder: Path, engine: Engine, should_save: bool) -> MethodState:
    """Where an engine shards the weights, the ranks' tensors may differ, so each rank's are kept."""
    tensors: dict[str, torch.Tensor] = {}
    with engine.ranks.together():
        tree = as_tree(state, f"{name}.state_dict()", tensors)
    trees, has_tensors = zip(*engine.ranks.gather((tree, bool(tensors))), strict=True)
    is_by_rank = engine.takes_weights and (any(has_tensors) or any(own != tree for own in trees))
    with engine.ranks.together():
        if tensors and (is_by_rank or should_save):
            # As bytes, since NumPy has no bfloat16.
            arrays = {
                key: local(one).cpu().contiguous().reshape(-1).view(torch.uint8).numpy() for key, one in tensors.items()
            }
            write_arrays(
                _tensors_file(folder, name, is_by_rank * engine.ranks.index), "method", TENSORS_VERSION, arrays, {}
            )
    return {"trees": list(trees if is_by_rank else trees[:1]), "engine": engine.name if is_by_rank else None}


def check_same_engine(stored: MethodState, name: str, folder: Path, engine: str | None, ranks: Ranks) -> None:
    """`engine` is None before there is one."""
    if stored["engine"] and (engine not in (None, stored["engine"]) or len(stored["trees"]) != ranks.count):
        raise ValueError(
            f"{folder} has the state of {name} for each of {len(stored['trees'])} ranks under {stored['engine']}. "
            "Go on with that engine and that many ranks."
        )


def load_method(stored: MethodState, name: str, folder: Path, engine: str | None, ranks: Ranks) -> dict[str, object]:
    check_same_engine(stored, name, folder, engine, ranks)
    rank = ranks.index if stored["engine"] else 0
    with ranks.together():
        has_tensors = _TENSOR in str(tree := stored["trees"][rank])
        arrays = read_arrays(_tensors_file(folder, name, rank), "method", TENSORS_VERSION)[0] if has_tensors else {}
    return cast(dict[str, object], _from_tree(tree, arrays, ranks.device))


def _references(run_folder: Path) -> Cache[list[Answer]]:
    return Cache(run_folder / PRIVATE_FOLDER / "drift", "drift", 2, "answers")


def for_checkpoint(scores: Mapping[str, Scores], run_folder: Path | None = None) -> dict[str, StoredScores]:
    """The answers that drift is measured from are kept in `run_folder`."""
    stored: dict[str, StoredScores] = {}
    for name, own in scores.items():
        stored[name] = {"values": own.values, "weights": own.weights, "cut_short": own.cut_short, "outputs": []}
        stored[name]["endings"] = own.endings
        if own.references:
            key = stored[name]["references"] = digest(own.references)
            if run_folder and not _references(run_folder).path(key, ".json").exists():
                _references(run_folder).put(key, own.references)
    return stored


def without_references(stored: StoredScores) -> Scores:
    return Scores(stored["values"], stored["weights"], stored["cut_short"], endings=stored.get("endings", []))


def restored(stored: Mapping[str, StoredScores], suite: Suite, run_folder: Path) -> dict[str, Scores]:
    scores = {name: without_references(own) for name, own in stored.items()}
    for name in (name for name, own in stored.items() if "references" in own):
        if (references := _references(run_folder).get(stored[name]["references"])) is None:
            raise ValueError(
                f"The slice {name!r} measures drift from the base model's answers, which are no longer in "
                f"{_references(run_folder).folder}. Restore that folder, or resume without the slice."
            )
        scores[name].references = references = list(map(with_packed_top, references))
        scores[name].outputs = [
            item.show([own]) for item, own in zip(suite.slices[name].items, references, strict=True)
        ]
    return scores
