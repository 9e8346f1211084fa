"""Score the model on held-out tasks before, during and after training."""

from dataclasses import dataclass

from forkgym.core.concurrency import uninterrupted
from forkgym.core.task import Task
from forkgym.core.tree import Tree
from forkgym.harness.config.schema import Attempts, TrainConfig
from forkgym.harness.console import transcript
from forkgym.harness.metrics import stats
from forkgym.harness.rollout.play_tasks import Job, eval_seed, play_all
from forkgym.harness.runs.checkpoints import TrainState
from forkgym.harness.training.checkpointer import Checkpointer
from forkgym.harness.training.collector import RolloutCollector
from forkgym.harness.training.model import TrainedModel
from forkgym.harness.training.step_log import Row, StepLog


@dataclass
class Validator:
    """Plays plain episodes, with no growth rule, so that its scores are the policy's own."""

    config: TrainConfig
    tasks: list[Task]
    """The held-out tasks. If there are none, validation is skipped."""
    model: TrainedModel
    state: TrainState
    collector: RolloutCollector
    log: StepLog
    checkpointer: Checkpointer

    @property
    def is_due(self) -> bool:
        """A validation is due if none counts yet, and after every `validation.every` steps."""
        if not self.tasks:
            return False
        step, every = self.state.step, self.config.validation.every
        return not self.state.validations or (every > 0 and step % every == 0)

    async def validate(self) -> None:
        """Score the current weights and save them, unless this step has been validated already."""
        step = self.state.step
        if not self.tasks or any(done["step"] == step for done in self.state.validations):
            return
        await self.model.sync_weights()
        trees = await self._play()
        summary = stats.summarize(trees, self.config.validation.samples)
        summary.check()
        row = {"step": step, **summary.figures()}
        self._keep_example(trees)
        await uninterrupted(self._record(trees, row))
        self.log.show_validation(row)
        await self.checkpointer.save()

    async def _record(self, trees: list[Tree], row: Row) -> None:
        with self.checkpointer.changing():
            await self.log.record_validation(trees, row)

    async def _play(self) -> list[Tree]:
        config, validation = self.config, self.config.validation
        budgets = config
        if validation.temperature is not None:
            sampling = config.sampling.model_copy(update={"temperature": validation.temperature})
            budgets = config.model_copy(update={"sampling": sampling})
        meta = {"step": self.state.step}
        rollouts = self.collector.rollouts(budgets, eval_seed(config.seed), meta=meta)
        roots = [rollouts.plant(task) for task in self.tasks]
        jobs = (Job(root, [*range(validation.samples)]) for root in roots)
        await play_all(rollouts, jobs, Attempts(), lambda _: None, self.collector.workers)
        return [root.tree for root in roots]

    def _keep_example(self, trees: list[Tree]) -> None:
        """Keep one task's first and latest transcript. Prefer a task that failed at first."""
        episodes = [tree.episodes()[0] for tree in trees]
        if not self.state.shown:
            failed = (number for number, episode in enumerate(episodes) if not episode.success)
            self.state.example = next(failed, 0)
        self.state.shown[1:] = [transcript(episodes[self.state.example])]
