"""Baselines that compare the episodes of a group, for credit rules to share."""

import statistics
from collections.abc import Sequence

from forkgym.core.tree import Episode, Tree


def comparable(tree: Tree) -> list[Episode]:
    """A tree's kept episodes, or none if errors or the token budget left only one of several.

    That one episode would have no baseline, and its raw reward would swamp the batch.
    """
    kept = tree.kept()
    if len(kept) == 1 and planned(tree) > 1:
        return []
    return kept


def planned(tree: Tree) -> int:
    """How many episodes a tree would have to compare, but for errors and the token budget."""
    ends = (e for e in tree.episodes() if e.last.done and e.last.kind != "reflection")
    return sum(not e.last.dropped for e in ends) + int(tree.meta.get("unplayed", 0))


def standardized(values: Sequence[float], *, divide: bool = True, eps: float = 1e-6) -> list[float]:
    """Subtract the values' mean and, with `divide`, divide by their sample deviation plus `eps`.

    A lone value has no baseline, so it is treated as if the mean were 0 and the deviation 1.
    """
    if len(values) < 2:
        return [value / (1 + eps) if divide else value for value in values]
    mean = statistics.mean(values)  # exact, so that equal values give exactly 0
    scale = statistics.stdev(values) + eps if divide else 1.0
    return [(value - mean) / scale for value in values]


def leave_one_out(values: Sequence[float]) -> list[float]:
    """Subtract from each value the mean of the other values. A lone value stays as it is."""
    scale = len(values) / max(len(values) - 1, 1)
    return [value * scale for value in standardized(values, divide=False)]
