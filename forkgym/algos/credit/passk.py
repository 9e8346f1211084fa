"""Pass@k training, which optimises the chance that at least one of k episodes succeeds."""

import math
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from forkgym.algos.credit.baselines import planned
from forkgym.core.batch import Path
from forkgym.core.errors import UsageError
from forkgym.core.settings import Settings
from forkgym.core.tree import Episode, Tree


class PassAtK(Settings):
    """Pass@k training (arXiv 2508.10751) credits an episode for its part in the group's pass@k.

    Pass@k is the chance that `k` episodes drawn from the group hold a success. A group with fewer
    than `k` kept episodes is left out.
    """

    k: int = Field(4, ge=1)
    outcome: Literal["reward", "success"] = "reward"
    """What says that an episode won: its total reward, which must be 0 or 1, or its success."""
    eps: float = Field(1e-6, gt=0)

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        size = max(map(planned, trees), default=0)
        if 0 < size < self.k:
            raise UsageError(f"credit.k = {self.k} needs as many episodes a task, not {size}.")
        paths = []
        for group, tree in enumerate(trees):
            episodes = tree.kept()
            if len(episodes) >= self.k:
                wins = [self._won(episode) for episode in episodes]
                worth = self._advantages(len(wins), wins.count(False))
                pairs = zip(episodes, wins, strict=True)
                paths += [Path.per_episode(e, worth[won], group=group) for e, won in pairs]
        return paths

    def _won(self, episode: Episode) -> bool:
        if self.outcome == "success":
            return episode.solved
        if (reward := round(episode.reward, 9)) not in (0, 1):
            raise UsageError(
                f"Pass@k needs rewards of 0 or 1, and an episode earned {reward:g}. To go by "
                "success instead, set credit.outcome=success."
            )
        return reward == 1

    def _advantages(self, n: int, failures: int) -> dict[bool, float]:
        if failures == n or failures < self.k:
            return {True: 0.0, False: 0.0}
        misses = math.comb(failures, self.k) / math.comb(n, self.k)
        misses_with_one = math.comb(failures - 1, self.k - 1) / math.comb(n - 1, self.k - 1)
        scale = math.sqrt(misses * (1 - misses)) + self.eps
        return {True: misses / scale, False: (misses - misses_with_one) / scale}
