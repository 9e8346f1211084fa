"""SeeUPO's credit rule. Its turn-by-turn updates are in `schedules/by_turn.py`."""

import statistics
from collections.abc import Sequence

from pydantic import Field

from forkgym.algos.credit.baselines import comparable, standardized
from forkgym.core.batch import Path
from forkgym.core.settings import Settings
from forkgym.core.tree import Tree


class SeeUPO(Settings):
    """SeeUPO (arXiv 2602.06554) centres rewards by group, and standardises them over the batch."""

    limit: float = Field(3.0, gt=0)
    """Advantages are clipped to between -`limit` and `limit`."""

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        groups = [comparable(tree) for tree in trees]
        gaps = [
            gap for each in groups for gap in standardized([e.reward for e in each], divide=False)
        ]
        mean = statistics.mean(gaps or [0.0])
        spread = statistics.stdev(gaps) if len(gaps) > 1 else 0.0
        scale = spread if spread > 1e-6 else 1.0
        scores = (max(-self.limit, min(self.limit, (gap - mean) / scale)) for gap in gaps)
        return [
            Path.per_episode(episode, next(scores), group=group)
            for group, episodes in enumerate(groups)
            for episode in episodes
        ]
