"""DOTS: a curriculum of the tasks that are predicted to be neither easy nor hard."""

import math
import random
import statistics
from collections.abc import Sequence
from typing import Any

from pydantic import Field, PrivateAttr

from forkgym.algos.growth.predictor import Predictor, features
from forkgym.core.settings import Settings
from forkgym.core.task import Task
from forkgym.core.tree import Tree


class DOTS(Settings):
    """DOTS (arXiv 2506.05316) prefers the tasks that are predicted to be solved half of the time.

    Ours predicts from the words of a task and the run's own outcomes. So unlike `MixedOutcomes`, it
    helps where no task repeats.
    """

    temperature: float = Field(0.1, ge=0.001)
    """A task's weight is exp(-|its predicted rate of success - 0.5| / `temperature`)."""
    candidates: int = Field(8, ge=1)
    """How many random tasks are weighed for each one that is chosen."""
    rate: float = Field(0.5, gt=0)
    """The predictor's learning rate."""

    _predictor: Predictor = PrivateAttr(default_factory=Predictor)

    def __call__(self, tasks: Sequence[Task], count: int, seed: int) -> list[Task]:
        """Draw `count` tasks by weight. No task repeats until every candidate has been drawn."""
        rng = random.Random(seed)
        pool = rng.sample(tasks, min(len(tasks), count * self.candidates))

        def waiting_time(task: Task) -> float:
            """The logarithm of a time that is exponential with the task's weight as its rate."""
            distance = abs(self._predictor(features(task)) - 0.5)
            return math.log(rng.expovariate(1)) + distance / self.temperature

        ranked = sorted(pool, key=waiting_time)
        return [ranked[place % len(ranked)] for place in range(count)]

    def observe(self, trees: Sequence[Tree]) -> None:
        """Fit the predictor. Forked episodes are no fair sample, and are left out."""
        examples = []
        for tree in trees:
            if outcomes := [episode.solved for episode in tree.unforked()]:
                examples.append((features(tree.task), statistics.fmean(outcomes)))
        self._predictor.fit(examples, self.rate)

    def state_dict(self) -> dict[str, Any]:
        return {str(place): weight for place, weight in self._predictor.weights.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._predictor.weights = {int(place): weight for place, weight in state.items()}
