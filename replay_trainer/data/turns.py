"""One turn of a conversation, from the spellings of OpenAI, ShareGPT and Axolotl to that of chat templates."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, cast

from replay_trainer.data.columns import REASONING_COLUMNS, Fields, Row, is_blank, is_missing

Turn = dict[str, Any]
Messages = list[Turn]
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "function_call": "assistant"}
_ROLES |= {"observation": "tool", "function": "tool", "function_response": "tool", "developer": "system"}
_ROLES |= {"prompter": "user", "chatbot": "assistant", "ai": "assistant"}
_TRAINING_FLAGS = ("weight", "loss_weight", "loss_scale", "loss_mask", "train", "training", "loss")
_TRUE, _FALSE = ("true", "1", "1.0", "yes"), ("false", "0", "0.0", "no")


def truth(value: object) -> bool | None:
    """True or false however it is typed, and None for anything else."""
    word = str(value).strip().lower()
    return True if word in _TRUE else False if word in _FALSE else None


def as_text(value: object) -> str:
    """An object or a list is JSON, not Python's spelling of it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_as_json)


def call_as_json(name: str, arguments: object) -> str:
    """One spelling of a tool call, whatever the order of its arguments."""
    written = json.dumps(arguments, ensure_ascii=False, sort_keys=True, default=_as_json)
    return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": {written}}}'


def _as_json(value: object) -> object:
    if not hasattr(value, "tolist"):
        raise ValueError(f"a {type(value).__name__} stands where text should. Convert it.")
    return value.tolist()


def from_json(value: object, name: str) -> Any:
    """A value that may be given as JSON text, as it is in a table and in OpenAI's files."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{name} must be JSON, with double quotes ({error}): {value!r:.60}.") from None


def is_trained(turn: Row) -> bool:
    """Whether an assistant's turn carries loss, or is only context."""
    flags = {name: truth(turn[name]) for name in _TRAINING_FLAGS if not is_missing(turn.get(name))}
    for name in (name for name, flag in flags.items() if flag is None):
        raise ValueError(f"a turn's {name!r} must be 0 or 1, not {turn[name]!r:.40}. To weigh rows, make two sources.")
    return all(flags.values()) and not truth(turn.get("masked"))  # torchtune's.


def has_untrained_turn(turns: object) -> bool:
    return isinstance(turns, list) and not all(is_trained(turn) for turn in turns if turn.get("role") == "assistant")


def reasoning_of(holder: Row) -> str | None:
    return next((as_text(holder[name]) for name in REASONING_COLUMNS if not is_blank(holder.get(name))), None)


def with_reasoning_names(turn: Turn) -> Turn:
    """Templates read one name or the other. Only later versions of transformers fill in both themselves."""
    thought = reasoning_of(turn)
    return {"thinking": thought, **turn, "reasoning_content": thought} if thought else turn


def standard_turns(turns: object, column: str) -> Messages:
    if not isinstance(turns, list):
        raise ValueError(f"{column!r} must be a list of {{'from': ..., 'value': ...}} turns, not {turns!r:.60}.")
    found: list[Any] = []
    for turn in turns:
        found += map(standard_turn, _without_tool_blocks(turn)) if isinstance(turn, Mapping) else [turn]
    return found


def is_speaker(role: object) -> bool:
    return isinstance(role, str) and _ROLES.get(role.lower(), role.lower()) in ("user", "assistant")


def text_of(value: object) -> str:
    """Of a text, or of the blocks that an API splits one into."""
    is_blocks = isinstance(value, list) and all(map(_part_text, value))
    return "\n\n".join(found[1] for part in value if (found := _part_text(part))) if is_blocks else as_text(value)  # type: ignore[attr-defined]


def _without_tool_blocks(turn: Row) -> list[Row]:
    """Anthropic's turns hold calls and their results among their blocks. Each result becomes a turn of its own."""
    blocks = turn.get("content")
    kinds = (
        [block.get("type") if isinstance(block, Mapping) else None for block in blocks]
        if isinstance(blocks, list)
        else []
    )
    if not isinstance(blocks, list) or {"tool_use", "tool_result"}.isdisjoint(kinds):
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
    own = [{**turn, "content": rest, **({"tool_calls": calls} if calls else {})}] if calls or rest else []
    return [*results, *own]


def standard_turn(turn: Row) -> Turn:
    named = str(turn.get("role") or turn.get("from") or "").strip().lower()
    content = next((turn[key] for key in ("content", "value") if not is_missing(turn.get(key))), None)
    found = {key: value for key, value in turn.items() if key not in ("from", "value", "function_call")}
    found["role"], calls = _ROLES.get(named, named), turn.get("tool_calls")
    if named == "function_call" and (written := _calls_in(content)):
        calls, content = written, None
    if not is_blank(calls := turn.get("function_call") if is_blank(calls) else calls):
        calls = from_json(calls, "'tool_calls'")
        found["tool_calls"] = [_standard_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif found.get("tool_calls") is not None:
        del found["tool_calls"]
    if isinstance(content, list) and (
        found["role"] != "tool" or all(isinstance(part, Mapping) and _part_text(part) for part in content)
    ):
        thought, content = _joined_parts(content)
        found |= {"reasoning_content": thought} if thought else {}
    if content is None and (found.get("tool_calls") or turn.get("refusal")):
        content = turn.get("refusal") or ""
    return found | {"content": None if content is None else as_text(content)}


def _calls_in(content: object) -> list[object] | None:
    """Any other content is a call in the model's own notation, and stays text."""
    with suppress(ValueError):
        content = from_json(content, "")
    calls = content if isinstance(content, list) else [content]
    return calls if all(isinstance(call, Mapping) and "name" in call for call in calls) else None


def _standard_call(call: object) -> Fields:
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise ValueError(f"a tool call needs a 'name' and its 'arguments', not {call!r:.60}.")
    arguments = function.get("arguments", function.get("parameters"))
    while isinstance(arguments, str) and arguments.strip():  # Some exports have encoded them twice already.
        arguments = from_json(arguments, f"the 'arguments' of the call to {function['name']!r}")
    own = {"name": function["name"], "arguments": {} if is_blank(arguments) else arguments}
    if function is call:
        return {**{key: call[key] for key in ("id",) if key in call}, "type": "function", "function": own}
    return {**cast(Row, call), "function": {**function, **own}}


def _part_text(part: object) -> tuple[bool, str] | None:
    """Whether a part of a turn's content is a thought, and its text."""
    if not isinstance(part, Mapping):
        return (False, part) if isinstance(part, str) else None
    keys = ["text", "refusal", *REASONING_COLUMNS]
    keys += ["value", "content"] * (part.get("type") in ("text", *REASONING_COLUMNS))  # An image's would be its path.
    texts = [part[key] for key in keys if isinstance(part.get(key), str)]
    return (part.get("type") in REASONING_COLUMNS, texts[0]) if texts else None


def _joined_parts(parts: list[object]) -> tuple[str, str]:
    """The thought, and the rest."""
    texts = [found for part in parts if (found := _part_text(part))]
    if len(texts) < len(parts):
        odd = next(part for part in parts if not _part_text(part))
        raise ValueError(f"a turn has a part that is not text, which is not supported: {odd!r:.60}. Leave it out.")
    thought, rest = ("".join(text for is_thought, text in texts if is_thought is side) for side in (True, False))
    return thought, rest
