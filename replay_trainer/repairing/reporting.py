"""A repair's report: its slices of held-out rows, and the tuned and repaired models side by side."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from replay_trainer.data.columns import Row
from replay_trainer.data.tokenizing import is_raw
from replay_trainer.evaluate.slices import Slice, load_slices
from replay_trainer.files import Json
from replay_trainer.repairing.progress import Progress
from replay_trainer.repairing.rows import TokenizedRow
from replay_trainer.report.findings import Repair
from replay_trainer.report.repair_display import failure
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


def repair_report(reports: Mapping[str, Report], progress: Progress, output: Path, settings: dict[str, Json]) -> Report:
    """Return the repaired model's report, with the tuned model's results and every candidate added.

    Args:
        reports: The reports of the "tuned" and the "repaired" model.
        output: The output folder. Its name replaces that of the candidate's folder, where the model was scored.
        settings: What the card says of the repair.
    """
    report, tuned = reports["repaired"], reports["tuned"]
    repair = Repair(
        tuned=tuned.slices,
        overall=tuned.overall,
        candidates=[
            {"strength": one.strength, "steps": one.steps, "kept": one.kept, "forgetting": one.forgetting}
            for one in progress.candidates
        ],
        chosen=progress.chosen,
        settings={"tuned model": tuned.settings["tuned"]["model"], **settings},
    )
    model_name = output.resolve().name
    provenance = report.provenance
    if provenance:
        scored_as = report.settings["tuned"]["model"] or ""
        positionals, separator, flags = provenance["command"].partition(" --")
        positionals = positionals.removesuffix(shlex.quote(scored_as)) + shlex.quote(model_name)
        provenance = provenance | {"command": positionals + separator + flags}
    return replace(
        report,
        slices={name: replace(result, has_replay=None) for name, result in report.slices.items()},
        repair=repair,
        local=replace(report.local, tuned=str(output)),
        settings=report.settings | {"tuned": report.settings["tuned"] | {"model": model_name}},
        provenance=provenance,
        faults=[*report.faults, *filter(None, [failure(report, repair)])],
    )
