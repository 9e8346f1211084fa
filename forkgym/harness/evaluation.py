"""Evaluate a policy on tasks."""

import contextlib
import io
import json
import logging
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from forkgym.algos.growth.flat import play_out
from forkgym.core import tree_format
from forkgym.core.concurrency import gather
from forkgym.core.errors import ForkgymError, UsageError, describe
from forkgym.core.task import Task, derive_seed, digest
from forkgym.core.tree import Tree
from forkgym.harness import checkpoints, files, run_folder, stats
from forkgym.harness.backends import open_policy
from forkgym.harness.config import EvalConfig
from forkgym.harness.progress import Display, headline
from forkgym.harness.rollouts import Node, Rollouts
from forkgym.harness.workload import Workload

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 15


def eval_seed(seed: int) -> int:
    """Shared with validation, so that evaluating a checkpoint repeats its validation."""
    return derive_seed(seed, "eval")


async def play_all(
    rollouts: Rollouts, roots: Iterable[Node], samples: int, finished: Callable[[Tree], None]
) -> None:
    queue = iter(roots)

    async def work() -> None:
        for root in queue:
            await gather(play_out(rollouts, root) for _ in range(samples))
            finished(root.tree)

    async with rollouts:
        await gather(work() for _ in range(rollouts.budgets.concurrency))


async def run_evaluation(
    config: EvalConfig, objects: dict[str, Any], workload: Workload, display: Display
) -> dict[str, Any]:
    await workload.load()
    config = workload.fitted(config)
    tasks = workload.for_eval(config.split, config.limit, training_data="training_data" in objects)
    described = run_folder.describe_run(config, "eval", workload, data_hash=digest(tasks))
    with run_folder.claim(config, "eval") as folder:
        path = folder / "trees.jsonl"
        same = run_folder.resumes(folder, described, lambda: any(map(_answered, _stored(path))))
        # A task with an episode in error is played again, whole.
        trees = {t.meta["index"]: t for t in (_stored(path) if same else ()) if not _failed(t)}

        if trees:
            display.say(f"{len(trees)} of {len(tasks)} tasks are in {folder} already.")
        if len(trees) < len(tasks):
            async with open_policy(config, objects.get("model"), workload.kind) as policy:
                (folder / "summary.json").unlink(missing_ok=True)
                if path.exists():
                    _rewrite(path, trees)
                run_folder.write_config(folder, described)
                display.say(f"Evaluating {config.model} on {len(tasks)} tasks, into {folder}")
                rollouts = Rollouts(workload.begin, policy, config, eval_seed(config.seed))
                roots = [rollouts.plant(task) for task in tasks]
                for index, root in enumerate(roots):
                    root.tree.meta["index"] = index
                await _play(rollouts, roots, config.samples, trees, path, display)

        _rewrite(path, trees)
        ordered = [trees[index] for index in sorted(trees)]
        summary = {"format": run_folder.FORMAT, **stats.summarize(ordered), "out": str(folder)}
        if run := checkpoints.run_of(Path(config.model)):
            summary["tasks_trained_on"] = _trained_on(run, tasks) if workload.tasks else 0
        files.replace_json(folder / "summary.json", summary)
    stats.check_measured(ordered)
    display.say(headline(summary))
    display.members(summary)
    if (details := summary["mean_details"]) and not config.mix:
        display.say("  ".join(f"{name} {value:.2f}" for name, value in details.items()))
    if summary["errors"]:
        display.say(f"Errors are left out of the means. The first: {summary['first_error']}")
    if seen := summary.get("tasks_trained_on"):
        log.warning("The model's run trained on %d of these %d tasks.", seen, len(tasks))
    return summary


async def _play(
    rollouts: Rollouts,
    roots: list[Node],
    samples: int,
    trees: dict[int, Tree],
    path: Path,
    display: Display,
) -> None:
    """Play the roots that `trees` lacks, and store each as soon as it is done."""
    spoke = time.monotonic()

    def finished(tree: Tree) -> None:
        nonlocal spoke
        trees[tree.meta["index"]] = tree
        files.append(path, [tree_format.dumps(tree)])
        advance()
        if time.monotonic() - spoke > _SECONDS_BETWEEN_LINES:
            so_far = stats.summarize(list(trees.values()))
            display.say(f"{len(trees)}/{len(roots)} tasks  {headline(so_far)}")
            spoke = time.monotonic()

    with display.bar("tasks", len(roots), len(trees)) as advance:
        left = [root for index, root in enumerate(roots) if index not in trees]
        await play_all(rollouts, left, samples, finished)


def _trained_on(run: Path, tasks: list[Task]) -> int:
    seen = set()
    # The run may be writing a line at this moment, or its trees may have been deleted.
    with contextlib.suppress(OSError, ValueError), (run / "trees.jsonl").open("rb") as file:
        for line in file:
            seen.add(Task(json.loads(line)["task"]).fingerprint)
    return sum(task.fingerprint in seen for task in tasks)


def _stored(path: Path) -> list[Tree]:
    """The trees written so far, less a last line that a crash cut short."""
    trees = []
    with path.open("rb") if path.exists() else io.BytesIO() as file:
        for number, line in enumerate(file, 1):
            try:
                if line.endswith(b"\n") and line.strip():
                    trees.append(tree_format.loads(line.decode("utf-8-sig")))
            except (ForkgymError, ValueError) as error:
                raise UsageError(f"{path}, line {number}: {describe(error)}") from None
    return trees


def _rewrite(path: Path, trees: dict[int, Tree]) -> None:
    files.replace(path, (tree_format.dumps(trees[index]) + "\n" for index in sorted(trees)))


def _failed(tree: Tree) -> bool:
    return any(turn.error for turn in tree.turns())


def _answered(tree: Tree) -> bool:
    return any(episode.turns for episode in tree.scored())
