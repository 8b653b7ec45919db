"""Predicts whether a candidate will stay within `max_drop`, from validation items that the report does not use."""

from dataclasses import replace

import torch

from replay_trainer.config.values import Budgeted
from replay_trainer.distributed import Ranks
from replay_trainer.evaluate.budgets import Budgets
from replay_trainer.evaluate.item_maker import ItemMaker
from replay_trainer.evaluate.pairing import budget_limits, check_base_scores, paired_report, suite_budgets
from replay_trainer.evaluate.slices import Slice
from replay_trainer.evaluate.suite import Scores, Suite
from replay_trainer.evaluate.validation import ValidationItems
from replay_trainer.inference.runner import Runner


class BudgetCheck:
    """Sets validation items aside, and scores candidates on them.

    The standard suite has validation items of its own. Any other slice with a budget gives up a third of its items.

    Attributes:
        full_suite: All the items, before any are set aside.
        budgets: `max_drop`, for each slice.
        reported: The slices for the report, without the validation items.
    """

    def __init__(
        self, slices: list[Slice], maker: ItemMaker, max_drop: Budgeted, batch_size: int, scope: str | None
    ) -> None:
        self.full_suite = Suite(slices, maker, scope)
        self.budgets: Budgets = Budgets() if max_drop is None else suite_budgets(max_drop, self.full_suite)
        self._batch_size = batch_size
        self._items = ValidationItems(self.full_suite, maker, self.budgets, [], "A repair with max_drop chooses")
        self._suite = self._items.suite
        self.reported = [self._without_validation_items(original) for original in slices]

    def _without_validation_items(self, original: Slice) -> Slice:
        name = original.data.name
        remaining = self._items.reported.get(name)
        if remaining is None or remaining is self.full_suite.slices[name]:
            return original
        return replace(original, data=replace(original.data, rows=remaining.rows, lines=None))

    def _scores(self, model: torch.nn.Module, suite: Suite, ranks: Ranks) -> dict[str, Scores]:
        runner = Runner(model, suite.encoder, self._batch_size, ranks)
        return suite.judge(runner.answer(suite.requests, drafts=suite.drafts))

    def score_base(self, model: torch.nn.Module, ranks: Ranks) -> None:
        """Score the base model on the validation items. Call this before `passes`."""
        self._base_scores = self._scores(model, self._suite, ranks)
        check_base_scores(self._base_scores)

    def passes(self, model: torch.nn.Module, ranks: Ranks) -> bool:
        """Return whether the model should pass every budget in the report, and its health checks."""
        scores = self._scores(model, self._suite.following(self._base_scores), ranks)
        limits = budget_limits(self._suite, self._base_scores, self.budgets)
        predictions = self._items.predict(self._base_scores, scores)
        # The reported items are scored only once, so the validation items must pass by their own interval too.
        upper_bounds = {
            name: max(prediction.upper_bound, prediction.drop.interval()[1]) for name, prediction in predictions.items()
        }
        report = paired_report(self._suite, self._base_scores, scores, self.budgets, None)
        is_unhealthy = any(check.verdict == "fail" for check in report.health)
        if is_unhealthy or any(result.runs_on for result in report.slices.values()):
            return False
        return all(upper_bounds[name] <= limit for name, limit in limits.items())
