"""The run's limit on concurrent episodes, which all workers share.

A fixed share for each worker would leave most slots unused when there are few tasks.
"""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import AsyncIterator, Hashable, Iterator
from typing import Literal

from forkgym.harness.rollout.ray.line import Line


class SlotLender:
    """The run's side. A free slot goes to the waiting worker that holds the fewest."""

    def __init__(self, total: int) -> None:
        self._total = self._free = total
        self._held: Counter[Hashable] = Counter()
        self._waiting: dict[Hashable, deque[asyncio.Future[None]]] = {}
        self._jobs = 0
        self._unheard: set[int] = set()

    @contextlib.contextmanager
    def expecting(self, job: int) -> Iterator[None]:
        """Around a job. Until it first asks, its share of the slots is kept for it.

        Otherwise the worker that asks first would take them all, and the others would stand idle.
        """
        self._jobs += 1
        self._unheard.add(job)
        try:
            yield
        finally:
            self._jobs -= 1
            self._unheard.discard(job)
            self._lend()

    @contextlib.asynccontextmanager
    async def slot(self, worker: Hashable, job: int) -> AsyncIterator[None]:
        """Wait for a slot, and hold it."""
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(worker, deque()).append(turn)
        self._unheard.discard(job)
        self._lend()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._free += 1
                self._held[worker] -= 1
                self._lend()

    def _lend(self) -> None:
        kept = self._total * len(self._unheard) / max(1, self._jobs)
        while self._waiting and self._free > kept:
            worker = min(self._waiting, key=self._held.__getitem__)
            turn = self._waiting[worker].popleft()
            if not self._waiting[worker]:
                del self._waiting[worker]
            if not turn.cancelled():
                self._free -= 1
                self._held[worker] += 1
                turn.set_result(None)


class BorrowedSlots(asyncio.Semaphore):
    """The worker's side: one job's semaphore, whose slots the run's process lends."""

    def __init__(self, line: Line, job: int) -> None:
        super().__init__()
        self._line, self._job = line, job
        self._tickets: list[int] = []

    async def acquire(self) -> Literal[True]:
        self._tickets.append(await self._line.ask("slot"))
        return True

    def release(self) -> None:
        self._line.withdraw(self._tickets.pop(), self._job)
