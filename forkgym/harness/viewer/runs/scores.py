"""What the pages of one run show: its scores with their breakdowns, and its settings."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from forkgym.core.redaction import masked, without_secrets
from forkgym.harness.config.values import flatten
from forkgym.harness.console import mostly_cut_off
from forkgym.harness.runs.earlier import EDITED_AFTER_STEP
from forkgym.harness.runs.folder import StoredRun
from forkgym.harness.viewer.index.run_index import FILES, RunIndex
from forkgym.harness.viewer.index.text import one_line
from forkgym.harness.viewer.runs.figures import Figures, counts_of, scores_of
from forkgym.harness.viewer.runs.listing import index_version, line_and_results
from forkgym.harness.viewer.runs.results import Results, remembered, results_of
from forkgym.harness.viewer.workbench import Workbench

_MOST_CAUSES = 20
_OF_SUCCESS = ("success_rate", "any_success")
_ENDINGS = """
    WITH used AS (
        SELECT profile, count(*) AS episodes FROM trees JOIN episodes ON episodes.tree = trees.id
        WHERE set_name = :set AND coalesce(step, 0) BETWEEN :first AND :last
            AND role != 'uncounted'
        GROUP BY profile)
    SELECT value, sum(episodes) AS episodes FROM labels JOIN used USING (profile)
    WHERE kind = :kind GROUP BY value ORDER BY episodes DESC, value"""


def scores(workbench: Workbench, query: Mapping[str, str]) -> dict[str, Any]:
    """A run's line of the list, with all else that its latest results hold."""
    name = query["run"]
    line, results = line_and_results(workbench, name)
    latest, before, is_judged = results.latest or {}, results.before, results.is_judged
    best = (results.summary or {}).get("eval_best")
    prefix = "" if name == "." else f"{name}/"
    details = {
        "before": before and {"step": before["step"], **scores_of(before, is_judged=is_judged)},
        "best_step": best and best["step"],
        "cost": latest.get("cost"),
        "benchmark": latest.get("benchmark"),
        "requirements": latest.get("requirements", []),
        "breakdowns": [*_breakdowns(results)],
        "attempts": [_attempt(row, is_judged) for row in latest.get("by_attempt", ())],
        "searches": [_search(row, is_judged) for row in latest.get("search", ())],
        "reward_parts": _finite(latest.get("mean_rewards", {})),
        "details": _finite(latest.get("mean_details", {})),
        "notices": [*_notices(results)],
    }
    inner = [other for other in workbench.names() if other != name and other.startswith(prefix)]
    return line | dict(masked(details)) | {"inner_runs": inner}


def endings(workbench: Workbench, query: Mapping[str, str]) -> dict[str, Any]:
    """The causes of errors, crashes and truncations, for the latest results and for all training.

    They are counted in the index and not taken from the summaries, which name only the first causes
    of each step. So each count leads to exactly its rows.
    """
    results, index = results_of(workbench, query["run"]), workbench.index(query["run"])
    progress = index.progress()
    step = (results.latest or {}).get("step", 0)
    scopes = {"latest": (results.latest_set, step, step)}
    if results.steps_done:
        scopes["training"] = ("trees", 1, results.steps_done)

    def count() -> dict[str, Any]:
        return {name: _causes(index, *scope) for name, scope in scopes.items()}

    causes = remembered(index.folder, "endings", (scopes, index_version(index)), count)
    problems = progress["problems"]
    if progress["rows"] == 1:
        problems += _missing_trees(results, index)
    return causes | {"read": progress["rows"], "problems": problems}


def settings(workbench: Workbench, query: Mapping[str, str]) -> list[tuple[str, str]]:
    """A run's settings without its keys, as pairs of a dotted name and the value as text."""
    config = without_secrets(workbench.run(query["run"]).config)
    return [(key, _written(value)) for key, value in flatten(masked(config))]


def edited_after_step(run: StoredRun) -> int:
    """The last training step that an earlier version of the environment graded, or 0."""
    return int(run.config["record"].get("sources", {}).get(EDITED_AFTER_STEP, 0))


def _written(value: object) -> str:
    if isinstance(value, str) and value:
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def _finite(means: Mapping[str, float]) -> list[tuple[str, float | str]]:
    """Pairs of a name and a mean. JSON has no NaN or infinity, so those become text."""
    return [(name, mean if math.isfinite(mean) else str(mean)) for name, mean in means.items()]


def _unjudged_members(results: Results) -> list[str]:
    """The members of a mix that have no notion of success."""
    members = (results.latest or {}).get("by_env", {})
    return [name for name in members if name not in results.judged_envs]


def _breakdowns(results: Results) -> Iterator[dict[str, Any]]:
    """A table for the members of a mix and one for each tag, with the filter of each row."""
    latest = results.latest or {}
    members = latest.get("by_env", {})
    unjudged = _unjudged_members(results)
    is_judged = results.is_judged or bool(results.judged_envs)

    def row(name: str, figures: Figures, kind: str, label: str) -> dict[str, Any]:
        # In a mix, a tag's value begins with its member's name.
        is_unjudged = any(name == member or name.startswith(f"{member}: ") for member in unjudged)
        return {
            "name": name,
            "filter": {kind: one_line(label)},
            "scores": scores_of(figures, is_judged=is_judged and not is_unjudged),
            "counts": counts_of(figures),
        }

    if members:
        rows = [row(name, figures, "env", name) for name, figures in members.items()]
        yield {"title": "environment", "rows": rows}
    for tag, groups in latest.get("by_tag", {}).items():
        rows = [row(name, figures, "tag", f"{tag}: {name}") for name, figures in groups.items()]
        yield {"title": tag, "rows": rows}


def _attempt(row: Figures, is_judged: bool) -> Figures:
    return {name: value for name, value in row.items() if is_judged or name not in _OF_SUCCESS}


def _search(row: Figures, is_judged: bool) -> Figures:
    kept = {name: row[name] for name in ("draws", "choose", "mean_tokens", "errors")}
    return kept | {"scores": scores_of(row, is_judged=is_judged)}


def _notices(results: Results) -> Iterator[str]:
    """What a reader must know in order not to mistake the scores."""
    latest = results.latest or {}
    if latest and mostly_cut_off(latest):
        yield "A limit on tokens cut most episodes off, so the scores measure that limit."
    if latest and latest["episodes"] == latest["errors"] + latest["truncated"]:
        yield "No episode came to a proper end: each was truncated or an error."
    if results.judged_envs and not results.is_judged:
        unjudged = ", ".join(_unjudged_members(results))
        yield f"There is no verdict from {unjudged}. So only the other members have a success rate."
    if count := latest.get("tasks_trained_on"):
        yield f"The scores are optimistic: the model trained on {count:,} of these tasks."
    if count := latest.get("tasks_validated_on"):
        yield f"This is a validation score: {count:,} of these tasks chose the best checkpoint."
    if step := edited_after_step(results.run):
        yield f"The environment was edited after step {step}. Other code graded the steps before."
    if results.summary and results.latest_set == "validation":
        kept = latest["step"]
        if kept < results.steps_done:
            yield f"The run ends on the weights of step {kept}, since its score then collapsed."


def _missing_trees(results: Results, index: RunIndex) -> Iterator[str]:
    """A sentence if an ended run lacks trees that its scores count, as a copy that was cut does."""
    if not (results.summary and results.latest):
        return
    query = "SELECT count(*) FROM trees WHERE set_name = ? AND step IS ?"
    with index.reading() as db:
        (found,) = db.execute(query, [results.latest_set, results.latest.get("step")]).fetchone()
    if found < (tasks := results.latest["tasks"]):
        file = FILES[results.latest_set]
        yield f"{file} holds only {found:,} of the {tasks:,} tasks behind these scores."


def _causes(index: RunIndex, set_name: str, first: int, last: int) -> dict[str, Any]:
    """For each kind of ending, its `commonest` causes with their counts, and how many `more`."""
    scope = {"set": set_name, "first": first, "last": last}
    found = {}
    with index.reading() as db:
        for kind in ("error", "crash", "truncated"):
            rows = [tuple(row) for row in db.execute(_ENDINGS, scope | {"kind": kind})]
            found[kind] = {"commonest": rows[:_MOST_CAUSES], "more": len(rows[_MOST_CAUSES:])}
    return found
