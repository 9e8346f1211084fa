"""Evaluate a policy on tasks."""

import contextlib
import logging
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from forkgym.core.concurrency import run_sync
from forkgym.core.garbage import free_models
from forkgym.core.task import ENV, Task, digest
from forkgym.core.tree import Tree
from forkgym.envs.resource_pool import closing_idle
from forkgym.harness.backends.backend import open_policy
from forkgym.harness.config.schema import EvalConfig
from forkgym.harness.console import Console, headline
from forkgym.harness.evaluation import report, search
from forkgym.harness.evaluation.benchmark_score import BenchmarkScore
from forkgym.harness.evaluation.thresholds import requirements_of
from forkgym.harness.metrics import stats
from forkgym.harness.metrics.attempts import samples_of
from forkgym.harness.resolve import Evaluation
from forkgym.harness.rollout.play_tasks import Job, drop_samples, eval_seed, play_all
from forkgym.harness.rollout.ray.start import workers_of
from forkgym.harness.rollout.rollouts import Rollouts
from forkgym.harness.rollout.setup import agent_of, taskset_of
from forkgym.harness.runs import atomic, checkpoints, lineage, resume, tree_store, trust
from forkgym.harness.runs.claim import claim
from forkgym.harness.runs.costs import open_account
from forkgym.harness.runs.folder import FORMAT
from forkgym.harness.runs.former_budgets import with_former_budgets
from forkgym.harness.tasksets.taskset import TaskSet

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 15


async def run_evaluation(
    evaluation: Evaluation, taskset: TaskSet, console: Console
) -> dict[str, Any]:
    """Play the episodes that the run's folder still lacks, and return the summary of all."""
    config, objects = evaluation
    requirements = requirements_of(config)
    await taskset.load()
    config = with_former_budgets(taskset.fitted(config))
    tasks = chosen_tasks(config, taskset)
    tags = stats.chosen_tags(tasks, config.by)
    described = resume.describe_run(
        config,
        "eval",
        taskset.files,
        taskset.makers,
        data_hash=digest(tasks),
        planned_tasks=len(tasks),
    )
    if not config.trust:  # with it, the syntax may be a stranger's, accepted for this run alone
        trust.remember_syntax(config.chat.syntax)
    with claim(config, "eval") as folder:
        store = tree_store.TreeStore(folder, len(tasks))
        same = resume.resumes(folder, described, lambda: tree_store.has_answers(store.path))
        is_done = bytearray(len(tasks))
        if not same:
            (folder / search.FILE).unlink(missing_ok=True)
        searches = None
        if config.search.draws:
            searches = search.SearchedEvaluation(config.search, tasks, folder)
        if same:
            for tree in store.load():
                is_done[tree.meta["index"]] = not _lacking(tree, config.samples)
        account = open_account(folder, config.max_cost)
        if done := sum(is_done):
            console.say(f"{done} of {len(tasks)} tasks are in {folder} already.")
        is_complete = done == len(tasks)
        if not is_complete or (searches and searches.lacking()):
            async with (
                open_policy(config, objects.model, taskset.kind, folder) as policy,
                workers_of(config, objects, taskset, policy) as workers,
            ):
                store.begin()
                resume.write_config(folder, described)
                console.say(f"Evaluating {config.model} on {len(tasks)} tasks, into {folder}")
                seed = eval_seed(config.seed)
                rollouts = Rollouts(
                    taskset.begin,
                    policy,
                    config,
                    seed,
                    agent=agent_of(config, taskset),
                    account=account,
                )
                with _keeping(store, console, len(tasks), done) as keep:
                    jobs = _jobs(rollouts, tasks, is_done, store, config)
                    is_complete = await play_all(rollouts, jobs, config.attempts, keep, workers)
                if searches:
                    console.say(f"Searching, to choose by {config.search.choose}.")
                    await searches.play(config, taskset, policy, account)

        tally = stats.Summary(config.samples, tags)
        official = BenchmarkScore(config, taskset, tasks) if config.benchmark else None

        def count(tree: Tree) -> dict[str, Any]:
            tally.add(tree)
            return official.add(tree) if official else {}

        store.finish(tags, count)
        summary = {"format": FORMAT, **tally.figures()}
        summary |= {"planned_episodes": len(tasks) * config.samples, "complete": is_complete}
        summary |= {"spent": account.spent, "out": str(folder)}
        if searches:
            summary["search"] = searches.figures()
        is_exported = os.path.isfile(os.path.join(config.model, lineage.EXPORTED))
        if is_exported or checkpoints.run_of(Path(config.model)):
            summary["tasks_trained_on"] = (
                lineage.trained_on(config.model, tasks) if taskset.tasks else 0
            )
            summary["tasks_validated_on"] = lineage.validated_on(config.model, tasks)
        if official:
            summary["benchmark"] = official.figures(summary)
        if requirements:
            summary["requirements"] = [each.judge(summary) for each in requirements]
        atomic.replace_json(folder / "summary.json", summary)
    if summary["complete"]:
        tally.check()
    report.show(summary, console)
    if done and summary["crashes"]:
        console.say(
            "A crash is the model's failure, and is not played again. If you have mended its "
            "cause, give another --out."
        )
    if seen := summary.get("tasks_trained_on"):
        log.warning("The model's run trained on %d of these %d tasks.", seen, len(tasks))
    return summary


def chosen_tasks(config: EvalConfig, taskset: TaskSet) -> list[Task]:
    """The tasks that an evaluation plays, in their order."""
    # Tasks that are only seeds are a random sample as they are.
    limit = None if config.shuffle and taskset.tasks else config.limit
    tasks = taskset.for_eval(config.split, limit, config.holdout)
    if not config.shuffle:
        return tasks
    members: dict[object, list[Task]] = {}
    for task in tasks:
        members.setdefault(task.get(ENV), []).append(task)
    # All tasks are shuffled before the cut, so that a larger `limit` only adds tasks.
    shuffled = (random.Random(config.seed).sample(own, len(own)) for own in members.values())
    return [task for own in shuffled for task in own[: config.limit]]


def _jobs(
    rollouts: Rollouts,
    tasks: Sequence[Task],
    is_done: bytearray,
    store: tree_store.TreeStore,
    config: EvalConfig,
) -> Iterator[Job]:
    for index, task in enumerate(tasks):
        root = rollouts.plant(task)  # even if done: a task's seed depends on its earlier copies
        if is_done[index]:
            continue
        tree = root.tree
        tree.meta["index"] = index
        if config.attempts.count > 1:
            tree.meta["attempts"] = config.attempts.count
        if earlier := store.get(index):
            tree.roots, tree.meta = earlier.roots, earlier.meta
        lacking = _lacking(tree, config.samples)
        drop_samples(tree, set(lacking))
        yield Job(root, lacking)


def _lacking(tree: Tree, samples: int) -> list[int]:
    """The numbers of a tree's samples that are missing, or ended in an error."""
    played = samples_of(tree)
    return [n for n in range(samples) if n not in played or played[n][-1].last.error is not None]


@contextlib.contextmanager
def _keeping(
    store: tree_store.TreeStore, console: Console, total: int, done: int
) -> Iterator[Callable[[Tree], None]]:
    spoke, so_far = time.monotonic(), stats.Tally()

    def keep(tree: Tree) -> None:
        nonlocal spoke
        store.put(tree)
        so_far.add(tree)
        advance()
        if time.monotonic() - spoke > _SECONDS_BETWEEN_LINES:
            figures = so_far.figures()
            console.say(f"{done + figures['tasks']}/{total} tasks  {headline(figures)}")
            spoke = time.monotonic()

    with console.bar("tasks", total, done) as advance:
        yield keep


def prepare(evaluation: Evaluation) -> TaskSet:
    """Refuse what is wrong with an evaluation before any is run, and make its task set."""
    requirements_of(evaluation.config)
    return taskset_of(evaluation.config, evaluation.objects)


def evaluate(evaluation: Evaluation, taskset: TaskSet, console: Console) -> dict[str, Any]:
    """`run_evaluation` for blocking code. Idle browsers and sandboxes are closed afterwards."""
    try:
        return run_sync(closing_idle(run_evaluation(evaluation, taskset, console)))
    finally:
        free_models()
