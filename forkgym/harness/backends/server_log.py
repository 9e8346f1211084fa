"""The log of a server that forkgym has started. Keys never reach the file."""

import os
import re
import tempfile
import threading
from collections import deque
from pathlib import Path
from typing import TextIO

from forkgym.core.errors import UsageError
from forkgym.core.redaction import masked_error

LOGS = "logs"
"""The folder for the logs, inside a run's folder."""
_SHOWN_LINES = 12
_SHOWN_WIDTH = 400
_SECONDS_TO_DRAIN = 2
_EXCEPTION = re.compile(r"\b\w+(Error|Exception): ")
_HARMLESS = re.compile(r"\b(DEBUG|INFO|WARNING) \d")


class ServerLog:
    """Copies a server's output to a file, and remembers what would explain a failure."""

    def __init__(self, run: Path | None, name: str) -> None:
        """Without a `run` folder the file is a temporary one, which is kept only on a failure."""
        self._is_kept = run is not None
        if run is None:
            descriptor, path = tempfile.mkstemp(prefix=f"forkgym-{name}-", suffix=".log")
            os.close(descriptor)
            self.path = Path(path)
        else:
            self.path = run / LOGS / f"{name}.log"
        self._last: deque[str] = deque(maxlen=_SHOWN_LINES)
        self._first_exception: str | None = None
        self._copier: threading.Thread | None = None

    def pipe(self) -> int:
        """Return a descriptor for the output of one start. The caller must close it."""
        try:
            self.path.parent.mkdir(exist_ok=True)
            file = self.path.open("a", encoding="utf-8", buffering=1)
        except OSError as error:
            raise UsageError(f"Cannot write to {self.path}: {error.strerror}.") from None
        self._last.clear()
        self._first_exception = None
        reading, writing = os.pipe()
        # On a thread, since a server would stall at a full pipe while the event loop is busy.
        self._copier = threading.Thread(target=self._copy, args=(reading, file), daemon=True)
        self._copier.start()
        return writing

    def ending(self) -> str:
        """Name the file and show its end, once the server has been stopped. This may block."""
        self._is_kept = True
        if self._copier:
            self._copier.join(_SECONDS_TO_DRAIN)
        lines = list(self._last)
        # vLLM ends on the traceback of its front process, far below the engine's own error.
        if self._first_exception and self._first_exception not in lines:
            lines = [self._first_exception, "...", *lines]
        shown = "".join(f"\n  {line[:_SHOWN_WIDTH]}" for line in lines)
        return f"Its log is {self.path}, and ends:{shown}"

    def tidy(self) -> None:
        """Remove a temporary file that no message has named."""
        if not self._is_kept:
            self.path.unlink(missing_ok=True)

    def _copy(self, reading: int, file: TextIO) -> None:
        with open(reading, encoding="utf-8", errors="replace") as output:
            for written in output:
                line = masked_error(written.rstrip())
                if not line:
                    continue
                self._last.append(line)
                is_exception = _EXCEPTION.search(line) and not _HARMLESS.search(line)
                if is_exception and self._first_exception is None:
                    self._first_exception = line
                try:
                    file.write(line + "\n")
                except OSError:
                    continue  # a full disk must not stop the server
        file.close()
