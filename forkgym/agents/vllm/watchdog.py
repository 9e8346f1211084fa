"""Tell a busy server from one that will never answer.

A deadline for each request cannot, since a queue may be of any length. Nor can `/health`, which a
server with a hung engine answers as ever. So requests wait as long as the server computes tokens,
for whichever client.
"""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator

from forkgym.core.errors import ForkgymError, PolicyError
from forkgym.core.llm_client.client import Client, NoConnection

UNREACHABLE_SECONDS = 60.0
"""A host's kernel accepts connections however busy its server is, unless the backlog is full."""
_LOOK_SECONDS = 10.0
_TOKEN_COUNTER = re.compile(r"^vllm:(?:prompt|generation)_tokens_total\b.*", re.M)


class Silent(PolicyError):
    """A server has kept requests waiting, and is not going to answer them."""


class Stalled(Silent):
    """The server accepts connections, but computes nothing."""


class Watchdog:
    """Ends the requests that wait for a server, once it has stalled or its host has vanished."""

    def __init__(self, client: Client, *, needs_tokens: bool) -> None:
        """Without `needs_tokens`, as for a server that is paused, only the host is watched."""
        self._client = client
        self._needs_tokens = needs_tokens
        self._waiting: dict[asyncio.Timeout, PolicyError | None] = {}
        self._watching: asyncio.Task[None] | None = None
        self._progressed_at = 0.0

    @contextlib.asynccontextmanager
    async def guard(self) -> AsyncIterator[None]:
        """Around a request. It raises `Silent` if the request is given up."""
        if self._watching is None:
            self._progressed_at = time.monotonic()
            self._watching = asyncio.create_task(self._watch())
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._waiting[deadline] = None
                yield
            self._progressed_at = time.monotonic()
        except TimeoutError:
            if (error := self._waiting[deadline]) is None:
                raise
            raise type(error)(*error.args) from None
        finally:
            del self._waiting[deadline]
            if not self._waiting:
                self._watching.cancel()
                self._watching = None

    def give_up(self, error: PolicyError) -> None:
        """Make each request that is waiting raise this error."""
        for deadline, earlier in self._waiting.items():
            if earlier is None:
                self._waiting[deadline] = error
                deadline.reschedule(0)

    async def _watch(self) -> None:
        url, timeout = self._client.url, self._client.settings.timeout
        pause = min(_LOOK_SECONDS, timeout / 4)
        reached_at = time.monotonic()
        misses = 0
        earlier: list[str] | None = None
        while True:
            await asyncio.sleep(pause)
            if time.monotonic() - self._progressed_at < pause:
                continue
            is_reached, counters = await self._look()
            now = time.monotonic()
            if is_reached:
                reached_at, misses = now, 0
            else:
                misses += 1
            if counters is not None:
                # The first reading says nothing yet, so the server has the benefit of the doubt.
                if counters != earlier:
                    self._progressed_at = now
                earlier = counters
            unreached = now - max(reached_at, self._progressed_at)
            # A single miss may only mean that this process was held up while it looked.
            if misses > 1 and unreached > min(UNREACHABLE_SECONDS, timeout):
                self.give_up(Silent(f"{url} cannot be reached any more."))
            elif self._needs_tokens and now - self._progressed_at > timeout:
                why = f"{url} has computed no token in {timeout:g} s, which is its `timeout`."
                self.give_up(Stalled(why))

    async def _look(self) -> tuple[bool, list[str] | None]:
        """Whether the host accepts a connection, and the server's counts of tokens if it tells."""
        seconds = min(UNREACHABLE_SECONDS, max(self._client.settings.timeout, 2 * _LOOK_SECONDS))
        page = self._client.url.removesuffix("/v1") + "/metrics"
        try:
            text = await self._client.page(page, seconds, connect_seconds=_LOOK_SECONDS)
        except ForkgymError as error:
            return not isinstance(error, NoConnection), None
        return True, _TOKEN_COUNTER.findall(str(text))
