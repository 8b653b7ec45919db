"""Whether a candidate will keep `max_drop`, foretold by items that the report does not use."""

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
    """`reported` are the slices that are left. The standard suite has validation items, and others give up a third."""

    def __init__(self, slices: list[Slice], maker: ItemMaker, max_drop: Budgeted, batch_size: int) -> None:
        self.whole, self._batch_size = Suite(slices, maker), batch_size
        self.budgets: Budgets = suite_budgets(max_drop, self.whole)
        self._items = ValidationItems(self.whole, maker, self.budgets, [], "A repair with max_drop chooses")
        self._suite = self._items.suite
        split = {name: left for name, left in self._items.reported.items() if left is not self.whole.slices[name]}
        self.reported = [
            replace(own, data=replace(own.data, rows=split[own.data.name].rows, lines=None))
            if own.data.name in split
            else own
            for own in slices
        ]

    def _scores(self, model: torch.nn.Module, suite: Suite) -> dict[str, Scores]:
        return suite.judge(Runner(model, suite.encoder, self._batch_size, Ranks()).answer(suite.requests))

    def score_base(self, model: torch.nn.Module) -> None:
        self._base = self._scores(model, self._suite)
        check_base_scores(self._base)

    def passes(self, model: torch.nn.Module) -> bool:
        now = self._scores(model, self._suite.following(self._base))
        limits = budget_limits(self._suite, self._base, self.budgets)
        predictions = self._items.predict(self._base, now)
        # There is no second look at the reported items, so these must pass by their own interval too.
        tops = {name: max(found.upper_bound, found.drop.interval()[1]) for name, found in predictions.items()}
        runs_on = any(
            one.runs_on for one in paired_report(self._suite, self._base, now, self.budgets, None).slices.values()
        )
        return not runs_on and all(tops[name] <= most for name, most in limits.items())
