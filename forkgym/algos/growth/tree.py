"""Tree-GRPO's growth rule, which forks between turns at random."""

from pydantic import Field

from forkgym.algos.growth.builder import PerTask, TreeBuilder, without_errors
from forkgym.core.concurrency import gather
from forkgym.core.tree import Episode, Turn


class RandomForks(PerTask):
    """Tree-GRPO (arXiv 2509.21240) forks each chain at random points between turns.

    Each round forks every chain's tree at points drawn with replacement from its start and the
    states between its turns. A task gets chains * (1 + rounds * width) episodes.
    """

    chains: int = Field(2, ge=1)
    """The episodes per task that are played before any forking. Each starts a tree of forks."""
    rounds: int = Field(1, ge=0)
    width: int = Field(2, ge=1)
    """Forks per chain and round."""
    keep: int = Field(0, ge=0)
    """How many episodes of each chain's tree to train on, drawn at random. 0 keeps all."""

    async def grow(self, builder: TreeBuilder) -> None:
        points: list[list[Turn | None]] = [[None] for _ in range(self.chains)]
        leaves: list[list[Episode]] = [[] for _ in range(self.chains)]
        for number in range(self.rounds + 1):
            draws = self.width if number else 1  # the first round plays the chains themselves
            picks = [
                (chain, point)
                for chain in range(self.chains)
                for point in builder.rng.choices(points[chain], k=draws)
            ]
            save = number < self.rounds
            played = await gather(builder.play(point, save=save) for _, point in picks)
            for (chain, _), episode in zip(picks, played, strict=True):
                if episode:
                    episode.last.marks["chain"] = chain
                    leaves[chain].append(episode)
                    passed = episode.last.lineage()[:-1]
                    points[chain] += [turn for turn in passed if turn not in points[chain]]
        for episodes in map(without_errors, leaves):
            surplus = max(0, len(episodes) - self.keep) if self.keep else 0
            for episode in builder.rng.sample(episodes, surplus):
                episode.last.dropped = "not drawn"
