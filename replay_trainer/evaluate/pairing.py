"""Two models' scores on one suite, judged against the budget."""

import math
from collections.abc import Collection

from replay_trainer.config import NumbersByName, numbers_by_name
from replay_trainer.evaluate.report import Example, SliceResult
from replay_trainer.evaluate.statistics import UNITS, PairedDrop, slice_score
from replay_trainer.evaluate.suite import ReadySlice, Scores, Suite

EXAMPLES_PER_SLICE = 3


def slice_budgets(max_drop: NumbersByName, suite: Suite) -> dict[str, float]:
    """The budget of each slice that has one. A target has none."""
    budget = numbers_by_name("max_drop", max_drop)
    units = {name: ready.unit for name, ready in suite.slices.items() if not ready.is_target}
    if budget is None:
        return {}
    if not isinstance(budget, dict):
        if len(set(units.values())) > 1:
            raise ValueError("max_drop is one number, but the slices have two units. Give 'loss=0.05,accuracy=2'.")
        budget = dict.fromkeys(UNITS, budget)
    for key in budget.keys() - units.keys() - UNITS.keys():
        cause = "is a target, which never counts as forgetting" if key in suite.slices else "is not a slice or a unit"
        raise ValueError(f"max_drop names {key!r}, which {cause}. Choose from {[*units, *UNITS]}.")
    found = {name: budget.get(name, budget.get(unit)) for name, unit in units.items()}
    budgets = {name: value for name, value in found.items() if value is not None}
    if not budgets:
        raise ValueError(f"max_drop applies to no slice. The slices that can have a budget, and their units: {units}.")
    return budgets


def check_base_scores(scores: dict[str, Scores]) -> None:
    for name, found in scores.items():
        if not all(map(math.isfinite, found.values)):
            raise ValueError(f"The base model's score on the slice {name!r} is not finite. Try a wider dtype.")


def paired_results(
    suite: Suite,
    base: dict[str, Scores],
    tuned: dict[str, Scores],
    budgets: dict[str, float],
    replay_sources: Collection[str] | None,
) -> dict[str, SliceResult]:
    """Targets come last."""
    results = {}
    replayed = None if replay_sources is None else {name.casefold() for name in replay_sources}
    for ready in sorted(suite.slices.values(), key=lambda ready: ready.is_target):
        before, after, budget = base[ready.name], tuned[ready.name], budgets.get(ready.name)
        paired = PairedDrop.of(before.values, after.values, before.weights, ready.unit, ready.documents)
        low, high = paired.interval()
        verdict = None if budget is None else paired.verdict(budget)
        if budgets and math.isnan(paired.drop):  # A broken model passes no gate, whichever slice shows it.
            verdict = "fail"
        results[ready.name] = SliceResult(
            metric=ready.metric,
            unit=ready.unit,
            base=slice_score(before.values, before.weights, ready.unit),
            score=slice_score(after.values, after.weights, ready.unit),
            drop=paired.drop,
            low=low,
            high=high,
            n=paired.items,
            verdict=verdict,
            max_drop=budget,
            is_target=ready.is_target,
            items_to_decide=paired.items_to_decide(budgets[ready.name]) if verdict == "inconclusive" else None,
            base_cut_short=before.cut_short,
            tuned_cut_short=after.cut_short,
            has_replay=None if replayed is None else ready.name.casefold() in replayed,
            examples=_broken_items(ready, before, after),
        )
    return results


def _broken_items(ready: ReadySlice, before: Scores, after: Scores) -> list[Example]:
    if ready.unit == "loss" or ready.is_target:
        return []
    lost = {index: a - b for index, (a, b) in enumerate(zip(before.values, after.values, strict=True)) if a > b}
    worst = sorted(lost, key=lambda index: -lost[index])[:EXAMPLES_PER_SLICE]
    base, tuned = (scores.outputs or ["(not kept)"] * len(scores.values) for scores in (before, after))
    return [Example(ready.items[i].prompt, ready.items[i].expected, base[i], tuned[i]) for i in worst]
