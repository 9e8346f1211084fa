"""Which tasks each training step plays."""

from collections import Counter

from forkgym.core.task import ENV, Task, derive_seed
from forkgym.harness.training.plan import Plan


class TaskSampler:
    """Goes through the training tasks in a shuffled order, unless a curriculum chooses others."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._latest: tuple[int, list[Task]] | None = None

    def for_step(self, step: int) -> list[Task]:
        """The tasks of a step, counted from 1. They are chosen once, however often it is asked."""
        if self._latest is None or self._latest[0] != step:
            plan, config = self._plan, self._plan.config
            usual = plan.taskset.batch(plan.tasks, step - 1, config.tasks_per_step, config.seed)
            self._latest = (step, self._by_curriculum(usual, derive_seed(config.seed, step)))
        return self._latest[1]

    def spare(self, seed: int, start: int, stop: int) -> list[Task]:
        """A stretch of a separate order, for a growth rule that asks for more than its batch."""
        usual = self._plan.taskset.batch(self._plan.tasks, 0, stop, seed)[start:]
        return self._by_curriculum(usual, derive_seed(seed, start))

    def _by_curriculum(self, usual: list[Task], seed: int) -> list[Task]:
        """The curriculum's tasks in place of these, with as many from each member of a mix."""
        curriculum = self._plan.algorithm.curriculum
        if not curriculum:
            return usual
        chosen = []
        for member, count in Counter(task.get(ENV) for task in usual).items():
            tasks = self._plan.tasks
            if member:
                tasks = [task for task in tasks if task[ENV] == member]
            chosen += curriculum(tasks, count, derive_seed(seed, "curriculum", member))
        return chosen
