"""Cuts idle thinking short, and samples again where a turn makes no progress."""

import math
from dataclasses import dataclass, replace
from statistics import fmean
from typing import ClassVar

from pydantic import Field

from forkgym.algos.growth.shoots import PerTask, Shoots
from forkgym.algos.growth.uncertainty import MOST_CANDIDATES, candidates, entropy
from forkgym.core.concurrency import gather
from forkgym.core.protocols import Branch, Vocabulary
from forkgym.core.tree import Turn

_OPEN, _CLOSE = "<think>", "</think>"


@dataclass(frozen=True)
class _Range:
    low: float = math.inf
    high: float = -math.inf

    def holding(self, value: float) -> "_Range":
        return replace(self, low=min(self.low, value), high=max(self.high, value))

    def scale(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low) if self.high > self.low else 0.0


Ranges = tuple[_Range, _Range]
"""Of the entropy and the confidence, over the episode so far."""


class T2POGrowth(PerTask):
    """T2PO's sampling (arXiv 2605.02178). The environment never sees a discarded reply.

    A reply is sampled whole and then cut, since a server cannot be stopped at a token.
    """

    forks: ClassVar[bool] = False
    top_logprobs: ClassVar[int] = MOST_CANDIDATES

    episodes: int = Field(8, ge=1)
    resamples: int = Field(2, ge=0)
    min_change: float = Field(0.3, ge=0)
    """A turn whose score is nearer than this to the last turn's is sampled again."""
    entropy_share: float = Field(0.5, ge=0, le=1)
    confidence_candidates: int = Field(5, ge=1, le=MOST_CANDIDATES)
    window: int = Field(8, ge=1)
    idle_below: float = Field(0.01, ge=0)
    """Thinking is idle once the signal moves less than this a token, over the window."""
    min_thinking: int = Field(16, ge=1)
    max_thinking: int = Field(450, ge=1)
    closing: str = Field(f"\n{_CLOSE}\n\n", min_length=1)
    """The text that ends a thought."""

    async def grow(self, shoots: Shoots) -> None:
        await gather(self._play(shoots) for _ in range(self.episodes))

    async def _play(self, shoots: Shoots) -> None:
        rollouts, ranges, before = shoots.rollouts, (_Range(), _Range()), None
        async with rollouts.branch(shoots.root, tries=2 * (1 + self.resamples)) as branch:
            while not branch.done:
                for _ in range(1 + self.resamples):
                    turn = await self._sample(branch, ranges, rollouts.vocabulary)
                    signal, widened = self.signal(turn, ranges)
                    score = math.exp(fmean(map(math.log, signal))) if signal else None
                    if not (score and before and 0 < abs(score - before) < self.min_change):
                        break
                await branch.commit(turn)
                ranges, before = widened, score

    async def _sample(self, branch: Branch, ranges: Ranges, vocabulary: Vocabulary) -> Turn:
        turn = await branch.sample()
        if not (turn.message and turn.message.reasoning):
            return turn
        cut = self._idle_after(self.signal(turn, ranges)[0])
        said, whole = vocabulary.decode(turn.action_ids[:cut]), vocabulary.decode(turn.action_ids)
        # A thought without an opening tag was opened by the prompt.
        thinking = _CLOSE not in said and (_OPEN in said or _OPEN not in whole)
        if not thinking or cut >= len(turn.action_ids):
            return turn
        return await branch.sample(prefix=(turn, cut), forced=self.closing)

    def _idle_after(self, signal: list[float]) -> int:
        for count in range(max(self.min_thinking, self.window + 1), len(signal) + 1):
            moves = (abs(signal[k] - signal[k - 1]) for k in range(count - self.window, count))
            if count >= self.max_thinking or fmean(moves) < self.idle_below:
                return min(count, self.max_thinking)
        return self.max_thinking

    def signal(
        self, turn: Turn, ranges: Ranges = (_Range(), _Range())
    ) -> tuple[list[float], Ranges]:
        """One value for each sampled token, and the ranges with this turn in them."""
        values, (spreads, confidences) = [], ranges
        for token in range(len(turn.action_ids)):
            if top := candidates(turn, token, self.confidence_candidates):
                spread, confidence = entropy(turn, token), -fmean(logprob for _, logprob in top)
                spreads, confidences = spreads.holding(spread), confidences.holding(confidence)
                doubt = 1 - confidences.scale(confidence)
                share = self.entropy_share
                values.append(max(1e-6, share * spreads.scale(spread) + (1 - share) * doubt))
        return values, (spreads, confidences)
