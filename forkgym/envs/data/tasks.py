"""Where tasks come from, and their splits."""

import json
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from forkgym.core.errors import UsageError, suggest
from forkgym.core.task import Task
from forkgym.envs.data.rows import Columns, File, is_hub, mapped, read_rows
from forkgym.envs.data.text import MAX_BYTES

TaskSource = File | Mapping[str, File] | Sequence[Mapping[str, Any]]
"""A file, a file per split, or the rows themselves."""

_MARKS = ("task.md", "question.txt")
"""What a task's folder holds: for Workspace, and in APPS."""


def load_tasks(source: TaskSource, columns: Columns | None = None) -> list[Task]:
    if isinstance(source, str | os.PathLike):
        return read_tasks(source, columns=columns)
    if not isinstance(source, Mapping):
        return [mapped(task, columns or {}) for task in as_tasks(source)]
    tasks = []
    for name, file in source.items():
        for task in read_tasks(file, columns=columns):
            task["split"] = name
            tasks.append(task)
    return tasks


def as_tasks(rows: Iterable[Mapping[str, Any]]) -> list[Task]:
    """Rows made in Python. They are stored with every tree, so they must be JSON data."""
    tasks = []
    for number, row in enumerate(rows):
        try:
            if not isinstance(row, Mapping):
                raise TypeError(f"it is a {type(row).__name__}, not a dict")
            tasks.append(row.clone() if isinstance(row, Task) else Task(row))
            json.dumps(tasks[-1], allow_nan=False, sort_keys=True)
        except (TypeError, ValueError) as error:
            raise UsageError(f"Task {number} must be a dict of JSON data: {error}.") from error
    return tasks


def read_tasks(path: File, *, columns: Columns | None = None) -> list[Task]:
    """The rows of a JSON, JSON Lines, CSV, TSV or Parquet file, or of `hf:ID[:config][:split]`.

    `columns` renames, as in `{"question": "Frage"}`. Of a folder, each task's folder is a row.
    """
    if not is_hub(path) and (folder := Path(path).expanduser()).is_dir():
        return _folders(folder.absolute())
    if not (tasks := list(read_rows(path, columns, MAX_BYTES))):
        raise UsageError(f"{path} holds no tasks.")
    return tasks


def _folders(top: Path) -> list[Task]:
    inside = sorted(p for p in top.iterdir() if p.is_dir() and not p.name.startswith((".", "__")))
    if any((top / mark).exists() for mark in _MARKS):
        inside = [top]
    if not any((folder / mark).exists() for folder in inside for mark in _MARKS):
        raise UsageError(
            f"{top} is a folder, and no task in it has a task.md. Name a file, or a Hugging Face "
            "data set's folder as hf:FOLDER."
        )
    return [Task.at(str(folder), {"id": folder.name, "folder": str(folder)}) for folder in inside]


def find_task(tasks: Sequence[Task], choice: object) -> Task:
    """By index or by id."""
    if isinstance(choice, numbers.Integral) and 0 <= int(choice) < len(tasks):
        return tasks[int(choice)]
    for task in tasks:
        if task.id == choice:
            return task
    if isinstance(choice, str) and choice.isdecimal():
        return find_task(tasks, int(choice))
    raise UsageError(f"None of the {len(tasks)} tasks has the id or index {choice!r}.")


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
