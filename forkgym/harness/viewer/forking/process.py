"""The viewer's end of a child process. No method waits for what the child is doing."""

import contextlib
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable

from forkgym.harness.viewer.forking.job import Job, Report, Stop

GRACE_SECONDS = 3.0
"""How long a child has to stop a branch, or to end, before it is killed."""


class ChildProcess:
    """Starts `child.py`. The callbacks are called on a thread of this object's."""

    def __init__(
        self,
        on_report: Callable[[Report], None],
        on_exit: Callable[["ChildProcess", int], None],
    ) -> None:
        variables = {
            # It imports from where the viewer does, and with -P not from a run that it stands in.
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "PYTHONDONTWRITEBYTECODE": "1",  # the environment's file may be in the run's folder
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | variables,
            start_new_session=True,  # so that it can be killed with all that it has started
        )
        self._on_report, self._on_exit = on_report, on_exit
        self._orders: queue.SimpleQueue[Job | Stop | None] = queue.SimpleQueue()
        self._has_ended = threading.Event()
        for work in (self._write, self._read, self._wait):
            threading.Thread(target=work, daemon=True).start()

    def send(self, order: Job | Stop) -> None:
        self._orders.put(order)

    def close(self) -> None:
        """Have the child close its environments and end. It is killed if it takes too long."""
        self._orders.put(None)
        if not self._has_ended.wait(GRACE_SECONDS):
            self.kill()
            self._has_ended.wait(GRACE_SECONDS)

    def kill(self) -> None:
        if not self._has_ended.is_set():  # after that, its number may be another's
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _write(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            while order := self._orders.get():
                pickle.dump(order, pipe)
                pipe.flush()

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            for line in pipe:
                if line.endswith(b"\n"):  # else the child was killed while it wrote
                    self._on_report(Report.model_validate(json.loads(line)))
        self._on_exit(self, self._process.wait())

    def _wait(self) -> None:
        self._process.wait()
        self.kill()  # what it has left behind, which may hold its pipes open
        self._has_ended.set()
        self._orders.put(None)
