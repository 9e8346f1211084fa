"""Store on each turn the advantages that it was trained with, for the files and the viewer."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from forkgym.core.batch import Path, is_constant
from forkgym.core.tree import Turn


def note_advantages(paths: Sequence[Path]) -> None:
    """Store on each turn its tokens' advantages. For a turn on several paths, a weighted mean."""
    given: defaultdict[Turn, list[tuple[float, list[float], list[bool]]]] = defaultdict(list)
    for path in paths:
        for turn, values, counts in zip(path.turns, path.advantages, path.counts, strict=True):
            given[turn].append((path.weight, values, counts))
    for turn, shares in given.items():
        # The mean is the same for a whole stretch of tokens in which no path's entries change.
        rows = [row for _, values, counts in shares for row in (values, counts)]
        edges = sorted({0, *(end for row in rows for end in _ends_of_runs(row))})
        turn.advantages = []
        for start, end in itertools.pairwise(edges):
            counted = [(w, values[start]) for w, values, counts in shares if counts[start]]
            length, mean = end - start, _weighted_mean(counted)
            if turn.advantages:
                previous_length, previous_mean = turn.advantages[-1]
                if previous_mean == mean:
                    turn.advantages.pop()
                    length += previous_length
            turn.advantages.append((length, mean))


def _ends_of_runs(values: Sequence[Any]) -> Iterable[int]:
    if is_constant(values):
        return [len(values)]
    return itertools.accumulate(len(list(run)) for _, run in itertools.groupby(values))


def _weighted_mean(pairs: Sequence[tuple[float, float]]) -> float | None:
    """The weighted mean of (weight, value) pairs, rounded for storage. None if it is not finite."""
    weight = sum(w for w, _ in pairs)
    mean = float(sum(w * value for w, value in pairs) / weight) if weight else math.nan
    return round(mean, 6) if math.isfinite(mean) else None
