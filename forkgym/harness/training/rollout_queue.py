"""Keeps trees growing ahead of the learner, and no further than the bound on staleness.

Admission is AReaL's (arXiv 2505.24298). What is unfinished at a step is carried over, as in CoPRIS.
Groups are used in the order in which they began, so a slow task is waited for and never dropped.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, NamedTuple

from forkgym.core.concurrency import uninterrupted
from forkgym.core.tree import Tree
from forkgym.harness.rollout.token_budget import TokenUsage
from forkgym.harness.training.step_clock import STRAGGLERS, Wait

Grow = Callable[[int, TokenUsage], Coroutine[Any, Any, list[Tree]]]


@dataclass(eq=False)
class _TaskGroup:
    """A group of tasks whose trees grow together. Its `number` determines which tasks they are."""

    number: int
    usage: TokenUsage
    growing: asyncio.Task[list[Tree]]


class Finished(NamedTuple):
    """The trees for one step, in an asynchronous run how stale they are, and the wait for them."""

    trees: list[Tree]
    metrics: dict[str, int]
    wait: Wait


class RolloutQueue:
    """Starts groups of tasks as far ahead as `staleness` allows, and hands them out in order."""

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
        self._asked_at: float | None = None
        self._has_news = asyncio.Event()

    @property
    def carried(self) -> list[int]:
        """The numbers of the groups that have begun, and that no step has used."""
        return [*(group.number for group in self._groups), *self._waiting]

    @property
    def unused_tokens(self) -> int:
        return sum(group.usage.tokens for group in self._groups)

    def start(self) -> None:
        """Start the groups that have room. The wait for the next batch counts from here."""
        if self._asked_at is None:
            self._asked_at = time.monotonic()
        self._admit()

    async def take(self, version: int) -> Finished:
        """Wait for the oldest groups, as many as a step takes, and return their trees.

        `version` is that of the weights which will learn from them. The queue holds the groups of
        `staleness` + 1 steps, so each is used at most `staleness` steps after it began. A quicker
        group may not go first, since an older one would then be left without a step in that time.
        """
        self._versions.append(version)
        self.start()
        due = self._groups[: self._per_step]
        await self._wait_for(due)
        del self._groups[: self._per_step]
        trees = [tree for group in due for tree in group.growing.result()]
        wait = self._end_wait(due)
        is_synchronous = self._versions.maxlen == 1
        if is_synchronous:
            return Finished(trees, {}, wait)
        oldest = min(group.usage.oldest for group in due)
        too_old = [group for group in due if group.usage.oldest < self._versions[0]]
        metrics = {
            "staleness": len({each for each in self._versions if each > oldest}),
            "carried_tasks": self._size * len(self._groups),
            "stale_tasks": self._size * len(too_old),
        }
        return Finished(trees, metrics, wait)

    async def close(self) -> None:
        """Cancel the groups that are still growing, and drop all unused ones."""
        groups, self._groups = self._groups, []

        async def ended() -> None:
            await asyncio.gather(*(group.growing for group in groups), return_exceptions=True)

        for group in groups:
            group.growing.cancel()
        if groups:
            await uninterrupted(ended())

    def _end_wait(self, due: list[_TaskGroup]) -> Wait:
        assert self._asked_at is not None
        began, self._asked_at = self._asked_at, None
        episodes = [episode for group in due for episode in group.usage.times]
        later = [episode for group in self._groups for episode in group.usage.times]
        growing = sum(not group.growing.done() for group in self._groups)
        is_still_busy = growing > STRAGGLERS * self._room
        return Wait(began, time.monotonic(), episodes, None if is_still_busy else later)

    def _admit(self) -> None:
        while len(self._groups) < self._room:
            if not self._waiting:
                self._waiting.append(self.started)
                self.started += 1
            number, usage = self._waiting.popleft(), TokenUsage()
            growing = asyncio.create_task(self._grow(number, usage))
            growing.add_done_callback(lambda _: self._has_news.set())
            self._groups.append(_TaskGroup(number, usage, growing))

    async def _wait_for(self, due: list[_TaskGroup]) -> None:
        """Wait until these groups have finished. A failure of any group is raised at once."""
        while True:
            self._has_news.clear()
            for group in self._groups:
                if group.growing.done():
                    group.growing.result()  # raises the error of a group that has failed
            if all(group.growing.done() for group in due):
                return
            await self._has_news.wait()
