"""TreeRL's credit rule, which derives process rewards from the values in a tree."""

import math
from collections.abc import Sequence
from statistics import mean

from forkgym.algos.credit.baselines import planned
from forkgym.algos.credit.segments import Segment, segments
from forkgym.core.batch import Path
from forkgym.core.errors import UsageError
from forkgym.core.settings import Settings
from forkgym.core.tree import Tree


class TreeRL(Settings):
    """TreeRL (arXiv 2506.11902) credits a segment with its gain over the root and its parent.

    A segment is a stretch of tokens between forks, and its value comes from the mean reward of the
    episodes through it. The two gains in value are added. A segment whose value equals its parent's
    takes over the parent's gain. Values use every scored episode, but only the kept episodes are
    trained on.
    """

    sqrt_weighting: bool = True
    """Whether to divide a segment's value by the square root of how many paths train it."""

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        paths = []
        for group, tree in enumerate(trees):
            episodes = tree.scored()
            if len(episodes) == 1 and planned(tree) == 1:
                raise UsageError("The credit rule treerl needs two or more episodes of a task.")
            if len(episodes) < 2:
                continue
            ends = {episode.last for episode in tree.kept()}
            kept = {i for i, episode in enumerate(episodes) if episode.last in ends}
            rewards = [episode.reward for episode in episodes]
            for i, own in enumerate(segments(episodes)):
                if i in kept:
                    advantages = self._advantages(own, rewards, kept)
                    paths.append(Path.per_token(episodes[i].turns, advantages, group=group))
        return paths

    def _advantages(self, own: list[Segment], rewards: list[float], kept: set[int]) -> list[float]:
        scale = len(rewards) / (len(rewards) - 1)  # as for a leave-one-out baseline
        root = mean(rewards)
        advantages = []
        before = gain = 0.0
        for members, length in own:
            value = scale * (mean(rewards[i] for i in members) - root)
            if self.sqrt_weighting:
                value /= math.sqrt(len(kept.intersection(members)))
            if abs(value - before) >= 1e-8:
                gain = value - before
            advantages += [value + gain] * length
            before = value
        return advantages
