"""Converts the turns of OpenAI, Anthropic, ShareGPT and Axolotl conversations to the form that chat templates take."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, cast

from replay_trainer.data.columns import REASONING_COLUMNS, Fields, Row, is_blank, is_missing

Turn = dict[str, Any]
Messages = list[Turn]
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "function_call": "assistant"}
_ROLES |= {"observation": "tool", "function": "tool", "function_response": "tool", "developer": "system"}
_ROLES |= {"prompter": "user", "chatbot": "assistant", "ai": "assistant"}
_TRAINING_FLAGS = ("weight", "loss_weight", "loss_scale", "loss_mask", "train", "training", "loss")
_TRUE = ("true", "1", "1.0", "yes")
_FALSE = ("false", "0", "0.0", "no")


def parse_bool(value: object) -> bool | None:
    """Parse a boolean from a bool, a number or a word, and return None for anything else."""
    word = str(value).strip().lower()
    if word in _TRUE:
        return True
    if word in _FALSE:
        return False
    return None


def as_text(value: object) -> str:
    """Return a string unchanged, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_as_json)


def call_as_json(name: str, arguments: object) -> str:
    """Return a tool call as canonical JSON, which does not depend on the order of its arguments."""
    arguments_json = json.dumps(arguments, ensure_ascii=False, sort_keys=True, default=_as_json)
    return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": {arguments_json}}}'


def _as_json(value: object) -> object:
    if not hasattr(value, "tolist"):
        raise ValueError(f"expected text, but found a {type(value).__name__}. Convert it to a string.")
    return value.tolist()


def from_json(value: object, name: str) -> Any:
    """Parse a string as JSON, and return any other value unchanged. `name` names the value in the error."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{name} must be JSON, with double quotes ({error}): {value!r:.60}.") from None


def is_trained(turn: Row) -> bool:
    """Return whether an assistant turn counts towards the loss, as opposed to being only context."""
    flags = {name: parse_bool(turn[name]) for name in _TRAINING_FLAGS if not is_missing(turn.get(name))}
    for name, flag in flags.items():
        if flag is None:
            raise ValueError(
                f"a turn's {name!r} must be 0 or 1, not {turn[name]!r:.40}. To weigh rows, make two sources."
            )
    return all(flags.values()) and not parse_bool(turn.get("masked"))  # `masked` is torchtune's flag.


def has_untrained_turn(turns: object) -> bool:
    return isinstance(turns, list) and not all(is_trained(turn) for turn in turns if turn.get("role") == "assistant")


def reasoning_of(holder: Row) -> str | None:
    """Return the reasoning text of a turn or a row, or None if it has none."""
    return next((as_text(holder[name]) for name in REASONING_COLUMNS if not is_blank(holder.get(name))), None)


def with_reasoning_names(turn: Turn) -> Turn:
    """Return the turn with its reasoning under both `thinking` and `reasoning_content`.

    Templates read one name or the other, and only later versions of transformers fill in both.
    """
    reasoning = reasoning_of(turn)
    return {"thinking": reasoning, **turn, "reasoning_content": reasoning} if reasoning else turn


def standard_turns(turns: object, column: str) -> Messages:
    """Return a conversation as chat templates take it. `column` names it in the error."""
    if not isinstance(turns, list):
        raise ValueError(f"{column!r} must be a list of {{'from': ..., 'value': ...}} turns, not {turns!r:.60}.")
    converted: list[Any] = []
    for turn in turns:
        if isinstance(turn, Mapping):
            converted.extend(map(standard_turn, _convert_tool_blocks(turn)))
        else:
            converted.append(turn)
    return converted


def is_speaker(role: object) -> bool:
    """Return whether the role is one of the names for the user or the assistant."""
    return isinstance(role, str) and _ROLES.get(role.lower(), role.lower()) in ("user", "assistant")


def text_of(value: object) -> str:
    """Return a value as text. A list of an API's text blocks is joined with blank lines."""
    if isinstance(value, list):
        parts = [_part_text(part) for part in value]
        if all(parts):
            return "\n\n".join(part.text for part in parts if part)
    return as_text(value)


def _convert_tool_blocks(turn: Row) -> list[Row]:
    """Convert Anthropic's `tool_use` blocks to `tool_calls`, and each `tool_result` block to a turn of its own."""
    blocks = turn.get("content")
    if not isinstance(blocks, list):
        return [turn]
    kinds = [block.get("type") if isinstance(block, Mapping) else None for block in blocks]
    if {"tool_use", "tool_result"}.isdisjoint(kinds):
        return [turn]
    calls, results, rest = [], [], []
    for kind, block in zip(kinds, blocks, strict=True):
        if kind == "tool_use":
            call = {"id": block.get("id"), "name": block.get("name"), "arguments": block.get("input")}
            calls.append({key: value for key, value in call.items() if value is not None})
        elif kind == "tool_result":
            result = {"tool_call_id": block.get("tool_use_id"), "name": block.get("name")}
            names = {key: value for key, value in result.items() if value is not None}
            results.append({"role": "tool", "content": text_of(block.get("content") or ""), **names})
        else:
            rest.append(block)
    if calls:
        return [*results, {**turn, "content": rest, "tool_calls": calls}]
    if rest:
        return [*results, {**turn, "content": rest}]
    return [*results]


def standard_turn(turn: Row) -> Turn:
    """Return a turn with a standard `role`, text `content`, and `tool_calls` in OpenAI's format."""
    given_role = str(turn.get("role") or turn.get("from") or "").strip().lower()
    content = next((turn[key] for key in ("content", "value") if not is_missing(turn.get(key))), None)
    converted = {key: value for key, value in turn.items() if key not in ("from", "value", "function_call")}
    converted["role"] = _ROLES.get(given_role, given_role)

    calls = turn.get("tool_calls")
    calls_in_content = _calls_in(content) if given_role == "function_call" else None
    if calls_in_content:
        calls = calls_in_content
        content = None
    if is_blank(calls):
        calls = turn.get("function_call")
    if not is_blank(calls):
        calls = from_json(calls, "'tool_calls'")
        converted["tool_calls"] = [_standard_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif converted.get("tool_calls") is not None:
        del converted["tool_calls"]

    # A list is content parts, unless it is the data that a tool returned.
    if isinstance(content, list) and (
        converted["role"] != "tool" or all(isinstance(part, Mapping) and _part_text(part) for part in content)
    ):
        reasoning, content = _join_parts(content)
        if reasoning:
            converted["reasoning_content"] = reasoning
    if content is None and (converted.get("tool_calls") or turn.get("refusal")):
        content = turn.get("refusal") or ""
    return converted | {"content": None if content is None else as_text(content)}


def _calls_in(content: object) -> list[object] | None:
    """Return the JSON tool calls in a turn's content, or None for a call in the model's notation, which stays text."""
    with suppress(ValueError):
        content = from_json(content, "")
    calls = content if isinstance(content, list) else [content]
    return calls if all(isinstance(call, Mapping) and "name" in call for call in calls) else None


def _standard_call(call: object) -> Fields:
    """Return a tool call in OpenAI's format, with its arguments parsed."""
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise ValueError(f"a tool call needs a 'name' and its 'arguments', not {call!r:.60}.")
    arguments = function.get("arguments", function.get("parameters"))
    while isinstance(arguments, str) and arguments.strip():  # Some exports encode them twice.
        arguments = from_json(arguments, f"the 'arguments' of the call to {function['name']!r}")
    parsed = {"name": function["name"], "arguments": {} if is_blank(arguments) else arguments}
    if function is call:
        return {**{key: call[key] for key in ("id",) if key in call}, "type": "function", "function": parsed}
    return {**cast(Row, call), "function": {**function, **parsed}}


class _TextPart(NamedTuple):
    is_reasoning: bool
    text: str


def _part_text(part: object) -> _TextPart | None:
    """Return the text of one part of a turn's content, or None if the part is not text."""
    if not isinstance(part, Mapping):
        return _TextPart(False, part) if isinstance(part, str) else None
    keys = ["text", "refusal", *REASONING_COLUMNS]
    if part.get("type") in ("text", *REASONING_COLUMNS):  # In an image part, these keys would hold a path.
        keys += ["value", "content"]
    texts = [part[key] for key in keys if isinstance(part.get(key), str)]
    return _TextPart(part.get("type") in REASONING_COLUMNS, texts[0]) if texts else None


def _join_parts(parts: list[object]) -> tuple[str, str]:
    """Join the parts of a turn's content, and return its reasoning and its other text."""
    reasoning = []
    texts = []
    for part in parts:
        parsed = _part_text(part)
        if parsed is None:
            raise ValueError(f"a turn has a part that is not text, which is not supported: {part!r:.60}. Leave it out.")
        if parsed.is_reasoning:
            reasoning.append(parsed.text)
        else:
            texts.append(parsed.text)
    return "".join(reasoning), "".join(texts)
