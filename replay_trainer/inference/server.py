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
from replay_trainer.inference.answers import until_stop
from replay_trainer.inference.endpoint import Connection, Endpoint, RequestError
from replay_trainer.inference.likelihood import summary
from replay_trainer.inference.requests import Answer, Likelihood, Prompt, Request, ToolCall
from replay_trainer.inference.thoughts import thought_of, without_thought

_UNSUPPORTED = (400, 404, 405, 422, 500, 501)  # HTTP statuses with which a server may refuse to echo a prompt.
_REJECTED = (400, 413, 422)  # HTTP statuses that may concern a single request.
_MALFORMED = (AttributeError, IndexError, KeyError, TypeError, ValueError)  # Raised by reading a malformed reply.
_FINISHED = ("stop", "length", "tool_calls", "function_call", "eos", "eos_token")  # Normal finish reasons.
_TRIED_PROMPTS = 4
# A date or file extension that a server may append to a model's name.
_VERSION = re.compile(r"(-\d{4}-\d\d-\d\d|-\d{8}|-(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])|\.gguf)$")


class WrongModelError(OSError):
    """The server's reply came from a different model than the one requested."""


@dataclass(frozen=True)
class Dialect:
    """A server's name for the token limit of a chat request, and whether it accepts `chat_template_kwargs`."""

    limit: str = "max_tokens"
    takes_template_options: bool = True


class Server:
    """Answers `Prompt` and `Likelihood` requests with a served model."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._connection = Connection(endpoint)
        self.dialect = Dialect()
        self._has_thought = False
        self._cut: set[int] = set()  # The ids of the requests that were cut before the model was known to think.
        self.model = endpoint.model or self._only_model()

    def _only_model(self) -> str:
        try:
            listing = self._connection.send(lambda client: client.models.list())
            names = [model.id for model in listing.data]
        except _MALFORMED:
            names = []
        if len(names) != 1:
            raise ValueError(f"{self.endpoint.url} lists the models {names[:10]}. Name one, as in URL#MODEL.")
        return str(names[0])

    def probe(self, slices: Iterable[Sequence[Request]]) -> None:
        """Send a few prompts of each slice to detect the server's dialect, and to fail early if none is answered."""
        for requests in slices:
            kinds: dict[tuple[type, bool], list[Prompt]] = {}
            for request in requests:
                if isinstance(request, Prompt):
                    kinds.setdefault((type(request.prompt), bool(request.options)), []).append(request)
            for prompts in kinds.values():
                stride = max(len(prompts) // _TRIED_PROMPTS, 1)
                self._try_prompts(prompts[::stride][:_TRIED_PROMPTS])

    def accepts(self, prompt: Prompt) -> bool:
        """Return False if the server rejects this prompt."""
        try:
            self._dialect_for(prompt, self.dialect)
        except RequestError as error:
            if error.status not in (400, 422):
                raise
            return False
        return True

    def _try_prompts(self, prompts: list[Prompt]) -> None:
        """Send prompts until one is answered. A server may reject a single prompt, for example for its length."""
        for prompt in prompts:
            try:
                self.dialect = self._dialect_for(prompt, self.dialect)
                return
            except RequestError as error:
                if error.status not in (*_REJECTED, 500) or prompt is prompts[-1]:
                    raise

    def _dialect_for(self, prompt: Prompt, dialect: Dialect) -> Dialect:
        """Return a dialect in which the server answers the prompt, starting from `dialect`."""
        try:
            self._generate(prompt, dialect)
            return dialect
        except RequestError as error:
            is_rejected = error.status in _REJECTED
            if is_rejected and dialect.limit == "max_tokens" and "max_completion_tokens" in str(error):
                return self._dialect_for(prompt, replace(dialect, limit="max_completion_tokens"))
            if is_rejected and dialect.takes_template_options and "chat_template_kwargs" in prompt.options:
                return self._dialect_for(prompt, replace(dialect, takes_template_options=False))
            raise

    def scores_prompts(self, encoder: Encoder) -> bool:
        """Return whether the server gives log-probabilities for prompt tokens. Raise if it uses another tokenizer."""
        text = "Seventeen herons waded past 2048 reeds"
        text_ids = encoder.tokenizer(text, add_special_tokens=False)["input_ids"]
        # Include BOS: if a server omitted it from its echo, every log-probability would be shifted by one token.
        bos = encoder.tokenizer.bos_token_id
        ids = list(text_ids) if bos is None else [bos, *text_ids]
        try:
            choice = self._echo(ids)
            is_complete = len(choice.logprobs.token_logprobs) == len(ids) + 1
        except RequestError as error:
            if error.status not in _UNSUPPORTED:
                raise
            return False
        except _MALFORMED:
            return False
        if not is_complete:
            return False
        sent = "".join(str(encoder.tokenizer.decode(text_ids)).split())
        echoed = "".join(choice.text.split())
        if sent not in echoed:
            raise ValueError(
                f"{self.endpoint.url} reads the tokenizer's ids as other text. Give the served model's own tokenizer."
            )
        return True

    def answer(self, requests: Sequence[Request], encoder: Encoder, progress: str | None = None) -> list[Answer]:
        """Answer the requests concurrently. A failed request gets a `failure`, but many in a row raise an error."""
        failures_in_a_row = 0
        counter_lock = threading.Lock()
        self._cut = set()

        def answer_or_failure(request: Request) -> Answer:
            nonlocal failures_in_a_row
            try:
                answer = self._answer(request, encoder)
            except RequestError as error:
                if error.status in _REJECTED:
                    return {"failure": "rejected request"}
                with counter_lock:
                    failures_in_a_row += 1
                if not error.is_transient or failures_in_a_row > max(self.endpoint.concurrency, _TRIED_PROMPTS):
                    raise
                return {"failure": "no answer"}
            failures_in_a_row = 0
            return answer

        stopped = self._connection.stopped = threading.Event()
        with ThreadPool(self.endpoint.concurrency) as pool:  # Its threads do not keep the process from exiting.
            try:
                answers = pool.imap(answer_or_failure, requests)
                results = list(tqdm(answers, desc=progress, total=len(requests), leave=False, disable=not progress))
                # If the template opens the thought, a cut one has no mark, and only other answers give it away.
                again = [
                    index for index, request in enumerate(requests) if self._has_thought and id(request) in self._cut
                ]
                for index, answer in zip(again, pool.map(answer_or_failure, [requests[i] for i in again]), strict=True):
                    results[index] = answer
                return results
            finally:
                stopped.set()

    def _answer(self, request: Request, encoder: Encoder) -> Answer:
        if isinstance(request, Likelihood):
            return self._score(request, encoder.end_of_turn)
        assert isinstance(request, Prompt)
        # A server has one limit for the thought and the answer, so it is raised once the model is known to think.
        with_thought = replace(request, max_new_tokens=request.max_new_tokens + request.thought_tokens)
        if self._has_thought:
            return self._generate(with_thought, self.dialect)
        answer = self._generate(request, self.dialect)
        if request.thought_tokens and (answer.get("thought") or answer.get("thought_is_closed") is False):
            self._has_thought = True
        if request.thought_tokens and answer.get("cut"):
            self._cut.add(id(request))
        return answer

    def _complete(self, is_chat: bool, **settings: object) -> Any:
        """Send one completion request, and check that the requested model replied."""

        def create(client: Any) -> Any:
            api = client.chat.completions if is_chat else client.completions
            return api.create(model=self.model, temperature=0, **settings)

        reply = self._connection.send(create)
        served_name = getattr(reply, "model", None)
        if served_name and not _is_same_model(self.model, str(served_name)):
            raise WrongModelError(
                f"{self.endpoint.url} was asked for the model {self.model!r}, but answered as {served_name!r}. Load "
                "that model in the server, or name it as the server does."
            )
        return reply

    def _generate(self, request: Prompt, dialect: Dialect) -> Answer:
        """Answer a `Prompt`. Stop strings are applied here, since a server would match them in leading white space."""
        calls: list[ToolCall] = []
        reasoning = None
        try:
            if isinstance(request.prompt, str):
                reply = self._complete(False, prompt=request.prompt, max_tokens=request.max_new_tokens)
                text = reply.choices[0].text or ""
            else:
                options = {
                    name: value
                    for name, value in request.options.items()
                    if dialect.takes_template_options or name == "tools"
                }
                limit = {dialect.limit: request.max_new_tokens}
                reply = self._complete(True, messages=request.prompt, extra_body=options, **limit)
                message = reply.choices[0].message
                calls = _tool_calls(message)
                lines = [call_as_json(call["name"], call["arguments"]) for call in calls]
                text = "\n".join(filter(None, [message.content, message.refusal, *lines]))
                reasoning = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
            reason = reply.choices[0].finish_reason
            reported_tokens = getattr(reply.usage, "completion_tokens", None)
            # Without a reported count, the number of bytes is an upper bound.
            max_tokens_written = len(text.encode()) if reported_tokens is None else reported_tokens
        except _MALFORMED:
            return {"failure": "malformed answer"}
        is_still_reasoning = reason == "length" and not text.strip()
        thought = (str(reasoning).strip(), not is_still_reasoning) if reasoning else thought_of(text)
        text, has_stopped = until_stop(without_thought(text), request.stop)
        answer: Answer = {"text": text, "cut": reason == "length" and not has_stopped, "calls": calls}
        if thought:
            answer["thought"], answer["thought_is_closed"] = thought
        if not text.strip():
            answer["incomplete"] = "no answer within the token limit" if reason == "length" else "empty answer"
        elif reason not in _FINISHED and not has_stopped:
            answer["incomplete"] = "filtered answer" if reason == "content_filter" else "unfinished answer"
        elif answer["cut"] and max_tokens_written < request.max_new_tokens:
            answer["incomplete"] = "answer cut by the server"
        return answer

    def _echo(self, ids: list[int]) -> Any:
        """Return a completion that echoes the prompt with its log-probabilities."""
        return self._complete(False, prompt=ids, max_tokens=1, echo=True, logprobs=1).choices[0]

    def _score(self, request: Likelihood, end_of_turn: int | None) -> Answer:
        positions = [index for index, label in enumerate(request.labels) if index > 0 and label != IGNORED]
        try:
            choice = self._echo(request.input_ids)
            log_probs = choice.logprobs.token_logprobs
            # The echo ends with one generated token, which may be missing if it was a stop token.
            generated = len(log_probs) - len(request.input_ids)
            if not (generated == 1 or (generated == 0 and choice.finish_reason == "stop")):
                return {"failure": "prompt cut by the server"}
            losses = torch.tensor([-log_probs[index] for index in positions], dtype=torch.float64)
            best = [max(choice.logprobs.top_logprobs[index].values()) for index in positions]
            is_top = torch.tensor([log_probs[index] >= top for index, top in zip(positions, best, strict=True)])
        except _MALFORMED:
            return {"failure": "malformed answer"}
        return summary(losses, is_top, torch.tensor(request.labels)[positions], end_of_turn)


def _is_same_model(asked: str, served_name: str) -> bool:
    """Return whether two names are one model's. A server may add a folder or a version, or leave out the owner."""
    asked, served_name = (name.lower().replace("\\", "/").removesuffix(":latest") for name in (asked, served_name))
    names = (served_name, _VERSION.sub("", served_name))
    return any(f"/{name}".endswith(f"/{asked}") or asked.endswith(f"/{name}") for name in names)


def _tool_calls(message: Any) -> list[ToolCall]:
    calls: list[ToolCall] = []
    for call in message.tool_calls or ():
        arguments = call.function.arguments
        with suppress(ValueError, TypeError):
            arguments = json.loads(arguments)
        calls.append({"name": call.function.name, "arguments": arguments})
    return calls
