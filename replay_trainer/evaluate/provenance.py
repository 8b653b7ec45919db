"""Records what someone else needs in order to repeat a measurement. It names files, but never their folders."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from replay_trainer.config import Budgeted, budgets_by_name
from replay_trainer.evaluate import standard_suite
from replay_trainer.evaluate.lm_eval_tasks import PREFIX
from replay_trainer.evaluate.slices import Slice
from replay_trainer.evaluate.suite import EncodedSlice, Suite
from replay_trainer.files import digest
from replay_trainer.models.settings import ModelSettings, name_in_commands
from replay_trainer.report.findings import Provenance

_IN_MEMORY = re.compile(r"(retention|eval)_dataset(\[.*)?", re.DOTALL)
_HUB_ID = re.compile(r"[\w-][\w.-]*/[\w.-]+(:[\w=,.\[\]:%-]+)?")


def provenance(
    suite: Suite, settings: Mapping[str, ModelSettings], max_drop: Budgeted, flags: Mapping[str, object]
) -> Provenance:
    """Return the software versions, the hashes of the items, and a command that repeats the measurement.

    Args:
        suite: The slices that were scored.
        settings: How the "base" and the "tuned" model were run.
        max_drop: The user's budget.
        flags: Further flags of `replay-trainer compare`, by name. A value of None, False or [] is left out.
    """
    sources = _slices_by_source(suite)
    limits = {encoded.settings.limit for encoded in suite.slices.values()}
    stops = {encoded.settings.stop for encoded in suite.slices.values()}
    fewshots = {encoded.settings.num_fewshot for encoded in suite.slices.values()} - {None}
    # These flags apply to every slice, so the command has them only if all slices agree.
    shared: dict[str, object] = {
        "limit": limits.pop() if len(limits) == 1 else None,
        "stop": list(stops.pop() or ()) if len(stops) == 1 else None,
        "num-fewshot": fewshots.pop() if len(fewshots) == 1 else None,
        "scope": suite.scope,
    }
    arguments = _command_arguments(sources, settings, max_drop, shared | dict(flags))
    command = shlex.join(["replay-trainer", "compare", *arguments])
    python_only = [name for name, encoded in suite.slices.items() if _needs_python(encoded.settings, shared)]
    if python_only:
        command += f"  # These had settings that only a Slice in Python can give: {shlex.join(python_only)}"
    suites = (f"{name}, version {standard_suite.VERSION}" for name, group in sources.items() if group[0].suite)
    return {
        "software": _software(),
        "suite": "; ".join(suites) or None,
        "items": {name: digest([encoded.rows_digest for encoded in group])[:16] for name, group in sources.items()},
        "command": command,
        "seed": None,
        "learning_rate": None,
    }


def _slices_by_source(suite: Suite) -> dict[str, list[EncodedSlice]]:
    """Group the slices by the public name of the file or suite that they came from."""
    sources: dict[str, list[EncodedSlice]] = defaultdict(list)
    origins: dict[str, str] = {}
    for encoded in suite.slices.values():
        name = _source_name(encoded)
        origin = encoded.settings.data.origin
        if origins.setdefault(name, origin) != origin:  # Two folders hold files of this name, so number this one.
            seen = list(origins.values())
            number = seen.index(origin) if origin in seen else len(seen)
            name = f"{number}/{name}"
            origins[name] = origin
        sources[name].append(encoded)
    return sources


def _software() -> str:
    found = []
    for name in ("replay-trainer", "transformers", "torch"):
        with suppress(PackageNotFoundError):
            found.append(f"{name} {version(name)}")
    return ", ".join(found)


def _source_name(encoded: EncodedSlice) -> str:
    """Return the suite, Hub id or file name that a slice came from. Rows given in memory become `SLICE.jsonl`."""
    origin = encoded.settings.data.origin
    if encoded.suite or encoded.benchmark or origin.startswith(PREFIX):
        return encoded.suite or origin
    if _IN_MEMORY.fullmatch(origin):
        return f"{encoded.name}.jsonl"
    is_hub_id = _HUB_ID.fullmatch(origin) and not os.path.exists(origin)
    return origin if is_hub_id else os.path.basename(origin.partition("?")[0].rstrip("/\\"))


def _needs_python(settings: Slice, shared: Mapping[str, object]) -> bool:
    """Return whether a slice has settings that the command line cannot express."""
    return bool(
        settings.max_new_tokens
        or settings.metric_range
        or settings.chat is not None
        or (settings.metric_key and not settings.metric)
        or (settings.num_fewshot is not None and shared["num-fewshot"] is None)
        or (settings.limit and not shared["limit"])
        or (settings.stop is not None and not shared["stop"])
        or not isinstance(settings.metric, str | None)
    )


def _command_arguments(
    sources: Mapping[str, list[EncodedSlice]],
    settings: Mapping[str, ModelSettings],
    max_drop: Budgeted,
    flags: Mapping[str, object],
) -> Iterator[str]:
    """Yield the words that follow `replay-trainer compare`."""
    base, tuned = settings["base"], settings["tuned"]
    for side in ("base", "tuned"):
        prefix = "URL#" if settings[side]["device"] == "served" else ""
        yield prefix + name_in_commands(settings[side], side)

    retention = []
    for name, group in sources.items():
        names_its_slices = group[0].suite or len(group) > 1 or group[0].name == name
        retention.append(name if names_its_slices else f"{group[0].name}={name}")
    slices = [encoded for group in sources.values() for encoded in group]
    metrics = []
    for encoded in slices:
        if isinstance(encoded.settings.metric, str):
            key = f"#{encoded.settings.metric_key}" if encoded.settings.metric_key else ""
            metrics.append(f"{encoded.name}={encoded.settings.metric}{key}")
    budget = budgets_by_name("max_drop", max_drop)
    dtypes = {side["dtype"].rpartition(" ")[2] for side in (base, tuned)} & {"float32", "bfloat16", "float16"}
    values: dict[str, object] = {
        "retention": retention,
        "target": [encoded.name for encoded in slices if encoded.is_target],
        "metric": metrics,
        "max-drop": [f"{name}={amount}" for name, amount in budget.items()] if isinstance(budget, dict) else budget,
        "base-revision": None if name_in_commands(base, "base") == "BASE" else base["revision"],
        "tuned-revision": tuned["revision"],
        "dtype": dtypes.pop() if len(dtypes) == 1 else None,
    }
    for name, value in (values | dict(flags)).items():
        if value is None or value is False or value == []:
            continue
        yield f"--{name}"
        if isinstance(value, list):
            yield from map(str, value)
        elif value is not True:
            yield str(value)
