"""Two runs side by side: why their scores may not compare, and how they differ task by task.

A *side* is an evaluation, or a training run's validation at a step.
"""

import itertools
import json
from collections.abc import Mapping
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.core.redaction import masked
from forkgym.core.tree import CRASHES
from forkgym.harness.compare import curves, evaluations, paired
from forkgym.harness.compare.paired import Row, TaskScores
from forkgym.harness.config.schema import AGENT_ENV
from forkgym.harness.runs import rescored, tree_store
from forkgym.harness.runs.folder import StoredRun
from forkgym.harness.viewer.index.run_index import RunIndex
from forkgym.harness.viewer.index.writer import signature
from forkgym.harness.viewer.runs.results import Results, remembered, results_of
from forkgym.harness.viewer.workbench import Workbench

_SECONDS_FOR_THE_INDEX = 0.5
# As one row. For each row, Python's SQLite waits its turn behind the indexing thread.
_SAMPLES = """
    SELECT json_group_array(json_array(
        key, problem, task, env, has_verdict, outcome, reward, is_crash))
    FROM (
        SELECT key, problem, task, env, has_verdict, outcome, episodes.reward, is_crash
        FROM trees JOIN episodes ON episodes.tree = trees.id
        WHERE set_name = ? AND step IS ? AND role = 'sample' ORDER BY place, trees.id)"""


def differences(workbench: Workbench, query: Mapping[str, str]) -> dict[str, Any]:
    """How the problem of the `run` differs from that of the `baseline`.

    The phrases in `grading` and `tasks` are why their scores may not compare, and those in `notes`
    are lesser differences.
    """
    first, second = (results_of(workbench, query[side]) for side in ("baseline", "run"))
    a, b = first.run, second.run
    reasons, notes = evaluations.differences_in_grading(a, b)
    if _have_same_replies(a, b):
        notes = ["both hold the same replies, so this compares their graders", *reasons, *notes]
        return dict(masked({"grading": [], "tasks": [], "notes": notes}))
    if reasons and a.config["env"] == b.config["env"] == AGENT_ENV:
        reasons.append("each agent gives its own rewards, so they compare only if they grade alike")
    in_tasks = _difference_in_tasks(first, second)
    if not in_tasks and a.kind == "train" and _task_list(a) != _task_list(b):
        notes.append("each holds out other tasks for validation")
    found = {"grading": reasons, "tasks": [in_tasks] if in_tasks else [], "notes": notes}
    return dict(masked(found))


def task_scores(workbench: Workbench, query: Mapping[str, str]) -> dict[str, Any]:
    """Each task of one side, which the page matches with another side's by `problem`.

    `played` is the problem as it was before any rescoring. `lost` episodes are errors, `crashes` or
    unplayed. They are among the `episodes`, and add nothing to the sum of the `rewards`.
    """
    name, step = query["run"], _step(query.get("step"))
    read, index = _share_read(workbench, name), workbench.index(name)
    side = _side(workbench, name, step, as_played=False)
    results = index.task_results("trees" if step is None else "validation", step)
    keys = paired.by_content({"problem": each.problem, "key": each.key} for each in results)
    tasks = []
    for played, row in paired.by_content(side.rows.values(), as_played=True).items():
        counted = paired.with_lost_episodes(row, side.samples, lowest=0.0)
        tasks.append(
            {
                "problem": row["problem"],
                "played": played[0],
                "id": masked(str(row["id"])),
                "tree": keys.get(played, {}).get("key"),
                "episodes": len(counted["rewards"]),
                "solved": counted["successes"].count(True),
                "lost": counted["errors"],
                "crashes": sum(reason in CRASHES for reason in row.get("reasons", ())),
                "rewards": sum(counted["rewards"]),
            }
        )
    return {
        "tasks": tasks,
        "read": read,
        "is_judged": paired.has_verdicts(side.rows.values()),
        "is_complete": side.is_complete,
        "samples": side.samples,
        "lowest_reward": paired.lowest_reward(side),
    }


def paired_figures(workbench: Workbench, query: Mapping[str, str]) -> dict[str, Any]:
    """What `forkgym compare` reports of two sides, and any `reason` why their data differ.

    The sides are `baseline` and `run`, for training runs with a `baseline_step` and a `run_step`.
    """
    names = {side: query[side] for side in ("baseline", "run")}
    read = min(_share_read(workbench, name) for name in names.values())
    same_replies = _have_same_replies(*(results_of(workbench, name).run for name in names.values()))
    first, second = (
        _side(workbench, name, _step(query.get(f"{side}_step")), as_played=same_replies)
        for side, name in names.items()
    )
    figures = paired.figures(first, second)
    if figures:
        figures |= {name: len(figures[name]) for name in ("gained", "lost")}
    reason = paired.difference_in_data(first, second)
    return {
        "figures": figures,
        "reason": masked(reason),
        "same_replies": same_replies,
        "read": read,
    }


def _share_read(workbench: Workbench, name: str) -> float:
    """How much of a run its index holds. Ask this before the index, which may grow in between."""
    index = workbench.index(name)
    index.wait(_SECONDS_FOR_THE_INDEX)
    return float(index.progress()["rows"])


def _difference_in_tasks(first: Results, second: Results) -> str | None:
    a, b = first.run, second.run
    if a.kind != b.kind:
        return "one is an evaluation, and the other a training run with tasks of its own"
    if a.kind == "train":
        if not curves.have_same_data(a, b):
            return "they were given different tasks"
        return None if curves.have_same_validation(a, b) else "they validated on different tasks"
    if not (first.summary and second.summary):
        return None if _task_list(a) == _task_list(b) else "their lists of tasks differ"
    own, other = _problems(a), _problems(b)
    if own == other:
        return None
    return (
        f"their tasks differ ({len(own & other):,} in common, {len(own - other):,} only in the "
        f"first, and {len(other - own):,} only in the second)"
    )


def _task_list(run: StoredRun) -> str | None:
    """A hash of a run's tasks in their order, and of which of them it holds out."""
    found: str | None = run.config["record"].get("data_hash")
    return found


def _problems(run: StoredRun) -> set[tuple[str, int]]:
    def read() -> set[tuple[str, int]]:
        return set(paired.by_content(run.lines(tree_store.SCORES)))

    return remembered(run.folder, "problems", signature(run.folder / tree_store.SCORES), read)


def _step(given: str | None) -> int | None:
    if given is None:
        return None
    if not given.isdecimal():
        raise UsageError(f"{given!r} is not the number of a step.")
    return int(given)


def _have_same_replies(a: StoredRun, b: StoredRun) -> bool:
    return a.kind == b.kind == "eval" and rescored.have_same_replies(a, b)


def _side(workbench: Workbench, name: str, step: int | None, *, as_played: bool) -> TaskScores:
    """A side's scores. Of an unfinished evaluation, only the tasks that have ended are compared."""
    results = results_of(workbench, name)
    run = results.run
    if results.summary and run.kind == "eval" and (run.folder / tree_store.SCORES).exists():
        return evaluations.task_scores(run, as_played=as_played)
    settings = run.config["validation"] if run.kind == "train" else run.config
    rows = _indexed_rows(workbench.index(name), step)
    return TaskScores(paired.by_content(rows), settings["samples"], is_complete=True)


def _indexed_rows(index: RunIndex, step: int | None) -> list[Row]:
    """Rows like those of `scores.jsonl`, which only an ended evaluation has."""
    with index.reading() as db:
        written = db.execute(_SAMPLES, ["trees" if step is None else "validation", step]).fetchone()
    rows = []
    by_tree = itertools.groupby(json.loads(written[0]), key=lambda sample: sample[:5])
    for (_, problem, task, env, has_verdict), samples in by_tree:
        row = {"id": task, "env": env, "problem": problem, "errors": 0}
        row |= {"rewards": [], "successes": [], "reasons": []}
        for *_, outcome, reward, is_crash in samples:
            if outcome == "error":
                row["errors"] += 1
                continue
            row["rewards"].append(reward)
            row["successes"].append(outcome == "solved" if has_verdict else None)
            row["reasons"].append("crash" if is_crash else None)
        rows.append(row)
    return rows
