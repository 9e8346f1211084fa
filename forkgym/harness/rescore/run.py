"""Rescore one evaluation into a folder of its own."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forkgym.agents.settings import Chat
from forkgym.core.concurrency import gather, run_sync
from forkgym.core.llm_client.spending import CostLimit
from forkgym.core.task import Task, digest
from forkgym.core.tree import Episode, Tree
from forkgym.envs.resource_pool import closing_idle
from forkgym.harness.config.schema import EvalConfig
from forkgym.harness.config.values import OBJECT
from forkgym.harness.console import Console
from forkgym.harness.evaluation import report
from forkgym.harness.evaluation.benchmark_score import BenchmarkScore
from forkgym.harness.evaluation.thresholds import Requirement, requirements_of
from forkgym.harness.metrics import stats
from forkgym.harness.metrics.attempts import samples_of
from forkgym.harness.rescore import changes
from forkgym.harness.rescore.differences import Noise
from forkgym.harness.rescore.playback import refuse_outside_effects
from forkgym.harness.rescore.samples import Regrader
from forkgym.harness.rescore.source import Source
from forkgym.harness.rescore.tasks import tasks_now
from forkgym.harness.resolve import Evaluation
from forkgym.harness.rollout.play_tasks import drop_samples
from forkgym.harness.rollout.setup import taskset_of
from forkgym.harness.runs import atomic, rescored, resume, tree_store
from forkgym.harness.runs.claim import claim
from forkgym.harness.runs.costs import open_account
from forkgym.harness.runs.folder import FORMAT
from forkgym.harness.tasksets.taskset import TaskSet

log = logging.getLogger(__name__)

_OF_THE_MODEL = ("planned_episodes", "tasks_trained_on", "tasks_validated_on")
"""The keys of a summary that no grader changes."""


@dataclass(frozen=True)
class Options:
    """What a rescoring takes beside an evaluation's settings. See `forkgym.rescore`."""

    ignore: Sequence[str] = ()
    repeat_effects: bool = False


def rescore(
    source: Source, evaluation: Evaluation, options: Options, console: Console
) -> dict[str, Any]:
    """Grade the samples that the new folder still lacks, and return the summary of all."""
    source.load()
    return run_sync(closing_idle(_rescore(source, evaluation, options, console)))


async def _rescore(
    source: Source, evaluation: Evaluation, options: Options, console: Console
) -> dict[str, Any]:
    requirements, noise = requirements_of(evaluation.config), Noise(options.ignore)
    taskset = await _loaded_taskset(source, evaluation, options)
    config = taskset.fitted(evaluation.config)
    tasks = tasks_now(source.tasks, config, taskset)
    tags = stats.chosen_tags([*tasks.values()], config.by)
    described = _describe(source, config, taskset, tasks, options)
    with claim(config, "rescore") as folder:
        store = tree_store.TreeStore(folder, max(tasks) + 1)
        if resume.resumes(folder, described, lambda: tree_store.has_answers(store.path)):
            done = len({tree.meta["index"] for tree in store.load()})
            console.say(f"{done} of {len(tasks)} tasks are in {folder} already.")
        account = open_account(folder, config.max_cost)
        store.begin()
        resume.write_config(folder, described)
        console.say(f"Rescoring {len(tasks)} tasks of {source.folder}, into {folder}")
        regrader = Regrader(taskset.begin, config, noise, account)
        with console.bar("tasks", len(tasks)) as advance:
            is_complete = await _regrade_all(_trees(source, tasks), regrader, store, advance)

        tally = stats.Summary(config.samples, tags)
        official = BenchmarkScore(config, taskset, [*tasks.values()]) if config.benchmark else None

        def count(tree: Tree) -> dict[str, Any]:
            tally.add(tree)
            return official.add(tree) if official else {}

        store.finish(tags, count)
        summary = {"format": FORMAT, **tally.figures()}
        summary |= {key: source.summary[key] for key in _OF_THE_MODEL if key in source.summary}
        summary["complete"] = is_complete and source.summary["complete"]
        summary |= {"spent": account.spent, "out": str(folder)}
        summary["rescored"] = changes.write(source, folder)
        if official:
            summary["benchmark"] = official.figures(summary)
            summary["benchmark"]["differences"] += changes.departures(summary, options.ignore)
        if verdicts := _verdicts(summary, requirements, config):
            summary["requirements"] = verdicts
        atomic.replace_json(folder / "summary.json", summary)
    if diverged := summary["rescored"]["diverged"]:
        log.warning("Warning: %d episodes have diverged, and have no score.", diverged)
    report.show(summary, console)
    changes.show(summary, console)
    if not source.summary["complete"]:
        console.say(f"The missing episodes were never played: finish {source.folder} first.")
    if "search" in source.summary:
        console.say("The search's scores are left out, since its episodes are not stored.")
    if summary["complete"]:
        tally.check()
    return summary


def _verdicts(
    summary: Mapping[str, Any], requirements: Sequence[Requirement], config: EvalConfig
) -> list[dict[str, Any]]:
    """Judge the requirements. A diverged episode misses one, so that no script overlooks it."""
    verdicts = [each.judge(summary) for each in requirements]
    diverged = summary["rescored"]["diverged"]
    if diverged and config.max_error_rate is None:
        verdicts.append({"rule": "rescored.diverged<=0", "value": diverged, "met": False})
    return verdicts


async def _loaded_taskset(source: Source, evaluation: Evaluation, options: Options) -> TaskSet:
    config, objects = evaluation
    if objects.data is None and str(config.data).startswith(OBJECT):
        objects.data = [task.clone() for task in source.tasks.values()]
    taskset = taskset_of(config, objects)
    await taskset.load()
    if not options.repeat_effects:
        refuse_outside_effects(taskset, "give --repeat-effects")
    return taskset


def _describe(
    source: Source, config: EvalConfig, taskset: TaskSet, tasks: dict[int, Task], options: Options
) -> dict[str, Any]:
    """What `config.toml` holds: the present environment, and the model as it was recorded."""
    # With the real model, its weights would be read and its call syntax imported.
    no_model = {"model": "oracle", "backend": "local", "chat": Chat()}
    described = resume.describe_run(
        config.model_copy(update=no_model),
        "eval",
        taskset.files,
        taskset.makers,
        data_hash=digest([*tasks.values()]),
        planned_tasks=len(tasks),
        rescored=rescored.record_of(source.run, options.ignore),
    )
    stored = source.run.config
    described |= {key: stored[key] for key in no_model if key in stored}
    if models := stored["record"].get("sources", {}).get("models"):
        described["record"]["sources"]["models"] = models
    return described


def _trees(source: Source, tasks: Mapping[int, Task]) -> Iterator[Tree]:
    """Yield each stored tree with its task as it is now, and with nothing paid for it yet."""
    for tree in source.trees():
        tree.meta.setdefault(tree_store.ORIGINAL, tree_store.problem_of(tree))
        tree.task = tasks[tree.meta["index"]]
        for turn in tree.turns():
            turn.cost = 0.0
        yield tree


async def _regrade_all(
    trees: Iterator[Tree],
    regrader: Regrader,
    store: tree_store.TreeStore,
    advance: Callable[[], None],
) -> bool:
    """Regrade and store the trees, several at once. Returns False if `max_cost` stopped that."""
    concurrency = regrader.config.concurrency
    slots = asyncio.Semaphore(concurrency)
    is_complete = True

    async def regrade(tree: Tree, sample: int, series: list[Episode], left: set[int]) -> None:
        async with slots:
            with contextlib.suppress(CostLimit):
                await regrader.regrade(tree, series)
                left.remove(sample)

    async def work() -> None:
        nonlocal is_complete
        for tree in trees:
            samples = _still_to_grade(tree, store.get(tree.meta["index"]))
            left = set(samples)
            await gather(regrade(tree, n, series, left) for n, series in samples.items())
            if len(left) < len(samples):
                drop_samples(tree, left)
                store.put(tree)
            if left:
                is_complete = False
                return
            advance()

    # Enough trees to fill the slots twice. One for each slot would hold far more episodes.
    trees_at_once = min(concurrency, 2 * math.ceil(concurrency / regrader.config.samples))
    await gather(work() for _ in range(trees_at_once))
    return is_complete


def _still_to_grade(tree: Tree, earlier: Tree | None) -> dict[int, list[Episode]]:
    """Put into a stored tree the samples that an earlier command graded, and return the others.

    An error is tried again, since a judge's outage may be over.
    """
    samples = samples_of(tree)
    if earlier is None:
        return samples
    errors = {n for n, series in samples_of(earlier).items() if series[-1].last.error is not None}
    drop_samples(earlier, errors)
    graded = set(samples_of(earlier))
    drop_samples(tree, graded)
    for root in earlier.roots:
        tree.add(root)
    return {number: series for number, series in samples.items() if number not in graded}
