"""TreeRL's growth rule, which forks at surprising tokens."""

import heapq
import itertools
from collections.abc import Iterator

from pydantic import Field

from forkgym.algos.growth.builder import (
    PerTask,
    Position,
    TreeBuilder,
    own_positions,
    without_errors,
)
from forkgym.core.concurrency import gather
from forkgym.core.protocols import Vocabulary
from forkgym.core.tree import Episode


class TreeRLGrowth(PerTask):
    """TreeRL's EPTree (arXiv 2506.11902) forks each chain at its least likely tokens.

    A task gets chains * (1 + rounds * points * width) episodes.
    """

    chains: int = Field(6, ge=1)
    """The episodes per task that are played from the start."""
    rounds: int = Field(1, ge=0)
    points: int = Field(2, ge=1)
    """How many tokens to fork at, per chain and round. The least probable are chosen."""
    width: int = Field(2, ge=1)
    """The forks at each of these tokens."""
    keep: int = Field(16, ge=1)
    """How many of a task's episodes to train on, drawn at random. If any episode succeeded, at
    least one success is among them."""
    closing_words: tuple[str, ...] = ("answer", "conclusion")
    """A turn is not forked after a token that holds one of these."""

    async def grow(self, builder: TreeBuilder) -> None:
        chains = [[episode] for episode in await builder.start(self.chains)]
        taken: set[Position] = set()
        for number in range(1, self.rounds + 1):
            picks = [self._pick(chain, taken, builder.rollouts.vocabulary) for chain in chains]
            taken.update(*picks)
            save = number < self.rounds
            forks = await gather(
                builder.fork(at * self.width, "surprise", save=save) for at in picks
            )
            chains = [chain + new for chain, new in zip(chains, forks, strict=True)]
        episodes = without_errors(itertools.chain(*chains))
        builder.rng.shuffle(episodes)
        if solved := [episode for episode in episodes if episode.solved]:
            first = builder.rng.choice(solved)
            episodes.sort(key=lambda episode: episode is not first)
        for episode in episodes[self.keep :]:
            episode.last.dropped = "not drawn"

    def _pick(
        self, chain: list[Episode], taken: set[Position], vocabulary: Vocabulary
    ) -> list[Position]:
        free = (
            at
            for e in without_errors(chain)
            for at in self._eligible(e, vocabulary)
            if at not in taken
        )
        return heapq.nsmallest(self.points, free, key=lambda at: at.turn.logprobs[at.token] or 0.0)

    def _eligible(self, episode: Episode, vocabulary: Vocabulary) -> Iterator[Position]:
        closed = None
        for number, at in enumerate(own_positions(episode)):
            if at.turn is not closed:
                if number:
                    yield at
                word = vocabulary.decode([at.turn.action_ids[at.token]]).lower()
                if any(closing in word for closing in self.closing_words):
                    closed = at.turn
