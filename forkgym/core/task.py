"""A task: one row of a data set."""

import copy
import functools
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, Self

SOURCE = "_source"
"""Where an environment notes a task's files or corpus. That is no part of the problem."""
ENV = "_env"
"""In a mix, the member that the task belongs to."""
GROUP = "_group"
"""Equal for variants of one problem, which are held out together."""
_canonical = json.JSONEncoder(sort_keys=True, default=repr).encode


class Task(dict[str, Any]):
    """The row's fields, as a dict. `id` names it in results and `split` assigns it to a split.

    A name that the row lacks also finds a field spelt in another case, as `"Entry Point"` is for
    `"entry_point"`.
    """

    origin = ""
    """The file and line that it was read from, for messages."""
    prepared = False
    """It has been through its environment's `prepare_tasks`."""

    @classmethod
    def at(cls, origin: str, fields: Mapping[str, Any]) -> Self:
        task = cls(fields)
        task.origin = origin
        return task

    def clone(self) -> "Task":
        """A shallow copy that knows its origin, and is not prepared."""
        task = copy.copy(self)
        task.prepared = False
        return task

    def spelling(self, name: object) -> str | None:
        """How the row writes this name, if it has the field."""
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
        """Names it among all of a run's tasks, whose ids may repeat, as between a mix's members."""
        return digest(self.get(ENV), self.id, self.fingerprint)

    @property
    def split(self) -> str | None:
        split = self.get("split")
        return None if split is None else str(split).strip().lower()

    @property
    def fingerprint(self) -> str:
        """Equal for rows that pose the same problem under other ids or splits."""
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
    """A seed for one place in a run. Hashed, since servers give near seeds overlapping streams."""
    return int(digest(*parts), 16) >> 1
