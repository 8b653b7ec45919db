"""Rows in the layouts of model providers' APIs and of well-known datasets, rewritten with our own columns."""

import re
from collections.abc import Mapping

from replay_trainer.data.columns import Fields, Row, is_blank
from replay_trainer.data.turns import Messages, from_json

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):[ ]?")


def from_gemini(row: Fields) -> None:
    """`contents` of `parts`, with a `systemInstruction`, and tools that are lists of `functionDeclarations`."""
    row["messages"] = [{"role": turn.get("role") or "user", "content": _parts(turn)} for turn in row.pop("contents")]
    for name in ("systemInstruction", "systeminstruction", "system_instruction"):
        if not is_blank(system := row.pop(name, None)):
            row["system"] = _parts(system) if isinstance(system, Mapping) else system
    if not is_blank(row.get("tools")):
        tools = from_json(row["tools"], "'tools'")
        declared = (tool.get("functionDeclarations") or tool.get("function_declarations") or [] for tool in tools)
        row["tools"] = [{"type": "function", "function": one} for own in declared for one in own] or tools


def is_gemini(row: Row) -> bool:
    contents = row.get("contents")
    return (
        isinstance(contents, list) and bool(contents) and all(isinstance(t, Mapping) and "parts" in t for t in contents)
    )


def _parts(turn: Row) -> list[object]:
    """As Anthropic's blocks, which `standard_turns` reads."""
    parts = turn.get("parts")
    return [_block(part) for part in (parts if isinstance(parts, list) else [parts])]


def _block(part: object) -> object:
    if not isinstance(part, Mapping):
        return part
    if call := part.get("functionCall") or part.get("function_call"):
        return {"type": "tool_use", "name": call.get("name"), "input": call.get("args")}
    if result := part.get("functionResponse") or part.get("function_response"):
        return {"type": "tool_result", "name": result.get("name"), "content": result.get("response")}
    return {"type": "thinking", "thinking": part.get("text")} if part.get("thought") else part


def from_openai_preference(row: Fields) -> None:
    """An `input` with its `messages`, a `preferred_output` and a `non_preferred_output`."""
    given = from_json(row.pop("input", None), "'input'")
    if not isinstance(given, Mapping) or not given.get("messages"):
        raise ValueError("a row with 'preferred_output' needs an 'input' that has 'messages'.")
    row["prompt"], row["chosen"] = list(given["messages"]), row.pop("preferred_output")
    row["rejected"] = row.pop("non_preferred_output", None)
    if given.get("tools"):
        row["tools"] = list(given["tools"])


def take_answers(row: Fields) -> None:
    """SQuAD's `answers`. The first is the one to learn or to score the loss of, and any of them is right."""
    answers = row["answers"].get("text") if isinstance(row["answers"], Mapping) else row["answers"]
    texts = (
        [one.get("text") if isinstance(one, Mapping) else one for one in answers] if isinstance(answers, list) else []
    )
    if not (texts and all(isinstance(text, str) for text in texts)):
        raise ValueError(
            f"'answers' must hold at least one text, not {row['answers']!r:.60}. Leave out unanswerable questions, or "
            "give them an answer that says so."
        )
    row["answer"], row["answers"] = texts[0], texts


def transcript_turns(text: object) -> Messages | None:
    """The turns of a text that goes "Human: ... Assistant: ...", as in hh-rlhf. A last empty answer is left out."""
    if not isinstance(text, str) or not text.lstrip().startswith("Human:"):
        return None
    _, *pieces = _SPEAKER.split(text)
    if "Assistant" not in pieces[::2]:
        return None
    roles = ({"Human": "user", "Assistant": "assistant"}[speaker] for speaker in pieces[::2])
    turns = [{"role": role, "content": said.strip()} for role, said in zip(roles, pieces[1::2], strict=True)]
    return turns if turns[-1]["content"] else turns[:-1]


def lists_its_tools(turns: Messages, tools: object) -> bool:
    """Whether the system turn has the schema of every tool, as in Hermes's data."""
    system = turns[0].get("content") if turns[0].get("role") == "system" else None
    if not isinstance(system, str) or "name" not in system or is_blank(tools):
        return False
    tools = from_json(tools, "'tools'")
    functions = (
        [tool.get("function") or tool for tool in tools if isinstance(tool, Mapping)] if isinstance(tools, list) else []
    )
    listed = set(re.findall(r"""["']name["']\s*:\s*["']([^"']+)["']""", system))
    return bool(functions) and all(function.get("name") in listed for function in functions)
