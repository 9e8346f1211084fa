"""Rows from JSON Lines, and from the shapes of JSON that hold a table."""

import itertools
import json
import logging
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.core.task import Task
from forkgym.envs.data.splits import role_of
from forkgym.envs.data.text import MAX_BYTES, too_large

log = logging.getLogger(__name__)

_WRAPPERS = ("data", "rows", "tasks", "examples", "items", "records", "questions", "passages")
_POSED = ("question", "prompt", "problem")
_SPACE = re.compile(r"[ \t\n]*")


class Written(float):
    """A number that remembers its spelling, for where `3.10` was meant as text."""

    text: str


def json_rows(lines: Iterator[str], path: Path, *, one_per_line: bool) -> Iterator[Task]:
    """Yield the rows of a JSON or JSON Lines file.

    The content decides the format, since many a `.json` file holds JSON Lines, and the reverse.
    `one_per_line` says that the file's name suggests JSON Lines.
    """
    head: list[str] = []
    filled: list[str] = []
    for line in lines:
        head.append(line)
        if line.strip():
            filled.append(line)
        if len(filled) == 2:
            break
    lines = itertools.chain(head, lines)
    if not filled:
        return
    first = filled[0].strip()
    first_line_is_object = first.startswith("{") and first.endswith("}")
    if first_line_is_object and (one_per_line or len(filled) > 1):
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield from _values(line, path, number)
        return
    pieces, size = [], 0
    for line in lines:
        pieces.append(line)
        size += len(line.encode(errors="surrogatepass"))
        if size > MAX_BYTES:
            raise too_large(f"{path}, which is not JSON Lines,", MAX_BYTES)
    rows = list(_values("".join(pieces), path, 1, arrays=True))
    if len(rows) == 1 and first.startswith("{"):
        rows = _unwrapped(rows[0])
    yield from rows


def _values(text: str, path: Path, line: int, *, arrays: bool = False) -> Iterator[Task]:
    """The objects in a text, or in its arrays, each with the line that it starts on."""
    counted = 0

    def skip(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    def place(position: int) -> str:
        nonlocal line, counted
        if position >= len(text) - 1:  # the end of the text counts as its last line with content
            position = min(position, len(text.rstrip()))
        line += text.count("\n", counted, position)
        counted = position
        return f"{path}, line {line}"

    at, inside = skip(0), False
    try:
        while at < len(text) or inside:
            bracket = "]" if inside else "["
            if arrays and text.startswith(bracket, at):
                at, inside = skip(at + 1), not inside
                continue
            value, end = _DECODER.raw_decode(text, at)
            if not isinstance(value, dict):
                raise ValueError(f"found {json.dumps(value):.40} where a JSON object should be")
            yield Task.at(place(at), value)
            at = skip(end)
            if inside and text.startswith(",", at):
                at = skip(at + 1)
            elif inside and not text.startswith("]", at):
                raise json.JSONDecodeError("Expecting a comma or ]", text, at)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise UsageError(f"{place(error.pos)}: this is not valid JSON. {cause}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{place(at)}: {error}.") from None


def _unwrapped(whole: Task) -> list[Task]:
    """Find the rows in a file that is one JSON object.

    They may stand under a key, under splits or by column. Otherwise the object is the only row.
    """
    file, _, _ = whole.origin.rpartition(", line")
    if any(isinstance(whole.get(name), str) for name in _POSED):
        return [whole]
    values = list(whole.values())
    tables = {key: value for key, value in whole.items() if _is_table(value)}
    wrapper_keys = [key for key in tables if key.lower() in _WRAPPERS or len(whole) == 1]
    wrapper_keys = wrapper_keys or [key for key in tables if tables[key][0].keys() & {*_POSED}]
    if tables and all(role_of(key) for key in tables):
        rows = [row | {"split": key} for key, table in tables.items() for row in table]
    elif len(wrapper_keys) > 1 or (not wrapper_keys and len(tables) == len(whole) > 1):
        raise UsageError(f"{file} has rows under each of {list(tables)}. Keep one list.")
    elif wrapper_keys:
        rows = tables.pop(wrapper_keys[0])
        if isinstance(whole.get("split"), str):
            rows = [row | {"split": row.get("split", whole["split"])} for row in rows]
        if tables:
            log.warning("%s: the rows under %s are left out.", file, list(tables))
    elif whole.keys() >= {"columns", "data"}:  # pandas, with orient="split"
        rows = _zipped(file, whole["columns"], whole["data"])
    elif values and all(isinstance(value, list) for value in values):
        rows = _zipped(file, whole, itertools.zip_longest(*values, fillvalue=...))
    elif values and all(isinstance(value, dict) for value in values):
        named = any(name in whole for name in _POSED)
        if named or all(key.isdecimal() for key in values[0]):  # pandas, by default
            keys = dict.fromkeys(key for column in values for key in column)
            rows = [{name: column.get(key) for name, column in whole.items()} for key in keys]
        else:
            rows = [{"id": key} | row for key, row in whole.items()]
    else:
        return [whole]
    return [Task.at(f"{file}, row {number}", row) for number, row in enumerate(rows, 1)]


def _is_table(value: object) -> bool:
    """Whether a value is a list of one or more objects."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(row, dict) for row in value)


def _zipped(file: str, names: Any, table: Any) -> list[dict[str, Any]]:
    """Pair each row's cells with the column names. A `...` marks a cell that is missing."""
    try:
        return [
            dict(zip(map(str, names), (cell for cell in row if cell is not ...), strict=True))
            for row in table
        ]
    except (TypeError, ValueError):
        raise UsageError(f"{file} holds columns that differ in length.") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, refusing a key that repeats."""
    row = dict(pairs)
    if len(row) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        commonest = max(counts, key=lambda key: counts[key])
        raise ValueError(f"the key {commonest!r} repeats")
    return row


def _finite(text: str) -> float:
    """Parse a finite JSON number, keeping its spelling if Python would print it differently."""
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is not a finite number (write null for a missing one)")
    if repr(number) == text:
        return number
    written = Written(number)
    written.text = text
    return written


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_finite, parse_float=_finite)
