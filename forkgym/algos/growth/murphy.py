"""Groups of attempts, and a new group after each that failed."""

import statistics
from typing import Literal

from pydantic import Field

from forkgym.algos.credit.murphy import attempt_rewards
from forkgym.algos.growth.shoots import PerTask, Position, Shoots
from forkgym.core.tree import Tree, Turn


class MURPHYGrowth(PerTask):
    """MURPHY's growth (arXiv 2511.07833): every turn that does not end its episode has rivals.

    A turn is an attempt. Below `depth`, episodes go on to their end without forking.
    """

    width: int = Field(4, ge=1)
    """Attempts in a group."""
    depth: int = Field(2, ge=1)
    prune: Literal["none", "intra", "inter"] = "none"
    """Train only on each group's extremes, or only on each depth's most varied groups."""
    keep: int = Field(2, ge=1)
    """The attempts of a group, or the groups of a depth, that pruning leaves."""

    async def grow(self, shoots: Shoots) -> None:
        shoots.tree.meta["depth"] = self.depth
        episodes = await shoots.start(self.width, save=self.depth > 1)
        for depth in range(1, self.depth):
            points = [Position(e.turns[depth]) for e in episodes if len(e.turns) > depth]
            # Group by group, so that a token budget leaves whole ones.
            rivals = [at for at in points for _ in range(self.width - 1)]
            episodes += await shoots.fork(
                rivals, "revision", save=depth + 1 < self.depth, blind=True
            )
        if self.prune != "none":
            self._prune(shoots.tree)

    def _prune(self, tree: Tree) -> None:
        rewards = attempt_rewards(tree, self.depth)
        level = [tree.roots]
        for _ in range(self.depth):
            groups = [live for turns in level if (live := [t for t in turns if t in rewards])]
            if self.prune == "intra":
                losers = [turn for group in groups for turn in self._middle(group, rewards)]
            else:
                groups.sort(key=lambda group: -_spread([rewards[turn] for turn in group]))
                losers = [turn for group in groups[self.keep :] for turn in group]
            for turn in losers:
                turn.dropped = "pruned"
            level = [t.children for turns in level for t in turns if not t.dropped]

    def _middle(self, group: list[Turn], rewards: dict[Turn, float]) -> list[Turn]:
        high = sorted(group, key=lambda turn: -rewards[turn])[: (self.keep + 1) // 2]
        rest = sorted((turn for turn in group if turn not in high), key=rewards.__getitem__)
        return rest[self.keep // 2 :]


def _spread(values: list[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else 0.0
