"""A repair's report: its slices of held-out rows, and the tuned and repaired models side by side."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from replay_trainer.data.tokenizing import is_raw
from replay_trainer.evaluate.slices import Slice, load_slices
from replay_trainer.files import Json
from replay_trainer.repairing.rows import TokenizedRow
from replay_trainer.repairing.search import Search
from replay_trainer.report.findings import Repair
from replay_trainer.report.report import Report

_FEWEST_IN_A_SLICE = 8
_ANSWERS = ("completion", "messages")


def by_source(rows: Sequence[TokenizedRow]) -> list[Slice]:
    """Or all together, where a source has too few."""
    named = {name: [one.tokens for one in rows if one.source == name] for name in {one.source: 0 for one in rows}}
    is_thin = min(map(len, named.values())) < _FEWEST_IN_A_SLICE
    return load_slices({"replay": [one.tokens for one in rows]} if is_thin else named)


def targets(rows: Sequence[TokenizedRow], has_exact_answers: bool, others: Sequence[Slice]) -> list[Slice]:
    if not rows:
        return []
    found = {"new_data": Slice([one.tokens for one in rows], target=True)}
    if has_exact_answers and all(is_raw(one.row) and not one.row.keys().isdisjoint(_ANSWERS) for one in rows):
        answered = [{key: one.row[key] for key in one.row if key not in ("slice", "metric")} for one in rows]
        found["new_data_exact"] = Slice(answered, metric="greedy_match", target=True)
    taken = {other.data.name for other in others}
    return load_slices({f"repair/{name}" if name in taken else name: one for name, one in found.items()})


def repair_report(reports: Mapping[str, Report], found: Search, chosen: str, output: Path, seconds: int) -> Report:
    """`reports` are of the `tuned` and the `repaired` model, which was scored under its candidate's name."""
    report, tuned, name = reports["repaired"], reports["tuned"], output.resolve().name
    settings: dict[str, Json] = {
        "tuned model": tuned.settings["tuned"]["model"],
        "new rows to learn from": len(found.new.train),
        "old rows to learn from": len(found.old.train),
        "old rows are": "replay data" if found.settings.has_real_rows else "the base model's own",
        "validation rows": f"{len(found.new.validation)} new and {len(found.old.validation)} old",
        **({"learning rate": found.settings.training.learning_rate} if found.settings.training.steps else {}),
        "seconds, before this report": seconds,
    }
    repair = Repair(
        tuned=tuned.slices,
        overall=tuned.overall,
        candidates=[found.scale.for_report(one) for one in found.candidates.values()],
        chosen=list(found.candidates).index(chosen),
        settings=settings,
    )
    provenance, scored_as = report.provenance, report.settings["tuned"]["model"] or ""
    if provenance:
        words = provenance["command"].partition(" --")
        command = f"{words[0].removesuffix(shlex.quote(scored_as))}{shlex.quote(name)}{''.join(words[1:])}"
        provenance = provenance | {"command": command}
    notices = ["The repair held out the target's rows, but the tune may have trained on them."] * bool(
        found.new.reported
    )
    named = report.settings | {"tuned": report.settings["tuned"] | {"model": name}}
    slices = {key: replace(one, has_replay=None) for key, one in report.slices.items()}
    return replace(
        report, slices=slices, repair=repair, settings=named, provenance=provenance, notices=notices + report.notices
    )
