"""Notices an agent that calls another episode's endpoint, as one with a global client does.

The server could not tell, and the calls would be trained with the other episode's reward.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from forkgym.core.errors import UsageError


@dataclass
class _Own:
    address: tuple[str | None, int | None]
    has_crossed: bool = False


_own: ContextVar[_Own | None] = ContextVar("own_endpoint", default=None)
_live: set[tuple[str | None, int | None]] = set()


@contextlib.contextmanager
def only_own_endpoint(base_url: str) -> Iterator[None]:
    """Raise `UsageError` on leaving if the code inside connected to another episode's endpoint.

    This also covers the threads and tasks that inherit the current context.
    """
    _watch()
    parts = urlsplit(base_url)
    token = _own.set(own := _Own((parts.hostname, parts.port)))
    _live.add(own.address)
    try:
        yield
    finally:
        _live.discard(own.address)
        _own.reset(token)
        if own.has_crossed:
            raise UsageError(
                "The agent called another episode's base URL, so its client or its URL is global. "
                "Make the client inside the function, run the agent as a command, or set "
                "--concurrency 1."
            )


@functools.cache
def _watch() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.connect" and (own := _own.get()):
            address = arguments[1]
            if isinstance(address, tuple) and address != own.address and address in _live:
                own.has_crossed = True

    sys.addaudithook(hook)
