"""Which tasks each training step plays."""

from collections import Counter

from forkgym.core.task import ENV, Task, derive_seed
from forkgym.harness.tasksets.mix import Mix
from forkgym.harness.training.plan import Plan
from forkgym.harness.training.stages import CurrentStage, stage_at


class TaskSampler:
    """Goes through the training tasks in a shuffled order, unless a curriculum chooses others."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._latest: tuple[int, list[Task]] | None = None

    def for_step(self, step: int) -> list[Task]:
        """The tasks of a step, counted from 1. They are chosen once, however often it is asked."""
        if self._latest is None or self._latest[0] != step:
            config = self._plan.config
            stage = stage_at(config, step)
            earlier, seed = step - 1, config.seed
            if stage and stage.settings.weights:  # an order of its own, so that shares are exact
                earlier -= stage.steps_before
                seed = derive_seed(seed, "stage", stage.number)
            usual = self._batch(stage, earlier, config.tasks_per_step, seed)
            self._latest = (step, self._by_curriculum(usual, derive_seed(config.seed, step)))
        return self._latest[1]

    def spare(self, step: int, seed: int, start: int, stop: int) -> list[Task]:
        """A stretch of a separate order, for a growth rule that asks for more than its batch."""
        usual = self._batch(stage_at(self._plan.config, step), 0, stop, seed)[start:]
        return self._by_curriculum(usual, derive_seed(seed, start))

    def _batch(self, stage: CurrentStage | None, earlier: int, size: int, seed: int) -> list[Task]:
        """The batch after so many earlier ones of the shuffled order, with a stage's weights."""
        taskset, tasks = self._plan.taskset, self._plan.tasks
        if stage and stage.settings.weights and isinstance(taskset, Mix):
            return taskset.weighted_batch(stage.settings.weights, tasks, earlier, size, seed)
        return taskset.batch(tasks, earlier, size, seed)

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
