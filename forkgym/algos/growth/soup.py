"""SOUP: some episodes begin as an earlier policy's did, and the current policy ends them."""

import logging
import random
from collections.abc import Sequence
from typing import ClassVar, Self

from pydantic import Field, PrivateAttr, model_validator

from forkgym.algos.growth.flat import play_out
from forkgym.core.concurrency import gather
from forkgym.core.protocols import Node, Rollouts
from forkgym.core.settings import Settings
from forkgym.core.task import Task
from forkgym.core.tree import Episode, Tree

log = logging.getLogger(__name__)


class SOUP(Settings):
    """SOUP mixes two policies in one episode, which is trained on with a ratio for each token.

    The stored episode is drawn without regard to its reward. The shares are ours.
    """

    forks: ClassVar[bool] = False
    needs: ClassVar[tuple[str, ...]] = ("store", "stale_tokens")

    episodes: int = Field(8, ge=2)
    mixed: int = Field(2, ge=1)
    """How many of the `episodes` begin with a stored episode's turns, if the task has any."""
    prefix: float = Field(0.5, gt=0, lt=1)
    """The share of a stored episode's turns that is played again, rounded down."""
    window: int = Field(8, ge=1)
    """The most steps that may have passed since the stored episode was played."""

    _step: int = PrivateAttr(1)
    _has_warned: bool = PrivateAttr(False)

    @model_validator(mode="after")
    def _some_are_plain(self) -> Self:
        if self.mixed >= self.episodes:
            raise ValueError("mixed must be less than episodes, since only plain ones are scored")
        return self

    def begin_step(self, step: int, steps: int) -> None:
        self._step = step

    async def __call__(self, tasks: Sequence[Task], rollouts: Rollouts) -> list[Tree]:
        roots = [rollouts.plant(task) for task in tasks]
        replayed = await gather(self._grow(root, rollouts) for root in roots)
        tried = [count for counts in replayed for count in counts]
        if tried and not any(tried) and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Warning: the growth rule 'soup' could play no stored turn again. It needs "
                "episodes of several turns, and tasks that begin alike each time."
            )
        return [root.tree for root in roots]

    async def _grow(self, root: Node, rollouts: Rollouts) -> list[int]:
        """Play a task's group, and return how many turns each mixed episode took over."""
        recent = [
            episode
            for tree in rollouts.stored(root.tree.task)
            if self._step - tree.meta["step"] <= self.window
            for episode in tree.own()
            if not episode.forked  # or a prefix would be handed on, and grow older than `window`
        ]
        drawn = random.Random(root.seed).sample(recent, min(self.mixed, len(recent)))
        plain = [play_out(rollouts, root) for _ in range(self.episodes - len(drawn))]
        mixed = [self._play_on(episode, root, rollouts) for episode in drawn]
        results = await gather([*plain, *mixed])
        return [count for count in results if count is not None]

    async def _play_on(self, earlier: Episode, root: Node, rollouts: Rollouts) -> int:
        async with rollouts.branch(root) as branch:
            count = await branch.replay(earlier.turns[: int(self.prefix * len(earlier.turns))])
            await branch.finish()
        return count
