"""Resources that are too slow to start for every episode, kept for the next one."""

import asyncio
import contextlib
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

from forkgym.core.concurrency import uninterrupted

T = TypeVar("T")
IDLE_SECONDS = 300


@dataclass(eq=False)
class _Spare:
    key: Hashable
    resource: Any
    released: asyncio.Event
    taken: bool = False


_kept: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, dict[_Spare, asyncio.Task[None]]]
_kept = weakref.WeakKeyDictionary()


def keep(
    key: Hashable, resource: Any, close: Callable[[], Awaitable[object]], *, expires: bool = True
) -> None:
    """Hold an idle resource until it is taken, the run ends, or nobody has wanted it for long."""
    spares = _spares()
    spare = _Spare(key, resource, asyncio.Event())

    async def hold() -> None:
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(spare.released.wait(), IDLE_SECONDS if expires else None)
        finally:
            spare.released.set()
            if not spare.taken:
                await close()
            del spares[spare]

    spares[spare] = asyncio.create_task(hold())


def take(key: Hashable) -> Any | None:
    """Take over an idle resource that was kept under this key, or return None if there is none."""
    for spare in _spares():
        if spare.key == key and not spare.released.is_set():
            spare.taken = True
            spare.released.set()
            return spare.resource
    return None


class Service(Protocol):
    """A resource that many episodes use at once."""

    failure: str
    """Why the service has failed, or an empty string while it works."""

    async def close(self) -> None: ...


S = TypeVar("S", bound=Service)
_busy: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Counter[tuple[Hashable, Any]]]
_busy = weakref.WeakKeyDictionary()


def join(key: Hashable, start: Callable[[], S]) -> S:
    """Use the service under this key, calling `start` if none is running or it has failed."""
    users = _busy.setdefault(asyncio.get_running_loop(), Counter())
    working = (each for its_key, each in users if its_key == key and not each.failure)
    service: Any = next(working, None) or take(key)
    if service is not None and service.failure:  # while it was idle
        keep(id(service), service, service.close)
    if service is None or service.failure:
        service = start()
    users[key, service] += 1
    return cast(S, service)


def leave(key: Hashable, service: Service, *, expires: bool = True) -> None:
    """Stop using a service. After its last user has left, it is kept as an idle resource."""
    users = _busy[asyncio.get_running_loop()]
    users[key, service] -= 1
    if not users[key, service]:
        del users[key, service]
        # A failed one is kept under a key that nobody takes, so the run's end waits for it.
        keep(id(service) if service.failure else key, service, service.close, expires=expires)


async def closing_idle(run: Coroutine[Any, Any, T]) -> T:
    """Await `run`, and then close every idle resource."""
    try:
        return await run
    finally:
        await uninterrupted(_close_all())


async def _close_all() -> None:
    for spare in _spares():
        spare.released.set()
    await asyncio.gather(*_spares().values())


def _spares() -> dict[_Spare, asyncio.Task[None]]:
    return _kept.setdefault(asyncio.get_running_loop(), {})
