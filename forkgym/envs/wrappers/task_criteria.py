"""Read the criteria and weights that a task has for the wrapper `rubric`."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from forkgym.core.errors import UsageError
from forkgym.core.task import Task
from forkgym.envs.data import fields

_TEXT_KEYS = ("criterion", "description", "text")
_WEIGHT_KEYS = ("weight", "points")


class Criterion(NamedTuple):
    part: str
    """The part of the reward that it is paid under."""
    text: str
    weight: float


def criteria_of(task: object, field: str) -> list[Criterion]:
    """The criteria in a task's field, all of which are paid under the field's name.

    The field is a list, each of whose entries is a text, or a table with a text and a weight.

    Raises:
        UsageError: If the task has no such field, or an entry is not of that form.
    """
    if not isinstance(task, Mapping):
        raise UsageError(f"The rubric reads the field {field!r}, and the episode has no task.")
    row = Task(task)
    if field not in row:
        raise UsageError(
            f"The rubric reads the field {field!r}, and the task {row.id} has only "
            f"{list(row)!s:.200}. An environment's `prepare_tasks` must keep that field."
        )
    try:
        criteria = [_criterion(field, entry) for entry in fields.records(row[field])]
        if not criteria:
            raise ValueError("there is no criterion")
    except ValueError as error:
        raise UsageError(f"In the field {field!r} of the task {row.id}: {error}.") from None
    return criteria


def _criterion(part: str, entry: Any) -> Criterion:
    table = entry if isinstance(entry, Task) else Task(criterion=entry)
    text, weight = fields.first(table, *_TEXT_KEYS), fields.first(table, *_WEIGHT_KEYS)
    if not isinstance(text, str):
        raise ValueError(f"{entry!r:.80} is neither a text nor a table with a 'criterion'")
    if weight is None:
        # A weight under another name would silently count as 1.
        if other := [key for key, value in table.items() if _is_number(value) and key != "id"]:
            raise ValueError(f"{other[0]!r} is not read. Give each criterion a 'weight'")
        return Criterion(part, text, 1.0)
    if not (_is_number(weight) and 0 < weight < math.inf):
        # A policy would escape a penalty by running out of tokens, or by defeating the judge.
        raise ValueError(
            f"a weight must be a positive number, not {weight!r:.40}. Write a fault as a criterion "
            "that is met by avoiding it"
        )
    return Criterion(part, text, float(weight))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
