"""NudgeRL's credit, which compares episodes within each hint and between the hints."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from pydantic import Field

from forkgym.algos.credit.baselines import comparable
from forkgym.algos.growth.nudge import HINT
from forkgym.core.batch import Path
from forkgym.core.settings import Settings
from forkgym.core.tree import ORIGINAL, Episode, Tree


class Nudge(Settings):
    """NudgeRL (arXiv 2605.15726) gives a hinted episode (R - m_c) + `hint_weight` * (m_c - m).

    There m is the task's mean reward, and m_c the mean under the episode's hint. An episode without
    a hint gets R - m. The group's advantages are then standardised.

    Each episode has two paths: as it was played, and without its hint. The second is marked as a
    demonstration, for the loss `nudge`.
    """

    hint_weight: float = Field(1.1, ge=0)
    """How much it counts that an episode's hint was a good one. With 1, A is just R - m."""
    eps: float = Field(1e-5, gt=0)

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        paths = []
        for group, tree in enumerate(trees):
            episodes = comparable(tree)
            copies = _copies(tree)
            for episode, advantage in zip(episodes, self._advantages(episodes), strict=True):
                paths.append(Path.per_episode(episode, advantage, group=group))
                rank = episode.last.lineage()[0].rank
                unhinted = episode if _hint(episode) is None else copies.get(rank)
                if unhinted is not None:
                    path = Path.per_episode(unhinted, advantage, group=group)
                    paths.append(replace(path, demonstration=True))
        return paths

    def _advantages(self, episodes: list[Episode]) -> list[float]:
        if not episodes:
            return []
        rewards: defaultdict[str | None, list[float]] = defaultdict(list)
        for episode in episodes:
            rewards[_hint(episode)].append(episode.reward)
        mean = statistics.mean(episode.reward for episode in episodes)
        means = {hint: statistics.mean(each) for hint, each in rewards.items()} | {None: mean}
        gaps = []
        for episode in episodes:
            of_hint = means[_hint(episode)]
            gaps.append(episode.reward - of_hint + self.hint_weight * (of_hint - mean))
        centre, scale = statistics.mean(gaps), statistics.pstdev(gaps) + self.eps
        return [(gap - centre) / scale for gap in gaps]


def _hint(episode: Episode) -> str | None:
    hint: str | None = episode.last.lineage()[0].marks.get(HINT)
    return hint


def _copies(tree: Tree) -> dict[int, Episode]:
    """The copies without a hint, each by the rank of the episode that it copies."""
    copies = (e for e in tree.episodes() if e.turns and ORIGINAL in e.turns[0].marks)
    return {copy.turns[0].marks[ORIGINAL]: copy for copy in copies}
