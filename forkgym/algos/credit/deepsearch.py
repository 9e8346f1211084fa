"""DeepSearch's credit rule, which scores turns by the backups of a tree search."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import mean

from forkgym.core.batch import Path
from forkgym.core.settings import Settings
from forkgym.core.tree import Episode, Tree, Turn


class Tallies:
    """The sum of backed-up outcomes, and the visits, of each node in a search.

    A node is a turn, and `None` is the root.
    """

    def __init__(self) -> None:
        self.sums: defaultdict[Turn | None, float] = defaultdict(float)
        self._visits: Counter[Turn | None] = Counter()

    def visits(self, turn: Turn | None) -> int:
        """One more than the episodes backed up through a node, so that it is never 0."""
        return 1 + self._visits[turn]

    def mean(self, turn: Turn | None) -> float:
        return self.sums[turn] / self.visits(turn)

    def back_up(self, episode: Episode) -> None:
        """Add an episode's outcome, 1 or -1, to its nodes, with more weight for deeper nodes.

        A success replaces a node's negative sum, and a failure leaves a positive sum unchanged.
        """
        outcome = 1 if episode.solved else -1
        nodes = [None, *episode.turns]
        for depth, node in enumerate(nodes, 1):
            share = max(depth / len(nodes), 0.1) * outcome
            self._visits[node] += 1
            if self.sums[node] * outcome >= 0:
                self.sums[node] += share
            elif outcome > 0:
                self.sums[node] = share


class DeepSearch(Settings):
    """DeepSearch (arXiv 2509.25454) gives a turn its backed-up score minus the leaves' mean.

    A leaf scores 1 for a success and -1 for a failure. An earlier turn scores the tanh of its sum
    in `Tallies`.
    """

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        paths = []
        for group, tree in enumerate(trees):
            episodes = sorted(tree.kept(), key=lambda episode: episode.last.marks.get("order", 0))
            tallies = Tallies()
            for episode in episodes:
                tallies.back_up(episode)
            leaves = [1.0 if episode.solved else -1.0 for episode in episodes]
            for episode, leaf in zip(episodes, leaves, strict=True):
                scores = [math.tanh(tallies.sums[turn]) for turn in episode.turns]
                if scores:
                    scores[-1] = leaf
                advantages = [score - mean(leaves) for score in scores]
                paths.append(Path.per_turn(episode.turns, advantages, group=group))
        return paths
