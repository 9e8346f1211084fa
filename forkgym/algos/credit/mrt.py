"""MRT's credit rule, which rewards a turn for raising what stopping would earn."""

import logging
from collections.abc import Sequence

from pydantic import Field

from forkgym.algos.credit.baselines import comparable, standardized
from forkgym.algos.growth.mrt import STOPPING_REWARD
from forkgym.core.batch import Path
from forkgym.core.settings import Settings
from forkgym.core.tree import Episode, Tree

log = logging.getLogger(__name__)


class MRT(Settings):
    """MRT (arXiv 2503.07572) adds each turn's progress to its episode's reward less the mean.

    Progress is the change in the reward for stopping, which the growth rule `mrt` measures. After
    the last turn that is the episode's own reward. The formula for turns is ours.
    """

    progress_weight: float = Field(1.0, gt=0)

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        if not any(STOPPING_REWARD in tree.meta for tree in trees):
            log.warning(
                "Warning: MRT has measured no progress in this step. It needs episodes of several "
                "turns that an answer ends, and room for its forks in tokens_per_task."
            )
        paths = []
        for group, tree in enumerate(trees):
            episodes = comparable(tree)
            outcomes = standardized([episode.reward for episode in episodes], divide=False)
            for episode, outcome in zip(episodes, outcomes, strict=True):
                changes = _progress(episode, tree.meta.get(STOPPING_REWARD))
                advantages = [outcome + self.progress_weight * change for change in changes]
                paths.append(Path.per_turn(episode.turns, advantages, group=group))
        return paths


def _progress(episode: Episode, before: float | None) -> list[float]:
    """Each turn's change in the reward for stopping; 0 where either side was not measured."""
    if not episode.turns:
        return []
    # No shaper pays the forks, so what it paid the episode must not look like progress.
    shaped = sum(turn.marks.get("shaped_reward", 0.0) for turn in episode.turns)
    afters = [turn.marks.get(STOPPING_REWARD) for turn in episode.turns[:-1]]
    changes = []
    for after in (*afters, episode.reward - shaped):
        changes.append(0.0 if after is None or before is None else after - before)
        before = after
    return changes
