"""Pre-GRPO's curriculum: first all tasks, and then the hardest of those that can be solved."""

import logging
import math
import random
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import Field, PrivateAttr

from forkgym.algos.curriculum.draws import uniform
from forkgym.core.settings import Settings
from forkgym.core.task import Task
from forkgym.core.tree import Tree

log = logging.getLogger(__name__)


class Hardest(Settings):
    """After a broad stage, draws from the tasks with the least success in the run so far.

    A task that has never been solved, or never been failed, teaches nothing and is left out.
    """

    remembers_tasks: ClassVar[bool] = True

    broad: float = Field(0.5, gt=0, lt=1)
    """The share of the run's steps in which all tasks are drawn alike."""
    share: float = Field(0.25, gt=0, le=1)
    """The share of the tasks with mixed outcomes that counts as hard."""

    _outcomes: dict[str, list[int]] = PrivateAttr(default_factory=dict)
    """Each task's successes and episodes."""
    _is_broad: bool = PrivateAttr(True)
    _has_warned: bool = PrivateAttr(False)

    def begin_step(self, step: int, steps: int) -> None:
        self._is_broad = step <= math.ceil(self.broad * steps)

    def __call__(self, tasks: Sequence[Task], count: int, seed: int) -> list[Task]:
        """The hard tasks are at least a step's worth. If too few are known, any others fill up."""
        rng = random.Random(seed)
        if self._is_broad:
            return uniform(tasks, count, rng)
        ranked = self._by_success(tasks, rng)
        if not ranked and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Warning: no task has been both solved and failed, so the curriculum 'hardest' "
                "draws from all."
            )
        hard = ranked[: max(count, math.ceil(self.share * len(ranked)))]
        chosen = rng.sample(hard, min(count, len(hard)))
        return chosen + uniform(tasks, count - len(chosen), rng)

    def _by_success(self, tasks: Sequence[Task], rng: random.Random) -> list[Task]:
        """The tasks with mixed outcomes, the hardest first, and equal ones in a random order."""
        rated = []
        for task in tasks:
            successes, episodes = self._outcomes.get(task.key, (0, 0))
            if 0 < successes < episodes:
                rated.append((successes / episodes, task))
        rng.shuffle(rated)
        return [task for _, task in sorted(rated, key=lambda pair: pair[0])]

    def observe(self, trees: Sequence[Tree]) -> None:
        """Count each task's outcomes. Forked episodes are no fair sample, and are left out."""
        for tree in trees:
            solved = [episode.solved for episode in tree.unforked()]
            successes, episodes = self._outcomes.get(tree.task.key, (0, 0))
            self._outcomes[tree.task.key] = [successes + sum(solved), episodes + len(solved)]

    def state_dict(self) -> dict[str, Any]:
        return dict(self._outcomes)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._outcomes = dict(state)
