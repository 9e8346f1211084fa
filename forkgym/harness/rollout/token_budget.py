"""A tree's budget in sampled tokens."""

import asyncio
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from forkgym.core.episode_clock import EpisodeTime


@dataclass
class Claim:
    """The share of a tree's token budget that one episode or reflection asks for."""

    tokens: int
    """At first the most tokens that the holder can sample, and at its end how many it did."""
    granted: bool = False
    settled: asyncio.Event = field(default_factory=asyncio.Event)


class TokenBudget:
    """A tree's token budget. It grants a claim if the earlier ones add up to less than the budget.

    No episode is cut short, which would bias rewards, so the last one may overrun the budget. A
    claim waits only while the answer depends on earlier episodes that are still running. So timing
    changes no answer.
    """

    def __init__(self, budget: int | None) -> None:
        self._budget = budget
        self._claims: list[Claim] = []

    @asynccontextmanager
    async def claim(self, most: int) -> AsyncIterator[Claim]:
        """Ask to sample up to `most` tokens. The claim that is yielded says if it is `granted`."""
        if self._budget is None:
            yield Claim(most, granted=True)
            return
        earlier = self._claims[:]
        claim = Claim(most)
        self._claims.append(claim)
        try:
            claim.granted = await _come_to_less(earlier, self._budget)
            yield claim
        finally:
            if not claim.granted:
                claim.tokens = 0
            claim.settled.set()


async def _come_to_less(claims: list[Claim], budget: int) -> bool:
    while sum(claim.tokens for claim in claims) >= budget:
        if sum(claim.tokens for claim in claims if claim.settled.is_set()) >= budget:
            return False
        running = next(claim for claim in claims if not claim.settled.is_set())
        await running.settled.wait()
    return True


@dataclass
class TokenUsage:
    """What some rollouts have spent so far, whether or not they will be finished."""

    tokens: int = 0
    oldest: float = math.inf
    """The earliest version of the weights that sampled any of the tokens."""
    times: list[EpisodeTime] = field(default_factory=list)
    """Where the time of each ended episode went, if the rollouts are `timed`."""

    def add(self, tokens: int, versions: Sequence[int]) -> None:
        """Count new tokens. `versions` ends with the version of the weights that sampled each."""
        self.tokens += tokens
        self.oldest = min([self.oldest, *versions[max(0, len(versions) - tokens) :]])
