"""The page's questions about finding episodes."""

from collections.abc import Mapping
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.core.redaction import masked
from forkgym.harness.viewer.index import table
from forkgym.harness.viewer.index.run_index import RunIndex
from forkgym.harness.viewer.index.selection import Selection
from forkgym.harness.viewer.workbench import Workbench

_MOST_ROWS = 5000
_SMALL_RUN_BYTES = 2 * 10**8
_SECONDS_FOR_THE_INDEX = 0.3


def episodes(workbench: Workbench, query: Mapping[str, str]) -> dict[str, Any]:
    """`size` rows from `start` on, of the episodes that the query selects."""
    selection = Selection.of(query)
    start, size = _count(query, "start", 0), min(_count(query, "size", 50), _MOST_ROWS)
    index = _index_for(workbench, query["run"], selection)
    # First, so that the page never takes the rows of an unfinished index for all.
    about = _about(index)
    return about | index.table.page(selection, start, size)


def neighbours(workbench: Workbench, query: Mapping[str, str]) -> dict[str, Any]:
    """Where the `episode` of a `tree` stands among the selected ones."""
    selection = Selection.of(query)
    index = _index_for(workbench, query["run"], selection)
    about = _about(index)
    return about | index.table.around(selection, query["tree"], query.get("episode"))


def whole_table(workbench: Workbench, query: Mapping[str, str]) -> dict[str, Any]:
    """All of a run's rows, from which a report answers the two questions above."""
    index = workbench.index(query["run"])
    with index.reading() as db:
        return _about(index) | dict(masked(table.whole_table(db)))


def tree_text(workbench: Workbench, query: Mapping[str, str]) -> Any:
    """The text of a `tree`, for a report to search."""
    with workbench.index(query["run"]).reading() as db:
        return masked(table.tree_text(db, query["tree"]))


def _index_for(workbench: Workbench, run: str, selection: Selection) -> RunIndex:
    # A large run's text takes long to index, and as much disk as the run, so it waits for a search.
    is_small = workbench.index(run).run_bytes() < _SMALL_RUN_BYTES
    index = workbench.index(run, text=is_small or bool(selection.text))
    index.wait(_SECONDS_FOR_THE_INDEX, "text" if selection.text else "rows")
    return index


def _about(index: RunIndex) -> dict[str, Any]:
    progress = index.progress()
    return {
        "indexed": progress["rows"],
        "problems": progress["problems"],
        "is_judged": index.is_judged(),
        "judged_envs": index.judged_envs(),
        "has_steps": index.has_steps(),
    }


def _count(query: Mapping[str, str], name: str, default: int) -> int:
    typed = query.get(name) or str(default)
    if not typed.isdecimal() or len(typed) > 12:
        raise UsageError(f"In the address, {name} must be a whole number, and not {typed!r}.")
    return int(typed)
