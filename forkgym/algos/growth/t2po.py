"""T2PO's growth rule, which cuts idle thinking short and resamples turns that make no progress."""

import math
from dataclasses import dataclass, replace
from statistics import fmean
from typing import ClassVar

from pydantic import Field

from forkgym.algos.growth.builder import PerTask, TreeBuilder
from forkgym.algos.growth.uncertainty import MOST_CANDIDATES, candidates, entropy
from forkgym.core.concurrency import gather
from forkgym.core.protocols import Branch, Vocabulary
from forkgym.core.tree import Turn

_CLOSING = "\n</think>\n\n"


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
    steers_turns: ClassVar[bool] = True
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
    closing: str = Field(_CLOSING, min_length=1)
    """The text that is forced after a cut, to end the thinking. If this is left as it is, a model
    that has other markers than think tags gets its own."""

    async def grow(self, builder: TreeBuilder) -> None:
        await gather(self._play(builder) for _ in range(self.episodes))

    async def _play(self, builder: TreeBuilder) -> None:
        rollouts = builder.rollouts
        ranges = (_Range(), _Range())
        previous_score: float | None = None
        async with rollouts.branch(builder.root, tries=2 * (1 + self.resamples)) as branch:
            while not branch.done:
                for _ in range(1 + self.resamples):
                    turn = await self._sample(branch, ranges, rollouts.vocabulary)
                    signal, widened = self.signal(turn, ranges)
                    score = math.exp(fmean(map(math.log, signal))) if signal else None
                    if not self._is_stalled(score, previous_score):
                        break
                await branch.commit(turn)
                ranges = widened
                previous_score = score

    def _is_stalled(self, score: float | None, previous_score: float | None) -> bool:
        """Whether a turn's score is so near the previous turn's that the turn is sampled again."""
        if not score or not previous_score:
            return False
        return 0 < abs(score - previous_score) < self.min_change

    async def _sample(self, branch: Branch, ranges: Ranges, vocabulary: Vocabulary) -> Turn:
        turn = await branch.sample()
        if not (turn.message and turn.message.reasoning):
            return turn
        signal, _ = self.signal(turn, ranges)
        cut = self._idle_after(signal)
        before_cut = vocabulary.decode(turn.action_ids[:cut])
        whole = vocabulary.decode(turn.action_ids)
        layout = vocabulary.layout
        # A thought without an opening marker was opened by the prompt.
        has_opened = layout.opening in before_cut or layout.opening not in whole
        has_closed = any(marker in before_cut for marker in layout.closings.values())
        if not has_opened or has_closed or cut >= len(turn.action_ids):
            return turn
        closing = self.closing
        if closing == _CLOSING and layout.closing not in closing:
            closing = layout.joint("reasoning", "calls")  # after which the model may also answer
        return await branch.sample(prefix=(turn, cut), forced=closing)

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
        entropy_range, confidence_range = ranges
        share = self.entropy_share
        values = []
        for token in range(len(turn.action_ids)):
            top = candidates(turn, token, self.confidence_candidates)
            if not top:
                continue
            token_entropy = entropy(turn, token)
            confidence = -fmean(logprob for _, logprob in top)
            entropy_range = entropy_range.holding(token_entropy)
            confidence_range = confidence_range.holding(confidence)
            doubt = 1 - confidence_range.scale(confidence)
            value = share * entropy_range.scale(token_entropy) + (1 - share) * doubt
            values.append(max(1e-6, value))  # above 0, since a turn's score takes the logarithm
        return values, (entropy_range, confidence_range)
