"""Scores in which errors count against the model, so that missing episodes never flatter it.

An episode is *lost* if it is an error or a crash. It counts as a failure, and as earning the lowest
reward of any episode, or 0 if that is lower: where wrong answers are penalised, 0 would be a gain.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from forkgym.core.tree import Episode
from forkgym.harness.metrics.intervals import Mean, pass_at, pass_hat

Figures = Mapping[str, Any]


class WithErrors:
    """Running means of the scores, over all episodes."""

    def __init__(self, ks: Sequence[int]) -> None:
        """`ks` are the sizes k for pass@k and pass^k."""
        self.lowest_reward = 0.0
        self._ks = ks
        self._means: defaultdict[str, Mean] = defaultdict(Mean)
        self._waiting: list[tuple[list[float], int]] = []
        """The rewards and the number of lost episodes, for each task that has lost any. They can be
        added only when the lowest reward is known."""
        self._worst_parts: dict[str, float] = {}
        self._episodes = 0

    def add(self, episodes: Sequence[Episode]) -> None:
        """Count the episodes of one task."""
        self.lowest_reward = min([self.lowest_reward, *(episode.reward for episode in episodes)])
        whole = [e for e in episodes if e.last.error is None and not e.crash]
        lost = len(episodes) - len(whole)
        rewards = [episode.reward for episode in whole]
        self._episodes += len(episodes)
        for episode in whole:
            parts: Counter[str] = Counter()
            for turn in episode.turns:
                parts.update(turn.rewards)
            for name, amount in parts.items():
                self._worst_parts[name] = min(self._worst_parts.get(name, 0), amount)
        if lost:
            self._waiting.append((rewards, lost))
        else:
            self._means["mean_reward"].add(*rewards)
        successes = [episode.success for episode in whole]
        self._means["success_rate"].add(*successes, *[False] * lost)
        for k in self._ks:
            if k <= len(episodes):
                self._means[f"pass@{k}"].add(pass_at(k, sum(successes), len(episodes)))
                self._means[f"pass^{k}"].add(pass_hat(k, sum(successes), len(episodes)))

    def mean(self, name: str) -> Mean:
        """The mean of `mean_reward`, `success_rate`, `pass@K` or `pass^K`."""
        if name != "mean_reward":
            return self._means[name]
        mean = copy.copy(self._means[name])
        for rewards, lost in self._waiting:
            mean.add(*rewards, *[self.lowest_reward] * lost)
        return mean

    def charges_by_part(self) -> dict[str, float]:
        """What the mean of each part of the reward falls by, if lost episodes get its worst."""
        lost = sum(lost for _, lost in self._waiting)
        return {name: worst * lost / self._episodes for name, worst in self._worst_parts.items()}


def counting_errors(figures: Figures) -> dict[str, Any]:
    """A summary's figures, with each score replaced by the one that counts errors.

    Its breakdowns are treated likewise.
    """
    result = {
        key: counting_errors(value) if isinstance(value, Mapping) else value
        for key, value in figures.items()
    }
    if "episodes" in figures and isinstance(replacements := figures.get("with_errors"), Mapping):
        result.update(replacements)
        if "estimates" in figures:
            result["estimates"] = figures["estimates"] | replacements["estimates"]
    return result


def with_lowest_reward(figures: Figures, lowest: float) -> dict[str, Any]:
    """`counting_errors`, where a lost episode earns `lowest`, as is fair beside other runs."""
    result = counting_errors(figures)
    if "with_errors" in figures and lowest < figures["lowest_reward"]:
        # The interval would need the tasks' own rewards.
        estimate = {"value": _mean_reward(figures, lowest), "low": None, "high": None}
        result["estimates"]["mean_reward"] = estimate
    return result


def best_of(validations: Iterable[dict[str, Any]]) -> dict[str, Any] | None:
    """The validation with the highest mean reward, errors counted. In a tie it is the latest.

    All use the same lowest reward, since one whose wrong answers all crashed has seen no penalty.
    """
    rows = list(validations)
    lowest = min((row.get("lowest_reward", 0.0) for row in rows), default=0.0)
    return max(reversed(rows), key=lambda row: _mean_reward(row, lowest), default=None)


def _mean_reward(row: Figures, lowest: float) -> float:
    """A row's mean reward if each lost episode earns `lowest`."""
    lost = row["errors"] + row.get("crashes", 0)
    if not lost:
        return float(row["mean_reward"])
    share = lost / row["episodes"]
    if "lowest_reward" not in row:  # format 1 at first stored only the mean without errors
        return float((1 - share) * row["mean_reward"] + share * lowest)
    return float(row["mean_reward_with_errors"] + share * (lowest - row["lowest_reward"]))
