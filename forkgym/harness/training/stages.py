"""The stages of a run, each with its own mix, budgets and group size, as in Cascade RL."""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from forkgym.algos.parts import PassAtK
from forkgym.core.errors import UsageError, suggest
from forkgym.core.protocols import Growth, Stateful
from forkgym.core.settings import Settings, checked
from forkgym.harness.config.schema import Stage, TrainConfig
from forkgym.harness.tasksets.mix import Mix
from forkgym.harness.tasksets.taskset import TaskSet
from forkgym.harness.training.algorithm import Algorithm

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CurrentStage:
    """The stage that a step is in."""

    number: int
    """Counted from 1."""
    steps_before: int
    settings: Stage

    def budgets(self, config: TrainConfig) -> TrainConfig:
        """The config with this stage's limits on an episode."""
        limits = {"max_turns", "max_episode_tokens"}
        return config.model_copy(update=self.settings.model_dump(include=limits, exclude_none=True))

    def growth(self, usual: Growth) -> Growth:
        """The run's growth rule with this stage's group size."""
        if self.settings.episodes is None:
            return usual
        assert isinstance(usual, Settings)
        return usual.model_copy(update={"episodes": self.settings.episodes})


def stage_at(config: TrainConfig, step: int) -> CurrentStage | None:
    """The stage of a step, counted from 1. The last lasts to the run's end. None without stages."""
    starts = itertools.accumulate((stage.steps for stage in config.stages), initial=0)
    stages = [
        CurrentStage(number, before, stage)
        for number, (before, stage) in enumerate(zip(starts, config.stages, strict=False), 1)
        if before < step
    ]
    return stages[-1] if stages else None


def with_length_of_stages(config: TrainConfig) -> TrainConfig:
    """The config with the stages' steps as its length, unless it gives a length itself."""
    total = sum(stage.steps for stage in config.stages)
    if config.stages and "steps" not in config.model_fields_set:
        return config.model_copy(update={"steps": total})
    if config.steps < total:
        log.warning("Warning: the run ends after %d of its stages' %d steps.", config.steps, total)
    return config


def check_stages(config: TrainConfig, algorithm: Algorithm, taskset: TaskSet) -> None:
    """Raise `UsageError` if any stage cannot be run, before the first one has been paid for."""
    if not config.stages:
        return
    if not algorithm.samples:
        raise UsageError("Stages are for runs that sample episodes.")
    if config.patience:
        raise UsageError(
            "With patience, a mastered stage would end the whole run. Set patience=0, or use a "
            "recipe other than auto."
        )
    if algorithm.curriculum_contract.survey:
        raise UsageError("A curriculum's survey knows nothing of stages. Use one or the other.")
    for number, stage in enumerate(config.stages, 1):
        for problem in _problems(stage, config, algorithm, taskset):
            raise UsageError(f"In stage {number}: {problem}")


def _problems(
    stage: Stage, config: TrainConfig, algorithm: Algorithm, taskset: TaskSet
) -> Iterator[str]:
    members = taskset.parts if isinstance(taskset, Mix) else {}
    if stage.weights and not members:
        yield "weights are for the members of a mix, and the run has none."
    for name in stage.weights:
        if name not in members:
            yield f"the mix has no {name!r}. {suggest(name, members)}"
    for name in ("max_turns", "max_episode_tokens"):
        own, most = getattr(stage, name), getattr(config, name)
        if own and most and own > most:
            yield f"{name} is over the run's {most}, by which memory is planned. Raise the run's."
    if stage.episodes is None:
        return
    growth, credit = algorithm.growth, algorithm.credit
    if not (isinstance(growth, Settings) and "episodes" in type(growth).model_fields):
        yield "the growth rule has no setting `episodes`."
    elif isinstance(growth, Stateful):
        yield "the growth rule has a state, so its `episodes` cannot change."
    else:
        checked(type(growth), growth.model_dump() | {"episodes": stage.episodes}, "stages")
    if isinstance(credit, PassAtK) and credit.k > stage.episodes:
        yield f"credit.k = {credit.k} needs as many episodes."
