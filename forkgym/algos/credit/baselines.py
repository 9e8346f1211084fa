"""Compare the members of a group."""

import statistics
from collections.abc import Sequence

from forkgym.core.tree import Episode, Tree


def comparable(tree: Tree) -> list[Episode]:
    """The scored episodes, unless errors left only one: its raw reward would swamp the batch."""
    scored = tree.scored()
    return [] if len(scored) == 1 < len(tree.episodes()) else scored


def standardized(values: Sequence[float], *, divide: bool = True, eps: float = 1e-6) -> list[float]:
    """Less the mean, over the sample deviation. A lone value has no baseline and stays as it is."""
    if len(values) < 2:
        return [value / (1 + eps) if divide else value for value in values]
    mean = statistics.mean(values)  # exact, so that equal values give exactly 0
    scale = statistics.stdev(values) + eps if divide else 1.0
    return [(value - mean) / scale for value in values]


def leave_one_out(values: Sequence[float]) -> list[float]:
    """Less the mean of the others."""
    scale = len(values) / max(len(values) - 1, 1)
    return [value * scale for value in standardized(values, divide=False)]
