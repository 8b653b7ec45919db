"""The connection to an OpenAI-compatible endpoint: its key, its retries and its errors."""

import os
import threading
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from itertools import count
from typing import Any, TypeVar
from urllib.parse import urlsplit

from replay_trainer.config.values import check_number
from replay_trainer.versions import check_versions

Reply = TypeVar("Reply")
_OPENAI_KEY, _OPENAI_URL = "OPENAI_API_KEY", "https://api.openai.com/v1"
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 60.0  # In seconds.


@dataclass(frozen=True)
class Endpoint:
    """A served model, for either side of `compare`. With the defaults, `"URL"` or `"URL#MODEL"` will do.

    Args:
        url: Of an OpenAI-compatible API, such as `http://localhost:8080/v1`. No report holds it.
        model: Its name there. Needed unless the server has only one.
        key_variable: The environment variable that holds the key. Without it no key is sent, except
            `OPENAI_API_KEY` to the server that it is for: `OPENAI_BASE_URL`, or else OpenAI's.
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
            raise ValueError(
                "An endpoint's URL must hold no key, user or query. Put the key in an environment "
                "variable, and name that as key_variable (--endpoint-key-variable)."
            )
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


def host_of(url: str) -> str:
    """With its scheme and port, since a key for one of those is not for another."""
    parts = urlsplit(url.lower())
    return f"{parts.scheme}://{parts.netloc}"


class RequestError(ConnectionError):
    """`status` is the server's HTTP status, or None if it gave no answer."""

    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def may_pass(self) -> bool:
        """Whether the same request might succeed later."""
        return self.status is None or self.status in (408, 409, 429) or self.status >= 500


class Connection:
    """Setting `stopped` ends the retries of every thread."""

    def __init__(self, endpoint: Endpoint) -> None:
        check_versions("openai")
        try:
            import openai
        except ImportError:
            raise ValueError("A served model needs openai. Install replay_trainer with its `openai` extra.") from None
        self._openai, self.endpoint, self.stopped = openai, endpoint, threading.Event()
        is_openais = host_of(endpoint.url) == host_of(os.environ.get("OPENAI_BASE_URL") or _OPENAI_URL)
        self._key_variable = endpoint.key_variable or (_OPENAI_KEY if is_openais else None)
        self._key = os.environ.get(self._key_variable or "", "").strip()
        # The client would send any server the headers that it finds in the environment.
        custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()]
        withheld = [] if is_openais else ["OpenAI-Organization", "OpenAI-Project", *filter(None, custom)]
        headers: dict[str, Any] = {name: openai.Omit() for name in withheld if name.lower() != "authorization"}
        if self._key or not is_openais:
            headers["Authorization"] = f"Bearer {self._key or 'none'}"
        self._client = openai.OpenAI(
            base_url=endpoint.url,
            api_key=self._key or "none",
            default_headers=headers,
            max_retries=0,
            timeout=endpoint.timeout,
        )

    def send(self, request: Callable[[Any], Reply]) -> Reply:
        """Call `request` with the client, and again after a fault that may pass."""
        stopped = self.stopped
        for attempt in count():
            try:
                return request(self._client)
            except (self._openai.APIConnectionError, self._openai.APIStatusError) as caught:
                error, wait = self._explained(caught), _wait_after(caught, attempt)
            # Outside the handler, since the client's error holds the request with its key.
            if not error.may_pass or attempt >= self.endpoint.retries or stopped.wait(wait):
                break
        raise error

    def _explained(self, error: Any) -> RequestError:
        """Without the key, which a server may quote."""
        where = f"The endpoint {self.endpoint.url}"
        if isinstance(error, self._openai.APITimeoutError):
            remedy = "Raise its timeout, or lower its concurrency."
            return RequestError(f"{where} gave no answer within {self.endpoint.timeout:g} s. {remedy}", None)
        if isinstance(error, self._openai.APIConnectionError):
            remedy = "Check the URL, and that the server is running."
            return RequestError(f"{where} cannot be reached, or broke off. {remedy}", None)
        if self._key_variable:
            about_key = f" Check {self._key_variable}."
        else:
            about_key = " No key was sent. Name the variable that holds it as key_variable (--endpoint-key-variable)."
        remedies = {401: about_key, 403: about_key, 429: " Lower its concurrency."}
        remedies[404] = " Check the model's name, and that the URL ends as /v1 does."
        said = str(error.body or "nothing more")
        said = said.replace(self._key, "[key]") if self._key else said
        status = error.status_code
        return RequestError(f"{where} answered {status}, with {said[:300]}.{remedies.get(status, '')}", status)


def _wait_after(error: Any, attempt: int) -> float:
    """As many seconds as the server asks for, or else twice as many as the last time."""
    headers = getattr(getattr(error, "response", None), "headers", {})
    for name, seconds in {"retry-after-ms": 0.001, "retry-after": 1.0}.items():
        if headers.get(name, "").replace(".", "", 1).isdecimal():
            return min(float(headers[name]) * seconds, _LONGEST_WAIT)
    return min(_FIRST_WAIT * 2**attempt, _LONGEST_WAIT)
