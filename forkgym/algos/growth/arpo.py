"""ARPO's growth rule, which forks after tool results, more readily where entropy has risen."""

import math
from typing import ClassVar, Self

from pydantic import Field, model_validator

from forkgym.algos.growth.shoots import PerTask, Position, Shoots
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

    async def grow(self, shoots: Shoots) -> None:
        scale = math.log(shoots.rollouts.vocabulary.size)
        left, starting = self.episodes, self.chains
        while left and (started := await shoots.start(starting)):
            left, starting, depth = left - starting, 1, 0
            live = [(episode, 0) for episode in started]  # each with its first own turn
            while left and (live := [(e, own) for e, own in live if len(e.turns) > depth + 1]):
                forking = [e for e, own in live if self._forks(e, own, depth, scale, shoots)][:left]
                depth, left = depth + 1, left - len(forking)
                points = [Position(episode.turns[depth]) for episode in forking]
                live += [(e, depth) for e in await shoots.fork(points, "uncertain", save=left > 0)]

    def _forks(self, episode: Episode, own: int, depth: int, scale: float, shoots: Shoots) -> bool:
        rise = (self._unsure(episode.turns[depth]) - self._unsure(episode.turns[own])) / scale
        return shoots.rng.random() - self.entropy_weight * rise <= self.chance

    def _unsure(self, turn: Turn) -> float:
        """A turn's uncertainty: the summed entropy of its first `_TOKENS` tokens."""
        tokens = range(min(_TOKENS, len(turn.action_ids)))
        return sum(entropy(turn, token, self.top_logprobs) for token in tokens)
