"""A report's tables, verdict and notes as plain text, which the terminal, Markdown and HTML all show."""

import math
from collections.abc import Callable, Iterator

from replay_trainer.report.findings import (
    Findings,
    HealthCheck,
    Overlaps,
    SliceResult,
    Training,
    is_pending,
    results_by_budget_name,
)
from replay_trainer.report.text import UNITS, number

# What each health check looks for: as a label, and as a clause about the model.
HEALTH_CHECKS = {
    "training_format": ("training format out of place", "answers unrelated prompts in the training data's format"),
    "same_answer": ("same answer to other prompts", "gives the same answer to different prompts"),
    "loops": ("loops", "repeats itself until the token limit"),
    "no_end": ("no end token", "does not end its answers"),
    "empty": ("empty answers", "gives empty answers"),
    "language": ("another language", "answers in another language"),
    "lost_thinking": ("no thinking", "has stopped thinking before it answers"),
    "unclosed_thinking": ("thinking never closed", "does not finish thinking"),
    "malformed_call": ("tool calls that do not parse", "writes tool calls that do not parse"),
}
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


def health_table(checks: list[HealthCheck]) -> tuple[list[str], list[list[str]], list[str]]:
    """Return the header, rows and numeric columns for some health checks."""
    numeric = ["n", "Base", "Tuned", "Rise", "95% interval"]
    rows = []
    for check in checks:
        figures = [f"{check.base:.1f}%", f"{check.tuned:.1f}%", f"{check.rise:+z.1f}"]
        bounds = f"{check.low:+z.1f} to {check.high:+z.1f}"
        rows.append([HEALTH_CHECKS[check.check][0], check.where, str(check.n), *figures, bounds, check.verdict])
    return ["Health check", "In", *numeric, "Verdict"], rows, numeric


def notable_checks(report: Findings) -> list[HealthCheck]:
    """Return the health checks whose rise is unlikely to be chance."""
    return [check for check in report.health if check.low > 0]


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
        for check in dict.fromkeys(check.check for check in report.health if check.verdict == "fail"):
            reasons += f" It {HEALTH_CHECKS[check][1]}."
        reasons += listing("Its outputs are not finite on", lambda s: not math.isfinite(s.drop))
        reasons += listing("The model is over its retention budget on", is_over_budget)
        reasons += listing("It has stopped ending its turns on", lambda s: s.runs_on and s.verdict == "fail")
    elif report.verdict == "inconclusive":
        reasons = listing("No slice is over its budget, but these may be", lambda s: s.verdict == "inconclusive")
        reasons += listing("Every answer of the base model was cut off and wrong on", lambda s: s.base_never_answered)
        reasons += " The trial check, smoke:tiny, has too few items to show a pass." if report.is_trial else ""
        reasons = reasons or " Nothing could be judged."
    else:
        reasons = " All that was judged is within its budget."
    reasons += listing(
        "Not judged, since the base scores too low to lose that much",
        lambda s: s.max_drop is not None and not s.verdict,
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
    if left_out := [name for name, result in retained.items() if not result.is_in_mean]:
        yield f"Left out of that mean (likelihoods, low base scores, or no part of the suite): {', '.join(left_out)}."
    if report.health and not notable_checks(report):
        yield "No health check on the generated answers shows a clear rise."
    if report.forgetting:
        means = (f"{number(value, unit)} {UNITS[unit]}" for unit, value in report.forgetting.items())
        yield f"Mean forgetting, with gains counted as 0: {' and '.join(means)}."
    for name, result in results_by_budget_name(report).items():
        yield from (f"{name}: {note}" for note in _slice_notes(result))

    at_zero = ", ".join(
        name
        for name, result in retained.items()
        if result.unit == "accuracy" and result.base == 0 and result.max_drop is None and result.is_in_mean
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
