"""RLPR's shaper, which pays for making the reference answer more likely."""

import statistics
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import Field, PrivateAttr

from forkgym.core.probes import LEAD, Probe, Prober
from forkgym.core.settings import Settings
from forkgym.core.tree import Episode, Tree, Turn

_ROUNDING = 1e-6
"""A deviation below this comes from how probes were packed, and not from the episodes."""


class RLPR(Settings):
    """RLPR (arXiv 2506.18254) pays the rise in the reference's mean token probability.

    The reference is scored in place of an episode's answer, and again before its first turn. A
    group whose amounts hardly differ is paid nothing, since standardising would blow their noise
    up to full size. The amounts are added to any rewards of the environment.
    """

    needs: ClassVar[tuple[str, ...]] = ("prober", "answer")

    answer_field: str | None = None
    """The task's field with the reference answer. By default the environment's `answer` is used."""
    lead: str = LEAD
    weight: float = Field(0.9, gt=0)
    threshold: float = Field(0.5, ge=0)
    """A group is paid only if its deviation reaches this share of the running mean deviation."""
    decay: float = Field(0.99, ge=0, le=1)
    """How much of that running mean each step keeps."""

    _usual_deviation: float | None = PrivateAttr(None)

    def pay(self, trees: Sequence[Tree], episode_tokens: int, prober: Prober) -> dict[Turn, float]:
        """The further reward of each episode that ended with an answer, on its last turn."""
        groups = self._amounts(trees, prober)
        deviations = [statistics.stdev(group.values()) for group in groups if len(group) > 1]
        self._follow(deviations)
        least = max(self.threshold * (self._usual_deviation or 0.0), _ROUNDING)
        paid: dict[Turn, float] = {}
        for group in groups:
            if len(group) == 1 or statistics.stdev(group.values()) >= least:
                paid |= group
        if amounts := [amount for group in groups for amount in group.values()]:
            prober.report(
                probability_reward=statistics.fmean(amounts),
                probability_paid_share=len(paid) / len(amounts),
            )
        return {turn: amount for turn, amount in paid.items() if amount}

    def _amounts(self, trees: Sequence[Tree], prober: Prober) -> list[dict[Turn, float]]:
        """For each tree with a scored episode, what its episodes have earned, by their leaves."""
        episodes = [tree.scored() for tree in trees]
        pairs: dict[Turn, tuple[Probe, Probe]] = {}
        for tree, own in zip(trees, episodes, strict=True):
            answer = prober.answer(tree.task, self.answer_field)
            for episode in filter(_has_answered, own):
                start = Probe(episode.turns[0], "before", answer, self.lead)
                pairs[episode.last] = (start, Probe(episode.last, "answer", answer, self.lead))
        found = prober.chances([probe for pair in pairs.values() for probe in pair])
        gains = {
            leaf: found[end].mean_probability - found[start].mean_probability
            for leaf, (start, end) in pairs.items()
            if start in found and end in found
        }
        return [
            {episode.last: self.weight * max(0.0, gains.get(episode.last, 0.0)) for episode in own}
            for own in episodes
            if own
        ]

    def _follow(self, deviations: Sequence[float]) -> None:
        if not deviations:
            return
        latest = statistics.fmean(deviations)
        usual = latest if self._usual_deviation is None else self._usual_deviation
        self._usual_deviation = self.decay * usual + (1 - self.decay) * latest

    def state_dict(self) -> dict[str, Any]:
        return {"usual_deviation": self._usual_deviation}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._usual_deviation = state["usual_deviation"]


def _has_answered(episode: Episode) -> bool:
    """An episode that ran out of turns or tokens is not paid, or never answering would pay too."""
    return episode.last.terminated and episode.last.message is not None and not episode.crash
