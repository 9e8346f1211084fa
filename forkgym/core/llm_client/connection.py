"""Plain HTTP to one server, for thousands of long requests at once.

An SDK takes milliseconds to send a prompt of 30,000 ids, and makes all requests share a pool of
1,000 connections.
"""

import asyncio
import contextlib
import sys
import urllib.request
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp
import orjson

from forkgym.core.ports import is_loopback, skips_proxy

_WANTED_FILES = 65535
_IDLE_SECONDS = 3  # vLLM closes an idle connection after 5
_CLOSED_MEANWHILE = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError)
_open: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Reply(NamedTuple):
    """A server's answer. `body` is parsed JSON, or text if it is no JSON."""

    status: int
    body: Any
    headers: Mapping[str, str]


class Connection:
    """Sends requests to one server. Failures are raised as aiohttp's errors."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self._headers = {"Content-Type": "application/json", **headers}
        self._proxy = _proxy_for(url)
        self._posts: aiohttp.ClientSession | None = None
        self._pages: aiohttp.ClientSession | None = None
        _open.add(self)

    async def post(self, url: str, body: dict[str, Any]) -> Reply:
        """Send a request that is safe to repeat, with no deadline. `body` may hold numpy arrays."""
        if self._posts is None:
            # Requests beyond the limit wait here. Half of the files are left to the environments.
            limit = max(1, _allow_many_files() // 2 // max(1, len(_open)))
            pool = aiohttp.TCPConnector(limit=limit, keepalive_timeout=_IDLE_SECONDS)
            self._posts = self._session(pool)
        data = orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
        # A server may close an idle connection just as it is used again. That is no failure.
        for _ in range(2):
            with contextlib.suppress(*_CLOSED_MEANWHILE):
                return await self._send(self._posts, "POST", url, data=data)
        return await self._send(self._posts, "POST", url, data=data)

    async def page(self, url: str, seconds: float, connect_seconds: float) -> Reply:
        """Get a page over a new connection, which waits for no other request."""
        if self._pages is None:
            self._pages = self._session(aiohttp.TCPConnector(limit=0, force_close=True))
        deadlines = aiohttp.ClientTimeout(seconds, sock_connect=connect_seconds)
        return await self._send(self._pages, "GET", url, timeout=deadlines)

    async def close(self) -> None:
        _open.discard(self)
        for session in filter(None, (self._posts, self._pages)):
            await session.close()

    def _session(self, pool: aiohttp.TCPConnector) -> aiohttp.ClientSession:
        no_deadline = aiohttp.ClientTimeout()
        return aiohttp.ClientSession(connector=pool, headers=self._headers, timeout=no_deadline)

    async def _send(
        self, session: aiohttp.ClientSession, method: str, url: str, **options: Any
    ) -> Reply:
        # A redirect could take the secret headers to another host.
        options |= {"allow_redirects": False, "proxy": self._proxy}
        async with session.request(method, url, **options) as response:
            raw = await response.read()
        try:
            return Reply(response.status, orjson.loads(raw), response.headers)
        except orjson.JSONDecodeError:
            return Reply(response.status, raw.decode(errors="replace"), response.headers)


async def is_on_loopback(url: str) -> bool:
    """Whether a URL means this very host. On another host it would then mean another server."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(urlsplit(url).hostname, None)
    except OSError:
        return False
    return any(is_loopback(str(address[0])) for *_, address in found)


def _proxy_for(url: str) -> str | None:
    """The proxy that the environment's variables name. aiohttp would look for each request."""
    parts = urlsplit(url)
    if skips_proxy(url) or urllib.request.proxy_bypass(parts.netloc):
        return None
    proxies = urllib.request.getproxies()
    return proxies.get(parts.scheme) or proxies.get("all")


def _allow_many_files() -> int:
    """Raise this process's limit on open files, often 1,024, as far as allowed, and return it."""
    if sys.platform == "win32":
        return _WANTED_FILES
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _WANTED_FILES
    wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_FILES)
    if soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
    return soft
