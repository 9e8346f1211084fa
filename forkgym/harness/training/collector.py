"""The first half of a training step: play its tasks into trees."""

import asyncio
import time
from functools import partial
from typing import TYPE_CHECKING, Any

from forkgym.core.protocols import Growth
from forkgym.core.task import Task, derive_seed
from forkgym.core.tree import Tree
from forkgym.harness.config.schema import Budgets
from forkgym.harness.metrics import stats
from forkgym.harness.rollout.guides import Guide
from forkgym.harness.rollout.rollouts import Rollouts
from forkgym.harness.rollout.setup import agent_of
from forkgym.harness.rollout.token_budget import TokenUsage
from forkgym.harness.runs.checkpoints import TrainState
from forkgym.harness.training.algorithm import grown_by
from forkgym.harness.training.batch import Batch
from forkgym.harness.training.demonstrations.sampler import DemonstrationSampler
from forkgym.harness.training.episode_store import EpisodeStore
from forkgym.harness.training.model import TrainedModel
from forkgym.harness.training.plan import Plan
from forkgym.harness.training.rollout_queue import RolloutQueue
from forkgym.harness.training.stages import stage_at
from forkgym.harness.training.survey import Survey
from forkgym.harness.training.task_sampler import TaskSampler

if TYPE_CHECKING:
    from forkgym.harness.rollout.ray.pool import Workers


class RolloutCollector:
    """Gives each step its batch. In an asynchronous run, later batches grow meanwhile."""

    def __init__(
        self,
        plan: Plan,
        model: TrainedModel,
        state: TrainState,
        workers: "Workers | None",
        guide: Guide | None,
        store: EpisodeStore | None,
    ) -> None:
        """`workers` play the episodes on Ray. Without them, this process does."""
        config = plan.config
        self.workers = workers
        self._guide, self._store = guide, store
        self._plan, self._algorithm, self._model, self._state = plan, plan.algorithm, model, state
        self._tasks = TaskSampler(plan)
        self._survey = Survey(plan, self._play_survey)
        self._slots = asyncio.Semaphore(config.concurrency)
        self._demonstrations = None
        if plan.demonstrations:
            arguments = (plan.demonstrations, model.policy, config, state)
            self._demonstrations = DemonstrationSampler(*arguments)
        # An asynchronous run grows task by task, so that no task's forks wait for another task.
        grows_apart = config.staleness and not plan.algorithm.growth_contract.whole_batch
        self._groups_per_step = config.tasks_per_step if grows_apart else 1
        self._queue = RolloutQueue(
            self._grow,
            per_step=self._groups_per_step,
            size=config.tasks_per_step // self._groups_per_step,
            staleness=config.staleness,
            started=state.started,
            carried=state.carried,
        )

    @property
    def unused_tokens(self) -> int:
        """The tokens sampled so far for steps that have not begun."""
        return self._queue.unused_tokens

    def start_batch(self) -> None:
        """Have the next step's trees begin to grow. `next_batch` does so too, if need be."""
        self._queue.start()

    async def next_batch(self) -> Batch:
        """Wait for the next step's trees. Raises if they say nothing about the model."""
        step = self._state.step + 1
        trees, metrics, wait = await self._queue.take(self._model.network.version)
        metrics = metrics | self._survey.take_metrics()
        if stage := stage_at(self._plan.config, step):
            metrics["stage"] = stage.number
        demonstrations = []
        if (count := self._algorithm.demonstrations_for(trees)) is not None:
            rollouts = self._training_rollouts(step, seed=0, spare_seed=0)
            demonstrations = await rollouts.demonstrations(count)
        for tree in (*trees, *demonstrations):
            tree.meta["step"] = step
        self._refuse_if_useless(trees)
        self._model.probe_with(trees)
        seed = derive_seed(self._plan.config.seed, step, "replay")
        replayed = self._store.draw(seed) if self._store else []
        return Batch(step, trees, demonstrations, metrics, time.monotonic(), wait, replayed)

    def end_step(self, batch: Batch) -> dict[str, Any]:
        """Note in the run's state that the batch is used, and return the metrics of its making."""
        self._state.started, self._state.carried = self._queue.started, self._queue.carried
        if not self._demonstrations:
            return batch.metrics
        used = batch.demonstrations if self._algorithm.samples else batch.trees
        return batch.metrics | self._demonstrations.end_step(len(used))

    async def close(self) -> None:
        """Cancel the trees that are still growing."""
        await self._queue.close()

    def rollouts(self, budgets: Budgets, seed: int, **options: Any) -> Rollouts:
        """A `Rollouts` of the current policy, within the run's limit on concurrent episodes."""
        taskset = self._plan.taskset
        options |= {"agent": agent_of(self._plan.config, taskset), "slots": self._slots}
        return Rollouts(taskset.begin, self._model.policy, budgets, seed, **options)

    async def _grow(self, number: int, usage: TokenUsage) -> list[Tree]:
        """Have the growth rule play the run's group of tasks with this number."""
        await self._survey.complete()
        earlier_steps, index = divmod(number, self._groups_per_step)
        step = earlier_steps + 1
        tasks, place = self._tasks.for_step(step), [step]
        if self._groups_per_step > 1:
            tasks, place = [tasks[index]], [step, index]
        seed = derive_seed(self._plan.config.seed, *place)
        spare_seed = derive_seed(self._plan.config.seed, *place, "spare")
        growth = self._algorithm.growth
        if stage := stage_at(self._plan.config, step):
            growth = stage.growth(growth)
        async with self._training_rollouts(step, seed, spare_seed, usage) as rollouts:
            if self.workers and self._algorithm.samples:
                return await self.workers.grow(growth, tasks, rollouts)
            return await grown_by(growth, tasks, rollouts)

    async def _play_survey(self, growth: Growth, tasks: list[Task], seed: int) -> list[Tree]:
        """Play a survey's trees in full, which `tokens_per_task` would cut unevenly."""
        async with self.rollouts(self._plan.config, seed) as rollouts:
            if self.workers:
                return await self.workers.grow(growth, tasks, rollouts)
            return await grown_by(growth, tasks, rollouts)

    def _training_rollouts(
        self, step: int, seed: int, spare_seed: int, usage: TokenUsage | None = None
    ) -> Rollouts:
        config = self._plan.config
        stage = stage_at(config, step)
        return self.rollouts(
            self._algorithm.budgets(stage.budgets(config) if stage else config),
            seed,
            usage=usage,
            timed=True,
            tokens_per_task=config.tokens_per_task,
            label_calls="spans" in self._algorithm.needs,
            vocabulary=self._model.vocabulary,
            spare_tasks=partial(self._tasks.spare, step, spare_seed),
            demonstrate=self._demonstrations.draw if self._demonstrations else None,
            guide=self._guide,
            stored=self._store.of_task if self._store else None,
            forks_cheaply=self._plan.taskset.forks_cheaply(has_agent=bool(config.agent)),
        )

    def _refuse_if_useless(self, trees: list[Tree]) -> None:
        if self._demonstrations:
            self._demonstrations.refuse_if_all_unusable()
        # A batch of overlong prompts is bad luck if others have fitted, and bad input if not.
        has_played_before = self._state.step or self._state.validations
        is_first_sampled = self._algorithm.samples and not has_played_before
        if is_first_sampled or any(turn.error for tree in trees for turn in tree.turns()):
            stats.summarize(trees).whole.check()
