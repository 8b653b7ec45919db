"""Converts rows from the layouts of model providers' APIs and of well-known datasets to the standard columns."""

import re
from collections.abc import Mapping

from replay_trainer.data.columns import Fields, Row, is_blank
from replay_trainer.data.turns import Messages, from_json

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):[ ]?")


def from_gemini(row: Fields) -> None:
    """Convert Gemini's `contents`, `systemInstruction` and `functionDeclarations` in place."""
    contents = row.pop("contents")
    row["messages"] = [{"role": turn.get("role") or "user", "content": _gemini_blocks(turn)} for turn in contents]
    for name in ("systemInstruction", "systeminstruction", "system_instruction"):
        system = row.pop(name, None)
        if not is_blank(system):
            row["system"] = _gemini_blocks(system) if isinstance(system, Mapping) else system
    if not is_blank(row.get("tools")):
        tools = from_json(row["tools"], "'tools'")
        tools = [tools] if isinstance(tools, Mapping) else tools
        if not (isinstance(tools, list) and all(isinstance(tool, Mapping) for tool in tools)):
            raise ValueError(f"'tools' must be a list of objects, not {tools!r:.60}.")
        functions = []
        for tool in tools:
            declarations = tool.get("functionDeclarations") or tool.get("function_declarations") or []
            functions += [{"type": "function", "function": declaration} for declaration in declarations]
        row["tools"] = functions or tools


def is_gemini(row: Row) -> bool:
    """Return whether the row has Gemini's `contents`, a list of turns with `parts`."""
    contents = row.get("contents")
    if not isinstance(contents, list) or not contents:
        return False
    return all(isinstance(turn, Mapping) and "parts" in turn for turn in contents)


def _gemini_blocks(turn: Row) -> list[object]:
    """Return the parts of a Gemini turn as Anthropic-style content blocks, which `standard_turns` reads."""
    parts = turn.get("parts")
    return [_gemini_block(part) for part in (parts if isinstance(parts, list) else [parts])]


def _gemini_block(part: object) -> object:
    if not isinstance(part, Mapping):
        return part
    if call := part.get("functionCall") or part.get("function_call"):
        return {"type": "tool_use", "name": call.get("name"), "input": call.get("args")}
    if result := part.get("functionResponse") or part.get("function_response"):
        return {"type": "tool_result", "name": result.get("name"), "content": result.get("response")}
    return {"type": "thinking", "thinking": part.get("text")} if part.get("thought") else part


def from_openai_preference(row: Fields) -> None:
    """Convert OpenAI's `input`, `preferred_output` and `non_preferred_output` to a preference pair, in place."""
    request = from_json(row.pop("input", None), "'input'")
    if not isinstance(request, Mapping) or not request.get("messages"):
        raise ValueError("a row with 'preferred_output' needs an 'input' that has 'messages'.")
    row["prompt"] = list(request["messages"])
    row["chosen"] = row.pop("preferred_output")
    row["rejected"] = row.pop("non_preferred_output", None)
    if request.get("tools"):
        row["tools"] = list(request["tools"])


def from_squad(row: Fields) -> None:
    """Convert SQuAD's `answers` in place, to a list of accepted texts.

    The first one also becomes `answer`, which is trained on and whose loss is scored.
    """
    answers = row["answers"].get("text") if isinstance(row["answers"], Mapping) else row["answers"]
    texts = []
    if isinstance(answers, list):
        texts = [answer.get("text") if isinstance(answer, Mapping) else answer for answer in answers]
    if not (texts and all(isinstance(text, str) for text in texts)):
        raise ValueError(
            f"'answers' must hold at least one text, not {row['answers']!r:.60}. Leave out unanswerable questions, or "
            "give them an answer that says so."
        )
    row["answer"] = texts[0]
    row["answers"] = texts


def transcript_turns(text: object) -> Messages | None:
    """Parse a "Human: ... Assistant: ..." transcript, as in hh-rlhf, or return None if the text is not one.

    An empty last turn is dropped.
    """
    if not isinstance(text, str) or not text.lstrip().startswith("Human:"):
        return None
    _, *pieces = _SPEAKER.split(text)
    speakers, contents = pieces[::2], pieces[1::2]
    if "Assistant" not in speakers:
        return None
    turns = [
        {"role": "user" if speaker == "Human" else "assistant", "content": content.strip()}
        for speaker, content in zip(speakers, contents, strict=True)
    ]
    return turns if turns[-1]["content"] else turns[:-1]


def system_lists_tools(turns: Messages, tools: object) -> bool:
    """Return whether the system turn already has the schema of every tool, as in the Hermes datasets."""
    system = turns[0].get("content") if turns[0].get("role") == "system" else None
    if not isinstance(system, str) or "name" not in system or is_blank(tools):
        return False
    tools = from_json(tools, "'tools'")
    if not isinstance(tools, list):
        return False
    functions = [tool.get("function") or tool for tool in tools if isinstance(tool, Mapping)]
    listed = set(re.findall(r"""["']name["']\s*:\s*["']([^"']+)["']""", system))
    return bool(functions) and all(function.get("name") in listed for function in functions)
