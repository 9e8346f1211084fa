"""What the page may ask. A server answers at `api/NAME`, and a report stores the answers."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from forkgym.core.errors import UsageError, describe
from forkgym.core.redaction import masked_error
from forkgym.harness.viewer import episodes
from forkgym.harness.viewer.forking import panel
from forkgym.harness.viewer.reading import questions as reading
from forkgym.harness.viewer.runs.questions import RUN_QUESTIONS
from forkgym.harness.viewer.workbench import Workbench

Query = Mapping[str, str]


def _folder(workbench: Workbench, query: Query) -> dict[str, Any]:
    """The name of the viewer's folder, whether that is a run itself, and the time, for a report."""
    name = workbench.folder.resolve().name
    return {"name": name, "is_run": workbench.has("."), "time": time.time()}


QUESTIONS: dict[str, Callable[[Workbench, Query], Any]] = {
    "folder": _folder,
    **RUN_QUESTIONS,
    "fork_point": panel.fork_point,
    "branches": panel.branches,
    "episodes": episodes.episodes,
    "neighbours": episodes.neighbours,
    "whole_table": episodes.whole_table,
    "tree_text": episodes.tree_text,
    "tree": reading.tree,
    "task_fields": reading.task_fields,
    "turn": reading.turn,
    "prompt": reading.prompt,
    "history": reading.history,
    "tokens": reading.tokens,
}


def answer(workbench: Workbench, name: str, query: Query) -> Any:
    """A question's answer as JSON data. Any failure is a `UsageError` that is fit to be shown."""
    if name not in QUESTIONS:
        raise UsageError("There is no such question.")
    try:
        return QUESTIONS[name](workbench, query)
    except UsageError as error:
        raise UsageError(masked_error(str(error))) from None
    except Exception as error:  # a run's files can be damaged in any way, and others still show
        raise UsageError(f"This cannot be read: {masked_error(describe(error))}") from error
