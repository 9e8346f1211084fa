"""A workspace's task: the files to work on, the hidden tests, and a reference solution."""

import functools
import os
import random
import tomllib
from pathlib import Path
from typing import Any

from forkgym.core.errors import UsageError, suggest
from forkgym.core.task import SOURCE, Task
from forkgym.envs.builtin.code import exercises
from forkgym.envs.builtin.code.hidden_tests import check_tests
from forkgym.envs.builtin.code.isolation import check_isolable
from forkgym.envs.builtin.code.layout import Project
from forkgym.envs.data import fields
from forkgym.envs.data.text import decode_text
from forkgym.envs.sandbox.files import as_folder, read_folder

REPAIR = "A function in helpers.py has a bug, and `python -m pytest` fails. Fix it."
_PARTS = ("files", "hidden", "solution")
# History and compiled code may hold the answer, or the tests.
_LEFT_OUT = (".git", ".hg", ".svn", "__pycache__", ".pytest_cache", ".DS_Store")


def read_project(row: Task, limit: int) -> dict[str, Any]:
    """Convert a row, or the folder that it names, to the fields of a `Workspace` task.

    A folder's files stay on disk, so that they are not stored again with every tree. `limit` is
    the most bytes to read from each of its parts.
    """
    if path := fields.text(row, "folder", SOURCE):
        folder = Path(path).expanduser().absolute()
        try:
            project = _from_disk(folder, limit)
            task = _settings(folder) | {"contents": project.hash, SOURCE: str(folder)}
        except OSError as error:
            raise ValueError(f"cannot read {error.filename}: {error.strerror}") from None
    else:
        task = {"instruction": fields.needed(row, "instruction", "prompt", "question")}
        isolated = fields.text(row, "isolated").lower()
        if isolated not in ("true", "false", ""):
            raise ValueError(f"isolated must be true or false, not {isolated!r}")
        task["isolated"] = isolated != "false"
        task |= {part: dict(fields.nested(fields.first(row, part)) or {}) for part in _PARTS}
        project = project_of(Task(task))
    check_tests(project.hidden)
    if task["isolated"]:
        check_isolable(project)
    return task


def project_of(task: Task) -> Project:
    """Load a task's project, from its folder on disk or from its fields."""
    if SOURCE in task:
        return _unchanged(task[SOURCE], task["contents"])
    return Project(*(as_folder(task[part]) for part in _PARTS))


@functools.lru_cache(32)
def _unchanged(folder: str, contents: str) -> Project:
    """Read a project from disk, and refuse it if its hash is no longer `contents`."""
    project = _from_disk(Path(folder), limit=2**30)
    if project.hash != contents:
        raise UsageError(f"{folder} has changed since the run began.")
    return project


def _from_disk(folder: Path, limit: int) -> Project:
    if not (folder / "files").is_dir():
        raise ValueError("there is no folder `files`, for what the agent starts with")
    parts = (folder / part for part in _PARTS)
    return Project(*(read_folder(p, limit, _LEFT_OUT) if p.is_dir() else {} for p in parts))


def _settings(folder: Path) -> dict[str, Any]:
    """Read the instruction from task.md, and the options from task.toml if there is one."""

    def text(name: str) -> str:
        return decode_text((folder / name).read_bytes(), folder / name).strip()

    try:
        given = tomllib.loads(text("task.toml")) if (folder / "task.toml").exists() else {}
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"task.toml is not valid TOML: {error}") from None
    kinds = {"isolated": bool, "split": str}
    for key, value in given.items():
        if key not in kinds:
            raise ValueError(f"task.toml has the unknown key {key!r}. {suggest(key, kinds)[:-1]}")
        if not isinstance(value, kinds[key]):
            raise ValueError(f"in task.toml, {key} must be a {kinds[key].__name__}")
    if not (instruction := text("task.md")):
        raise ValueError("task.md is empty")
    return {"instruction": instruction, "isolated": True} | given


def repair_task(split: str, index: int, seed: int = 0) -> dict[str, Any]:
    """Generate a task to repair a module of three functions, of which one has a bug."""
    rng = random.Random(f"repair-{split}-{index}-{seed}")
    made = exercises.draw(rng, split, 3)
    broken = rng.choice(made)

    def module(bug: exercises.Exercise | None) -> str:
        return "\n\n".join(each.head + (each.wrong if each is bug else each.right) for each in made)

    def tests(count: int | None) -> str:
        functions = (
            f"def test_{each.name}():\n" + "".join(f"    {test}\n" for test in each.tests[:count])
            for each in made
        )
        names = ", ".join(sorted(each.name for each in made))
        return "\n\n".join([f"from helpers import {names}\n", *functions])

    return {
        "instruction": REPAIR,
        "files": {"helpers.py": module(broken), "test_helpers.py": tests(1)},
        "hidden": {"test_helpers.py": tests(None)},
        "solution": {"helpers.py": module(None)},
    }


def write_repair_tasks(folder: str | os.PathLike[str], count: int, seed: int = 0) -> None:
    """Write generated tasks for `Workspace`, each a module of three functions with one bug.

    Every fifth task is in the test split.

    Args:
        folder: The folder to write them in, as `repair-0000`, `repair-0001` and so on.
        count: How many tasks to write.
        seed: The seed that the tasks are drawn from.

    Raises:
        UsageError: If `folder` exists and is not empty.

    Example:
        write_repair_tasks("tasks", 50)
        env = Workspace(data="tasks")
    """
    if Path(folder).exists() and any(Path(folder).iterdir()):
        raise UsageError(f"{folder} is not empty.")
    for index in range(count):
        split = "test" if index % 5 == 4 else "train"
        task = repair_task(split, index, seed)
        files = {f"{part}/{name}": text for part in _PARTS for name, text in task[part].items()}
        files["task.md"] = task["instruction"] + "\n"
        files["task.toml"] = f'split = "{split}"\n'
        for name, text in files.items():
            path = Path(folder, f"repair-{index:04}", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
