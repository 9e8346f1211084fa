"""ROSE's credit rule: the change of value between segments, favouring short successes."""

from collections.abc import Sequence
from statistics import mean

from pydantic import Field

from forkgym.algos.credit.segments import Segment, segments
from forkgym.core.batch import Path
from forkgym.core.settings import Settings
from forkgym.core.tree import Tree


class ROSE(Settings):
    """ROSE (arXiv 2601.05053) gives each segment its value minus its parent segment's.

    A segment is a stretch of tokens between forks. Its value is the mean reward of the kept
    episodes that pass through it.
    """

    alpha: float = Field(0.0, ge=0)
    """The strength of the length penalty, which lowers the advantages of a rewarded episode that is
    longer than the shortest rewarded one. 0 turns it off."""

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        paths = []
        for group, tree in enumerate(trees):
            episodes = tree.kept()
            rewards = [episode.reward for episode in episodes]
            segmented = segments(episodes)
            rows = [_gains(own, rewards) for own in segmented]
            self._penalize_length(rows, rewards, segmented)
            pairs = zip(episodes, rows, strict=True)
            paths += [Path.per_token(episode.turns, row, group=group) for episode, row in pairs]
        return paths

    def _penalize_length(
        self, rows: list[list[float]], rewards: list[float], segmented: list[list[Segment]]
    ) -> None:
        """Lower each rewarded episode's advantages in `rows`, after it leaves the shortest one."""
        rewarded = [i for i, reward in enumerate(rewards) if reward]
        if not rewarded:
            return
        shortest = min(rewarded, key=lambda i: len(rows[i]))
        for i in rewarded:
            shared = sum(length for members, length in segmented[i] if shortest in members)
            if shared < len(rows[i]):
                length_ratio = (len(rows[shortest]) - shared) / (len(rows[i]) - shared)
                penalty = 1 - length_ratio**self.alpha
                rows[i][shared:] = [a - abs(a) * penalty for a in rows[i][shared:]]


def _gains(own: list[Segment], rewards: list[float]) -> list[float]:
    gains, before = [], mean(rewards)
    for members, length in own:
        value = mean(rewards[i] for i in members)
        gains += [value - before] * length
        before = value
    return gains
