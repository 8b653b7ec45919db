"""Our results in a card's `model-index`. The rest of the YAML keeps its text, comments included."""

import math
from collections.abc import Mapping
from typing import Any

import yaml

from replay_trainer.privacy import is_local
from replay_trainer.report.findings import SliceResult
from replay_trainer.report.report import Report
from replay_trainer.report.text import UNITS

# Marks a result as ours, to be replaced by the next run.
DATASET_TYPE = "replay-trainer-retention"
_KEY = "model-index"


def parsed(text: str) -> Any:
    try:
        return yaml.safe_load(text) or {}
    except yaml.YAMLError as error:
        raise ValueError(f"its metadata is not valid YAML: {error}") from None


def without_local_paths(text: str) -> str:
    """PEFT writes the base model's folder into `base_model` and the tags."""
    metadata = parsed(text)
    if not isinstance(metadata, dict):
        return text

    def names_a_folder(entry: object) -> bool:
        return isinstance(entry, str) and is_local(entry.removeprefix("base_model:adapter:"))

    public = dict(metadata)
    if names_a_folder(public.get("base_model")):
        del public["base_model"]
    if isinstance(tags := public.get("tags"), list):
        public["tags"] = [tag for tag in tags if not (str(tag).startswith("base_model:") and names_a_folder(tag))]
    return text if public == metadata else _dump(public)


def with_results(text: str, report: Report, model_name: str) -> str:
    metadata = parsed(text)
    task = report.settings["tuned"]["task"] if "tuned" in report.settings else "other"
    ours = [_result(name, result, task) for name, result in report.slices.items() if math.isfinite(result.score)]
    try:
        index = [dict(entry) for entry in metadata.get(_KEY) or [{"name": model_name}]]
        others = [
            found for found in index[0].get("results") or [] if found.get("dataset", {}).get("type") != DATASET_TYPE
        ]
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"its metadata must be a mapping, whose {_KEY} is a list of models with results.") from None
    if not ours and others == (index[0].get("results") or []):
        return text
    index[0]["results"] = others + ours
    index = index if index[0]["results"] else index[1:]  # The Hub refuses a model with no results.
    wanted = {key: value for key, value in {**metadata, _KEY: index}.items() if key != _KEY or index}
    if wanted == metadata:
        return text
    spliced = _spliced(text, _dump({_KEY: index}) if index else "")
    try:
        # Splicing goes wrong with flow style and anchors. The data is what must survive.
        return spliced if (yaml.safe_load(spliced) or {}) == wanted else _dump(wanted)
    except yaml.YAMLError:
        return _dump(wanted)


def _dump(metadata: Mapping[str, object]) -> str:
    return yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True, width=1000)


def _spliced(text: str, block: str) -> str:
    lines = text.splitlines(keepends=True)
    root = yaml.compose(text, yaml.SafeLoader)
    starts = {key.start_mark.line: key.value for key, _ in (root.value if isinstance(root, yaml.MappingNode) else ())}
    start = next((line for line, key in starts.items() if key == _KEY), len(lines))
    end = min((line for line in starts if line > start), default=len(lines))
    while end > start and (lines[end - 1].startswith("#") or not lines[end - 1].strip()):
        end -= 1
    return "".join([*lines[:start], block, *lines[end:]])


def _result(name: str, result: SliceResult, task: str) -> Mapping[str, object]:
    unit = UNITS[result.unit]
    metrics = [{"type": result.metric, "value": round(float(result.score), 4), "name": f"{result.metric} ({unit})"}]
    if not result.is_target:
        drop = round(float(result.drop), 4) + 0.0
        metrics.append({"type": "retention_drop", "value": drop, "name": f"Drop from the base model ({unit})"})
    title = f"{'Target' if result.is_target else 'Retention'}: {name}"
    # The Hub's client merges results that differ only in the dataset's name, so the slice goes in its config.
    return {
        "task": {"type": task},
        "dataset": {"name": title, "type": DATASET_TYPE, "config": name},
        "metrics": metrics,
    }
