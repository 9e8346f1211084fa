"""A curriculum that goes from the tasks whose answers agree to those whose answers scatter."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from typing import ClassVar, Literal

from pydantic import Field

from forkgym.algos.curriculum.draws import uniform
from forkgym.algos.curriculum.surveyed import Surveyed
from forkgym.algos.growth.flat import Flat
from forkgym.core.syntax.replies import final_answer
from forkgym.core.task import Task
from forkgym.core.tree import Episode, Tree


class SemanticEntropy(Surveyed):
    """Orders the tasks by the entropy of their surveyed endings, and moves a window along them."""

    cause_of_equal_scores: ClassVar[str] = "If answers are prose, try curriculum.ending = 'state'."

    episodes: int = Field(8, ge=2)
    """The episodes that the survey plays for each task."""
    ending: Literal["answer", "state"] = "answer"
    """Two episodes end alike if their final answers, or else their last state keys, are equal."""
    window: float = Field(0.25, gt=0, lt=1)
    """The share of the ordered tasks that a step draws from."""

    @property
    def survey(self) -> Flat:
        return Flat(episodes=self.episodes)

    def score(self, tree: Tree) -> float | None:
        endings = Counter(self._ending_of(episode) for episode in tree.scored())
        total = endings.total()
        if total < 2:
            return None
        return round(sum(n / total * math.log(total / n) for n in endings.values()), 9)

    def _ending_of(self, episode: Episode) -> object:
        """Episodes that were cut short each count as an ending of their own, as they agree on none.

        Successes all count as one, since the grader has found them to mean the same.
        """
        last = episode.last
        if not last.terminated or last.message is None:
            return last
        if episode.solved:
            return True
        if self.ending == "state":
            return last.state_key
        calls = [(call.name, repr(call.arguments)) for call in last.message.tool_calls]
        return (" ".join(final_answer(last.message).casefold().split()), *calls)

    def __call__(self, tasks: Sequence[Task], count: int, seed: int) -> list[Task]:
        rng, scores = random.Random(seed), self.scores()
        known = self.surveyed(tasks)
        shuffled = rng.sample(known, len(known))  # so that equal scores come in no fixed order
        ordered = sorted(shuffled, key=lambda task: scores.get(task.key, 0.0))
        size = min(len(ordered), max(count, math.ceil(self.window * len(ordered))))
        start = round(self._progress * (len(ordered) - size))
        return uniform(ordered[start : start + size], count, rng)
