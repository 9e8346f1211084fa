"""MURPHY's growth rule: a group of attempts, and a new group after each attempt that failed."""

import statistics
from typing import Literal

from pydantic import Field

from forkgym.algos.credit.murphy import attempt_rewards
from forkgym.algos.growth.builder import PerTask, Position, TreeBuilder
from forkgym.core.tree import Tree, Turn


class MURPHYGrowth(PerTask):
    """MURPHY (arXiv 2511.07833) samples a group of revisions after each unfinished attempt.

    An attempt is one turn, and is unfinished if it does not end its episode.
    """

    width: int = Field(4, ge=1)
    """Attempts in a group."""
    depth: int = Field(2, ge=1)
    """How many turns of an episode are sampled in groups. After them it goes on without forking."""
    prune: Literal["none", "intra", "inter"] = "none"
    """Which attempts are trained on. `none` keeps all, `intra` each group's best and worst, and
    `inter` the groups of each depth whose rewards vary most."""
    keep: int = Field(2, ge=1)
    """How many attempts of a group (`intra`), or groups of a depth (`inter`), pruning leaves."""

    async def grow(self, builder: TreeBuilder) -> None:
        builder.tree.meta["depth"] = self.depth
        episodes = await builder.start(self.width, save=self.depth > 1)
        for depth in range(1, self.depth):
            points = [Position(e.turns[depth]) for e in episodes if len(e.turns) > depth]
            # Fork one group after another, so that the groups that fit a token budget are whole.
            rivals = [at for at in points for _ in range(self.width - 1)]
            episodes += await builder.fork(
                rivals, "revision", save=depth + 1 < self.depth, blind=True
            )
        if self.prune != "none":
            self._prune(builder.tree)

    def _prune(self, tree: Tree) -> None:
        rewards = attempt_rewards(tree, self.depth)
        level = [tree.roots]
        for _ in range(self.depth):
            groups = [[turn for turn in siblings if turn in rewards] for siblings in level]
            groups = [group for group in groups if group]
            if self.prune == "intra":
                losers = [turn for group in groups for turn in self._middle(group, rewards)]
            else:
                groups.sort(key=lambda group: -_spread([rewards[turn] for turn in group]))
                losers = [turn for group in groups[self.keep :] for turn in group]
            for turn in losers:
                turn.dropped = "pruned"
            level = [t.children for turns in level for t in turns if not t.dropped]

    def _middle(self, group: list[Turn], rewards: dict[Turn, float]) -> list[Turn]:
        """The attempts to prune from a group, so that only its `keep` best and worst remain."""
        keep_worst = self.keep // 2
        keep_best = self.keep - keep_worst
        best = sorted(group, key=lambda turn: -rewards[turn])[:keep_best]
        worst_first = sorted((turn for turn in group if turn not in best), key=rewards.__getitem__)
        return worst_first[keep_worst:]


def _spread(values: list[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else 0.0
