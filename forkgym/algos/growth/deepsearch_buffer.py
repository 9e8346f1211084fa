"""DeepSearch with its buffer: a solution that was found is used again, and not searched for."""

from collections.abc import Sequence
from typing import ClassVar

from forkgym.algos.growth.builder import TreeBuilder
from forkgym.algos.growth.deepsearch import DeepSearchGrowth
from forkgym.core.tree import STORED, Episode, Tree


class BufferedDeepSearch(DeepSearchGrowth):
    """DeepSearch (arXiv 2509.25454) searches only the tasks that have no stored success.

    Any other task gets that success and plain episodes, `leaves` in all, but at least one plain.
    """

    needs: ClassVar[tuple[str, ...]] = ("store", "stale_tokens")

    async def grow(self, builder: TreeBuilder) -> None:
        solution = latest_success(builder.rollouts.stored(builder.tree.task))
        if solution and await _still_succeeds(solution, builder):
            await builder.start(max(1, self.leaves - 1), save=False)
        else:
            await super().grow(builder)


def latest_success(trees: Sequence[Tree]) -> Episode | None:
    """A success of the latest tree that has any: a newly sampled one if possible, and the best."""
    for tree in reversed(trees):
        if successes := [episode for episode in tree.own() if episode.is_good()]:
            return max(successes, key=lambda e: (STORED not in e.last.marks, e.reward))
    return None


async def _still_succeeds(solution: Episode, builder: TreeBuilder) -> bool:
    """Play a stored success again. If it goes otherwise, it is dropped from training."""
    async with builder.rollouts.branch(builder.root) as branch:
        if not await branch.replay(solution.turns) or branch.last is None:
            return False
        if Episode.ending_at(branch.last).is_good():
            return True
        branch.last.dropped = "a stored success failed"
        return False
