"""Draws of tasks, for curricula to share."""

import random
from collections.abc import Sequence

from forkgym.core.task import Task


def uniform(tasks: Sequence[Task], count: int, rng: random.Random) -> list[Task]:
    """Draw `count` tasks at random. No task repeats until every task has been drawn."""
    drawn = rng.sample(tasks, min(count, len(tasks)))
    return [drawn[place % len(drawn)] for place in range(count)]
