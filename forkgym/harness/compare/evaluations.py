"""Evaluations compared task by task."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.core.redaction import without_secrets
from forkgym.harness.compare import paired
from forkgym.harness.compare.paired import TaskScores
from forkgym.harness.config.schema import AGENT_ENV
from forkgym.harness.config.values import flatten
from forkgym.harness.console import Console, with_interval
from forkgym.harness.runs import atomic, rescored, sources, tree_store
from forkgym.harness.runs.folder import FORMAT, StoredRun
from forkgym.harness.runs.resume import ADDRESSES, MAY_CHANGE_ON_RESUME

Row = dict[str, Any]
log = logging.getLogger(__name__)
_OF_THE_PROBLEM = re.compile(r"env|(env_args|wrappers|mix)\..*")
# These settings only choose tasks. They may differ, since tasks are matched by their content.
_OF_THE_DRAW = re.compile(
    r"(.*\.)?(data|encoding|columns\..*|levels|kinds|(train|test)_(tasks|seeds))"
    r"|mix\.\d+\.weight"
)
OF_THE_AGENT = re.compile(r"max_.*|samples|(sampling|attempts|chat)\..*")
_TASK_FILES = r"(.*\.)?data(\..*)?"
_SHOWN_FLIPS = 10


def compare(runs: Sequence[StoredRun], out: Sequence[Path], console: Console) -> dict[str, Any]:
    """Compare each evaluation with the first, and print, write and return the result."""
    if len(runs) < 2:
        raise UsageError("Give at least two evaluations.")
    if refused := [path for path in out if path.suffix != ".json"]:
        path = refused[0]
        raise UsageError(
            f"A comparison of evaluations is written as .json, and not as {path.name}."
        )
    base, *others = runs
    pairs = [_pair(base, other) for other in others]
    found = {"format": FORMAT, "baseline": str(base.folder), "comparisons": pairs}
    for pair in pairs:
        _show(base, pair, console)
    for path in out:
        atomic.replace_json(path, found)
    return found


def differences(a: StoredRun, b: StoredRun, keys: re.Pattern[str]) -> list[str]:
    """A phrase for each setting that matches `keys` and differs between two runs."""
    first, second = (_settings(run) for run in (a, b))
    phrases = []
    for key in sorted(first.keys() | second.keys()):
        if not keys.fullmatch(key) or first.get(key) == second.get(key):
            continue
        if MAY_CHANGE_ON_RESUME.fullmatch(key) or _OF_THE_DRAW.fullmatch(key):
            continue
        phrases.append(f"{key} is {first.get(key)!r} and {second.get(key)!r}")
    return phrases


def check_same_problem(a: StoredRun, b: StoredRun) -> list[str]:
    """Refuse two runs whose environments differ. For users' own agents, only warn.

    Returns a phrase for each lesser difference, of which a comparison should tell.
    """
    found, lesser = differences_in_grading(a, b)
    if found and a.config["env"] == b.config["env"] == AGENT_ENV:
        log.warning("The agents differ, and each gives its own rewards. They must grade alike.")
    elif found:
        raise UsageError(f"{a.folder} and {b.folder} cannot be compared: {'; '.join(found)}.")
    return lesser


def differences_in_grading(a: StoredRun, b: StoredRun) -> tuple[list[str], list[str]]:
    """Phrases for how two runs' environments differ, and for what seldom changes a score."""
    changes = sources.changes(a.config["record"], b.config["record"], may_differ=_TASK_FILES)
    found = differences(a, b, _OF_THE_PROBLEM) + changes.environment + changes.graders
    first, second = _settings(a), _settings(b)
    addresses = sorted(filter(ADDRESSES.fullmatch, (first.keys() | second.keys()) - {"base_url"}))
    moved = [f"{key} differs" for key in addresses if first.get(key) != second.get(key)]
    return found, changes.notes + moved


def _settings(run: StoredRun) -> dict[str, Any]:
    """A run's flattened settings, with each `FILE.py:Name` stripped of its folder.

    A file of code may have moved, and its content is compared by a hash.
    """
    return {
        key: re.sub(r".*/(?=[^/]+\.py:)", "", value) if isinstance(value, str) else value
        for key, value in flatten(without_secrets(run.config))
    }


def task_scores(run: StoredRun, *, as_played: bool) -> TaskScores:
    """An ended evaluation's score rows.

    With `as_played`, a rescored run's tasks count with the content that they had before.
    """
    summary = run.summary()
    if summary is None:
        raise UsageError(f"{run.folder} has not ended. Run its command again to finish it.")
    rows = paired.by_content(run.lines(tree_store.SCORES), as_played=as_played)
    if len(rows) < summary["tasks"]:
        raise UsageError(
            f"{run.folder / tree_store.SCORES} has {len(rows)} of the run's {summary['tasks']} "
            "tasks. Copy it again, or run the evaluation's command again to write it anew."
        )
    return TaskScores(rows, run.config["samples"], bool(summary["complete"]))


def _pair(base: StoredRun, other: StoredRun) -> dict[str, Any]:
    # Then it is the graders that are compared, so they may differ.
    same_replies = rescored.have_same_replies(base, other)
    if same_replies:
        in_grading, lesser = differences_in_grading(base, other)
        notes = in_grading + lesser
    else:
        notes = check_same_problem(base, other)
    first, second = (task_scores(run, as_played=same_replies) for run in (base, other))
    if reason := paired.difference_in_data(first, second):
        raise UsageError(f"{base.folder} and {other.folder} are on different data: {reason}.")
    figures = paired.figures(first, second)
    if figures is None:
        raise UsageError(f"{base.folder} and {other.folder} have no task that both scored.")
    sides = ((base, first), (other, second))
    return {
        "run": str(other.folder),
        "same_replies": same_replies,
        "incomplete": [str(run.folder) for run, scores in sides if not scores.is_complete],
        "other_settings": differences(base, other, OF_THE_AGENT) + notes,
        **figures,
    }


def _cells(found: Row) -> list[object]:
    change = with_interval(found["difference"], found["low"], found["high"], "+")
    return [found["baseline"], found["run"], change]


def _show(base: StoredRun, pair: dict[str, Any], console: Console) -> None:
    console.say(f"{pair['run']} against {base.folder}, on {pair['tasks']} common tasks")
    if pair["same_replies"]:
        console.say("Both hold the same replies, so this compares their graders, and not models.")
    has_errors = any(pair["errors"].values())
    rows = []
    for name, verdict in pair["verdicts"].items():
        title = name.replace("_", " ")
        rows.append([title, *_cells(pair[f"{name}_with_errors"]), verdict])
        if has_errors:
            rows.append(["  without errors", *_cells(pair[name]), ""])
    console.table(["", "baseline", "run", "difference [95% interval]", ""], rows)
    console.say("")
    for name in ("gained", "lost"):
        tasks = sorted(pair[name], key=lambda task: -abs(task["run"] - task["baseline"]))
        ids = ", ".join(task["id"] for task in tasks[:_SHOWN_FLIPS])
        more = ", ... (--out FILE.json has all)" if len(tasks) > _SHOWN_FLIPS else ""
        console.say(f"{name.capitalize()} on {len(tasks)}: {ids}{more}".removesuffix(": "))
    unmatched = {why: n for why, n in pair["left_out"].items() if n and why != "errors"}
    if left := [f"{n} ({why.replace('_', ' ')})" for why, n in unmatched.items()]:
        console.say(f"Tasks left out: {', '.join(left)}")
    if has_errors:
        console.say(
            "Episodes in error, crashed or not played, which count as failures: {baseline} and "
            "{run}".format(**pair["errors"])
        )
    for folder in pair["incomplete"]:
        console.say(f"Note that {folder} is incomplete.")
    if pair["other_settings"]:
        console.say(f"Note that {'; '.join(pair['other_settings'])}.")
    console.say("")
