"""A run's latest results. Reading them is quick however long the run is."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

from forkgym.core.errors import UsageError
from forkgym.harness.runs.folder import StoredRun, is_whole_row
from forkgym.harness.runs.tree_store import SCORES
from forkgym.harness.viewer.index.writer import signature
from forkgym.harness.viewer.runs.figures import (
    Figures,
    count_errors_in,
    has_proper_ends,
    has_verdicts,
)
from forkgym.harness.viewer.workbench import Workbench

T = TypeVar("T")
_FILES = ("config.toml", "summary.json", "metrics.jsonl", "validation.jsonl")
_TAIL_BYTES = 2**14
_remembered: dict[tuple[Path, str], tuple[object, object]] = {}


@dataclass(frozen=True)
class Results:
    """What a run's small files say. Threads share it, so nobody may change it."""

    run: StoredRun
    summary: Figures | None
    """None unless the run has ended, and not gone on since."""
    steps_done: int
    latest: Figures | None
    """An ended evaluation's figures, or the validation of a training run's model, or else its last
    step's. Errors are counted in."""
    latest_set: str
    """The set of trees behind `latest`: `trees` or `validation`."""
    before: Figures | None
    """The first validation, if `latest` is a later one."""
    is_judged: bool
    judged_envs: frozenset[str]
    """The members of a mix that have a notion of success."""


def results_of(workbench: Workbench, name: str) -> Results:
    """A run's results, read again only if its files have changed."""
    if not workbench.has(name):
        raise UsageError(f"There is no run {name!r} below {workbench.folder}.")
    folder = workbench.folder / name
    version = [signature(folder / file) for file in _FILES]
    return remembered(folder, "results", version, lambda: _read(workbench.run(name)))


def remembered(folder: Path, what: str, version: object, make: Callable[[], T]) -> T:
    """Call `make`, unless this was last made of the same `version` of the run in `folder`."""
    key = (folder.absolute(), what)
    known = _remembered.get(key)
    if known is None or known[0] != version:
        known = _remembered[key] = (version, make())
    return cast(T, known[1])


def _read(run: StoredRun) -> Results:
    summary = run.summary()
    last_step = _last_row(run.folder / "metrics.jsonl")
    steps_done = last_step["step"] if last_step else 0
    latest, latest_set, before = summary, "trees", None
    if run.kind == "train":
        if summary and summary["steps"] < steps_done:  # as in a folder that rsync brings up to date
            summary = None
        steps_done = summary["steps"] if summary else steps_done
        validations = run.folder / "validation.jsonl"
        # A run that collapsed ends on earlier weights, whose validation its summary has.
        latest = (summary or {}).get("eval_after") or _last_row(validations)
        if latest is None:
            latest = last_step
        else:
            latest_set, before = "validation", _first_row(validations)
            if before and before["step"] >= latest["step"]:
                before = None
    elif summary and summary["errors"] and "lowest_reward" not in summary:
        # The first release did not store what an error earns, but its tasks' rewards tell.
        rewards = [reward for row in run.lines(SCORES) for reward in row["rewards"]]
        summary["lowest_reward"] = min([0.0, *rewards])
    first_step = _first_row(run.folder / "metrics.jsonl")
    rows = [row for row in (latest, before, first_step, last_step) if row]
    members = [member for row in rows for member in row.get("by_env", {}).items()]
    judged_envs = frozenset(name for name, figures in members if has_verdicts(figures))
    # The first release stored a rate for a whole mix even if a member had no verdicts.
    has_unjudged_member = any(
        name not in judged_envs and has_proper_ends(figures) for name, figures in members
    )
    is_judged = any(map(has_verdicts, rows)) and not has_unjudged_member
    for figures in filter(None, (latest, before)):
        count_errors_in(figures)
    return Results(run, summary, steps_done, latest, latest_set, before, is_judged, judged_envs)


def _first_row(path: Path) -> Figures | None:
    try:
        with path.open("rb") as file:
            line = next((each for each in file if each.strip()), b"")
    except FileNotFoundError:
        return None
    return _parsed(line, path) if is_whole_row(line) else None


def _last_row(path: Path) -> Figures | None:
    """The last whole line of a file that may still be growing."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return None
    with file:
        start, length = file.seek(0, os.SEEK_END), _TAIL_BYTES
        while start:
            start = file.seek(max(0, start - length))
            tail = file.read()
            ended, _, last = tail.rpartition(b"\n")
            whole_lines = tail if is_whole_row(last) else ended
            _, newline, line = whole_lines.rstrip().rpartition(b"\n")
            if line and (newline or not start):
                return _parsed(line, path)
            length *= 2
    return None


def _parsed(line: bytes, path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is damaged: {error}.") from None
