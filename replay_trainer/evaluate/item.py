"""An item: the questions about one retention row, and how their answers are judged."""

from collections.abc import Callable
from dataclasses import dataclass, field

from replay_trainer.inference.requests import Answer, Request

ERROR_RATES = ("wer", "cer")


@dataclass
class Item:
    """`judge` gives the summed loss of a loss item, and from 0 to 1 for any other. `show` words the answers.

    `ending` asks whether the model would end its turn after the right answer, where the requests do not show it. Where
    the score is a ratio over the slice, `judge` gives the item's part of the numerator and `weigh` of the denominator.
    A generation whose opening decides has no `must_end`. `following` makes, from the base model's answer, the item that
    other models get.
    """

    metric: str
    requests: list[Request]
    judge: Callable[[list[Answer]], float]
    show: Callable[[list[Answer]], str] = lambda answers: ""
    prompt: str = ""
    expected: str = ""
    truncated: bool = False
    ending: list[Request] = field(default_factory=list)
    weigh: Callable[[list[Answer]], int] | None = None
    must_end: bool = True
    following: "Callable[[Answer], Item] | None" = None

    @property
    def unit(self) -> str:
        if self.weigh and self.metric == "drift":
            return "drift"
        is_error_rate = self.weigh and self.metric in ERROR_RATES  # A user's function may have such a name.
        return "loss" if self.metric == "loss" else "error_rate" if is_error_rate else "accuracy"

    @property
    def kind(self) -> str:
        """The same for items that can share a slice."""
        return self.metric if self.weigh else self.unit
