"""Finds combinations of parts that would run, but train something other than what was meant."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from forkgym.algos.conflicts import (
    bonuses,
    curricula,
    general,
    guided,
    probes,
    stored,
    teachers,
    tokens,
)
from forkgym.algos.conflicts.chosen import Chosen

_CHECKS: list[Callable[[Chosen], Iterator[str]]] = [
    general.conflicts,
    bonuses.conflicts,
    probes.conflicts,
    stored.conflicts,
    curricula.conflicts,
    tokens.conflicts,
    guided.conflicts,
    teachers.conflicts,
]
"""Each knows one family of methods."""


def conflicts(parts: Mapping[str, Any], names: Mapping[str, str]) -> Iterator[str]:
    """Yield one message for each way in which the chosen parts do not fit together.

    `parts` holds the parts, and `names` what the messages call them. Both are keyed by kind, such
    as `growth` or `loss`. A shaper's kind starts with `shaping.`.
    """
    chosen = Chosen(parts, names)
    for check in _CHECKS:
        yield from check(chosen)
