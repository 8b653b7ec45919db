"""What a stranger needs in order to repeat a measurement. It names files, but never their folders."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from replay_trainer.config import Budgeted, budgets_by_name
from replay_trainer.data import standard
from replay_trainer.evaluate.lm_eval_tasks import PREFIX
from replay_trainer.evaluate.slices import Slice
from replay_trainer.evaluate.standard_suite import is_standard
from replay_trainer.evaluate.suite import EncodedSlice, Suite
from replay_trainer.files import digest
from replay_trainer.models.settings import ModelSettings
from replay_trainer.report.findings import Provenance

_IN_MEMORY = re.compile(r"(retention|eval)_dataset(\[.*)?", re.DOTALL)
_HUB_ID = re.compile(r"[\w-][\w.-]*/[\w.-]+(:[\w=,.\[\]:%-]+)?")


def provenance(
    suite: Suite, settings: Mapping[str, ModelSettings], max_drop: Budgeted, flags: Mapping[str, object]
) -> Provenance:
    """`flags` are the command's further ones. Those that are not set are left out."""
    sources: dict[str, list[EncodedSlice]] = defaultdict(list)
    origins: dict[str, str] = {}
    for ready in suite.slices.values():
        name, origin = _source(ready), ready.settings.data.origin
        if origins.setdefault(name, origin) != origin:  # Files of one name, in two folders.
            name = f"{list(origins.values()).index(origin) if origin in origins.values() else len(origins)}/{name}"
            origins[name] = origin
        sources[name].append(ready)
    limits, stops = ({getattr(own.settings, name) for own in suite.slices.values()} for name in ("limit", "stop"))
    shared = {"limit": len(limits) == 1 and limits.pop(), "stop": len(stops) == 1 and list(stops.pop() or ())}
    command = shlex.join(["replay-trainer", "compare", *_arguments(sources, settings, max_drop, shared | dict(flags))])
    if special := [name for name, ready in suite.slices.items() if _needs_python(ready.settings, shared)]:
        command += f"  # These had settings that only a Slice in Python can give: {shlex.join(special)}"
    suites = (f"{name}, version {standard.VERSION}" for name, own in sources.items() if is_standard(own[0].suite))
    return {
        "software": _software(),
        "suite": "; ".join(suites) or None,
        "items": {name: digest([ready.rows_digest for ready in own])[:16] for name, own in sources.items()},
        "command": command,
        "seed": None,
        "learning_rate": None,
    }


def _software() -> str:
    found = []
    for name in ("replay-trainer", "transformers", "torch"):
        with suppress(PackageNotFoundError):
            found.append(f"{name} {version(name)}")
    return ", ".join(found)


def _source(ready: EncodedSlice) -> str:
    """Rows that were given in memory are named for the file that they would be saved as."""
    origin = ready.settings.data.origin
    if ready.suite or origin.startswith(PREFIX):
        return ready.suite or origin
    if _IN_MEMORY.fullmatch(origin):
        return f"{ready.name}.jsonl"
    is_hub_id = _HUB_ID.fullmatch(origin) and not os.path.exists(origin)
    return origin if is_hub_id else os.path.basename(origin.partition("?")[0].rstrip("/\\"))


def _needs_python(own: Slice, shared: Mapping[str, object]) -> bool:
    has_no_flag = own.max_new_tokens or own.metric_range or own.chat is not None or (own.metric_key and not own.metric)
    differs = (own.limit and not shared["limit"]) or (own.stop is not None and not shared["stop"])
    return bool(has_no_flag or differs or not isinstance(own.metric, str | None))


def _arguments(
    sources: Mapping[str, list[EncodedSlice]],
    settings: Mapping[str, ModelSettings],
    max_drop: Budgeted,
    flags: Mapping[str, object],
) -> Iterator[str]:
    base, tuned = settings["base"], settings["tuned"]
    yield from (f"{'URL#' * (side['device'] == 'served')}{side['model']}" for side in (base, tuned))
    slices = [ready for own in sources.values() for ready in own]
    budget = budgets_by_name("max_drop", max_drop)
    metrics = {ready.name: ready.settings for ready in slices if isinstance(ready.settings.metric, str)}
    dtypes = {side["dtype"].rpartition(" ")[2] for side in (base, tuned)} & {"float32", "bfloat16", "float16"}
    values: dict[str, object] = {
        "retention": [name if own[0].suite or own[1:] else f"{own[0].name}={name}" for name, own in sources.items()],
        "target": [ready.name for ready in slices if ready.is_target],
        "metric": [
            f"{name}={own.metric}{f'#{own.metric_key}' * bool(own.metric_key)}" for name, own in metrics.items()
        ],
        "max-drop": [f"{name}={most}" for name, most in budget.items()] if isinstance(budget, dict) else budget,
        "base-revision": base["revision"],
        "tuned-revision": tuned["revision"],
        "dtype": len(dtypes) == 1 and dtypes.pop(),
    }
    for name, value in (values | dict(flags)).items():
        if value is not None and value is not False and value != []:
            yield f"--{name}"
            yield from () if value is True else map(str, value if isinstance(value, list) else [value])
