"""What a repair did, in words."""

from collections.abc import Iterator

from replay_trainer.report.findings import Findings, Repair, RepairCandidate
from replay_trainer.report.text import UNITS, number

_LEAST_HELP = 0.1


def candidate_name(candidate: RepairCandidate) -> str:
    steps = [f"{candidate['steps']} steps"] * bool(candidate["steps"])
    return ", ".join([f"λ {candidate['strength']:.3g}"] * bool(candidate["strength"]) + steps) or "tuned"


def outcome(report: Findings, repair: Repair) -> str:
    if not repair.chosen:
        return f"Repair did not help, and these are the tuned weights, unchanged. {_why_unchanged(repair)}"
    before = Findings(slices=repair.tuned).forgetting
    shares = {unit: 1 - report.forgetting[unit] / lost for unit, lost in before.items() if lost > 0}
    changes = " and ".join(
        f"from {number(lost, unit)} to {number(report.forgetting[unit], unit)} {UNITS[unit]}"
        for unit, lost in before.items()
    )
    if not any(share >= _LEAST_HELP for share in shares.values()):
        return f"Repair did not help on these items: mean forgetting went {changes or 'unmeasured'}."
    kept = [
        f" It kept {found.drop / repair.tuned[name].drop:.0%} of the tune's gain on {name}."
        for name, found in report.slices.items()
        if found.is_target and repair.tuned[name].drop < 0
    ]
    return f"Repair took mean forgetting {changes}.{''.join(kept)}"


def _why_unchanged(repair: Repair) -> str:
    tuned, *others = repair.candidates
    if not others:
        return "On validation items they are within the budget already."
    if not (better := [one for one in others if one["forgetting"] < tuned["forgetting"]]):
        return "No candidate forgot less."
    nearest = max(better, key=lambda one: one["kept"])
    return (
        f"Of the candidates that forgot less, the best kept {nearest['kept']:.0%} of the tune's gain. To take it, "
        "lower keep_gain. More new rows or distill_steps may keep more."
    )


def setting_rows(repair: Repair) -> Iterator[tuple[str, str]]:
    yield (
        "chosen on validation rows",
        f"{candidate_name(repair.candidates[repair.chosen])}, of {len(repair.candidates)}",
    )
    for name, value in repair.settings.items():
        yield name, f"{value:.3g}" if isinstance(value, float) else str(value)
