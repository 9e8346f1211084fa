"""Choose how many episodes are played at once, and by how many Ray workers."""

import importlib.util
import math
import sys
from dataclasses import dataclass
from types import ModuleType

from forkgym.envs.tool_env import ToolEnv
from forkgym.harness.config.schema import RunConfig, TrainConfig
from forkgym.harness.tasksets.mix import Mix
from forkgym.harness.tasksets.taskset import TaskSet
from forkgym.harness.training.algorithm import Algorithm
from forkgym.harness.training.compatibility import missing_inputs

_EPISODES_PER_WORKER = 128
_USUAL_GROUP = 8
_PROGRAMS_PER_CORE = 4
_FEWEST_EPISODES = 32
_STARTERS_OF_PROGRAMS = (
    *("subprocess", "playwright", "forkgym.envs.sandbox", "forkgym.envs.containers"),
    *("forkgym.envs.builtin.web", "forkgym.envs.builtin.worlds", "forkgym.envs.adapters"),
)


@dataclass(frozen=True)
class Playing:
    """The settings `concurrency` and `ray.workers`, each with the reason for its value."""

    concurrency: int
    why_concurrency: str
    workers: int
    why_workers: str


def choose_playing(
    config: RunConfig,
    taskset: TaskSet,
    algorithm: Algorithm | None,
    *,
    capacity: int,
    cores: int,
    nodes: int,
    workers: int | None,
) -> Playing:
    """Keep the servers busy, as far as the environment and the machines allow.

    Args:
        config: The run's settings. A `concurrency` that it sets is kept.
        taskset: Its environment, loaded.
        algorithm: Its algorithm, or None for an evaluation.
        capacity: The number of episodes in progress that keeps the servers busy.
        cores: The CPU cores of one node that the servers and learners leave.
        nodes: The number of nodes.
        workers: The user's `ray.workers`, if that is set.
    """
    is_heavy = bool(config.agent) or _starts_programs(taskset)
    concurrency, why = capacity, "to keep the servers busy"
    if "concurrency" in config.model_fields_set:
        concurrency, why = config.concurrency, "as set"
    elif taskset.exclusive:
        concurrency, why = 1, "since the episodes share state"
    elif is_heavy and capacity > (most := _PROGRAMS_PER_CORE * cores * nodes):
        concurrency, why = max(most, _FEWEST_EPISODES), "for the cores, since episodes run programs"

    def playing(workers: int, why_workers: str) -> Playing:
        return Playing(concurrency, why, workers, why_workers)

    in_progress = min(concurrency, episodes_at_hand(config) or concurrency)
    wanted = min(math.ceil(in_progress / _EPISODES_PER_WORKER), cores * nodes)
    if workers is not None:
        return playing(workers, "as set")
    if is_heavy:
        # The concurrency counts on the cores of all nodes, so each needs equally many workers.
        wanted = min(math.ceil(wanted / nodes) * nodes, concurrency)
    if wanted < 2:
        return playing(0, "since one process should keep up")
    if not _suits_workers(config, algorithm):
        return playing(0, "since the growth rule or max_cost needs the run's own process")
    if importlib.util.find_spec("ray") is None:
        return playing(0, "since Ray is not installed; the [ray] extra would speed this run up")
    return playing(wanted, f"one for each {math.ceil(in_progress / wanted)} episodes")


def episodes_at_hand(config: RunConfig) -> int | None:
    """About how many episodes a training run can play at once. An evaluation gives None."""
    if not isinstance(config, TrainConfig):
        return None
    group = config.growth.get("episodes")
    per_task = group if isinstance(group, int) else _USUAL_GROUP
    return config.tasks_per_step * per_task * (config.staleness + 1)


def _suits_workers(config: RunConfig, algorithm: Algorithm | None) -> bool:
    if not (isinstance(config, TrainConfig) and algorithm):
        return getattr(config, "max_cost", None) is None
    on_ray = config.model_copy(update={"ray": config.ray.model_copy(update={"workers": 1})})
    return not any(missing_inputs(algorithm, on_ray))


def _starts_programs(taskset: TaskSet) -> bool:
    """Whether episodes seem to run programs, by what the files of their classes import."""
    if isinstance(taskset, Mix):
        return any(map(_starts_programs, taskset.parts.values()))
    for kind in set(taskset.kind.__mro__) - set(ToolEnv.__mro__):
        module = sys.modules.get(kind.__module__)
        for value in vars(module).values() if module else ():
            origin = value.__name__ if isinstance(value, ModuleType) else _module_of(value)
            if origin.startswith(_STARTERS_OF_PROGRAMS):
                return True
    return False


def _module_of(value: object) -> str:
    return str(getattr(value, "__module__", ""))
