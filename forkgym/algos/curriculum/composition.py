"""Composition-RL: tasks that are always solved are joined into longer ones."""

import logging
import random
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import Field, PrivateAttr

from forkgym.algos.curriculum.draws import uniform
from forkgym.core.settings import Settings
from forkgym.core.task import THEN, Task
from forkgym.core.tree import Tree

log = logging.getLogger(__name__)


class Composition(Settings):
    """Draws tasks at random, and pairs the mastered ones, for the wrapper `compose` to play.

    The pairs are made here and not in the wrapper, since only the run knows the training tasks.
    """

    remembers_tasks: ClassVar[bool] = True

    streak: int = Field(8, ge=1)
    """A task is mastered once so many of its episodes in a row have succeeded."""

    _streaks: dict[str, int] = PrivateAttr(default_factory=dict)
    _is_last_step: bool = PrivateAttr(False)
    _has_composed: bool = PrivateAttr(False)

    def begin_step(self, step: int, steps: int) -> None:
        self._is_last_step = step == steps

    def __call__(self, tasks: Sequence[Task], count: int, seed: int) -> list[Task]:
        rng = random.Random(seed)
        mastered = [task for task in tasks if self._is_mastered(task)]
        chosen = []
        for task in uniform(tasks, count, rng):
            if self._is_mastered(task) and len(mastered) > 1:
                second = next(other for other in rng.sample(mastered, 2) if other is not task)
                task = task.followed_by(second)
            chosen.append(task)
        return chosen

    def _is_mastered(self, task: Task) -> bool:
        return self._streaks.get(task.key, 0) >= self.streak

    def observe(self, trees: Sequence[Tree]) -> None:
        """Count successes. A group with any failure ends a streak, and forks are left out."""
        for tree in trees:
            if THEN in tree.task:
                self._has_composed = True
                continue
            solved = [episode.solved for episode in tree.unforked()]
            streak = self._streaks.get(tree.task.key, 0) + len(solved)
            self._streaks[tree.task.key] = streak if all(solved) else 0
        if self._is_last_step and not self._has_composed:
            log.warning(
                "Warning: no mastered task came again, so the curriculum 'composition' joined none."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"streaks": dict(self._streaks), "has_composed": self._has_composed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._streaks, self._has_composed = dict(state["streaks"]), state["has_composed"]
