"""Refuse a curriculum that does not fit the run's settings or its environment."""

from collections.abc import Iterator

from forkgym.algos.parts import Composition, Passes, SweetRL
from forkgym.core.contracts import GrowthContract
from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.tasksets.taskset import TaskSet
from forkgym.harness.training.algorithm import Algorithm


def misfits(algorithm: Algorithm, config: TrainConfig, taskset: TaskSet) -> Iterator[str]:
    """Yield each reason for which the curriculum cannot work, as the rest of a sentence on it."""
    contract, schedule = algorithm.curriculum_contract, algorithm.schedule
    if contract.remembers_tasks and taskset.seeded:
        yield "remembers tasks, and an environment without tasks poses a new problem each time"
    forks = contract.survey is not None and GrowthContract.of(contract.survey).forks
    if forks and taskset.fork_mode == "none":
        yield f"surveys tasks by forks, and {taskset.kind.__name__} cannot be forked"
    minibatches = schedule.minibatches if isinstance(schedule, Passes) else 1
    if contract.loss_weights and config.tasks_per_step < 2 * minibatches:
        yield (
            "weighs the tasks of an update against each other, so tasks_per_step must be at least "
            f"{2 * minibatches}"
        )
    if isinstance(algorithm.curriculum, Composition):
        yield from _misfits_of_pairs(algorithm, config)


def _misfits_of_pairs(algorithm: Algorithm, config: TrainConfig) -> Iterator[str]:
    if not config.wrappers or config.wrappers[-1].get("name") != "compose":
        yield "makes pairs of tasks, which need 'compose' as the last of the wrappers"
    if config.agent:
        yield "poses a second task after the answer, when an agent's own loop has ended"
    reads_the_task = algorithm.has_teacher or algorithm.needs & {"guide", "prober"}
    if reads_the_task or config.guide.source == "oracle" or isinstance(algorithm.credit, SweetRL):
        yield "makes pairs of tasks, of which a guide, a probe, a judge or a teacher knows only one"
