"""Keeps trees growing ahead of the learner, and no further than the bound on staleness.

Admission is AReaL's (arXiv 2505.24298). What is unfinished at a step is carried over, as in CoPRIS.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, NamedTuple

from forkgym.core.concurrency import uninterrupted
from forkgym.core.tree import Tree
from forkgym.harness.allowance import Usage

Grow = Callable[[int, Usage], Coroutine[Any, Any, list[Tree]]]


@dataclass(eq=False)
class _Lot:
    """Tasks that grow together. Its number says which they are."""

    number: int
    usage: Usage
    growing: asyncio.Task[list[Tree]]


class Batch(NamedTuple):
    trees: list[Tree]
    figures: dict[str, int]


class Feed:
    def __init__(
        self, grow: Grow, per_step: int, size: int, staleness: int, started: int, carried: list[int]
    ) -> None:
        """A step takes `per_step` lots of `size` tasks. `carried` are yet to be used."""
        self.started, self._size = started, size
        self._grow, self._per_step, self._room = grow, per_step, per_step * (staleness + 1)
        self._waiting = deque(carried)
        self._lots: list[_Lot] = []
        self._versions: deque[int] = deque(maxlen=staleness + 1)

    @property
    def carried(self) -> list[int]:
        return [*(lot.number for lot in self._lots), *self._waiting]

    @property
    def unused_tokens(self) -> int:
        return sum(lot.usage.tokens for lot in self._lots)

    async def take(self, version: int) -> Batch:
        """The oldest finished lots. `version` is that of the weights which will learn from them."""
        self._versions.append(version)
        stale: list[_Lot] = []
        while True:
            for lot in self._lots:
                if lot.growing.done():
                    lot.growing.result()
            # Admission alone would let a slow tree arrive at any age.
            late = [lot for lot in self._lots if lot.usage.oldest < self._versions[0]]
            await self._stop(late)
            stale += late
            self._admit()
            ready = [lot for lot in self._lots if lot.growing.done()][: self._per_step]
            if late:
                continue  # others may have ended meanwhile
            if len(ready) == self._per_step:
                break
            running = [lot.growing for lot in self._lots if not lot.growing.done()]
            await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        self._lots = [lot for lot in self._lots if lot not in ready]
        trees = [tree for lot in ready for tree in lot.growing.result()]
        if self._versions.maxlen == 1:
            return Batch(trees, {})
        oldest = min(lot.usage.oldest for lot in ready)
        figures = {
            "staleness": len({each for each in self._versions if each > oldest}),
            "carried_tasks": self._size * len(self._lots),
            "stale_tasks": self._size * len(stale),
            "stale_tokens": sum(lot.usage.tokens for lot in stale),
        }
        return Batch(trees, figures)

    async def close(self) -> None:
        await self._stop([*self._lots])

    def _admit(self) -> None:
        while len(self._lots) < self._room:
            if not self._waiting:
                self._waiting.append(self.started)
                self.started += 1
            number, usage = self._waiting.popleft(), Usage()
            self._lots.append(_Lot(number, usage, asyncio.create_task(self._grow(number, usage))))

    async def _stop(self, lots: list[_Lot]) -> None:
        async def ended() -> None:
            await asyncio.gather(*(lot.growing for lot in lots), return_exceptions=True)

        for lot in lots:
            lot.growing.cancel()
            self._lots.remove(lot)
        if lots:
            await uninterrupted(ended())
