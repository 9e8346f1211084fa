"""FR3E's credit rule, which compares completions of the same prefix."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import mean
from typing import ClassVar

from forkgym.algos.credit.segments import sources
from forkgym.core.batch import Path
from forkgym.core.settings import Settings
from forkgym.core.tree import Tree


class FR3E(Settings):
    """FR3E (arXiv 2507.07017) gives a fork its reward minus the mean of its prefix's forks.

    That mean is the prefix's value. The advantage is multiplied by exp(the previous prefix's value
    - this prefix's value), which amplifies it where values fall. Only the tokens after the prefix
    are trained on.
    """

    needs: ClassVar[tuple[str, ...]] = ("forks",)

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        paths = []
        for group, tree in enumerate(trees):
            prefixes = defaultdict(list)
            for episode in tree.kept():
                if episode.forked:
                    prefix = tuple(sources(episode))[: episode.inherited]
                    prefixes[prefix].append(episode)
            values = {key: mean(e.reward for e in each) for key, each in prefixes.items()}
            for key, episodes in prefixes.items():
                shorter = (p for p in values if len(p) < len(key) and key[: len(p)] == p)
                before = values[max(shorter, key=len, default=key)]
                # The exponent is capped, since the formula was made for rewards of 0 and 1.
                factor = math.exp(min(before - values[key], 10))
                for episode in episodes:
                    advantage = factor * (episode.reward - values[key])
                    paths.append(Path.per_episode(episode, advantage, group=group).after(len(key)))
        return paths
