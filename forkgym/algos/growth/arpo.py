"""ARPO's growth rule, which forks after tool results, more readily where entropy has risen."""

import math
from typing import ClassVar, Self

from pydantic import Field, model_validator

from forkgym.algos.growth.builder import PerTask, Position, TreeBuilder
from forkgym.algos.growth.uncertainty import entropy
from forkgym.core.tree import Episode, Turn

_TOKENS = 20


class ARPOGrowth(PerTask):
    """ARPO (arXiv 2507.19849) may fork each live episode once after every turn.

    The authors step all episodes together. Whether an episode forks depends only on its past, so
    here the episodes are played to their end first, and their turns are then visited in the
    authors' order.
    """

    top_logprobs: ClassVar[int] = 10

    episodes: int = Field(16, ge=1)
    """The episodes per task, forks included. If too few fork, more start from the root."""
    chains: int = Field(8, ge=1)
    """How many of the episodes start together at the root."""
    chance: float = Field(0.5, ge=0, le=1)
    """The chance of a fork where uncertainty has not changed."""
    entropy_weight: float = 0.2
    """How much a rise in uncertainty adds to the chance of a fork. The rise is measured from the
    episode's first turn that it did not inherit."""

    @model_validator(mode="after")
    def _chains_fit(self) -> Self:
        if self.chains > self.episodes:
            raise ValueError("chains are among the episodes, so there cannot be more of them")
        return self

    async def grow(self, builder: TreeBuilder) -> None:
        scale = math.log(builder.rollouts.vocabulary.size)
        left = self.episodes
        starting = self.chains
        while left:
            started = await builder.start(starting)
            if not started:
                return  # the token budget is spent
            left = await self._fork_turn_by_turn(builder, started, left - starting, scale)
            starting = 1

    async def _fork_turn_by_turn(
        self, builder: TreeBuilder, started: list[Episode], left: int, scale: float
    ) -> int:
        """Fork these episodes and their forks at most `left` times. Returns the forks left over."""
        # Each episode goes with the index of its first turn that it did not inherit.
        live = [(episode, 0) for episode in started]
        depth = 0
        while left:
            live = [(episode, first) for episode, first in live if len(episode.turns) > depth + 1]
            if not live:
                break
            forking = [
                episode
                for episode, first in live
                if self._should_fork(episode.turns[depth], episode.turns[first], scale, builder)
            ]
            forking = forking[:left]
            left -= len(forking)
            depth += 1
            points = [Position(episode.turns[depth]) for episode in forking]
            forks = await builder.fork(points, "uncertain", save=left > 0)
            live += [(fork, depth) for fork in forks]
        return left

    def _should_fork(self, turn: Turn, first: Turn, scale: float, builder: TreeBuilder) -> bool:
        """Draw whether to fork after `turn`, by how much uncertainty has risen since `first`."""
        rise = (self._uncertainty(turn) - self._uncertainty(first)) / scale
        return builder.rng.random() - self.entropy_weight * rise <= self.chance

    def _uncertainty(self, turn: Turn) -> float:
        """A turn's uncertainty: the summed entropy of its first `_TOKENS` tokens."""
        tokens = range(min(_TOKENS, len(turn.action_ids)))
        return sum(entropy(turn, token, self.top_logprobs) for token in tokens)
