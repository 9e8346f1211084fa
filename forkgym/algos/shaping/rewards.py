"""Shapers that add rewards, which only the credit rule sees."""

import logging
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Self

from pydantic import Field, model_validator

from forkgym.core.errors import UsageError
from forkgym.core.settings import Settings
from forkgym.core.tree import Tree, Turn

log = logging.getLogger(__name__)


class Overlong(Settings):
    """DAPO's overlong penalty (arXiv 2503.14476) rises over the last tokens before a limit."""

    limit: int | None = Field(None, ge=1)
    """The limit on an episode's action tokens. By default it is the most that the run's budgets
    allow. In that case the longest turn is charged in the same way over the last fifth of a turn's
    budget, and the larger of the two penalties applies. A reply that the context cuts off is
    charged as one at its budget."""
    buffer: int | None = Field(None, ge=1)
    """Over how many tokens before the limit the penalty rises. By default a fifth of the limit."""
    penalty: float = Field(1.0, gt=0)
    """The penalty at the limit. It rises linearly, and goes on rising past the limit."""

    @model_validator(mode="after")
    def _buffer_fits(self) -> Self:
        if self.limit and self.buffer and self.buffer > self.limit:
            raise ValueError("the buffer cannot be longer than the limit")
        return self

    def span(self, episode_tokens: int) -> tuple[float, float]:
        """How many tokens are free, and over how many more the penalty rises to `penalty`."""
        limit = self.limit or episode_tokens
        buffer = self.buffer or limit / 5
        return limit - buffer, buffer

    def pay(self, trees: Sequence[Tree], episode_tokens: int) -> dict[Turn, float]:
        """The negative reward of each overlong episode, on its last turn."""
        free, buffer = self.span(episode_tokens)
        paid = {}
        for tree in trees:
            turn_budget = None if self.limit else tree.meta.get("sampling", {}).get("max_tokens")
            for episode in tree.scored():
                if not episode.turns:
                    continue
                lengths = [len(turn.action_ids) for turn in episode.turns]
                share = (sum(lengths) - free) / buffer
                if turn_budget:
                    # One reply can end an episode long before the episode's own limit. Its share
                    # is 0 at four fifths of a turn's budget, and 1 at the whole budget.
                    share = max(share, 5 * max(lengths) / turn_budget - 4)
                    if episode.last.reason == "context" and lengths[-1]:
                        share = max(share, 1)  # in a small context, no reply reaches its budget
                if share > 0:
                    paid[episode.turns[-1]] = -self.penalty * share
        return paid


class StepScores(Settings):
    """Clip and Delta (arXiv 2410.15115) pays step scores so that more steps earn no more.

    A step is a turn. Where episodes fork after a turn, it is paid the mean of what each
    continuation would pay it.
    """

    detail: str = "step_score"
    """The key of a turn's `details` that holds its score. A turn without one scores 0."""
    clip: bool = True
    """Whether to replace each score by min(score - `threshold`, 0)."""
    threshold: float = 0.5
    delta: bool = True
    """Whether to pay a turn its score minus the next turn's. The last turn's score counts as 0."""
    weight: float = Field(1.0, gt=0)

    def pay(self, trees: Sequence[Tree], episode_tokens: int) -> dict[Turn, float]:
        """Each turn's further reward: its score after Clip and Delta, times `weight`."""
        ways: defaultdict[Turn, dict[Turn | None, float]] = defaultdict(dict)
        episodes = [episode for tree in trees for episode in tree.scored() if episode.turns]
        for episode in episodes:
            turns = episode.turns
            scores = [self._score(turn) for turn in turns]
            if self.delta:
                scores[-1] = 0.0
                next_scores = [*scores[1:], 0.0]
                scores = [now - later for now, later in zip(scores, next_scores, strict=True)]
            for turn, following, score in zip(turns, [*turns[1:], None], scores, strict=True):
                ways[turn][following] = score
        if ways and not any(self.detail in turn.details for turn in ways):
            log.warning("Warning: no turn of this step has the detail %r to pay.", self.detail)
            return {}
        return {turn: self.weight * statistics.fmean(own.values()) for turn, own in ways.items()}

    def _score(self, turn: Turn) -> float:
        score = turn.details.get(self.detail, 0.0)
        if not isinstance(score, int | float):
            raise UsageError(f"The step score {self.detail!r} must be a number, not {score!r:.80}.")
        return min(score - self.threshold, 0.0) if self.clip else score
