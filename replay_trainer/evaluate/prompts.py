"""What to ask a model about a prompt: how likely an answer is, what it says itself, and whether it ends its turn."""

from dataclasses import dataclass
from functools import cached_property

import jinja2
import torch

from replay_trainer.data.columns import REASONING_COLUMNS, Row
from replay_trainer.data.model_kinds import IGNORED
from replay_trainer.data.processing import Collated, Processing
from replay_trainer.data.templates import shared_prefix
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.data.turns import Messages, Turn, call_as_json
from replay_trainer.evaluate.lm_eval_tasks import Conversation
from replay_trainer.inference.requests import Batched, Decoding, Generation, Likelihood, Request
from replay_trainer.inference.thoughts import has_closing, open_thought, without_thought


@dataclass(frozen=True)
class PromptEncoder:
    """A `row` is laid out, and may have images, sounds, tools or language tags beside the prompt."""

    encoder: Encoder

    @cached_property
    def processing(self) -> Processing:
        return Processing(self.encoder)

    def _with_media(self, prompt: str | Messages, row: Row) -> Collated:
        return (
            self.processing.prompted(row, prompt) if self.encoder.kind == "causal" else self.processing.perceived(row)
        )

    def _continuations(
        self, prompt: str | Messages, texts: list[str], row: Row, opening: str = ""
    ) -> tuple[list[Request], bool]:
        """Too long a prompt loses its start, since the answer follows its end."""
        if self.processing.claims(row):
            asked = self._with_media(prompt, row)
            if self.encoder.kind == "causal":
                return [Batched(self.processing.continued(asked, text)) for text in texts], False
            labels = (torch.tensor([self.encoder.for_languages(row).target_ids(text)]) for text in texts)
            return [Batched(Collated(asked, labels=own)) for own in labels], False
        requests: list[Request] = []
        cut, keep = False, slice(-(self.encoder.max_length or 0), None)
        prompt = self.encoder.clipper(keeps_end=True)(prompt)
        context = prompt if isinstance(prompt, str) else self.after_thought(prompt, row) + self.bare(opening)
        for text in texts:
            found = self.encoder.continuation(context, text)
            if not self.encoder.labelled_tokens(found):
                raise ValueError(f"the continuation {text!r} has no tokens to score.")
            requests.append(Likelihood(found["input_ids"][keep], found["labels"][keep]))
            cut |= found["input_ids"][keep] != found["input_ids"]
        return requests, cut

    def after_thought(self, prompt: Messages, row: Row) -> list[int]:
        """The tokens before an answer. A thinking model's thought is left empty, as its template would write it."""
        ids, tokenizer = self.encoder.prompt_ids(prompt, row), self.encoder.tokenizer
        template = self.encoder.template.for_row(row)
        asked, before = template.text(prompt, to_answer=True), template.around_answer(prompt)[0]
        thought = before[len(asked) :] if before.startswith(asked) else ""
        thought = thought if has_closing(thought) else open_thought(tokenizer, ids) or ""
        return ids + self.bare(thought)

    def written_answer(self, prompt: str | Messages, turns: Messages, row: Row, with_end: bool = False) -> str:
        """An answer as the chat template writes it, tool calls included, after any thought."""
        if isinstance(prompt, str):
            raise ValueError("the answer calls a tool, so the prompt must be a conversation.")
        template = self.encoder.template.for_row(row)
        turns = [{key: value for key, value in turn.items() if key not in REASONING_COLUMNS} for turn in turns]
        whole = template.complete([*prompt, *turns])
        asked, text = whole[: len(prompt)], template.text(whole)
        before, after = template.around_answer(asked)
        before = before if text.startswith(before) else template.text(asked, to_answer=True)
        answer = text[shared_prefix(before, text) :]
        answer = without_thought(answer) if has_closing(answer) else answer
        return answer.rstrip() if with_end else answer.removesuffix(after)

    def ways_to_call(self, prompt: str | Messages, turn: Turn, row: Row) -> list[str]:
        """The texts that are this answer: as a server's parsed calls are written, and as the model writes them."""
        calls = [call_as_json(call["function"]["name"], call["function"]["arguments"]) for call in turn["tool_calls"]]
        ways = ["\n".join(filter(None, [turn.get("content"), *calls]))]
        if self.encoder.processing_class is None:
            return ways
        ids = self.bare(self.written_answer(prompt, [turn], row))
        return [str(self.encoder.tokenizer.decode(ids, skip_special_tokens=True)), *ways]

    def bare(self, text: str) -> list[int]:
        return self.encoder.tokenizer(text, add_special_tokens=False)["input_ids"]

    def _ending(self, prompt: str | Messages, answer: Request) -> list[Request]:
        is_chat = not isinstance(prompt, str) and self.encoder.end_of_turn is not None
        return self._end_after(answer.input_ids) if is_chat and isinstance(answer, Likelihood) else []

    def _last_ending(self, row: Row, scored: Request) -> list[Request]:
        """For a conversation whose scored tokens end no turn, since it was cut or its template closes none."""
        end, turns = self.encoder.end_of_turn, row.get("messages") or row.get("prompt")
        if end is None or not isinstance(turns, list) or not isinstance(scored, Likelihood) or end in scored.labels:
            return []
        turns = turns if row.get("messages") else turns + row["completion"]
        last = max((index for index, turn in enumerate(turns) if turn["role"] == "assistant"), default=len(turns))
        template = self.encoder.template.for_row(row)
        ids = template.ids(template.complete(self.encoder.clipper(keeps_end=True)(turns[: last + 1])))
        is_closed = template.end_of_turn() == end and end in ids
        return self._end_after(ids[: -1 - ids[::-1].index(end)] if is_closed else ids)

    def _end_after(self, ids: list[int]) -> list[Request]:
        end = self.encoder.end_of_turn
        assert end is not None
        ids = [*ids, end][-(self.encoder.max_length or 0) :]
        return [Likelihood(ids, [IGNORED] * (len(ids) - 1) + [end])]

    def generation(
        self, prompt: str | Messages, limit: int, stop: tuple[str, ...], row: Row, opening: str = ""
    ) -> tuple[Request, bool]:
        if self.processing.claims(row):
            silence = () if self.encoder.kind == "causal" else tuple(self.encoder.for_languages(row).target_ids(""))
            return Decoding(self._with_media(prompt, row), limit, stop, silence), False
        prompt, context = self.encoder.clipper(keeps_end=True)(prompt), self.encoder.max_length
        if opening and not isinstance(prompt, str):
            ids = self.after_thought(prompt, row) + self.bare(opening)
        else:
            ids = self.encoder.prompt_ids(prompt, row)
        room = len(ids) if context is None else context - limit * (self.encoder.kind == "causal")
        if room < 1:
            raise ValueError(f"max_new_tokens={limit} leaves no room for a prompt in {context} tokens. Lower it.")
        if self.encoder.kind == "seq2seq" and getattr(self.encoder.tokenizer, "tgt_lang", None):
            inputs = Collated(input_ids=(kept := torch.tensor([ids[-room:]])), attention_mask=torch.ones_like(kept))
            silence = tuple(self.encoder.tokenizer(text_target="")["input_ids"])
            return Decoding(inputs, limit, stop, silence), len(ids) > room
        return Generation(ids[-room:], limit, stop), len(ids) > room

    def _turns(self, context: Conversation) -> tuple[Messages, str]:
        try:
            self.encoder.prompt_ids(context.turns)
        except (ValueError, jinja2.TemplateError):
            if context.turns[0]["role"] == "system":  # Some templates take none.
                return context.without_system_turn(), context.opening
        return context.turns, context.opening
