"""Formats a report's table, verdict and notes, for a terminal or for Markdown."""

import io
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from replay_trainer.report import continual_display, repair_display
from replay_trainer.report.findings import Findings, Overlaps, SliceResult, Training, is_pending, results_by_budget_name
from replay_trainer.report.text import UNITS, number, one_line, quoted

_RULE_UNDER_HEADER = box.Box("    \n    \n -- \n" + "    \n" * 5, ascii=True)  # Any terminal or pipe can encode it.
FROM_START = "This run did not start at the base. These are the drops from the model that it started from:"
_REPLAY_ROW_KEYS = ("replay_source_weights", "replay_weight", "replay_loss_mean", "row_share", "token_share")
# The label and the format of each count in `Training["trained"]`, in the order shown.
_TRAINED_LABELS = {
    "new_rows": ("new rows trained", "{:,}"),
    "new_rows_offered": ("new rows offered as candidates", "{:,}"),
    "not_finite": ("candidates whose score was not finite", "{:,}"),
    "row_share": ("replay's share of rows", "{:.1%}"),
    "token_share": ("replay's share of loss tokens", "{:.1%}"),
    "repeats": ("passes over the most reused source", "{:.2f}"),
}


def interval(result: SliceResult) -> str:
    """Format a drop's 95% interval."""
    low, high = (number(value, result.unit, signed=True) for value in (result.low, result.high))
    return f"{low} to {high}" if math.isfinite(result.high) else "unknown"


def columns(report: Findings) -> tuple[list[str], list[str]]:
    """Return the titles of all the table's columns, and of those that hold numbers."""
    models = ["Base", "Tuned", "Repaired"] if report.repair else ["Base", "Tuned"]
    numeric = ["n", *models, "Drop", "95% interval", "Budget"]
    return ["Slice", "Metric", "Unit", *numeric, "Verdict"], numeric


def base_name(report: Findings) -> str:
    return (report.settings["base"]["model"] if "base" in report.settings else None) or "whose name was not kept"


def table_rows(report: Findings) -> Iterator[list[str]]:
    """Yield a row for each slice, and for each overall mean that has a budget."""
    before_repair = {}
    if report.repair:
        before_repair = {f"overall_{unit}": mean for unit, mean in report.repair.overall.items()} | report.repair.tuned
    for name, result in results_by_budget_name(report).items():
        middle_scores = [before_repair[name].score] if before_repair else []
        yield _row(report, name, result, middle_scores, "no budget")


def from_start_table(report: Findings) -> tuple[list[str], list[list[str]], list[str]]:
    """Return the header, rows and numeric columns for the drops from the model that the run started from."""
    header, numeric = (["Start" if name == "Base" else name for name in names] for names in columns(report))
    return header, [_row(report, name, result, [], "") for name, result in report.from_start.items()], numeric


def _row(report: Findings, name: str, result: SliceResult, middle_scores: list[float], no_budget: str) -> list[str]:
    """Return one table row.

    `middle_scores` go between the base model's score and this model's. `no_budget` fills the verdict column of a
    slice without a budget.
    """
    if result.max_drop is None:
        budget = ""
    elif result.max_drop_percent is None:
        budget = f"{result.max_drop:g}"
    else:
        budget = f"{number(result.max_drop, result.unit)} ({result.max_drop_percent:g}%)"
    if result.verdict:
        verdict = result.verdict
    elif result.is_target:
        verdict = "target"
    elif not budget:
        verdict = no_budget
    else:
        verdict = "pending" if is_pending(report) else "not judged"
    scores = [number(score, result.unit) for score in (result.base, *middle_scores, result.score)]
    drop = number(result.drop, result.unit, signed=True)
    return [name, result.metric, UNITS[result.unit], str(result.n), *scores, drop, interval(result), budget, verdict]


def verdict_line(report: Findings) -> str:
    """Return the verdict and its reasons, in one line."""
    if is_pending(report):
        return "No verdict yet: training has not finished, or its weights are not saved here."
    if report.verdict is None:
        return "No verdict: no budget was set."
    results = results_by_budget_name(report) | {
        f"{name} (from the start)": result for name, result in report.from_start.items()
    }

    def listing(sentence: str, applies: Callable[[SliceResult], object]) -> str:
        """Return `sentence` followed by the slices that it applies to, or "" if there are none."""
        names = ", ".join(name for name, result in results.items() if applies(result))
        return f" {sentence}: {names}." if names else ""

    def is_over_budget(result: SliceResult) -> bool:
        only_runs_on = result.runs_on and result.drop <= (result.max_drop or result.drop)
        return result.verdict == "fail" and math.isfinite(result.drop) and not only_runs_on

    if report.verdict == "fail":
        reasons = "".join(f" {fault}" for fault in report.faults)
        reasons += listing("Its outputs are not finite on", lambda s: not math.isfinite(s.drop))
        reasons += listing("The model is over its retention budget on", is_over_budget)
        reasons += listing("It has stopped ending its turns on", lambda s: s.runs_on and s.verdict == "fail")
    elif report.verdict == "inconclusive":
        reasons = listing("No slice is over its budget, but these may be", lambda s: s.verdict == "inconclusive")
        reasons += listing("Every answer of the base model was cut off and wrong on", lambda s: s.base_never_answered)
        reasons = reasons or " Nothing could be judged."
    else:
        reasons = " All that was judged is within its budget."
    reasons += listing(
        "Not judged, since the base score is within the budget", lambda s: s.max_drop is not None and not s.verdict
    )
    return f"Verdict: {report.verdict}.{reasons}"


def progress_note(report: Findings) -> str | None:
    """Return a note if the report was made during training or after training stopped early, else None."""
    training = report.training
    if training is None:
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
    """Yield the notes that go under the table."""
    retained = {name: result for name, result in report.slices.items() if not result.is_target}
    has_target = len(retained) < len(report.slices)
    if progress := progress_note(report):
        yield progress
    if report.slices and not report.sequence and not has_target:
        ways = "pass an eval_dataset, set holdout_rows, or add" if report.training else "add"
        marks = "Slice(rows, target=True)" if report.training else "Slice(rows, target=True) or --target"
        yield f"The task was not measured. To measure it, {ways} held-out rows of it, marked by {marks}."
    if report.overall:
        means = (
            f"{number(mean.drop, unit, signed=True)} {UNITS[unit]} ({interval(mean)})"
            for unit, mean in report.overall.items()
        )
        yield f"Overall drop, the signed mean with its 95% interval: {' and '.join(means)}."
    if report.forgetting:
        means = (f"{number(value, unit)} {UNITS[unit]}" for unit, value in report.forgetting.items())
        yield f"Mean forgetting, with gains counted as 0: {' and '.join(means)}."
    for name, result in results_by_budget_name(report).items():
        yield from (f"{name}: {note}" for note in _slice_notes(result))

    at_zero = ", ".join(
        name
        for name, result in retained.items()
        if result.unit == "accuracy" and result.base == 0 and result.max_drop is None
    )
    if at_zero:
        yield f"The base model scores 0 on these slices, so they cannot show a drop: {at_zero}."
    without_replay = [name for name, result in retained.items() if result.has_replay is False]
    # Self-replay is meant to protect every slice.
    if without_replay and not (report.training and report.training["settings"].get("self_replay_rows")):
        names = ", ".join(without_replay)
        yield f"No replay source is named for these slices, so they may have no direct protection: {names}."
    cut_short = [
        f"{name} {result.base_cut_short}/{result.tuned_cut_short}"
        for name, result in report.slices.items()
        if result.base_cut_short or result.tuned_cut_short
    ]
    if cut_short:
        yield f"Generations cut short by the token limit (base/tuned): {', '.join(cut_short)}."
    yield overlap_note(report.overlap)
    yield from report.notices


def _slice_notes(result: SliceResult) -> Iterator[str]:
    yield from server_notes(result)
    if result.verdict == "inconclusive":
        yield _inconclusive_note(result)
    if result.changed is not None:
        yield f"{result.changed:.0%} of its answers are no longer the base model's."
    if result.runs_on:
        counts = f"the base model ends {result.base_ended:,} and this one {result.tuned_ended:,}"
        if result.tuned_cut_short:
            detail = "If its answers are only longer, raise max_new_tokens."
        else:
            detail = f"Their mean chances of it are {result.base_end_chance:.0%} and {result.tuned_end_chance:.0%}."
        yield f"of {result.turns:,} turns, {counts}. {detail}"
    if result.base_ended is None:
        yield "its base scores predate the check that turns end. `replay-trainer compare` makes that check."
    if result.base_never_answered:
        yield "the base model finished no answer. Raise max_new_tokens, or turn thinking off in chat_template_kwargs."
    if result.repeats:
        yield f"{result.repeats:,} of its {result.n:,} items repeat another, and do not count in its interval."


def server_notes(result: SliceResult) -> Iterator[str]:
    """Yield notes on the items that a server failed on or answered incompletely."""
    sentences = {
        "the server failed on items, which neither score has": result.unanswered,
        "these answers of the server count as wrong": result.incomplete,
    }
    for sentence, counts in sentences.items():
        if counts:
            yield f"{sentence}: {', '.join(f'{cause} {count:,}' for cause, count in counts.items())}."


def _inconclusive_note(result: SliceResult) -> str:
    """Return why a slice is inconclusive, or what would decide it."""
    if result.items_to_decide:
        return f"about {result.items_to_decide:,} items would decide it, if the drop stays as it is."
    if result.max_drop is not None and (result.unanswered or result.high <= result.max_drop):
        return "it could be over the budget, had the items that the server failed on been lost."
    if not math.isfinite(result.high):
        return "an interval needs at least two documents."
    return "the drop is at the budget, so more items are unlikely to decide it."


def overlap_note(overlap: Overlaps | None) -> str:
    """Return the note on retention items that also occur in the training or replay data."""
    if overlap is None:
        return "Overlap with training data: not checked."
    scope = f"{overlap['rows_checked']:,} rows checked{'' if overlap['complete'] else ', which is not all of them'}"
    found = [
        f"{name} has {counts['exact']} exact and {counts['near']} near"
        for name, counts in overlap["slices"].items()
        if any(counts.values())
    ]
    summary = f"{'; '.join(found)}. Duplicates flatter the tuned score" if found else "none found"
    return f"Overlap with training and replay data ({scope}): {summary}."


def replay_rows(training: Training) -> Iterator[tuple[str, str]]:
    """Yield the (label, value) rows of the card's Replay table: settings, trained counts, and method summaries."""
    has_no_sources = training["settings"].get("replay_source_weights") == {}
    hidden = _REPLAY_ROW_KEYS if has_no_sources else ()
    for name, value in training["settings"].items():
        if name in hidden:
            continue
        if isinstance(value, dict):
            yield name, ", ".join(f"{key} {share:.0%}" for key, share in value.items())
        else:
            yield name, _format_value(value)

    trained = training["trained"]
    known = [key for key in _TRAINED_LABELS if key in trained]
    others = [key for key in trained if key not in _TRAINED_LABELS]
    for key in known + others:
        if key not in hidden:
            label, template = _TRAINED_LABELS.get(key, (key.replace("_", " "), "{:,}"))
            yield label, template.format(trained[key])

    for method, summary in training.get("methods", {}).items():
        for name, value in summary.items() or [("", "on")]:
            yield f"{method}: {name}".rstrip(": "), _format_value(value)


def _format_value(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def worst_first(report: Findings) -> list[tuple[str, SliceResult]]:
    """Return the slices that have examples, with the largest drop first."""
    with_examples = [(name, result) for name, result in report.slices.items() if result.examples]
    return sorted(with_examples, key=lambda pair: -pair[1].drop)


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
    if report.repair:
        lines.append(one_line(repair_display.outcome(report, report.repair)))
    lines.append(one_line(verdict_line(report)))
    lines += [f"- {one_line(note)}" for note in notes(report)]
    if "base" in report.settings:
        lines.append(f"- Measured against {one_line(base_name(report))}.")
    return "\n".join([*lines, *_example_lines(report)])


def _example_lines(report: Findings) -> Iterator[str]:
    """Yield one example for each slice, or all of them for a slice that failed or clearly dropped."""
    slices = worst_first(report)
    has_room = len(slices) <= 7  # With more, the table would scroll out of sight.
    label = "now:  " if report.repair else "tuned:"
    for name, result in slices:
        verb = "Drifted" if result.unit == "drift" else "Broke"
        shows_all = has_room and (result.verdict == "fail" or result.low > 0)
        for example in result.examples if shows_all else result.examples[:1]:
            yield ""
            yield f"{verb} in {one_line(name)}: {quoted(example.prompt, keep_end=True)}".rstrip()
            yield f"  base:  {quoted(example.base)}"
            yield f"  {label} {quoted(example.tuned)}"
