"""Divides a repair's training into rounds, and after each decides whether and how to go on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch

from replay_trainer.distributed import named_weights
from replay_trainer.distributed.copies import readers
from replay_trainer.methods.context import Context
from replay_trainer.methods.step_size.method import ScaleSteps
from replay_trainer.repairing.models import RepairModels
from replay_trainer.repairing.progress import Candidate, Progress
from replay_trainer.repairing.saving import save_weights

ROUND_STEPS = 16
MOST_ROUNDS = 6
_WARMUP_STEPS = 2
_RATE_DECAY = 0.8  # The factor on the highest learning rate from one round to the next.
_KL_CHANGE = 2.0  # What the KL weight is multiplied or divided by after a round.
_ENOUGH_REMOVED = 0.95  # Of the tuned model's forgetting.
_LEAST_FALL = 0.1  # Forgetting has stopped falling if a round removes a smaller share of what was left.


@dataclass(frozen=True)
class Schedule:
    """The steps at which rounds end. With `stops_early`, a repair ends once further rounds would add little."""

    ends: Sequence[int]
    stops_early: bool

    @classmethod
    def of(cls, steps: int | None) -> "Schedule":
        """Return the schedule for the user's `distill_steps`."""
        total = steps or ROUND_STEPS * MOST_ROUNDS
        rounds = min(max(total // ROUND_STEPS, 1), MOST_ROUNDS)
        return cls([total * number // rounds for number in range(1, rounds + 1)], stops_early=steps is None)

    def rate_factor(self, step: int) -> float:
        """Return the factor on the learning rate. In each round it rises briefly, and then falls towards 0."""
        number, (start, end) = next(pair for pair in enumerate(pairwise([0, *self.ends])) if step < pair[1][1])
        warmup = min(_WARMUP_STEPS, end - start)
        return _RATE_DECAY**number * min((step - start + 1) / warmup, (end - step) / (end - start - warmup + 1))


def kl_factor(progress: Progress) -> float:
    """Return the factor on the old rows' KL. It rises while there is gain to spare or the budget is missed.

    It falls while the gain is short, except after the first round, in which the gain usually dips and then returns.
    """
    factor = 1.0
    for number, candidate in enumerate(candidate for candidate in progress.candidates if candidate.steps):
        if progress.has_budget or candidate.kept > progress.keep_gain:
            factor *= _KL_CHANGE
        elif number and not candidate.keeps_gain:
            factor /= _KL_CHANGE
    return factor


def is_done(progress: Progress, schedule: Schedule) -> bool:
    """Return whether the last round was the final one."""
    tuned, *_, last = progress.candidates
    if last.is_within_budget or last.steps >= schedule.ends[-1]:
        return True
    if progress.has_budget or not (schedule.stops_early and last.keeps_gain):
        return False
    least_before = min(candidate.forgetting for candidate in progress.candidates[:-1] if candidate.keeps_gain)
    return (
        last.forgetting <= (1 - _ENOUGH_REMOVED) * tuned.forgetting
        or last.forgetting > (1 - _LEAST_FALL) * least_before
    )


class Rounds(ScaleSteps):
    """Sets the learning rate and the KL weight, and measures the model at the end of each round.

    A round starts from weights as they would be saved, and with a new optimizer. So the saved weights are all that an
    interrupted repair needs in order to end as it would have.

    Args:
        strength: The λ of the filter that came before, or 0.
        on_step: Is called after each step.
    """

    name = "repair"
    needs = ("mixer",)

    def __init__(
        self,
        models: RepairModels,
        progress: Progress,
        schedule: Schedule,
        strength: float,
        on_step: Callable[[], object],
    ) -> None:
        super().__init__(1.0)
        self.first_step = progress.candidates[-1].steps
        self._models = models
        self._progress = progress
        self._schedule = schedule
        self._strength = strength
        self._on_step = on_step

    @property
    def _step(self) -> int:
        return self.first_step + self.context.state.global_step

    def setup(self, context: Context) -> None:
        super().setup(context)
        self.context = context
        self._start_round()

    def _start_round(self) -> None:
        context = self.context
        context.mixer.scale_kl(self.name, dict.fromkeys(context.mixer.kl_weights(), kl_factor(self._progress)))
        for optimizer in context.optimizers:
            optimizer.state.clear()
        torch.manual_seed(context.args.seed + self._step)

    def on_step_begin(self) -> None:
        self.scale = self._schedule.rate_factor(self._step)

    def on_step_end(self) -> None:
        self._on_step()
        if self._step not in self._schedule.ends:
            return
        context = self.context
        self._round_weights()
        save = partial(save_weights, self._models, readers(context.model), ranks=context.ranks)
        self._progress.add(self._measure(), save)
        if is_done(self._progress, self._schedule):
            context.backend.trainer.control.should_training_stop = True
        else:
            self._start_round()

    def _measure(self) -> Candidate:
        engine = self.context.backend.engine
        with engine.autocast():
            candidate = self._progress.measure(self._models.runner(self.context.model), self._strength, self._step)
        engine.drop_prefetched()
        return candidate

    @torch.no_grad()
    def _round_weights(self) -> None:
        """Round the weights to the dtypes that they are saved in."""
        dtypes = {name: weight.dtype for name, weight in named_weights(self._models.tuned)}
        for shard in self.context.shards:
            shard.weights.copy_(shard.weights.to(dtypes[shard.name]))
        self.context.write_shards()
