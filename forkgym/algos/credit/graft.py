"""GRAFT's credit, which trusts a peer's episode as far as the policy could have played it."""

import math
import statistics
from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from forkgym.algos.credit.baselines import comparable, standardized
from forkgym.algos.credit.likelihood import mean_logprobs
from forkgym.algos.growth.graft import GRAFTED
from forkgym.core.batch import Path
from forkgym.core.probes import Prober
from forkgym.core.settings import Settings
from forkgym.core.tree import Tree


class Graft(Settings):
    """GRPO's credit, in which the advantage of a peer's episode is scaled by its compatibility.

    GRAFT has such a weight for each sequence, and the formula is ours: min(1, exp(l - f)). There l
    is the episode's mean log-probability a token under the policy, and f is the mean of that over
    the policy's own failures, which the peer's group replaced.
    """

    needs: ClassVar[tuple[str, ...]] = ("prober",)

    eps: float = Field(1e-6, gt=0)

    def __call__(self, trees: Sequence[Tree], prober: Prober) -> list[Path]:
        groups = [comparable(tree) for tree in trees]
        replaced = [[e for e in tree.scored() if e.last.dropped == GRAFTED] for tree in trees]
        grafts = [episode for group in groups for episode in group if episode.guided]
        likelihood = mean_logprobs([*grafts, *(e for each in replaced for e in each)], prober)
        paths, weights = [], []
        for number, (group, failures) in enumerate(zip(groups, replaced, strict=True)):
            if failures:  # which leaves out an episode of the policy that had no room to reply
                group = [episode for episode in group if episode.guided]
            advantages = standardized([episode.reward for episode in group], eps=self.eps)
            for episode, advantage in zip(group, advantages, strict=True):
                weight = 1.0
                if failures:
                    usual = statistics.fmean(likelihood[failure.last] for failure in failures)
                    weight = math.exp(min(0.0, likelihood[episode.last] - usual))
                    weights.append(weight)
                # A path's own weight would not do, since a loss divides by the sum of those.
                paths.append(Path.per_episode(episode, weight * advantage, group=number))
        prober.report(grafted_groups=sum(map(bool, replaced)))
        if weights:
            prober.report(graft_weight=statistics.fmean(weights))
        return paths
