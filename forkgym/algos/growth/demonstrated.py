"""The growth rule of supervised training, whose trees are demonstrations and not samples."""

from collections.abc import Sequence
from typing import ClassVar

from forkgym.core.protocols import Rollouts
from forkgym.core.settings import Settings
from forkgym.core.task import Task
from forkgym.core.tree import Tree


class Demonstrated(Settings):
    """Takes one of the run's demonstrations in place of each task, and samples nothing."""

    forks: ClassVar[bool] = False
    needs: ClassVar[tuple[str, ...]] = ("demonstrations",)

    async def __call__(self, tasks: Sequence[Task], rollouts: Rollouts) -> list[Tree]:
        return await rollouts.demonstrations(len(tasks))
