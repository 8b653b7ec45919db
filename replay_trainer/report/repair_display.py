"""Describes a repair's outcome and settings, for the table and the card."""

from collections.abc import Iterator

from replay_trainer.report.findings import Findings, Repair, RepairCandidate
from replay_trainer.report.text import UNITS, number

_LEAST_HELP = 0.1  # A repair that removes a smaller share of the forgetting is said not to have helped.


def candidate_name(candidate: RepairCandidate) -> str:
    """Return a label such as "λ 0.25, 48 steps", or "tuned" for the unchanged model."""
    parts = []
    if candidate["strength"]:
        parts.append(f"λ {candidate['strength']:.3g}")
    if candidate["steps"]:
        parts.append(f"{candidate['steps']} steps")
    return ", ".join(parts) or "tuned"


def _helped(report: Findings, repair: Repair) -> bool:
    before = Findings(slices=repair.tuned).forgetting
    return any(report.forgetting[unit] <= (1 - _LEAST_HELP) * lost for unit, lost in before.items() if lost > 0)


def failure(report: Findings, repair: Repair) -> str | None:
    """Return the fault of a repair that was needed and did not help, or None."""
    if not repair.chosen:
        was_needed = len(repair.candidates) > 1
        return "Repair found nothing better than the tuned weights." if was_needed else None
    had_lost = any(result.low > 0 for result in repair.tuned.values() if not result.is_target)
    if had_lost and not _helped(report, repair):
        return f"Repair brought back less than {_LEAST_HELP:.0%} of what the tune lost on these items."
    return None


def outcome(report: Findings, repair: Repair) -> str:
    """Return a few sentences on how much forgetting the repair removed, and how much of the tune's gain it kept."""
    if not repair.chosen:  # Candidate 0 is the tuned model.
        return f"Repair did not help, and these are the tuned weights, unchanged. {_why_unchanged(repair)}"
    changes = " and ".join(
        f"from {number(lost, unit)} to {number(report.forgetting[unit], unit)} {UNITS[unit]}"
        for unit, lost in Findings(slices=repair.tuned).forgetting.items()
    )
    if not _helped(report, repair):
        return f"Repair did not help on these items: mean forgetting went {changes or 'unmeasured'}."
    kept = [
        f" It kept {result.drop / repair.tuned[name].drop:.0%} of the tune's gain on {name}."
        for name, result in report.slices.items()
        if result.is_target and repair.tuned[name].drop < 0
    ]
    return f"Repair took mean forgetting {changes}.{''.join(kept)}"


def _why_unchanged(repair: Repair) -> str:
    tuned, *others = repair.candidates
    if not others:
        return "On validation items they are within the budget already."
    better = [candidate for candidate in others if candidate["forgetting"] < tuned["forgetting"]]
    if not better:
        return "No candidate forgot less."
    nearest = max(better, key=lambda candidate: candidate["kept"])
    return (
        f"Of the candidates that forgot less, the best kept {nearest['kept']:.0%} of the tune's gain. To take it, "
        "lower keep_gain. More new rows or distill_steps may keep more."
    )


def setting_rows(repair: Repair) -> Iterator[tuple[str, str]]:
    """Yield the name and value of each row in the card's table of the repair's settings."""
    chosen = candidate_name(repair.candidates[repair.chosen])
    yield "chosen on validation rows", f"{chosen}, of {len(repair.candidates)}"
    for name, value in repair.settings.items():
        yield name, f"{value:.3g}" if isinstance(value, float) else str(value)
