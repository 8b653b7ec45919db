"""A report in words: the table and its notes, for a terminal or for Markdown."""

import io
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from replay_trainer.report import continual_display, repair_display
from replay_trainer.report.findings import Findings, Overlaps, SliceResult, Training, is_pending, judged
from replay_trainer.report.text import UNITS, number, one_line, quoted

_RULE_UNDER_HEADER = box.Box("    \n    \n -- \n" + "    \n" * 5, ascii=True)  # Any terminal or pipe can encode it.
FROM_START = "This run did not start at the base. These are the drops from the model that it started from:"
_ABOUT_REPLAY_ROWS = ("replay_source_weights", "replay_weight", "replay_loss_mean", "row_share", "token_share")


def interval(result: SliceResult) -> str:
    low, high = (number(value, result.unit, signed=True) for value in (result.low, result.high))
    return f"{low} to {high}" if math.isfinite(result.high) else "unknown"


def columns(report: Findings) -> tuple[list[str], list[str]]:
    """All of the table's, and those that hold numbers."""
    numeric = ["n", "Base", "Tuned", *["Repaired"] * bool(report.repair), "Drop", "95% interval", "Budget"]
    return ["Slice", "Metric", "Unit", *numeric, "Verdict"], numeric


def base_name(report: Findings) -> str:
    return (report.settings["base"]["model"] if "base" in report.settings else None) or "whose name was not kept"


def table_rows(report: Findings) -> Iterator[list[str]]:
    before = report.repair and {f"overall_{u}": one for u, one in report.repair.overall.items()} | report.repair.tuned
    for name, result in judged(report).items():
        yield _row(report, name, result, [before[name].score] if before else [], "no budget")


def from_start_table(report: Findings) -> tuple[list[str], list[list[str]], list[str]]:
    """The header, the rows and the numeric columns, for the drops from the model that the run started from."""
    header, numeric = (["Start" if name == "Base" else name for name in names] for names in columns(report))
    return header, [_row(report, name, result, [], "") for name, result in report.from_start.items()], numeric


def _row(report: Findings, name: str, result: SliceResult, between: list[float], without_budget: str) -> list[str]:
    """`between` are further scores, to stand between the base's and this model's."""
    budget = "" if result.max_drop is None else f"{result.max_drop:g}"
    if result.max_drop is not None and result.max_drop_percent is not None:
        budget = f"{number(result.max_drop, result.unit)} ({result.max_drop_percent:g}%)"
    unjudged = without_budget if not budget else "pending" if is_pending(report) else "not judged"
    verdict = result.verdict or ("target" if result.is_target else unjudged)
    figures = [str(result.n), *(number(score, result.unit) for score in (result.base, *between, result.score))]
    figures += [number(result.drop, result.unit, signed=True), interval(result)]
    return [name, result.metric, UNITS[result.unit], *figures, budget, verdict]


def verdict_line(report: Findings) -> str:
    if is_pending(report):
        return "No verdict yet: training has not finished, or its weights are not saved here."
    if report.verdict is None:
        return "No verdict: no budget was set."
    results = judged(report) | {f"{name} (from the start)": found for name, found in report.from_start.items()}

    def naming(sentence: str, applies: Callable[[SliceResult], object]) -> str:
        names = ", ".join(name for name, result in results.items() if applies(result))
        return f" {sentence}: {names}." if names else ""

    def is_over(result: SliceResult) -> bool:
        only_runs_on = result.runs_on and result.drop <= (result.max_drop or result.drop)
        return result.verdict == "fail" and math.isfinite(result.drop) and not only_runs_on

    if report.verdict == "fail":
        reasons = "".join(f" {fault}" for fault in report.faults)
        reasons += naming("Its outputs are not finite on", lambda s: not math.isfinite(s.drop))
        reasons += naming("The model is over its retention budget on", is_over)
        reasons += naming("It has stopped ending its turns on", lambda s: s.runs_on and s.verdict == "fail")
    elif report.verdict == "inconclusive":
        reasons = naming("No slice is over its budget, but these may be", lambda s: s.verdict == "inconclusive")
        reasons += naming("Every answer of the base model was cut off and wrong on", lambda s: s.base_never_answered)
        reasons = reasons or " Nothing could be judged."
    else:
        reasons = " All that was judged is within its budget."
    unjudged = "Not judged, since the base score is within the budget"
    return f"Verdict: {report.verdict}.{reasons}{naming(unjudged, lambda s: s.max_drop is not None and not s.verdict)}"


def progress_note(report: Findings) -> str | None:
    if (training := report.training) is None:
        return None
    if is_pending(report):
        return (
            f"Measured at step {training['step']} of {training['max_steps']}. Saved weights may be from another step."
        )
    if training.get("unfinished"):
        how = "was interrupted" if training["stopped"]["by_error"] else "stopped early"
        return f"Training is unfinished: it {how} at step {training['stopped']['step']} of {training['max_steps']}."
    return None


def notes(report: Findings) -> Iterator[str]:
    slices = report.slices
    yield from filter(None, [progress_note(report)])
    if slices and not report.sequence and not any(result.is_target for result in slices.values()):
        ways = "pass an eval_dataset, set holdout_rows, or add" if report.training else "add"
        marks = "Slice(rows, target=True)" + " or --target" * (not report.training)
        yield f"The task was not measured. To measure it, {ways} held-out rows of it, marked by {marks}."
    if report.overall:
        means = (f"{number(s.drop, u, True)} {UNITS[u]} ({interval(s)})" for u, s in report.overall.items())
        yield f"Overall drop, the signed mean with its 95% interval: {' and '.join(means)}."
    if report.forgetting:
        means = (f"{number(value, unit)} {UNITS[unit]}" for unit, value in report.forgetting.items())
        yield f"Mean forgetting, with gains counted as 0: {' and '.join(means)}."
    for name, result in judged(report).items():
        yield from (f"{name}: {note}" for note in _slice_notes(result))
    floored = (name for name, s in slices.items() if s.unit == "accuracy" and s.base == 0 and s.max_drop is None)
    if names := ", ".join(name for name in floored if not slices[name].is_target):
        yield f"The base model scores 0 on these slices, so they cannot show a drop: {names}."
    bare = [name for name, result in slices.items() if result.has_replay is False and not result.is_target]
    if bare and not (
        report.training and report.training["settings"].get("self_replay_rows")
    ):  # The model's own rows are for every slice.
        yield f"No replay source is named for these slices, so they may have no direct protection: {', '.join(bare)}."
    cut = [
        f"{name} {s.base_cut_short}/{s.tuned_cut_short}"
        for name, s in slices.items()
        if s.base_cut_short or s.tuned_cut_short
    ]
    if cut:
        yield f"Generations cut short by the token limit (base/tuned): {', '.join(cut)}."
    yield overlap_note(report.overlap)
    yield from report.notices


def _slice_notes(result: SliceResult) -> Iterator[str]:
    yield from server_notes(result)
    if result.verdict == "inconclusive":
        yield _remedy(result)
    if result.changed is not None:
        yield f"{result.changed:.0%} of its answers are no longer the base model's."
    if result.runs_on:
        remedy = " If its answers are only longer, raise max_new_tokens." * bool(result.tuned_cut_short)
        counts = f"the base model ends {result.base_ended:,} and this one {result.tuned_ended:,}"
        chances = f" Their mean chances of it are {result.base_end_chance:.0%} and {result.tuned_end_chance:.0%}."
        yield f"of {result.turns:,} turns, {counts}.{remedy or chances}"
    if result.base_ended is None:
        yield "its base scores predate the check that turns end. `replay-trainer compare` makes that check."
    if result.base_never_answered:
        yield "the base model finished no answer. Raise max_new_tokens, or turn thinking off in chat_template_kwargs."
    if result.repeats:
        yield f"{result.repeats:,} of its {result.n:,} items repeat another, and do not count in its interval."


def server_notes(result: SliceResult) -> Iterator[str]:
    sentences = {
        "the server failed on items, which neither score has": result.unanswered,
        "these answers of the server count as wrong": result.incomplete,
    }
    for sentence, counts in sentences.items():
        if counts:
            yield f"{sentence}: {', '.join(f'{cause} {count:,}' for cause, count in counts.items())}."


def _remedy(result: SliceResult) -> str:
    if result.items_to_decide:
        return f"about {result.items_to_decide:,} items would decide it, if the drop stays as it is."
    if result.max_drop is not None and (result.unanswered or result.high <= result.max_drop):
        return "it could be over the budget, had the items that the server failed on been lost."
    if not math.isfinite(result.high):
        return "an interval needs at least two documents."
    return "the drop is at the budget, so more items are unlikely to decide it."


def overlap_note(overlap: Overlaps | None) -> str:
    if overlap is None:
        return "Overlap with training data: not checked."
    scope = f"{overlap['rows_checked']:,} rows checked{'' if overlap['complete'] else ', which is not all of them'}"
    found = [
        f"{name} has {n['exact']} exact and {n['near']} near"
        for name, n in overlap["slices"].items()
        if any(n.values())
    ]
    summary = f"{'; '.join(found)}. Duplicates flatter the tuned score" if found else "none found"
    return f"Overlap with training and replay data ({scope}): {summary}."


def replay_rows(training: Training) -> Iterator[tuple[str, str]]:
    """The settings, then what was really trained."""
    idle = _ABOUT_REPLAY_ROWS if training["settings"].get("replay_source_weights") == {} else ()
    for name, value in (pair for pair in training["settings"].items() if pair[0] not in idle):
        shown = ", ".join(f"{key} {share:.0%}" for key, share in value.items()) if isinstance(value, dict) else value
        yield name, f"{shown:.4g}" if isinstance(shown, float) else str(shown)
    wording = {
        "new_rows": ("new rows trained", "{:,}"),
        "new_rows_offered": ("new rows offered as candidates", "{:,}"),
        "not_finite": ("candidates whose score was not finite", "{:,}"),
        "row_share": ("replay's share of rows", "{:.1%}"),
        "token_share": ("replay's share of loss tokens", "{:.1%}"),
        "repeats": ("passes over the most reused source", "{:.2f}"),
    }
    for key, count in sorted(training["trained"].items(), key=lambda pair: [*wording, pair[0]].index(pair[0])):
        label, style = wording.get(key, (key.replace("_", " "), "{:,}"))
        if key not in idle:
            yield label, style.format(count)
    for method, summary in training.get("methods", {}).items():
        for name, value in summary.items() or [("", "on")]:
            yield f"{method}: {name}".rstrip(": "), f"{value:.4g}" if isinstance(value, float) else str(value)


def worst_first(report: Findings) -> list[tuple[str, SliceResult]]:
    """The slices that have examples of what broke."""
    return sorted(((n, s) for n, s in report.slices.items() if s.examples), key=lambda pair: -pair[1].drop)


def table_lines(header: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str]) -> list[str]:
    table = Table(box=_RULE_UNDER_HEADER, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in header:
        table.add_column(column, justify="right" if column in numeric else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(one_line(cell)) for cell in row))
    page = io.StringIO()
    Console(file=page, width=1000, color_system=None, force_jupyter=False).print(table)
    return [line.rstrip() for line in page.getvalue().splitlines()]


def as_text(report: Findings) -> str:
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
    lines += [one_line(repair_display.outcome(report, report.repair))] if report.repair else []
    lines += [one_line(verdict_line(report)), *(f"- {one_line(note)}" for note in notes(report))]
    lines += [f"- Measured against {one_line(base_name(report))}."] * ("base" in report.settings)
    is_short = len(worst_first(report)) <= 7  # Or the table would scroll out of sight.
    for name, result in worst_first(report):
        verb = "Drifted" if result.unit == "drift" else "Broke"
        # A failed slice deserves a closer look than one that lost an item or two.
        for example in result.examples[: None if (result.verdict == "fail" or result.low > 0) and is_short else 1]:
            lines += ["", f"{verb} in {one_line(name)}: {quoted(example.prompt, keep_end=True)}".rstrip()]
            lines += [
                f"  base:  {quoted(example.base)}",
                f"  {'now:  ' if report.repair else 'tuned:'} {quoted(example.tuned)}",
            ]
    return "\n".join(lines)
