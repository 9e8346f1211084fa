"""Which episodes the user asks for, and in which order, read from the page's address."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from forkgym.core.errors import UsageError
from forkgym.harness.viewer.index.rows import KINDS
from forkgym.harness.viewer.index.text import one_line

ANY = "*"
"""The value of a filter that every label of its kind passes."""
_MOST_CHARACTERS = 1000
# In all SQL here, `t` is a tree and `e` one of its episodes.
_OF_THE_TREE = {"step": "t.step", "task": "t.task_order"}
_SORTS = {
    "episodes": _OF_THE_TREE
    | {name: f"e.{name}" for name in ("outcome", "reward", "turns", "tokens")},
    "tasks": _OF_THE_TREE
    | {name: f"t.{name}" for name in "reward forks errors truncated turns tokens".split()}
    | {"solved": "1.0 * t.solved / t.samples"},
}


@dataclass(frozen=True)
class Selection:
    """A filter and an order. assets/episodes/report_table.js does the same within a report."""

    labels: dict[str, list[str]]
    """For each kind of label, the values of which an episode must have one."""
    steps: tuple[int, int] | None
    problem: str | None
    tree: str | None
    text: str
    """What to search for, casefolded."""
    by: str
    """Whether a row is one of the `episodes`, or one of the `tasks` that have any."""
    sort: str
    """A column, after a minus sign if the greatest comes first."""

    @classmethod
    def of(cls, query: Mapping[str, str]) -> Self:
        """Read the address's parameters. Raises `UsageError` for one that makes no sense."""
        by, sort = query.get("by") or "tasks", query.get("sort") or "-step"
        if sort.removeprefix("-") not in _SORTS.get(by, ()):
            raise UsageError(f"There is no table of {by!r} that is sorted by {sort!r}.")
        text = one_line(query.get("q", "")).casefold()
        if len(text) > _MOST_CHARACTERS:
            raise UsageError(f"Search for at most {_MOST_CHARACTERS:,} characters.")
        labels = {kind: query[kind].split("\n") for kind in KINDS if query.get(kind)}
        steps = _steps(query.get("step", ""))
        return cls(labels, steps, query.get("task"), query.get("of"), text, by, sort)

    def of_trees(self) -> tuple[str, list[Any]]:
        """The SQL condition on a tree's step and task, and its parameters."""
        conditions, parameters = ["TRUE"], list[Any]()
        if self.steps:
            conditions.append("t.step BETWEEN ? AND ?")
            parameters += self.steps
        if self.problem:
            conditions.append("t.problem = ?")
            parameters.append(self.problem)
        if self.tree:
            conditions.append("t.key = ?")
            parameters.append(self.tree)
        return " AND ".join(conditions), parameters

    def of_labels(self, profile: str, apart_from: str = "") -> tuple[str, list[Any]]:
        """The SQL condition on the column `profile`, with the filters of all kinds but one."""
        conditions, parameters = ["TRUE"], list[Any]()
        for kind, values in self.labels.items():
            if kind == apart_from:
                continue
            among = "SELECT profile FROM labels WHERE kind = ?"
            parameters.append(kind)
            if ANY not in values:
                among += f" AND value IN ({', '.join('?' * len(values))})"
                parameters += values
            # The plus keeps SQLite from looking up every profile in every tree.
            conditions.append(f"+{profile} IN ({among})")
        return " AND ".join(conditions), parameters

    def order(self) -> str:
        """The SQL order of episodes. In a table of tasks, a tree's episodes stay together."""
        column = _SORTS[self.by][self.sort.removeprefix("-")]
        direction = "DESC" if self.sort.startswith("-") else "ASC"
        return f"{column} {direction} NULLS LAST, t.step DESC, t.set_name DESC, t.place, e.id"


def _steps(typed: str) -> tuple[int, int] | None:
    if not typed.strip():
        return None
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:[-\u2013]\s*([0-9]{1,9})\s*)?", typed)
    if not found:
        raise UsageError(f"Give a step such as 7, or a range such as 3-9, and not {typed!r}.")
    first, last = sorted([int(found[1]), int(found[2] or found[1])])
    return first, last
