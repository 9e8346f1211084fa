"""A credit rule for forked trees that rewards the progress that each turn made."""

import itertools
from collections.abc import Sequence
from statistics import mean

from pydantic import Field

from forkgym.core.batch import Path
from forkgym.core.settings import Settings
from forkgym.core.tree import Tree, values_below


class Progress(Settings):
    """Adds each turn's change in value to its episode's reward minus the group's mean.

    The value after a turn is the mean reward of the kept episodes that pass through it.
    """

    outcome_weight: float = Field(1.0, ge=0)
    progress_weight: float = Field(1.0, ge=0)

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        paths = []
        for group, tree in enumerate(trees):
            episodes = tree.kept()
            values = values_below(episodes)
            root = mean([episode.reward for episode in episodes] or [0.0])
            for episode in episodes:
                outcome = self.outcome_weight * (episode.reward - root)
                steps = itertools.pairwise([root, *(values[turn] for turn in episode.turns)])
                advantages = [outcome + self.progress_weight * (b - a) for a, b in steps]
                paths.append(Path.per_turn(episode.turns, advantages, group=group))
        return paths
