"""TRACE's growth rule, which spends a batch's episodes where mixed outcomes are likely."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, ClassVar

from pydantic import Field, PrivateAttr

from forkgym.algos.growth.builder import Position, TreeBuilder, without_errors
from forkgym.algos.growth.predictor import Predictor, features
from forkgym.core.concurrency import gather
from forkgym.core.protocols import Rollouts
from forkgym.core.settings import Settings
from forkgym.core.task import Task
from forkgym.core.tree import Tree, Turn


class TRACEGrowth(Settings):
    """TRACE (arXiv 2606.11119) allots episodes, and then forks, by a learned success predictor."""

    whole_batch: ClassVar[bool] = True

    episodes: int = Field(4, ge=2)
    """The mean number of episodes per task. A task gets either none, or two or more."""
    continuations: int = Field(4, ge=0)
    """Forks per task, on average."""
    predictor_lr: float = Field(1.0, gt=0)
    """The learning rate of the predictor, which is fitted to each step's outcomes."""

    _predictor: Predictor = PrivateAttr(default_factory=Predictor)

    async def __call__(self, tasks: Sequence[Task], rollouts: Rollouts) -> list[Tree]:
        chances = [self._predictor(features(task)) for task in tasks]
        counts = share_episodes(chances, self.episodes * len(tasks))
        growing = {
            TreeBuilder(task, rollouts): count
            for task, count in zip(tasks, counts, strict=True)
            if count
        }
        played = await gather(builder.start(count) for builder, count in growing.items())

        points, repeats = [], []
        for builder, episodes in zip(growing, played, strict=True):
            for episode in without_errors(episodes):
                for turn in episode.turns[1:]:
                    chance = self._predictor(features(builder.tree.task, turn.parent))
                    points.append((builder, Position(turn)))
                    repeats.append(chance if episode.solved else 1 - chance)
        shares = share_forks(repeats, self.continuations * len(tasks))
        await gather(
            builder.fork([at] * share, "mixed")
            for (builder, at), share in zip(points, shares, strict=True)
        )

        trees = [builder.tree for builder in growing]
        for tree in trees:
            self._learn(tree)
        return trees

    def _learn(self, tree: Tree) -> None:
        outcomes: defaultdict[Turn | None, list[bool]] = defaultdict(list)
        for episode in tree.scored():
            for turn in episode.turns:
                outcomes[turn.parent].append(episode.solved)
        examples = [(features(tree.task, turn), fmean(each)) for turn, each in outcomes.items()]
        self._predictor.fit(examples, self.predictor_lr)

    def state_dict(self) -> dict[str, Any]:
        return {"weights": {str(place): w for place, w in self._predictor.weights.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._predictor.weights = {int(place): w for place, w in state["weights"].items()}


def share_episodes(chances: Sequence[float], budget: int) -> list[int]:
    """Split `budget` episodes among tasks, given each task's chance of success.

    The split maximises the expected number of tasks with both a success and a failure. It is found
    by dynamic programming.
    """
    import numpy as np

    sizes = np.arange(budget + 1)
    # best[n] is the most that the later tasks can reach with n episodes among them.
    best = np.where(sizes == 0, 0.0, -np.inf)
    choices = []
    for p in reversed(chances):
        mixed = 1 - p**sizes - (1 - p) ** sizes
        mixed[:2] = 0.0, -np.inf  # a task may get no episodes, but never exactly one
        totals = [mixed[: left + 1] + best[left::-1] for left in sizes]
        best = np.array([total.max() for total in totals])
        # Among equally good splits, take the one that gives most to the earlier task.
        choices.append([np.flatnonzero(total >= total.max() - 1e-12)[-1] for total in totals])
    counts = []
    for choice in reversed(choices):
        counts.append(int(choice[budget]))
        budget -= counts[-1]
    return counts


def share_forks(repeats: Sequence[float], budget: int) -> list[int]:
    """Split `budget` forks among points, given each one's chance of repeating its outcome.

    `repeats` holds, for each point, the chance that a fork there ends as its episode did. The split
    maximises the expected number of points at which some fork ends differently.
    """
    if not repeats:
        return []
    counts = [0] * len(repeats)
    # A heap of what one more fork would gain at each point, negated so that the most comes first.
    gains = sorted((chance - 1, index) for index, chance in enumerate(repeats))
    for _ in range(budget):
        gain, index = gains[0]
        counts[index] += 1
        heapq.heapreplace(gains, (gain * repeats[index], index))
    return counts
