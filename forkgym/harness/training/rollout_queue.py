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
from forkgym.harness.rollout.token_budget import TokenUsage

Grow = Callable[[int, TokenUsage], Coroutine[Any, Any, list[Tree]]]


@dataclass(eq=False)
class _TaskGroup:
    """A group of tasks whose trees grow together. Its `number` determines which tasks they are."""

    number: int
    usage: TokenUsage
    growing: asyncio.Task[list[Tree]]


class Finished(NamedTuple):
    """The trees for one step, and in an asynchronous run how stale they are."""

    trees: list[Tree]
    metrics: dict[str, int]


class RolloutQueue:
    """Starts groups of tasks as far ahead as `staleness` allows, and hands out finished ones."""

    def __init__(
        self, grow: Grow, per_step: int, size: int, staleness: int, started: int, carried: list[int]
    ) -> None:
        """A step takes `per_step` groups of `size` tasks each.

        To resume a run: `started` groups have begun, of which those in `carried` are unused.
        """
        self.started = started
        self._grow = grow
        self._size = size
        self._per_step = per_step
        self._room = per_step * (staleness + 1)
        self._waiting = deque(carried)
        self._groups: list[_TaskGroup] = []
        self._versions: deque[int] = deque(maxlen=staleness + 1)

    @property
    def carried(self) -> list[int]:
        """The numbers of the groups that have begun, and that no step has used or dropped."""
        return [*(group.number for group in self._groups), *self._waiting]

    @property
    def unused_tokens(self) -> int:
        return sum(group.usage.tokens for group in self._groups)

    async def take(self, version: int) -> Finished:
        """Wait for one step's groups, and return the oldest that have finished.

        `version` is that of the weights which will learn from them. A group with tokens that are
        too stale is dropped.
        """
        self._versions.append(version)
        stale: list[_TaskGroup] = []
        while True:
            for group in self._groups:
                if group.growing.done():
                    group.growing.result()  # raises the error of a group that has failed
            # Admission alone would let a slow tree arrive at any age.
            late = [group for group in self._groups if group.usage.oldest < self._versions[0]]
            await self._stop(late)
            stale += late
            self._admit()
            ready = [group for group in self._groups if group.growing.done()][: self._per_step]
            if late:
                continue  # others may have ended meanwhile
            if len(ready) == self._per_step:
                break
            running = [group.growing for group in self._groups if not group.growing.done()]
            await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        self._groups = [group for group in self._groups if group not in ready]
        trees = [tree for group in ready for tree in group.growing.result()]
        is_synchronous = self._versions.maxlen == 1
        if is_synchronous:
            return Finished(trees, {})
        oldest = min(group.usage.oldest for group in ready)
        metrics = {
            "staleness": len({each for each in self._versions if each > oldest}),
            "carried_tasks": self._size * len(self._groups),
            "stale_tasks": self._size * len(stale),
            "stale_tokens": sum(group.usage.tokens for group in stale),
        }
        return Finished(trees, metrics)

    async def close(self) -> None:
        """Cancel the groups that are still growing, and drop all unused ones."""
        await self._stop([*self._groups])

    def _admit(self) -> None:
        while len(self._groups) < self._room:
            if not self._waiting:
                self._waiting.append(self.started)
                self.started += 1
            number, usage = self._waiting.popleft(), TokenUsage()
            self._groups.append(
                _TaskGroup(number, usage, asyncio.create_task(self._grow(number, usage)))
            )

    async def _stop(self, groups: list[_TaskGroup]) -> None:
        async def ended() -> None:
            await asyncio.gather(*(group.growing for group in groups), return_exceptions=True)

        for group in groups:
            group.growing.cancel()
            self._groups.remove(group)
        if groups:
            await uninterrupted(ended())
