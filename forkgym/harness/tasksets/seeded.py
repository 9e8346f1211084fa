"""The tasks of an environment that makes its episodes from the seed. Each is only an id."""

import re

from forkgym.core.task import ENV, Task
from forkgym.envs.data.splits import Role

SIZES: dict[Role, int] = {"train": 1024, "validation": 64, "test": 100}
"""How many tasks each split has, unless a setting says otherwise."""


def seeded_tasks(split: Role, count: int | None = None) -> list[Task]:
    """The first tasks of a split. An episode's seed depends on its task's id, so splits differ."""
    if count is None:
        count = SIZES[split]
    return [Task(id=f"{split}-{number}") for number in range(count)]


def is_held_out_seed(task: Task) -> bool:
    """Whether a task is one of the `seeded_tasks` for validation or for testing."""
    is_seeded = task.keys() <= {"id", ENV}
    return is_seeded and re.fullmatch(r"(validation|test)-\d+", task.id) is not None
