"""The training loop: grow trees, assign credit, update, and keep the run's files in step."""

import asyncio
import json
import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forkgym.core import tree_format
from forkgym.core.concurrency import uninterrupted
from forkgym.core.errors import UsageError
from forkgym.core.garbage import full_collections_postponed
from forkgym.core.task import ENV, Task, derive_seed
from forkgym.core.tree import Tree
from forkgym.harness import checkpoints, files, stats, tracking
from forkgym.harness.algorithm import Algorithm
from forkgym.harness.allowance import Usage
from forkgym.harness.config import Attempts, Budgets, TrainConfig
from forkgym.harness.critics import Counsel
from forkgym.harness.demonstrations import Demonstrations
from forkgym.harness.evaluation import Job, eval_seed, play_all
from forkgym.harness.feed import Batch, Feed
from forkgym.harness.health import Health
from forkgym.harness.progress import Display, headline, transcript
from forkgym.harness.rollouts import Rollouts, memory_for
from forkgym.harness.stored_run import FORMAT
from forkgym.harness.workload import Workload

if TYPE_CHECKING:
    from forkgym.harness.trainee import Trainee
    from forkgym.harness.workers.pool import Workers

log = logging.getLogger(__name__)

_TRIED = 64
_SCORES = ("mean_reward", "success_rate", "success_rate_with_errors")
GROWING = ("trees.jsonl", "metrics.jsonl", "validation_trees.jsonl", "validation.jsonl")


def _forget_candidates(trees: Sequence[Tree], keep: int) -> None:
    """Those that only the growth rule asked for would fill most of the run's file."""
    for tree in trees:
        tree.meta["sampling"] = tree.meta["sampling"] | {"top_logprobs": keep}
        for turn in tree.turns():
            turn.top_logprobs = [top[:keep] for top in turn.top_logprobs if keep]


@dataclass
class Loop:
    config: TrainConfig
    algorithm: Algorithm
    workload: Workload
    tasks: list[Task]
    held: list[Task]
    demonstrations: Demonstrations | None
    trainee: "Trainee"
    folder: Path
    state: checkpoints.State
    display: Display
    track: tracking.Track
    workers: "Workers | None"
    out: Path
    """The `--out` that resumes this run: `folder` or, for a warm start, the folder around it."""
    _probe: list[int] = field(default_factory=list)
    _consistent: bool = True
    """Whether the weights and the files are those of `state`; not so during an update."""
    _drawn: Counter[str] = field(default_factory=Counter)
    _unused_tokens: int = 0

    def __post_init__(self) -> None:
        config = self.config
        self._health = Health(str(self.trainee.network.dtype).removeprefix("torch."))
        self._slots = asyncio.Semaphore(config.concurrency)
        # Task by task where that is of use, so that a slow one holds up no other.
        apart = config.staleness and not getattr(self.algorithm.growth, "whole_batch", False)
        self._lots_per_step = config.tasks_per_step if apart else 1
        self._batch = lru_cache(1)(self._tasks_of)

    def _tasks_of(self, step: int) -> list[Task]:
        config = self.config
        usual = self.workload.batch(self.tasks, step, config.tasks_per_step, config.seed)
        return self._chosen(usual, derive_seed(config.seed, step + 1))

    async def train(self, deadline: float) -> None:
        config, state = self.config, self.state
        lots = (self._lots_per_step, config.tasks_per_step // self._lots_per_step)
        feed = Feed(self._grow, *lots, config.staleness, state.started, state.carried)
        every = config.checkpoint_every or (1 if config.learner.lora_rank else 10)
        try:
            await self._validate_if_due()
            with self.display.bar("steps", config.steps, state.step) as advance:
                while not self._limit() and time.monotonic() < deadline:
                    await self._step(feed)
                    advance()
                    if state.step % every == 0:
                        await self._save()
                    await self._validate_if_due()
            self._unused_tokens = feed.unused_tokens
            await feed.close()
            await self._validate()
            await self._save()
        except (Exception, asyncio.CancelledError):
            await feed.close()
            if self._consistent and state.step:
                await self._save()
                self.display.say(
                    f"Step {state.step} is saved. To resume, run the same command with "
                    f"--out {self.out}"
                )
            raise

    def _limit(self) -> str | None:
        """The setting by which the run is complete, if it is."""
        if self.state.step >= self.config.steps:
            return "steps"
        spent = self.state.sampled_tokens >= (self.config.token_limit or float("inf"))
        return "token_limit" if spent else None

    def _rollouts(self, budgets: Budgets, seed: int, **more: Any) -> Rollouts:
        more |= {"agent": self.workload.agent, "slots": self._slots}
        return Rollouts(self.workload.begin, self.trainee.policy, budgets, seed, **more)

    def _sampling(self, seed: int, spare: int, usage: Usage | None = None) -> Rollouts:
        return self._rollouts(
            self.algorithm.budgets(self.config),
            seed,
            usage=usage,
            tokens_per_task=self.config.tokens_per_task,
            label_calls="spans" in getattr(self.algorithm.credit, "needs", ()),
            vocabulary=self.trainee.vocabulary,
            spare_tasks=lambda start, end: self._chosen(
                self.workload.batch(self.tasks, 0, end, spare)[start:], derive_seed(spare, start)
            ),
            demonstrate=self._demonstrate if self.demonstrations else None,
        )

    async def _grow(self, number: int, usage: Usage) -> list[Tree]:
        config, (step, place) = self.config, divmod(number, self._lots_per_step)
        tasks, where = self._batch(step), [step + 1]
        if self._lots_per_step > 1:
            tasks, where = [tasks[place]], [step + 1, place]
        seed, spare = derive_seed(config.seed, *where), derive_seed(config.seed, *where, "spare")
        async with self._sampling(seed, spare, usage) as rollouts:
            if self.workers and self.algorithm.samples:
                return await self.workers.grow(self.algorithm.growth, tasks, rollouts)
            return await self.algorithm.grow(tasks, rollouts)

    async def _step(self, feed: Feed) -> None:
        step, began = self.state.step + 1, time.monotonic()
        drawn = self._drawn = Counter(self.state.demonstrated)
        await self.trainee.publish(self._probe)
        trees, figures = await feed.take(self.trainee.network.version)
        shown = await self.algorithm.mixed_in(trees, self._sampling(0, 0))
        for tree in (*trees, *shown):
            tree.meta["step"] = step
        if self.demonstrations:
            self._check_demonstrations(drawn.total())
        # A batch of overlong prompts is bad luck if others have fitted, and bad input if not.
        fitted = self.state.step or self.state.validations
        if (not fitted and self.algorithm.samples) or any(
            turn.error for tree in trees for turn in tree.turns()
        ):
            stats.summarize(trees).whole.check()
        with full_collections_postponed():
            await uninterrupted(self._learn(Batch(trees, figures), shown, feed, began))

    def _check_demonstrations(self, drawn: int) -> None:
        assert self.demonstrations is not None
        skipped = self.demonstrations.skipped
        is_last = self.state.step + 1 == self.config.steps
        enough = is_last or drawn >= min(_TRIED, len(self.demonstrations))
        if enough and 0 < drawn == self.state.skipped + skipped.total():
            raise UsageError(
                f"None of {drawn} demonstrations could be used: {', or '.join(skipped)}."
            )

    def _chosen(self, usual: list[Task], seed: int) -> list[Task]:
        """The curriculum's tasks in place of these, with as many from each member of a mix."""
        if not (curriculum := self.algorithm.curriculum):
            return usual
        chosen = []
        for name, count in Counter(task.get(ENV) for task in usual).items():
            own = [task for task in self.tasks if task[ENV] == name] if name else self.tasks
            chosen += curriculum(own, count, derive_seed(seed, "curriculum", name))
        return chosen

    async def _demonstrate(self, count: int, failed: bool, cue: str | None) -> list[Tree]:
        assert self.demonstrations is not None
        drawn = self._drawn
        pool, policy = "failed" if failed else "good", self.trainee.policy
        if not self.demonstrations.pools[pool]:
            raise UsageError('To draw failed episodes, a part must list "failures" in its `needs`.')
        drawn[pool] += count
        places = range(drawn[pool] - count, drawn[pool])
        limit = min(
            filter(None, (self.config.max_context, policy.sampler.max_context)), default=None
        )
        memory = memory_for(policy, self.config)
        return await self.demonstrations.draw(pool, places, cue, memory, limit)

    async def _learn(self, batch: Batch, shown: Sequence[Tree], feed: Feed, began: float) -> None:
        algorithm, trainee, state, trees = self.algorithm, self.trainee, self.state, batch.trees
        sampled, seed = time.monotonic(), derive_seed(self.config.seed, state.step + 1, "critic")
        counsel = Counsel(trainee, self.config, self.workload, seed) if trainee.critic else None
        if trainee.publisher:
            await trainee.publisher.make_room()
        self._consistent = False
        learnt = await algorithm.learn(trees, shown, trainee, counsel, self.config.staleness)
        summary = stats.summarize(trees)
        row = {"step": state.step + 1, **summary.figures(), **summary.whole.growth_figures()}
        row |= learnt | batch.figures
        row["sampled_tokens"] += row.get("proposed_tokens", 0) + row.get("stale_tokens", 0)
        if self.demonstrations:
            row["demonstrations"] = len(shown if algorithm.samples else trees)
            row["skipped_demonstrations"] = dict(self.demonstrations.skipped)
            state.skipped += self.demonstrations.skipped.total()
            self.demonstrations.skipped.clear()
        if not algorithm.samples:
            # They would be the demonstrations' scores, and look like the model's.
            for own in (row, *row.get("by_env", {}).values()):
                own |= dict.fromkeys(_SCORES) | {"mean_rewards": {}}
        row |= {"rollout_seconds": sampled - began, "update_seconds": time.monotonic() - sampled}
        if shown and trees:
            trees[0].meta["imitated"] = [tree.task.fingerprint for tree in shown]
        _forget_candidates(trees, self.config.sampling.top_logprobs)
        files.append(self.folder / "trees.jsonl", map(tree_format.encode, trees))
        files.append(self.folder / "metrics.jsonl", [json.dumps(row).encode()])
        state.step, state.version = row["step"], trainee.network.version
        state.started, state.carried = feed.started, feed.carried
        state.demonstrated = dict(self._drawn)
        state.sampled_tokens += row["sampled_tokens"]
        state.parts = algorithm.state_dict()
        self._consistent = True
        self._probe = next(
            (t.context_ids for tree in trees for t in tree.roots if t.action_ids), []
        )
        by_rewards = algorithm.samples and not algorithm.taught
        shows = {"critic_loss": True, "loss": not by_rewards, "teacher_kl": True}
        more = [f"{key} {row[key]:.3f}" for key in shows if shows[key] and key in row]
        more += [f"skipped {n}" for n in [sum(row.get("skipped_demonstrations", {}).values())] if n]
        figures = "  ".join([headline(row), *more, f"{time.monotonic() - began:.1f} s"])
        self.display.say(f"step {state.step}/{self.config.steps}  {figures}")
        self.display.members(row)
        if row["errors"]:
            self.display.say(f"  first error: {row['first_error']}")
        for warning in self._health.warnings(row, trees, by_rewards=by_rewards):
            log.warning("Warning: %s", warning)
        self.track("train", row)

    async def _validate_if_due(self) -> None:
        step, every = self.state.step, self.config.validation.every
        if not step or (every and step % every == 0):
            await self._validate()

    async def _validate(self) -> None:
        config, state = self.config, self.state
        if not self.held or any(done["step"] == state.step for done in state.validations):
            return
        budgets = config
        if config.validation.temperature is not None:
            sampling = config.sampling.model_copy(
                update={"temperature": config.validation.temperature}
            )
            budgets = config.model_copy(update={"sampling": sampling})
        await self.trainee.publish(self._probe)
        rollouts = self._rollouts(budgets, eval_seed(config.seed), meta={"step": state.step})
        roots = [rollouts.plant(task) for task in self.held]
        samples = config.validation.samples
        jobs = (Job(root, [*range(samples)]) for root in roots)
        await play_all(rollouts, jobs, Attempts(), lambda _: None, self.workers)
        trees = [root.tree for root in roots]
        (summary := stats.summarize(trees, samples)).check()

        row = {"step": state.step, **summary.figures()}
        firsts = [tree.episodes()[0] for tree in trees]
        if not state.validations:
            state.example = next((i for i, e in enumerate(firsts) if not e.success), 0)
        state.shown[1:] = [transcript(firsts[state.example])]
        self._consistent = False
        files.append(self.folder / "validation_trees.jsonl", map(tree_format.encode, trees))
        files.append(self.folder / "validation.jsonl", [json.dumps(row).encode()])
        state.validations.append(row)
        self._consistent = True
        self.display.say(f"validation at step {state.step}  {headline(row)}")
        self.display.members(row)
        self.track("validation", row)
        await self._save()

    async def _save(self) -> None:
        self.state.sizes = {name: files.size(self.folder / name) for name in GROWING}
        arguments = (self.folder, self.state, self.trainee.save, self.config.keep_checkpoints)
        await self.trainee.backend.run(checkpoints.save, *arguments)

    def summary(self, seconds: float) -> dict[str, Any]:
        state, best = self.state, self.state.best
        return {
            "format": FORMAT,
            "steps": state.step,
            "updates": state.version,
            "demonstrations": sum(state.demonstrated.values()) - state.skipped,
            "skipped_demonstrations": state.skipped,
            "unused_tokens": self._unused_tokens,
            "stopped_by": self._limit() or "time_limit",
            "seconds": seconds,
            "eval_before": state.validations[0] if best else None,
            "eval_after": state.validations[-1] if best else None,
            "eval_best": best,
            "checkpoint": str(checkpoints.folder_of(self.folder, state.step)),
            "best_checkpoint": str(checkpoints.folder_of(self.folder, best["step"]))
            if best
            else None,
            "out": str(self.folder),
        }
