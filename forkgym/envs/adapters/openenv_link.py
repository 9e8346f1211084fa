"""A connection to an OpenEnv server."""

import asyncio
import contextlib
import json
import logging
import os
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from forkgym.core.errors import EnvError, UsageError, describe
from forkgym.envs.adapters.openenv_dialect import Frame

if TYPE_CHECKING:
    import aiohttp  # slow to import, so only where a connection is made

log = logging.getLogger(__name__)

MAX_BYTES = 64 * 2**20
_told: set[str] = set()
"""The URLs of the servers that have been reported as full, so that each is reported once."""
_MESSAGE_TOO_BIG = 1009  # a WebSocket close code


class Refused(EnvError):
    """An error frame with which the server answered a request."""

    def __init__(self, data: Frame) -> None:
        self.code = data.get("code")
        listed = data["errors"] if isinstance(data.get("errors"), list) else []
        self._inputs = [each.get("input") for each in listed]
        causes = [f"{'.'.join(map(str, e.get('loc', ())))}: {e.get('msg')}" for e in listed]
        self.cause = "; ".join(causes) or str(data.get("message"))
        super().__init__(f"The server answered {self.code}: {self.cause:.400}")

    def is_about(self, action: Frame) -> bool:
        """Whether the server refused because `action` is invalid.

        The error code is not enough, since OpenEnv gives the same code for an invalid observation.
        """
        parts: list[Any] = [action]
        for part in parts:
            if isinstance(part, dict | list):
                parts += part.values() if isinstance(part, dict) else part
        return self.code == "VALIDATION_ERROR" and all(each in parts for each in self._inputs)


@dataclass(frozen=True)
class Address:
    """A server's URL, the name of the variable that holds its token, and the request timeout."""

    url: str
    token_env: str | None
    seconds: float

    def client(self) -> "aiohttp.ClientSession":
        import aiohttp

        token = os.environ.get(self.token_env or "", "").strip()
        if self.token_env and not (token and token.isascii() and token.isprintable()):
            raise UsageError(f"${self.token_env} must hold the server's token.")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(self.seconds))

    async def page(self, path: str, *, optional: bool = False) -> Any:
        """Fetch a JSON page. An `optional` page that is missing or is not JSON gives None."""
        import aiohttp

        try:
            async with self.client() as client, client.get(self.url + path) as response:
                if optional and (response.status == 404 or "json" not in response.content_type):
                    return None
                response.raise_for_status()
                return await response.json(content_type=None)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise self.failure(error) from None

    def failure(self, error: Exception) -> Exception:
        """Turn a connection error into an error to show the user."""
        if (status := getattr(error, "status", None)) in (401, 403):
            return UsageError(
                f"{self.url} answered {status}. Give the whole address that it printed, or put its "
                "token in a variable and name that in env_args.token_env."
            )
        # A response's error would show the request's headers.
        cause = f"it answered {status}" if status else describe(error)
        return EnvError(f"No OpenEnv server answers at {self.url}: {cause}")


class Link:
    """A WebSocket session with a server, which carries one request at a time."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._client: aiohttp.ClientSession | None = None
        self._socket: aiohttp.ClientWebSocketResponse[Any] | None = None
        self._inbox: asyncio.Queue[Any] = asyncio.Queue()
        self._listening: asyncio.Task[None] | None = None

    async def begin(self, kind: str, data: Frame) -> Frame:
        """Connect if need be and send a first request, retrying while the server is full."""
        url = self._address.url
        deadline = time.monotonic() + self._address.seconds
        pause = 0.02
        while True:
            try:
                if self._listening and self._listening.done():  # the session sat idle too long
                    await self.close()
                if self._socket is None:
                    await self._connect()
                return await self.ask(kind, data)
            except Refused as refusal:
                if refusal.code != "CAPACITY_REACHED":
                    raise
                await self.close()
                if time.monotonic() > deadline:
                    raise EnvError(
                        f"{url} had no free session. Allow it more, or lower --concurrency."
                    ) from None
                if url not in _told:
                    _told.add(url)
                    log.warning("%s is full, so episodes wait for their turn.", url)
            pause = min(2 * pause, 0.5)
            await asyncio.sleep(pause)

    async def ask(self, kind: str, data: Frame) -> Frame:
        """Send a request and return the answer's data. Raises `Refused` for an error frame."""
        if self._socket is None:
            raise EnvError(f"The connection to {self._address.url} is closed.")
        try:
            async with asyncio.timeout(self._address.seconds):
                with contextlib.suppress(ConnectionError):  # the inbox may say why it closed
                    await self._socket.send_json({"type": kind, "data": data})
                received = await self._inbox.get()
            if received is None:
                too_big = self._socket.close_code == _MESSAGE_TOO_BIG
                raise ConnectionError("the message is too large" if too_big else "it closed")
            frame = json.loads(received.data)
            answered, content = frame["type"], dict(frame["data"])
        except BaseException as error:
            await self.close(politely=False)  # a late answer would be taken for the next one's
            if isinstance(error, OSError | ValueError | LookupError | TypeError):
                raise EnvError(f"{self._address.url} failed: {describe(error)}") from None
            raise
        if answered == "error":
            raise Refused(content)
        return content

    async def close(self, *, politely: bool = True) -> None:
        socket, client = self._socket, self._client
        self._socket, self._client = None, None
        try:
            if socket is not None and politely and self._listening:
                with contextlib.suppress(OSError):
                    await socket.send_json({"type": "close"})
                    # Once the server has closed, it has room for the next session.
                    await asyncio.wait([self._listening], timeout=5)
        finally:
            if self._listening:
                self._listening.cancel()
            if client:
                await client.close()

    async def _connect(self) -> None:
        import aiohttp

        self._client, self._inbox = self._address.client(), asyncio.Queue()
        try:
            url = self._address.url + "/ws"
            self._socket = await self._client.ws_connect(url, max_msg_size=MAX_BYTES)
        except (aiohttp.ClientError, TimeoutError) as error:
            await self.close()
            raise self._address.failure(error) from None
        self._listening = asyncio.create_task(_listen(self._socket, self._inbox))


async def _listen(socket: Any, inbox: asyncio.Queue[Any]) -> None:
    """Read the socket even between requests, since a server drops a client that ignores pings."""
    try:
        async for message in socket:
            if isinstance(message.data, Exception):
                break
            inbox.put_nowait(message)
    finally:
        inbox.put_nowait(None)
