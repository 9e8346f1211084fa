"""Forks between turns, at random."""

import random
from collections.abc import Sequence

from pydantic import Field

from forkgym.algos.growth.flat import play_out
from forkgym.core.concurrency import gather
from forkgym.core.protocols import Node, Rollouts
from forkgym.core.settings import Settings
from forkgym.core.task import Task
from forkgym.core.tree import Tree


class RandomForks(Settings):
    """Tree-GRPO's growth (arXiv 2509.21240): chains * (1 + rounds * width) episodes per task.

    Each round forks every chain's tree at points drawn with replacement from its start and the
    states between its turns.
    """

    chains: int = Field(2, ge=1)
    rounds: int = Field(1, ge=0)
    width: int = Field(2, ge=1)
    """Forks per chain and round."""

    async def __call__(self, tasks: Sequence[Task], rollouts: Rollouts) -> list[Tree]:
        return await gather([self._grow(rollouts.plant(task), rollouts) for task in tasks])

    async def _grow(self, root: Node, rollouts: Rollouts) -> Tree:
        rng = random.Random(root.seed)
        points = [[root] for _ in range(self.chains)]
        for number in range(self.rounds + 1):
            picks = [
                (chain, node)
                for chain in points
                for node in rng.choices(chain, k=self.width if number else 1)
            ]
            save = number < self.rounds
            passed = await gather(play_out(rollouts, node, save=save) for _, node in picks)
            for (chain, _), nodes in zip(picks, passed, strict=True):
                chain += nodes
        return root.tree
