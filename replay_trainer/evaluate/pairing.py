"""Pairs two models' scores on one suite, and judges the drops against the budgets."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from operator import ne
from statistics import fmean

from replay_trainer.config import Budgeted
from replay_trainer.evaluate.budgets import Budget, Budgets, assign_budgets
from replay_trainer.evaluate.health import health_checks
from replay_trainer.evaluate.standard_suite import LIKELIHOOD
from replay_trainer.evaluate.statistics import Drop, MeanDrop, can_fail, slice_score, stopped_ending_turns
from replay_trainer.evaluate.suite import EncodedSlice, Scores, Suite
from replay_trainer.report.findings import Example, SliceResult, results_by_budget_name
from replay_trainer.report.report import Report

EXAMPLES_PER_SLICE = 3
# The standard suite's default budgets in points, for each slice and for their mean, by the fewest items in a slice that
# can confirm them.
_SUITE_BUDGETS = {200: (20, 5), 50: (25, 7), 10: (35, 10), 0: (75, 20)}
_BENCHMARK_BUDGET = 10


def suite_budgets(max_drop: Budgeted, suite: Suite) -> Budgets:
    """Return the budgets that `max_drop` sets for a suite's slices or, if it is None, the default budgets."""
    if max_drop is None:
        return _default_budgets(suite)
    units = {name: encoded.unit for name, encoded in suite.slices.items() if not encoded.is_target}
    targets = {name: encoded.unit for name, encoded in suite.slices.items() if encoded.is_target}
    return assign_budgets(max_drop, units, targets)


def _default_budgets(suite: Suite) -> Budgets:
    """Return budgets for the standard suite and the public benchmarks. The user's own slices get none."""
    budgets = Budgets(is_default=True)
    for name, encoded in suite.slices.items():
        if encoded.is_target:
            continue
        if encoded.benchmark:
            budgets.slices[name] = Budget(_BENCHMARK_BUDGET)
        elif encoded.suite:
            for_slice, overall = next(pair for items, pair in _SUITE_BUDGETS.items() if len(encoded.items) >= items)
            budgets.slices[name] = Budget(for_slice)
            budgets.overall["accuracy"] = Budget(overall)
    return budgets


def check_base_scores(scores: dict[str, Scores]) -> None:
    """Raise if any of the base model's scores is NaN or infinite."""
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
    """Return a report with each slice's result, targets last, and the mean over the slices of each unit.

    Args:
        suite: The slices that were scored.
        base, tuned: Each model's scores, by slice name.
        budgets: The budgets to judge the drops against.
        replay_sources: The names of the replay sources, or None if they are not known.
    """
    slices: dict[str, SliceResult] = {}
    drops_by_unit: dict[str, dict[str, Drop]] = {}
    replayed = None if replay_sources is None else {name.casefold() for name in replay_sources}
    in_mean = suite.slices_in_mean(base)
    if budgets.is_default and budgets.overall:
        in_mean = [name for name in in_mean if suite.slices[name].suite or suite.slices[name].unit != "accuracy"]
    is_suite_cut_off = _base_ended_no_suite_answer(suite, base)
    for whole in sorted(suite.slices.values(), key=lambda encoded: encoded.is_target):
        name = whole.name
        encoded, before, after, unanswered = _without_failed_items(whole, base[name], tuned[name])
        paired = encoded.paired(before, after)
        base_score = slice_score(before.values, before.weights, encoded.unit)
        score = slice_score(after.values, after.weights, encoded.unit)
        is_cut_off = is_suite_cut_off if encoded.suite else before.cut_short >= len(encoded.items)
        result = replace(
            _slice_result(paired, encoded.metric, base_score, score, len(encoded.items), budgets.slices.get(name)),
            is_target=encoded.is_target,
            is_in_mean=name in in_mean,
            benchmark=encoded.benchmark,
            repeats=len(encoded.items) - paired.items,
            base_cut_short=before.cut_short,
            tuned_cut_short=after.cut_short,
            base_never_answered=_base_has_no_correct_answer(encoded, before) and is_cut_off,
            has_replay=None if replayed is None else name.casefold() in replayed,
            changed=fmean(map(ne, before.outputs, after.outputs)) if encoded.unit == "drift" else None,
            unanswered=unanswered,
            incomplete=_count_causes(base[name].incomplete, tuned[name].incomplete),
            examples=_worst_examples(encoded, before, after),
        )
        result = _allow_for_failed_items(result, [result])
        result = _with_endings(result, encoded, before, after)
        # A broken model fails, even if the slice that shows it has no budget.
        if not math.isfinite(paired.drop) or (budgets and result.runs_on and not encoded.is_target):
            result = replace(result, verdict="fail", items_to_decide=None)
        slices[name] = result
        if name in in_mean:
            drops_by_unit.setdefault(encoded.unit, {})[name] = paired

    overall = {}
    for unit, drops in drops_by_unit.items():
        results = [slices[name] for name in drops]
        mean = _slice_result(
            MeanDrop(list(drops.values())),
            "mean",
            base=fmean(result.base for result in results),
            score=fmean(result.score for result in results),
            items=sum(result.n for result in results),
            budget=budgets.overall.get(unit),
        )
        overall[unit] = _allow_for_failed_items(mean, results)
    return Report(slices=slices, overall=overall, health=health_checks(suite, base, tuned))


def _base_has_no_correct_answer(encoded: EncodedSlice, base: Scores) -> bool:
    """Return whether the base model scored 0 on every item of a retention slice.

    An error rate cannot show that, so it always gives True, and the caller's test for cut-off answers decides.
    """
    if encoded.is_target or encoded.unit == "drift":
        return False
    return encoded.unit == "error_rate" or not any(base.values)


def _base_ended_no_suite_answer(suite: Suite, base: dict[str, Scores]) -> bool:
    """Return whether the base model generated whole answers to a built-in suite and hit the token limit on all.

    That happens when a thinking model is still thinking. The test covers the whole suite, because a small model may
    hit the limit throughout one slice and still be measurable on the others.
    """
    generated = (name for name, encoded in suite.slices.items() if encoded.suite and encoded.generates)
    endings = [ending for name in generated for ending in base[name].endings]
    turns, ended, _ = _sum_endings(endings)
    return turns > 0 and ended == 0


def _sum_endings(endings: list[list[float]]) -> list[float]:
    """Return the totals of the three columns of `Scores.endings`."""
    return [sum(ending[column] for ending in endings) for column in range(3)]


def from_start(
    suite: Suite, base: dict[str, Scores], start: dict[str, Scores], tuned: dict[str, Scores], budgets: Budgets
) -> dict[str, SliceResult]:
    """Return the drops from the model that a run started from, keyed by the names that `max_drop` uses.

    A result keeps its budget only where the starting model beats the base. Elsewhere the drop from the base is larger.
    """
    if all(start[name].values == base[name].values for name in base):
        return {}
    earlier = results_by_budget_name(paired_report(suite, base, start, budgets, None))
    results = {}
    for name, found in results_by_budget_name(paired_report(suite, start, tuned, budgets, None)).items():
        if not earlier[name].drop < 0:
            found = replace(found, verdict=None, max_drop=None, max_drop_percent=None, items_to_decide=None)
        if found.unit != "drift":  # Drift is always measured from the base model.
            results[name] = replace(found, examples=[])
    return results


def budget_limits(suite: Suite, base: dict[str, Scores], budgets: Budgets) -> dict[str, float]:
    """Return each budget that a model could exceed, in its slice's unit, keyed by the names that `max_drop` uses."""
    results = results_by_budget_name(paired_report(suite, base, base, budgets, None))
    return {name: found.max_drop for name, found in results.items() if found.verdict and found.max_drop is not None}


def _without_failed_items(
    encoded: EncodedSlice, before: Scores, after: Scores
) -> tuple[EncodedSlice, Scores, Scores, dict[str, int]]:
    """Return the slice and both scores without the items that a server failed on, and their count by cause."""
    if not (before.failures or after.failures):
        return encoded, before, after, {}
    only_base = {index: cause for index, cause in before.failures.items() if index not in after.failures}
    counts = _count_causes(only_base, after.failures)
    failed = before.failures.keys() | after.failures.keys()
    kept = [index for index in range(len(encoded.items)) if index not in failed]
    if not kept:
        raise ValueError(f"The server answered no item of the slice {encoded.name!r}: {counts}.")
    return encoded.only(kept), before.only(kept), after.only(kept), counts


def _count_causes(base: dict[int, str], tuned: dict[int, str]) -> dict[str, int]:
    """Count the items by cause and model, under keys of the form "cause (base)" and "cause (tuned)"."""
    counts = Counter(f"{cause} (base)" for cause in base.values())
    counts.update(f"{cause} (tuned)" for cause in tuned.values())
    return dict(counts)


def _allow_for_failed_items(result: SliceResult, slices: list[SliceResult]) -> SliceResult:
    """Return `result`, made inconclusive unless it would pass with every unanswered item of `slices` lost.

    A broken model may be the reason why a server gave no answer.
    """
    failed_shares = []
    for part in slices:
        failed = sum(part.unanswered.values())
        failed_shares.append(failed / (failed + part.n))
    if not any(failed_shares) or result.max_drop is None or result.verdict not in ("pass", None):
        return result
    could_lose = 100 * fmean(failed_shares) if result.unit == "accuracy" else math.inf
    upper_bound = result.high if result.verdict else result.base
    return result if upper_bound + could_lose <= result.max_drop else replace(result, verdict="inconclusive")


def _slice_result(drop: Drop, metric: str, base: float, score: float, items: int, budget: Budget | None) -> SliceResult:
    """Return the result for a drop, with its interval and, if there is a budget, its verdict."""
    low, high = drop.interval()
    result = SliceResult(
        metric=metric, unit=drop.unit, base=base, score=score, drop=drop.drop, low=low, high=high, n=items
    )
    if budget is None:
        return result
    max_drop = budget.on(base)
    verdict = drop.verdict(max_drop) if can_fail(drop.unit, base, max_drop) else None
    return replace(
        result,
        verdict=verdict,
        max_drop=max_drop,
        max_drop_percent=budget.amount if budget.is_relative else None,
        items_to_decide=drop.items_to_decide(max_drop) if verdict == "inconclusive" else None,
    )


def _with_endings(result: SliceResult, encoded: EncodedSlice, before: Scores, after: Scores) -> SliceResult:
    """Return `result` with how often each model ended its turn, and whether the tuned model has stopped doing so."""
    distinct = {key: index for index, key in enumerate(encoded.keys)}.values()

    def totals(scores: Scores) -> list[float]:
        return _sum_endings([scores.endings[index] for index in distinct] if scores.endings else [])

    base_turns, base_ended, base_probability = totals(before)
    tuned_turns, tuned_ended, tuned_probability = totals(after)
    if not before.endings and encoded.generates:  # Scores stored by the first release have only `cut_short`.
        base_turns = tuned_turns = result.n
        base_ended = base_probability = result.n - before.cut_short
        tuned_ended = tuned_probability = result.n - after.cut_short
    elif not before.endings and tuned_turns:
        return replace(result, turns=int(tuned_turns), base_ended=None, tuned_ended=int(tuned_ended))
    turns = int(max(base_turns, tuned_turns))
    if not turns:
        return result
    if encoded.suite:  # The health checks judge the suite's endings together.
        return replace(result, turns=turns, base_ended=int(base_ended), tuned_ended=int(tuned_ended))
    # An answer that never ends counts against the budget like a wrong one.
    points = result.max_drop if encoded.generates and encoded.unit != "drift" else None
    return replace(
        result,
        turns=turns,
        base_ended=int(base_ended),
        tuned_ended=int(tuned_ended),
        base_end_chance=base_probability / turns,
        tuned_end_chance=tuned_probability / turns if math.isfinite(tuned_probability) else 0.0,
        runs_on=stopped_ending_turns(turns, base_ended, tuned_ended, points)
        or stopped_ending_turns(turns, base_probability, tuned_probability, points),
    )


def _worst_examples(encoded: EncodedSlice, before: Scores, after: Scores) -> list[Example]:
    """Return the few items whose scores got worse by the most."""
    if encoded.unit == "loss" or encoded.metric == LIKELIHOOD or encoded.is_target:
        return []
    drops = {}
    for index, (old, new) in enumerate(zip(_item_scores(before), _item_scores(after), strict=True)):
        drop = old - new if encoded.unit == "accuracy" else new - old
        if not drop <= 0:
            drops[index] = math.inf if math.isnan(drop) else drop
    if encoded.unit == "drift":
        drops = {index: drop for index, drop in drops.items() if before.outputs[index] != after.outputs[index]}
    worst = sorted(drops, key=lambda index: -drops[index])[:EXAMPLES_PER_SLICE]
    items = encoded.items
    return [Example(items[i].prompt, items[i].expected, before.shown(i), after.shown(i)) for i in worst]


def _item_scores(scores: Scores) -> list[float]:
    return [value / weight if weight else 1 for value, weight in zip(scores.values, scores.weights, strict=True)]
