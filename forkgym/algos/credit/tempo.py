"""TEMPO's credit rule, which finds a prefix tree in a group of independent episodes."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence

from pydantic import Field

from forkgym.core.batch import Path
from forkgym.core.settings import Settings
from forkgym.core.tree import Episode, Tree


class TEMPO(Settings):
    """TEMPO (arXiv 2509.18314) adds to GRPO the change of value at tokens where episodes diverge.

    A prefix's value is the mean reward of the episodes that share it. Prefixes are matched through
    observations too, and no token is credited for a split that an observation causes.
    """

    divide_by_std: bool = True
    eps: float = Field(1e-6, gt=0)

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        paths = []
        for group, tree in enumerate(trees):
            episodes = tree.kept()
            rewards = [episode.reward for episode in episodes]
            steps, values = _prefixes(episodes)
            divides = self.divide_by_std and len(rewards) > 1
            scale = statistics.stdev(rewards) + self.eps if divides else 1.0
            for episode, own in zip(episodes, steps, strict=True):
                outcome = episode.reward - statistics.mean(rewards)
                row = [
                    (outcome + (values[after] - values[before])) / scale for before, after in own
                ]
                paths.append(Path.per_token(episode.turns, row, group=group))
        return paths


def _prefixes(episodes: list[Episode]) -> tuple[list[list[tuple[int, int]]], dict[int, float]]:
    """The ids of the prefixes before and after each action token, and each id's mean reward."""
    numbers: dict[tuple[int, Hashable], int] = {}
    rewards = defaultdict(list)

    def extended(prefix: int, piece: Hashable, episode: Episode) -> int:
        longer = numbers.setdefault((prefix, piece), len(numbers) + 1)
        rewards[longer].append(episode.reward)
        return longer

    steps = []
    for episode in episodes:
        own, prefix = [], 0
        for turn in episode.turns:
            prefix = extended(prefix, tuple(turn.context_ids), episode)
            for token in turn.action_ids:
                longer = extended(prefix, token, episode)
                own.append((prefix, longer))
                prefix = longer
        steps.append(own)
    # Most prefixes belong to one episode, and `statistics.mean` is slow.
    values = {
        number: statistics.mean(each) if len(each) > 1 else each[0]
        for number, each in rewards.items()
    }
    return steps, values
