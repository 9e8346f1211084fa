"""One connection to an MCP server, which all episodes share: a server is slow to start."""

import asyncio
import contextlib
import itertools
import json
import os
import shlex
from collections.abc import AsyncIterator
from typing import Any

from pydantic import Field, field_validator, model_validator

from forkgym.core.errors import EnvError, describe
from forkgym.core.messages import ToolSchema, well_formed
from forkgym.core.settings import Settings, check_url
from forkgym.envs import resource_pool

_PATIENCE = 10
"""How many times `timeout` to wait for a call that is still running on an HTTP server."""
_numbers = itertools.count()
# Results are not validated, since one that breaks the server's schema is no mistake of the model's.
_OPTIONS: dict[str, Any] = {"cache": None, "validate_tool_results": False}
# The SDK reports these faults of the transport as if they were the server's answers.
_LOST = ("Server returned an error response", "Unexpected content type", "Failed to parse")


class SlowCallError(EnvError):
    """A call was not answered in time, by a server that still works."""


class ServerStoppedError(EnvError):
    """A stdio server exited, or stopped answering, during a call."""


class McpServer(Settings):
    """The settings that say how to reach an MCP server.

    They are stored with a run, so a secret is given as the name of its environment variable.
    """

    command: tuple[str, ...] = ()
    """The words of the command that starts a stdio server."""
    url: str | None = None
    """The address of a streamable HTTP server."""
    pass_env: tuple[str, ...] = ()
    """The names of environment variables to pass to a stdio server."""
    api_key_env: str | None = None
    """The environment variable that holds an HTTP server's bearer token."""
    timeout: float = Field(60, gt=0)
    """Seconds for the server to start, and for each call."""

    @field_validator("command", mode="before")
    @classmethod
    def _words(cls, command: object) -> object:
        return shlex.split(command) if isinstance(command, str) else command

    @model_validator(mode="after")
    def _is_one_server(self) -> "McpServer":
        if bool(self.command) == bool(self.url):
            raise ValueError("give either a command, as a list of words, or a url")
        if self.url:
            check_url(self.url, "url", "mcp")
        for name in filter(None, (*self.pass_env, self.api_key_env)):
            if name not in os.environ:
                raise ValueError(f"the variable {name} is not set")
        return self


class Connection:
    """A connection to an MCP server, held open by a background task until it closes or fails."""

    def __init__(self, server: McpServer) -> None:
        self.server, self.number = server, next(_numbers)
        self.tools: list[ToolSchema] = []
        self.failure = ""
        self.may_have_changed = False
        """Whether a tool has been called that may have changed the server's state."""
        self.alone = asyncio.Lock()
        """A lock for callers that need the server to themselves."""
        self._is_unsettled = False
        """Whether an answer was lost, so that its call may still be changing the server's state."""
        self._unanswered: set[asyncio.Task[Any]] = set()
        self._read_only: set[str] = set()
        self._client: Any = None
        self._ready, self._closing = asyncio.Event(), asyncio.Event()
        # The SDK's client must be entered and left by one task.
        self._owner = asyncio.create_task(self._hold())

    async def _hold(self) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                async with asyncio.timeout(self.server.timeout):
                    self._client = await stack.enter_async_context(await self._open(stack))
                    self.tools = await self._list()
                self._ready.set()
                await self._closing.wait()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            self.failure = describe(error)
        finally:
            self.failure = self.failure or "it was closed"
            self._ready.set()

    async def _open(self, stack: contextlib.AsyncExitStack) -> Any:
        import httpx2
        import mcp
        from mcp.client.streamable_http import streamable_http_client

        server = self.server
        if server.url is None:
            variables = {name: os.environ[name] for name in server.pass_env}
            program, *words = server.command
            return mcp.Client(
                mcp.StdioServerParameters(command=program, args=words, env=variables), **_OPTIONS
            )
        key = os.environ[server.api_key_env].strip() if server.api_key_env else ""
        http = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx2.Timeout(server.timeout, read=None),
            event_hooks={"response": [_disregard_body_of_outage]},
        )
        transport = streamable_http_client(
            server.url, http_client=await stack.enter_async_context(http)
        )
        return mcp.Client(transport, **_OPTIONS)

    async def _list(self) -> list[ToolSchema]:
        pages = [await self._client.list_tools()]
        while cursor := pages[-1].next_cursor:
            pages.append(await self._client.list_tools(cursor=cursor))
        tools = [tool for page in pages for tool in page.tools]
        self._read_only = {t.name for t in tools if t.annotations and t.annotations.read_only_hint}
        functions = (
            {
                "name": tool.name,
                "description": tool.description or "",
                "parameters": tool.input_schema,
            }
            for tool in tools
        )
        return [{"type": "function", "function": function} for function in functions]

    async def wait(self) -> None:
        """Wait until the connection is open. Raises `EnvError` if it has failed."""
        await self._ready.wait()
        if self.failure:
            raise EnvError(f"The MCP server failed: {self.failure}.")

    async def check(self) -> None:
        """Raise `EnvError`, and close the connection, if the server no longer answers."""
        if not await self._answers():
            raise EnvError(await self._give_up("it no longer answers"))

    async def call(
        self, name: str, arguments: dict[str, Any], *, only_reads: bool
    ) -> tuple[str, bool]:
        """Call a tool, and return the text of its result and whether the server refused the call.

        Args:
            name: The tool's name.
            arguments: Its arguments.
            only_reads: Whether the user has said that the server's tools change nothing.

        Raises:
            SlowCallError: If the call takes longer than the server's `timeout`.
            ServerStoppedError: If a stdio server exits or stops answering.
            EnvError: If an HTTP server stops answering, or an answer is lost on the way.
        """
        if (text := json.dumps(arguments, ensure_ascii=False)) != well_formed(text):
            # Sending a lone surrogate would end the connection.
            return "an argument holds half a character.", True
        only_reads = only_reads or name in self._read_only
        self.may_have_changed |= not only_reads
        call = asyncio.create_task(self._client.call_tool(name, arguments))
        self._unanswered.add(call)
        call.add_done_callback(self._forget)
        try:
            await self._wait_for(call, name)
        finally:
            # A cancelled call is never answered, so nothing would tell when a write has ended.
            if only_reads:
                call.cancel()
        try:
            result = call.result()
        except Exception as error:
            if not await self._answers():
                raise await self._stopped(describe(error)) from None
            if _is_lost(error):
                self._is_unsettled = True
                raise EnvError(f"The MCP server's answer was lost: {error}.") from None
            return str(error), True
        parts = [_text(part) for part in result.content]
        structured = result.structured_content
        if structured is not None and not _is_repeated_in(parts, structured):
            parts = [*filter(None, parts), json.dumps(structured, ensure_ascii=False)]
        return "\n".join(parts), bool(result.is_error)

    async def _wait_for(self, call: asyncio.Task[Any], name: str) -> None:
        """Wait until a call has ended, or raise the error that says why it did not in time."""
        await asyncio.wait([call], timeout=self.server.timeout)
        if call.done():
            return
        is_working = await self._answers()
        if not is_working and self.server.url:
            # Only the call's answer tells a server that it blocks from one that cannot be reached.
            await asyncio.wait([call], timeout=_PATIENCE * self.server.timeout)
            is_working = call.done() and call.exception() is None
        if not is_working:
            raise await self._stopped(f"it stopped answering during a call of {name}")
        raise SlowCallError(f"The MCP server took too long for a call of {name}.")

    def _forget(self, call: asyncio.Task[Any]) -> None:
        self._unanswered.discard(call)
        if not call.cancelled():
            call.exception()  # or asyncio would report a late failure that nobody has read

    async def _answers(self) -> bool:
        """Whether the server still answers, which listing its tools tests."""
        try:
            await asyncio.wait_for(self._list(), self.server.timeout)
        except Exception:
            return False
        return True

    async def _stopped(self, cause: str) -> EnvError:
        """Close the connection to a server that failed during a call, and return the error."""
        kind = EnvError if self.server.url else ServerStoppedError
        return kind(await self._give_up(cause))

    async def _give_up(self, cause: str) -> str:
        """Close the connection to a server that has failed, and return a message that says so."""
        self.failure = self.failure or cause
        await self.close()
        return f"The MCP server failed: {self.failure}."

    async def settle(self) -> None:
        """Make sure that no earlier call is still running, if need be by closing the connection.

        Closing ends a stdio server. An HTTP server runs on, so its calls are waited for first.
        """
        if self._unanswered and self.server.url:
            await asyncio.wait(self._unanswered, timeout=_PATIENCE * self.server.timeout)
        if self._unanswered or self._is_unsettled:
            for call in self._unanswered:
                call.cancel()
            await asyncio.gather(*self._unanswered, return_exceptions=True)
            await self.close()

    async def close(self) -> None:
        self._closing.set()
        await asyncio.shield(self._owner)


async def _disregard_body_of_outage(response: Any) -> None:
    """Make the SDK report an overloaded or failing server as a fault of the transport.

    It would pass a JSON-RPC error in such a response's body on as the answer to the model's call.
    """
    if response.status_code >= 500 or response.status_code in (408, 429):
        response.headers["content-type"] = "text/plain"


def _is_lost(error: Exception) -> bool:
    """Whether an error is a fault of the transport, and not an answer from the server."""
    from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

    kinds = (ConnectionClosedError, SessionNotFoundError)
    return isinstance(error, kinds) or str(error).startswith(_LOST)


def _is_repeated_in(texts: list[str], structured: Any) -> bool:
    """Whether a result's texts say all that its structured content does, as the protocol advises.

    The Python SDK wraps a value that is no object as `{"result": value}`, and gives each item of a
    list a text of its own.
    """
    values = []
    for text in texts:
        try:
            values.append(json.loads(text))
        except (ValueError, RecursionError):
            values.append(text)
    if structured in values:
        return True
    if not isinstance(structured, dict) or structured.keys() != {"result"}:
        return False
    inner = structured["result"]
    return inner in texts or inner in values or inner in (texts, values)


def _text(part: Any) -> str:
    """The text of one part of a result, or a note in place of a link or of other content."""
    if part.type == "resource_link":
        return f"[{part.name}: {part.uri}]"
    text = getattr(getattr(part, "resource", part), "text", None)
    return f"[{part.type} left out]" if text is None else str(text)


@contextlib.asynccontextmanager
async def connected(server: McpServer, *, spare: bool = False) -> AsyncIterator[Connection]:
    """Borrow the shared connection to a server. A server that has failed is started again.

    With `spare`, it is a second connection, which for a stdio server is a second process.
    """
    key = (server, spare)
    connection = resource_pool.join(key, lambda: Connection(server))
    try:
        await connection.wait()
        yield connection
    finally:
        # The shared connection must not expire between two calls of an episode.
        resource_pool.leave(key, connection, expires=spare)
