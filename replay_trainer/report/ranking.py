"""`Ranking`: several tuned models compared with one base, as a table and a plot, and the best model that passes."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean

from replay_trainer.files import PathLike, read_stored, stored_json, write_atomically
from replay_trainer.privacy import may_quote
from replay_trainer.report import display, markdown, plots, terminal
from replay_trainer.report.findings import EXIT_CODES, SliceResult, results_by_budget_name
from replay_trainer.report.report import Report, report_json, stored_report
from replay_trainer.report.text import UNITS, markdown_text, number, one_line

FORMAT_VERSION = 2


@dataclass(frozen=True, repr=False)
class Ranking:
    """The result of `compare_all`. Printing it gives the table.

    Attributes:
        reports: Each model's `Report`, by name, in the order given.
        errors: For each model that could not be scored, the cause.
    """

    reports: dict[str, Report]
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def best(self) -> str | None:
        """The name of the passing model with the best target score or, without a target, the least forgetting."""

        def sort_key(name: str) -> tuple[float, float]:
            report = self.reports[name]
            target_drop = fmean([result.drop for result in _targets(report)] or [0])
            return target_drop, next(iter(report.forgetting.values()), 0)

        return min((name for name, report in self.reports.items() if report.passed), key=sort_key, default=None)

    @property
    def verdict(self) -> str | None:
        """The worst of the models' verdicts. A model that could not be scored is inconclusive."""
        verdicts = {report.verdict for report in self.reports.values()} | ({"inconclusive"} if self.errors else set())
        return next((verdict for verdict in ("fail", "inconclusive", "pass") if verdict in verdicts), None)

    @property
    def exit_code(self) -> int:
        """The exit code of the worst verdict, as in `Report.exit_code`, or 2 if a model could not be scored."""
        return 2 if self.errors else EXIT_CODES[self.verdict]

    def save(self, path: PathLike, *, include_examples: bool | None = None) -> None:
        """Write all the reports as one JSON file. `include_examples` works as in `Report.save`."""
        with_examples = may_quote(path, include_examples)
        reports = {name: json.loads(report_json(report, with_examples)) for name, report in self.reports.items()}
        content = {"best": self.best, "reports": reports, "errors": self.errors}
        write_atomically(path, stored_json("ranking", FORMAT_VERSION, content))

    @classmethod
    def load(cls, path: PathLike) -> "Ranking":
        """Read a ranking that `save` wrote."""
        stored = read_stored(path, "ranking", FORMAT_VERSION)
        reports = stored.get("reports")
        if not (reports and isinstance(reports, dict)):
            raise ValueError(f"{path} is not a whole ranking: it has no reports.")
        return cls({name: stored_report(result, path) for name, result in reports.items()}, stored.get("errors", {}))

    def plot(self, path: PathLike) -> None:
        """Write a PNG of each model's target score against its overall drop, or of the drop alone without a target."""
        write_atomically(path, plots.trade_off_plot(self.reports, self.best, _targets))

    def markdown(self) -> str:
        """Return the table and its notes as Markdown, for a pull request or a CI job's summary."""
        header, rows = self._table()
        parts = [f"**{markdown_text(self._verdict_line())}**", markdown.table(header, rows, header[1:-2])]
        return "\n\n".join(["## Retention", *parts, markdown.bullets(self._notes())])

    def __str__(self) -> str:
        header, rows = self._table()
        lines = [*terminal.table_lines(header, rows, header[1:-2]), "", one_line(self._verdict_line())]
        return "\n".join(lines + [f"- {one_line(note)}" for note in self._notes()])

    __repr__ = __str__

    def _table(self) -> tuple[list[str], list[list[str]]]:
        """Return the table's header and rows."""
        first = next(iter(self.reports.values()))
        targets = {name: result for name, result in first.slices.items() if result.is_target}
        header = ["Model", *(f"{name} ({UNITS[result.unit]})" for name, result in targets.items())]
        for unit in first.overall:
            header += [f"Overall drop ({UNITS[unit]})", "95% interval"]
        header += ["Worst slice", "Verdict"]

        rows = []
        if targets:
            row = ["(base)", *(number(result.base, result.unit) for result in targets.values())]
            rows.append(row + [""] * (len(header) - len(row)))
        for name, report in self.reports.items():
            row = [name, *(number(report.slices[target].score, result.unit) for target, result in targets.items())]
            for unit, mean in report.overall.items():
                row += [number(mean.drop, unit, signed=True), display.interval(mean)]
            verdict = report.verdict or "no budget"
            if name == self.best:
                verdict += ", best"
            rows.append([*row, _worst_slice(report), verdict])
        for name in self.errors:
            rows.append([name, *[""] * (len(header) - 2), "error"])
        return header, rows

    def _verdict_line(self) -> str:
        if self.verdict is None:
            return "No verdict: no budget was set."
        best = f"The best model that passes is {self.best}." if self.best else "No model passes."
        return best if self.verdict == "pass" else f"{best} The worst verdict is: {self.verdict}."

    def _notes(self) -> Iterator[str]:
        yield from (f"{name} could not be scored: {error}" for name, error in self.errors.items())
        if sum(report.passed for report in self.reports.values()) > 1:
            yield "The best was chosen on these same items, which flatters it. Confirm it on others."
        for name, report in self.reports.items():
            if report.verdict in ("fail", "inconclusive"):
                yield f"{name}: {display.verdict_line(report)}"
            for slice_name, result in report.slices.items():
                yield from (f"{name}: {slice_name}: {note}" for note in display.server_notes(result))
        for notice in dict.fromkeys(notice for report in self.reports.values() for notice in report.notices):
            names = [name for name, report in self.reports.items() if notice in report.notices]
            yield notice if len(names) == len(self.reports) else f"{', '.join(names)}: {notice}"
        yield display.overlap_note(next(iter(self.reports.values())).overlap)


def _targets(report: Report) -> list[SliceResult]:
    """Return the target results that have the same unit as the first target, so that they can be averaged."""
    targets = [result for result in report.slices.values() if result.is_target]
    return [result for result in targets if result.unit == targets[0].unit]


def _worst_slice(report: Report) -> str:
    """Return the name and drop of the slice with the worst verdict.

    Ties go to slices in the report's first unit, and then to the largest drop.
    """
    unit = next(iter(report.overall), None)
    slices = {
        name: result
        for name, result in results_by_budget_name(report).items()
        if name in report.slices and not result.is_target
    }

    def severity(name: str) -> tuple[object, ...]:
        result = slices[name]
        drop = math.inf if math.isnan(result.drop) else result.drop
        return result.verdict == "fail", result.verdict == "inconclusive", result.unit == unit, drop

    name = max(slices, key=severity, default=None)
    return "" if name is None else f"{name} {number(slices[name].drop, slices[name].unit, signed=True)}"
