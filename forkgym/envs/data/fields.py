"""Read a benchmark's fields from a row, whichever format the row came from."""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from forkgym.core.errors import UsageError, describe, suggest
from forkgym.core.messages import well_formed
from forkgym.core.task import Task

# With no possessive repeat of a group, which Python 3.11.2 matches wrongly.
_QUOTED = re.compile(r"""'(?:\\.|[^\\'])*(?:'|\\?$)|"(?:\\.|[^\\"])*(?:"|\\?$)""", re.DOTALL)


class Row(Task):
    """A task as it was read."""

    separator = ""
    """Between its cells, if it is from a table."""
    mapped: frozenset[str] = frozenset()
    """The fields that the user gave a column for."""
    asked: frozenset[str] = frozenset()


def separator(row: Task) -> str:
    return row.separator if isinstance(row, Row) else ""


def convert(rows: Sequence[Task], read: Callable[[Task], Mapping[str, Any]]) -> list[Task]:
    """Apply `read` to each row, keeping its id and split. A `ValueError` gets the row's place."""
    tasks = []
    for number, row in enumerate(rows):
        place = row.origin or f"Task {number}"
        try:
            own = {"id": text(row, "id", "_id", "task_id", "unique_id", "qid", "problem_id")}
            own["split"] = text(row, "split")
            tasks.append(Task.at(place, {k: v for k, v in own.items() if v} | dict(read(row))))
        except ValueError as error:
            raise UsageError(f"{place}: {error}.") from None
        except (TypeError, LookupError, AttributeError) as error:
            raise UsageError(
                f"{place}: a field has an unknown shape ({describe(error)})."
            ) from None
    mapped = {name for row in rows if isinstance(row, Row) for name in row.mapped}
    asked = {name for row in rows if isinstance(row, Row) for name in row.asked}
    for name in sorted(mapped - asked):
        raise UsageError(f"columns.{name} names no field that is read. {suggest(name, asked)}")
    return tasks


def spellings(row: Task, *names: str) -> Sequence[str]:
    """Of a field's names, the one that the user mapped a column to; or else all."""
    if not (isinstance(row, Row) and row.mapped):
        return names
    row.asked |= set(names)
    return [name for name in names if name in row.mapped] or names


def first(row: Task, *names: str) -> Any:
    """The first of these fields that has a value."""
    for name in spellings(row, *names):
        value = row.get(name)
        if value is not None and value != [] and not (isinstance(value, str) and not value.strip()):
            return value
    return None


def text(row: Task, *names: str) -> str:
    """Empty if the row has none of these fields."""
    value = first(row, *names)
    return "" if value is None else as_text(value, names[0])


def needed(row: Task, *names: str) -> str:
    if not (value := text(row, *names)):
        raise missing(row, *names)
    return value


def missing(row: Task, *names: str) -> ValueError:
    if present := [name for name in names if name in row]:
        return ValueError(f"{present[0]!r} is empty")
    return ValueError(
        f"there is no {names[0]!r} among the columns {list(row)!s:.300}. If it has another name, "
        f"set columns.{names[0]}=NAME"
    )


def as_text(value: object, name: str) -> str:
    """A number stands for the text that was typed."""
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        # A column of whole numbers with one gap becomes floats in pandas.
        return str(getattr(value, "text", int(value) if value.is_integer() else value))
    if isinstance(value, int):
        return str(value)
    raise ValueError(f"{name!r} must be text, not {value!r:.60}")


def nested(value: Any) -> Any:
    """A list or an object, also where a table holds it as JSON or as Python prints it."""
    if isinstance(value, str) and value.strip()[:1] + value.strip()[-1:] in ("[]", "{}"):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = _printed(value)
    return Task(value) if isinstance(value, dict) else value


def _printed(value: str) -> Any:
    # NumPy prints ['a' 'b'], which Python would read as the one string "ab".
    outline = _QUOTED.sub("0", value)
    if "array(" in outline or re.fullmatch(
        r"[-\d.\s\[\]]*[\d.\]]\s+[-\d\[][-\d.\s\[\]]*", outline[:2000]
    ):
        raise ValueError(
            f"{value!r:.60} is a list as NumPy prints it, which may be cut short. Save the data "
            "as JSON Lines or Parquet"
        )
    try:
        parsed = ast.literal_eval(value.strip())
    except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
        return value
    return parsed if isinstance(parsed, list | dict) else value


def listed(value: Any) -> list[Any]:
    """A list as it is, nothing as an empty one, and anything else as its only item."""
    value = nested(value)
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def records(value: Any) -> list[Any]:
    """A list of objects, also where Hugging Face turned it into an object of lists."""
    value = nested(value)
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        value = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    return [Task(item) if isinstance(item, dict) else item for item in listed(value)]
