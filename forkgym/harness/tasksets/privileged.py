"""What an environment knows about a task and the policy does not."""

from forkgym.core.errors import UsageError
from forkgym.core.loading import located
from forkgym.core.task import Task
from forkgym.harness.tasksets.taskset import TaskSet


def privileged(taskset: TaskSet, task: Task, *, setting: str = "credit.fields") -> str:
    """What the environment's `privileged` function says about a task.

    `setting` is the one that an error suggests in its place.
    """
    try:
        script = taskset.script("privileged", task)
    except UsageError as error:
        raise UsageError(
            f"{error} Name the task's fields to show in its place, in {setting}."
        ) from None
    try:
        text = script(task)
    except Exception as error:
        raise UsageError(f"`privileged` failed on the task {task.id}: {located(error)}") from error
    if not isinstance(text, str):
        raise UsageError(f"`privileged` must return text, not {text!r:.80}.")
    return text
