"""Helpers for growth rules that fork. `TreeBuilder` grows a tree, and `PerTask` is their base."""

import math
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from forkgym.core.concurrency import gather
from forkgym.core.messages import Message
from forkgym.core.protocols import Node, Rollouts
from forkgym.core.settings import Settings
from forkgym.core.task import Task
from forkgym.core.tree import UNREPEATABLE, Episode, Tree, Turn

T = TypeVar("T")


class Position(NamedTuple):
    """A place to fork at: just before the action token of `turn` whose index is `token`."""

    turn: Turn
    token: int = 0


class TreeBuilder:
    """One task's growing tree, with the saved points from which it can fork.

    `start` and `fork` return the episodes that they played. An episode that the token budget
    refused is missing from the list.
    """

    def __init__(self, task: Task, rollouts: Rollouts) -> None:
        self.rollouts = rollouts
        self.root = rollouts.plant(task)
        self.tree = self.root.tree
        self.rng = random.Random(self.root.seed)
        self.nodes: dict[Turn | None, Node] = {None: self.root}
        """The saved points, each by the turn that led to it. `None` is the root."""

    async def start(self, count: int, *, save: bool = True) -> list[Episode]:
        """Play `count` independent episodes from the root. Only with `save` can they fork later."""
        played = await gather(self.play(None, save=save) for _ in range(count))
        return [episode for episode in played if episode]

    async def fork(
        self, positions: Iterable[Position], origin: str, *, save: bool = False, blind: bool = False
    ) -> list[Episode]:
        """Play one episode from each position. The other arguments are as in `play`."""
        played = await gather(
            self.play(at.turn.parent, origin, prefix=at, save=save, blind=blind) for at in positions
        )
        return [episode for episode in played if episode]

    async def play(
        self,
        after: Turn | None,
        origin: str | None = None,
        *,
        prefix: Position | None = None,
        advice: Sequence[Message] = (),
        save: bool = False,
        blind: bool = False,
    ) -> Episode | None:
        """Play one episode from the saved point after the turn `after`, or from the root if None.

        Its first new turn reuses the action tokens before `prefix`, and is shown the `advice`. With
        `save`, the point after each turn is kept for later forks. `origin` and `blind` are recorded
        on the fork: see `Turn`. Returns None if no turn was added, as when the token budget is
        spent.
        """
        async with self.rollouts.branch(self.nodes[after], origin, blind=blind) as branch:
            while not branch.done:
                reused = prefix if prefix and prefix.token else None
                await branch.commit(await branch.sample(prefix=reused, advice=advice))
                prefix, advice = None, ()
                if save and not branch.done:
                    self.nodes[branch.last] = await branch.save()
            last = branch.last
        return Episode.ending_at(last) if last and last is not after else None

    async def drop_if_luck(self, success: Episode) -> None:
        """Drop the tree unless a success repeats from a new reset. One of many may be luck."""
        if not await self.rollouts.repeats(self.root, success):
            for root in self.tree.roots:
                root.dropped = UNREPEATABLE


class PerTask(Settings):
    """The base of growth rules that grow each task's tree independently of the other tasks'."""

    async def __call__(self, tasks: Sequence[Task], rollouts: Rollouts) -> list[Tree]:
        builders = [TreeBuilder(task, rollouts) for task in tasks]
        await gather(map(self.grow, builders))
        return [builder.tree for builder in builders]

    async def grow(self, builder: TreeBuilder) -> None:
        """Play one task's episodes, with the methods of `builder`. A subclass implements this."""
        raise NotImplementedError


def without_errors(episodes: Iterable[Episode]) -> list[Episode]:
    """The episodes that did not end in an error."""
    return [episode for episode in episodes if episode.last.error is None]


def own_positions(episode: Episode) -> list[Position]:
    """The position before each token that this episode sampled, and did not inherit or force."""
    every = [Position(turn, k) for turn in episode.turns for k in range(len(turn.action_ids))]
    return [at for at in every[episode.inherited :] if at.turn.logprobs[at.token] is not None]


def first_best(scores: Mapping[T, float]) -> T:
    """The first key whose score is the highest, to within rounding.

    The scores of equal tokens differ in their last digits with how they were batched, so an exact
    maximum would depend on timing.
    """
    top = max(scores.values())
    return next(k for k, v in scores.items() if math.isclose(v, top, rel_tol=1e-4, abs_tol=1e-6))


def drop_if_equal(tree: Tree, outcomes: Sequence[float]) -> None:
    """Drop a tree from training if its outcomes are all equal, since it then teaches nothing.

    A group of one episode is kept, as in DAPO.
    """
    if len(outcomes) > 1 and max(outcomes) - min(outcomes) < 1e-9:
        for root in tree.roots:
            root.dropped = "equal outcomes"
