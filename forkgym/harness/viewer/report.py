"""`forkgym view --html`: one file that holds the page and the answers to its questions."""

import json
import os
from collections.abc import Iterator
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.harness.runs import atomic
from forkgym.harness.viewer import page
from forkgym.harness.viewer.questions import QUESTIONS, Query
from forkgym.harness.viewer.workbench import Workbench

Question = tuple[str, Query]


def write_report(folder: str | os.PathLike[str], path: str, most_trees: int) -> str:
    """Write a report of the runs in or below a folder, and return a line to print about it.

    The report has all rows of the tables, and an even spread of at most `most_trees` trees.
    """
    if not str(path).endswith((".html", ".htm")):
        raise UsageError(f"A report's name must end in .html, unlike {path}.")
    file = atomic.own_destination(path, b"<title>forkgym</title>")
    workbench = Workbench(folder)
    runs = [name for name in workbench.names() if _can_be_read(workbench, name)]
    trees = [(run, key) for run in runs for key in _tree_keys(workbench, run)]
    count = min(most_trees, len(trees))
    chosen = [trees[number * len(trees) // count] for number in range(count)]
    answers = (_answer(workbench, *question) for question in _questions(workbench, runs, chosen))
    atomic.replace(file, page.report(answers))
    return f"Wrote {path}, with {count} of {len(trees)} trees."


def _questions(
    workbench: Workbench, runs: list[str], trees: list[tuple[str, str]]
) -> Iterator[Question]:
    """All that the page may ask of a report of these runs, and of these trees by run and key."""
    yield "folder", {}


def _answer(workbench: Workbench, name: str, query: Query) -> tuple[str, Any]:
    """A question's key, as `reportKey` in shell/ask.js writes it, and its answer."""
    key = json.dumps([name, sorted(query.items())], separators=(",", ":"), ensure_ascii=False)
    try:
        return key, {"answer": QUESTIONS[name](workbench, query)}
    except UsageError as error:
        return key, {"error": str(error)}


def _can_be_read(workbench: Workbench, run: str) -> bool:
    """Whether a run's config opens. The list of runs tells of one whose config does not."""
    try:
        workbench.run(run)
    except UsageError:
        return False
    return True


def _tree_keys(workbench: Workbench, run: str) -> list[str]:
    with workbench.index(run).reading() as db:
        return [
            key for (key,) in db.execute("SELECT key FROM trees ORDER BY step, set_name, place")
        ]
