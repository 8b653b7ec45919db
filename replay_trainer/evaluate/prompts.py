"""Builds the requests for a prompt: an answer's likelihood, a generation, and whether the model ends its turn."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import jinja2
import torch

from replay_trainer.data.columns import REASONING_COLUMNS, Row
from replay_trainer.data.model_kinds import IGNORED
from replay_trainer.data.processing import Collated, MediaCollator
from replay_trainer.data.templates import shared_prefix
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.data.turns import Messages, Turn, call_as_json, from_json
from replay_trainer.evaluate.lm_eval_tasks import Conversation
from replay_trainer.inference.requests import (
    Answer,
    Batched,
    Decoding,
    Generation,
    Likelihood,
    Request,
    ThinkingGeneration,
    ToolCall,
)
from replay_trainer.inference.thoughts import has_closing, open_thought, without_thought
from replay_trainer.inference.tool_calls import SAMPLE_ID, SAMPLE_NAME, CallFormat

_SAMPLE_PROMPT: Messages = [{"role": "user", "content": "?"}]
_SAMPLE_FUNCTION = {"name": SAMPLE_NAME, "description": "?", "parameters": {"type": "object", "properties": {}}}
_SAMPLE_TOOLS: Row = {"tools": [{"type": "function", "function": _SAMPLE_FUNCTION}]}


@dataclass(frozen=True)
class PromptEncoder:
    """Encodes prompts for one model.

    Every `row` argument is in the standard columns, and may have images, audio, tools or language tags.
    """

    encoder: Encoder

    @cached_property
    def processing(self) -> MediaCollator:
        return MediaCollator(self.encoder)

    def _media_inputs(self, prompt: str | Messages, row: Row) -> Collated:
        if self.encoder.kind == "causal":
            return self.processing.prompted(row, prompt)
        return self.processing.media_inputs(row)

    def _continuation_requests(
        self, prompt: str | Messages, texts: list[str], row: Row, prefill: str = ""
    ) -> tuple[list[Request], bool]:
        """Return a request for the likelihood of each text after the prompt, and whether any was truncated.

        Truncation is from the left, since the answer follows the prompt's end. `prefill` starts a chat's answer.
        """
        if self.processing.claims(row):
            inputs = self._media_inputs(prompt, row)
            if self.encoder.kind == "causal":
                return [Batched(self.processing.continued(inputs, text)) for text in texts], False
            targets = (torch.tensor([self.encoder.for_languages(row).target_ids(text)]) for text in texts)
            return [Batched(Collated(inputs, labels=labels)) for labels in targets], False
        prompt = self.encoder.clipper(keeps_end=True)(prompt)
        context = prompt if isinstance(prompt, str) else self.ids_before_answer(prompt, row) + self.token_ids(prefill)
        requests: list[Request] = []
        truncated = False
        for text in texts:
            encoded = self.encoder.continuation(context, text)
            if not self.encoder.labelled_tokens(encoded):
                raise ValueError(f"the continuation {text!r} has no tokens to score.")
            input_ids = self._truncate_left(encoded["input_ids"])
            requests.append(Likelihood(input_ids, self._truncate_left(encoded["labels"])))
            truncated |= input_ids != encoded["input_ids"]
        return requests, truncated

    def _truncate_left(self, ids: list[int]) -> list[int]:
        return ids[-(self.encoder.max_length or 0) :]

    def ids_before_answer(self, prompt: Messages, row: Row) -> list[int]:
        """Return the token ids that precede the answer.

        For a thinking model they end with an empty thought, as its template would write it.
        """
        ids = self.encoder.prompt_ids(prompt, row)
        template = self.encoder.template.for_row(row)
        prompt_text = template.text(prompt, to_answer=True)
        before_answer = template.around_answer(prompt)[0]
        thought = before_answer[len(prompt_text) :] if before_answer.startswith(prompt_text) else ""
        if not has_closing(thought):
            thought = open_thought(self.encoder.tokenizer, ids) or ""
        return ids + self.token_ids(thought)

    def render_answer(self, prompt: str | Messages, turns: Messages, row: Row, with_end: bool = False) -> str:
        """Return the answer `turns` as the chat template writes them, with tool calls but without any thought.

        `with_end` keeps the text that closes the turn.
        """
        if isinstance(prompt, str):
            raise ValueError("the answer calls a tool, so the prompt must be a conversation.")
        template = self.encoder.template.for_row(row)
        turns = [{key: value for key, value in turn.items() if key not in REASONING_COLUMNS} for turn in turns]
        whole = template.complete([*prompt, *turns])
        prompt_turns = whole[: len(prompt)]
        text = template.text(whole)
        before, after = template.around_answer(prompt_turns)
        before = before if text.startswith(before) else template.text(prompt_turns, to_answer=True)
        answer = text[shared_prefix(before, text) :]
        answer = without_thought(answer) if has_closing(answer) else answer
        return answer.rstrip() if with_end else answer.removesuffix(after)

    def tool_call_texts(self, prompt: str | Messages, turn: Turn, row: Row) -> list[str]:
        """Return the accepted texts of a tool call: as the model writes it, and as a server's parsed call reads."""
        calls = [call_as_json(call["function"]["name"], call["function"]["arguments"]) for call in turn["tool_calls"]]
        texts = ["\n".join(filter(None, [turn.get("content"), *calls]))]
        if self.encoder.processing_class is None:
            return texts
        ids = self.token_ids(self.render_answer(prompt, [turn], row))
        return [str(self.encoder.tokenizer.decode(ids, skip_special_tokens=True)), *texts]

    @cached_property
    def _call_format(self) -> CallFormat | None:
        def render(arguments: Mapping[str, object]) -> str:
            call = {"type": "function", "id": SAMPLE_ID, "function": {"name": SAMPLE_NAME, "arguments": arguments}}
            turn = {"role": "assistant", "content": "", "tool_calls": [call]}
            return self.render_answer(_SAMPLE_PROMPT, [turn], _SAMPLE_TOOLS)

        return CallFormat.of(render)

    def read_calls(self, row: Row, answer: Answer) -> list[ToolCall]:
        """Return the tool calls in a generated answer to the row. A server has parsed them already."""
        if "calls" in answer or "predictions" not in answer:
            return answer.get("calls", [])
        if answer.get("thought_is_closed") is False or self._call_format is None:
            return []
        text = without_thought(str(self.encoder.tokenizer.decode(answer["predictions"])))
        return self._call_format.parse(text, _string_parameters(from_json(row.get("tools"), "'tools'")))

    @cached_property
    def takes_tools(self) -> bool:
        """Whether the chat template writes out the tools on offer. That of a server is assumed to."""
        if self.encoder.processing_class is None:
            return True
        try:
            return SAMPLE_NAME in self.encoder.template.for_row(_SAMPLE_TOOLS).text(_SAMPLE_PROMPT, to_answer=True)
        except (ValueError, jinja2.TemplateError):
            return False

    def token_ids(self, text: str) -> list[int]:
        """Tokenize `text` without special tokens."""
        return self.encoder.tokenizer(text, add_special_tokens=False)["input_ids"]

    def _end_of_turn_requests(self, prompt: str | Messages, answer: Request) -> list[Request]:
        """Return a request for whether the model ends its turn after `answer`, or none if this is not a chat."""
        is_chat = not isinstance(prompt, str) and self.encoder.end_of_turn is not None
        return self._end_token_requests(answer.input_ids) if is_chat and isinstance(answer, Likelihood) else []

    def _final_end_of_turn_requests(self, row: Row, scored: Request) -> list[Request]:
        """Return a request for whether the model ends the last assistant turn, unless `scored` already shows that.

        `scored` has no end-of-turn label if the conversation was truncated, or if its template closes no turn.
        """
        end = self.encoder.end_of_turn
        turns = row.get("messages") or row.get("prompt")
        if end is None or not isinstance(turns, list) or not isinstance(scored, Likelihood) or end in scored.labels:
            return []
        if not row.get("messages"):
            turns = turns + row["completion"]
        last = max((index for index, turn in enumerate(turns) if turn["role"] == "assistant"), default=len(turns))
        template = self.encoder.template.for_row(row)
        turns = self.encoder.clipper(keeps_end=True)(turns[: last + 1])
        ids = template.ids(template.complete(turns))
        if template.end_of_turn() == end and end in ids:
            last_end = len(ids) - 1 - ids[::-1].index(end)
            ids = ids[:last_end]
        return self._end_token_requests(ids)

    def _end_token_requests(self, ids: list[int]) -> list[Request]:
        """Return a request for the likelihood of the end-of-turn token after `ids`."""
        end = self.encoder.end_of_turn
        assert end is not None
        ids = self._truncate_left([*ids, end])
        return [Likelihood(ids, [IGNORED] * (len(ids) - 1) + [end])]

    def generation(
        self, prompt: str | Messages, limit: int, stop: tuple[str, ...], row: Row, prefill: str = ""
    ) -> tuple[Request, bool]:
        """Return a request to generate from the prompt, and whether the prompt was truncated.

        Args:
            prompt: Raw text, or a conversation.
            limit: The maximum number of new tokens.
            stop: Strings that end the generation.
            row: Supplies any media, tools and language tags.
            prefill: The text that a chat's answer must begin with.
        """
        is_causal = self.encoder.kind == "causal"
        if self.processing.claims(row):
            empty_target = () if is_causal else tuple(self.encoder.for_languages(row).target_ids(""))
            return Decoding(self._media_inputs(prompt, row), limit, stop, empty_target), False
        prompt = self.encoder.clipper(keeps_end=True)(prompt)
        if prefill and not isinstance(prompt, str):
            ids = self.ids_before_answer(prompt, row) + self.token_ids(prefill)
        else:
            ids = self.encoder.prompt_ids(prompt, row)
        context = self.encoder.max_length
        if context is None:
            max_prompt_length = len(ids)
        elif is_causal:
            max_prompt_length = context - limit
        else:
            max_prompt_length = context
        if max_prompt_length < 1:
            raise ValueError(f"max_new_tokens={limit} leaves no room for a prompt in {context} tokens. Lower it.")
        truncated = len(ids) > max_prompt_length
        ids = ids[-max_prompt_length:]
        if self.encoder.kind == "seq2seq" and getattr(self.encoder.tokenizer, "tgt_lang", None):
            input_ids = torch.tensor([ids])
            inputs = Collated(input_ids=input_ids, attention_mask=torch.ones_like(input_ids))
            empty_target = tuple(self.encoder.tokenizer(text_target="")["input_ids"])
            return Decoding(inputs, limit, stop, empty_target), truncated
        return Generation(ids, limit, stop), truncated

    def with_room_to_think(self, request: Request, thought_tokens: int) -> Request:
        """Return a generation whose thought has a token limit of its own, as far as the context allows."""
        if not isinstance(request, Generation) or self.encoder.kind != "causal":
            return request
        if self.encoder.max_length:
            thought_tokens = min(
                thought_tokens, self.encoder.max_length - len(request.input_ids) - request.max_new_tokens
            )
        return ThinkingGeneration(**vars(request), thought_tokens=thought_tokens)

    def _chat_turns(self, context: Conversation) -> tuple[Messages, str]:
        """Return an lm-eval conversation's turns in a form that the chat template accepts, and its prefill."""
        try:
            self.encoder.prompt_ids(context.turns)
        except (ValueError, jinja2.TemplateError):
            if context.turns[0]["role"] == "system":  # Some templates reject a system turn.
                return context.without_system_turn(), context.prefill
        return context.turns, context.prefill


def _string_parameters(schema: object) -> set[str]:
    """Return the names of the properties of type "string" anywhere in a list of tools."""
    if isinstance(schema, list):
        return set().union(*map(_string_parameters, schema))
    if not isinstance(schema, Mapping):
        return set()
    own = {name for name, entry in schema.items() if isinstance(entry, Mapping) and entry.get("type") == "string"}
    return own | _string_parameters(list(schema.values()))
