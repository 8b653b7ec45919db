"""Formats a report as Markdown, for a card, a pull request or a CI job's summary."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence

from replay_trainer.report import display, repair_display
from replay_trainer.report.diagnosis import diagnose
from replay_trainer.report.findings import AutoChoices, Findings
from replay_trainer.report.text import markdown_text, one_line, quoted


def table(header: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str] = ()) -> str:
    """Return a Markdown table with escaped cells. The `numeric` columns are right-aligned."""
    lines = [[markdown_text(name) for name in header], ["--:" if name in numeric else "---" for name in header]]
    lines += [[markdown_text(cell) for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def bullets(notes: Iterable[str]) -> str:
    return "\n".join(f"- {markdown_text(note)}" for note in notes)


def figures(report: Findings) -> Iterator[str]:
    """Yield the Markdown blocks for the verdict, the tables and the notes."""
    yield f"**{markdown_text(display.verdict_line(report))}**"
    if report.repair:
        yield f"**{markdown_text(repair_display.outcome(report, report.repair))}**"
    base = markdown_text(display.base_name(report))
    header, numeric = display.columns(report)
    yield f"This model and its base, {base}, were scored on the same items. A positive drop means this model is worse."
    yield table(header, display.table_rows(report), numeric)
    if report.from_start:
        yield display.FROM_START
        yield table(*display.from_start_table(report))
    if checks := display.notable_checks(report):
        yield table(*display.health_table(checks))
    yield bullets(display.notes(report))
    if diagnosis := diagnose(report, is_private=False):
        yield markdown_text(f"{diagnosis.finding} {diagnosis.cost}")


def examples(report: Findings) -> Iterator[str]:
    """Yield the Markdown blocks that quote items which got worse, if there are any."""
    rows = [
        [name, quoted(example.prompt, keep_end=True), quoted(example.base), quoted(example.tuned)]
        for name, result in display.worst_first(report)
        for example in result.examples
    ]
    if rows:
        yield "### What broke"
        yield table(["Slice", "Prompt", "Base", "Repaired" if report.repair else "Tuned"], rows)


def auto_choices(chosen: AutoChoices) -> Iterator[str]:
    """Yield the Markdown blocks that say which settings were chosen, with the equivalent config."""
    yield "### How it was protected"
    yield bullets(chosen["reasons"])
    data = []
    if chosen["own_source"]:
        data.append('`"self"` in `replay_dataset`')
    if chosen["suite"]:
        data.append(f'`"{chosen["suite"]}"` in `retention_dataset`')
    beside = f", and with {' and '.join(data)} beside any data of yours" if data else ""
    yield f"This repeats the run, as a recipe's `--config` or as the fields of `ReplayConfig`{beside}:"
    lines = [f"{name}: {json.dumps(value)}" for name, value in chosen["config"].items()]
    # JSON values are valid YAML, except that YAML reads 1e-05 as text and needs 1.0e-05.
    lines = [re.sub(r"(?<=: \d)(?=e-\d)", ".0", line) for line in lines]
    # These escapes keep a source's name from closing the code block or forming one of the card's markers.
    lines = [line.replace("`", r"\u0060").replace("<", r"\u003c") for line in lines]
    yield "\n".join(["```yaml", *lines, "```"])


def how_to_repeat(report: Findings) -> Iterator[str]:
    """Yield the Markdown blocks with the facts and the command that repeat the measurement."""
    provenance = report.provenance
    if provenance is None:
        return
    base = report.settings["base"]
    facts = {
        "Base model": f"{base['model']}, " + (f"commit {base['revision']}" if base["revision"] else "commit not known"),
        "Training seed": provenance["seed"],
        "Learning rate": provenance["learning_rate"],
        "Suite": provenance["suite"],
        **{f"Hash of the items of {name}": items_hash for name, items_hash in provenance["items"].items()},
        "Software": provenance["software"],
    }
    yield "### Repeating this measurement"
    yield table(["Fact", "Value"], [[name, str(value)] for name, value in facts.items() if value is not None])
    # Break up HTML tags and code fences. They occur only in single-quoted words, where a shell ignores ''.
    command = re.sub(r"<(?=\S)|`(?=`)", r"\g<0>''", one_line(provenance["command"]))
    yield f"```bash\n{command}\n```"
