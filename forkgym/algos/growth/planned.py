"""Episodes that the planner finds without the model, and the trial that it must pass first."""

import asyncio

from forkgym.algos.growth import guided
from forkgym.algos.growth.builder import TreeBuilder
from forkgym.core.protocols import Rollouts
from forkgym.core.tree import GUIDED, Episode

PLANNED = "planned"
"""The key in `Tree.meta` of a task that was given to the planner: whether that solved it."""
TRIAL_TASKS = 20


class Plans:
    """One step's use of the planner.

    A plan can be right by chance, as when it always names the first of two flights. So none is
    imitated until the planner has solved `TRIAL_TASKS` training tasks in a row. They are drawn
    apart, since the tasks that the policy fails are no fair sample.
    """

    def __init__(self, rollouts: Rollouts, *, has_passed: bool) -> None:
        """`has_passed` says that an earlier step has held the trial."""
        self._rollouts = rollouts
        self._passes: bool | None = True if has_passed else None
        self._one_trial = asyncio.Lock()

    async def play(self, builder: TreeBuilder) -> Episode | None:
        """Plan a task, and play the plan from a reset in the model's own tokens.

        Returns:
            The episode if it succeeded, and otherwise None. A failed one is dropped from training.
        """
        async with self._one_trial:
            if self._passes is None:
                self._passes = await self._passes_a_trial()
        shown = await self._play(builder) if self._passes else None
        builder.tree.meta[PLANNED] = shown is not None
        return shown

    async def _passes_a_trial(self) -> bool:
        for task in self._rollouts.more_tasks(TRIAL_TASKS):
            if not await self._rollouts.plan(self._rollouts.plant(task)):
                return False
        return True

    async def _play(self, builder: TreeBuilder) -> Episode | None:
        replies = await self._rollouts.plan(builder.root)
        if not replies:
            return None
        async with self._rollouts.branch(builder.root, GUIDED) as branch:
            for reply in replies:
                if branch.done or await branch.take(reply, "plan") is None:
                    break
            last = branch.last
        return guided.if_good(last, "the plan failed")
