"""Probes, which ask how likely the model would be to give a certain answer if it stopped now."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from forkgym.core.task import Task
from forkgym.core.tree import Turn

LEAD = "Answer: "
"""What a probed reply says just before the answer, unless a part is given another `lead`."""


class Probe(NamedTuple):
    """A text to score as the model's reply, at one point of an episode."""

    turn: Turn
    where: Literal["before", "answer", "after"]
    """`before`: in place of the turn's whole reply. `answer`: in place of the last line of its
    text, with its reasoning kept. `after`: as the next reply, once the observation has come."""
    text: str
    lead: str = LEAD


class Chances(NamedTuple):
    """What the model makes of each token of a probe's text, at the sampling temperature."""

    logprobs: list[float]
    entropies: list[float]
    """The entropy of the whole next-token distribution at each token's place."""

    @property
    def mean_probability(self) -> float:
        return statistics.fmean(map(math.exp, self.logprobs))


class SpareToken(NamedTuple):
    """A token that the model never uses, placed just after the end of a reply."""

    turn: Turn
    """A stand-in turn whose one action id is the token. A `Path` may train it."""
    logprob: float


class Prober(Protocol):
    """Scores given texts under the current weights, without sampling and without a gradient.

    A credit rule, or a shaper's `pay`, gets one as its last argument by listing `prober` in its
    `needs`.

    Example:
        answer = prober.answer(tree.task)
        found = prober.chances([Probe(turn, "after", answer) for turn in episode.turns[:-1]])
    """

    def answer(self, task: Task, field: str | None = None) -> str:
        """A task's reference answer: its `field`, or else what the environment's `answer` gives.

        Raises:
            UsageError: If there is no such field or function, or the answer is empty.
        """

    def chances(self, probes: Sequence[Probe]) -> dict[Probe, Chances]:
        """Score the probes in one packed pass, in which they share their prefixes.

        Give a whole batch's probes in one call, since each call computes their contexts anew.

        Returns:
            The chances of each probe, except those that do not fit the model's context.
        """

    def spare_tokens(
        self, turns: Sequence[Turn], token: str | None = None
    ) -> dict[Turn, SpareToken]:
        """Score an unused token after each turn's reply, except where the context is full.

        Args:
            turns: The turns whose replies the token follows.
            token: By default the last special token that is no stop and not in the chat template.

        Raises:
            UsageError: If there is no such token.
        """

    def reply_logprobs(self, turns: Sequence[Turn]) -> dict[Turn, float]:
        """The log-probability of each turn's whole reply in its own context, whoever wrote it."""

    def report(self, **metrics: float) -> None:
        """Add figures to the step's metrics."""
