"""The thread that fills indexes while the viewer answers from what they hold so far."""

import sqlite3
import threading
from collections.abc import Callable

from forkgym.core.errors import UsageError, describe
from forkgym.harness.viewer.index.run_index import RunIndex


class Indexer:
    """Works on the run that was asked for last, and on rows before text, which takes longer."""

    def __init__(self) -> None:
        self._for_rows: dict[RunIndex, None] = {}
        self._for_text: dict[RunIndex, None] = {}
        self._changed = threading.Condition()
        threading.Thread(target=self._work, name="indexer", daemon=True).start()

    def request(self, index: RunIndex, *, text: bool) -> None:
        """Have an index brought up to date, with `text` also for searching."""
        with self._changed:
            for queue in (self._for_rows, self._for_text) if text else (self._for_rows,):
                queue.pop(index, None)
                queue[index] = None
            self._changed.notify()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._for_rows or self._for_text)
                queue = self._for_rows or self._for_text
                index, _ = queue.popitem()
            advance = index.advance if queue is self._for_rows else index.advance_text
            if _attempt(index, advance):
                with self._changed:
                    queue.setdefault(index)


def _attempt(index: RunIndex, advance: Callable[[], bool]) -> bool:
    """Call `advance`. A failure is shown on the page, whose next question causes another try."""
    try:
        has_advanced = advance()
    except Exception as error:  # the thread must outlive any one run's trouble
        cause = error if isinstance(error, UsageError) else describe(error)
        index.problem = f"The run cannot be indexed further: {cause}."
        if isinstance(error, sqlite3.Error):
            index.problem += f" The index is {index.path}, and $FORKGYM_CACHE moves it."
        return False
    if has_advanced:
        index.problem = None
    return has_advanced
