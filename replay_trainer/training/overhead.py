"""Times the work that protection adds to a run's steps."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from replay_trainer.training.backend import TrainerBackend

# An accelerator must finish its queue to be timed, so only one step in this many is.
_STEPS_PER_TIMED_STEP = 10


class Overhead:
    """Adds up the `seconds` of the blocks that it is asked to time."""

    def __init__(self, backend: TrainerBackend) -> None:
        self._backend = backend
        self.seconds = 0.0

    @contextmanager
    def timing(self, repeats: float = 1) -> Iterator[None]:
        """Time a block, and count it so many times."""
        started = self._now()
        yield
        self.seconds += repeats * (self._now() - started)

    @contextmanager
    def timing_pass(self, share: float = 1) -> Iterator[None]:
        """Time a block that runs in every step, and count that share of it."""
        every = 1 if self._backend.args.device.type == "cpu" else _STEPS_PER_TIMED_STEP
        if self._backend.trainer.state.global_step % every == every // 2:
            with self.timing(every * share):
                yield
        else:
            yield

    def _now(self) -> float:
        if torch.accelerator.is_available() and self._backend.args.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()
