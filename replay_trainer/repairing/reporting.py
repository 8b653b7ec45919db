"""A repair's report: its slices of held-out rows, and the tuned and repaired models side by side."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from replay_trainer.data.columns import Row
from replay_trainer.data.tokenizing import is_raw
from replay_trainer.evaluate.slices import Slice, load_slices
from replay_trainer.files import Json
from replay_trainer.repairing.rows import TokenizedRow
from replay_trainer.repairing.search import Search
from replay_trainer.report.findings import Repair
from replay_trainer.report.report import Report

_FEWEST_ROWS_PER_SLICE = 8
_ANSWER_COLUMNS = ("completion", "messages")


def replay_slices(rows: Sequence[TokenizedRow]) -> list[Slice]:
    """Return held-out old rows as a slice for each source, or as one slice if any source has too few."""
    by_source: dict[str, list[Row]] = {}
    for row in rows:
        by_source.setdefault(row.source, []).append(row.tokens)
    if min(map(len, by_source.values())) < _FEWEST_ROWS_PER_SLICE:
        return load_slices({"replay": [row.tokens for row in rows]})
    return load_slices(by_source)


def target_slices(rows: Sequence[TokenizedRow], has_exact_answers: bool, others: Sequence[Slice]) -> list[Slice]:
    """Return held-out new rows as target slices: one for their loss, and perhaps one for exact matches.

    Args:
        has_exact_answers: Whether the tuned model gets many more whole answers right than the base.
        others: The report's other slices, whose names must not be reused.
    """
    if not rows:
        return []
    slices = {"new_data": Slice([row.tokens for row in rows], target=True)}
    raw_rows = [row.row for row in rows]
    if has_exact_answers and all(is_raw(row) and not row.keys().isdisjoint(_ANSWER_COLUMNS) for row in raw_rows):
        items = [{key: row[key] for key in row if key not in ("slice", "metric")} for row in raw_rows]
        slices["new_data_exact"] = Slice(items, metric="greedy_match", target=True)
    taken = {other.data.name for other in others}
    return load_slices({f"repair/{name}" if name in taken else name: target for name, target in slices.items()})


def repair_report(reports: Mapping[str, Report], search: Search, chosen: str, output: Path, seconds: int) -> Report:
    """Return the repaired model's report, with the tuned model's results and every candidate added.

    Args:
        reports: The reports of the "tuned" and the "repaired" model.
        chosen: The name of the candidate that was chosen.
        output: The output folder. Its name replaces that of the candidate's folder, where the model was scored.
        seconds: How long the repair took.
    """
    report, tuned = reports["repaired"], reports["tuned"]
    repair = Repair(
        tuned=tuned.slices,
        overall=tuned.overall,
        candidates=[search.scale.for_report(candidate) for candidate in search.candidates.values()],
        chosen=list(search.candidates).index(chosen),
        settings=_repair_settings(search, tuned, seconds),
    )
    model_name = output.resolve().name
    provenance = report.provenance
    if provenance:
        scored_as = report.settings["tuned"]["model"] or ""
        positionals, separator, flags = provenance["command"].partition(" --")
        positionals = positionals.removesuffix(shlex.quote(scored_as)) + shlex.quote(model_name)
        provenance = provenance | {"command": positionals + separator + flags}
    notices = list(report.notices)
    if search.new.reported:
        notices.insert(0, "The repair held out the target's rows, but the tune may have trained on them.")
    return replace(
        report,
        slices={name: replace(result, has_replay=None) for name, result in report.slices.items()},
        repair=repair,
        local=replace(report.local, tuned=str(output)),
        settings=report.settings | {"tuned": report.settings["tuned"] | {"model": model_name}},
        provenance=provenance,
        notices=notices,
    )


def _repair_settings(search: Search, tuned: Report, seconds: int) -> dict[str, Json]:
    settings: dict[str, Json] = {
        "tuned model": tuned.settings["tuned"]["model"],
        "new rows to learn from": len(search.new.train),
        "old rows to learn from": len(search.old.train),
        "old rows are": "replay data" if search.settings.has_real_rows else "the base model's own",
        "validation rows": f"{len(search.new.validation)} new and {len(search.old.validation)} old",
    }
    if search.settings.training.steps:
        settings["learning rate"] = search.settings.training.learning_rate
    settings["seconds, before this report"] = seconds
    return settings
