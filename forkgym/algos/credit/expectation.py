"""Credit for a searched tree, which weighs each episode by the chance that the policy plays it."""

import math
from collections.abc import Sequence
from typing import ClassVar, Literal

from pydantic import Field

from forkgym.core.batch import Path
from forkgym.core.settings import Settings
from forkgym.core.tree import GUIDED, Episode, Tree, only_fails

CHANCE = "chance"
"""The key in `Turn.marks` of the last turn of an episode that a search has found.

Its value estimates the chance that the policy plays that episode, or one that was merged with it.
"""


class Expectation(Settings):
    """Computes a policy gradient from a search's episodes and their chances."""

    needs: ClassVar[tuple[str, ...]] = ("chances",)

    objective: Literal["log", "return"] = "log"
    """`log` raises the logarithm of the chance of the best return that was found. Its gradient is
    that of imitating the best episodes, in proportion to their chances, so a task that is seldom
    solved weighs as much as one that often is. `return` raises the expected return."""
    least_share: float = Field(0.25, ge=0, le=1)
    """Under `log`, an episode is left out if its chance is under this share of the likeliest's."""
    known: float = Field(0.9, gt=0, le=1)
    """Under `log`, an episode is left out if the policy gives it at least this probability. Its
    gradient is then near 0, and would cost as much to compute as any other."""

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        credit = self._log_of_best if self.objective == "log" else _expected_return
        paths = []
        for group, tree in enumerate(trees):
            if episodes := found_by_search(tree):
                paths += credit(episodes, group)
        return paths

    def _log_of_best(self, episodes: list[Episode], group: int) -> list[Path]:
        best = _worth_imitating(episodes)
        if not best:
            return []
        least = self.least_share * max(map(_chance, best))
        best = [episode for episode in best if _chance(episode) >= least]
        total = sum(map(_chance, best))
        return [
            imitated(episode, _chance(episode) / total, group)
            for episode in best
            if _probability(episode) < self.known
        ]


def found_by_search(tree: Tree) -> list[Episode]:
    """The episodes of a tree that a search has marked with their chance, and not dropped."""
    return [episode for episode in tree.kept() if CHANCE in episode.last.marks]


def imitated(episode: Episode, weight: float, group: int) -> Path:
    """A path that imitates an episode, but for the turns in which every call failed."""
    path = Path.per_turn(episode.turns, [1.0] * len(episode.turns), weight=weight, group=group)
    path.supervised = True
    for number, turn in enumerate(episode.turns):
        if only_fails(turn):
            path.counts[number] = [False] * turn.action_length
    return path


def _expected_return(episodes: list[Episode], group: int) -> list[Path]:
    mean = sum(_chance(e) * e.reward for e in episodes) / sum(map(_chance, episodes))
    paths = []
    for episode in episodes:
        # Rounded, or Adam would blow the rounding error of equal values up to a full step.
        advantages = [round(episode.reward - mean, 10)] * len(episode.turns)
        paths.append(Path.per_turn(episode.turns, advantages, weight=_chance(episode), group=group))
    return paths


def _worth_imitating(episodes: list[Episode]) -> list[Episode]:
    """The successes with the best return or, without any, the best of the partly right episodes.

    Failures that earned nothing are never imitated, or a cost on calls would teach giving up.
    """
    candidates = [episode for episode in episodes if episode.solved]
    if not candidates:
        floor = max(0.0, min(episode.reward for episode in episodes))
        candidates = [episode for episode in episodes if episode.reward > floor + 1e-9]
    top = max((episode.reward for episode in candidates), default=0.0)
    return [episode for episode in candidates if episode.reward > top - 1e-9]


def _chance(episode: Episode) -> float:
    return float(episode.last.marks[CHANCE])


def _probability(episode: Episode) -> float:
    """The probability that the sampler gave an episode's replies; 0 if any is unknown."""
    if any(GUIDED in turn.marks or None in turn.logprobs for turn in episode.turns):
        return 0.0
    return math.exp(sum(sum(filter(None, turn.logprobs)) for turn in episode.turns))
