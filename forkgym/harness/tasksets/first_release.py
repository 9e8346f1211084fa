"""The division of tasks that forkgym's first release made, which its runs need in order to resume.

It may validate on the test split, so no new run uses it. It must never change: a stored run holds a
hash of its result.
"""

from forkgym.core.task import GROUP, Task, derive_seed
from forkgym.envs.data.tasks import first_split
from forkgym.harness.tasksets.division import Division, fair_sample
from forkgym.harness.tasksets.mix import Mix, tagged
from forkgym.harness.tasksets.seeded import seeded_tasks
from forkgym.harness.tasksets.taskset import TaskSet

_HELD_OUT = ("validation", "valid", "val", "dev", "test")


def first_release_division(taskset: TaskSet, count: int, seed: int) -> Division:
    """The tasks that such a run trained and validated on. It set none aside for evaluation."""
    if not isinstance(taskset, Mix):
        train, validation = _divide(taskset, count, seed)
        return Division(train, validation, [])
    train, validation, taken = [], [], set[str]()
    for name, part in taskset.parts.items():
        own, held = _divide(part, taskset.share_of(count), seed)
        train += tagged(name, own)
        validation += tagged(name, held)
        if part.tasks:
            taken |= {task.fingerprint for task in (*held, *_reserved(part))}
    return Division([task for task in train if task.fingerprint not in taken], validation, [])


def _divide(taskset: TaskSet, count: int, seed: int) -> tuple[list[Task], list[Task]]:
    if not taskset.tasks:
        return seeded_tasks("train", 1024), seeded_tasks("test", count)
    train = [task for task in taskset.tasks if task.split in (None, "train")]
    if taskset.eval_data:
        held = first_split(taskset.eval_data, *_HELD_OUT) or taskset.eval_data
    else:
        held = first_split(taskset.tasks, *_HELD_OUT)
    if not held:
        groups = {task.fingerprint: str(task.get(GROUP, task.fingerprint)) for task in train}
        order = sorted({*groups.values()}, key=lambda group: derive_seed(seed, "held out", group))
        chosen = set(order[: min(count, max(1, len(order) // 10))])
        distinct = {task.fingerprint: task for task in train if groups[task.fingerprint] in chosen}
        held = list(distinct.values())
    taken = {task.fingerprint for task in (*held, *_reserved(taskset))}
    return [task for task in train if task.fingerprint not in taken], fair_sample(held, count)


def _reserved(taskset: TaskSet) -> list[Task]:
    own = [task for task in taskset.tasks if task.split in _HELD_OUT]
    return own + (first_split(taskset.eval_data, *_HELD_OUT) or taskset.eval_data)
