"""A report as Markdown, for a card, a pull request or a job's summary."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence

from replay_trainer.report import display, repair_display
from replay_trainer.report.findings import AutoChoices, Findings
from replay_trainer.report.text import markdown_text, one_line, quoted


def table(header: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str] = ()) -> str:
    lines = [[markdown_text(name) for name in header], ["--:" if name in numeric else "---" for name in header]]
    lines += [[markdown_text(cell) for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def bullets(notes: Iterable[str]) -> str:
    return "\n".join(f"- {markdown_text(note)}" for note in notes)


def figures(report: Findings) -> Iterator[str]:
    yield f"**{markdown_text(display.verdict_line(report))}**"
    if report.repair:
        yield f"**{markdown_text(repair_display.outcome(report, report.repair))}**"
    base, (header, numeric) = markdown_text(display.base_name(report)), display.columns(report)
    yield f"This model and its base, {base}, were scored on the same items. A positive drop means this model is worse."
    yield table(header, display.table_rows(report), numeric)
    if report.from_start:
        yield display.FROM_START
        yield table(*display.from_start_table(report))
    yield bullets(display.notes(report))


def examples(report: Findings) -> Iterator[str]:
    rows = [
        [name, quoted(e.prompt, keep_end=True), quoted(e.base), quoted(e.tuned)]
        for name, s in display.worst_first(report)
        for e in s.examples
    ]
    if rows:
        yield "### What broke"
        yield table(["Slice", "Prompt", "Base", "Repaired" if report.repair else "Tuned"], rows)


def auto_choices(chosen: AutoChoices) -> Iterator[str]:
    yield "### What auto chose"
    yield bullets(chosen["reasons"])
    data = ['`"self"` in `replay_dataset`'] * bool(chosen["own_source"])
    data += [f'`"{chosen["suite"]}"` in `retention_dataset`'] * bool(chosen["suite"])
    beside = f", and with {' and '.join(data)} beside any data of yours" * bool(data)
    yield f"This repeats the run without `auto`, as a recipe's `--config` or as the fields of `ReplayConfig`{beside}:"
    # JSON is YAML, once an exponent has a point before it. Its escapes keep a source's name from ending the block.
    lines = [f"{name}: {json.dumps(value)}" for name, value in chosen["config"].items()]
    lines = [re.sub(r"(?<=: \d)(?=e-\d)", ".0", line) for line in lines]
    yield "\n".join(["```yaml", *(line.replace("`", r"\u0060").replace("<", r"\u003c") for line in lines), "```"])


def how_to_repeat(report: Findings) -> Iterator[str]:
    if (found := report.provenance) is None:
        return
    base = report.settings["base"]
    facts = {
        "Base model": f"{base['model']}, " + (f"commit {base['revision']}" if base["revision"] else "commit not known"),
        "Training seed": found["seed"],
        "Learning rate": found["learning_rate"],
        "Suite": found["suite"],
        **{f"Hash of the items of {name}": own for name, own in found["items"].items()},
        "Software": found["software"],
    }
    yield "### Repeating this measurement"
    yield table(["Fact", "Value"], [[name, str(value)] for name, value in facts.items() if value is not None])
    # Only a quoted word can hold these. To a shell, two quotes within one are nothing.
    command = re.sub(r"<(?=\S)|`(?=`)", r"\g<0>''", one_line(found["command"]))
    yield f"```bash\n{command}\n```"
