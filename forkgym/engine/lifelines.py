"""A connection from the first rank to each other rank, whose loss ends the process.

Ranks wait for each other for as long as the rollouts take, so no timeout on that wait can tell a
dead rank from a busy one. A lifeline can. The kernel closes it when a process dies, and probes it
with TCP's keepalive, which the other kernel answers however busy its process is. A rank that has
lost one exits, even from inside a collective that would never return, and torchrun restarts it.
"""

import contextlib
import os
import pickle
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from forkgym.core.errors import ForkgymError, UsageError, describe
from forkgym.engine import rendezvous
from forkgym.engine.settings import place

SILENT_SECONDS = 60
"""A host that has answered nothing for this long is lost."""
_GRACE_SECONDS = 3
"""For the run to notice a loss and to end in the ordinary way, which closes what it has opened."""
_END = "the end of the run"


class Lifeline:
    """This rank's connection to one other rank. It carries small messages, too."""

    def __init__(self, peer: int, connection: socket.socket) -> None:
        _probe_while_idle(connection)
        self._connection = connection
        self._incoming = connection.makefile("rb")
        self._inbox: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self.address: str = connection.getsockname()[0].removeprefix("::ffff:")
        """The address at which the peer reaches this host."""
        self.run = 0
        """How many runs this process has begun. A script may make several."""
        self.is_needed = False
        self.loss: str | None = None
        """What to tell the user, once the connection is gone."""
        connection.sendall(pickle.dumps(socket.gethostname()))
        self.peer = f"Rank {peer}"
        self._listening = threading.Thread(target=self._listen, daemon=True)
        self._listening.start()

    def send(self, message: Any) -> None:
        """Send a message. If the peer is gone, the next `receive` says so."""
        with contextlib.suppress(OSError):
            self._connection.sendall(pickle.dumps((self.run, message)))

    def receive(self) -> Any:
        """Wait for the peer's next message in this run. One that is an error is raised."""
        while True:
            is_lost = self.loss is not None  # read first, so that no last message is missed
            try:
                run, message = self._inbox.get(timeout=0.2)
            except queue.Empty:
                if is_lost:
                    raise ForkgymError(self.loss) from None
                continue
            if run < self.run:  # for a run that had already failed on this rank
                continue
            if isinstance(message, ForkgymError):
                raise message
            return message

    def cut(self) -> None:
        """Close the connection, so that a peer that still needs this rank does not wait for it."""
        self.is_needed = False
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _listen(self) -> None:
        try:
            self.peer += f" on {pickle.load(self._incoming)}"
            while True:
                run, message = pickle.load(self._incoming)  # from a rank of this very job
                if run == self.run and isinstance(message, str) and message == _END:
                    self.is_needed = False
                self._inbox.put((run, message))
        except (EOFError, pickle.UnpicklingError, ConnectionResetError):
            self.loss = f"{self.peer} has ended. Its own log may say why."
        except OSError:
            self.loss = f"{self.peer} has not answered for {SILENT_SECONDS} seconds."
        time.sleep(_GRACE_SECONDS)
        if self.is_needed:
            with contextlib.suppress(OSError):  # the launcher that read this may be gone too
                print(f"Error: {self.loss}", file=sys.stderr, flush=True)
            os._exit(1)


def _probe_while_idle(connection: socket.socket) -> None:
    """Have the kernel break the connection after `SILENT_SECONDS` without an answer."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    interval = max(SILENT_SECONDS // 12, 1)
    options = {
        "TCP_KEEPIDLE": interval,
        "TCP_KEEPINTVL": interval,
        "TCP_KEEPCNT": SILENT_SECONDS // interval - 1,
        "TCP_USER_TIMEOUT": SILENT_SECONDS * 1000,  # in place of probes, while data is under way
    }
    for name, value in options.items():
        if hasattr(socket, name):  # all of them on Linux
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class Lifelines:
    """All of this rank's lifelines: one to the first rank or, on the first, one to each other."""

    def __init__(self) -> None:
        self._is_first = place()[0] == 0
        self.lines = [Lifeline(*each) for each in rendezvous.connect().items()]

    def ask(self, question: Any) -> dict[str, Any]:
        """Send a question from the first rank, and return each other rank's `answer` by name."""
        for line in self.lines:
            line.send(question)
        answers = [line.receive() for line in self.lines]
        return {line.peer: answer for line, answer in zip(self.lines, answers, strict=True)}

    def answer(self, reply: Callable[[Any], Any]) -> None:
        """Wait for the first rank to `ask`, and send it `reply(question)`."""
        (line,) = self.lines
        line.send(reply(line.receive()))

    def share(self, value: Any) -> Any:
        """Return the first rank's value on every rank."""
        if not self._is_first:
            return self.lines[0].receive()
        for line in self.lines:
            line.send(value)
        return value

    @contextlib.contextmanager
    def run(self) -> Iterator[None]:
        """Hold this on all ranks for the length of a run. It fails on all if it fails on the first.

        Otherwise their torchrun would take the job for finished, and not join the restart.
        """
        for line in self.lines:
            line.run += 1
            line.is_needed = True
        try:
            yield
            self._end(_END)
        except BaseException as error:
            loss = next((line.loss for line in self.lines if line.loss), None)
            # gloo and NCCL report a lost rank in words that name neither the rank nor its host.
            is_symptom = loss is not None and isinstance(error.__cause__ or error, RuntimeError)
            if self._is_first:
                kind = UsageError if isinstance(error, UsageError) else ForkgymError
                reason = loss if is_symptom else describe(error)
                self._end(kind(f"The first rank has stopped: {reason}"))
            if is_symptom:
                raise ForkgymError(f"{loss} ({describe(error).splitlines()[0]})") from error
            raise
        finally:
            for line in self.lines:
                line.is_needed = False

    def _end(self, outcome: str | ForkgymError) -> None:
        if self._is_first:
            for line in self.lines:
                line.is_needed = False
        self.share(outcome)


@cache
def lifelines() -> Lifelines:
    """This process's lifelines. The first call waits for all ranks to make it."""
    return Lifelines()
