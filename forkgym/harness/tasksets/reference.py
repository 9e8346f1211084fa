"""A task's reference answer, which probes score."""

from forkgym.core.errors import UsageError, suggest
from forkgym.core.loading import located
from forkgym.core.task import Task
from forkgym.harness.tasksets.taskset import TaskSet


def reference_answer(taskset: TaskSet, task: Task, field: str | None = None) -> str:
    """The task's `field`, or else what the environment's `answer` function gives for it.

    Of a list of accepted answers, the first is taken.
    """
    answer = _from_field(task, field) if field else _from_environment(taskset, task)
    if isinstance(answer, list | tuple) and answer:
        answer = answer[0]
    if not isinstance(answer, str | int | float) or not str(answer).strip():
        raise UsageError(
            f"The reference answer of the task {task.id} must be text or a number, not "
            f"{answer!r:.80}."
        )
    return str(answer).strip()


def _from_field(task: Task, field: str) -> object:
    if field not in task:
        raise UsageError(
            f"answer_field: the task {task.id} has no {field!r}. {suggest(field, task)}"
        )
    return task[field]


def _from_environment(taskset: TaskSet, task: Task) -> object:
    remedy = "Give it a static method `answer(task)`, or name a field of the task in answer_field."
    try:
        script = taskset.script("answer", task)
    except UsageError as error:
        raise UsageError(f"{error} {remedy}") from None
    try:
        return script(task)
    except Exception as error:
        raise UsageError(
            f"The environment's `answer` failed on the task {task.id}: {located(error)}. {remedy}"
        ) from error
