"""Evaluate a policy on tasks."""

import contextlib
import logging
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forkgym.core.concurrency import gather
from forkgym.core.spending import CostLimit
from forkgym.core.task import ENV, Task, derive_seed, digest
from forkgym.core.tree import Tree, Turn
from forkgym.harness import ancestry, checkpoints, files, report, results, run_folder, stats
from forkgym.harness.attempts import play_sample, samples_of
from forkgym.harness.backends import open_policy
from forkgym.harness.branch import Node
from forkgym.harness.config import Attempts, EvalConfig
from forkgym.harness.progress import Display, headline
from forkgym.harness.requirements import Requirement
from forkgym.harness.rollouts import Rollouts
from forkgym.harness.stored_run import FORMAT
from forkgym.harness.workload import Workload
from forkgym.harness.workloads import workers_of

if TYPE_CHECKING:
    from forkgym.harness.workers.pool import Workers

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 15


def eval_seed(seed: int) -> int:
    """Shared with validation, so that evaluating a checkpoint repeats its validation."""
    return derive_seed(seed, "eval")


@dataclass(eq=False)
class Job:
    """A task, and the samples that its tree lacks."""

    root: Node
    samples: list[int]
    unfinished: set[int] = field(init=False)

    def __post_init__(self) -> None:
        self.unfinished = set(self.samples)


async def play_all(
    rollouts: Rollouts,
    jobs: Iterator[Job],
    attempts: Attempts,
    keep: Callable[[Tree], None],
    workers: "Workers | None" = None,
) -> bool:
    """`keep` gets each tree when it is whole, or, if the run stops, with its finished samples.

    Returns whether all were played, which a limit on the cost can prevent.
    """
    begun: dict[Job, None] = {}

    def samples() -> Iterator[tuple[Job, int]]:
        for job in jobs:
            begun[job] = None
            yield from ((job, sample) for sample in job.samples)

    async def work(queue: Iterator[tuple[Job, int]]) -> None:
        with contextlib.suppress(CostLimit):
            for job, sample in queue:
                await (workers.play if workers else play_sample)(
                    rollouts, job.root, sample, attempts
                )
                job.unfinished.remove(sample)
                if not job.unfinished:
                    del begun[job]
                    keep(job.root.tree)

    try:
        async with rollouts:
            queue = samples()
            await gather(work(queue) for _ in range(rollouts.budgets.concurrency))
    finally:
        for job in (job for job in begun if len(job.unfinished) < len(job.samples)):
            _drop(job.root.tree, job.unfinished)
            keep(job.root.tree)
    return not begun


async def run_evaluation(
    config: EvalConfig, objects: dict[str, Any], workload: Workload, display: Display
) -> dict[str, Any]:
    requirements = requirements_of(config)
    await workload.load()
    config = workload.fitted(config)
    tasks = _tasks(config, workload, "training_data" in objects)
    tags = stats.chosen_tags(tasks, config.by)
    described = run_folder.describe_run(config, "eval", workload, data_hash=digest(tasks))
    with run_folder.claim(config, "eval") as folder:
        store = results.Results(folder, len(tasks))
        same = run_folder.resumes(folder, described, lambda: _has_answers(store.path))
        is_done = bytearray(len(tasks))
        for tree in store.load() if same else ():
            is_done[tree.meta["index"]] = not _lacking(tree, config.samples)
        account = results.open_account(folder, config.max_cost)
        if done := sum(is_done):
            display.say(f"{done} of {len(tasks)} tasks are in {folder} already.")
        if not (is_complete := done == len(tasks)):
            async with (
                open_policy(config, objects.get("model"), workload.kind) as policy,
                workers_of(config, objects, workload, policy) as workers,
            ):
                store.begin()
                run_folder.write_config(folder, described)
                display.say(f"Evaluating {config.model} on {len(tasks)} tasks, into {folder}")
                seed = eval_seed(config.seed)
                rollouts = Rollouts(
                    workload.begin, policy, config, seed, agent=workload.agent, account=account
                )
                with _keeping(store, display, len(tasks), done) as keep:
                    jobs = _jobs(rollouts, tasks, is_done, store, config)
                    is_complete = await play_all(rollouts, jobs, config.attempts, keep, workers)

        tally = stats.Summary(config.samples, tags)
        store.finish(tags, tally.add)
        summary = {"format": FORMAT, **tally.figures()}
        summary |= {"planned_episodes": len(tasks) * config.samples, "complete": is_complete}
        summary |= {"spent": account.spent, "out": str(folder)}
        if checkpoints.run_of(Path(config.model)):
            summary["tasks_trained_on"] = (
                ancestry.trained_on(config.model, tasks) if workload.tasks else 0
            )
        if requirements:
            summary["requirements"] = [each.judge(summary) for each in requirements]
        files.replace_json(folder / "summary.json", summary)
    if summary["complete"]:
        tally.check()
    report.show(summary, display)
    if seen := summary.get("tasks_trained_on"):
        log.warning("The model's run trained on %d of these %d tasks.", seen, len(tasks))
    return summary


def requirements_of(config: EvalConfig) -> list[Requirement]:
    rules = [*config.require]
    if config.max_error_rate is not None:
        rules.append(f"error_rate<={config.max_error_rate}")
    example, tree = stats.Tally(config.samples), Tree(Task())
    for rank in range(config.samples):
        tree.add(Turn(rank=rank, terminated=True, success=True))
    example.add(tree)
    return [Requirement.read(rule, example.figures() | {"spent": 0}) for rule in rules]


def _tasks(config: EvalConfig, workload: Workload, training_data: bool) -> list[Task]:
    # Tasks that are only seeds are a random sample as they are.
    limit = None if config.shuffle and workload.tasks else config.limit
    tasks = workload.for_eval(config.split, limit, training_data=training_data)
    if not config.shuffle:
        return tasks
    members: dict[object, list[Task]] = {}
    for task in tasks:
        members.setdefault(task.get(ENV), []).append(task)
    # Shuffled whole, so that a larger sample holds a smaller one.
    shuffled = (random.Random(config.seed).sample(own, len(own)) for own in members.values())
    return [task for own in shuffled for task in own[: config.limit]]


def _jobs(
    rollouts: Rollouts,
    tasks: Sequence[Task],
    is_done: bytearray,
    store: results.Results,
    config: EvalConfig,
) -> Iterator[Job]:
    for index, task in enumerate(tasks):
        root = rollouts.plant(task)  # also if it is done: a repeated task's seed counts its copies
        if is_done[index]:
            continue
        tree = root.tree
        tree.meta["index"] = index
        if config.attempts.count > 1:
            tree.meta["attempts"] = config.attempts.count
        if earlier := store.get(index):
            tree.roots, tree.meta = earlier.roots, earlier.meta
        _drop(tree, set(lacking := _lacking(tree, config.samples)))
        yield Job(root, lacking)


def _lacking(tree: Tree, samples: int) -> list[int]:
    """The samples that are missing, or ended in an error."""
    played = samples_of(tree)
    return [n for n in range(samples) if n not in played or played[n][-1].last.error is not None]


def _drop(tree: Tree, samples: set[int]) -> None:
    count = tree.meta.get("attempts", 1)
    tree.roots = [root for root in tree.roots if root.rank // count not in samples]


@contextlib.contextmanager
def _keeping(
    store: results.Results, display: Display, total: int, done: int
) -> Iterator[Callable[[Tree], None]]:
    spoke, so_far = time.monotonic(), stats.Tally()

    def keep(tree: Tree) -> None:
        nonlocal spoke
        store.put(tree)
        so_far.add(tree)
        advance()
        if time.monotonic() - spoke > _SECONDS_BETWEEN_LINES:
            figures = so_far.figures()
            display.say(f"{done + figures['tasks']}/{total} tasks  {headline(figures)}")
            spoke = time.monotonic()

    with display.bar("tasks", total, done) as advance:
        yield keep


def _has_answers(path: Path) -> bool:
    return any(episode.turns for *_, tree in results.stored(path) for episode in tree.scored())
