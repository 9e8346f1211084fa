"""The simplest growth rule: independent episodes, as in GRPO."""

import asyncio
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import Field

from forkgym.core.concurrency import gather, gather_surviving
from forkgym.core.protocols import Node, Rollouts
from forkgym.core.settings import Settings
from forkgym.core.task import Task
from forkgym.core.tree import Tree


class Flat(Settings):
    """Plays a group of independent episodes for each task, each from the start."""

    forks: ClassVar[bool] = False

    episodes: int = Field(8, ge=1)
    spare: int = Field(0, ge=0)
    """Extra episodes to start, so that a group need not wait for its slowest (arXiv 2510.11345).
    Once `episodes` have been scored, the unfinished ones are cancelled and discarded."""

    async def __call__(self, tasks: Sequence[Task], rollouts: Rollouts) -> list[Tree]:
        roots = [rollouts.plant(task) for task in tasks]
        if self.spare:
            await gather(self._first_to_end(rollouts, root) for root in roots)
        else:
            await gather(play_out(rollouts, root) for root in roots for _ in range(self.episodes))
        return [root.tree for root in roots]

    async def _first_to_end(self, rollouts: Rollouts, root: Node) -> None:
        tree = root.tree
        playing: list[asyncio.Task[Any]] = []

        async def play() -> None:
            current = asyncio.current_task()
            assert current is not None
            playing.append(current)
            await play_out(rollouts, root)
            if len(tree.scored()) >= self.episodes:
                for other in playing:
                    if other is not current and not other.cancelling():
                        other.cancel()

        await gather_surviving(play() for _ in range(self.episodes + self.spare))
        unfinished = [
            episode.last.lineage() for episode in tree.episodes() if not episode.last.done
        ]
        for turns in unfinished:
            tree.roots.remove(turns[0])
            lost = sum(turn.sampled_tokens for turn in turns)
            tree.meta["discarded_tokens"] = tree.meta.get("discarded_tokens", 0) + lost
        begun = self.episodes + self.spare - tree.meta.get("unplayed", 0)
        tree.meta["stragglers"] = begun - len(tree.roots)


async def play_out(rollouts: Rollouts, node: Node, *, blind: bool = False) -> None:
    """Play one episode from a node to its end. For `blind`, see `Turn.blind`."""
    async with rollouts.branch(node, blind=blind) as branch:
        await branch.finish()
