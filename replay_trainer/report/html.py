"""The report as one HTML page. All text reaches the page as JSON, and its script inserts it only as text."""

import base64
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import asdict
from importlib.resources import files

from replay_trainer.files import null_if_not_finite
from replay_trainer.report import continual_display, display
from replay_trainer.report.diagnosis import diagnose
from replay_trainer.report.findings import Findings, ItemResult, results_by_budget_name
from replay_trainer.report.text import UNITS


def page(report: Findings, with_items: bool, with_paths: bool) -> str:
    """Return the page. `with_paths` lets its next command name local folders."""
    template = files(__package__).joinpath("page.html").read_text("utf-8")
    script = re.findall(r"<script>(.*)</script>", template, re.DOTALL)[0]
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Without "<", no text can close the element that holds the data.
    data = json.dumps(null_if_not_finite(_content(report, with_items, with_paths)), separators=(",", ":")).replace(
        "<", "\\u003c"
    )
    return template.replace("SCRIPT_HASH", script_hash).replace("REPORT_DATA", data)


def _content(report: Findings, with_items: bool, with_paths: bool) -> dict[str, object]:
    diagnosis = diagnose(report, with_paths)
    example = diagnosis.example if diagnosis and with_items else None
    results = results_by_budget_name(report)
    header, numeric = display.columns(report)
    tables = []
    if report.from_start:
        tables.append([display.FROM_START, *display.from_start_table(report)])
    if report.health:
        checks = sorted(report.health, key=lambda check: (check.verdict == "pass", -check.rise))
        tables.append(["Health checks", *display.health_table(checks)])
    if report.sequence:
        sequence_header, rows = continual_display.table(report.sequence)
        tables.append(["Sequence of tasks", sequence_header, rows, sequence_header[1:]])
    return {
        "model": report.settings["tuned"]["model"] if "tuned" in report.settings else None,
        "base": display.base_name(report),
        "verdict": report.verdict,
        "verdictLine": display.verdict_line(report),
        "diagnosis": diagnosis and diagnosis._asdict() | {"example": example and asdict(example)},
        "sliceTable": [header, list(display.table_rows(report)), numeric],
        "slices": [
            {
                "name": name,
                "unit": result.unit,
                "label": UNITS[result.unit],
                "interval": [result.low, result.drop, result.high],
                "budget": result.max_drop,
                "verdict": result.verdict,
            }
            for name, result in results.items()
        ],
        "tables": tables,
        "notes": list(display.notes(report)),
        "history": report.history,
        "items": (report.items or list(_examples_as_items(report))) if with_items else None,
    }


def _examples_as_items(report: Findings) -> Iterator[ItemResult]:
    """Yield the examples of a report that was loaded from JSON, which has no other items."""
    for name, result in report.slices.items():
        for index, example in enumerate(result.examples):
            yield {
                "slice": name,
                "index": index,
                "prompt": example.prompt,
                "expected": example.expected,
                "base": example.base,
                "tuned": example.tuned,
                "base_score": None,
                "tuned_score": None,
            }
