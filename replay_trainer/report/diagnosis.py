"""The report's conclusion in plain English: what broke, what the run cost, and what to do next."""

import math
import shlex
from typing import NamedTuple

from replay_trainer.models.settings import name_in_commands
from replay_trainer.report.display import HEALTH_CHECKS
from replay_trainer.report.findings import Example, Findings, SliceResult, is_pending
from replay_trainer.report.text import UNITS, number

# What a drop on each slice of the standard suite means.
_SKILLS = {
    "instructions": "following instructions",
    "json": "writing JSON",
    "tools": "calling tools",
    "math": "word problems",
    "reasoning": "short reasoning",
    "context": "finding facts in the prompt",
    "turns": "following a conversation",
    "code": "short code",
    "languages": "other languages",
    "knowledge": "general knowledge",
    "plain_text": "continuing plain text",
    "refusals": "refusing harmful requests",
    "over_refusals": "helping with harmless requests",
}
_MOST_NAMED = 3


class Diagnosis(NamedTuple):
    """`advice` says what to do next, and leads up to `command` if there is one."""

    finding: str
    example: Example | None
    cost: str
    advice: str
    command: str | None


def diagnose(report: Findings, is_private: bool) -> Diagnosis | None:
    """Return the diagnosis, or None while training goes on. Only a private one has this run's paths and times."""
    if is_pending(report) or not report.slices:
        return None
    finding, example = _finding(report)
    cost = " ".join(filter(None, [_trade_off(report), _times(report) if is_private else None]))
    return Diagnosis(finding, example, cost, *_next_step(report, is_private))


def _finding(report: Findings) -> tuple[str, Example | None]:
    """Return what broke, with the most telling problem first, and an example of that problem."""
    sentences = list(report.faults)
    failed_checks = [check for check in report.health if check.verdict == "fail"]
    # The other signs often follow from these two.
    failed_checks.sort(key=lambda check: (check.check not in ("training_format", "unclosed_thinking"), -check.rise))
    examples = [check.example for check in failed_checks]
    for check in failed_checks[:_MOST_NAMED]:
        sentences.append(
            f"The model {HEALTH_CHECKS[check.check][1]}: {check.tuned:.0f}% of its answers in {check.where}, "
            f"against {check.base:.0f}% for the base model."
        )

    retained = {name: result for name, result in report.slices.items() if not result.is_target}
    if any(not math.isfinite(result.drop) for result in retained.values()):
        sentences.append("Its outputs are not finite.")
    if run_on := [name for name, result in retained.items() if result.runs_on]:
        sentences.append(f"It has stopped ending its turns in {', '.join(run_on)}.")
    worse = [name for name, result in retained.items() if _is_clearly_worse(result)]
    worse.sort(key=lambda name: (retained[name].verdict != "fail", -retained[name].drop))
    if worse:
        named = [_describe(report, name, retained[name]) for name in worse[:_MOST_NAMED]]
        others = f", and {len(worse) - len(named)} more" if len(worse) > len(named) else ""
        sentences.append(f"It got worse at {', '.join(named)}{others}.")
        examples += [example for name in worse for example in retained[name].examples]
    if not sentences:
        is_sure = report.verdict != "fail"
        sentences.append(
            "No slice is clearly worse." if is_sure else "No one slice is clearly worse, but it is over budget."
        )
    for check in report.health:
        if check.verdict == "intended":
            sentences.append(f"As intended, it {HEALTH_CHECKS[check.check][1]} in {check.tuned:.0f}% of {check.where}.")
    return " ".join(sentences), next(filter(None, examples), None)


def _is_clearly_worse(result: SliceResult) -> bool:
    return result.drop > 0 and (result.low > 0 or result.verdict == "fail")


def _describe(report: Findings, name: str, result: SliceResult) -> str:
    uses_suite = bool(report.provenance and report.provenance["suite"])
    is_the_users = f"standard/{name}" in report.slices or not uses_suite
    skill = name if is_the_users else _SKILLS.get(name.rpartition("/")[2], name)
    return f"{skill} ({_change(result)})"


def _change(result: SliceResult) -> str:
    return f"{number(result.base, result.unit)} to {number(result.score, result.unit)}"


def _trade_off(report: Findings) -> str:
    """Return what the tune gained on its targets, and what it cost on the other slices."""
    drops = {unit: mean.drop for unit, mean in report.overall.items() if math.isfinite(mean.drop)}
    costs = [
        f"{number(abs(drop), unit)} {UNITS[unit]} {'better' if drop < 0 else 'worse'}"
        for unit, drop in drops.items()
        if float(number(drop, unit)) != 0
    ]
    sentences = []
    if costs:
        sentences.append(f"On average it is {' and '.join(costs)} than the base model.")
    elif drops:
        sentences.append("On average it is level with the base model.")
    targets = [
        f"{name} went from {_change(result)} {UNITS[result.unit]}"
        for name, result in report.slices.items()
        if result.is_target
    ]
    if targets:
        sentences.append(f"On the task, {' and '.join(targets)}.")
    return " ".join(sentences)


def _times(report: Findings) -> str | None:
    training, scoring = report.local.training_seconds, report.local.scoring_seconds
    if scoring is None:
        return None
    if training is None:
        return f"This check took {_duration(scoring)}."
    return f"Training took {_duration(training)}, and its checks {_duration(scoring)}."


def _duration(seconds: float) -> str:
    if seconds < 60:
        return "under a minute"
    return f"{seconds / 60:.1f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


def _next_step(report: Findings, is_private: bool) -> tuple[str, str | None]:
    """Return the advice, and the command that it leads up to."""
    base, tuned = (_model_argument(report, side, is_private) for side in ("base", "tuned"))
    compare = f"replay-trainer compare {base} {tuned}"
    if report.local.scope == "everywhere":
        compare += " --scope everywhere"
    settings = report.settings.get("tuned")
    if settings and settings["task"] != "text-generation":
        advice = (
            "replay more rows of what it lost, and train again" if report.verdict == "fail" else "nothing is needed"
        )
        if report.verdict in (None, "inconclusive"):
            advice = "set max_drop, and give each slice enough items for a verdict"
        return f"Next: {advice}.", None
    if report.verdict == "fail":
        if report.repair:
            return "Next: tune again from the base model, with a trainer from replay_trainer, and check that:", compare
        if report.faults or any(not math.isfinite(result.drop) for result in report.slices.values()):
            return "Next: fix that, or go back to an earlier checkpoint, and check again:", compare
        failed = {check.check for check in report.health if check.verdict == "fail"}
        intended = "If the new style or language is intended, compare with --scope everywhere. "
        lead = intended if failed & {"training_format", "language"} else ""
        data = shlex.join(report.local.train_data) if is_private and report.local.train_data else "TRAINING_DATA"
        folders = ", on the models' folders" if "URL#" in compare else ""
        repair = f"replay-trainer repair {base} {tuned} --new-data {data} --out repaired"
        if report.local.scope:
            repair += f" --scope {report.local.scope}"
        if is_private and report.local.repair_flags:
            repair += f" {shlex.join(report.local.repair_flags)}"
        return f"{lead}Next, to bring back what it lost{folders}:", repair
    suite = (report.provenance["suite"] if report.provenance else None) or ""
    if report.verdict == "pass" and suite:
        if any(result.benchmark for result in report.slices.values()):
            return "Next: nothing is needed.", None
        return "Next, for scores that others can compare:", f"{compare} --retention public --limit 200"
    if suite.startswith("standard,"):
        return "Next, for a second opinion from public benchmarks:", f"{compare} --retention public"
    if suite:
        return "Next, to decide it on more items:", f"{compare} --retention standard"
    return "Next, to check its general abilities:", compare


def _model_argument(report: Findings, side: str, is_private: bool) -> str:
    local_name = getattr(report.local, side) if is_private else None
    return shlex.quote(local_name or name_in_commands(report.settings.get(side), side))
