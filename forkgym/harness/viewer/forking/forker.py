"""Starts and stops the growth of branches, and stores what the child processes report."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from forkgym.core.errors import ForkgymError, UsageError
from forkgym.harness.viewer.forking.branches import StoredBranch
from forkgym.harness.viewer.forking.folder import BranchFolder
from forkgym.harness.viewer.forking.job import Job, Report, Stop
from forkgym.harness.viewer.forking.process import GRACE_SECONDS, ChildProcess
from forkgym.harness.viewer.forking.settings import ForkOptions

log = logging.getLogger(__name__)

_IDLE_SECONDS = 600
"""After this long without a branch a child ends, and so gives back its model's memory."""
_MOST_GROWING = 16


@dataclass
class _Growing:
    """A branch whose job has not ended."""

    branch: StoredBranch
    folder: BranchFolder
    child: ChildProcess
    doing: str = "Starting"
    is_stopping: bool = False


class Forker:
    """Has a child process for each run that is being forked. Any thread may use it.

    Runs share no child, since their environments' modules may have the same names.
    """

    def __init__(self, options: ForkOptions) -> None:
        self.options = options
        self.lock = threading.RLock()
        """Held while branches are changed."""
        self._children: dict[str, ChildProcess] = {}
        self._growing: dict[int, _Growing] = {}
        """By the ids of their jobs."""
        self._last_id = 0
        self._is_closed = False

    def new_id(self) -> int:
        """A number that is greater than any earlier one, even of an earlier viewer."""
        with self.lock:
            self._last_id = max(self._last_id + 1, time.time_ns() // 10**6)
            return self._last_id

    def start(self, run: str, job: Job, branch: StoredBranch, folder: BranchFolder) -> None:
        """Store a branch, and have a job add its turns to it."""
        with self.lock:
            if self._is_closed or len(self._growing) >= _MOST_GROWING:
                raise UsageError(f"At most {_MOST_GROWING} branches grow at once. Stop one first.")
            folder.write(branch)
            for other in [name for name in self._children if name != run]:
                self._close_if_idle(other)
            if run not in self._children:
                self._children[run] = ChildProcess(self._take_report, self._take_exit)
            self._growing[job.id] = _Growing(branch, folder, self._children[run])
            self._children[run].send(job)

    def doing(self) -> dict[int, str]:
        """What each growing branch is doing, by its id."""
        with self.lock:
            return {
                each.branch.id: "Stopping" if each.is_stopping else each.doing
                for each in self._growing.values()
            }

    def stop(self, branch_id: int) -> None:
        """Stop a branch, which keeps its turns. A child that does not obey is killed."""
        with self.lock:
            for job_id, growing in self._growing.items():
                if growing.branch.id == branch_id and not growing.is_stopping:
                    growing.is_stopping = True
                    growing.child.send(Stop(job_id))
                    _later(GRACE_SECONDS, self._kill_if_growing, job_id)

    def close(self) -> None:
        """End all children, and wait for that."""
        with self.lock:
            self._is_closed = True
            children = [*self._children.values()]
        for child in children:
            child.close()

    def _take_report(self, report: Report) -> None:
        with self.lock:
            growing = self._growing.get(report.id)
            if growing is None:
                return
            branch = growing.branch
            if report.doing:
                growing.doing = report.doing
                return
            if report.turn:
                branch.turns.append(report.turn)
            if report.note and report.note not in branch.notes:
                branch.notes.append(report.note)
            branch.error, branch.divergence = report.error, report.divergence
            try:
                growing.folder.write(branch)
            except ForkgymError as error:  # the disk is full, so only the terminal can be told
                log.warning("%s", error)
                self.stop(branch.id)
            if report.has_ended:
                del self._growing[report.id]
                _later(_IDLE_SECONDS, self._close_unless_used_since, self._last_id)

    def _take_exit(self, child: ChildProcess, status: int) -> None:
        """End the branches of a child that has ended."""
        with self.lock:
            self._forget(child)
            own = {key: each for key, each in self._growing.items() if each.child is child}
            if any(each.is_stopping for each in own.values()):
                cause = "It was ended with another branch, which would not stop."
            else:
                how = f"signal {-status}" if status < 0 else f"status {status}"
                cause = f"The environment or the model ended its process, with {how}."
            for job_id, growing in own.items():
                is_meant = growing.is_stopping or self._is_closed
                error = None if is_meant else cause
                self._take_report(Report(id=job_id, has_ended=True, error=error))

    def _kill_if_growing(self, job_id: int) -> None:
        with self.lock:
            if growing := self._growing.get(job_id):
                self._forget(growing.child)
                growing.child.kill()

    def _close_unless_used_since(self, last_id: int) -> None:
        with self.lock:
            if last_id != self._last_id:
                return
            for run in [*self._children]:
                self._close_if_idle(run)

    def _close_if_idle(self, run: str) -> None:
        child = self._children[run]
        if not any(growing.child is child for growing in self._growing.values()):
            self._forget(child)
            _later(0, child.close)

    def _forget(self, child: ChildProcess) -> None:
        self._children = {run: each for run, each in self._children.items() if each is not child}


def _later(seconds: float, function: Callable[..., None], *arguments: object) -> None:
    timer = threading.Timer(seconds, function, arguments)
    timer.daemon = True
    timer.start()
