"""The questions of the page `tree`. Only the outline is asked at once, and the rest when shown."""

from collections.abc import Iterator, Mapping
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.core.redaction import masked, masked_error
from forkgym.core.tree import Turn
from forkgym.harness.viewer.reading.messages import output, shown_fields, shown_message, shown_tool
from forkgym.harness.viewer.reading.outline import first_with_same_prompt, outline
from forkgym.harness.viewer.reading.tokens import spelt
from forkgym.harness.viewer.workbench import ShownTree, Workbench

Query = Mapping[str, str]
REPORTED_TOKEN_BYTES = 300_000
"""Once a tree's tokens take about this much of a report, those of its later episodes stay out."""
_BYTES_PER_SAMPLED_TOKEN, _BYTES_PER_GIVEN_TOKEN = 28, 4


def tree(workbench: Workbench, query: Query) -> dict[str, Any]:
    """A tree's outline, or only its `version` if the query has the same."""
    shown = _tree(workbench, query)
    version = shown.version
    if query.get("version") == version:
        return {"version": version}
    return {
        "version": version,
        "key": shown.key,
        "set": shown.set,
        "task": masked(shown.tree.task.id),
        "step": shown.tree.meta.get("step"),
        "turns": outline(shown),
    }


def task_fields(workbench: Workbench, query: Query) -> dict[str, Any]:
    """The fields of a tree's task."""
    return {"fields": shown_fields(_tree(workbench, query).tree.task)}


def turn(workbench: Workbench, query: Query) -> dict[str, Any]:
    """A turn's reply, and what came of it."""
    found = _turn(workbench, query)
    return {
        "message": shown_message(found.message) if found.message else None,
        "observation": [shown_message(each, is_observation=True) for each in found.observation],
        "error": output(masked_error(found.error or "")),
        "details": shown_fields(found.details),
    }


def prompt(workbench: Workbench, query: Query) -> dict[str, Any]:
    """The messages that were added before a turn, and its tools if they changed there."""
    found = _turn(workbench, query)
    return {
        "messages": [*map(shown_message, found.prompt)],
        "tools": None if found.tools is None else [*map(shown_tool, found.tools)],
    }


def history(workbench: Workbench, query: Query) -> dict[str, Any]:
    """A turn's rewritten history: what the model saw after the reply that the turn follows."""
    return {"messages": [*map(shown_message, _turn(workbench, query).history or ())]}


def tokens(workbench: Workbench, query: Query) -> dict[str, Any]:
    """A turn's tokens."""
    found = _turn(workbench, query)
    is_added = found in _tree(workbench, query).added
    return spelt(workbench.run(query["run"]), found, is_added=is_added)


def tree_questions(workbench: Workbench, run: str, key: str) -> Iterator[tuple[str, Query]]:
    """Yield the name and the query of each question that a report must answer for one tree.

    Those are all that the page can ask, except for the tokens of a large tree's later episodes.
    """
    shown = workbench.tree(run, key)
    about = {"run": run, "tree": key}
    yield "tree", about
    yield "task_fields", about
    turns = [*shown.tree.turns()]
    prompts = set(first_with_same_prompt(turns).values())
    token_bytes = 0
    has_room = True
    for each in turns:
        query = about | {"turn": shown.ids[each]}
        yield "turn", query
        if each in prompts:
            yield "prompt", query
        if each.history is not None:
            yield "history", query
        if has_room and each.action_length:
            yield "tokens", query
            token_bytes += _BYTES_PER_SAMPLED_TOKEN * each.action_length
            token_bytes += _BYTES_PER_GIVEN_TOKEN * len(each.context_ids)
        if not each.children:  # so that an episode has all of its tokens or none of its own
            has_room = token_bytes < REPORTED_TOKEN_BYTES


def _tree(workbench: Workbench, query: Query) -> ShownTree:
    if "run" not in query or "tree" not in query:
        raise UsageError("This address names no run or no tree.")
    return workbench.tree(query["run"], query["tree"])


def _turn(workbench: Workbench, query: Query) -> Turn:
    return _tree(workbench, query).turn(query.get("turn", ""))
