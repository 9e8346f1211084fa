"""Task files in JSON Lines, and their splits."""

import codecs
import gzip
import json
import math
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from forkgym.core.errors import UsageError, suggest
from forkgym.core.task import Task

File = str | os.PathLike[str]
TaskSource = File | Mapping[str, File] | Sequence[Mapping[str, Any]]
"""A file, a file per split, or the rows themselves."""

MAX_BYTES = 2**30
# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def load_tasks(source: TaskSource) -> list[Task]:
    if isinstance(source, str | os.PathLike):
        return read_tasks(source)
    if isinstance(source, Mapping):
        return [Task(row, split=name) for name, file in source.items() for row in read_tasks(file)]
    return as_tasks(source)


def as_tasks(rows: Iterable[Mapping[str, Any]]) -> list[Task]:
    """Rows made in Python. They are stored with every tree, so they must be JSON data."""
    tasks = []
    for number, row in enumerate(rows):
        try:
            if not isinstance(row, Mapping):
                raise TypeError(f"it is a {type(row).__name__}, not a dict")
            tasks.append(Task(row))
            json.dumps(tasks[-1], allow_nan=False, sort_keys=True)
        except (TypeError, ValueError) as error:
            raise UsageError(f"Task {number} must be a dict of JSON data: {error}.") from error
    return tasks


def read_tasks(path: File) -> list[Task]:
    """One JSON object a line, plain or gzipped. Blank lines are skipped."""
    tasks = []
    # Not `splitlines`, which also cuts at separators that JSON allows inside a string.
    for number, line in enumerate(re.split(r"\r\n|\r|\n", _read_text(Path(path))), 1):
        line = line.lstrip("\ufeff")  # at the start of each file that was joined into this one
        if not line.strip():
            continue
        try:
            row = json.loads(
                line, object_pairs_hook=_object, parse_constant=_finite, parse_float=_finite
            )
            if not isinstance(row, dict):
                raise ValueError(f"found a JSON {type(row).__name__}")
        except (ValueError, RecursionError) as error:
            cause = str(error)
            if isinstance(error, json.JSONDecodeError):
                cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            raise UsageError(
                f"{path}, line {number}: {cause}. Each line must be one JSON object."
            ) from error
        tasks.append(Task(row))
    if not tasks:
        raise UsageError(f"{path} holds no tasks.")
    return tasks


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            zipped = file.peek(2)[:2] == b"\x1f\x8b"
            data = (gzip.GzipFile(fileobj=file) if zipped else file).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read the task file {path}: {cause}.") from error
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} holds more than the limit of {MAX_BYTES >> 20} MiB of tasks.")
    return decode_text(data, path)


def decode_text(data: bytes, path: File) -> str:
    """UTF-8, or what a byte order mark says. No other encoding is guessed."""
    encoding = next((name for marks, name in _MARKS if data.startswith(marks)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    else:
        if "\0" not in text:
            return text
        line = text.count("\n", 0, text.index("\0")) + 1
    raise UsageError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError(f"the key {Counter(k for k, _ in pairs).most_common(1)[0][0]!r} repeats")
    return row


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number (write null for a missing one)")
    return number


def in_split(tasks: Sequence[Task], split: str) -> list[Task]:
    chosen = [task for task in tasks if task.split == split.lower()]
    if chosen:
        return chosen
    if names := {task.split for task in tasks if task.split}:
        raise UsageError(f"No task is in the split {split!r}. {suggest(split, names)}")
    raise UsageError(f"No task is in the split {split!r}: the tasks have no `split` field.")


def first_split(tasks: Sequence[Task], *names: str) -> list[Task]:
    """The tasks of the first of these splits that has any."""
    present = {task.split for task in tasks}
    return next((in_split(tasks, name) for name in names if name in present), [])
