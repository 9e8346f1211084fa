"""The note that tells a teacher what the environment knows about the task."""

import json
from collections.abc import Callable, Sequence
from typing import ClassVar

from forkgym.core.errors import UsageError, suggest
from forkgym.core.settings import Settings
from forkgym.core.task import Task
from forkgym.core.tree import Episode, Tree


class PrivilegedNote(Settings):
    """Tells the teacher the task's reference solution, as in OPSD (arXiv 2601.18734)."""

    needs: ClassVar[tuple[str, ...]] = ("privileged",)

    fields: tuple[str, ...] = ()
    """The task's fields that the teacher sees, in place of the environment's `privileged` text."""

    def __call__(self, tree: Tree, episode: Episode, privileged: Callable[[Task], str]) -> str:
        return reference(tree.task, self.fields, privileged, setting="note.fields")


def reference(
    task: Task, fields: Sequence[str], privileged: Callable[[Task], str], *, setting: str
) -> str:
    """The text about a task that the policy does not see: its `fields`, or else `privileged`'s.

    `setting` is what an error calls `fields`.
    """
    if missing := [name for name in fields if name not in task]:
        name = missing[0]
        raise UsageError(f"{setting}: the task {task.id} has no {name!r}. {suggest(name, task)}")
    known = {name: task[name] for name in fields}
    text = json.dumps(known, ensure_ascii=False) if known else privileged(task)
    return f"For reference: {text}"
