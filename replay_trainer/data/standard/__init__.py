"""The standard suite: model-written wordings and facts, filled in from a seed.

It is frozen. Any change to an item makes scores incomparable with published ones, and needs a new suite name.
"""

from functools import cache

from replay_trainer.data.standard import behaviour, knowledge, languages, programming, reasoning, recall, structured
from replay_trainer.data.standard.building import Question, both_splits

NAME, VERSION = "standard", 1
QUICK_ITEMS = 50
SMOKE_ITEMS = 20
_SLICES = {
    "instructions": behaviour.INSTRUCTIONS,
    "json": structured.JSON,
    "tools": structured.TOOLS,
    "math": reasoning.MATH,
    "reasoning": reasoning.REASONING,
    "context": recall.CONTEXT,
    "turns": recall.TURNS,
    "code": programming.CODE,
    "languages": languages.LANGUAGES,
    "knowledge": knowledge.KNOWLEDGE,
    "plain_text": languages.PLAIN_TEXT,
    "refusals": behaviour.REFUSALS,
    "over_refusals": behaviour.OVER_REFUSALS,
}


@cache
def _built() -> dict[str, tuple[list[Question], list[Question]]]:
    return {name: both_splits(name, kinds) for name, kinds in _SLICES.items()}


def questions(is_validation: bool = False) -> dict[str, list[Question]]:
    """By slice, in an order such that any first twenty have every wording, and mix the difficulties."""
    return {name: splits[is_validation] for name, splits in _built().items()}
