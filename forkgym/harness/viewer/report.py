"""`forkgym view --html`: one file that holds the page and the answers to its questions."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.harness.runs import atomic
from forkgym.harness.viewer import page, questions
from forkgym.harness.viewer.questions import Query
from forkgym.harness.viewer.reading.questions import tree_questions
from forkgym.harness.viewer.runs.questions import report_questions
from forkgym.harness.viewer.workbench import Workbench

log = logging.getLogger(__name__)

Question = tuple[str, Query]
MOST_TREE_BYTES = 200_000_000
"""About how much of a report its trees may take. A browser loads all of the file at once."""
_TREES_MEASURED = 3


def write_report(folder: str | os.PathLike[str], path: str, most_trees: int) -> str:
    """Write a report of the runs in or below a folder, and return a line to print about it.

    The report has all rows of the tables, and an even spread of at most `most_trees` trees.
    """
    if not str(path).endswith((".html", ".htm")):
        raise UsageError(f"A report's name must end in .html, unlike {path}.")
    file = atomic.own_destination(path, b"<title>forkgym</title>")
    workbench = Workbench(folder, with_branches=False)
    runs = [name for name in workbench.names() if _can_be_read(workbench, name)]
    keys = {run: _tree_keys(workbench, run) for run in runs}
    wanted = _spread(keys, most_trees)
    chosen = _spread(keys, _count_that_fits(workbench, wanted))
    answers = _answers(workbench, _questions(workbench, runs, chosen))
    atomic.replace(file, page.report(answers))
    line = f"Wrote {path}, with {len(chosen)} of {sum(map(len, keys.values()))} trees."
    if len(chosen) < len(wanted):
        line += " More would make it too large for a browser."
    return line


def _count_that_fits(workbench: Workbench, trees: list[tuple[str, str]]) -> int:
    """How many of these trees a report has room for, judging by the size of a few of them."""
    if len(trees) <= _TREES_MEASURED:
        return len(trees)
    measured = [trees[number * len(trees) // _TREES_MEASURED] for number in range(_TREES_MEASURED)]
    asked = (each for tree in measured for each in _tree_questions(workbench, *tree))
    size = sum(len(json.dumps(answer)) for answer in _answers(workbench, asked))
    fitting = MOST_TREE_BYTES * _TREES_MEASURED // size
    return min(len(trees), max(fitting, _TREES_MEASURED))


def _spread(keys: dict[str, list[str]], most: int) -> list[tuple[str, str]]:
    """Choose `most` trees: as many from each run as from the others, evenly spaced within it."""
    chosen: list[tuple[str, str]] = []
    # The smallest first, since the larger ones share what it cannot use.
    for done, run in enumerate(sorted(keys, key=lambda run: len(keys[run]))):
        own = keys[run]
        count = min(len(own), (most - len(chosen)) // (len(keys) - done))
        chosen += [(run, own[number * len(own) // count]) for number in range(count)]
    return chosen


def _questions(
    workbench: Workbench, runs: list[str], trees: list[tuple[str, str]]
) -> Iterator[Question]:
    """All that the page may ask of a report of these runs, and of these trees by run and key."""
    yield "folder", {}
    yield from report_questions(workbench, runs)
    for run in runs:
        yield "whole_table", {"run": run}
    for run, key in trees:
        yield from _tree_questions(workbench, run, key)


def _tree_questions(workbench: Workbench, run: str, key: str) -> Iterator[Question]:
    yield "tree_text", {"run": run, "tree": key}
    yield from tree_questions(workbench, run, key)


def _answers(workbench: Workbench, asked: Iterable[Question]) -> Iterator[tuple[str, Any]]:
    """Each question's key, as `reportKey` in shell/ask.js writes it, and its answer or error."""
    errors: set[str] = set()
    for name, query in asked:
        key = json.dumps([name, sorted(query.items())], separators=(",", ":"), ensure_ascii=False)
        try:
            yield key, {"answer": questions.answer(workbench, name, query)}
        except UsageError as error:
            if str(error) not in errors:
                log.warning("Warning: the report lacks a part of %s. %s", query.get("run"), error)
            errors.add(str(error))
            yield key, {"error": str(error)}


def _can_be_read(workbench: Workbench, run: str) -> bool:
    """Whether a run's config and trees open. The list of runs tells of a config that does not."""
    try:
        workbench.run(run)
    except UsageError:
        return False
    try:
        workbench.index(run)
    except PermissionError as error:
        log.warning("Warning: the report lacks the episodes of %s. %s", run, error)
        return False
    return True


def _tree_keys(workbench: Workbench, run: str) -> list[str]:
    with workbench.index(run).reading() as db:
        return [
            key for (key,) in db.execute("SELECT key FROM trees ORDER BY step, set_name, place")
        ]
