"""What a training run will learn from, and for how long. It is settled before a model loads."""

import logging
import math
from dataclasses import dataclass

from forkgym.algos.parts import SOUP
from forkgym.core.errors import UsageError
from forkgym.core.task import Task
from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.tasksets.division import Division
from forkgym.harness.tasksets.taskset import TaskSet
from forkgym.harness.training.algorithm import Algorithm
from forkgym.harness.training.demonstrations.advantaged import AdvantagedEpisodes
from forkgym.harness.training.demonstrations.pool import Demonstrations

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """One run: reinforcement learning, or a supervised run such as a warm start."""

    config: TrainConfig
    """The run's settings, with its length in `steps` even if the user gave `epochs`."""
    algorithm: Algorithm
    taskset: TaskSet
    tasks: list[Task]
    held: list[Task]
    """The validation tasks."""
    evaluation_tasks: list[Task]
    """What `forkgym eval` will play. The run only stores them."""
    demonstrations: Demonstrations | None
    epoch_size: int
    """The number of tasks or, in a supervised run, of demonstrations."""


def make_plan(
    config: TrainConfig,
    algorithm: Algorithm,
    taskset: TaskSet,
    division: Division,
) -> Plan:
    """Read the demonstrations that the algorithm needs, and turn `epochs` into steps."""
    tasks, held, evaluation_tasks = division
    demonstrations: Demonstrations | None = None
    epoch_size = len(tasks)
    if "demonstrations" in algorithm.needs:
        failures = "failures" in algorithm.needs
        if "offline_advantages" in algorithm.needs:
            demonstrations = AdvantagedEpisodes(config, taskset, tasks)
        else:
            demonstrations = Demonstrations(config, taskset, tasks, failures=failures)
        if not algorithm.samples:
            epoch_size = len(demonstrations)
    if config.epochs:
        steps = math.ceil(round(config.epochs * epoch_size / config.tasks_per_step, 9))
        config = config.model_copy(update={"steps": steps, "epochs": None})
    if 0 < config.steps <= algorithm.credit_contract.warmup_steps:
        log.warning(
            "Warning: all %d steps are within credit.warmup_steps, so only the critic learns.",
            config.steps,
        )
    if any(part.observe_validations for part in algorithm.progress_contracts):
        _check_validations_may_steer(config, division)
    if "store" in algorithm.growth_contract.needs:
        _warn_unless_tasks_return(config, algorithm, len(tasks))
    return Plan(
        config, algorithm, taskset, tasks, held, evaluation_tasks, demonstrations, epoch_size
    )


def _check_validations_may_steer(config: TrainConfig, division: Division) -> None:
    """Tasks that steer training cannot also give its final score, which they would flatter."""
    every = config.validation.every
    if every and division.validation and division.evaluation == division.validation:
        raise UsageError(
            "A part of the algorithm adapts to validations, so the final score needs other tasks. "
            "Give the data a test split, or lower validation.tasks to a twentieth of the tasks."
        )
    if not (division.validation and 0 < every < config.steps):
        log.warning(
            "Warning: a part of the algorithm adapts to validations, and none falls between two "
            "steps. Set validation.tasks and validation.every."
        )


def _warn_unless_tasks_return(config: TrainConfig, algorithm: Algorithm, tasks: int) -> None:
    """A growth rule that reads a task's stored trees does nothing until the task comes again."""
    growth, per_step = algorithm.growth, config.tasks_per_step
    reaches = {"steps": (config.steps - 1) * per_step, "replay.size": config.replay.size}
    if isinstance(growth, SOUP):
        reaches["growth.window"] = growth.window * per_step
    if too_low := [name for name, reach in reaches.items() if reach < tasks]:
        log.warning(
            "Warning: the growth rule %r uses a task's earlier trees, and with %d tasks it will "
            "seldom or never find any. Use fewer tasks, or raise %s.",
            config.growth["name"],
            tasks,
            " and ".join(too_low),
        )
