"""Answers requests through an OpenAI-compatible endpoint."""

import json
import re
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.pool import ThreadPool
from typing import Any

import torch
from tqdm.auto import tqdm

from replay_trainer.data.model_kinds import IGNORED
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.data.turns import call_as_json
from replay_trainer.inference.endpoint import Connection, Endpoint, RequestError
from replay_trainer.inference.generation import until_stop
from replay_trainer.inference.likelihood import summary
from replay_trainer.inference.requests import Answer, Likelihood, Prompt, Request
from replay_trainer.inference.thoughts import without_thought

_UNSUPPORTED = (400, 404, 405, 422, 500, 501)
_REJECTED = (400, 413, 422)  # The statuses that may be about one request alone.
_MALFORMED = (AttributeError, IndexError, KeyError, TypeError, ValueError)
_FINISHED = ("stop", "length", "tool_calls", "function_call", "eos", "eos_token")
_TRIED_PROMPTS = 4
_VERSION = re.compile(r"(-\d{4}-\d\d-\d\d|-\d{8}|-(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])|\.gguf)$")


class WrongModelError(OSError):
    """The server has answered as another model than the one that was asked for."""


@dataclass(frozen=True)
class Dialect:
    """What a server calls a chat's token limit, and whether it takes `chat_template_kwargs`."""

    limit: str = "max_tokens"
    takes_template_options: bool = True


class Server:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint, self._connection, self.dialect = endpoint, Connection(endpoint), Dialect()
        self.model = endpoint.model or self._only_model()

    def _only_model(self) -> str:
        try:
            names = [found.id for found in self._connection.send(lambda client: client.models.list()).data]
        except _MALFORMED:
            names = []
        if len(names) != 1:
            raise ValueError(f"{self.endpoint.url} lists the models {names[:10]}. Name one, as in URL#MODEL.")
        return str(names[0])

    def try_out(self, slices: Iterable[Sequence[Request]]) -> None:
        """Find the server's dialect, and fail before any scoring if it answers no prompt of some slice."""
        for requests in slices:
            kinds: dict[tuple[type, bool], list[Prompt]] = {}
            for prompt in (one for one in requests if isinstance(one, Prompt)):
                kinds.setdefault((type(prompt.prompt), bool(prompt.options)), []).append(prompt)
            for prompts in kinds.values():
                self._try_prompts(prompts[:: max(len(prompts) // _TRIED_PROMPTS, 1)][:_TRIED_PROMPTS])

    def _try_prompts(self, prompts: list[Prompt]) -> None:
        """Until one is answered. A server may reject a single prompt, as for its length."""
        for prompt in prompts:
            try:
                self.dialect = self._dialect_for(prompt, self.dialect)
                return
            except RequestError as error:
                if error.status not in (*_REJECTED, 500) or prompt is prompts[-1]:
                    raise

    def _dialect_for(self, prompt: Prompt, dialect: Dialect) -> Dialect:
        try:
            self._generated(prompt, dialect)
            return dialect
        except RequestError as error:
            is_rejected = error.status in _REJECTED
            if is_rejected and dialect.limit == "max_tokens" and "max_completion_tokens" in str(error):
                return self._dialect_for(prompt, replace(dialect, limit="max_completion_tokens"))
            if is_rejected and dialect.takes_template_options and "chat_template_kwargs" in prompt.options:
                return self._dialect_for(prompt, replace(dialect, takes_template_options=False))
            raise

    def scores_prompts(self, encoder: Encoder) -> bool:
        """Whether it gives the log-probabilities of given tokens, and reads them as this tokenizer does."""
        text = "Seventeen herons waded past 2048 reeds"
        words = encoder.tokenizer(text, add_special_tokens=False)["input_ids"]
        # A server that leaves the start token out of its echo would have each token's score in another's place.
        ids = [*{encoder.tokenizer.bos_token_id} - {None}, *words]
        try:
            choice = self._echoed(ids)
            is_whole = len(choice.logprobs.token_logprobs) == len(ids) + 1
        except RequestError as error:
            if error.status not in _UNSUPPORTED:
                raise
            return False
        except _MALFORMED:
            return False
        if is_whole and "".join(str(encoder.tokenizer.decode(words)).split()) not in "".join(choice.text.split()):
            raise ValueError(
                f"{self.endpoint.url} reads the tokenizer's ids as other text. Give the served model's own."
            )
        return is_whole

    def answer(self, requests: Sequence[Request], encoder: Encoder, progress: str | None = None) -> list[Answer]:
        """A request that fails costs only its own answer, unless so many fail in a row that the server is down."""
        failures_in_a_row = 0

        def one(request: Request) -> Answer:
            nonlocal failures_in_a_row
            try:
                found = self._answer(request, encoder)
            except RequestError as error:
                if error.status in _REJECTED:
                    return {"failure": "rejected request"}
                failures_in_a_row += 1
                if not error.may_pass or failures_in_a_row > max(self.endpoint.concurrency, _TRIED_PROMPTS):
                    raise
                return {"failure": "no answer"}
            failures_in_a_row = 0
            return found

        stopped = self._connection.stopped = threading.Event()
        with ThreadPool(self.endpoint.concurrency) as pool:  # Its threads do not keep the process from exiting.
            try:
                return list(tqdm(pool.imap(one, requests), progress, len(requests), leave=False, disable=not progress))
            finally:
                stopped.set()

    def _answer(self, request: Request, encoder: Encoder) -> Answer:
        if isinstance(request, Likelihood):
            return self._scored(request, encoder.end_of_turn)
        assert isinstance(request, Prompt)
        return self._generated(request, self.dialect)

    def _reply(self, is_chat: bool, **settings: object) -> Any:
        def create(client: Any) -> Any:
            api = client.chat.completions if is_chat else client.completions
            return api.create(model=self.model, temperature=0, **settings)

        reply = self._connection.send(create)
        if (author := getattr(reply, "model", None)) and not _is_same_model(self.model, str(author)):
            raise WrongModelError(
                f"{self.endpoint.url} was asked for the model {self.model!r}, but answered as {author!r}. Load that "
                "model in the server, or name it as the server does."
            )
        return reply

    def _generated(self, request: Prompt, dialect: Dialect) -> Answer:
        """Stop strings are looked for here, since a server would count the white space that an answer opens with."""
        try:
            if isinstance(request.prompt, str):
                reply = self._reply(False, prompt=request.prompt, max_tokens=request.max_new_tokens)
                text = reply.choices[0].text or ""
            else:
                options = {
                    name: value
                    for name, value in request.options.items()
                    if dialect.takes_template_options or name == "tools"
                }
                limit = {dialect.limit: request.max_new_tokens}
                reply = self._reply(True, messages=request.prompt, extra_body=options, **limit)
                text = _words(reply.choices[0].message)
            reason, written = reply.choices[0].finish_reason, getattr(reply.usage, "completion_tokens", None)
            most_written = len(text.encode()) if written is None else written
        except _MALFORMED:
            return {"failure": "malformed answer"}
        text, has_stopped = until_stop(without_thought(text), request.stop)
        answer: Answer = {"text": text, "cut": reason == "length" and not has_stopped}
        if not text.strip():
            answer["incomplete"] = "no answer within the token limit" if reason == "length" else "empty answer"
        elif reason not in _FINISHED and not has_stopped:
            answer["incomplete"] = "filtered answer" if reason == "content_filter" else "unfinished answer"
        elif answer["cut"] and most_written < request.max_new_tokens:
            answer["incomplete"] = "answer cut by the server"
        return answer

    def _echoed(self, ids: list[int]) -> Any:
        return self._reply(False, prompt=ids, max_tokens=1, echo=True, logprobs=1).choices[0]

    def _scored(self, request: Likelihood, end_of_turn: int | None) -> Answer:
        places = [at for at, label in enumerate(request.labels) if at and label != IGNORED]
        try:
            found = (choice := self._echoed(request.input_ids)).logprobs
            if len(found.token_logprobs) - len(request.input_ids) not in (1, int(choice.finish_reason != "stop")):
                return {"failure": "prompt cut by the server"}
            losses = torch.tensor([-found.token_logprobs[at] for at in places], dtype=torch.float64)
            is_top = torch.tensor([found.token_logprobs[at] >= max(found.top_logprobs[at].values()) for at in places])
        except _MALFORMED:
            return {"failure": "malformed answer"}
        return summary(losses, is_top, torch.tensor(request.labels)[places], end_of_turn)


def _is_same_model(asked: str, author: str) -> bool:
    """A server may add its folder or a version to the name, or leave out the owner."""
    asked, author = (name.lower().replace("\\", "/").removesuffix(":latest") for name in (asked, author))
    names = (author, _VERSION.sub("", author))
    return any(f"/{name}".endswith(f"/{asked}") or asked.endswith(f"/{name}") for name in names)


def _words(message: Any) -> str:
    """A call that the server has parsed is written as a line of JSON."""
    calls = []
    for call in message.tool_calls or ():
        arguments = call.function.arguments
        with suppress(ValueError, TypeError):
            arguments = json.loads(arguments)
        calls.append(call_as_json(call.function.name, arguments))
    return "\n".join(filter(None, [message.content, message.refusal, *calls]))
