"""Replaces the groups that teach nothing."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from pydantic import Field

from forkgym.algos.growth.flat import Flat
from forkgym.algos.growth.shoots import drop_if_equal
from forkgym.core.protocols import Rollouts
from forkgym.core.settings import Settings
from forkgym.core.task import Task
from forkgym.core.tree import Tree


class DynamicSampling(Settings):
    """DAPO's dynamic sampling (arXiv 2503.14476): a group of equal outcomes gives way to another.

    Each round draws as many tasks as are missing. After the last, the batch may be short.
    """

    forks: ClassVar[bool] = False
    whole_batch: ClassVar[bool] = True

    episodes: int = Field(8, ge=1)
    rounds: int = Field(10, ge=1)
    outcome: Literal["reward", "success"] = "reward"

    async def __call__(self, tasks: Sequence[Task], rollouts: Rollouts) -> list[Tree]:
        trees: list[Tree] = []
        missing = len(tasks)
        for number in range(self.rounds):
            batch = rollouts.more_tasks(missing) if number else tasks
            grown = await Flat(episodes=self.episodes)(batch, rollouts)
            for tree in grown:
                by_reward = self.outcome == "reward"
                drop_if_equal(tree, [e.reward if by_reward else e.solved for e in tree.scored()])
            trees += grown
            missing -= sum(bool(tree.kept()) for tree in grown)
            if not (missing and any(tree.scored() for tree in grown)):
                break
        return trees
