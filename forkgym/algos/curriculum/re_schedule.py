"""Re-Schedule: weigh tasks by how much a few better choices in their trees would gain."""

import bisect
import random
from collections.abc import Sequence
from typing import ClassVar, Self

from pydantic import Field, model_validator

from forkgym.algos.curriculum.draws import uniform
from forkgym.algos.curriculum.surveyed import Surveyed
from forkgym.algos.growth.builder import PerTask, TreeBuilder
from forkgym.core.concurrency import gather
from forkgym.core.task import Task
from forkgym.core.tree import Tree, Turn

Outcomes = bool | list["Outcomes"]
"""A leaf's success, or the branches of a fork."""


class FullTree(PerTask):
    """Forks `width` ways before each of an episode's first `depth` turns."""

    width: int
    depth: int

    async def grow(self, builder: TreeBuilder) -> None:
        await self._fork(builder, None, self.depth)

    async def _fork(self, builder: TreeBuilder, node: Turn | None, levels: int) -> None:
        await gather(self._play(builder, node, levels - 1) for _ in range(self.width))

    async def _play(self, builder: TreeBuilder, node: Turn | None, levels: int) -> None:
        async with builder.rollouts.branch(builder.nodes[node], blind=True) as branch:
            if not levels:
                await branch.finish()
            if not branch.done:
                await branch.commit(await branch.sample())
            if branch.done:
                return
            builder.nodes[branch.last] = await branch.save()
        await self._fork(builder, branch.last, levels)


class ReSchedule(Surveyed):
    """Re-Schedule (zz-haooo/Re-Schedule) weighs each task in the loss by the rank of its score.

    High scores lead in the run's first half, and low ones in its second.
    """

    cause_of_equal_scores: ClassVar[str] = "It needs episodes of 3 or more turns that may succeed."

    width: int = Field(2, ge=2)
    depth: int = Field(4, ge=3)
    """The survey forks `width` ways before each of so many turns."""
    prunings: int = Field(10, ge=1)
    """The most forks that are cut down to their best branch, for a score."""
    least_weight: float = Field(0.5, gt=0)
    most_weight: float = Field(2.0, gt=0)

    @model_validator(mode="after")
    def _weights_differ(self) -> Self:
        if self.least_weight >= self.most_weight:
            raise ValueError("least_weight must be less than most_weight")
        return self

    @property
    def survey(self) -> FullTree:
        return FullTree(width=self.width, depth=self.depth)

    def score(self, tree: Tree) -> float | None:
        """The gain in the share of successful leaves from pruning, greedily, the best forks."""
        solved = {episode.last: episode.solved for episode in tree.scored()}
        if not solved:
            return None
        root = _branches(tree.roots, solved)
        before = _share(root)
        for _ in range(self.prunings):
            forks = [fork for branch in root for fork in _inner_forks(branch)]
            best = max(forks, key=lambda fork: _share_if_pruned(root, fork), default=None)
            if best is None or _share_if_pruned(root, best) <= _share(root):
                break
            best[:] = [max(best, key=_share)]
        return round(_share(root) - before, 9)

    def __call__(self, tasks: Sequence[Task], count: int, seed: int) -> list[Task]:
        return uniform(self.surveyed(tasks), count, random.Random(seed))

    def loss_weights(self, tasks: Sequence[Task]) -> list[float]:
        """Weights that are linear in the rank among all scores. Equal scores share a rank."""
        time = self._progress
        urgency = {
            key: round((1 - time) * score + time * (1 - score), 9)
            for key, score in self.scores().items()
        }
        ordered = sorted(urgency.values())
        weights = []
        for task in tasks:
            rank = 0.5
            if (own := urgency.get(task.key)) is not None and len(ordered) > 1:
                first, last = bisect.bisect_left(ordered, own), bisect.bisect(ordered, own) - 1
                rank = (first + last) / 2 / (len(ordered) - 1)
            weights.append(self.least_weight + rank * (self.most_weight - self.least_weight))
        return weights


def _branches(turns: Sequence[Turn], solved: dict[Turn, bool]) -> list[Outcomes]:
    """The outcomes below each of some siblings. Errors are left out, and so are mere chains."""
    branches: list[Outcomes] = []
    for turn in turns:
        while len(turn.children) == 1:
            turn = turn.children[0]
        if turn in solved:
            branches.append(solved[turn])
        elif below := _branches(turn.children, solved):
            branches.append(below)
    return branches


def _leaves(outcomes: Outcomes) -> list[bool]:
    if isinstance(outcomes, bool):
        return [outcomes]
    return [leaf for branch in outcomes for leaf in _leaves(branch)]


def _share(outcomes: Outcomes) -> float:
    leaves = _leaves(outcomes)
    return sum(leaves) / len(leaves)


def _inner_forks(outcomes: Outcomes) -> list[list[Outcomes]]:
    """The forks at or below a point, but for those whose branches are all leaves."""
    if isinstance(outcomes, bool) or all(isinstance(branch, bool) for branch in outcomes):
        return []
    below = [fork for branch in outcomes for fork in _inner_forks(branch)]
    return [outcomes, *below] if len(outcomes) > 1 else below


def _share_if_pruned(root: Outcomes, fork: list[Outcomes]) -> float:
    """The root's share of successful leaves, if one fork kept only its best branch."""
    every, below, kept = _leaves(root), _leaves(fork), _leaves(max(fork, key=_share))
    return (sum(every) - sum(below) + sum(kept)) / (len(every) - len(below) + len(kept))
