"""Divide tasks into those to train on, those to validate on, and those to report a score on."""

import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from forkgym.core.task import ENV, GROUP, SOURCE, Task, derive_seed, digest, plain_name
from forkgym.envs.data.splits import is_held_out, role_of, with_role

_LABELS = ("id", "split", GROUP, SOURCE, ENV)
"""The fields that name or file a task, and are no part of the problem that it poses."""


class Division(NamedTuple):
    """The tasks of a training run."""

    train: list[Task]
    validation: list[Task]
    """They choose the best checkpoint."""
    evaluation: list[Task]
    """What `forkgym eval` plays. They are the validation tasks only if there are no others."""


def divide(tasks: Sequence[Task], eval_data: Sequence[Task], count: int, seed: int) -> Division:
    """Divide the tasks, with at most `count` for validation. Any of the parts may be empty.

    No problem is in two parts, except where the validation tasks must serve for evaluation too.
    """
    reserved = set_aside(tasks, eval_data)
    train = apart_from(with_role(tasks, "train"), reserved)
    test = with_role(eval_data, "test") or with_role(tasks, "test")
    offered = _offered_for_validation(tasks, eval_data)
    offered = apart_from(offered, [task for task in reserved if role_of(task.split) == "test"])
    if offered:
        validation = fair_sample(offered, count)
        unplayed = apart_from(offered, validation)
    else:
        groups = _shuffled_groups(train, seed)
        tenth = max(1, len(groups) // 10)
        held = _in_groups(train, groups[: min(count, tenth)])
        validation = fair_sample(held, count)
        unplayed = []
        if not test and 2 * count <= tenth:
            unplayed = apart_from(_in_groups(train, groups[count : 2 * count]), held)
        train = apart_from(train, held + unplayed)
    if len(unplayed) < len(validation):
        unplayed = []  # a score on a few leftovers would be mostly noise
    return Division(train, validation, test or unplayed or validation)


def set_aside(tasks: Sequence[Task], eval_data: Sequence[Task]) -> list[Task]:
    """The tasks that the data itself holds out: by their split, or by being `eval_data`."""
    given = [task for task in eval_data if is_held_out(task)] or to_score(eval_data)
    return [task for task in tasks if is_held_out(task)] + given


def to_score(tasks: Sequence[Task]) -> list[Task]:
    """The test split, or else the validation split, or else what is not for training, or all."""
    others = [task for task in tasks if role_of(task.split) != "train"]
    return with_role(tasks, "test") or with_role(tasks, "validation") or others or list(tasks)


def apart_from(
    tasks: Sequence[Task], others: Sequence[Task], *, by_group: bool = True
) -> list[Task]:
    """The tasks that share neither their content nor, `by_group`, their group with any other."""
    if not others:
        return list(tasks)
    taken = marks(others) if by_group else {content(task) for task in others}
    return [task for task in tasks if taken.isdisjoint(marks([task]))]


def marks(tasks: Iterable[Task]) -> set[str]:
    """The tasks' contents and groups. Tasks that have a mark in common pose one problem."""
    found = set()
    for task in (part for whole in tasks for part in whole.parts()):
        found.add(content(task))
        if (group := _group(task)) is not None:
            found.add(f"group {group}")
    return found


def content(task: Task) -> str:
    """A hash of a task without its id, split and group, however those fields are spelt."""
    fields = {key: value for key, value in task.items() if plain_name(str(key)) not in _LABELS}
    return digest(fields) if fields else task.fingerprint


def fair_sample(tasks: list[Task], count: int) -> list[Task]:
    """At most `count` tasks, drawn at random, since a file may be sorted by kind or difficulty."""
    if len(tasks) <= count:
        return tasks
    chosen = sorted(random.Random(0).sample(range(len(tasks)), count))
    return [tasks[index] for index in chosen]


def _offered_for_validation(tasks: Sequence[Task], eval_data: Sequence[Task]) -> list[Task]:
    if named := with_role(eval_data, "validation"):
        return named
    if eval_data and not with_role(eval_data, "test"):
        return to_score(eval_data)
    return with_role(tasks, "validation")


def _shuffled_groups(tasks: Sequence[Task], seed: int) -> list[str]:
    """The tasks' groups, in an order that does not depend on the order of the rows."""
    groups = {_group_or_self(task) for task in tasks}
    return sorted(groups, key=lambda group: derive_seed(seed, "held out", group))


def _in_groups(tasks: Sequence[Task], groups: Sequence[str]) -> list[Task]:
    """The tasks of these groups, without copies."""
    wanted = set(groups)
    distinct = {task.fingerprint: task for task in tasks if _group_or_self(task) in wanted}
    return list(distinct.values())


def _group_or_self(task: Task) -> str:
    return _group(task) or task.fingerprint


def _group(task: Task) -> str | None:
    group = task.get(GROUP)
    return None if group in (None, "") else str(group)  # an empty cell is no group
