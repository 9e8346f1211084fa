"""A curriculum of the tasks whose episodes have lately ended differently."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field, PrivateAttr

from forkgym.core.settings import Settings
from forkgym.core.task import Task
from forkgym.core.tree import Tree


class MixedOutcomes(Settings):
    """Draws a task in proportion to the chance that two of its episodes end differently."""

    remembers_tasks: ClassVar[bool] = True

    outcome: Literal["reward", "success"] = "reward"
    """What is compared between episodes: their total reward, or whether they succeeded."""
    window: int = Field(16, ge=2)
    """How many of a task's latest episodes count."""
    floor: float = Field(0.05, ge=0.001, le=1)
    """The least weight, so that a task that was too hard is tried again."""

    _outcomes: dict[str, list[float]] = PrivateAttr(default_factory=dict)

    def weight(self, task: Task) -> float:
        """The share of pairs of the task's recent episodes that differ, but at least `floor`.

        One imagined pair is added and counts as half different, so a new task has a weight of 0.5.
        """
        seen = self._outcomes.get(task.key, [])
        pairs = len(seen) * (len(seen) - 1) / 2
        alike = sum(count * (count - 1) / 2 for count in Counter(seen).values())
        return max(self.floor, (pairs - alike + 0.5) / (pairs + 1))

    def __call__(self, tasks: Sequence[Task], count: int, seed: int) -> list[Task]:
        """Draw `count` tasks by weight. No task repeats until every task has been drawn.

        This uses rejection sampling, whose cost does not grow with the number of tasks.
        """
        rng = random.Random(seed)
        chosen: list[Task] = []
        taken: set[int] = set()
        while len(chosen) < count:
            index = rng.randrange(len(tasks))
            if index not in taken and rng.random() < self.weight(tasks[index]):
                chosen.append(tasks[index])
                taken.add(index)
                if len(taken) == len(tasks):
                    taken.clear()
        return chosen

    def observe(self, trees: Sequence[Tree]) -> None:
        """Record each task's outcomes. Forked episodes are no fair sample, and are left out."""
        for tree in trees:
            fair = tree.unforked()
            new = [round(e.reward, 9) if self.outcome == "reward" else int(e.solved) for e in fair]
            seen = self._outcomes.get(tree.task.key, [])
            self._outcomes[tree.task.key] = [*seen, *new][-self.window :]

    def state_dict(self) -> dict[str, Any]:
        return dict(self._outcomes)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._outcomes = dict(state)
