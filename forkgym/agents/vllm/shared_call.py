"""One call that answers many callers."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class SharedCall(Generic[T]):
    """Makes a call once for all who wait for it, and never twice at a time.

    Each caller gets the result of a call that began after it asked, so no result is out of date.
    """

    def __init__(self, call: Callable[[], Awaitable[T]]) -> None:
        self._call = call
        self._turn = asyncio.Lock()
        self._next: asyncio.Task[T] | None = None
        self._callers: Counter[asyncio.Task[T]] = Counter()

    async def __call__(self) -> T:
        if self._next is None:
            self._next = asyncio.create_task(self._run())
        task = self._next
        self._callers[task] += 1
        try:
            return await asyncio.shield(task)
        finally:
            self._callers[task] -= 1
            if not self._callers[task]:  # a call that hangs must not hold up later ones
                del self._callers[task]
                task.cancel()
                if task is self._next:
                    self._next = None

    async def _run(self) -> T:
        async with self._turn:
            self._next = None
            return await self._call()
