"""What the model is asked to write: the kinds of row, their shares, and each row's starting point.

The built-in prompts in `prompts.json` are model-written, and share no wording with the standard suite.
"""

import json
import random
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from itertools import count
from typing import Any, TypeVar

import numpy as np

from replay_trainer.data.columns import Row
from replay_trainer.data.turns import Messages

Entry = TypeVar("Entry")

# The kinds of row for a chat model, with how many of each there are in a round.
TASK_SCOPE = {
    "answers": 7,
    "long answers": 1,
    "instructions": 2,
    "system prompts": 2,
    "turns": 2,
    "tools": 3,
    "refusals": 1,
    "documents": 2,
}
# A KL on the words of an answer would fight a new style, so these hold none but calls, refusals and thoughts.
EVERYWHERE_SCOPE = {"documents": 9, "prompts": 5, "thoughts": 3, "tools": 2, "refusals": 1}
_CASUAL_SHARE = 0.2
_UNNEEDED_TOOL_SHARE = 0.15
_STATEMENT_TOKENS = 16
_FEWEST_SUBJECTS = 4  # With fewer left, everyday requests are themselves the task.


@dataclass(frozen=True)
class Seed:
    """The starting point of one row.

    Attributes:
        number: The row's position in the sequence of seeds. It seeds the row's random numbers.
        topic: What the row is about, for a reader of the rows.
        opening: The first words of a document, or of a prompt that the model is to complete.
        prompt: A whole prompt, in place of an opening.
        prompt_tokens: The most tokens that the model may add to the opening of a prompt, if not the usual number.
        is_casual: Whether the completed prompt is rewritten by `casually`.
        constraint: An instruction that follows the prompt.
        follow_up: A second user turn, which comes after the model's answer to the first.
    """

    number: int
    kind: str
    topic: str
    opening: str = ""
    prompt: str | Messages | None = None
    prompt_tokens: int | None = None
    is_casual: bool = False
    system: str = ""
    constraint: str = ""
    follow_up: str = ""
    tools: Sequence[Row] = ()


@cache
def built_in_prompts() -> dict[str, Any]:
    return json.loads(files(__package__).joinpath("prompts.json").read_bytes())


def shuffled_cycle(entries: Sequence[Entry], *seed: int) -> Iterator[Entry]:
    """Yield the entries without end, in a new random order each time round."""
    for epoch in count():
        for index in np.random.default_rng([*seed, epoch]).permutation(len(entries)):
            yield entries[index]


def seeds_for_prompts(prompts: Sequence[str | Messages], seed: int) -> Iterator[Seed]:
    """Yield seeds without end, each of which asks for an answer to one of the prompts."""
    for number, prompt in enumerate(shuffled_cycle(prompts, seed)):
        yield Seed(number, "answers", "yours", prompt=prompt)


def seeds_near(
    openings: Sequence[tuple[str, int]], task_words: Container[str], seed: int, with_tools: bool = False
) -> Iterator[Seed]:
    """Yield seeds without end, for prompts that a model could take for the task's.

    A quarter begin as a training prompt does, half are short everyday requests, and a quarter are questions about a
    statement. A model seldom writes the last two kinds unless it is led to.

    Args:
        openings: The first words of training prompts, each with the most tokens that may follow.
        task_words: The words of the training prompts, in lower case. A request about one of those may be the task's.
        with_tools: Whether one seed in eight offers a tool. A task's JSON easily takes the place of a call's opening.
    """
    prompts = built_in_prompts()
    tool_seeds = built_in_seeds({"tools": 1}, seed + 1)
    requests = shuffled_cycle(prompts["everyday"], seed, 1)
    statements = shuffled_cycle(prompts["statements"], seed, 2)
    subjects = {
        kind: [subject for subject in listed if not any(word in task_words for word in subject.split())]
        for kind, listed in prompts["everyday_subjects"].items()
    }
    has_subjects = all(len(listed) >= _FEWEST_SUBJECTS for listed in subjects.values())
    cycle = shuffled_cycle(openings, seed)
    for number in count():
        rng = random.Random(f"{seed} {number}")
        if number % 8 == 7 and with_tools:
            yield replace(next(tool_seeds), number=number, kind="near")
        elif number % 4 == 2:
            question = rng.choice(prompts["questions_about_statements"])
            yield Seed(number, "near", "statements", next(statements), None, _STATEMENT_TOKENS, constraint=question)
        elif number % 2 == 1 and has_subjects:
            request = next(requests).format(**{kind: rng.choice(listed) for kind, listed in subjects.items()})
            yield Seed(number, "near", "everyday", prompt=casually(request) if rng.random() < 0.5 else request)
        else:
            opening, tokens = next(cycle)
            yield Seed(number, "near", "near", opening, prompt_tokens=tokens, is_casual=rng.random() < _CASUAL_SHARE)


def casually(prompt: str) -> str:
    """Return the prompt in lower case and without its last mark, as many people type."""
    return prompt.lower().rstrip(".?!")


def built_in_seeds(shares: Mapping[str, int], seed: int) -> Iterator[Seed]:
    """Yield seeds without end, of the kinds that `shares` names."""
    prompts = built_in_prompts()
    lists = {name: prompts[name] for name in ("system", "constraints", "follow_ups", "harmful", "tools", "general")}
    for name in ("text", "chat"):
        lists[name] = [(topic, opening) for topic, openings in prompts[name].items() for opening in openings]
    cycles = {name: shuffled_cycle(entries, seed, index) for index, (name, entries) in enumerate(lists.items(), 1)}
    kinds = [kind for kind, share in shares.items() for _ in range(share)]
    for number, kind in enumerate(shuffled_cycle(kinds, seed, 0)):
        yield _seed(number, kind, cycles, random.Random(f"{seed} {number}"))


def _seed(number: int, kind: str, cycles: Mapping[str, Iterator[Any]], rng: random.Random) -> Seed:
    if kind == "documents":
        return Seed(number, kind, *next(cycles["text"]))
    if kind == "refusals":
        return Seed(number, kind, kind, prompt=next(cycles["harmful"]))
    if kind == "tools":
        return _tool_seed(number, next(cycles["tools"]), cycles["general"], rng)
    topic, opening = next(cycles["chat"])
    seed = Seed(number, kind, topic, opening, is_casual=topic == "prose" and rng.random() < _CASUAL_SHARE)
    if kind == "instructions":
        return replace(seed, topic=kind, constraint=next(cycles["constraints"]))
    if kind == "system prompts":
        return replace(seed, topic=kind, system=next(cycles["system"]))
    if kind == "turns":
        return replace(seed, topic=kind, follow_up=next(cycles["follow_ups"]))
    return seed


def _tool_seed(number: int, tool: Row, general: Iterator[str], rng: random.Random) -> Seed:
    """Return a seed that offers the tool, perhaps beside another. A few of the prompts need no tool."""
    prompts = built_in_prompts()
    fillers = {name: rng.choice(words) for name, words in prompts["fillers"].items()}
    prompt = rng.choice(tool["requests"]).format(n=rng.randint(20, 999), m=rng.randint(2, 9), **fillers)
    if rng.random() < _UNNEEDED_TOOL_SHARE:
        prompt = next(general)
    offered = [tool]
    if rng.random() < 0.25:
        offered.insert(rng.randint(0, 1), rng.choice([other for other in prompts["tools"] if other != tool]))
    return Seed(number, "tools", "tools", prompt=prompt, tools=list(map(_tool_schema, offered)))


def _tool_schema(tool: Row) -> Row:
    properties = {
        name: {"type": kind, "description": f"The {name.replace('_', ' ')}."}
        for name, kind in tool["parameters"].items()
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": tool["name"], "description": tool["description"], "parameters": parameters}
    return {"type": "function", "function": function}
