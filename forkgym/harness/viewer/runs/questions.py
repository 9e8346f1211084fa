"""The questions about whole runs, and those of them whose answers a report holds."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from forkgym.harness.compare.curves import FILES
from forkgym.harness.viewer.runs import comparison, history, listing, plotly_script, scores
from forkgym.harness.viewer.workbench import Workbench

Question = tuple[str, Mapping[str, str]]
RUN_QUESTIONS: dict[str, Callable[[Workbench, Mapping[str, str]], Any]] = {
    "runs": listing.runs,
    "run_line": listing.run_line,
    "scores": scores.scores,
    "endings": scores.endings,
    "settings": scores.settings,
    "curves": history.curves,
    "columns": history.columns,
    "differences": comparison.differences,
    "task_scores": comparison.task_scores,
    "paired_figures": comparison.paired_figures,
    "plotly": lambda workbench, query: plotly_script.source(),
}
_MOST_PAIRS_OF_RUNS = 2500
_MOST_PAIRED_TASKS = 500_000
"""Pairs grow with the square of the runs. Beyond these bounds, the page says what it lacks."""


def report_questions(workbench: Workbench, indexed: Collection[str]) -> Iterator[Question]:
    """Yield all that the pages `runs`, `run`, `settings` and `compare` may ask.

    A run that is not among the `indexed` ones gets only its scores and settings.
    """
    yield "runs", {}
    lines = listing.runs(workbench, {})["runs"]
    for line in lines:
        for name in ("run_line", "scores", "settings"):
            yield name, {"run": line["name"]}
    lines = [line for line in lines if line["state"] != "unreadable" and line["name"] in indexed]
    if any(line["has_steps"] and line["counts"] for line in lines):
        yield "plotly", {}
    for line in lines:
        yield from _of_a_run(workbench, line)
    yield from _of_pairs(workbench, lines)


def _of_a_run(workbench: Workbench, line: dict[str, Any]) -> Iterator[Question]:
    run = {"run": line["name"]}
    yield "endings", run
    if not line["has_steps"]:
        yield "task_scores", run
        return
    yield "curves", run
    for file in FILES:
        yield "columns", run | {"file": file}
    steps = _validated_steps(workbench, line["name"])
    for step in steps:
        yield "task_scores", run | {"step": step}
    for step in steps[1:]:
        first = {"baseline": line["name"], "baseline_step": steps[0]}
        yield "paired_figures", first | run | {"run_step": step}


def _of_pairs(workbench: Workbench, lines: list[dict[str, Any]]) -> Iterator[Question]:
    """The comparisons of the runs' latest scores, beginning with those in one environment."""
    pairs = sorted(itertools.permutations(lines, 2), key=lambda p: p[0]["env"] != p[1]["env"])
    tasks = 0
    for a, b in pairs[:_MOST_PAIRS_OF_RUNS]:
        names = {"baseline": a["name"], "run": b["name"]}
        yield "differences", names
        sides = {"baseline_step": a, "run_step": b}
        if any(line["has_steps"] and line["set"] != "validation" for line in sides.values()):
            continue
        tasks += a["counts"]["tasks"] + b["counts"]["tasks"]
        if tasks <= _MOST_PAIRED_TASKS:
            steps = {key: str(line["step"]) for key, line in sides.items() if line["has_steps"]}
            yield "paired_figures", names | steps


def _validated_steps(workbench: Workbench, name: str) -> list[str]:
    query = "SELECT DISTINCT step FROM trees WHERE set_name = 'validation' ORDER BY step"
    with workbench.index(name).reading() as db:
        return [str(step) for (step,) in db.execute(query)]
