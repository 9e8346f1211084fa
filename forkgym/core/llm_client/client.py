"""The client of a model's server, which turns its failures into forkgym's errors."""

import asyncio
import os
import re
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from forkgym.core.errors import PolicyError, UsageError, describe
from forkgym.core.llm_client import spending
from forkgym.core.llm_client.apis.anthropic_messages import AnthropicMessages
from forkgym.core.llm_client.apis.base import Api, Body
from forkgym.core.llm_client.apis.chat_completions import ChatCompletions
from forkgym.core.llm_client.apis.responses import Responses
from forkgym.core.llm_client.credentials import Credentials, load_sdk
from forkgym.core.llm_client.makers import ANTHROPIC, CHAT_BACKENDS, ChatBackend, Maker
from forkgym.core.llm_client.prices import Usage
from forkgym.core.llm_client.rejected_fields import Quirks, refused_reasoning, without_in_messages
from forkgym.core.llm_client.retries import Transient, asked_wait, paced, retried
from forkgym.core.llm_client.settings import ServerSettings

if TYPE_CHECKING:
    from forkgym.core.llm_client.connection import Connection, Reply

_APIS: dict[ChatBackend, type[Api]] = {
    "openai": ChatCompletions,
    "anthropic": AnthropicMessages,
    "responses": Responses,
}
_UNPARSED_CALL = re.compile(r"(failed to parse|error parsing) tool call", re.I)
"""As llama.cpp and Ollama say it. Any other wording is found out by `controls`."""
_NO_MODEL = re.compile(
    r"model_not_found|(invalid|unknown|not a valid|no such) model|access to model"
    r"|model\b.{0,80}(not found|does not exist)",
    re.I,
)
_BAD_KEY = re.compile(r"\bapi[ -]?key\b|invalid_api_key|\bunauthori[sz]ed\b", re.I)
_NO_CREDIT = re.compile(r"insufficient_quota|credit balance|API usage limits", re.I)
_SHORTEST_SECRET = 8


class Rejected(PolicyError):
    """The server found fault with the request."""


class InternalError(Transient):
    """The server answered 500, which may be an outage, or its failure on this one request."""


class NoConnection(Transient):
    """The server's host refused a connection, or did not accept it in time."""


class UnreadableCall(PolicyError):
    """The server could not parse the model's tool call, and says so instead of passing it on."""

    def __init__(self, written: str) -> None:
        super().__init__("The server could not read the model's tool call.")
        self.written = written


class Client:
    """Sends requests to one server, with deadlines, retries, a rate limit and cost accounting."""

    def __init__(
        self,
        base_url: str | None,
        settings: ServerSettings,
        backend: ChatBackend = "openai",
        variables: Mapping[str, str] = os.environ,
    ) -> None:
        """`backend` names the chat API. Without `base_url`, the SDK chooses the server.

        Keys are read from `variables`.
        """
        self.settings = settings
        self.backend = backend
        maker = CHAT_BACKENDS[backend]
        self._sdk = load_sdk(maker)
        address = base_url and _for_sdk(base_url, maker)
        self._credentials = Credentials(address, settings, maker, variables)
        self.variables = self._credentials.variables
        self._api = self._credentials.connect()
        self.url = str(self._api.base_url).rstrip("/")
        self.api = _APIS[backend](settings, is_makers_host=maker.runs(self.url))
        self._quirks = Quirks(settings.omit, chosen=[*settings.extra_body])

    async def models(self) -> list[dict[str, Any]]:
        """List the server's models, or none if it does not say. Raises if it cannot be reached."""
        brisk = self._api.with_options(
            timeout=min(self.settings.timeout, 20), max_retries=max(1, self.settings.retries)
        )
        try:
            listing: Any = await brisk.get(self.api.models_path, cast_to=object)
        except self._sdk.APIConnectionError as error:
            raise UsageError(
                f"Cannot reach a server at {self.url}: {error.message} Is it running?"
            ) from None
        except self._sdk.AuthenticationError as error:
            raise self._classified(error) from None
        except (self._sdk.APIError, ValueError):
            return []
        models = listing.get("data") if isinstance(listing, dict) else None
        return [model for model in models or () if isinstance(model, dict) and "id" in model]

    async def post(self, path: str, body: dict[str, Any], *, retry: bool = True) -> Any:
        """Send a POST request, retrying after transient failures, and return the parsed reply."""
        return await retried(lambda: self._send(path, body), self.settings.retries if retry else 0)

    async def page(
        self, url: str, seconds: float | None = None, *, connect_seconds: float = 60
    ) -> Any:
        """Send a GET request once, which waits behind no other, and return the parsed reply.

        It may take `seconds`, by default the `timeout`, since a busy server is slow on every route.
        """
        seconds = seconds or max(self.settings.timeout, 20)
        return await self._parsed(self.connection.page(url, seconds, connect_seconds))

    async def generate(self, body: Body, *, partial: bool) -> tuple[Any, Any]:
        """Request a completion of token ids once, with no deadline, and charge its cost.

        Returns its first choice and the model that the reply names. An aborted generation raises
        `Transient`, unless `partial` says to return it.
        """
        await paced((self.url, body["model"]), self.settings.requests_per_minute)
        self._afford(body["model"])
        reply = await self._parsed(self.connection.post(f"{self.url}/completions", body))
        if isinstance(reply, str):
            raise Transient(f"{self.url} answered with no JSON: {self._safe(reply)!r:.200}")
        choice, _ = self._first_choice(reply, partial=partial)
        return choice, reply.get("model")

    @cached_property
    def connection(self) -> "Connection":
        """The way to the server for `page` and `generate`, which do without the SDK."""
        from forkgym.core.llm_client.connection import Connection

        return Connection(self.url, self._credentials.headers)

    async def _parsed(self, request: Awaitable["Reply"]) -> Any:
        import aiohttp

        try:
            status, body, headers = await request
        except (aiohttp.ClientError, TimeoutError) as error:
            unconnected = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
            kind = NoConnection if isinstance(error, unconnected) else Transient
            raise kind(f"The call to {self.url} failed: {self._safe(describe(error))}") from None
        if 300 <= status < 400:
            target = self._safe(headers.get("Location"))
            raise UsageError(f"{self.url} redirects to {target:.200}. Give that server's address.")
        if status >= 400:
            said = body.get("error", body) if isinstance(body, dict) else body
            raise self._by_status(status, said, asked_wait(headers))
        return body

    async def chat(self, body: Body, *, final: tuple[type[Transient], ...] = ()) -> tuple[Any, Any]:
        """Request a chat completion, whichever API the server speaks, and charge its cost.

        Returns its first choice and its usage. The failures in `final` are not retried.
        """
        request = self.api.request(body)

        async def attempt() -> tuple[Any, Any]:
            reply = await self._send_fitted(request)
            with self.reading():
                return self._first_choice(self.api.completion(reply), partial=False)

        return await retried(attempt, self.settings.retries, final)

    def _first_choice(self, reply: Any, *, partial: bool) -> tuple[Any, Any]:
        with self.reading():
            if not reply.get("choices") and reply.get("error"):  # as gateways pass one on
                code = reply["error"].get("code") if isinstance(reply["error"], dict) else None
                raise self._by_status(code if isinstance(code, int) else 500, reply["error"])
            usage = reply.get("usage") or {}
            self._charge(usage)
            choice = reply["choices"][0]
            finish = choice.get("finish_reason")
            if finish == "error" or (finish == "abort" and not partial):  # both have status 200
                raise Transient(f"{self.url} ended the generation with {finish!r}.")
            return choice, usage

    async def _send_fitted(self, request: Body) -> Any:
        """Send a chat request without the fields that this server has turned out to reject."""
        while True:
            sent = self._quirks.fitted(request)
            try:
                return await self._send(self.api.path, sent)
            except Rejected as error:
                # Others demand their reasoning back, so it is dropped only if that proves to help.
                if fields := refused_reasoning(sent, str(error)):
                    with suppress(Rejected):
                        reply = await self._send(self.api.path, without_in_messages(sent, fields))
                        self._quirks.omit_in_messages(fields, sent["model"])
                        return reply
                if not self._quirks.learn(sent, str(error)):
                    raise

    async def _send(self, path: str, body: dict[str, Any]) -> Any:
        await paced((self.url, body.get("model")), self.settings.requests_per_minute)
        self._afford(body.get("model"))
        try:
            async with asyncio.timeout(self.settings.timeout):
                reply = await self._api.post(path, body=body, cast_to=object)
        except TimeoutError:
            raise Transient(
                f"{self.url} gave no reply in {self.settings.timeout:g} s, which is its `timeout`."
            ) from None
        except (self._sdk.APIError, ValueError) as error:
            raise self._classified(error) from None
        if isinstance(reply, str) and path == self.api.path:
            raise Transient(f"{self.url} answered with no JSON: {self._safe(reply)!r:.200}")
        return reply

    def _afford(self, model: object) -> None:
        if account := _capped_account():
            if self.settings.input_price is None:
                raise UsageError(
                    f"max_cost needs the prices of {model}: set its input_price and output_price, "
                    "as in server.input_price=0.5 for a million tokens, or 0 if it is free."
                )
            if account.is_empty:
                raise spending.CostLimit

    def _charge(self, usage: dict[str, Any]) -> None:
        meter = spending.meter.get()
        if meter is None:
            return
        meter.calls += 1
        if not (self.settings.input_price or self.settings.output_price):
            return
        tokens = Usage.read(usage)
        if tokens.prompt <= 0:
            raise UsageError(f"{self.url} counts no tokens, so it cannot be given prices.")
        meter.charge(tokens.cost(self.settings))

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn a failure to read a reply's fields, inside the block, into a `PolicyError`."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise PolicyError(f"{self.url} gave a malformed reply ({describe(error)}).") from None

    async def close(self) -> None:
        await self._api.close()
        if "connection" in vars(self):
            await self.connection.close()

    def _safe(self, said: object) -> str:
        """Convert a server's words to text, with the key and any secret header masked."""
        text = str(said)
        for secret in self._credentials.secrets:
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "[key]")
        return text

    def _classified(self, error: Exception) -> Exception:
        """Convert an error of the SDK to the matching forkgym error."""
        if not isinstance(error, self._sdk.APIStatusError):
            return Transient(f"The call to {self.url} failed: {self._safe(error)}")
        body = error.body or error.message
        if isinstance(body, dict):  # only OpenAI's SDK unwraps it
            body = body.get("error", body)
        return self._by_status(error.status_code, body, asked_wait(error.response.headers))

    def _by_status(self, status: int, body: object, wait: float | None = None) -> Exception:
        fields = body if isinstance(body, dict) else {"message": body}
        said = str(fields.get("message", body))
        text = f"{self.url} answered {status}: {self._safe(said):.400}"
        if isinstance(code := fields.get("code"), str):
            text += f" ({self._safe(code):.80})"
        if isinstance(param := fields.get("param"), str) and param not in said:
            text += f" (in {self._safe(param):.80})"
        complaint = f"{code} {said}" if status in (400, 403, 413, 422) else ""
        if code == "tool_use_failed":
            return UnreadableCall(str(fields.get("failed_generation", "")))
        if status in (400, 500) and _UNPARSED_CALL.search(said):
            return UnreadableCall("")
        if status == 401 or _BAD_KEY.search(complaint):
            return UsageError(f"{text} {self._credentials.advice}")
        if status in (402, 404, 405) or _NO_CREDIT.search(str(body)) or _NO_MODEL.search(complaint):
            return UsageError(text)
        if "--enable-auto-tool-choice" in said:
            return UsageError(f"{text}. Or have calls written as text: --set chat.syntax=python")
        if status == 500:
            return InternalError(text, wait)
        if status in (408, 409, 429) or status >= 500:
            return Transient(text, wait)
        if status == 403 and not self._credentials.key:
            return Rejected(f"{text} {self._credentials.advice}")
        return Rejected(text)


def _for_sdk(base_url: str, maker: Maker) -> str:
    """An address with or without `/v1`, as the SDK wants it. Anthropic's adds that part itself."""
    if maker is ANTHROPIC:
        return base_url.rstrip("/").removesuffix("/v1")
    has_path = urlsplit(base_url).path.strip("/")
    return base_url if has_path else base_url.rstrip("/") + "/v1"


def _capped_account() -> spending.Account | None:
    """The current run's account, if it has a limit on its cost."""
    meter = spending.meter.get()
    if meter is None or meter.account is None:
        return None
    return meter.account if meter.account.limit is not None else None
