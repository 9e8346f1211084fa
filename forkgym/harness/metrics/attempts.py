"""Reading trees whose samples are series of attempts, and their scores by attempt."""

from collections import defaultdict
from typing import Any

from forkgym.core.tree import Episode, Tree
from forkgym.harness.metrics.intervals import Mean


def samples_of(tree: Tree) -> dict[int, list[Episode]]:
    """Each sample's finished episodes, in order."""
    count, found = tree.meta.get("attempts", 1), defaultdict(list)
    for episode in tree.episodes():
        if episode.last.done:
            found[episode.last.lineage()[0].rank // count].append(episode)
    return found


def drop_later_attempts(tree: Tree) -> None:
    """Remove all but the first attempt of each sample from a tree.

    A later attempt's prompt tells how the earlier ones went, so it is not fit to train on.
    """
    tree.roots = [r for r in tree.roots if r.rank % tree.meta.get("attempts", 1) == 0]


def last_attempts(tree: Tree) -> list[Episode]:
    """The finished episodes that count for a score."""
    if "attempts" not in tree.meta:
        return [episode for episode in tree.episodes() if episode.last.done]
    return [series[-1] for series in samples_of(tree).values()]


class AttemptTally:
    """Adds up the scores after one attempt, after two, and so on."""

    def __init__(self) -> None:
        self._means: list[defaultdict[str, Mean]] = []

    def add(self, tree: Tree) -> None:
        """Count a tree's samples, except those that ended in an error."""
        if not (count := tree.meta.get("attempts")):
            return
        self._means = self._means or [defaultdict(Mean) for _ in range(count)]
        whole = [series for series in samples_of(tree).values() if not series[-1].last.error]
        for number, means in enumerate(self._means, 1):
            so_far = [series[:number] for series in whole]  # a shorter series stays whole
            means["mean_reward"].add(*(series[-1].reward for series in so_far))
            means["success_rate"].add(*(float(series[-1].success) for series in so_far))
            means["best_reward"].add(*(max(e.reward for e in series) for series in so_far))
            means["any_success"].add(*(float(any(e.success for e in series)) for series in so_far))

    def figures(self) -> dict[str, Any]:
        """The `by_attempt` part of a summary, or an empty dict if no tree had several attempts."""
        rows = [{name: mean.value for name, mean in means.items()} for means in self._means]
        return {"by_attempt": rows} if rows else {}
