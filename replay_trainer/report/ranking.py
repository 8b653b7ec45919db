"""Several tuned models against one base: one table, one plot, and the best that passes."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean

from replay_trainer.files import PathLike, read_stored, stored_json, write_atomically
from replay_trainer.privacy import may_quote
from replay_trainer.report import display, markdown, plots
from replay_trainer.report.findings import EXIT_CODES, SliceResult, judged
from replay_trainer.report.report import Report, report_json, stored_report
from replay_trainer.report.text import UNITS, markdown_text, number, one_line

FORMAT_VERSION = 2


@dataclass(frozen=True, repr=False)
class Ranking:
    """What `compare_all` found. Printing it gives the table.

    Attributes:
        reports: Each model's `Report`, by name, in the order given.
        errors: For each model that could not be scored, the cause.
    """

    reports: dict[str, Report]
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def best(self) -> str | None:
        """Of the models that pass, the one with the best target; without a target, the one that forgets least."""

        def merit(name: str) -> tuple[float, float]:
            report = self.reports[name]
            loss = fmean([found.drop for found in _targets(report)] or [0])
            return loss, next(iter(report.forgetting.values()), 0)

        return min((name for name, report in self.reports.items() if report.passed), key=merit, default=None)

    @property
    def verdict(self) -> str | None:
        """The worst of the models' verdicts. A model that could not be scored is inconclusive."""
        verdicts = {report.verdict for report in self.reports.values()} | ({"inconclusive"} if self.errors else set())
        return next((verdict for verdict in ("fail", "inconclusive", "pass") if verdict in verdicts), None)

    @property
    def exit_code(self) -> int:
        """As a report's, for the worst verdict. It is 2 if a model could not be scored."""
        return 2 if self.errors else EXIT_CODES[self.verdict]

    def save(self, path: PathLike, *, include_examples: bool | None = None) -> None:
        """Write all the reports as one JSON file, with examples as `Report.save` has them."""
        quotes = may_quote(path, include_examples)
        reports = {name: json.loads(report_json(report, quotes)) for name, report in self.reports.items()}
        content = {"best": self.best, "reports": reports, "errors": self.errors}
        write_atomically(path, stored_json("ranking", FORMAT_VERSION, content))

    @classmethod
    def load(cls, path: PathLike) -> "Ranking":
        stored = read_stored(path, "ranking", FORMAT_VERSION)
        reports = stored.get("reports")
        if not (reports and isinstance(reports, dict)):
            raise ValueError(f"{path} is not a whole ranking: it has no reports.")
        return cls({name: stored_report(found, path) for name, found in reports.items()}, stored.get("errors", {}))

    def plot(self, path: PathLike) -> None:
        """Write a PNG of the target against forgetting. Without a target, it has each model's overall drop."""
        write_atomically(path, plots.trade_off_plot(self.reports, self.best, _targets))

    def markdown(self) -> str:
        """For a pull request or a job's summary."""
        header, rows = self._table()
        parts = [f"**{markdown_text(self._verdict_line())}**", markdown.table(header, rows, header[1:-2])]
        return "\n\n".join(["## Retention", *parts, markdown.bullets(self._notes())])

    def __str__(self) -> str:
        header, rows = self._table()
        lines = [*display.table_lines(header, rows, header[1:-2]), "", one_line(self._verdict_line())]
        return "\n".join(lines + [f"- {one_line(note)}" for note in self._notes()])

    __repr__ = __str__

    def _table(self) -> tuple[list[str], list[list[str]]]:
        first = next(iter(self.reports.values()))
        targets = {name: found for name, found in first.slices.items() if found.is_target}
        header = ["Model", *(f"{name} ({UNITS[found.unit]})" for name, found in targets.items())]
        header += [title for unit in first.overall for title in (f"Overall drop ({UNITS[unit]})", "95% interval")]
        rows = [["(base)", *(number(found.base, found.unit) for found in targets.values())]] * bool(targets)
        rows = [row + [""] * (2 * len(first.overall) + 2) for row in rows]
        for name, report in self.reports.items():
            row = [name, *(number(report.slices[own].score, found.unit) for own, found in targets.items())]
            for unit, mean in report.overall.items():
                row += [number(mean.drop, unit, signed=True), display.interval(mean)]
            rows.append([*row, _worst(report), f"{report.verdict or 'no budget'}{', best' * (name == self.best)}"])
        rows += [[name, *[""] * len(header), "error"] for name in self.errors]
        return [*header, "Worst slice", "Verdict"], rows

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
            for own, found in report.slices.items():
                yield from (f"{name}: {own}: {note}" for note in display.server_notes(found))
        for notice in dict.fromkeys(notice for report in self.reports.values() for notice in report.notices):
            names = [name for name, report in self.reports.items() if notice in report.notices]
            yield notice if len(names) == len(self.reports) else f"{', '.join(names)}: {notice}"
        yield display.overlap_note(next(iter(self.reports.values())).overlap)


def _targets(report: Report) -> list[SliceResult]:
    """Those in the first one's unit, which have a mean."""
    targets = [found for found in report.slices.values() if found.is_target]
    return [found for found in targets if found.unit == targets[0].unit]


def _worst(report: Report) -> str:
    """Of the first unit, unless a slice of another has the worse verdict."""
    unit = next(iter(report.overall), None)
    slices = {name: found for name, found in judged(report).items() if name in report.slices and not found.is_target}

    def badness(name: str) -> tuple[object, ...]:
        found = slices[name]
        drop = math.inf if math.isnan(found.drop) else found.drop
        return found.verdict == "fail", found.verdict == "inconclusive", found.unit == unit, drop

    name = max(slices, key=badness, default=None)
    return "" if name is None else f"{name} {number(slices[name].drop, slices[name].unit, signed=True)}"
