"""Settings as plain values: read from a file or from flags, and merged, before any check."""

import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from forkgym.algos.parts import NAMES, PARTS
from forkgym.core.contracts import is_shaper
from forkgym.core.errors import UsageError
from forkgym.core.settings import is_numbered

Values = dict[str, Any]
File = str | os.PathLike[str]

OBJECT = "<python> "
"""Marks a setting that was a Python object, which a config file can only describe."""
NONE = "<none>"
"""Stands for None, which TOML lacks."""


def parse_assignments(assignments: Iterable[str]) -> Values:
    """Parse `section.key=value` flags. A value is read as TOML if it can be, and else is text."""
    values: Values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        names = key.strip().split(".")
        if not equals or not all(names):
            raise UsageError(f"--set takes KEY=VALUE, as in learner.lr=1e-4, not {assignment!r}.")
        value = _parse_value(text)
        is_column_name = names[-2:-1] == ["columns"] and "env_args" not in names
        if is_column_name and not isinstance(value, str):  # such as 2024 or 3.10
            value = text
        for name in reversed(names):
            value = {name: value}
        if "shaping" in value:  # so that a name adds to those before it
            value = {"shaping": shapers_by_label(value["shaping"])}
        values = deep_merge(values, with_nones(value))
    return values


def _parse_value(text: str) -> Any:
    try:
        # Inside braces, so that `12#3` is text, and not 12 with a comment.
        (table,) = tomllib.loads(f"table = {{value = {text.strip()}}}").values()
        (value,) = table.values()
    except (ValueError, RecursionError):
        # As text, "False" would count as true in a template or an environment.
        return {"true": True, "false": False}.get(text.strip().lower(), text)
    return value


def with_nones(value: Any) -> Any:
    """A copy of the value in which each `NONE` marker, at any depth, is None."""
    if isinstance(value, dict):
        return {key: with_nones(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_nones(item) for item in value]
    return None if value == NONE else value


def shapers_by_label(shaping: Any) -> Values:
    """Bring the `shaping` setting into its full form, a dict from each label to its shaper.

    The short forms are a name, an object, a table with a `name`, or a list of these.
    """
    if isinstance(shaping, Mapping) and not isinstance(shaping.get("name"), str):
        # As an empty table, `true` keeps the settings that it is merged with.
        return {label: {} if own is True else own for label, own in shaping.items()}
    found: Values = {}
    shapers = shaping if isinstance(shaping, list | tuple) else [shaping]
    for each in shapers:
        name = each.get("name") if isinstance(each, Mapping) else each
        if is_shaper(each):
            kind = each if hasattr(each, "__name__") else type(each)
            name = NAMES.get(kind, kind.__name__)
        if not isinstance(name, str):
            raise UsageError(f"shaping takes the names of shapers, or their tables, not {each!r}.")
        _, _, label = name.rpartition(":")
        if label in found:
            raise UsageError(f"The shaper {label!r} is given twice.")
        if not isinstance(each, str):
            found[label] = each
        elif ":" in each:  # as in `FILE.py:Name`, where the label is only the last part
            found[label] = {"name": each}
        else:
            found[label] = {}
    return found


def object_name(value: Any) -> str:
    """What a config file holds in place of a Python object."""
    return f"{OBJECT}{getattr(value, '__qualname__', type(value).__qualname__)}"


def deep_merge(
    under: Mapping[str, Any], over: Mapping[str, Any], *, has_parts: bool = True
) -> Values:
    """Merge nested settings, with `over` winning.

    A section that names a different part replaces the old section whole, and inherits no settings.
    `has_parts` is false for a table such as `env_args`, in which a key like `schedule` is no part.
    A list is replaced whole by a list, and changed entry by entry by a table of numbered keys.
    """
    result = dict(under)
    for key, value in over.items():
        below = result.get(key)
        if isinstance(value, Mapping) and isinstance(below, Mapping):
            is_other_part = has_parts and key in PARTS and _changes_name(below, value)
            if not is_other_part:
                value = deep_merge(below, value, has_parts=has_parts and key == "warm_start")
        elif isinstance(below, list) and is_numbered(value):
            value = _merge_entries(key, below, value)
        result[key] = value
    return result


def _merge_entries(key: str, entries: list[Any], changes: Mapping[str, Any]) -> list[Any]:
    """Merge each change into the entry with its number. The next free number adds an entry."""
    numbered = {str(number): entry for number, entry in enumerate(entries)}
    merged = deep_merge(numbered, changes, has_parts=False)
    numbers = [str(number) for number in range(len(merged))]
    if strays := merged.keys() - numbers:
        raise UsageError(
            f"There is no {key}.{min(strays)}. Entries are counted from 0, and the next new one "
            f"is {key}.{len(entries)}."
        )
    return [merged[number] for number in numbers]


def _changes_name(under: Mapping[str, Any], over: Mapping[str, Any]) -> bool:
    """Whether the section `under` has a `name`, and `over` gives another."""
    if "name" not in under:
        return False
    new_name = over.get("name", under["name"])
    return bool(new_name != under["name"])


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield nested settings as dotted keys with their values. A list of tables is numbered."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        elif _is_list_of_tables(value):
            yield from flatten({str(n): item for n, item in enumerate(value)}, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _is_list_of_tables(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, Mapping) for item in value)
