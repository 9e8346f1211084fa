"""The base of curricula that score each task by a survey, before training."""

import logging
from collections.abc import Sequence
from statistics import median
from typing import Any, ClassVar

from pydantic import PrivateAttr

from forkgym.core.settings import Settings
from forkgym.core.task import Task
from forkgym.core.tree import Tree

log = logging.getLogger(__name__)


class Surveyed(Settings):
    """Keeps a score for each surveyed task. A subclass writes `survey`, `score` and `__call__`."""

    remembers_tasks: ClassVar[bool] = True
    cause_of_equal_scores: ClassVar[str]
    """What the warning advises if the survey tells no tasks apart."""

    _scores: dict[str, float | None] = PrivateAttr(default_factory=dict)
    _progress: float = PrivateAttr(0.0)
    """0 in the run's first step, and 1 in its last."""
    _has_warned: bool = PrivateAttr(False)

    def score(self, tree: Tree) -> float | None:
        """A task's score from its surveyed tree, or None if errors left too little of that."""
        raise NotImplementedError

    def is_surveyed(self, task: Task) -> bool:
        return task.key in self._scores

    def observe_survey(self, trees: Sequence[Tree]) -> None:
        self._scores.update((tree.task.key, self.score(tree)) for tree in trees)

    def begin_step(self, step: int, steps: int) -> None:
        self._progress = min(1.0, (step - 1) / max(1, steps - 1))

    def observe(self, trees: Sequence[Tree]) -> None:
        """Training changes no score, but the run must know if the scores are of no use."""
        if len(set(self.scores().values())) < 2 and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Warning: the survey gave all tasks one score, so the curriculum has no effect. %s",
                self.cause_of_equal_scores,
            )

    def scores(self) -> dict[str, float]:
        """The scores by the tasks' keys. A task that errors kept from a score has the median."""
        usual = median([score for score in self._scores.values() if score is not None] or [0.0])
        return {key: usual if score is None else score for key, score in self._scores.items()}

    def surveyed(self, tasks: Sequence[Task]) -> Sequence[Task]:
        """The surveyed tasks, or all if there are none, as for a rare member of a mix."""
        return [task for task in tasks if self.is_surveyed(task)] or tasks

    def state_dict(self) -> dict[str, Any]:
        return dict(self._scores)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scores = dict(state)
