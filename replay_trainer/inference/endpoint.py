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
    """A served model, for either side of `compare`. For the defaults, pass `"URL"` or `"URL#MODEL"` instead.

    Args:
        url: The base URL of an OpenAI-compatible API, such as `http://localhost:8080/v1`. Reports never include it.
        model: The model's name on the server. Required unless the server has only one.
        key_variable: The environment variable that holds the API key. Without it no key is sent, except that
            `OPENAI_API_KEY` is sent to `OPENAI_BASE_URL` or, if that is unset, to OpenAI.
        concurrency: The most requests at once.
        retries: How often to retry a request after a timeout, a rate limit or a server error, with backoff.
        timeout: The time limit of one request, in seconds.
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
        # The message does not quote `key_variable`, in case the user passed the key itself.
        if self.key_variable is not None and not os.environ.get(self.key_variable):
            raise ValueError("The variable named for the endpoint's key is not set. Give its name, not the key.")
        check_number("concurrency", self.concurrency, minimum=1, whole=True)
        check_number("retries", self.retries, whole=True)
        check_number("timeout", self.timeout, minimum=0.001)
        # The dataclass is frozen, so plain assignment would raise.
        vars(self).update(url=self.url.partition("#")[0].rstrip("/"), model=self.model or parts.fragment or None)


def is_url(name: object) -> bool:
    return isinstance(name, str) and name.lower().startswith(("http://", "https://"))


def host_of(url: str) -> str:
    """Return the URL's scheme, host and port. A key is only for a server that matches in all three."""
    parts = urlsplit(url.lower())
    return f"{parts.scheme}://{parts.netloc}"


class RequestError(ConnectionError):
    """A failed request. `status` is the HTTP status, or None if the server did not respond."""

    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_transient(self) -> bool:
        """Whether the same request might succeed later."""
        return self.status is None or self.status in (408, 409, 429) or self.status >= 500


class Connection:
    """A client for one endpoint, with retries. Setting the `stopped` event ends the retries of every thread."""

    def __init__(self, endpoint: Endpoint) -> None:
        check_versions("openai")
        try:
            import openai
        except ImportError:
            raise ValueError("A served model needs openai. Install replay_trainer with its `openai` extra.") from None
        self._openai = openai
        self.endpoint = endpoint
        self.stopped = threading.Event()
        is_openai_host = host_of(endpoint.url) == host_of(os.environ.get("OPENAI_BASE_URL") or _OPENAI_URL)
        self._key_variable = endpoint.key_variable or (_OPENAI_KEY if is_openai_host else None)
        self._key = os.environ.get(self._key_variable or "", "").strip()
        # The client would send any server the headers that it finds in the environment.
        custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()]
        withheld = [] if is_openai_host else ["OpenAI-Organization", "OpenAI-Project", *filter(None, custom)]
        headers: dict[str, Any] = {name: openai.Omit() for name in withheld if name.lower() != "authorization"}
        if self._key or not is_openai_host:
            headers["Authorization"] = f"Bearer {self._key or 'none'}"
        self._client = openai.OpenAI(
            base_url=endpoint.url,
            api_key=self._key or "none",
            default_headers=headers,
            max_retries=0,
            timeout=endpoint.timeout,
        )

    def send(self, request: Callable[[Any], Reply]) -> Reply:
        """Return `request(client)`, retrying after transient errors."""
        stopped = self.stopped
        for attempt in count():
            try:
                return request(self._client)
            except (self._openai.APIConnectionError, self._openai.APIStatusError) as caught:
                error = self._to_request_error(caught)
                wait = _retry_delay(caught, attempt)
            if not error.is_transient or attempt >= self.endpoint.retries or stopped.wait(wait):
                break
        # Raised outside the handler so that the client's error, which holds the API key, is not chained to it.
        raise error

    def _to_request_error(self, error: Any) -> RequestError:
        """Convert a client error into a `RequestError` with a remedy, masking the key if the server quoted it."""
        where = f"The endpoint {self.endpoint.url}"
        if isinstance(error, self._openai.APITimeoutError):
            remedy = "Raise its timeout, or lower its concurrency."
            return RequestError(f"{where} gave no answer within {self.endpoint.timeout:g} s. {remedy}", None)
        if isinstance(error, self._openai.APIConnectionError):
            remedy = "Check the URL, and that the server is running."
            return RequestError(f"{where} cannot be reached, or closed the connection. {remedy}", None)
        if self._key_variable:
            key_remedy = f" Check {self._key_variable}."
        else:
            key_remedy = " No key was sent. Name the variable that holds it as key_variable (--endpoint-key-variable)."
        remedies = {
            401: key_remedy,
            403: key_remedy,
            404: " Check the model's name, and that the URL ends in the API's root, such as /v1.",
            429: " Lower its concurrency.",
        }
        body = str(error.body or "nothing more")
        if self._key:
            body = body.replace(self._key, "[key]")
        status = error.status_code
        return RequestError(f"{where} answered {status}, with {body[:300]}.{remedies.get(status, '')}", status)


def _retry_delay(error: Any, attempt: int) -> float:
    """Return the seconds to wait before a retry: the server's Retry-After, or else an exponential backoff."""
    headers = getattr(getattr(error, "response", None), "headers", {})
    for name, seconds in {"retry-after-ms": 0.001, "retry-after": 1.0}.items():
        if headers.get(name, "").replace(".", "", 1).isdecimal():
            return min(float(headers[name]) * seconds, _LONGEST_WAIT)
    return min(_FIRST_WAIT * 2**attempt, _LONGEST_WAIT)
