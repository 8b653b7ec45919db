"""A base model's scores in a checkpoint. Checkpoints may be pushed, so they hold numbers and no answers."""

from collections.abc import Mapping
from pathlib import Path

from replay_trainer.cache import Cache
from replay_trainer.evaluate.suite import Scores, Suite
from replay_trainer.files import PRIVATE_FOLDER, digest
from replay_trainer.inference.requests import Answer, with_packed_top
from replay_trainer.training.state import StoredScores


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
