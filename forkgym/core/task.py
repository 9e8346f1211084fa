"""A task: one row of a data set."""

import copy
import functools
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, Self

SOURCE = "_source"
"""The field that notes a task's files or corpus. It is no part of the task's fingerprint."""
ENV = "_env"
"""The field that says which member of a mix of environments a task belongs to."""
GROUP = "_group"
"""The field that is equal for variants of one problem, so that they are held out together."""
THEN = "_then"
"""The field of a composed task that holds the row of the task to play after it."""
_canonical = json.JSONEncoder(sort_keys=True, default=repr).encode


class Task(dict[str, Any]):
    """One row of a data set, as a dict.

    The field `id` names the task in results, and `split` assigns it to a split. A name that the row
    lacks also finds a field that differs only in case or in what stands between its words.

    Example:
        task = Task({"id": 7, "Entry Point": "add"})
        assert task["entry_point"] == "add" and task.id == "7"
    """

    origin = ""
    """The file and line that it was read from, for messages."""
    prepared = False
    """Whether the task has been through its environment's `prepare_tasks`."""

    @classmethod
    def at(cls, origin: str, fields: Mapping[str, Any]) -> Self:
        """Make a task from `fields`, noting the file and line that it came from as `origin`."""
        task = cls(fields)
        task.origin = origin
        return task

    def clone(self) -> "Task":
        """A shallow copy that knows its origin, and is not prepared."""
        task = copy.copy(self)
        task.prepared = False
        return task

    def followed_by(self, second: "Task") -> "Task":
        """A composed task, which the wrapper `compose` plays as this one and then `second`."""
        pair = copy.copy(self)
        pair[THEN] = dict(second)
        return pair

    def parts(self) -> list["Task"]:
        """The two tasks of a composed task. Any other task is its own only part."""
        if not dict.__contains__(self, THEN):
            return [self]
        first = copy.copy(self)
        second = Task(first.pop(THEN))
        second.prepared = self.prepared
        return [first, second]

    def spelling(self, name: object) -> str | None:
        """The key under which the row holds the field `name`, or None if it has no such field."""
        if not isinstance(name, str):
            return None
        if super().__contains__(name):
            return name
        plain = plain_name(name)
        found = [key for key in self if isinstance(key, str) and plain_name(key) == plain]
        return found[0] if len(found) == 1 and len(name) > 1 else None  # `n` is not `N`

    def __missing__(self, name: str) -> Any:
        if (typed := self.spelling(name)) is None:
            raise KeyError(name)
        return self[typed]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self.spelling(name) is not None

    def get(self, name: str, default: Any = None, /) -> Any:
        return super().get(self.spelling(name) or name, default)

    @property
    def id(self) -> str:
        """The row's own `id`, or its fingerprint, which does not change when rows move."""
        own = self.get("id")
        return self.fingerprint if own is None else str(own)

    @property
    def key(self) -> str:
        """A hash that tells a run's tasks apart even where ids repeat, as in a mix."""
        return digest(self.get(ENV), self.id, self.fingerprint)

    @property
    def split(self) -> str | None:
        split = self.get("split")
        return None if split is None else str(split).strip().lower()

    @property
    def fingerprint(self) -> str:
        """A hash of the content, equal for rows that pose one problem under other ids or splits."""
        content = {k: v for k, v in self.items() if k not in ("id", "split", SOURCE, ENV)}
        return digest(content or self)


@functools.lru_cache(4096)
def plain_name(name: str) -> str:
    """A column's name without regard to case, or to what stands between its words."""
    return re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", "", name.strip().casefold())


def digest(*values: object) -> str:
    """A short hash of JSON-like data that is the same in every process."""
    return hashlib.blake2b(_canonical(values).encode(), digest_size=8).hexdigest()


def derive_seed(*parts: object) -> int:
    """Hash `parts` into the seed for one place in a run.

    Counting up would not do, since servers give nearby seeds overlapping streams.
    """
    return int(digest(*parts), 16) >> 1
