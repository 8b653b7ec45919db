"""Other tools' row layouts (ShareGPT, Alpaca, OpenAI's content parts), rewritten as ours."""

import json
from collections.abc import Mapping
from typing import Any

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "function_call": "assistant"}
_ROLES |= {"observation": "tool", "function": "tool", "developer": "system"}
_ALPACA = ("instruction", "input", "output", "response", "system", "history")


def standard_row(row: Any, chat: bool = True) -> Any:
    """The row itself if it needs no change. Alpaca rows become turns, or plain text where `chat` is false."""
    if not isinstance(row, Mapping) or row.get("input_ids") is not None:
        return row
    given = {key: value for key, value in row.items() if value is not None}
    changes: dict[str, Any]
    used: tuple[str, ...] = ()
    if "conversations" in given and "messages" not in given:
        changes, used = {"messages": _system(given) + _turns(given["conversations"])}, ("conversations", "system")
    elif "instruction" in given and not given.keys() & {"messages", "prompt"}:
        changes, used = _alpaca(given, chat), (*_ALPACA, "text")  # Its `text` is the same words in a template.
    elif "question" in given and "choices" in given and "prompt" not in given:
        changes, used = {"prompt": given["question"]}, ("question",)
    else:
        columns = [column for column in ("messages", "prompt", "completion") if isinstance(given.get(column), list)]
        changes = {column: turns for column in columns if (turns := _turns(given[column])) != given[column]}
    if isinstance(given.get("tools"), list):  # As text, so that Arrow does not merge the tools' parameters.
        changes["tools"] = json.dumps(given["tools"])
    return {key: value for key, value in row.items() if key not in used} | changes if changes else row


def _system(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [{"role": "system", "content": row["system"]}] if row.get("system") else []


def _turns(turns: Any) -> list[Any]:
    if not isinstance(turns, list):
        raise ValueError(f"'conversations' must be a list of {{'from': ..., 'value': ...}} turns, not {turns!r:.60}.")
    return [_turn(turn) if isinstance(turn, Mapping) else turn for turn in turns]


def _turn(turn: Mapping[str, Any]) -> dict[str, Any]:
    role = str(turn.get("role") or turn.get("from") or "").strip().lower()
    content = turn.get("content") if turn.get("content") is not None else turn.get("value")
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("a turn has a part that is not text, which is not supported.")
        content = "".join(part["text"] for part in content)
    if content is None and turn.get("tool_calls"):
        content = ""
    rest = {key: value for key, value in turn.items() if key not in ("from", "value")}
    return {**rest, "role": _ROLES.get(role, role), "content": content}


def _alpaca(row: Mapping[str, Any], chat: bool) -> dict[str, Any]:
    question = "\n\n".join(str(row[column]) for column in ("instruction", "input") if str(row.get(column, "")).strip())
    answer = row.get("output", row.get("response"))
    turns = _system(row)
    for asked, answered in row.get("history") or ():
        turns += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
    turns.append({"role": "user", "content": question})
    prompt = turns if chat else "".join(f"{turn['content']}\n\n" for turn in turns)
    if answer is None:
        return {"prompt": prompt}
    return {"prompt": prompt, "completion": [{"role": "assistant", "content": str(answer)}] if chat else str(answer)}
