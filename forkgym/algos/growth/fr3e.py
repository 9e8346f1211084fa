"""Probes one episode at its most uncertain tokens."""

import heapq
from typing import ClassVar

from pydantic import Field

from forkgym.algos.growth.shoots import PerTask, Shoots, own_positions, sound
from forkgym.algos.growth.uncertainty import MOST_CANDIDATES, entropy


class FR3EGrowth(PerTask):
    """FR3E's growth (arXiv 2507.07017): `width` completions from each of `points` prefixes."""

    top_logprobs: ClassVar[int] = MOST_CANDIDATES

    chains: int = Field(4, ge=1)
    """Episodes to choose the base from: the first success, or else the best rewarded."""
    points: int = Field(4, ge=1)
    width: int = Field(4, ge=2)

    async def grow(self, shoots: Shoots) -> None:
        if chains := sound(await shoots.start(self.chains)):
            base = max(chains, key=lambda e: (e.solved, 0.0 if e.solved else e.reward))
            points = heapq.nlargest(self.points, own_positions(base), key=lambda at: entropy(*at))
            await shoots.fork([at for at in points for _ in range(self.width)], "probe")
