"""PPPO's credit rule, which trains only each episode's prefix."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from forkgym.algos.credit.baselines import standardized
from forkgym.algos.growth.pppo import CONTINUES, PREFIX_TOKENS
from forkgym.core.batch import Path
from forkgym.core.settings import Settings
from forkgym.core.tree import Tree


class PPPO(Settings):
    """PPPO (arXiv 2512.15274) credits a prefix with how its continuations went.

    A prefix's value is the mean reward of its episode and its forks, and is standardised among the
    task's prefixes. Later tokens get an advantage of 0, and so still count in the loss's divisor.
    """

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        return [path for group, tree in enumerate(trees) for path in _paths(tree, group)]


def _paths(tree: Tree, group: int) -> list[Path]:
    kept = tree.kept()
    continued: defaultdict[int, list[float]] = defaultdict(list)
    for episode in kept:
        if CONTINUES in episode.last.marks:
            continued[episode.last.marks[CONTINUES]].append(episode.reward)
    episodes = [each for each in kept if each.turns and PREFIX_TOKENS in each.last.marks]
    if len(episodes) < 2:
        return []  # errors or the token budget have left no baseline
    # An exact mean, so that equal rewards give equal values however many forks there were.
    values = [statistics.mean([e.reward, *continued[e.turns[0].rank]]) for e in episodes]
    paths = []
    for episode, advantage in zip(episodes, standardized(values), strict=True):
        prefix = episode.last.marks[PREFIX_TOKENS]
        later = sum(turn.action_length for turn in episode.turns) - prefix
        advantages = [advantage] * prefix + [0.0] * later
        paths.append(Path.per_token(episode.turns, advantages, group=group))
    return paths
