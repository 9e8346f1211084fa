"""Combines the metrics of several optimiser steps into one row."""

import statistics
from collections import defaultdict
from collections.abc import Iterable


def combined(steps: Iterable[dict[str, float]]) -> dict[str, float]:
    """Merge the steps' metrics, each according to the end of its name.

    Counts (`_tokens`, `_logprobs`) are summed, a `_max` is the largest value, and any other metric
    is averaged.
    """
    seen = defaultdict(list)
    for metrics in steps:
        for name, value in metrics.items():
            seen[name].append(value)
    return {name: _combine(name, values) for name, values in seen.items()}


def _combine(name: str, values: list[float]) -> float:
    if name.endswith(("_tokens", "_logprobs")):
        return sum(values)
    return max(values) if name.endswith("_max") else statistics.fmean(values)
