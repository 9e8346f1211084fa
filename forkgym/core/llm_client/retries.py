"""When a request is sent: within a rate limit, and again after a failure that may pass."""

import asyncio
import contextlib
import email.utils
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import TypeVar

import tenacity

from forkgym.core.errors import PolicyError

T = TypeVar("T")
LONGEST_WAIT = 600.0
_backoff = tenacity.wait_random_exponential(multiplier=1, min=0.25, max=30)
_next_start: dict[Hashable, float] = {}


class Transient(PolicyError):
    """A failure that may pass on a retry. `wait` is the seconds that the server asked to wait."""

    def __init__(self, text: str, wait: float | None = None) -> None:
        super().__init__(text)
        self.wait = wait


async def retried(
    attempt: Callable[[], Awaitable[T]], retries: int, final: tuple[type[Transient], ...] = ()
) -> T:
    """Await `attempt`, and try up to `retries` more times after a `Transient` failure.

    It waits as long as the server asks, or else backs off exponentially. It gives up if the server
    asks for more than `LONGEST_WAIT`, or if the failure is one of `final`.
    """

    def wait(state: tenacity.RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        asked = error.wait if isinstance(error, Transient) else None
        return _backoff(state) if asked is None else asked

    def may_pass(error: BaseException) -> bool:
        if isinstance(error, final):
            return False
        return isinstance(error, Transient) and (error.wait or 0) <= LONGEST_WAIT

    async def call() -> T:  # tenacity awaits only what is declared async
        return await attempt()

    retrying = tenacity.AsyncRetrying(
        stop=tenacity.stop_after_attempt(retries + 1),
        wait=wait,
        retry=tenacity.retry_if_exception(may_pass),
        reraise=True,
    )
    return await retrying(call)


async def paced(key: Hashable, per_minute: float | None) -> None:
    """Wait so that requests with the same key start evenly spaced, whichever client sends them."""
    if per_minute:
        now = time.monotonic()
        start = max(now, _next_start.get(key, now))
        _next_start[key] = start + 60 / per_minute
        await asyncio.sleep(start - now)


def asked_wait(headers: Mapping[str, str]) -> float | None:
    """The seconds that a reply's headers ask the client to wait, or None.

    `Retry-After` holds seconds or a date. OpenAI adds a header in milliseconds.
    """
    after = headers.get("retry-after", "")
    readings = (
        lambda: float(headers.get("retry-after-ms", "")) / 1000,
        lambda: float(after),
        lambda: max(0.0, email.utils.parsedate_to_datetime(after).timestamp() - time.time()),
    )
    for read in readings:
        with contextlib.suppress(ValueError):
            if (seconds := read()) >= 0:  # type: ignore[no-untyped-call]
                return float(seconds)
    return None
