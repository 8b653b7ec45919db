"""A conversation through a chat template: its tokens, where each answer lies, and what the template leaves out."""

import copy
import inspect
import json
import re
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, TypeVar, cast

import jinja2
from transformers import PreTrainedTokenizerBase

from replay_trainer.data.columns import Row
from replay_trainer.data.media import as_parts
from replay_trainer.data.turns import Messages, Turn, as_text, from_json, reasoning_of, with_reasoning_names

# A template that writes the day, as Llama's and gpt-oss's do.
_NOW = re.compile(r"""strftime_now\(\s*(["'])((?:(?!\1)[^\\])*)\1\s*\)""")
_MARK = "zq{}qz"
_MOST_DIRECT_TURNS = 12
_MOST_SHAPES = 4096

Template = str | dict[str, str] | None
Templated = TypeVar("Templated")  # A tokenizer, a processor, or None.


def _templates(tokenizer: object) -> list[str]:
    """A tokenizer may have several, by name."""
    found = getattr(tokenizer, "chat_template", None) or {}
    return [found] if isinstance(found, str) else list(found.values())


def template_time(tokenizer: object) -> str | None:
    """The time as its chat template would find it, or None if that never asks."""
    if not any(map(_NOW.search, _templates(tokenizer))):
        return None
    clock = "{{ strftime_now('%Y-%m-%dT%H:%M:%S') }}"
    inner = getattr(tokenizer, "tokenizer", tokenizer)
    turns = [{"role": "user", "content": ""}]
    return str(cast(PreTrainedTokenizerBase, inner).apply_chat_template(turns, chat_template=clock, tokenize=False))


def template_at(template: Template, time: str | None) -> Template:
    """The same template with its clock stopped."""
    if time is None or not template:
        return template
    if not isinstance(template, str):
        return {name: str(template_at(own, time)) for name, own in template.items()}
    return _NOW.sub(lambda call: json.dumps(datetime.fromisoformat(time).strftime(call[2])), template)


def with_template(tokenizer: Templated, template: Template) -> Templated:
    """The user's own keeps its template, which is saved with the model."""
    if template == getattr(tokenizer, "chat_template", None):
        return tokenizer
    copied = copy.copy(tokenizer)
    cast(PreTrainedTokenizerBase, copied).chat_template = template
    if hasattr(copied, "tokenizer"):
        copied.tokenizer = with_template(copied.tokenizer, template)
    return copied


def tokenizer_at(tokenizer: Templated, time: str | None) -> Templated:
    return with_template(tokenizer, template_at(getattr(tokenizer, "chat_template", None), time))


def shared_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


@dataclass(frozen=True)
class ChatTemplate:
    """A tokenizer's, with one row's `tools` and `chat_template_kwargs` as `options`. A processor's `takes_parts`."""

    tokenizer: PreTrainedTokenizerBase
    takes_parts: bool = False
    options: Row = field(default_factory=dict)
    # By the shape of a conversation: what fits a turn to the template, and whether that leaves the tools out.
    _fitters: dict[Hashable, tuple[Callable[[Turn], Turn], bool]] = field(default_factory=dict)
    _said: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, processing_class: object, tokenizer: PreTrainedTokenizerBase) -> "ChatTemplate":
        """A processor's template comes before its tokenizer's. Most take a turn only as parts, a few only as text."""
        own = None if processing_class is tokenizer else getattr(processing_class, "chat_template", None)
        if not own:
            return cls(tokenizer)
        found = cls(with_template(tokenizer, own), takes_parts=True)
        with suppress(ValueError, jinja2.TemplateError):
            if "'type'" not in found.text([{"role": "user", "content": "?"}]):
                return found
        return replace(found, takes_parts=False)

    def for_row(self, row: Row) -> "ChatTemplate":
        options = from_json(row.get("chat_template_kwargs"), "'chat_template_kwargs'") or {}
        if not isinstance(options, Mapping):
            raise ValueError(f"'chat_template_kwargs' must be an object, not {options!r:.60}.")
        own = inspect.signature(self.tokenizer.apply_chat_template).parameters.keys() if options else set()
        if taken := sorted(options.keys() & own - {"tools", "documents"}):
            raise ValueError(f"'chat_template_kwargs' is for the template's variables, and {taken} is not. Drop it.")
        tools = from_json(row.get("tools"), "'tools'")
        given = {"tools": ([tools] if isinstance(tools, Mapping) else tools) or None, **options}
        return replace(self, options={name: value for name, value in given.items() if value is not None})

    def ids(self, messages: Messages, to_answer: bool = False) -> list[int]:
        return self._apply(messages, add_generation_prompt=to_answer, tokenizer_kwargs={"verbose": False})["input_ids"]

    def text(self, messages: Messages, to_answer: bool = False) -> str:
        return self._apply(messages, add_generation_prompt=to_answer, tokenize=False)

    def _apply(self, messages: Messages, **how: Any) -> Any:
        if not self.tokenizer.chat_template:
            raise ValueError("the row is a conversation, but the tokenizer has no chat template. Give it one.")
        turns = [{key: value for key, value in turn.items() if value is not None} for turn in messages]
        for turn in (turn for turn in turns if self.takes_parts and "content" in turn):
            turn["content"] = as_parts(turn["content"])
        try:
            return self.tokenizer.apply_chat_template(turns, return_dict=True, **self.options, **how)
        except TypeError as error:
            raise ValueError(f"the chat template cannot write this row ({error}). Check its turns.") from None

    def around_answer(self, prompt: Messages, following: Sequence[Turn] = ()) -> tuple[str, str]:
        """The text before and after an answer to the prompt."""
        before, _, after = self.text([*prompt, {"role": "assistant", "content": _MARK}, *following]).rpartition(_MARK)
        return before, after

    def end_of_turn(self, is_last: bool = True) -> int | None:
        """The token that closes an answer. gpt-oss has another for earlier ones."""
        question = [{"role": "user", "content": "?"}]
        try:
            after = self.around_answer(question, () if is_last else question)[1]
        except (ValueError, jinja2.TemplateError):
            return None
        ids = self.tokenizer(after, add_special_tokens=False)["input_ids"]
        marks = {*self.tokenizer.added_tokens_decoder, self.tokenizer.eos_token_id}
        return next((token for token in ids if token in marks and str(self.tokenizer.decode([token])).strip()), None)

    def complete(self, messages: Messages) -> Messages:
        """Turns of which the template loses nothing unannounced. It is tried once on each shape of conversation."""
        turns = [
            (t["role"], bool(t.get("content")), len(t.get("tool_calls") or ()), bool(reasoning_of(t))) for t in messages
        ]
        shape = (*turns, "tools" in self.options, repr({k: v for k, v in self.options.items() if k != "tools"}))
        if shape not in self._fitters:
            if len(self._fitters) > _MOST_SHAPES:
                self._fitters.clear()
            fit = self._try(messages)
            self._fitters[shape] = fit, self._drops_tools(list(map(fit, messages)))
        fit, drops_tools = self._fitters[shape]
        fitted = [with_reasoning_names(fit(turn)) for turn in messages]
        if drops_tools:
            self._say("The chat template has no place for 'tools', so they are written in the first turn, as JSON.")
            listing = f"Tools: {as_text(self.options['tools'])}\n\n"
            fitted[0] = fitted[0] | {"content": listing + str(fitted[0].get("content") or "").removeprefix(listing)}
        return fitted

    def _drops_tools(self, messages: Messages) -> bool:
        if "tools" not in self.options:
            return False
        marked, others = _marked(messages)[0], {name: value for name, value in self.options.items() if name != "tools"}
        return self.text(marked) == replace(self, options=others).text(marked)

    def _try(self, messages: Messages) -> Callable[[Turn], Turn]:
        """Refuse or warn of what is left out. Returns what fits a turn's tool calls to the template."""
        marked, pieces = _marked(messages)
        fit: Callable[[Turn], Turn] = dict
        try:
            text = self.text(marked)
        except ValueError:  # DeepSeek's take the arguments only as text.
            fit, marked = _with_arguments_as_text, list(map(_with_arguments_as_text, marked))
            text = self.text(marked)
        written = {int(number) for number in re.findall(_MARK.format(r"(\d+)"), text)}
        lost = [piece for number, piece in enumerate(pieces) if number not in written]
        if any(kind == "call" for _, kind in lost):
            self._say("The chat template has no place for tool calls, so they are written in the turn, as JSON.")
            self._try([_with_calls_as_text(turn) for turn in messages])
            return _with_calls_as_text
        for index, kind in lost:
            turn = messages[index]
            if kind == "content" and not turn.get("tool_calls"):
                raise ValueError(
                    f"the chat template leaves out turn {index + 1}, whose role is {turn['role']!r}. Give it a role "
                    "and a place that the template writes, or use another template."
                )
            if kind == "content":
                self._say("The chat template leaves out the text of a turn that also calls a tool.")
            elif index == len(messages) - 1:  # Thinking models' templates drop earlier thoughts on purpose.
                self._say("The chat template leaves out the rows' reasoning. To train on it, put it in the content.")
        if messages[0]["role"] == "assistant":
            self._say("An assistant's turn that opens a conversation answers nothing, and is taken as context.")
        return fit

    def _say(self, notice: str) -> None:
        if notice not in self._said:
            self._said.add(notice)
            warnings.warn(notice, stacklevel=2)

    def answers(self, messages: Messages, ids: list[int], first: int = 0) -> Iterator[tuple[int, int, int]]:
        """Each assistant's turn from `first`, and where in `ids` the model starts and ends it. The time is linear."""
        turns = [index for index, turn in enumerate(messages) if index and turn["role"] == "assistant"]
        last_question = max((index for index, turn in enumerate(messages) if turn["role"] == "user"), default=0)
        end = 0
        for place, turn in enumerate(turns):
            if turn < first:
                continue
            found = None
            if end and turn > _MOST_DIRECT_TURNS:
                following = messages[turn + 1 : turns[place + 1] if place + 1 < len(turns) else None]
                if last_question > turn and all(later["role"] != "user" for later in following):
                    following.append(messages[last_question])  # Templates write the turns after it otherwise.
                recent = messages[turns[place - 1] : turn + 1]
                found = self._in_excerpt(messages[: turns[0]], recent, following, ids, end)
            start, end = found or self._span(messages, turn, ids)
            yield turn, start, end

    def _in_excerpt(
        self, opening: Messages, recent: Messages, following: Messages, ids: list[int], after: int
    ) -> tuple[int, int] | None:
        """Find the last of `recent` without the turns before them, if that gives the tokens that `ids` has there."""
        excerpt = opening + recent + following
        try:
            own = self.ids(excerpt)
            earlier = self._span(excerpt, len(opening), own)[1]
            start, end = self._span(excerpt, len(opening) + len(recent) - 1, own)
        except (ValueError, jinja2.TemplateError):
            return None
        shift = after - earlier
        return (
            (start + shift, end + shift) if earlier <= start and own[earlier:end] == ids[after : end + shift] else None
        )

    def _span(self, messages: Messages, turn: int, ids: list[int]) -> tuple[int, int]:
        start = shared_prefix(self.ids(messages[:turn], to_answer=True), ids)
        through = ids if turn == len(messages) - 1 else self.ids(messages[: turn + 1])
        if ids[: len(through)] == through:
            return start, len(through)
        # Templates such as Qwen3's write the last turn unlike earlier ones. Some then end the whole text too.
        closing = next(token for token in reversed(through) if str(self.tokenizer.decode([token])).strip())
        ends = [ids.index(token, start) for token in (closing, self.end_of_turn(is_last=False)) if token in ids[start:]]
        if not ends:
            raise ValueError("the chat template does not show where an earlier assistant turn ends. Split the row.")
        return start, min(ends) + 1


def _marked(messages: Messages) -> tuple[Messages, list[tuple[int, str]]]:
    """With a numbered mark for each text, and the turn and kind that each number stands for."""
    pieces: list[tuple[int, str]] = []

    def mark(index: int, kind: str) -> str:
        pieces.append((index, kind))
        return _MARK.format(len(pieces) - 1)

    marked = []
    for index, turn in enumerate(messages):
        own = dict(turn, **{"content": mark(index, "content")} if turn.get("content") else {})
        if reasoning_of(turn):
            own |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), mark(index, "reasoning"))
        if calls := turn.get("tool_calls"):
            own["tool_calls"] = [{**c, "function": {**c["function"], "name": mark(index, "call")}} for c in calls]
        marked.append(own)
    return marked, pieces


def _with_arguments_as_text(turn: Turn) -> Turn:
    calls = [
        {**call, "function": {**call["function"], "arguments": as_text(call["function"]["arguments"])}}
        for call in turn.get("tool_calls") or ()
    ]
    return {**turn, "tool_calls": calls} if calls else turn


def _with_calls_as_text(turn: Turn) -> Turn:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls") or ()]
    rest = {key: value for key, value in turn.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [turn.get("content"), *calls]))}
