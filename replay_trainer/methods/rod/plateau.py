"""The specialist's learning rate: warm-up, constant until validation loss stops falling, then a cosine decay."""

import math
from dataclasses import dataclass


@dataclass
class PlateauSchedule:
    warmup: int
    check_every: int
    decay: int
    end: int
    best: float = math.inf

    @classmethod
    def fitting(cls, epoch: int, most: int, warmup: int) -> "PlateauSchedule":
        """Checks and the decay take half an epoch each, or a quarter of the `most` steps allowed if that is less."""
        span = max(1, min(math.ceil(epoch / 2), most // 4))
        return cls(min(warmup or math.ceil(span / 5), most - span), span, span, most)

    def rate(self, step: int) -> float:
        if step < self.warmup:
            return (step + 1) / (self.warmup + 1)
        return (1 + math.cos(math.pi * min(max(step - self.end + self.decay, 0) / self.decay, 1))) / 2

    def wants_loss(self, step: int) -> bool:
        return self.warmup <= step < self.end - self.decay and step % self.check_every == 0

    def observe(self, step: int, loss: float) -> None:
        if loss < self.best:
            self.best = loss
        else:
            self.end = step + self.decay
