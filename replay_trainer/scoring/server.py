"""Answers requests through an OpenAI-compatible endpoint."""

import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any
from urllib.parse import urlsplit

import torch
from tqdm.auto import tqdm

from replay_trainer.config.values import check_number
from replay_trainer.data.formats import Encoder
from replay_trainer.data.model_kinds import IGNORED
from replay_trainer.scoring.generation import until_stop
from replay_trainer.scoring.likelihood import summary
from replay_trainer.scoring.requests import Answer, Likelihood, Prompt, Request
from replay_trainer.scoring.thoughts import without_thought
from replay_trainer.versions import check_versions

_KEY_VARIABLE = "OPENAI_API_KEY"
_UNSUPPORTED = (400, 404, 405, 422, 500, 501)
_MALFORMED = (AttributeError, IndexError, KeyError, TypeError, ValueError)


@dataclass(frozen=True)
class Endpoint:
    """A served model, for either side of `compare`. With the defaults, `"URL"` or `"URL#MODEL"` will do.

    Args:
        url: Of an OpenAI-compatible API, such as `http://localhost:8080/v1`. No report holds it.
        model: Its name there. Needed unless the server has only one.
        key_variable: The environment variable that holds the key. By default `OPENAI_API_KEY`, if that is set.
        concurrency: The most requests at once.
        retries: Of each request that times out, is rate-limited or meets a server's error, with growing waits.
        timeout: In seconds, for one request.
    """

    url: str
    model: str | None = None
    _: KW_ONLY
    key_variable: str | None = None
    concurrency: int = 8
    retries: int = 5
    timeout: float = 120

    def __post_init__(self) -> None:
        parts = urlsplit(self.url)
        if parts.username or parts.password or parts.query:
            raise ValueError("An endpoint's URL must hold no key, user or query. Put the key in OPENAI_API_KEY.")
        if not (is_url(self.url) and parts.hostname):
            raise ValueError(f"An endpoint's URL looks like http://localhost:8080/v1, not {self.url!r}.")
        if parts.fragment and self.model not in (None, parts.fragment):
            raise ValueError(f"The endpoint names two models, {parts.fragment!r} and {self.model!r}. Give one.")
        if self.key_variable is not None and not os.environ.get(
            self.key_variable
        ):  # It may be a key, given by mistake.
            raise ValueError("The variable named for the endpoint's key is not set. Give its name, not the key.")
        check_number("concurrency", self.concurrency, minimum=1, whole=True)
        check_number("retries", self.retries, whole=True)
        check_number("timeout", self.timeout, minimum=0.001)
        vars(self).update(url=self.url.partition("#")[0].rstrip("/"), model=self.model or parts.fragment or None)


def is_url(name: object) -> bool:
    return isinstance(name, str) and name.lower().startswith(("http://", "https://"))


class Server:
    """Making one checks that the endpoint answers."""

    def __init__(self, endpoint: Endpoint) -> None:
        check_versions("openai")
        try:
            import openai
        except ImportError:
            raise ValueError("A served model needs openai. Install replay_trainer with its `openai` extra.") from None
        self._openai, self.endpoint = openai, endpoint
        self._key = os.environ.get(endpoint.key_variable or _KEY_VARIABLE, "").strip()
        self._client: Any = openai.OpenAI(
            base_url=endpoint.url, api_key=self._key or "none", max_retries=endpoint.retries, timeout=endpoint.timeout
        )
        with self._explained():
            self.model = endpoint.model or self._only_model()
        self.takes_template_options = True

    def _only_model(self) -> str:
        try:
            names = [found.id for found in self._client.models.list().data]
        except _MALFORMED:
            names = []
        if len(names) != 1:
            raise ValueError(f"{self.endpoint.url} lists the models {names[:10]}. Name one, as in URL#MODEL.")
        return str(names[0])

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Without the key, which a server may quote, and without the client's error, which holds the request."""
        openai = self._openai
        try:
            yield
            return
        except openai.APITimeoutError:
            cause = f"gave no answer within {self.endpoint.timeout:g} s. Raise its timeout, or lower its concurrency."
        except openai.APIConnectionError:
            cause = "cannot be reached, or broke off. Check the URL, and that the server is running."
        except openai.APIStatusError as error:
            variable = self.endpoint.key_variable or _KEY_VARIABLE
            remedies = {401: f"Check {variable}.", 403: f"Check {variable}.", 429: "Lower its concurrency."}
            remedy = remedies.get(error.status_code, "Check the model's name, and that the URL ends as /v1 does.")
            said = str(error.body or "nothing more")
            said = said.replace(self._key, "[key]") if self._key else said
            cause = f"answered {error.status_code}, with {said[:300]}." + f" {remedy}" * (
                error.status_code in (*remedies, 404)
            )
        raise ConnectionError(f"The endpoint {self.endpoint.url} {cause}") from None

    def try_out(self, requests: Sequence[Request]) -> None:
        """One of each kind of prompt, so that a wrong name or key fails before the other model is scored."""
        prompts = {(type(one.prompt), bool(one.options)): one for one in requests if isinstance(one, Prompt)}
        for request in prompts.values():
            with self._explained():
                try:
                    self._generated(request)
                except (self._openai.BadRequestError, self._openai.UnprocessableEntityError):
                    if "chat_template_kwargs" not in request.options:
                        raise
                    self.takes_template_options = False
                    self._generated(request)

    def scores_prompts(self, encoder: Encoder) -> bool:
        """Whether it gives the log-probabilities of given tokens, and reads them as this tokenizer does."""
        text = "Seventeen herons waded past 2048 reeds"
        words = encoder.tokenizer(text, add_special_tokens=False)["input_ids"]
        # A server that leaves the start token out of its echo would have each token's score in another's place.
        ids = [*{encoder.tokenizer.bos_token_id} - {None}, *words]
        with self._explained():
            try:
                choice = self._echoed(ids)
                is_whole = len(choice.logprobs.token_logprobs) == len(ids) + 1
            except self._openai.APIStatusError as error:
                if error.status_code not in _UNSUPPORTED:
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
        def one(request: Request) -> Answer:
            if isinstance(request, Likelihood):
                return self._scored(request, encoder.end_of_turn)
            assert isinstance(request, Prompt)
            return self._generated(request)

        pool = ThreadPoolExecutor(self.endpoint.concurrency)
        try:
            with self._explained():
                return list(tqdm(pool.map(one, requests), progress, len(requests), leave=False, disable=not progress))
        finally:
            pool.shutdown(cancel_futures=True)

    def _generated(self, request: Prompt) -> Answer:
        """Stop strings are looked for here, since a server would count the white space that an answer opens with."""
        settings = {"model": self.model, "max_tokens": request.max_new_tokens, "temperature": 0}
        try:
            if isinstance(request.prompt, str):
                reply = self._client.completions.create(prompt=request.prompt, **settings)
                text = reply.choices[0].text
            else:
                options = {
                    name: own for name, own in request.options.items() if self.takes_template_options or name == "tools"
                }
                reply = self._client.chat.completions.create(messages=request.prompt, extra_body=options, **settings)
                text = _words(reply.choices[0].message)
            reason, written = reply.choices[0].finish_reason, getattr(reply.usage, "completion_tokens", None)
            is_empty = not text.strip()
        except _MALFORMED:
            return {"failure": "malformed answer"}
        if reason not in ("stop", "length", "tool_calls", "eos", "eos_token"):
            return {"failure": "filtered answer" if reason == "content_filter" else "unfinished answer"}
        most_written = len(text.encode()) if written is None else written
        if reason == "length" and most_written < request.max_new_tokens:
            return {"failure": "answer cut by the server"}
        if is_empty:
            return {"failure": "empty answer"}
        text, has_stopped = until_stop(without_thought(text), request.stop)
        return {"text": text, "cut": reason == "length" and not has_stopped}

    def _echoed(self, ids: list[int]) -> Any:
        settings = {"max_tokens": 1, "temperature": 0, "echo": True, "logprobs": 1}
        return self._client.completions.create(model=self.model, prompt=ids, **settings).choices[0]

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


def _words(message: Any) -> str:
    """A call that the server has parsed is written as a line of JSON."""
    calls = [
        f'{{"name": {json.dumps(call.function.name)}, "arguments": {call.function.arguments}}}'
        for call in message.tool_calls or ()
    ]
    return "\n".join(filter(None, [message.content, message.refusal, *calls]))
