"""FR3E's growth rule, which probes one episode at its most uncertain tokens."""

import heapq
from typing import ClassVar

from pydantic import Field

from forkgym.algos.growth.builder import PerTask, TreeBuilder, own_positions, without_errors
from forkgym.algos.growth.uncertainty import MOST_CANDIDATES, entropy


class FR3EGrowth(PerTask):
    """FR3E (arXiv 2507.07017) forks one base episode at its highest-entropy tokens."""

    top_logprobs: ClassVar[int] = MOST_CANDIDATES

    chains: int = Field(4, ge=1)
    """The episodes that are played from the start. The base episode is the first that succeeded, or
    else the one with the highest reward."""
    points: int = Field(4, ge=1)
    """How many of the base episode's tokens to fork at."""
    width: int = Field(4, ge=2)
    """The forks at each of these tokens."""

    async def grow(self, builder: TreeBuilder) -> None:
        if chains := without_errors(await builder.start(self.chains)):
            base = max(chains, key=lambda e: (e.solved, 0.0 if e.solved else e.reward))
            points = heapq.nlargest(self.points, own_positions(base), key=lambda at: entropy(*at))
            await builder.fork([at for at in points for _ in range(self.width)], "probe")
