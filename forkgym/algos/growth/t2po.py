"""T2PO's growth rule, which cuts idle thinking short and resamples turns that make no progress."""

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
    """The least and greatest values seen so far, for min-max scaling."""

    low: float = math.inf
    high: float = -math.inf

    def holding(self, value: float) -> "_Range":
        return replace(self, low=min(self.low, value), high=max(self.high, value))

    def scale(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low) if self.high > self.low else 0.0


Ranges = tuple[_Range, _Range]
"""The ranges of the tokens' entropy and of their confidence, over the episode so far."""


class T2POGrowth(PerTask):
    """T2PO (arXiv 2605.02178) cuts idle thinking short, and resamples turns without progress.

    Both decisions read `signal`, a measure of uncertainty at each token. The environment never sees
    a discarded reply. A reply is sampled whole and then cut, since a server cannot be stopped at a
    token.
    """

    forks: ClassVar[bool] = False
    top_logprobs: ClassVar[int] = MOST_CANDIDATES

    episodes: int = Field(8, ge=1)
    resamples: int = Field(2, ge=0)
    """The most times that one turn is sampled again."""
    min_change: float = Field(0.3, ge=0)
    """A turn is sampled again if its score differs from the previous turn's by less than this, but
    not by exactly 0. The score is the geometric mean of the turn's signal."""
    entropy_share: float = Field(0.5, ge=0, le=1)
    """The weight of entropy in the signal. Lack of confidence has the remaining weight."""
    confidence_candidates: int = Field(5, ge=1, le=MOST_CANDIDATES)
    """Confidence is minus the mean log-probability of this many of the likeliest tokens."""
    window: int = Field(8, ge=1)
    idle_below: float = Field(0.01, ge=0)
    """Thinking is idle once the signal's mean change per token, over the last `window` tokens, is
    below this."""
    min_thinking: int = Field(16, ge=1)
    """The tokens that a reply may have before its thinking can count as idle."""
    max_thinking: int = Field(450, ge=1)
    """Thinking is cut after this many tokens of the reply, idle or not."""
    closing: str = Field(f"\n{_CLOSE}\n\n", min_length=1)
    """The text that is forced after a cut, to end the thinking."""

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
        """The uncertainty at each sampled token, and the `ranges` widened to hold this turn.

        It is a weighted mean of the entropy and 1 minus the confidence, after each of the two is
        scaled to [0, 1] by its range so far.
        """
        values, (spreads, confidences) = [], ranges
        for token in range(len(turn.action_ids)):
            if top := candidates(turn, token, self.confidence_candidates):
                spread, confidence = entropy(turn, token), -fmean(logprob for _, logprob in top)
                spreads, confidences = spreads.holding(spread), confidences.holding(confidence)
                doubt = 1 - confidences.scale(confidence)
                share = self.entropy_share
                values.append(max(1e-6, share * spreads.scale(spread) + (1 - share) * doubt))
        return values, (spreads, confidences)
