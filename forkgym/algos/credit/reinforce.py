"""The credit rule of REINFORCE++: returns, whitened over the whole batch."""

import math
from collections.abc import Sequence
from dataclasses import replace

from pydantic import Field

from forkgym.algos.credit.outcome import GRPO
from forkgym.core.batch import Path
from forkgym.core.settings import Settings
from forkgym.core.tree import Episode, Tree


class ReinforcePlusPlus(Settings):
    """REINFORCE++ (arXiv 2501.03262) whitens each token's return over the batch's action tokens."""

    gamma: float = Field(1.0, ge=0, le=1)
    """The discount per action token. The tokens of observations do not count."""
    baseline: bool = False
    """Whether to whiten the episode's reward minus its group's mean, in place of the returns."""

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        if self.baseline:
            return whitened(GRPO(divide_by_std=False)(trees))
        return whitened(
            [
                Path.per_token(episode.turns, self._returns(episode), group=group)
                for group, tree in enumerate(trees)
                for episode in tree.kept()
            ]
        )

    def _returns(self, episode: Episode) -> list[float]:
        returns, later = [], 0.0
        for turn in reversed(episode.turns):
            later += turn.reward
            for _ in turn.action_ids:
                returns.append(later)
                later *= self.gamma
        return returns[::-1]


def whitened(paths: list[Path]) -> list[Path]:
    """Standardise the paths' advantages over all of their counted tokens.

    Fewer than two tokens have no deviation, so then no paths are returned.
    """
    values = [
        advantage
        for path in paths
        for row, counts in zip(path.advantages, path.counts, strict=True)
        for advantage, count in zip(row, counts, strict=True)
        if count
    ]
    if len(values) < 2:
        return []
    # Equal values must give exactly 0, or Adam would blow their rounding error up to a full step.
    mean = values[0] if min(values) == max(values) else math.fsum(values) / len(values)
    scale = math.sqrt(math.fsum((v - mean) ** 2 for v in values) / (len(values) - 1) + 1e-8)
    return [
        replace(path, advantages=[[(a - mean) / scale for a in row] for row in path.advantages])
        for path in paths
    ]
