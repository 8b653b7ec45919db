"""Formats a report for a terminal."""

import io
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from replay_trainer.report import continual_display, repair_display
from replay_trainer.report.diagnosis import diagnose
from replay_trainer.report.display import (
    FROM_START,
    base_name,
    columns,
    from_start_table,
    health_table,
    notable_checks,
    notes,
    table_rows,
    verdict_line,
    worst_first,
)
from replay_trainer.report.findings import Example, Findings
from replay_trainer.report.text import one_line, quoted

_RULE_UNDER_HEADER = box.Box("    \n    \n -- \n" + "    \n" * 5, ascii=True)  # Any terminal or pipe can encode it.


def table_lines(header: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str]) -> list[str]:
    """Return the lines of a plain-text table. The `numeric` columns are right-aligned."""
    table = Table(box=_RULE_UNDER_HEADER, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in header:
        table.add_column(column, justify="right" if column in numeric else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(one_line(cell)) for cell in row))
    page = io.StringIO()
    Console(file=page, width=1000, color_system=None, force_jupyter=False).print(table)
    return [line.rstrip() for line in page.getvalue().splitlines()]


def as_text(report: Findings) -> str:
    """Return the report as it is printed in a terminal."""
    lines = []
    if report.sequence:
        header, rows = continual_display.table(report.sequence)
        lines += [*table_lines(header, rows, header[1:]), ""]
        lines += [f"- {one_line(note)}" for note in continual_display.notes(report.sequence)]
        if not report.slices:
            return "\n".join(lines + [f"- {one_line(notice)}" for notice in report.notices])
        lines.append("")
    header, numeric = columns(report)
    lines += [*table_lines(header, table_rows(report), numeric), ""]
    if report.from_start:
        lines += [FROM_START, *table_lines(*from_start_table(report)), ""]
    if checks := notable_checks(report):
        lines += [*table_lines(*health_table(checks)), ""]
    if report.repair:
        lines.append(one_line(repair_display.outcome(report, report.repair)))
    lines.append(one_line(verdict_line(report)))
    lines += [f"- {one_line(note)}" for note in notes(report)]
    if "base" in report.settings:
        lines.append(f"- Measured against {one_line(base_name(report))}.")
    return "\n".join([*lines, *_example_lines(report), *_diagnosis_lines(report)])


def _example_lines(report: Findings) -> Iterator[str]:
    """Yield one example for each slice, or all of them for a slice that failed or clearly dropped."""
    slices = worst_first(report)
    has_room = len(slices) <= 7  # With more, the table would scroll out of sight.
    for name, result in slices:
        verb = "Drifted" if result.unit == "drift" else "Broke"
        shows_all = has_room and (result.verdict == "fail" or result.low > 0)
        for example in result.examples if shows_all else result.examples[:1]:
            yield ""
            yield from _quote(report, f"{verb} in {one_line(name)}:", example)


def _quote(report: Findings, title: str, example: Example) -> Iterator[str]:
    yield f"{title} {quoted(example.prompt, keep_end=True)}".rstrip()
    yield f"  base:  {quoted(example.base)}"
    yield f"  {'now:  ' if report.repair else 'tuned:'} {quoted(example.tuned)}"


def _diagnosis_lines(report: Findings) -> Iterator[str]:
    diagnosis = diagnose(report, is_private=True)
    if diagnosis is None:
        return
    yield from ("", f"Diagnosis: {one_line(diagnosis.finding)}")
    if diagnosis.example:
        yield from _quote(report, "For example:", diagnosis.example)
    yield one_line(diagnosis.cost)
    yield one_line(diagnosis.advice)
    if diagnosis.command:
        yield f"  {one_line(diagnosis.command)}"
