"""Which server is sent which key. What is set up for a maker's SDK reaches no other server."""

import importlib
import os
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from forkgym.core.errors import UsageError, require
from forkgym.core.llm_client.makers import ANTHROPIC, OPENAI, Maker
from forkgym.core.llm_client.settings import ServerSettings
from forkgym.core.ports import skips_proxy

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic
    from openai import AsyncOpenAI

_PLAIN_HEADERS = {
    "accept",
    "accept-encoding",
    "anthropic-version",
    "authorization",
    "connection",
    "content-length",
    "content-type",
    "host",
    "user-agent",
}


def load_sdk(maker: Maker) -> ModuleType:
    """Import a maker's SDK. Both have the same classes for errors and for the HTTP client."""
    if maker is ANTHROPIC:
        require("anthropic", "The anthropic backend", "anthropic")
        return importlib.import_module("anthropic")
    return importlib.import_module("openai")


class Credentials:
    """The key and the headers for one server, and an SDK's client that sends it nothing else.

    An SDK adds headers from variables such as `OPENAI_ORG_ID` and `ANTHROPIC_CUSTOM_HEADERS`. Like
    the maker's key, they belong to the maker's host or, if no address is given, to the server that
    `OPENAI_BASE_URL` or `ANTHROPIC_BASE_URL` names.
    """

    def __init__(
        self,
        base_url: str | None,
        settings: ServerSettings,
        maker: Maker = OPENAI,
        variables: Mapping[str, str] = os.environ,
    ) -> None:
        self._base_url = base_url
        self._maker = maker
        self._gets_makers_variables = base_url is None or maker.runs(base_url)
        self._variable = settings.api_key_env
        if self._variable is None and self._gets_makers_variables:
            self._variable = maker.key_variable
        self.key = _read(self._variable, variables) if self._variable else ""
        names = [self._variable, *settings.headers_env.values()]
        self.variables = {name: _read(name, variables) for name in names if name}
        """The variables that were read, from which another process can make equal credentials."""
        self.secrets = [self.key]
        """The values that no message may repeat."""
        self._headers = dict(settings.headers)
        for header, variable in settings.headers_env.items():
            if not (value := _read(variable, variables)):
                raise UsageError(f"${variable} must hold the value of the header {header}.")
            self._headers[header] = value
            self.secrets += [value, value.split()[-1]]  # also without a scheme, such as `Bearer`

    @property
    def headers(self) -> dict[str, str]:
        """The headers for a request to the server that is made without an SDK."""
        if "authorization" in map(str.lower, self._headers):
            return dict(self._headers)
        return {"Authorization": f"Bearer {self.key or 'none'}", **self._headers}

    @property
    def advice(self) -> str:
        """What to tell a user whose request was refused for its key."""
        if self._variable:
            return f"Put its key in ${self._variable}."
        return (
            f"It was sent no key, since ${self._maker.key_variable} goes only to "
            f"{self._maker.name}. Name the variable that holds its key, as in "
            "server.api_key_env=MY_KEY, or with api_key_env in the table of a judge or a user."
        )

    def connect(self) -> "AsyncOpenAI | AsyncAnthropic":
        """Make the SDK's client. It has no retries, which would escape the rate limit."""
        # Without any key, Anthropic's SDK would look for one in the user's files.
        key = self.key or "none"

        async def set_headers(request: Any) -> None:  # also called for each redirect
            home = api.base_url
            is_home = (request.url.scheme, request.url.netloc) == (home.scheme, home.netloc)
            if not (is_home and self._gets_makers_variables):
                # `Authorization` holds only this server's key, and httpx drops it on leaving.
                for name in request.headers.keys() - _PLAIN_HEADERS:
                    del request.headers[name]
            if is_home:
                request.headers.update(self._headers)

        # As a header too, or one among the SDK's custom headers would take the key's place.
        headers = {} if self._gets_makers_variables else {"Authorization": f"Bearer {key}"}
        sdk = load_sdk(self._maker)
        client_class = sdk.AsyncAnthropic if self._maker is ANTHROPIC else sdk.AsyncOpenAI
        api: AsyncOpenAI | AsyncAnthropic = client_class(
            base_url=self._base_url,
            api_key=key,
            default_headers=headers,
            timeout=None,
            max_retries=0,
            http_client=sdk.DefaultAsyncHttpxClient(
                event_hooks={"request": [set_headers]}, mounts=self._direct_mounts()
            ),
        )
        return api

    def _direct_mounts(self) -> dict[str, None]:
        """What tells httpx to use no proxy for this server, if it must not."""
        if not (self._base_url and skips_proxy(self._base_url)):
            return {}
        _, _, host_and_port = urlsplit(self._base_url).netloc.rpartition("@")
        return {f"all://{host_and_port}": None}


def _read(variable: str, variables: Mapping[str, str]) -> str:
    """The value of a variable that goes into a header, or an empty string if it is not set."""
    value = variables.get(variable, "").strip()
    if not (value.isascii() and value.isprintable()):
        raise UsageError(f"${variable} holds signs that no key has.")
    return value
