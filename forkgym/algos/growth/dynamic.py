"""DAPO's dynamic sampling, which replaces the groups that give no learning signal."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from pydantic import Field

from forkgym.algos.growth.builder import drop_if_equal
from forkgym.algos.growth.flat import Flat
from forkgym.core.protocols import Rollouts
from forkgym.core.settings import Settings
from forkgym.core.task import Task
from forkgym.core.tree import Tree


class DynamicSampling(Settings):
    """DAPO's dynamic sampling (arXiv 2503.14476) replaces groups whose outcomes are all equal.

    Each round draws as many new tasks as there are groups missing. After the last round, the batch
    may still be short.
    """

    forks: ClassVar[bool] = False
    whole_batch: ClassVar[bool] = True

    episodes: int = Field(8, ge=1)
    rounds: int = Field(10, ge=1)
    """The most rounds of sampling in a step, the first included."""
    outcome: Literal["reward", "success"] = "reward"
    """What must differ within a group: the episodes' total reward, or whether they succeeded."""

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
            if not missing or not any(tree.scored() for tree in grown):
                break
        return trees
