"""DCPO's credit rule, whose advantages also use the rewards of a task's earlier visits."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from pydantic import PrivateAttr

from forkgym.algos.credit.baselines import comparable
from forkgym.core.batch import Path
from forkgym.core.settings import Settings
from forkgym.core.tree import Tree


class DCPOCredit(Settings):
    """DCPO (arXiv 2509.02333) standardises a reward in its group and over all the task's visits.

    On a task's n-th visit, the two scores are mixed with the weights 1/n and (n - 1)/n, in both
    orders. The mix that is nearer to 0 is the advantage.
    """

    _seen: dict[str, list[float]] = PrivateAttr(default_factory=dict)
    """For each task: its visits, and the mean and variance of its rewards."""

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        paths = []
        for group, tree in enumerate(trees):
            if not (episodes := comparable(tree)):
                continue
            rewards = [episode.reward for episode in episodes]
            mean = statistics.mean(rewards)
            variance = statistics.variance(rewards) if len(rewards) > 1 else 0.0
            n, overall_mean, overall_variance = self._seen.get(tree.task.key, (0, mean, 0.0))
            n += 1
            between_visits = (n - 1) * (mean - overall_mean) ** 2 / n
            overall_variance = ((n - 1) * overall_variance + variance + between_visits) / n
            overall_mean += (mean - overall_mean) / n
            self._seen[tree.task.key] = [n, overall_mean, overall_variance]
            for episode in episodes:
                in_group = _standard(episode.reward - mean, variance)
                overall = _standard(episode.reward - overall_mean, overall_variance)
                mostly_group = ((n - 1) * in_group + overall) / n
                mostly_overall = (in_group + (n - 1) * overall) / n
                advantage = min(mostly_group, mostly_overall, key=abs)
                paths.append(Path.per_episode(episode, advantage, group=group))
        return paths

    def state_dict(self) -> dict[str, Any]:
        return dict(self._seen)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seen = dict(state)


def _standard(gap: float, variance: float) -> float:
    """Divide a gap by the standard deviation, or give 0 if the variance is only rounding error."""
    return gap / math.sqrt(variance) if variance > 1e-18 else 0.0
