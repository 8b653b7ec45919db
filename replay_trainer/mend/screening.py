"""Whether a candidate will keep `max_drop`, foretold by items that the report does not use."""

import copy
import math
from dataclasses import replace

import torch

from replay_trainer.config.values import Budgeted
from replay_trainer.distributed import Ranks
from replay_trainer.evaluate.budgets import Budgets
from replay_trainer.evaluate.items import ItemMaker
from replay_trainer.evaluate.pairing import check_base_scores, limits_of, paired_report, suite_budgets
from replay_trainer.evaluate.questions import is_standard, validation_twin
from replay_trainer.evaluate.slices import Slice
from replay_trainer.evaluate.suite import ReadySlice, Scores, Suite
from replay_trainer.methods.budget.rule import expected_top
from replay_trainer.methods.budget.splitting import documents_of, split_slice
from replay_trainer.methods.budget.steering import budgeted_drops
from replay_trainer.scoring.runner import Runner


class Screen:
    """`reported` are the slices that are left. The standard suite has validation items, and others give up a third."""

    def __init__(self, slices: list[Slice], maker: ItemMaker, max_drop: Budgeted, batch_size: int) -> None:
        self.whole, self._batch_size = Suite(slices, maker), batch_size
        self.budgets: Budgets = suite_budgets(max_drop, self.whole)
        self._suite, left = copy.copy(self.whole), dict(self.whole.slices)
        self._suite.slices = {}
        for name, ready in self.whole.slices.items():
            budget = self.budgets.slices.get(name)
            if budget is None and (ready.is_target or ready.unit not in self.budgets.overall):
                continue
            if is_standard(ready.suite) and (twin := validation_twin(ready.settings.data)):
                self._suite.slices[name] = ReadySlice(replace(ready.settings, data=twin), maker)
            else:
                most = budget.on(100) if budget else math.inf
                self._suite.slices[name], left[name] = split_slice(ready, most, "A repair with max_drop chooses")
        self._documents = {name: len(documents_of(ready)) for name, ready in left.items()}
        split = {name: ready for name, ready in left.items() if ready is not self.whole.slices[name]}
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
        limits = limits_of(self._suite, self._base, self.budgets)
        drops = budgeted_drops(self._suite, self._base, now, self._documents, self.budgets)
        # There is no second look at the reported items, so these must pass by their own interval too.
        tops = {name: max(expected_top(*found), found[0].interval()[1]) for name, found in drops.items()}
        runs_on = any(
            one.runs_on for one in paired_report(self._suite, self._base, now, self.budgets, None).slices.values()
        )
        return not runs_on and all(tops[name] <= most for name, most in limits.items())
