"""Which server is sent which key. What is set up for OpenAI's library reaches no other server."""

import os
from typing import Any
from urllib.parse import urlsplit

import openai

from forkgym.core.errors import UsageError

_OPENAI_HOST = "api.openai.com"
_OPENAI_KEY = "OPENAI_API_KEY"
_PLAIN_HEADERS = {
    "accept",
    "accept-encoding",
    "authorization",
    "connection",
    "content-length",
    "content-type",
    "host",
    "user-agent",
}


class Credentials:
    """The key for one server, and a client of OpenAI's library that sends it nothing else.

    The library adds headers from `OPENAI_ORG_ID`, `OPENAI_PROJECT_ID` and `OPENAI_CUSTOM_HEADERS`.
    Like `OPENAI_API_KEY`, they belong to OpenAI's host or, if no address is given, to the server
    that `OPENAI_BASE_URL` names.
    """

    def __init__(self, base_url: str | None, api_key_env: str | None) -> None:
        self._base_url = base_url
        self._gets_openai_variables = base_url is None or _is_openai(base_url)
        self._variable = api_key_env
        if api_key_env is None and self._gets_openai_variables:
            self._variable = _OPENAI_KEY
        self.key = os.environ.get(self._variable, "").strip() if self._variable else ""
        if not (self.key.isascii() and self.key.isprintable()):
            raise UsageError(f"${self._variable} holds signs that no key has.")

    @property
    def advice(self) -> str:
        """What to tell a user whose request was refused for its key."""
        if self._variable:
            return f"Put its key in ${self._variable}."
        return (
            f"It was sent no key, since ${_OPENAI_KEY} goes only to OpenAI. Name the variable that "
            "holds its key, as in server.api_key_env=MY_KEY, or with api_key_env in the table of a "
            "judge or a user."
        )

    def connect(self) -> openai.AsyncOpenAI:
        """Make the library's client. It has no retries, which would escape the rate limit."""
        key = self.key or "none"

        async def drop_openai_headers(request: Any) -> None:  # also called for each redirect
            home = api.base_url
            is_home = (request.url.scheme, request.url.netloc) == (home.scheme, home.netloc)
            if not (is_home and self._gets_openai_variables):
                # `Authorization` holds only `key`, and httpx drops it on leaving the server.
                for name in request.headers.keys() - _PLAIN_HEADERS:
                    del request.headers[name]

        # As a header too, or one in OPENAI_CUSTOM_HEADERS would take the key's place.
        headers = {} if self._gets_openai_variables else {"Authorization": f"Bearer {key}"}
        api = openai.AsyncOpenAI(
            base_url=self._base_url,
            api_key=key,
            default_headers=headers,
            timeout=None,
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(
                event_hooks={"request": [drop_openai_headers]}
            ),
        )
        return api


def _is_openai(url: str) -> bool:
    """Whether an address is OpenAI's own, or that of one of its regions, over HTTPS."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    return parts.scheme == "https" and (host == _OPENAI_HOST or host.endswith(f".{_OPENAI_HOST}"))
