"""A task: one row of a data set."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any


class Task(dict[str, Any]):
    """The row's fields, as a dict. `id` names it in results and `split` assigns it to a split."""

    @property
    def id(self) -> str:
        """The row's own `id`, or its fingerprint, which does not change when rows move."""
        own = self.get("id")
        return self.fingerprint if own is None else str(own)

    @property
    def split(self) -> str | None:
        split = self.get("split")
        return None if split is None else str(split).strip().lower()

    @property
    def fingerprint(self) -> str:
        """Equal for rows that pose the same problem under other ids or splits."""
        content: Mapping[str, Any] = {k: v for k, v in self.items() if k not in ("id", "split")}
        return digest(content or self)


def digest(*values: object) -> str:
    """A short hash of JSON-like data that is the same in every process."""
    text = json.dumps(values, sort_keys=True, default=repr)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def derive_seed(*parts: object) -> int:
    """A seed for one place in a run. Hashed, since servers give near seeds overlapping streams."""
    return int(digest(*parts), 16) >> 1
