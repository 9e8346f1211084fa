"""Curiosity-driven exploration, which pays for replies that the policy found unlikely."""

import itertools
from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from forkgym.algos.shaping.bonuses.bonus import Bonus, Earnings, Gate, is_payable
from forkgym.core.batch import sampled_mask
from forkgym.core.tree import Episode, Tree, Turn, stored


class CDE(Bonus):
    """CDE (arXiv 2509.09675) pays an episode for the perplexity of its replies.

    Our formula is min(`weight` * the mean of -log p, R / `kappa`), where R is the episode's reward.
    An episode whose reward is not positive earns nothing, or a wild guess would soften a penalty.
    """

    label: ClassVar[str] = "cde"

    weight: float = Field(0.1, gt=0)
    kappa: float = Field(2.0, gt=0)
    gate: Gate = "successes"

    def earnings(self, tree: Tree, episodes: Sequence[Episode]) -> list[Earnings]:
        return [{episode.last: self._amount(episode)} for episode in episodes]

    def _amount(self, episode: Episode) -> float:
        if episode.reward <= 0 or not episode.last.terminated:
            return 0.0
        logprobs = [each for turn in filter(is_payable, episode.turns) for each in _chosen(turn)]
        surprise = -sum(logprobs) / max(len(logprobs), 1)
        return min(self.weight * max(surprise, 0.0), episode.reward / self.kappa)


def _chosen(turn: Turn) -> list[float]:
    """The known log-probabilities of the tokens that the policy chose, without the forced ones."""
    logprobs = itertools.compress(stored(turn, "logprobs"), sampled_mask(turn))
    return [logprob for logprob in logprobs if logprob is not None]
