"""A growth rule that forks at every turn."""

import asyncio
from collections.abc import Sequence

from pydantic import Field

from forkgym.algos.growth.flat import play_out
from forkgym.core.concurrency import gather
from forkgym.core.protocols import Node, Rollouts
from forkgym.core.settings import Settings
from forkgym.core.task import Task
from forkgym.core.tree import Tree


class EveryTurn(Settings):
    """Forks each chain before every turn but its first, and does not fork the forks.

    So each of a chain's turns can be compared with others from the very same state. Forks start at
    once, and a tree takes no longer to grow than its longest episode.
    """

    chains: int = Field(2, ge=1)
    """The episodes per task that are played from the start."""
    width: int = Field(2, ge=1)
    """Forks at each turn."""

    async def __call__(self, tasks: Sequence[Task], rollouts: Rollouts) -> list[Tree]:
        roots = [rollouts.plant(task) for task in tasks]
        await gather(self._grow(root, rollouts) for root in roots)
        return [root.tree for root in roots]

    async def _grow(self, root: Node, rollouts: Rollouts) -> None:
        async def chain(points: asyncio.Queue[Node | None]) -> None:
            async with rollouts.branch(root) as branch:
                while not branch.done:
                    await branch.commit(await branch.sample())
                    if not branch.done:
                        points.put_nowait(await branch.save())
            points.put_nowait(None)

        async def forks(live: list[asyncio.Queue[Node | None]]) -> None:
            # The chains take turns, so that timing does not decide which forks a budget allows.
            if not live:
                return
            first, *others = live
            node = await first.get()
            if node:
                rivals = [play_out(rollouts, node, blind=True) for _ in range(self.width)]
                await gather([*rivals, forks([*others, first])])
            else:  # that chain has ended
                await forks(others)

        queues = [asyncio.Queue[Node | None]() for _ in range(self.chains)]
        await gather([*map(chain, queues), forks(queues)])
