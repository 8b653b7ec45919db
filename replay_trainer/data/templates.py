"""Applies a chat template: tokenizes a conversation, locates its answers, and detects what the template drops."""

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

# Matches the call by which a template inserts the current date, as those of Llama and gpt-oss do.
_STRFTIME_NOW = re.compile(r"""strftime_now\(\s*(["'])((?:(?!\1)[^\\])*)\1\s*\)""")
_MARKER = "zq{}qz"  # Stands in for a text, to find whether and where the template renders it.
_MAX_DIRECT_TURNS = 12  # Later answers are located in an excerpt, instead of by rendering all the turns before them.
_MAX_CACHED_SHAPES = 4096

Template = str | dict[str, str] | None
Templated = TypeVar("Templated")  # A tokenizer, a processor, or None.


def _templates(tokenizer: object) -> list[str]:
    """Return the tokenizer's chat templates. It may have several, by name."""
    templates = getattr(tokenizer, "chat_template", None) or {}
    return [templates] if isinstance(templates, str) else list(templates.values())


def template_time(tokenizer: object) -> str | None:
    """Return the current time as the chat template sees it, or None if the template does not use the time."""
    if not any(map(_STRFTIME_NOW.search, _templates(tokenizer))):
        return None
    clock = "{{ strftime_now('%Y-%m-%dT%H:%M:%S') }}"
    inner = getattr(tokenizer, "tokenizer", tokenizer)
    turns = [{"role": "user", "content": ""}]
    return str(cast(PreTrainedTokenizerBase, inner).apply_chat_template(turns, chat_template=clock, tokenize=False))


def template_at(template: Template, time: str | None) -> Template:
    """Return the template with each `strftime_now` call replaced by its result at `time`."""
    if time is None or not template:
        return template
    if not isinstance(template, str):
        return {name: str(template_at(text, time)) for name, text in template.items()}
    return _STRFTIME_NOW.sub(lambda call: json.dumps(datetime.fromisoformat(time).strftime(call[2])), template)


def with_template(tokenizer: Templated, template: Template) -> Templated:
    """Return the tokenizer with this template, as a copy if it differs, since the original is saved with the model."""
    if template == getattr(tokenizer, "chat_template", None):
        return tokenizer
    copied = copy.copy(tokenizer)
    cast(PreTrainedTokenizerBase, copied).chat_template = template
    if hasattr(copied, "tokenizer"):
        copied.tokenizer = with_template(copied.tokenizer, template)
    return copied


def tokenizer_at(tokenizer: Templated, time: str | None) -> Templated:
    """Return the tokenizer with the time in its chat template fixed at `time`."""
    return with_template(tokenizer, template_at(getattr(tokenizer, "chat_template", None), time))


def shared_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the common prefix of two sequences."""
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


@dataclass(frozen=True)
class ChatTemplate:
    """A tokenizer's chat template, with the options of one row.

    Attributes:
        takes_parts: Whether the template takes a turn's content as a list of parts, as most processors' do.
        options: The row's `tools` and `chat_template_kwargs`.
    """

    tokenizer: PreTrainedTokenizerBase
    takes_parts: bool = False
    options: Row = field(default_factory=dict)
    # For each shape of conversation: the function that adapts its turns, and whether the template drops its tools.
    _adapters: dict[Hashable, tuple[Callable[[Turn], Turn], bool]] = field(default_factory=dict)
    _warned: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, processing_class: object, tokenizer: PreTrainedTokenizerBase) -> "ChatTemplate":
        """Return the processor's template if it has one, and otherwise the tokenizer's."""
        processor_template = None if processing_class is tokenizer else getattr(processing_class, "chat_template", None)
        if not processor_template:
            return cls(tokenizer)
        template = cls(with_template(tokenizer, processor_template), takes_parts=True)
        # A few processors' templates take only text, and given a list of parts they fail or print its repr.
        with suppress(ValueError, jinja2.TemplateError):
            if "'type'" not in template.text([{"role": "user", "content": "?"}]):
                return template
        return replace(template, takes_parts=False)

    def for_row(self, row: Row) -> "ChatTemplate":
        """Return this template with the row's `tools` and `chat_template_kwargs` as its options."""
        kwargs = from_json(row.get("chat_template_kwargs"), "'chat_template_kwargs'") or {}
        if not isinstance(kwargs, Mapping):
            raise ValueError(f"'chat_template_kwargs' must be an object, not {kwargs!r:.60}.")
        if kwargs:
            reserved = inspect.signature(self.tokenizer.apply_chat_template).parameters.keys() - {"tools", "documents"}
            if clashes := sorted(kwargs.keys() & reserved):
                raise ValueError(
                    f"'chat_template_kwargs' is for the template's variables, and {clashes} is not. Drop it."
                )
        tools = from_json(row.get("tools"), "'tools'")
        if isinstance(tools, Mapping):
            tools = [tools]
        options = {"tools": tools or None, **kwargs}
        return replace(self, options={name: value for name, value in options.items() if value is not None})

    def ids(self, messages: Messages, to_answer: bool = False) -> list[int]:
        """Return the conversation's token ids. `to_answer` adds the generation prompt."""
        return self._apply(messages, add_generation_prompt=to_answer, tokenizer_kwargs={"verbose": False})["input_ids"]

    def text(self, messages: Messages, to_answer: bool = False) -> str:
        """Return the rendered conversation. `to_answer` adds the generation prompt."""
        return self._apply(messages, add_generation_prompt=to_answer, tokenize=False)

    def _apply(self, messages: Messages, **kwargs: Any) -> Any:
        if not self.tokenizer.chat_template:
            raise ValueError("the row is a conversation, but the tokenizer has no chat template. Give it one.")
        turns = [{key: value for key, value in turn.items() if value is not None} for turn in messages]
        for turn in turns:
            if self.takes_parts and "content" in turn:
                turn["content"] = as_parts(turn["content"])
        try:
            return self.tokenizer.apply_chat_template(turns, return_dict=True, **self.options, **kwargs)
        except TypeError as error:
            raise ValueError(f"the chat template cannot write this row ({error}). Check its turns.") from None

    def around_answer(self, prompt: Messages, following: Sequence[Turn] = ()) -> tuple[str, str]:
        """Return the rendered text before and after an answer to `prompt`, when `following` turns come after it."""
        before, _, after = self.text([*prompt, {"role": "assistant", "content": _MARKER}, *following]).rpartition(
            _MARKER
        )
        return before, after

    def end_of_turn(self, is_last: bool = True) -> int | None:
        """Return the token that ends the last answer, or an earlier one, if there is any. In gpt-oss they differ."""
        question = [{"role": "user", "content": "?"}]
        try:
            after = self.around_answer(question, () if is_last else question)[1]
        except (ValueError, jinja2.TemplateError):
            return None
        ids = self.tokenizer(after, add_special_tokens=False)["input_ids"]
        special = {*self.tokenizer.added_tokens_decoder, self.tokenizer.eos_token_id}
        return next((token for token in ids if token in special and not self._is_whitespace(token)), None)

    def _is_whitespace(self, token: int) -> bool:
        return not str(self.tokenizer.decode([token])).strip()

    def complete(self, messages: Messages) -> Messages:
        """Return the turns adapted to this template, and warn or raise if it would still drop part of them.

        The template is probed once for each shape of conversation: its roles, and what each turn holds.
        """
        turn_shapes = [
            (turn["role"], bool(turn.get("content")), len(turn.get("tool_calls") or ()), bool(reasoning_of(turn)))
            for turn in messages
        ]
        shape = (*turn_shapes, "tools" in self.options, repr(self._options_without_tools()))
        if shape not in self._adapters:
            if len(self._adapters) > _MAX_CACHED_SHAPES:
                self._adapters.clear()
            adapt = self._probe(messages)
            self._adapters[shape] = adapt, self._drops_tools(list(map(adapt, messages)))
        adapt, drops_tools = self._adapters[shape]
        adapted = [with_reasoning_names(adapt(turn)) for turn in messages]
        if drops_tools:
            self._warn_once(
                "The chat template has no place for 'tools', so they are written in the first turn, as JSON."
            )
            listing = f"Tools: {as_text(self.options['tools'])}\n\n"
            content = str(adapted[0].get("content") or "").removeprefix(listing)
            adapted[0] = adapted[0] | {"content": listing + content}
        return adapted

    def _options_without_tools(self) -> Row:
        return {name: value for name, value in self.options.items() if name != "tools"}

    def _drops_tools(self, messages: Messages) -> bool:
        """Return whether the row has tools, and the template renders the same text without them."""
        if "tools" not in self.options:
            return False
        marked, _ = _with_markers(messages)
        return self.text(marked) == replace(self, options=self._options_without_tools()).text(marked)

    def _probe(self, messages: Messages) -> Callable[[Turn], Turn]:
        """Warn or raise for what the template drops, and return a function that adapts a turn's tool calls to it."""
        marked, pieces = _with_markers(messages)
        adapt: Callable[[Turn], Turn] = dict
        try:
            text = self.text(marked)
        except ValueError:  # DeepSeek's templates take a call's arguments only as text.
            adapt = _with_arguments_as_text
            text = self.text(list(map(adapt, marked)))
        rendered = {int(number) for number in re.findall(_MARKER.format(r"(\d+)"), text)}
        lost = [piece for number, piece in enumerate(pieces) if number not in rendered]
        if any(kind == "call" for _, kind in lost):
            self._warn_once("The chat template has no place for tool calls, so they are written in the turn, as JSON.")
            self._probe([_with_calls_as_text(turn) for turn in messages])
            return _with_calls_as_text
        for index, kind in lost:
            turn = messages[index]
            if kind == "content" and not turn.get("tool_calls"):
                raise ValueError(
                    f"the chat template leaves out turn {index + 1}, whose role is {turn['role']!r}. Give it a role "
                    "and a place that the template writes, or use another template."
                )
            if kind == "content":
                self._warn_once("The chat template leaves out the text of a turn that also calls a tool.")
            elif index == len(messages) - 1:  # Thinking models' templates drop earlier reasoning on purpose.
                self._warn_once(
                    "The chat template leaves out the rows' reasoning. To train on it, put it in the content."
                )
        if messages[0]["role"] == "assistant":
            self._warn_once(
                "An assistant's turn that opens a conversation has no prompt, so it is used only as context."
            )
        return adapt

    def _warn_once(self, notice: str) -> None:
        if notice not in self._warned:
            self._warned.add(notice)
            warnings.warn(notice, stacklevel=2)

    def answers(self, messages: Messages, ids: list[int], first: int = 0) -> Iterator[tuple[int, int, int]]:
        """Yield the index of each assistant turn from turn `first` on, and the start and end of its tokens in `ids`.

        Later answers are located in a short excerpt of the conversation, so that the time is linear in its length.
        """
        answer_turns = [index for index, turn in enumerate(messages) if index and turn["role"] == "assistant"]
        last_user_turn = max((index for index, turn in enumerate(messages) if turn["role"] == "user"), default=0)
        end = 0
        for number, turn in enumerate(answer_turns):
            if turn < first:
                continue
            span = None
            if end and turn > _MAX_DIRECT_TURNS:
                next_answer = answer_turns[number + 1] if number + 1 < len(answer_turns) else None
                following = messages[turn + 1 : next_answer]
                if last_user_turn > turn and all(later["role"] != "user" for later in following):
                    # Templates render the turns after the last user turn differently, so the excerpt needs it.
                    following.append(messages[last_user_turn])
                opening = messages[: answer_turns[0]]
                recent = messages[answer_turns[number - 1] : turn + 1]
                span = self._span_from_excerpt(opening, recent, following, ids, end)
            start, end = span or self._span(messages, turn, ids)
            yield turn, start, end

    def _span_from_excerpt(
        self, opening: Messages, recent: Messages, following: Messages, ids: list[int], previous_end: int
    ) -> tuple[int, int] | None:
        """Return an answer's span in `ids` by rendering only an excerpt, or None if that gives other tokens.

        Args:
            opening: The turns before the conversation's first answer.
            recent: The turns from the previous answer to the one to locate, inclusive.
            following: The turns to render after that answer.
            ids: The tokens of the whole conversation.
            previous_end: Where the previous answer ends in `ids`.
        """
        excerpt = opening + recent + following
        try:
            excerpt_ids = self.ids(excerpt)
            _, excerpt_previous_end = self._span(excerpt, len(opening), excerpt_ids)
            start, end = self._span(excerpt, len(opening) + len(recent) - 1, excerpt_ids)
        except (ValueError, jinja2.TemplateError):
            return None
        shift = previous_end - excerpt_previous_end
        if excerpt_previous_end <= start and excerpt_ids[excerpt_previous_end:end] == ids[previous_end : end + shift]:
            return start + shift, end + shift
        return None

    def _span(self, messages: Messages, turn: int, ids: list[int]) -> tuple[int, int]:
        """Return the start and end in `ids` of the assistant turn at index `turn`."""
        start = shared_prefix(self.ids(messages[:turn], to_answer=True), ids)
        prefix_ids = ids if turn == len(messages) - 1 else self.ids(messages[: turn + 1])
        if ids[: len(prefix_ids)] == prefix_ids:
            return start, len(prefix_ids)
        # Templates such as Qwen3's render the last turn differently from earlier ones, and some add an end-of-text
        # token after it. So look for the first token that can close the turn.
        closing = next(token for token in reversed(prefix_ids) if not self._is_whitespace(token))
        ends = [ids.index(token, start) for token in (closing, self.end_of_turn(is_last=False)) if token in ids[start:]]
        if not ends:
            raise ValueError("the chat template does not show where an earlier assistant turn ends. Split the row.")
        return start, min(ends) + 1


def _with_markers(messages: Messages) -> tuple[Messages, list[tuple[int, str]]]:
    """Replace each content, reasoning and tool name by a numbered marker.

    Returns:
        The marked turns, and for each marker the index of its turn and the kind of text that it replaced.
    """
    pieces: list[tuple[int, str]] = []

    def mark(index: int, kind: str) -> str:
        pieces.append((index, kind))
        return _MARKER.format(len(pieces) - 1)

    marked = []
    for index, turn in enumerate(messages):
        marked_turn = dict(turn)
        if turn.get("content"):
            marked_turn["content"] = mark(index, "content")
        if reasoning_of(turn):
            marked_turn |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), mark(index, "reasoning"))
        if calls := turn.get("tool_calls"):
            marked_turn["tool_calls"] = [
                {**call, "function": {**call["function"], "name": mark(index, "call")}} for call in calls
            ]
        marked.append(marked_turn)
    return marked, pieces


def _with_arguments_as_text(turn: Turn) -> Turn:
    """Return the turn with the arguments of its tool calls as JSON strings."""
    calls = [
        {**call, "function": {**call["function"], "arguments": as_text(call["function"]["arguments"])}}
        for call in turn.get("tool_calls") or ()
    ]
    return {**turn, "tool_calls": calls} if calls else turn


def _with_calls_as_text(turn: Turn) -> Turn:
    """Return the turn with its tool calls appended to its content, as JSON."""
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls") or ()]
    rest = {key: value for key, value in turn.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [turn.get("content"), *calls]))}
