"""Other tools' row layouts, rewritten as ours: `text`, `messages`, `prompt` with `completion`, or `segments`.

A layout takes the columns that it uses out of the row, so whatever else is left there is ignored, and can be named.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from replay_trainer.data import api_layouts
from replay_trainer.data.columns import (
    REASONING_COLUMNS,
    TEMPLATE_COLUMNS,
    Fields,
    Row,
    is_blank,
    is_missing,
    with_known_names,
)
from replay_trainer.data.media import media_parts
from replay_trainer.data.turns import (
    Messages,
    as_text,
    from_json,
    is_speaker,
    reasoning_of,
    standard_turn,
    standard_turns,
    text_of,
    truth,
)

_TURN_COLUMNS = ("messages", "prompt", "completion")
_LISTS = {*_TURN_COLUMNS, "conversations", "chosen", "rejected", "choices", "history", "segments", "tools"}
_LISTS |= {"contents", "answers", "system", "input", "preferred_output", "non_preferred_output", "conversation"}
# With one of these, a prompt is a question to be checked, and a `response` beside it is only what some model said.
CHECK_COLUMNS = ("choices", "pattern", "schema", "answer")


def respelled(row: Row, chat: bool = True) -> Row:
    """ShareGPT, Alpaca, OpenAI and Gemini rows as turns, as TRL takes them. Without `chat`, Alpaca's are text."""
    if not isinstance(row, Mapping) or not is_missing(row.get("input_ids")):
        return row
    if any(True for _ in media_parts(row)):  # They are as TRL takes them. `with_marks` comes before our own reading.
        return row
    found: Fields = {column: None if is_missing(value) else _as_list(column, value) for column, value in row.items()}
    if api_layouts.is_gemini(found) and not _has(found, "messages"):
        api_layouts.from_gemini(found)
    elif _has(found, "preferred_output"):
        api_layouts.from_openai_preference(found)
        found |= {side: _as_turns(found[side]) for side in ("chosen", "rejected")}
    elif found.get("conversations") is not None and found.get("messages") is None:
        found["messages"] = standard_turns(found.pop("conversations"), "conversations")
    elif _are_turns(found.get("conversation")) and not _has(found, "messages", "prompt"):
        found["messages"] = found.pop("conversation")
    elif found.get("instruction") is not None and not _has(found, "messages", "prompt"):
        _from_alpaca(found := with_known_names(found), chat)
    elif _has(found, "question") and _has(found, "choices") and not _has(found, "prompt"):
        found["prompt"] = _asked(found, "context", "question")
    for column in (column for column in _TURN_COLUMNS if isinstance(found.get(column), list)):
        found[column] = standard_turns(found[column], column)
    if holder := next((column for column in ("messages", "prompt") if _are_turns(found.get(column))), None):
        found[holder] = _after_system(found, found[holder])
        if re.match(r"\s*\[\s*\{", as_text(found.get("functions"))) and is_blank(found.get("tools")):
            functions = from_json(found.pop("functions"), "'functions'")
            found["tools"] = [{"type": "function", "function": function} for function in functions]
        if api_layouts.lists_its_tools(found[holder], found.get("tools")):  # The template would write them again.
            found["tools"] = None
    for column in (column for column in TEMPLATE_COLUMNS if column in found):
        found[column] = None if is_blank(found[column]) else found[column]
    if isinstance(found.get("tools"), list):  # As text, so that Arrow does not merge the tools' parameters.
        found["tools"] = json.dumps(found["tools"])
    return found


def standard_row(row: Row, chat: bool = True, answers: bool = False) -> Row:
    """A row in any layout, for a model that generates. `chat` says whether it has a chat template.

    With `answers`, the `answer` to a `prompt` is its completion too, and not something to check a generation by.
    """
    if not isinstance(row, Mapping) or not is_missing(row.get("input_ids")):
        return row
    found = {column: value for column, value in respelled(with_known_names(row), chat).items() if value is not None}
    _check_is_no_single_message(found)
    if "answers" in found and "question" in found and not _has(found, "answer", "choices", "messages", "text"):
        api_layouts.take_answers(found)
    if chat and "chosen" in found:
        _take_transcripts(found)
    is_question = not _has(found, "messages", "prompt", "text", "segments") and _take_question(found)
    _take_last_answer(found, answers)
    is_checked = _has(found, *CHECK_COLUMNS[:3]) or isinstance(found.get("answer"), list)
    if "chosen" in found and not _has(found, "completion", "text"):
        _take_chosen(found)
    elif "prompt" in found and "completion" not in found and not is_checked:
        for column in ("answer", "response", "output") if answers or is_question or "answer" not in found else ():
            if column in found:
                found["completion"], is_question = as_text(found.pop(column)), True
                _take_input(found)
                break
    if isinstance(found.get("prompt"), str) and (is_question or _has(found, "system", "system_prompt")):
        turns = _take_history(found) if _holds_pairs(found.get("history")) else []
        turns.append({"role": "user", "content": found["prompt"]})
        found["prompt"] = _as_prompt(_after_system(found, turns), chat)
    if _are_turns(found.get("prompt")) and isinstance(found.get("completion"), str):
        found["completion"] = [{"role": "assistant", "content": found["completion"]}]
    _take_reasoning(found)
    return found


def _check_is_no_single_message(row: Row) -> None:
    if is_speaker(row.get("role")) and _has(row, "text", "content") and not _has(row, "messages", "prompt", "label"):
        raise ValueError(
            "the row is a single message with a 'role'. Those are joined only by 'message_id' and 'parent_id', and not "
            "in a stream. Give each conversation one row of 'messages', or drop 'role' to use each text alone."
        )


def _take_transcripts(row: Fields) -> None:
    """A preference pair whose sides, or whose prompt, are transcripts."""
    if prompt := api_layouts.transcript_turns(row.get("prompt")):
        row["prompt"] = prompt
        row |= {side: row[side].strip() for side in ("chosen", "rejected") if isinstance(row.get(side), str)}
    elif not _has(row, "prompt", "messages"):
        row |= {side: api_layouts.transcript_turns(row.get(side)) or row.get(side) for side in ("chosen", "rejected")}


def is_undesirable(row: Row) -> bool:
    """Whether this is one of KTO's examples of what not to say. A `label` of 0 may be a class, and is not taken so."""
    if not isinstance(row, Mapping) or not _has(row, "completion", "messages"):
        return False
    label = row.get("label")
    return truth(row.get("kto_tag")) is False or (truth(label) is False and str(label).strip().lower() == "false")


def _has(row: Row, *columns: str) -> bool:
    return any(row.get(column) is not None for column in columns)


def _are_turns(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, Mapping) for turn in value)


def _as_list(column: str, value: object) -> Any:
    """pandas gives a list as an array, at any depth."""
    if column not in _LISTS:
        return value
    if isinstance(value, np.ndarray | tuple | list):
        return [_as_list(column, entry) for entry in (value.tolist() if isinstance(value, np.ndarray) else value)]
    return {key: _as_list(column, entry) for key, entry in value.items()} if isinstance(value, dict) else value


def _asked(row: Fields, *columns: str) -> str:
    """The question and what comes with it, in that order."""
    for column in {"instruction", "question"}.intersection(columns):
        if isinstance(row.get(column), Mapping | list):
            raise ValueError(f"{column!r} must be text, not {row[column]!r:.60}. Give each question its own row.")
    values = [row.pop(column, None) for column in columns]
    return "\n\n".join(as_text(value) for value in values if not is_blank(value) and value != [])


def _after_system(row: Fields, turns: Messages) -> Messages:
    systems = [text_of(text) for name in ("system", "system_prompt") if not is_blank(text := row.pop(name, None))]
    systems = list(filter(None, systems))
    present = [turn.get("content") for turn in turns[:1] if turn.get("role") == "system"]
    return [{"role": "system", "content": text} for text in dict.fromkeys(systems) if text not in present] + turns


def _as_prompt(turns: Messages, chat: bool) -> Messages | str:
    return turns if chat else "".join(f"{turn['content']}\n\n" for turn in turns)


def _from_alpaca(row: Fields, chat: bool) -> None:
    """Dolly has `context` and `response` for Alpaca's `input` and `output`."""
    words = [
        as_text(row[name]).strip() for name in ("instruction", "output", "response") if not is_blank(row.get(name))
    ]
    if len(words) > 1 and all(own in str(row.get("text")) for own in words):  # The same, in a template.
        row.pop("text", None)
    turns = _take_history(row)
    turns.append({"role": "user", "content": _asked(row, "instruction", "input", "context", "question")})
    row["prompt"] = _as_prompt(_after_system(row, turns), chat)
    column = next((name for name in ("output", "response", "completion") if row.get(name) is not None), None)
    if column and not _are_turns(row.get("completion")):
        answer = as_text(row.pop(column))
        row["completion"] = [{"role": "assistant", "content": answer}] if chat else answer
    for column in ("output", "response"):
        if column in row and row[column] is None:
            del row[column]


def _take_history(row: Fields) -> Messages:
    """The earlier turns, from a `history` of [question, answer] pairs."""
    turns: Messages = []
    history = row.pop("history", None)
    for pair in () if is_blank(history) else from_json(history, "'history'"):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise ValueError(f"'history' must be a list of [question, answer] pairs, not {history!r:.60}.")
        turns += [{"role": "user", "content": as_text(pair[0])}, {"role": "assistant", "content": as_text(pair[1])}]
    return turns


def _holds_pairs(history: object) -> bool:
    return isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)


def _take_question(row: Fields) -> bool:
    """`question`, or `input` or `query` beside an answer, as the prompt."""
    if "question" in row:
        row["prompt"] = _asked(row, "passage", "context", "question")
    elif _has(row, "output", "response", "answer", "chosen") and (
        column := next((name for name in ("input", "query") if isinstance(row.get(name), str)), None)
    ):
        row["prompt"] = _asked(row, "context", column)
    return "prompt" in row


def _take_input(row: Fields) -> None:
    """A `context` goes before a prompt of text and an `input` after it, unless the prompt already quotes them."""
    prompt = row["prompt"]
    if not isinstance(prompt, str):
        return

    def is_unquoted(column: str) -> bool:
        return isinstance(row.get(column), str) and row[column] not in prompt

    columns = [column for column in ("context", "prompt", "input") if column == "prompt" or is_unquoted(column)]
    if len(columns) > 1:
        row["prompt"] = _asked(row, *columns)


def _take_last_answer(row: Fields, answers: bool) -> None:
    """A log may hold the conversation so far in `messages`, and the reply in a column of its own."""
    turns = row.get("messages", [])
    if not _are_turns(turns) or turns[-1]["role"] == "assistant" or _has(row, "prompt", "chosen", *CHECK_COLUMNS[:3]):
        return
    if "answer" in row and not answers:
        return
    for column in ("completion", "response", "output", "answer"):
        if isinstance(row.get(column), str):
            row["messages"] = [*turns, {"role": "assistant", "content": row.pop(column)}]
            return
        if _are_turns(row.get(column)):
            row["messages"] = turns + standard_turns(row.pop(column), column)
            return


def _take_chosen(row: Fields) -> None:
    """The better side of a preference pair."""
    if _are_turns(row.get("messages")) and row["messages"][-1]["role"] == "assistant":
        return  # UltraFeedback has the chosen conversation there too.
    chosen, rejected = (_as_turns(row.pop(column, None)) for column in ("chosen", "rejected"))
    prompt = row.pop("messages", None) or row.pop("prompt", None)
    if isinstance(chosen, str) and prompt is None:
        row["text"] = chosen
    elif not _are_turns(chosen):
        row["prompt"], row["completion"] = prompt, as_text(chosen)
    elif chosen[0]["role"] == "assistant" and prompt is not None:
        row["completion"] = chosen
        row["prompt"] = _after_system(row, [{"role": "user", "content": prompt}]) if isinstance(prompt, str) else prompt
    else:  # Each side is a whole conversation, whose prompt is what they share.
        pairs = zip(chosen[:-1], rejected if _are_turns(rejected) else chosen, strict=False)
        shared = next((index for index, (one, other) in enumerate(pairs) if one != other), len(chosen) - 1)
        lead = prompt if _are_turns(prompt) and prompt != chosen[: len(prompt)] else []
        is_unasked = isinstance(prompt, str) and not any(prompt.strip() in (turn["content"] or "") for turn in chosen)
        asked = [{"role": "user", "content": prompt}] * is_unasked
        row["prompt"], row["completion"] = _after_system(row, lead + chosen[:shared] + asked), chosen[shared:]


def _as_turns(side: object) -> Any:
    if isinstance(side, Mapping) and _has(side, "role", "from"):
        return [standard_turn(side)]
    return standard_turns(side, "chosen") if _are_turns(side) else side


def _take_reasoning(row: Fields) -> None:
    """A column of reasoning belongs to the last answer."""
    column = "messages" if "messages" in row else "completion"
    turns, thought = row.get(column, []), reasoning_of(row)
    if thought and _are_turns(turns) and turns[-1]["role"] == "assistant" and not reasoning_of(turns[-1]):
        row[column] = [*turns[:-1], {**turns[-1], "reasoning_content": thought}]
        for name in REASONING_COLUMNS:
            row.pop(name, None)
