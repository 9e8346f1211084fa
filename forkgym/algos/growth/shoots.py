"""What the forking rules share: a tree whose points are kept, so that it can fork at any."""

import math
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from forkgym.core.concurrency import gather
from forkgym.core.messages import Message
from forkgym.core.protocols import Node, Rollouts
from forkgym.core.settings import Settings
from forkgym.core.task import Task
from forkgym.core.tree import Episode, Tree, Turn

T = TypeVar("T")


class Position(NamedTuple):
    """Just before one of a turn's action tokens."""

    turn: Turn
    token: int = 0


class Shoots:
    """Each move gives the episodes that it played; those that the budget refused are missing."""

    def __init__(self, task: Task, rollouts: Rollouts) -> None:
        self.rollouts = rollouts
        self.root = rollouts.plant(task)
        self.tree = self.root.tree
        self.rng = random.Random(self.root.seed)
        self.nodes: dict[Turn | None, Node] = {None: self.root}
        """By the turn that led there."""

    async def start(self, count: int, *, save: bool = True) -> list[Episode]:
        """Independent episodes from the root. Only with `save` can they be forked."""
        played = await gather(self.play(None, save=save) for _ in range(count))
        return [episode for episode in played if episode]

    async def fork(
        self, positions: Iterable[Position], origin: str, *, save: bool = False, blind: bool = False
    ) -> list[Episode]:
        """One episode from each position."""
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
        async with self.rollouts.branch(self.nodes[after], origin, blind=blind) as branch:
            while not branch.done:
                reused = prefix if prefix and prefix.token else None
                await branch.commit(await branch.sample(prefix=reused, advice=advice))
                prefix, advice = None, ()
                if save and not branch.done:
                    self.nodes[branch.last] = await branch.save()
            last = branch.last
        return Episode.ending_at(last) if last and last is not after else None


class PerTask(Settings):
    """A rule that grows each task's tree by itself."""

    async def __call__(self, tasks: Sequence[Task], rollouts: Rollouts) -> list[Tree]:
        growing = [Shoots(task, rollouts) for task in tasks]
        await gather(map(self.grow, growing))
        return [shoots.tree for shoots in growing]

    async def grow(self, shoots: Shoots) -> None:
        raise NotImplementedError


def sound(episodes: Iterable[Episode]) -> list[Episode]:
    """Those that did not end in an error."""
    return [episode for episode in episodes if episode.last.error is None]


def own_positions(episode: Episode) -> list[Position]:
    """Before each token that was sampled for this episode, and not inherited or forced."""
    every = [Position(turn, k) for turn in episode.turns for k in range(len(turn.action_ids))]
    return [at for at in every[episode.inherited :] if at.turn.logprobs[at.token] is not None]


def first_best(scores: Mapping[T, float]) -> T:
    """Equal tokens' scores differ in their last digits by how they were batched, so by timing."""
    top = max(scores.values())
    return next(k for k, v in scores.items() if math.isclose(v, top, rel_tol=1e-4, abs_tol=1e-6))


def drop_if_equal(tree: Tree, outcomes: Sequence[float]) -> None:
    """A group without a difference teaches nothing. A group of one is kept, as in DAPO."""
    if len(outcomes) > 1 and max(outcomes) - min(outcomes) < 1e-9:
        for root in tree.roots:
            root.dropped = "equal outcomes"
