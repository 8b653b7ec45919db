"""Converts other tools' row layouts to the standard formats.

Those are `text`, `messages`, `prompt` with `completion`, and `segments`. Each conversion removes the columns that it
uses, so any that remain can be named in a warning. The `_take_*` functions change the row in place.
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
    parse_bool,
    reasoning_of,
    standard_turn,
    standard_turns,
    text_of,
)

_TURN_COLUMNS = ("messages", "prompt", "completion")
_LIST_COLUMNS = {*_TURN_COLUMNS, "conversations", "chosen", "rejected", "choices", "history", "segments", "tools"}
_LIST_COLUMNS |= {"contents", "answers", "system", "input", "preferred_output", "non_preferred_output", "conversation"}
# A row with one of these columns is an evaluation item. Its `response` is some model's output, not a target.
_CRITERION_COLUMNS = ("choices", "pattern", "schema")
CHECK_COLUMNS = (*_CRITERION_COLUMNS, "answer")


def to_trl_format(row: Row, chat: bool = True) -> Row:
    """Convert a ShareGPT, Alpaca, OpenAI or Gemini row to the conversational format of TRL.

    Args:
        row: Any row. One that is tokenized, or has image or audio parts, is returned as it is.
        chat: Whether the model has a chat template. If not, an Alpaca row becomes plain text.
    """
    if not isinstance(row, Mapping) or not is_missing(row.get("input_ids")):
        return row
    # Media parts are already in TRL's format. Our own processing replaces them first, in `with_placeholders`.
    if any(True for _ in media_parts(row)):
        return row
    fields: Fields = {column: None if is_missing(value) else _as_list(column, value) for column, value in row.items()}
    if api_layouts.is_gemini(fields) and not _has(fields, "messages"):
        api_layouts.from_gemini(fields)
    elif _has(fields, "preferred_output"):
        api_layouts.from_openai_preference(fields)
        fields |= {side: _as_turns(fields[side]) for side in ("chosen", "rejected")}
    elif _has(fields, "conversations") and not _has(fields, "messages"):
        fields["messages"] = standard_turns(fields.pop("conversations"), "conversations")
    elif _are_turns(fields.get("conversation")) and not _has(fields, "messages", "prompt"):
        fields["messages"] = fields.pop("conversation")
    elif _has(fields, "instruction") and not _has(fields, "messages", "prompt"):
        fields = with_known_names(fields)
        _take_alpaca(fields, chat)
    elif _has(fields, "question") and _has(fields, "choices") and not _has(fields, "prompt"):
        fields["prompt"] = _take_text(fields, "context", "question")

    for column in _TURN_COLUMNS:
        if isinstance(fields.get(column), list):
            fields[column] = standard_turns(fields[column], column)
    for column in ("messages", "prompt"):
        if _are_turns(fields.get(column)):
            fields[column] = _take_system(fields, fields[column])
            _take_tools(fields, fields[column])
            break
    for column in TEMPLATE_COLUMNS:
        if column in fields and is_blank(fields[column]):
            fields[column] = None
    if isinstance(fields.get("tools"), list):  # Store as JSON, so that Arrow does not merge the tools' parameters.
        fields["tools"] = json.dumps(fields["tools"])
    return fields


def standard_row(row: Row, chat: bool = True, answers: bool = False) -> Row:
    """Convert a row in any supported layout to a standard format, for a generative model.

    Args:
        row: Any row. One that is already tokenized is returned as it is.
        chat: Whether the model has a chat template.
        answers: Use the `answer` to a `prompt` as its completion, instead of as a reference for generated text.
    """
    if not isinstance(row, Mapping) or not is_missing(row.get("input_ids")):
        return row
    fields = {
        column: value for column, value in to_trl_format(with_known_names(row), chat).items() if value is not None
    }
    _check_not_single_message(fields)
    if "answers" in fields and "question" in fields and not _has(fields, "answer", "choices", "messages", "text"):
        api_layouts.from_squad(fields)
    if chat and "chosen" in fields:
        _take_transcripts(fields)
    is_question = False
    if not _has(fields, "messages", "prompt", "text", "segments"):
        is_question = _take_question(fields)
    _take_last_answer(fields, answers)

    is_eval_item = _has(fields, *_CRITERION_COLUMNS) or isinstance(fields.get("answer"), list)
    answer_is_reference = "answer" in fields and not answers and not is_question
    if "chosen" in fields and not _has(fields, "completion", "text"):
        _take_chosen(fields)
    elif "prompt" in fields and "completion" not in fields and not is_eval_item and not answer_is_reference:
        for column in ("answer", "response", "output"):
            if column in fields:
                fields["completion"] = as_text(fields.pop(column))
                is_question = True
                _take_input(fields)
                break

    if isinstance(fields.get("prompt"), str) and (is_question or _has(fields, "system", "system_prompt")):
        turns = _take_history(fields) if _holds_pairs(fields.get("history")) else []
        turns.append({"role": "user", "content": fields["prompt"]})
        fields["prompt"] = _as_prompt(_take_system(fields, turns), chat)
    if _are_turns(fields.get("prompt")) and isinstance(fields.get("completion"), str):
        fields["completion"] = [{"role": "assistant", "content": fields["completion"]}]
    _take_reasoning(fields)
    return fields


def _check_not_single_message(row: Row) -> None:
    if is_speaker(row.get("role")) and _has(row, "text", "content") and not _has(row, "messages", "prompt", "label"):
        raise ValueError(
            "the row is a single message with a 'role'. Those are joined only by 'message_id' and 'parent_id', and not "
            "in a stream. Give each conversation one row of 'messages', or drop 'role' to use each text alone."
        )


def _take_tools(row: Fields, turns: Messages) -> None:
    """Convert OpenAI's older `functions` to `tools`, and drop tools that the system turn already lists."""
    if re.match(r"\s*\[\s*\{", as_text(row.get("functions"))) and is_blank(row.get("tools")):
        functions = from_json(row.pop("functions"), "'functions'")
        row["tools"] = [{"type": "function", "function": function} for function in functions]
    if api_layouts.system_lists_tools(turns, row.get("tools")):  # The template would render them a second time.
        row["tools"] = None


def _take_transcripts(row: Fields) -> None:
    """Parse the "Human: ... Assistant: ..." transcripts in a preference pair's prompt, or else in its two sides."""
    if prompt := api_layouts.transcript_turns(row.get("prompt")):
        row["prompt"] = prompt
        row |= {side: row[side].strip() for side in ("chosen", "rejected") if isinstance(row.get(side), str)}
    elif not _has(row, "prompt", "messages"):
        row |= {side: api_layouts.transcript_turns(row.get(side)) or row.get(side) for side in ("chosen", "rejected")}


def is_undesirable(row: Row) -> bool:
    """Return whether the row is a KTO example of a bad answer. A `label` of 0 does not count: it may be a class."""
    if not isinstance(row, Mapping) or not _has(row, "completion", "messages"):
        return False
    label = row.get("label")
    return parse_bool(row.get("kto_tag")) is False or (
        parse_bool(label) is False and str(label).strip().lower() == "false"
    )


def _has(row: Row, *columns: str) -> bool:
    """Return whether any of the columns has a value other than None."""
    return any(row.get(column) is not None for column in columns)


def _are_turns(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, Mapping) for turn in value)


def _as_list(column: str, value: object) -> Any:
    """Convert arrays and tuples to lists, at any depth, in columns that hold lists. pandas gives lists as arrays."""
    if column not in _LIST_COLUMNS:
        return value
    if isinstance(value, np.ndarray | tuple | list):
        return [_as_list(column, entry) for entry in (value.tolist() if isinstance(value, np.ndarray) else value)]
    return {key: _as_list(column, entry) for key, entry in value.items()} if isinstance(value, dict) else value


def _take_text(row: Fields, *columns: str) -> str:
    """Remove the columns from the row, and return their texts joined by blank lines, in the order given."""
    for column in {"instruction", "question"}.intersection(columns):
        if isinstance(row.get(column), Mapping | list):
            raise ValueError(f"{column!r} must be text, not {row[column]!r:.60}. Give each question its own row.")
    values = [row.pop(column, None) for column in columns]
    return "\n\n".join(as_text(value) for value in values if not is_blank(value) and value != [])


def _take_system(row: Fields, turns: Messages) -> Messages:
    """Remove the row's system prompt columns, and return the turns preceded by those that they do not begin with."""
    prompts = []
    for column in ("system", "system_prompt"):
        value = row.pop(column, None)
        text = "" if is_blank(value) else text_of(value)
        if text and text not in prompts:
            prompts.append(text)
    existing = [turn.get("content") for turn in turns[:1] if turn.get("role") == "system"]
    return [{"role": "system", "content": text} for text in prompts if text not in existing] + turns


def _as_prompt(turns: Messages, chat: bool) -> Messages | str:
    return turns if chat else "".join(f"{turn['content']}\n\n" for turn in turns)


def _take_alpaca(row: Fields, chat: bool) -> None:
    """Convert an Alpaca row, or a Dolly row, which has `context` and `response` for `input` and `output`."""
    texts = [
        as_text(row[name]).strip() for name in ("instruction", "output", "response") if not is_blank(row.get(name))
    ]
    if len(texts) > 1 and all(text in str(row.get("text")) for text in texts):
        row.pop("text", None)  # It only repeats the other columns, in a prompt template.
    turns = _take_history(row)
    turns.append({"role": "user", "content": _take_text(row, "instruction", "input", "context", "question")})
    row["prompt"] = _as_prompt(_take_system(row, turns), chat)
    column = next((name for name in ("output", "response", "completion") if row.get(name) is not None), None)
    if column and not _are_turns(row.get("completion")):
        answer = as_text(row.pop(column))
        row["completion"] = [{"role": "assistant", "content": answer}] if chat else answer
    for column in ("output", "response"):
        if column in row and row[column] is None:
            del row[column]


def _take_history(row: Fields) -> Messages:
    """Remove the row's `history` of [question, answer] pairs, and return it as turns."""
    history = row.pop("history", None)
    if is_blank(history):
        return []
    turns: Messages = []
    pairs = from_json(history, "'history'")
    if not _holds_pairs(pairs):
        raise ValueError(f"'history' must be a list of [question, answer] pairs, not {history!r:.60}.")
    for pair in pairs:
        turns += [{"role": "user", "content": as_text(pair[0])}, {"role": "assistant", "content": as_text(pair[1])}]
    return turns


def _holds_pairs(history: object) -> bool:
    return isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)


def _take_question(row: Fields) -> bool:
    """Make a prompt of `question`, or of `input` or `query` if the row has an answer. Return whether there was one."""
    if "question" in row:
        row["prompt"] = _take_text(row, "passage", "context", "question")
    elif _has(row, "output", "response", "answer", "chosen"):
        for column in ("input", "query"):
            if isinstance(row.get(column), str):
                row["prompt"] = _take_text(row, "context", column)
                break
    return "prompt" in row


def _take_input(row: Fields) -> None:
    """Put `context` before a text prompt and `input` after it, unless the prompt already contains them."""
    prompt = row["prompt"]
    if not isinstance(prompt, str):
        return

    def is_unquoted(column: str) -> bool:
        return isinstance(row.get(column), str) and row[column] not in prompt

    columns = [column for column in ("context", "prompt", "input") if column == "prompt" or is_unquoted(column)]
    if len(columns) > 1:
        row["prompt"] = _take_text(row, *columns)


def _take_last_answer(row: Fields, answers: bool) -> None:
    """Append the reply to `messages` if it is in a column of its own, as it often is in logs."""
    turns = row.get("messages", [])
    if not _are_turns(turns) or turns[-1]["role"] == "assistant" or _has(row, "prompt", "chosen", *_CRITERION_COLUMNS):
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
    """Convert a preference pair to its prompt and its chosen answer."""
    if _are_turns(row.get("messages")) and row["messages"][-1]["role"] == "assistant":
        return  # UltraFeedback repeats the chosen conversation in `messages`.
    chosen = _as_turns(row.pop("chosen", None))
    rejected = _as_turns(row.pop("rejected", None))
    prompt = row.pop("messages", None) or row.pop("prompt", None)
    if isinstance(chosen, str) and prompt is None:
        row["text"] = chosen
    elif not _are_turns(chosen):
        row["prompt"] = prompt
        row["completion"] = as_text(chosen)
    elif chosen[0]["role"] == "assistant" and prompt is not None:
        row["completion"] = chosen
        row["prompt"] = _take_system(row, [{"role": "user", "content": prompt}]) if isinstance(prompt, str) else prompt
    else:  # Each side is a whole conversation, and the prompt is their common prefix.
        pairs = zip(chosen[:-1], rejected if _are_turns(rejected) else chosen, strict=False)
        shared = next((index for index, (one, other) in enumerate(pairs) if one != other), len(chosen) - 1)
        turns = chosen[:shared]
        # A `prompt` column is added only if the conversation does not already contain it.
        if _are_turns(prompt) and prompt != chosen[: len(prompt)]:
            turns = prompt + turns
        elif isinstance(prompt, str) and not any(prompt.strip() in (turn["content"] or "") for turn in chosen):
            turns.append({"role": "user", "content": prompt})
        row["prompt"] = _take_system(row, turns)
        row["completion"] = chosen[shared:]


def _as_turns(side: object) -> Any:
    """Return one side of a preference pair as standard turns, or unchanged if it is not a conversation."""
    if isinstance(side, Mapping) and _has(side, "role", "from"):
        return [standard_turn(side)]
    return standard_turns(side, "chosen") if _are_turns(side) else side


def _take_reasoning(row: Fields) -> None:
    """Move a reasoning column into the last assistant turn, unless that turn has its own."""
    column = "messages" if "messages" in row else "completion"
    turns = row.get(column, [])
    reasoning = reasoning_of(row)
    if reasoning and _are_turns(turns) and turns[-1]["role"] == "assistant" and not reasoning_of(turns[-1]):
        row[column] = [*turns[:-1], {**turns[-1], "reasoning_content": reasoning}]
        for name in REASONING_COLUMNS:
            row.pop(name, None)
