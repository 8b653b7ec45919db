"""Edits the retention results in a card's `model-index`. The rest of the YAML keeps its text, comments included."""

import math
from collections.abc import Mapping
from typing import Any

import yaml

from replay_trainer.privacy import is_local
from replay_trainer.report.findings import SliceResult
from replay_trainer.report.report import Report
from replay_trainer.report.text import UNITS

# Marks the results that this package wrote, so that the next run can replace them.
DATASET_TYPE = "replay-trainer-retention"
_INDEX_KEY = "model-index"


def parse_yaml(text: str) -> Any:
    try:
        return yaml.safe_load(text) or {}
    except yaml.YAMLError as error:
        raise ValueError(f"its metadata is not valid YAML: {error}") from None


def without_local_paths(text: str) -> str:
    """Return the YAML without the base model's local folder, which PEFT writes into `base_model` and the tags."""
    metadata = parse_yaml(text)
    if not isinstance(metadata, dict):
        return text

    def names_a_folder(entry: object) -> bool:
        return isinstance(entry, str) and is_local(entry.removeprefix("base_model:adapter:"))

    public = dict(metadata)
    if names_a_folder(public.get("base_model")):
        del public["base_model"]
    if isinstance(tags := public.get("tags"), list):
        public["tags"] = [tag for tag in tags if not (str(tag).startswith("base_model:") and names_a_folder(tag))]
    return text if public == metadata else dump_yaml(public)


def with_results(text: str, report: Report, model_name: str) -> str:
    """Return the YAML with the report's results in `model-index`, in place of any earlier report's."""
    metadata = parse_yaml(text)
    task = report.settings["tuned"]["task"] if "tuned" in report.settings else "other"
    ours = [_index_result(name, result, task) for name, result in report.slices.items() if math.isfinite(result.score)]
    try:
        index = [dict(entry) for entry in metadata.get(_INDEX_KEY) or [{"name": model_name}]]
        existing = index[0].get("results") or []
        others = [result for result in existing if not _is_ours(result)]
    except (AttributeError, TypeError, ValueError):
        raise ValueError(
            f"its metadata must be a mapping, whose {_INDEX_KEY} is a list of models with results."
        ) from None
    if not ours and others == existing:
        return text
    index[0]["results"] = others + ours
    if not index[0]["results"]:  # The Hub refuses a model with no results.
        del index[0]
    wanted = {**metadata, _INDEX_KEY: index}
    if not index:
        del wanted[_INDEX_KEY]
    if wanted == metadata:
        return text
    edited = _replace_index_block(text, dump_yaml({_INDEX_KEY: index}) if index else "")
    # Editing by lines keeps comments, but can break flow style and anchors. In that case, dump the data afresh.
    try:
        return edited if (yaml.safe_load(edited) or {}) == wanted else dump_yaml(wanted)
    except yaml.YAMLError:
        return dump_yaml(wanted)


def _is_ours(result: Mapping[str, Any]) -> bool:
    """Return whether this package wrote a result. On a public dataset, the card's owner may have results too."""
    dataset = result.get("dataset", {})
    return dataset.get("type") == DATASET_TYPE or (dataset.get("args") or {}).get("measured_by") == "replay_trainer"


def dump_yaml(metadata: Mapping[str, object]) -> str:
    return yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True, width=1000)


def _replace_index_block(text: str, block: str) -> str:
    """Return the YAML with `block` in place of the lines of `model-index`, or appended if there are none."""
    lines = text.splitlines(keepends=True)
    root = yaml.compose(text, yaml.SafeLoader)
    entries = root.value if isinstance(root, yaml.MappingNode) else ()
    starts = {key.start_mark.line: key.value for key, _ in entries}
    start = next((line for line, key in starts.items() if key == _INDEX_KEY), len(lines))
    end = min((line for line in starts if line > start), default=len(lines))
    # Trailing comments and blank lines belong to the next key.
    while end > start and (lines[end - 1].startswith("#") or not lines[end - 1].strip()):
        end -= 1
    return "".join([*lines[:start], block, *lines[end:]])


def _index_result(name: str, result: SliceResult, task: str) -> Mapping[str, object]:
    unit = UNITS[result.unit]
    metric = result.metric.removeprefix("lm-eval ") if result.benchmark else result.metric
    metrics = [
        {
            "type": metric.partition(",")[0] if result.benchmark else metric,
            "value": round(float(result.score), 4),
            "name": f"{metric} ({unit})",
        }
    ]
    if not result.is_target:
        drop = round(float(result.drop), 4) + 0.0
        metrics.append({"type": "retention_drop", "value": drop, "name": f"Drop from the base model ({unit})"})
    if benchmark := result.benchmark:
        dataset = {
            "name": f"{benchmark['name']} ({benchmark['num_fewshot']}-shot, {result.n:,} items)",
            "type": benchmark["dataset"],
            **({"config": benchmark["config"]} if benchmark["config"] else {}),
            "split": benchmark["split"],
            "args": {"num_few_shot": benchmark["num_fewshot"], "items": result.n, "measured_by": "replay_trainer"},
        }
        return {"task": {"type": task}, "dataset": dataset, "metrics": metrics}
    title = f"{'Target' if result.is_target else 'Retention'}: {name}"
    # The Hub's client merges results that differ only in the dataset's name, so the slice goes in its config.
    return {
        "task": {"type": task},
        "dataset": {"name": title, "type": DATASET_TYPE, "config": name},
        "metrics": metrics,
    }
