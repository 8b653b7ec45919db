"""Several tuned models against one base: one table, one plot, and the best that passes."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from replay_trainer.evaluate import display, markdown, plots
from replay_trainer.evaluate.findings import SliceResult, judged
from replay_trainer.evaluate.report import Report, report_json, stored_report
from replay_trainer.evaluate.statistics import UNITS, number
from replay_trainer.evaluate.text import markdown_text, one_line
from replay_trainer.files import PathLike, read_stored, stored_json, write_atomically

FORMAT_VERSION = 1


@dataclass(frozen=True, repr=False)
class Ranking:
    """What `compare_all` found. Printing it gives the table.

    Attributes:
        reports: Each model's `Report`, by name, in the order given.
    """

    reports: dict[str, Report]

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
        """The best of the models' verdicts."""
        verdicts = {report.verdict for report in self.reports.values()}
        return next((verdict for verdict in ("pass", "inconclusive", "fail") if verdict in verdicts), None)

    def save(self, path: PathLike, *, include_examples: bool = True) -> None:
        """Write all the reports as one JSON file. Their examples quote retention items."""
        reports = {name: json.loads(report_json(report, include_examples)) for name, report in self.reports.items()}
        write_atomically(path, stored_json("ranking", FORMAT_VERSION, {"best": self.best, "reports": reports}))

    @classmethod
    def load(cls, path: PathLike) -> "Ranking":
        reports = read_stored(path, "ranking", FORMAT_VERSION).get("reports")
        if not (reports and isinstance(reports, dict)):
            raise ValueError(f"{path} is not a whole ranking: it has no reports.")
        return cls({name: stored_report(found, path) for name, found in reports.items()})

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
        return [*header, "Worst slice", "Verdict"], rows

    def _verdict_line(self) -> str:
        if self.verdict is None:
            return "No verdict: no budget was set."
        return f"The best model that passes is {self.best}." if self.best else f"No model passes: {self.verdict}."

    def _notes(self) -> Iterator[str]:
        if sum(report.passed for report in self.reports.values()) > 1:
            yield "The best was chosen on these same items, which flatters it. Confirm it on others."
        for name, report in self.reports.items():
            if report.verdict in ("fail", "inconclusive"):
                yield f"{name}: {display.verdict_line(report)}"
            yield from (f"{name}: {own}: {display.unanswered(s)}" for own, s in report.slices.items() if s.unanswered)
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
