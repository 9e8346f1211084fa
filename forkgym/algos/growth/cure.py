"""CURE's growth rule, which samples again from uncertain tokens to keep entropy up."""

import heapq
from typing import ClassVar

from pydantic import Field

from forkgym.algos.growth.builder import (
    PerTask,
    Position,
    TreeBuilder,
    drop_if_equal,
    own_positions,
    without_errors,
)
from forkgym.algos.growth.uncertainty import MOST_CANDIDATES, entropy
from forkgym.core.tree import Episode


class CUREGrowth(PerTask):
    """CURE's first stage (arXiv 2508.11016) forks each episode at one high-entropy token.

    A task gets chains * (1 + width) episodes. A group whose rewards are all equal is dropped.
    """

    top_logprobs: ClassVar[int] = MOST_CANDIDATES

    chains: int = Field(4, ge=1)
    """The episodes per task that are played from the start."""
    points: int = Field(20, ge=1)
    """A chain's fork point is drawn at random from this many of its highest-entropy tokens."""
    width: int = Field(3, ge=1)
    """The forks of each chain."""

    async def grow(self, builder: TreeBuilder) -> None:
        started = without_errors(await builder.start(self.chains))
        chains = [episode for episode in started if episode.turns]
        picks = [self._pick(chain, builder) for chain in chains]
        await builder.fork([at for at in picks for _ in range(self.width)], "regenerated")
        drop_if_equal(builder.tree, [episode.reward for episode in builder.tree.scored()])

    def _pick(self, episode: Episode, builder: TreeBuilder) -> Position:
        vocabulary = builder.rollouts.vocabulary

        def is_word(at: Position) -> bool:
            id = at.turn.action_ids[at.token]
            if id in vocabulary.special:
                return False
            without_spaces = "".join(vocabulary.decode([id]).split())
            return len(without_spaces) > 1

        words = filter(is_word, own_positions(episode)[1:])
        unsure = heapq.nlargest(self.points, words, key=lambda at: entropy(*at))
        return builder.rng.choice(unsure) if unsure else Position(episode.turns[0])
