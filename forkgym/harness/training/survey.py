"""Play a run's tasks without training on them, for a curriculum that scores them first."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from forkgym.core.protocols import Growth
from forkgym.core.task import Task, derive_seed
from forkgym.core.tree import Tree
from forkgym.harness.metrics import stats
from forkgym.harness.training.plan import Plan

log = logging.getLogger(__name__)

Play = Callable[[Growth, list[Task], int], Awaitable[list[Tree]]]
"""Has a growth rule play some tasks, from a seed."""


class Survey:
    """Surveys the tasks that the run would play without a curriculum, and never a held-out one."""

    def __init__(self, plan: Plan, play: Play) -> None:
        self._plan, self._play = plan, play
        self._contract = plan.algorithm.curriculum_contract
        self._lock = asyncio.Lock()
        self._is_done = False
        self._tokens = 0

    async def complete(self) -> None:
        """Wait until the curriculum has seen all of these tasks. A resumed one has already."""
        async with self._lock:
            if not self._is_done:
                await self._run()
                self._is_done = True

    def take_metrics(self) -> dict[str, int]:
        """The tokens that the survey sampled, for the first step after it alone."""
        tokens, self._tokens = self._tokens, 0
        return {"surveyed_tokens": tokens} if tokens else {}

    async def _run(self) -> None:
        contract, config = self._contract, self._plan.config
        if not (contract.survey and contract.is_surveyed and contract.observe_survey):
            return
        tasks = [task for task in self._planned_tasks() if not contract.is_surveyed(task)]
        if tasks:
            log.warning("The curriculum first surveys %d tasks, without training.", len(tasks))
        # A step's worth at a time, so that no more trees are in memory than in training.
        for start in range(0, len(tasks), config.tasks_per_step):
            some = tasks[start : start + config.tasks_per_step]
            seed = derive_seed(config.seed, "survey", start)
            trees = await self._play(contract.survey, some, seed)
            tally = stats.summarize(trees).whole
            if any(turn.error for tree in trees for turn in tree.turns()):
                tally.check()
            self._tokens += tally.figures()["sampled_tokens"]
            contract.observe_survey(trees)

    def _planned_tasks(self) -> list[Task]:
        plan, config = self._plan, self._plan.config
        draws = config.steps * config.tasks_per_step
        tasks = plan.tasks
        if draws < len(tasks):
            tasks = plan.taskset.batch(tasks, 0, draws, config.seed)
        return [*{task.key: task for task in tasks}.values()]
