"""What a split is for, told by its name as people write it."""

import functools
import re
from collections.abc import Sequence
from typing import Literal

from forkgym.core.task import Task

Role = Literal["train", "validation", "test"]

_NAMES: dict[Role, tuple[str, ...]] = {
    # The held-out roles come first, so that a name such as `train_dev` is not trained on.
    "test": ("test", "testing", "holdout", "heldout"),
    "validation": ("validation", "valid", "val", "dev", "development", "eval", "evaluation"),
    "train": ("train", "training"),
}


@functools.lru_cache(1024)
def role_of(split: str | None) -> Role | None:
    """The role of a split such as `dev` or `test_hard`, or None if its name tells none.

    A task without a split is for training.
    """
    if split is None:
        return "train"
    words = re.findall("[a-z]+", split.lower())
    spellings = {*words, "".join(words)}  # joined, for `held-out`
    for role, names in _NAMES.items():
        if spellings.intersection(names):
            return role
    return None


def is_held_out(task: Task) -> bool:
    """Whether a task's split is one for validation or for testing."""
    return role_of(task.split) in ("validation", "test")


def with_role(tasks: Sequence[Task], role: Role) -> list[Task]:
    """The tasks that serve in a role. `test_hard` serves only where there is no plain `test`."""
    own = [task for task in tasks if role_of(task.split) == role]
    plain = [task for task in own if task.split is None or task.split in _NAMES[role]]
    return plain or own
