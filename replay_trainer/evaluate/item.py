"""An item: the model requests for one retention row, and how their answers are scored."""

from collections.abc import Callable
from dataclasses import dataclass, field

from replay_trainer.inference.requests import Answer, Request, ToolCall

ERROR_RATES = ("wer", "cer")


@dataclass
class Item:
    """One unit of evaluation, usually made from one row.

    Attributes:
        metric: The metric's name.
        requests: What to run on the model.
        judge: Scores the answers: the summed loss for a loss item, the item's part of the numerator if the slice's
            score is a ratio, and otherwise a value from 0 to 1.
        show: Formats the answers for the report's examples.
        prompt, expected: The prompt and the reference answer, for the report's examples.
        truncated: Whether the input was cut to the maximum length.
        ending: Extra requests that test whether the model ends its turn after the correct answer. They are used
            when `requests` do not show that.
        weigh: Returns the item's part of the denominator, if the slice's score is a ratio.
        must_end: Whether the generation should end by itself. False if only its first words are scored.
        may_repeat: Whether a correct answer may also be the answer to other prompts, as a label or a refusal may.
        sees_beneath_style: Whether an intended greeting or sign-off may be removed before the answer is judged.
        read_calls: Returns the tool calls in a generated answer, if the prompt offers tools.
        context: The turns of a conversation before `prompt`, as text.
        following: For drift: builds, from the base model's answer, the item on which other models are scored.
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
    may_repeat: bool = True
    sees_beneath_style: bool = False
    read_calls: Callable[[Answer], list[ToolCall]] | None = None
    context: str = ""
    following: "Callable[[Answer], Item] | None" = None

    @property
    def unit(self) -> str:
        # A user's function may be named "drift" or "wer" too, but it has no `weigh`.
        if self.weigh and self.metric == "drift":
            return "drift"
        if self.weigh and self.metric in ERROR_RATES:
            return "error_rate"
        return "loss" if self.metric == "loss" else "accuracy"

    @property
    def kind(self) -> str:
        """A label that is equal for items that can share a slice."""
        return self.metric if self.weigh else self.unit
