"""Two runs side by side: why their scores may not compare, and how they differ task by task.

A *side* is an evaluation, or a training run's validation at a step.
"""

import itertools
import json
from collections.abc import Mapping
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.core.redaction import masked
from forkgym.harness.compare import curves, evaluations, paired
from forkgym.harness.compare.paired import Row, TaskScores
from forkgym.harness.config.schema import AGENT_ENV
from forkgym.harness.runs import rescored, tree_store
from forkgym.harness.runs.folder import StoredRun
from forkgym.harness.viewer.index.run_index import RunIndex
from forkgym.harness.viewer.runs.results import results_of
from forkgym.harness.viewer.workbench import Workbench

_SECONDS_FOR_THE_INDEX = 0.5
# As one row. For each row, Python's SQLite waits its turn behind the indexing thread.
_SAMPLES = """
    SELECT json_group_array(json_array(key, problem, task, has_verdict, outcome, reward, is_crash))
    FROM (
        SELECT key, problem, task, has_verdict, outcome, episodes.reward, is_crash
        FROM trees JOIN episodes ON episodes.tree = trees.id
        WHERE set_name = ? AND step IS ? AND role = 'sample' ORDER BY place, trees.id)"""


def differences(workbench: Workbench, query: Mapping[str, str]) -> dict[str, Any]:
    """How the problem of the `run` differs from that of the `baseline`.

    `reasons` are why their scores do not compare, and `notes` are lesser differences.
    """
    a, b = (results_of(workbench, query[side]).run for side in ("baseline", "run"))
    reasons, notes = evaluations.differences_in_grading(a, b)
    if a.kind == b.kind == "train":
        if not curves.have_same_data(a, b):
            reasons.append("they were given different tasks")
        if not curves.have_same_validation(a, b):
            reasons.append("they validated on different tasks")
    elif _have_same_replies(a, b):
        notes = ["both hold the same replies, so this compares their graders", *reasons, *notes]
        reasons = []
    if reasons and a.config["env"] == b.config["env"] == AGENT_ENV:
        reasons.append("each agent gives its own rewards, so they compare only if they grade alike")
    return dict(masked({"reasons": reasons, "notes": notes}))


def task_scores(workbench: Workbench, query: Mapping[str, str]) -> dict[str, Any]:
    """Each task of one side, which the page matches with another side's by `problem`.

    `played` is the problem as it was before any rescoring. `lost` episodes are errors, crashes or
    unplayed. They are among the `episodes`, and add nothing to the sum of the `rewards`.
    """
    name, step = query["run"], _step(query.get("step"))
    index = workbench.index(name)
    index.wait(_SECONDS_FOR_THE_INDEX)
    read = index.progress()["rows"]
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
    same_replies = _have_same_replies(*(results_of(workbench, name).run for name in names.values()))
    first, second = (
        _side(workbench, name, _step(query.get(f"{side}_step")), as_played=same_replies)
        for side, name in names.items()
    )
    figures = paired.figures(first, second)
    if figures:
        figures |= {name: len(figures[name]) for name in ("gained", "lost")}
    reason = paired.difference_in_data(first, second)
    return {"figures": figures, "reason": masked(reason), "same_replies": same_replies}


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
    if run.config.get("mix"):
        for row in rows:  # the rows lack their member, and two members' tasks may share an id
            row["env"] = row["problem"]
    return TaskScores(paired.by_content(rows), settings["samples"], is_complete=True)


def _indexed_rows(index: RunIndex, step: int | None) -> list[Row]:
    """Rows like those of `scores.jsonl`, which only an ended evaluation has."""
    with index.reading() as db:
        written = db.execute(_SAMPLES, ["trees" if step is None else "validation", step]).fetchone()
    rows = []
    by_tree = itertools.groupby(json.loads(written[0]), key=lambda sample: sample[:4])
    for (_, problem, task, has_verdict), samples in by_tree:
        row = {"id": task, "env": None, "problem": problem, "errors": 0}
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
