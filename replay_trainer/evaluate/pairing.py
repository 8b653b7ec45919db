"""Two models' scores on one suite, judged against the budget."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from operator import ne
from statistics import fmean

from replay_trainer.config import Budgeted
from replay_trainer.evaluate.budgets import Budget, Budgets, assign_budgets
from replay_trainer.evaluate.statistics import Drop, MeanDrop, can_fail, runs_on, slice_score
from replay_trainer.evaluate.suite import EncodedSlice, Scores, Suite
from replay_trainer.report.findings import Example, SliceResult, judged
from replay_trainer.report.report import Report

EXAMPLES_PER_SLICE = 3


def suite_budgets(max_drop: Budgeted, suite: Suite) -> Budgets:
    units, targets = (
        {name: ready.unit for name, ready in suite.slices.items() if ready.is_target is side} for side in (False, True)
    )
    return assign_budgets(max_drop, units, targets)


def check_base_scores(scores: dict[str, Scores]) -> None:
    for name, found in scores.items():
        if not all(map(math.isfinite, found.values)):
            raise ValueError(f"The base model's score on the slice {name!r} is not finite. Try a wider dtype.")


def paired_report(
    suite: Suite,
    base: dict[str, Scores],
    tuned: dict[str, Scores],
    budgets: Budgets,
    replay_sources: Collection[str] | None,
) -> Report:
    """The slices, with targets last, and each unit's mean."""
    slices: dict[str, SliceResult] = {}
    drops: dict[str, dict[str, Drop]] = {}
    replayed = None if replay_sources is None else {name.casefold() for name in replay_sources}
    is_suite_cut_off = _is_cut_off_throughout(suite, base)
    for ready in sorted(suite.slices.values(), key=lambda ready: ready.is_target):
        name, (ready, before, after, unanswered) = ready.name, _answered(ready, base[ready.name], tuned[ready.name])
        paired = ready.paired(before, after)
        start, score = (slice_score(side.values, side.weights, ready.unit) for side in (before, after))
        result = replace(
            _judged(paired, ready.metric, start, score, len(ready.items), budgets.slices.get(name)),
            is_target=ready.is_target,
            repeats=len(ready.items) - paired.items,
            base_cut_short=before.cut_short,
            tuned_cut_short=after.cut_short,
            base_never_answered=_has_nothing_right(ready, before)
            and (is_suite_cut_off if ready.suite else before.cut_short >= len(ready.items)),
            has_replay=None if replayed is None else name.casefold() in replayed,
            changed=fmean(map(ne, before.outputs, after.outputs)) if ready.unit == "drift" else None,
            unanswered=unanswered,
            incomplete=dict(Counter(_by_side(base[name].incomplete, tuned[name].incomplete))),
            examples=_broken_items(ready, before, after),
        )
        result = _with_endings(_doubted(result, [result]), ready, before, after)
        # A broken model passes no gate, whichever slice shows it.
        is_broken = not math.isfinite(paired.drop) or (budgets and result.runs_on and not ready.is_target)
        slices[name] = replace(result, verdict="fail", items_to_decide=None) if is_broken else result
        if not ready.is_target:
            drops.setdefault(ready.unit, {})[name] = paired
    overall = {}
    for unit, own in drops.items():
        base_mean, mean = (fmean(getattr(slices[name], side) for name in own) for side in ("base", "score"))
        items = sum(slices[name].n for name in own)
        result = _judged(MeanDrop(list(own.values())), "mean", base_mean, mean, items, budgets.overall.get(unit))
        overall[unit] = _doubted(result, [slices[name] for name in own])
    return Report(slices=slices, overall=overall)


def _has_nothing_right(ready: EncodedSlice, base: Scores) -> bool:
    """An error rate does not say, so there it is enough that the answers were cut off."""
    return not ready.is_target and ready.unit != "drift" and (ready.unit == "error_rate" or not any(base.values))


def _is_cut_off_throughout(suite: Suite, base: dict[str, Scores]) -> bool:
    """Whether the base model wrote whole answers to a built-in suite, and ended none, as when it is still thinking.

    A small model may ramble on one slice, which the others then make up for.
    """
    endings = [ending for name, ready in suite.slices.items() if ready.suite for ending in base[name].endings]
    should_end, ended = (sum(ending[at] for ending in endings) for at in (0, 1))
    return not suite.gives_openings and should_end > 0 and ended == 0


def from_start(
    suite: Suite, base: dict[str, Scores], start: dict[str, Scores], tuned: dict[str, Scores], budgets: Budgets
) -> dict[str, SliceResult]:
    """The drops from the model that a run started from, by the names that `max_drop` gives them.

    A result keeps its budget only where that model beats the base. Elsewhere the drop from the base is the larger.
    """
    if all(start[name].values == base[name].values for name in base):
        return {}
    earlier = judged(paired_report(suite, base, start, budgets, None))
    results = {}
    for name, found in judged(paired_report(suite, start, tuned, budgets, None)).items():
        if not earlier[name].drop < 0:
            found = replace(found, verdict=None, max_drop=None, max_drop_percent=None, items_to_decide=None)
        if found.unit != "drift":  # It is measured from the base, whichever model is scored.
            results[name] = replace(found, examples=[])
    return results


def limits_of(suite: Suite, base: dict[str, Scores], budgets: Budgets) -> dict[str, float]:
    """The budgets that can be missed, in their units."""
    results = judged(paired_report(suite, base, base, budgets, None))
    return {name: found.max_drop for name, found in results.items() if found.verdict and found.max_drop is not None}


def _answered(
    ready: EncodedSlice, before: Scores, after: Scores
) -> tuple[EncodedSlice, Scores, Scores, dict[str, int]]:
    """The items that both models answered, and the number of the others by cause."""
    if not (before.failures or after.failures):
        return ready, before, after, {}
    only_base = {at: cause for at, cause in before.failures.items() if at not in after.failures}
    counts = dict(Counter(_by_side(only_base, after.failures)))
    kept = [at for at in range(len(ready.items)) if at not in before.failures and at not in after.failures]
    if not kept:
        raise ValueError(f"The server answered no item of the slice {ready.name!r}: {counts}.")
    return ready.only(kept), before.only(kept), after.only(kept), counts


def _by_side(base: dict[int, str], tuned: dict[int, str]) -> list[str]:
    """Each item's cause, with the model that it is about."""
    return [f"{cause} ({side})" for side, own in (("base", base), ("tuned", tuned)) for cause in own.values()]


def _doubted(result: SliceResult, slices: list[SliceResult]) -> SliceResult:
    """A broken model may be why a server gave no answer. So a pass must hold even if each such item was lost."""
    shares = [(lost := sum(found.unanswered.values())) / (lost + found.n) for found in slices]
    if not any(shares) or result.max_drop is None or result.verdict not in ("pass", None):
        return result
    could_lose = 100 * fmean(shares) if result.unit == "accuracy" else math.inf
    top = result.high if result.verdict else result.base
    return result if top + could_lose <= result.max_drop else replace(result, verdict="inconclusive")


def _judged(drop: Drop, metric: str, base: float, score: float, items: int, budget: Budget | None) -> SliceResult:
    low, high = drop.interval()
    result = SliceResult(
        metric=metric, unit=drop.unit, base=base, score=score, drop=drop.drop, low=low, high=high, n=items
    )
    if budget is None:
        return result
    most = budget.on(base)
    verdict = drop.verdict(most) if can_fail(drop.unit, base, most) else None
    return replace(
        result,
        verdict=verdict,
        max_drop=most,
        max_drop_percent=budget.amount if budget.is_relative else None,
        items_to_decide=drop.items_to_decide(most) if verdict == "inconclusive" else None,
    )


def _with_endings(result: SliceResult, ready: EncodedSlice, before: Scores, after: Scores) -> SliceResult:
    distinct = {key: index for index, key in enumerate(ready.keys)}.values()
    old: Sequence[float]
    new: Sequence[float]
    old, new = (
        [sum(side.endings[i][at] for i in distinct if side.endings) for at in range(3)] for side in (before, after)
    )
    if not before.endings and ready.generates:  # Scores that the first release stored have only this count.
        old, new = ([result.n, *[result.n - side.cut_short] * 2] for side in (before, after))
    elif not before.endings and new[0]:
        return replace(result, turns=int(new[0]), base_ended=None, tuned_ended=int(new[1]))
    if not (turns := int(max(old[0], new[0]))):
        return result
    # An answer that never ends is as lost as a wrong one.
    points = result.max_drop if ready.generates and ready.unit != "drift" else None
    return replace(
        result,
        turns=turns,
        base_ended=int(old[1]),
        tuned_ended=int(new[1]),
        base_end_chance=old[2] / turns,
        tuned_end_chance=new[2] / turns if math.isfinite(new[2]) else 0.0,
        runs_on=any(runs_on(turns, old[at], new[at], points) for at in (1, 2)),
    )


def _broken_items(ready: EncodedSlice, before: Scores, after: Scores) -> list[Example]:
    if ready.unit == "loss" or ready.is_target:
        return []
    old, new = (
        [value / weight if weight else 1 for value, weight in zip(side.values, side.weights, strict=True)]
        for side in (before, after)
    )
    pairs = zip(old, new, strict=True) if ready.unit == "accuracy" else zip(new, old, strict=True)
    lost = {index: a - b for index, (a, b) in enumerate(pairs) if a > b}
    worst = sorted(lost, key=lambda index: -lost[index])[:EXAMPLES_PER_SLICE]
    if ready.unit == "drift":
        changed = (index for index in lost if before.outputs[index] != after.outputs[index])
        worst = sorted(changed, key=lambda index: -lost[index])[:EXAMPLES_PER_SLICE]
    base, tuned = (scores.outputs or ["(not kept)"] * len(scores.values) for scores in (before, after))
    return [Example(ready.items[i].prompt, ready.items[i].expected, base[i], tuned[i]) for i in worst]
